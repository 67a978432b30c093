//! What these tests share.

use std::time::Duration;

use bytes::Bytes;
use larch_tests::raw::batch;
use larch_tests::{Broker, Cluster, ClusterBuilder, wait_for_ok, wait_until, wait_within};

/// The topic of most tests. It has one partition.
pub const T: &str = "t";

/// No follower is dropped for lagging, however long it does.
pub const NO_LAG_LIMIT: &str = "cluster.replica_lag_max = '10m'";

/// The only voter of [`apart`]. It holds no replica.
pub const CONTROLLER: i32 = 1;
pub const A: i32 = 2;
pub const B: i32 = 3;
pub const C: i32 = 4;

/// Three voters. A leader stays where a test or a failure has put it.
pub fn three() -> ClusterBuilder {
    Cluster::builder(3).toml(STAY)
}

/// A controller and `brokers` learners, so that cutting links between replicas leaves the quorum
/// and every heartbeat alone.
pub fn apart(brokers: i32) -> ClusterBuilder {
    Cluster::builder(1).learners(brokers).proxied().toml(STAY)
}

pub const STAY: &str = "cluster.preferred_leader_after = 'never'";

/// The text in each record that is never committed.
pub const DOOMED: &str = "doomed! ";

/// A batch of records, of 512 bytes each, that are never committed.
pub fn doomed(records: usize) -> Bytes {
    batch(vec![DOOMED.repeat(64); records])
}

pub fn has_doomed(bytes: &[u8]) -> bool {
    bytes.windows(DOOMED.len()).any(|window| window == DOOMED.as_bytes())
}

/// Writes with `acks=1` as soon as a node leads, and asserts that the batch lands at `offset`.
#[track_caller]
pub fn write_uncommitted(cluster: &Cluster, leader: i32, batch: Bytes, offset: i64) {
    let first = wait_for_ok(&format!("node {leader} to take a write"), || {
        let outcome = cluster[leader].connect().produce_to_leader_alone(T, batch.clone());
        outcome
            .inspect_err(|code| assert!(code.is_retriable(), "{code}"))
            .map_err(|it| it.to_string())
    });
    assert_eq!(first, offset);
}

/// Waits until a follower's segments equal the leader's.
#[track_caller]
pub fn wait_copied(cluster: &Cluster, leader: i32, follower: i32) {
    wait_until(&format!("node {follower} to hold what node {leader} does"), || {
        cluster.stored(follower, T) == cluster.stored(leader, T)
    });
}

/// Asserts that `condition` holds throughout `span`: for what must not happen when a timer ends.
#[track_caller]
pub fn assert_lasts(span: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    assert!(wait_within(span, || (!condition()).then_some(())).is_none(), "{what} did not last");
}
