//! Leaders that stop, die, are cut off and return, as their clients see it.

use std::time::Duration;

use larch_protocol::ErrorCode;
use larch_tests::raw::request::{self, LATEST};
use larch_tests::raw::{numbered, records_in};
use larch_tests::{Broker, Cluster, UNHURRIED, wait_until};

use crate::support::*;

#[test]
fn sigterm_has_handed_the_leadership_over_by_the_time_the_process_ends() {
    let mut cluster = apart(3).toml(UNHURRIED).start();
    cluster.create_on(T, &[A, B, C], &[]);
    cluster.append(T, 0..10);
    cluster[A].stop();
    let after = cluster.partition(CONTROLLER, T).unwrap();
    assert!(matches!(after.leader, Some(B | C)) && after.in_sync == [B, C], "{after:?}");
    cluster.append(T, 10..20);
    cluster[A].restart();
    cluster.assert_replicas_hold(T, 0..20);
}

#[test]
fn the_preferred_leader_returns_by_itself_unless_that_is_set_to_never() {
    for (after, returns) in [("500ms", true), ("never", false)] {
        let setting = format!("cluster.preferred_leader_after = '{after}'");
        let mut cluster = Cluster::builder(3).toml(&setting).start();
        cluster.create_on(T, &[3, 1, 2], &[]);
        cluster.append(T, 0..10);
        cluster[3].stop();
        cluster.append(T, 10..1000);
        cluster[3].restart();
        cluster.wait_all_in_sync(T);
        if returns {
            cluster.wait_partition(T, "its preferred leader", |it| it.leader == Some(3));
        } else {
            let stays = || cluster.partition(3, T).unwrap().leader != Some(3);
            assert_lasts(Duration::from_secs(2), "the successor's lead", stays);
        }
        cluster.append(T, 1000..1010);
        cluster.assert_replicas_hold(T, 0..1010);
    }
}

