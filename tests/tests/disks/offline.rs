//! What clients and operators see of a directory that is offline, and what the broker still does.

use larch_protocol::wire::DescribeLogDirsRequest;
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::request;
use larch_tests::{Broker, wait_until};

use crate::faultfs::{Fault, FaultFs, Op};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{EIO, Rig, SEGMENTS, SICK, WELL, patient_broker};

/// A broker whose sick directory has failed a write, and the reason that it logged.
fn after_a_failure() -> (Rig, String) {
    let rig = Rig::setup().start();
    append(&rig.larch, SICK, 0..BATCH);
    rig.disk.inject(Fault::eio(&[Op::Write], SEGMENTS).times(1));
    assert!(rig.larch.connect().produce(SICK, 0, batch_for(0..1)).is_err());
    let reason = rig.wait_offline("write");
    (rig, reason)
}

#[test]
fn metadata_shows_no_leader_and_the_offline_replica_until_the_directory_returns() {
    let (rig, _) = after_a_failure();
    let mut connection = rig.larch.connect();
    let mut describe = |topic| {
        let mut reply = connection.call(&request::metadata(&[topic], false), 12);
        let it = reply.topics.remove(0).partitions.remove(0);
        ((ErrorCode(it.error_code), it.leader_id, it.offline_replicas), it.leader_epoch)
    };
    let (led, (sick, epoch)) = ((ErrorCode::NONE, 1, vec![]), describe(SICK));
    assert_eq!(sick, (ErrorCode::LEADER_NOT_AVAILABLE, -1, vec![1]));
    assert_eq!(describe(WELL).0, led);
    assert_eq!(rig.larch.metric("larch_partitions", &[("state", "offline")]), Some(1.0));

    rig.bring_online();
    assert_serves(&rig.larch, SICK, 0..BATCH);
    let (sick, later_epoch) = describe(SICK);
    assert!(sick == led && later_epoch > epoch, "{sick:?} in {later_epoch}, after {epoch}");
}

#[test]
fn clients_get_kafka_storage_error_or_not_leader_below_fetch_v6() {
    let (rig, _) = after_a_failure();
    let (mut connection, storage) = (rig.larch.connect(), ErrorCode::KAFKA_STORAGE_ERROR);
    for version in 4..=12 {
        let reply = connection.call(&request::fetch(SICK, [(0, 0)]), version);
        let expected = if version < 6 { ErrorCode::NOT_LEADER_OR_FOLLOWER } else { storage };
        assert_eq!(ErrorCode(reply.responses[0].partitions[0].error_code), expected, "v{version}");
    }
    assert_eq!(connection.produce(SICK, 0, batch_for(0..1)), Err(storage));
    assert_eq!(connection.list_offset(SICK, 0, request::LATEST), Err(storage));
    assert_eq!(connection.delete_records(SICK, 0, 1), Err(storage));
}

#[test]
fn a_fetch_that_waits_at_the_end_hears_that_its_directory_has_failed() {
    let rig = Rig::setup().start();
    let mut waiting = request::fetch(SICK, [(0, 0)]);
    waiting.max_wait_ms = 3_600_000;
    let mut connection = rig.larch.connect();
    connection.send(&waiting, 12);
    wait_until("the fetch to wait", || rig.larch.metric("larch_waiting_fetches", &[]) == Some(1.0));
    rig.disk.inject(Fault::eio(Op::ANY, "*"));
    let outcome = Fetching(connection).finish();
    assert!(matches!(outcome, Err(Refused::Code(code)) if code.is_retriable()), "{outcome:?}");
}

#[test]
fn describe_log_dirs_and_dir_list_show_the_directory_with_its_reason() {
    let (rig, reason) = after_a_failure();
    let reply = rig.larch.connect().call(&message!(DescribeLogDirsRequest { topics: None }), 4);
    let listed = rig.larch.admin_json(&["dir", "list"]);
    let sick = (rig.sick_dir(), ErrorCode::KAFKA_STORAGE_ERROR, "offline", Some(&*reason));
    for (dir, code, state, reason) in [sick, (rig.well_dir(), ErrorCode::NONE, "online", None)] {
        let path = dir.to_str().unwrap();
        let described = reply.results.iter().find(|it| &*it.log_dir == path).expect(path);
        assert_eq!(ErrorCode(described.error_code), code);
        let listed = listed.iter().find(|it| it["path"] == path).expect(path);
        assert_eq!((listed["state"].as_str(), listed["reason"].as_str()), (Some(state), reason));
    }
}

#[test]
fn new_replicas_avoid_an_offline_directory() {
    let (rig, _) = after_a_failure();
    rig.larch.connect().create_topic("fresh", 8, &[]);
    assert!((0..8).all(|index| rig.well_dir().join(format!("fresh-{index}")).is_dir()));
    append(&rig.larch, "fresh", 0..BATCH);
    assert_eq!(rig.disk.count(Op::ANY, "fresh*").calls, 0);
}

#[test]
fn the_broker_stays_up_with_every_log_directory_offline() {
    let disk = FaultFs::mount();
    let dirs = ["a", "b"].map(|name| disk.path().join(name));
    let mut larch = patient_broker().log_dirs(&dirs).start();
    larch.connect().create_topic("t", 1, &[]);
    append(&larch, "t", 0..BATCH);

    disk.inject(Fault::eio(Op::ANY, "*"));
    for restarted in [false, true] {
        if restarted {
            larch.restart();
        }
        dirs.iter().for_each(|dir| larch.wait_dir_state(dir, "offline"));
        assert_eq!(larch.logged("ERROR").len(), 2);
        assert_eq!(larch.http_get("/healthz").0, 200);
        let refused = larch.connect().produce("t", 0, batch_for(0..1));
        assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));
    }
    larch.connect().call(&request::create_topic("homeless", 1, &[]), 7);

    disk.clear_all();
    dirs.iter().for_each(|dir| _ = larch.dir_online(dir).success());
    assert_serves(&larch, "t", 0..BATCH);
    append_when_possible(&larch, "homeless", 0..BATCH);
}

#[test]
fn the_broker_exits_when_its_metadata_directory_fails() {
    for op in [Op::Write, Op::Sync] {
        let disk = FaultFs::mount();
        let mut larch = patient_broker().metadata_dir(disk.path().join("meta")).start();
        larch.connect().create_topic("t", 1, &[]);
        append(&larch, "t", 0..BATCH);

        disk.inject(Fault::eio(&[op], "*"));
        let reply = larch.connect().try_call(&request::create_topic("unsaved", 1, &[]), 7);
        assert!(reply.is_err() || reply.unwrap().topics[0].error_code != 0);
        larch.wait().exited(1).complains(&[
            "metadata directory",
            disk.path().to_str().unwrap(),
            EIO,
        ]);

        disk.clear_all();
        larch.restart();
        assert_serves(&larch, "t", 0..BATCH);
    }
}
