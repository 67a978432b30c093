//! Tails that were never committed are cut, by leader epoch, wherever they have got to.

use larch_protocol::ErrorCode;
use larch_tests::raw::numbered;
use larch_tests::raw::request;
use larch_tests::tools::wait_logged;
use larch_tests::{Broker, UNHURRIED, wait_until};

use crate::support::*;

#[test]
fn a_killed_leader_drops_its_uncommitted_tail_when_it_returns() {
    // The new leader's log ends before the old one's, or after it.
    for end in [15, 500] {
        let mut cluster = apart(3).toml(NO_LAG_LIMIT).start();
        cluster.create_on(T, &[A, B, C], &[]);
        cluster.append(T, 0..10);
        [B, C].into_iter().for_each(|follower| cluster.cut(A, follower));
        write_uncommitted(&cluster, A, doomed(100), 10);
        cluster[A].kill();
        cluster.append(T, 10..end);

        [B, C].into_iter().for_each(|follower| cluster.mend(A, follower));
        assert!(has_doomed(&cluster.stored(A, T)));
        cluster[A].restart();
        cluster.elect(T, A);
        cluster.assert_replicas_hold(T, 0..end);
    }
}

#[test]
fn a_follower_that_sleeps_through_leaders_a_b_a_drops_its_uncommitted_tail() {
    let mut cluster = apart(3).toml(NO_LAG_LIMIT).start();
    cluster.create_on(T, &[A, B, C], &[]);
    cluster.append(T, 0..10);
    cluster.cut(A, B);
    write_uncommitted(&cluster, A, doomed(10), 10);
    wait_copied(&cluster, A, C);
    cluster.pause(C);

    cluster.elect(T, B);
    write_uncommitted(&cluster, B, numbered::batch(10..20), 10);
    cluster.mend(A, B);
    cluster.append(T, 20..30);
    cluster.elect(T, A);
    cluster.append(T, 30..40);

    // It wakes to the same leader, at an offset where one of that leader's batches begins.
    assert!(has_doomed(&cluster.stored(C, T)));
    cluster.resume(C);
    cluster.elect(T, C);
    cluster.assert_replicas_hold(T, 0..40);
}

#[test]
fn a_follower_never_appends_a_reply_whose_file_was_truncated_while_it_was_in_flight() {
    let mut cluster = apart(3).toml(UNHURRIED).toml(NO_LAG_LIMIT).start();
    cluster.create_on(T, &[A, B, C], &[]);
    cluster.append(T, 0..10);
    cluster.cut(A, B);
    cluster.cut_one_way(A, C);
    // So C goes on taking A for its leader.
    cluster.cut(CONTROLLER, C);
    write_uncommitted(&cluster, A, doomed(40), 10);
    let before = cluster.stored(A, T);
    wait_until("the tail to be on its way to C", || has_doomed(&cluster.held_replies(A, C)));
    cluster.pause(C);

    cluster.elect(T, B);
    write_uncommitted(&cluster, B, numbered::batch(10..60), 10);
    cluster.mend(A, B);
    wait_copied(&cluster, B, A);

    // Cutting the file has zeroed the rest of the page that `sendfile` had queued.
    cluster.mend(A, C);
    cluster.resume(C);
    wait_logged(&cluster[C], &["t-0", "fetching again"]);
    assert!(before.starts_with(&cluster.stored(C, T)), "C has bytes that A never had");

    cluster.mend(CONTROLLER, C);
    cluster.elect(T, C);
    cluster.assert_replicas_hold(T, 0..60);
}

#[test]
fn a_returning_leader_that_had_trimmed_more_than_its_successor_keeps_its_copy() {
    let mut cluster = apart(3).toml(NO_LAG_LIMIT).start();
    cluster.create_on(T, &[A, B, C], &[]);
    cluster.append(T, 0..100);
    cluster.cut(A, B);
    cluster.cut(A, C);
    let mut trim = request::delete_records(T, 0, 1);
    trim.timeout_ms = 100;
    let reply = cluster[A].connect().call(&trim, 2);
    assert_eq!(reply.topics[0].partitions[0].error_code, ErrorCode::REQUEST_TIMED_OUT.0);
    cluster[A].kill();
    cluster.wait_successor(T, A);
    cluster.mend(A, B);
    cluster.mend(A, C);

    cluster[A].restart();
    cluster.append(T, 100..110);
    cluster.elect(T, A);
    assert_eq!(cluster.read(T), 1..110);
}