#[test]
fn a_leader_that_is_cut_off_from_everyone_stops_naming_itself_and_acknowledges_nothing() {
    let mut cluster = three().proxied().toml("cluster.replica_lag_max = '2s'").start();
    // As the controller too, it hears of no change from anybody.
    let lonely = cluster.wait_whole().controller.to_wire();
    cluster.create_on(T, &[vec![lonely], cluster.others(lonely)].concat(), &[]);
    cluster.append(T, 0..10);
    cluster.isolate(lonely);

    let waiting = cluster[lonely].connect().produce(T, 0, doomed(10));
    assert_eq!(waiting, Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    assert_ne!(cluster.partition(lonely, T).unwrap().leader, Some(lonely));
    let mut stale = cluster[lonely].connect();
    assert_eq!(stale.produce_to_leader_alone(T, doomed(1)), Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    assert_eq!(ErrorCode(stale.fetch(T, 0, 0).error_code), ErrorCode::NOT_LEADER_OR_FOLLOWER);

    cluster.append(T, 10..15);
    cluster.rejoin(lonely);
    cluster.assert_replicas_hold(T, 0..15);
}

#[test]
fn a_leader_without_a_controller_carries_on_while_its_in_sync_set_does() {
    let mut cluster = apart(3).start();
    cluster.create_on(T, &[A, B, C], &[]);
    // Once this is committed, every replica has been recorded and follows.
    cluster.append(T, 0..1);
    cluster[CONTROLLER].kill();
    let mut end = 1;
    // Longer than a session.
    assert_lasts(Duration::from_secs(4), "writing", || {
        end += 1;
        cluster[A].connect().produce(T, 0, numbered::batch(end - 1..end)) == Ok(end - 1)
    });
    cluster[CONTROLLER].restart();
    cluster.assert_replicas_hold(T, 0..end);
}

#[test]
fn five_batches_whose_replies_died_with_the_leader_are_stored_once_at_their_first_offsets() {
    // The followers have all five, or only the first three.
    for copied in [5, 3] {
        let mut cluster = apart(3).toml(NO_LAG_LIMIT).start();
        cluster.create_on(T, &[A, B, C], &[]);
        let firsts = [0, 10, 20, 30, 40];
        let requests = firsts.map(|at| request::produce(T, [(0, numbered::batch(at..at + 10))]));
        let mut deaf = cluster[A].connect();
        requests[..copied].iter().for_each(|request| deaf.send(request, 11));
        wait_until("the batches to commit", || cluster.read(T).end == 10 * copied as i64);
        [B, C].into_iter().for_each(|follower| cluster.cut(A, follower));
        requests[copied..].iter().for_each(|request| deaf.send(request, 11));
        wait_until("the leader to have all", || records_in(&cluster.stored(A, T)).len() == 50);
        cluster[A].kill();

        let successor = cluster.wait_successor(T, A);
        let mut retrying = cluster[successor].connect();
        retrying.wait_served(T, 0..1);
        for (request, first) in requests.iter().zip(firsts) {
            assert_eq!(retrying.try_produce(request).unwrap(), Ok(first));
        }
        assert_eq!(cluster.read(T), 0..50);
    }
}

#[test]
fn a_client_without_leader_epochs_is_never_out_of_range_at_a_new_leader_whose_watermark_lags() {
    let cluster = apart(3).toml(UNHURRIED).toml(NO_LAG_LIMIT).start();
    cluster.create_on(T, &[A, B, C], &[]);
    cluster.append(T, 0..10);
    // B gets ten more records, and never hears that they were committed.
    cluster.cut(A, C);
    write_uncommitted(&cluster, A, numbered::batch(10..20), 10);
    wait_copied(&cluster, A, B);
    cluster.cut_one_way(A, B);
    cluster.mend(A, C);
    wait_until("a consumer to see all twenty", || cluster.read(T) == (0..20));

    cluster.cut(B, C);
    cluster.elect(T, B);
    let mut consumer = cluster[B].connect();
    wait_until("B to serve", || consumer.fetch(T, 0, 0).error_code == 0);
    assert_eq!(consumer.fetch(T, 0, 0).high_watermark, 10, "its watermark does not lag");
    // The oldest version has no field for an epoch, and in the newest it is left out.
    for (version, offset) in [(4, 15), (4, 20), (12, 15), (12, 20)] {
        let reply = consumer.call(&request::fetch(T, [(0, offset)]), version).responses.remove(0);
        let code = ErrorCode(reply.partitions[0].error_code);
        assert!(code.is_retriable() && code != ErrorCode::OFFSET_OUT_OF_RANGE, "{code}");
    }
    for timestamp in [LATEST, 0] {
        assert_eq!(consumer.list_offset(T, 0, timestamp), Err(ErrorCode::OFFSET_NOT_AVAILABLE));
    }

    [A, C].into_iter().for_each(|follower| cluster.mend(B, follower));
    cluster.append(T, 20..30);
    let reply = consumer.call(&request::fetch(T, [(0, 20)]), 4).responses.remove(0);
    assert_eq!(records_in(reply.partitions[0].records.as_ref().unwrap())[0].0, 20);
    cluster.assert_replicas_hold(T, 0..30);
}

#[test]
fn a_page_cache_topic_keeps_its_records_through_a_kill_of_its_leader_and_then_of_all() {
    let mut cluster = three().start();
    cluster.create_on(T, &[1, 2, 3], &["larch.durability=page-cache"]);
    cluster.append(T, 0..1000);
    cluster[1].kill();
    cluster.append(T, 1000..2000);
    cluster[1].restart();
    cluster.assert_replicas_hold(T, 0..2000);

    cluster.append(T, 2000..3000);
    cluster.kill_nodes(&[1, 2, 3]);
    cluster.start_nodes(&[1, 2, 3]);
    assert_eq!(cluster.read(T), 0..3000);
    cluster.append(T, 3000..3010);
    cluster.assert_replicas_hold(T, 0..3010);
}
