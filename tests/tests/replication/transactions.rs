//! Transactions whose coordinators and leaders die, and whose markers are compacted.

use std::time::Duration;

use larch_protocol::ErrorCode;
use larch_protocol::batch::{Marker, batches};
use larch_protocol::topic_name::{OFFSETS, TRANSACTIONS};
use larch_protocol::wire::OffsetFetchRequest;
use larch_tests::raw::request;
use larch_tests::raw::transactor::*;
use larch_tests::tools::admin;
use larch_tests::{Broker, Cluster, UNHURRIED, wait_until};
use nix::sys::signal::Signal;

use crate::support::*;

/// Makes the producer's coordinator lead the topic, and kills it. Gives it, and a node that lives.
fn kill_coordinator_and_leader(cluster: &mut Cluster, producer: &Transactor) -> (i32, i32) {
    let (victim, _) = coordinator(cluster, TRANSACTION_KEY, &producer.id);
    cluster.elect(T, victim);
    cluster.kill_nodes(&[victim]);
    (victim, cluster.others(victim)[0])
}

#[test]
fn records_and_offsets_take_effect_together_or_not_at_all_when_coordinator_and_leader_die_between()
{
    let mut cluster = three().start();
    cluster.create_on(T, &[1, 2, 3], &[]);
    let mut producer = Transactor::start(&cluster, "x", Style::New);
    coordinator(&cluster, GROUP_KEY, "g");
    for (value, offset, goes_on) in [("both", 1, true), ("neither", 2, false)] {
        cluster.wait_whole();
        producer.write(&cluster, T, 0, &[value]).unwrap();
        let (victim, survivor) = kill_coordinator_and_leader(&mut cluster, &producer);
        let via = &cluster[survivor];
        producer.commit_offset(via, "g", T, offset).unwrap();
        match goes_on {
            true => producer.finish(via, true),
            false => drop(Transactor::start(via, "x", Style::Old)),
        }
        assert_eq!(read_committed(via, T, 0), (vec!["both".into()], 2 * offset));
        assert_eq!(offset_of(via, "g", T, true), Ok(1));
        cluster[victim].restart();
        cluster.wait_all_in_sync(T);
    }
}

#[test]
fn a_commit_that_was_decided_is_finished_by_the_next_coordinator() {
    // The topic's only replica is on a node that has no part of the internal topics.
    let mut cluster = three().start();
    let mut producer = Transactor::start(&cluster, "x", Style::Old);
    coordinator(&cluster, GROUP_KEY, "g");
    let alone = cluster.add_node();
    cluster.wait_whole();
    cluster.create_on(T, &[alone], &[]);
    producer.write(&cluster, T, 0, &["a"]).unwrap();
    producer.commit_offset(&cluster, "g", T, 1).unwrap();

    cluster[alone].stop();
    producer.end(&cluster, true).unwrap();
    wait_until("the offset to count", || offset_of(&cluster, "g", T, true) == Ok(1));
    assert_eq!(&*producer.describe(&cluster).transaction_state, "PrepareCommit");
    let (victim, _) = coordinator(&cluster, TRANSACTION_KEY, "x");
    cluster.kill_nodes(&[victim]);
    cluster[alone].restart();
    producer.wait_state(&cluster[alone], "CompleteCommit");
    assert_eq!(read_committed(&cluster[alone], T, 0), (vec!["a".into()], 2));
}

#[test]
fn a_coordinator_that_was_replaced_while_it_slept_gives_no_old_offset_as_stable() {
    let mut cluster = three().proxied().toml("cluster.replica_lag_max = '2s'").start();
    cluster.create_on(T, &[1, 2, 3], &[]);
    let mut producer = Transactor::start(&cluster, "x", Style::New);
    assert_eq!(offset_of(&cluster, "g", T, true), Ok(-1));
    cluster.wait_whole();
    let (sleeper, _) = coordinator(&cluster, GROUP_KEY, "g");
    let (mut stale, awake) = (cluster[sleeper].connect(), cluster.others(sleeper)[0]);
    let request = offset_request("g", T, true);
    assert_eq!(stale.call(&request, 7).error_code, 0);
    cluster[sleeper].signal(Signal::SIGSTOP);
    cluster.isolate(sleeper);

    let via = &cluster[awake];
    let leads = |topic| {
        let led = via.connect().call(&request::metadata(&[topic], false), 12).topics.remove(0);
        led.partitions.iter().any(|it| it.leader_id == sleeper)
    };
    wait_until("others to lead", || !leads(OFFSETS) && !leads(TRANSACTIONS));
    producer.commit_offset(via, "g", T, 1).unwrap();
    producer.finish(via, true);
    assert_eq!(offset_of(via, "g", T, true), Ok(1));

    stale.send(&request, 7);
    cluster[sleeper].signal(Signal::SIGCONT);
    let reply = stale.receive::<OffsetFetchRequest>();
    let sends_it_on = [ErrorCode::NOT_COORDINATOR, ErrorCode::COORDINATOR_LOAD_IN_PROGRESS];
    assert!(sends_it_on.contains(&ErrorCode(reply.error_code)), "{reply:?}");
}

