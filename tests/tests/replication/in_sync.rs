//! The in-sync set, its minimum, and the high watermark.

use larch_protocol::ErrorCode;
use larch_protocol::wire::ProduceRequest;
use larch_tests::raw::{numbered, records_in, request};
use larch_tests::tools::{admin_until, client};
use larch_tests::{Broker, Cluster, Run, Transport, UNHURRIED, wait_until};

use crate::support::*;

/// Asserts that no kind of reader gets a record from `end` on.
#[track_caller]
fn assert_readers_stop_at(cluster: &Cluster, leader: i32, end: i64) {
    for transport in Transport::BOTH {
        let mut consumer = cluster[leader].connect_over(transport);
        assert_eq!(consumer.offsets(T, 0), 0..end);
        for (from, records) in [(0, end), (end, 0)] {
            let reply = consumer.fetch(T, 0, from);
            assert_eq!((reply.error_code, reply.high_watermark), (0, end));
            assert_eq!(records_in(&reply.records.unwrap()).len() as i64, records);
        }
    }
    let brokers = cluster[leader].address(Transport::Plain);
    let printed = client("larch-consumer", &brokers, "-t t -e").run().success().text();
    assert_eq!(printed.lines().count() as i64, end);
}

#[test]
fn a_record_is_neither_acknowledged_nor_served_until_every_in_sync_replica_has_it() {
    let cluster = apart(3).toml(UNHURRIED).toml(NO_LAG_LIMIT).start();
    cluster.create_on(T, &[A, B, C], &[]);
    cluster.append(T, 0..10);
    cluster.cut(A, C);

    let mut request = request::produce(T, [(0, numbered::batch(10..20))]);
    let mut patient = cluster[A].connect();
    patient.send(&request, 11);
    wait_until("B to have the batch", || records_in(&cluster.stored(B, T)).len() == 20);
    // The same batch again is a duplicate, and must wait as the first does.
    request.timeout_ms = 500;
    let impatient = cluster[A].connect().try_produce(&request).unwrap();
    assert_eq!(impatient, Err(ErrorCode::REQUEST_TIMED_OUT));
    assert_readers_stop_at(&cluster, A, 10);

    cluster.mend(A, C);
    let reply = patient.receive::<ProduceRequest>().responses.remove(0).partition_responses;
    assert_eq!((reply[0].error_code, reply[0].base_offset), (0, 10));
    cluster.assert_replicas_hold(T, 0..20);
}

#[test]
fn below_the_minimum_acks_all_is_refused_and_the_watermark_stands_still() {
    let mut cluster = apart(3).toml(UNHURRIED).start();
    cluster.create_on(T, &[A, B, C], &[]);
    cluster[C].stop();
    cluster.append(T, 0..10);
    // Of three replicas, two are the default minimum.
    cluster[B].stop();
    cluster.wait_in_sync(T, &[A]);
    let refused = cluster[A].connect().produce(T, 0, doomed(10));
    assert_eq!(refused, Err(ErrorCode::NOT_ENOUGH_REPLICAS));
    write_uncommitted(&cluster, A, numbered::batch(10..20), 10);
    assert_readers_stop_at(&cluster, A, 10);
    let below = || cluster[A].metric("larch_partitions", &[("state", "under_min_isr")]);
    wait_until("the metric to show it", || below() == Some(1.0));

    cluster.start_nodes(&[B, C]);
    cluster.append(T, 20..30);
    cluster.assert_replicas_hold(T, 0..30);
}

#[test]
fn a_topics_own_minimum_counts_and_lowering_it_lets_writes_resume() {
    let mut cluster = apart(3).toml(UNHURRIED).start();
    cluster.create_on(T, &[A, B, C], &["min.insync.replicas=3"]);
    cluster.append(T, 0..10);
    cluster[C].stop();
    cluster.wait_in_sync(T, &[A, B]);
    let refused = cluster[A].connect().produce(T, 0, doomed(10));
    assert_eq!(refused, Err(ErrorCode::NOT_ENOUGH_REPLICAS));

    admin_until(0, &cluster[A], "topic config t min.insync.replicas=2");
    cluster.append(T, 10..20);
    cluster[C].restart();
    cluster.assert_replicas_hold(T, 0..20);
}

#[test]
fn a_follower_that_lags_while_its_heartbeat_goes_on_is_dropped_and_joins_again() {
    let cluster = apart(3).toml(UNHURRIED).toml("cluster.replica_lag_max = '2s'").start();
    cluster.create_on(T, &[A, B, C], &[]);
    cluster.append(T, 0..10);
    cluster.cut(A, C);
    cluster.append(T, 10..1000);
    cluster.wait_in_sync(T, &[A, B]);
    let status = cluster.wait_status(CONTROLLER, "a status", |_| true);
    assert!(status.under_replicated == 1 && !status.nodes.iter().any(|it| it.fenced), "{status:?}");
    admin_until(1, &cluster[A], "cluster status");
    admin_until(1, &cluster[A], &format!("partition elect t:0 --leader {C}"))
        .complains(&["not in sync"]);

    cluster.mend(A, C);
    cluster.assert_replicas_hold(T, 0..1000);
}
