//! Replicas compact by themselves, and agree on what is deleted.

use std::time::Duration;

use larch_tests::raw::keyed;
use larch_tests::{Broker, Cluster, UNHURRIED, wait_for_ok, wait_until};

use crate::support::*;

fn write(cluster: &Cluster, leader: i32, records: &[&str]) {
    // Sent again after an error, they only replace themselves.
    wait_for_ok("the records to be acknowledged", || {
        let outcome = cluster[leader].connect().produce(T, 0, keyed::batch(records));
        outcome.map_err(|code| code.to_string())
    });
}

/// What a node's segments hold.
fn held(cluster: &Cluster, id: i32) -> Vec<String> {
    keyed::records(&cluster.stored(id, T)).into_values().collect()
}

#[test]
fn a_key_deleted_while_a_replica_is_away_stays_deleted_when_that_replica_leads() {
    let mut cluster = apart(3).toml(UNHURRIED).start();
    let configs = ["cleanup.policy=compact", "max.compaction.lag.ms=200", "delete.retention.ms=0"];
    cluster.create_on(T, &[A, B, C], &configs);
    write(&cluster, A, &["gone=1", "kept=1"]);
    wait_until("the third replica to have them", || held(&cluster, C) == ["gone=1", "kept=1"]);
    cluster[C].stop();

    write(&cluster, A, &["gone", "kept=2"]);
    write(&cluster, A, &["kept=3"]);
    let has_the_tombstone = |id| held(&cluster, id) == ["gone", "kept=3"];
    wait_until("the others to compact", || has_the_tombstone(A) && has_the_tombstone(B));
    // Its retention is over, and a pass is looked for every second.
    assert_lasts(Duration::from_secs(3), "the tombstone", || {
        let served = keyed::records(&cluster[A].connect().read_batches(T, 0));
        served.into_values().any(|record| record == "gone")
    });

    cluster[C].restart();
    cluster.elect(T, C);
    wait_until("the tombstone to go everywhere", || {
        [A, B, C].into_iter().all(|id| held(&cluster, id) == ["kept=3"])
    });
    let served = keyed::records(&cluster[C].connect().read_batches(T, 0));
    assert_eq!(served.into_values().collect::<Vec<_>>(), ["kept=3"]);
}