#[test]
fn a_coordinator_with_too_few_followers_still_gives_stable_offsets() {
    let mut cluster = three().start();
    cluster.create_on(T, &[1, 2, 3], &[]);
    let mut producer = Transactor::start(&cluster, "x", Style::New);
    producer.commit_offset(&cluster, "g", T, 1).unwrap();
    producer.finish(&cluster, true);
    cluster.wait_whole();
    let (leader, _) = coordinator(&cluster, GROUP_KEY, "g");
    admin(&cluster[leader], &format!("topic config {OFFSETS} min.insync.replicas=3")).success();
    let follower = cluster.others(leader)[0];
    cluster[follower].stop();
    // This is made later, so its leader has heard that the follower is gone.
    cluster.create_on("later", &[leader], &[]);
    assert_eq!(offset_of(&cluster[leader], "g", T, true), Ok(1));
}

#[test]
fn a_write_waits_for_a_silent_coordinator_no_longer_than_its_timeout() {
    let cluster = three().toml(UNHURRIED).start();
    let producer = Transactor::start(&cluster, "x", Style::New);
    let (silent, _) = coordinator(&cluster, TRANSACTION_KEY, "x");
    let leader = cluster.others(silent)[0];
    cluster.create_on(T, &[leader], &[]);
    let mut request = producer.produce_request(T, 0, &["a"]);
    request.timeout_ms = 1;
    let mut connection = cluster.connect_to_leader(T, 0);
    cluster[silent].signal(Signal::SIGSTOP);
    let refusal = connection.call(&request, 12).responses.remove(0).partition_responses.remove(0);
    assert_eq!(ErrorCode(refusal.error_code), ErrorCode::NOT_ENOUGH_REPLICAS);
    let cause = refusal.error_message.unwrap();
    assert!(cause.contains("REQUEST_TIMED_OUT"), "{cause:?}");
}

#[test]
fn an_abort_stays_hidden_when_a_replica_that_was_away_during_compaction_leads() {
    let mut cluster = apart(0).toml(UNHURRIED).start();
    let mut producer = Transactor::start(&cluster, "x", Style::New);
    assert_eq!([(); 3].map(|()| cluster.add_node()), [A, B, C]);
    cluster.wait_whole();
    let configs = ["cleanup.policy=compact", "max.compaction.lag.ms=200", "delete.retention.ms=0"];
    cluster.create_on(T, &[A, B, C], &configs);
    producer.write(&cluster, T, 0, &["k=committed"]).unwrap();
    producer.finish(&cluster, true);
    producer.write(&cluster, T, 0, &["k=aborted"]).unwrap();
    cluster[C].stop();

    producer.finish(&cluster, false);
    // A producer's last marker would be kept in any case.
    producer.write(&cluster, T, 0, &["later=1"]).unwrap();
    producer.finish(&cluster, true);
    let has_aborted =
        |cluster: &Cluster, id| cluster.stored(id, T).windows(7).any(|it| it == b"aborted");
    wait_until("the others to compact", || !has_aborted(&cluster, A) && !has_aborted(&cluster, B));
    let has_marker = |cluster: &Cluster, id| {
        let stored = cluster.stored(id, T);
        let mut all = batches(&stored).flatten();
        all.any(|it| it.header.base_offset.0 == 3 && Marker::of(&it).is_some())
    };
    // Its retention is over, and a pass is looked for every second.
    assert_lasts(Duration::from_secs(3), "the abort's marker", || has_marker(&cluster, A));
    assert!(has_aborted(&cluster, C));

    cluster[C].restart();
    cluster.elect(T, C);
    let expected = (vec!["k=committed".into(), "later=1".into()], 6);
    assert_eq!(read_committed(&cluster, T, 0), expected);
    wait_until("it to compact too", || !has_aborted(&cluster, C));
    wait_until("the marker to go", || !has_marker(&cluster, A));
    assert_eq!(read_committed(&cluster, T, 0), expected);
}
