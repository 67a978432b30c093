//! Followers hold what their leader does, byte for byte, and drop what it drops.

use larch_tests::raw::{headers_in, numbered};
use larch_tests::tools::admin_until;
use larch_tests::{Broker, Cluster, UNHURRIED, wait_for_ok, wait_until};

use crate::support::*;

/// Each batch of [`numbered::BATCH`] records gets a segment of its own.
const SMALL_SEGMENTS: &str = "segment.bytes=150000";

#[test]
fn followers_are_sent_the_leaders_bytes_by_the_path_of_the_cluster_transport() {
    for (builder, used, unused) in
        [(three(), "sendfile", "copy"), (three().tls(), "copy", "sendfile")]
    {
        let cluster = builder.toml(UNHURRIED).start();
        cluster.create_on(T, &[1, 2, 3], &[SMALL_SEGMENTS]);
        cluster.append(T, 0..2000);
        // Acknowledged, so there is nothing to wait for.
        let stored = cluster.stored(1, T);
        assert!(cluster.stored(2, T) == stored && cluster.stored(3, T) == stored);

        let sent = |path| cluster[1].metric("larch_fetch_bytes_total", &[("path", path)]);
        wait_until("both copies to be counted", || sent(used) >= Some(2.0 * stored.len() as f64));
        assert_eq!(sent(unused).unwrap_or(0.0), 0.0);
        cluster.assert_replicas_hold(T, 0..2000);
    }
}

#[test]
fn replicas_stay_equal_while_each_leads_in_turn() {
    let cluster = three().start();
    cluster.create_on(T, &[1, 2, 3], &[SMALL_SEGMENTS]);
    for (turn, leader) in (0..).zip([2, 3, 1, 3, 2, 1]) {
        cluster.append(T, turn * 300..(turn + 1) * 300);
        cluster.elect(T, leader);
    }
    cluster.assert_replicas_hold(T, 0..1800);
    let mut epochs =
        Vec::from_iter(headers_in(&cluster.stored(3, T)).iter().map(|it| it.leader_epoch));
    epochs.dedup();
    assert!(epochs.len() >= 6 && epochs.is_sorted(), "{epochs:?}");
}

/// Waits until no node stores a batch below `offset`.
#[track_caller]
fn wait_all_begin_at(cluster: &Cluster, offset: i64) {
    wait_for_ok(&format!("every replica to begin at {offset}"), || {
        let first = |id| Some(headers_in(&cluster.stored(id, T)).first()?.base_offset.to_wire());
        let firsts = [1, 2, 3].map(first);
        (firsts == [Some(offset); 3]).then_some(()).ok_or(format!("{firsts:?}"))
    });
}

#[test]
fn deleted_records_stay_deleted_whichever_follower_leads_next() {
    let mut cluster = three().toml(UNHURRIED).start();
    cluster.create_on(T, &[1, 2, 3], &[SMALL_SEGMENTS]);
    cluster.append(T, 0..1000);
    assert_eq!(cluster[1].connect().delete_records(T, 0, 450), Ok(450));
    // Its answer means that the followers have trimmed too.
    cluster[1].stop();
    assert_eq!(cluster.read(T), 450..1000);

    cluster[1].restart();
    wait_all_begin_at(&cluster, 400);
    for leader in [1, 2, 3] {
        cluster.elect(T, leader);
        cluster.assert_replicas_hold(T, 450..1000);
    }
}

#[test]
fn a_follower_whose_end_was_trimmed_while_it_was_away_begins_again_at_the_leaders_start() {
    let mut cluster = three().toml(UNHURRIED).start();
    cluster.create_on(T, &[1, 2, 3], &[SMALL_SEGMENTS]);
    cluster.append(T, 0..400);
    cluster[3].stop();
    cluster.append(T, 400..1600);
    // Within a batch, so the follower's first one begins below its start.
    assert_eq!(cluster[1].connect().delete_records(T, 0, 1050), Ok(1050));

    cluster[3].restart();
    wait_all_begin_at(&cluster, 1000);
    cluster.elect(T, 3);
    cluster.append(T, 1600..1800);
    cluster.assert_replicas_hold(T, 1050..1800);
}

#[test]
fn retention_reaches_the_followers() {
    let cluster = three().start();
    cluster.create_on(T, &[1, 2, 3], &[SMALL_SEGMENTS]);
    cluster.append(T, 0..1000);
    admin_until(0, &cluster[1], "topic config t retention.bytes=1");
    let last = 1000 - numbered::BATCH;
    wait_all_begin_at(&cluster, last);
    cluster.elect(T, 3);
    cluster.assert_replicas_hold(T, last..1000);
}
