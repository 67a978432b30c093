//! Moves between a broker's directories, while clients and operators go on with their work.

mod faults;
pub mod support;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use larch_protocol::wire::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use larch_protocol::wire::{AlterReplicaLogDirsRequest, DescribeLogDirsRequest};
use larch_protocol::{ErrorCode, message};
use larch_tests::{Broker, Larch, Process, Run, Transport, program, wait_for, wait_until};
use serde_json::json;

use crate::faultfs::{Fault, Op};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{Reads, Rig, SEGMENTS, SICK, WELL};
use support::*;

fn alter(larch: &Larch, topic: &str, partition: i32, to: &Path) -> ErrorCode {
    let partitions = vec![partition];
    let topics = vec![message!(AlterReplicaLogDirTopic { name: topic.into(), partitions })];
    let dirs = vec![message!(AlterReplicaLogDir { path: to.to_str().unwrap().into(), topics })];
    let reply = larch.connect().call(&message!(AlterReplicaLogDirsRequest { dirs }), 2);
    ErrorCode(reply.results[0].partitions[0].error_code)
}

/// Each copy of a topic in DescribeLogDirs: its directory, whether it is future, its size and lag.
fn copies(larch: &Larch, topic: &str) -> Vec<(PathBuf, bool, i64, i64)> {
    let reply = larch.connect().call(&message!(DescribeLogDirsRequest { topics: None }), 4);
    let mut all = Vec::new();
    for dir in &reply.results {
        for it in dir.topics.iter().filter(|it| &*it.name == topic).flat_map(|it| &it.partitions) {
            all.push(((*dir.log_dir).into(), it.is_future_key, it.partition_size, it.offset_lag));
        }
    }
    all
}

fn move_under_load_and_raise_the_epoch(idempotent: bool) {
    let mut rig = Rig::setup().filled();
    let (larch, target) = (&rig.larch, rig.well_dir());
    let writer = Writer::new(larch, SICK, idempotent);
    let end = writer.during(larch, SICK, || drop(moving(larch, SICK, &target).run().success()));
    wait_only_in(larch, SICK, &target);
    let touches = |rig: &Rig| rig.disk.count(Op::ANY, "sick-0*").calls;
    assert!(touches(&rig) > 0);
    rig.disk.reset_counts();

    let described = json_of(&mut admin(larch, "topic describe sick", None));
    let epoch = described["partitions"][0]["leader_epoch"].as_u64().unwrap() + 1;
    assert_eq!(
        json_of(&mut admin(larch, "partition elect sick:0", None)),
        json!({"topic": SICK, "partition": 0, "leader": 1, "leader_epoch": epoch})
    );
    assert_eq!(larch.connect().produce(SICK, 0, writer.batch(end)), Ok(end));
    wait_until("the new epoch to be in the new directory", || {
        let mut dump = Command::new(program("larch-broker"));
        let dumped = json_of(dump.arg("dump").arg(target.join("sick-0/epochs")));
        dumped.to_string().contains(&format!("[{epoch},{end}]"))
    });
    assert_serves(larch, SICK, 0..end + Writer::BATCH);
    rig.assert_stays_online();
    rig.larch.stop();
    assert_eq!(touches(&rig), 0);

    rig.larch.restart();
    assert_serves(&rig.larch, SICK, 0..end + Writer::BATCH);
}

#[test]
fn a_move_under_an_idempotent_producer_carries_the_epoch_cache_and_leaves_the_old_path_alone() {
    move_under_load_and_raise_the_epoch(true);
}

#[test]
fn a_move_under_a_plain_producer_carries_the_epoch_cache_and_leaves_the_old_path_alone() {
    move_under_load_and_raise_the_epoch(false);
}

#[test]
fn batches_sent_during_the_pause_land_in_order_and_a_retry_from_before_it_is_not_stored_twice() {
    let rig = Rig::setup().start();
    append(&rig.larch, WELL, 0..RECORDS);
    let (writer, mut connection) = (Writer::new(&rig.larch, WELL, true), rig.larch.connect());
    let firsts = [0, 1, 2, 3].map(|n| RECORDS + n * Writer::BATCH);
    assert_eq!(connection.produce(WELL, 0, writer.batch(RECORDS)), Ok(RECORDS));

    // The copy's manifest is written while appends are paused.
    let pause = rig.disk.inject(Fault::hang(&[Op::Write], "*.staging/manifest*"));
    let mut command = move_until(&rig, pause, WELL, &rig.sick_dir());
    firsts.iter().for_each(|&at| send_batch(&mut connection, WELL, writer.batch(at)));
    assert_serves(&rig.larch, WELL, 0..firsts[1]);
    rig.disk.clear(pause);

    assert_eq!(firsts.map(|_| acknowledgement(&mut connection)), firsts.map(Ok));
    command.wait().success();
    wait_only_in(&rig.larch, WELL, &rig.sick_dir());
    assert_serves(&rig.larch, WELL, 0..firsts[3] + Writer::BATCH);
}

#[test]
fn alter_replica_log_dirs_moves_a_replica_that_shows_as_a_future_one_meanwhile() {
    let rig = Rig::setup().filled();
    let (larch, source, target) = (&rig.larch, rig.sick_dir(), rig.well_dir());
    assert_eq!(alter(larch, SICK, 0, &target.join("other")), ErrorCode::LOG_DIR_NOT_FOUND);
    assert_eq!(alter(larch, SICK, 1, &target), ErrorCode::REPLICA_NOT_AVAILABLE);
    assert_eq!(alter(larch, "absent", 0, &target), ErrorCode::REPLICA_NOT_AVAILABLE);
    let size = rig.disk.backing(rig.segment(0)).metadata().unwrap().len() as i64;

    let hold = hold_source(&rig);
    assert_eq!(alter(larch, SICK, 0, &target), ErrorCode::NONE);
    rig.disk.wait_hit(hold);
    let [present, (dir, future, copied, lag)] = &copies(larch, SICK)[..] else { panic!("not two") };
    assert_eq!((present, dir, future), (&(source.clone(), false, size, 0), &target, &true));
    assert!((1..=MIDWAY.start as i64).contains(copied), "{copied}");
    assert_eq!(*lag, RECORDS - copied * RECORDS / size);

    rig.disk.clear(hold);
    wait_only_in(larch, SICK, &target);
    assert_eq!(copies(larch, SICK), [(target, false, size, 0)]);
    assert_serves(larch, SICK, 0..RECORDS);
    admin(larch, "dir offline", &*source).run().success();
    assert_eq!(alter(larch, SICK, 0, &source), ErrorCode::KAFKA_STORAGE_ERROR);
}

#[test]
fn a_move_keeps_to_the_rate_and_shows_a_bar_only_on_a_terminal() {
    let rig = Rig::setup().env("LARCH_LIMITS__MOVE_RATE", "5MiB").filled();
    let started = Instant::now();
    let shown = run_on_terminal(&moving(&rig.larch, SICK, &rig.well_dir()), "").success().text();
    // Over 9.7 MiB, of which the last piece of 1 MiB need not be waited for.
    assert!(started.elapsed() > Duration::from_millis(1650), "{:?}", started.elapsed());
    assert!(shown.contains("moving sick:0") && shown.contains("MiB of "), "{shown}");

    let back = moving(&rig.larch, SICK, &rig.sick_dir()).run().success();
    assert_eq!(back.stderr, format!("sick:0 is in {}\n", rig.sick_dir().display()));
    assert_eq!(back.text(), "");
}

#[test]
fn a_move_shows_its_progress_and_a_cancel_leaves_the_replica_where_it_was() {
    let rig = Rig::setup().env("LARCH_LIMITS__MOVE_RATE", "64KiB").filled();
    let (larch, source, target) = (&rig.larch, rig.sick_dir(), rig.well_dir());
    append(larch, WELL, 0..RECORDS);
    let mut command = Process::spawn(&mut moving(larch, SICK, &target));
    let entry = wait_for("progress", || {
        Some(replica(larch, SICK).1).filter(|it| it["moved_bytes"].as_u64() > Some(0))
    });
    assert_eq!(entry["moving_to"], json!(target));
    assert!(entry["moved_bytes"].as_u64() < entry["bytes"].as_u64(), "{entry}");
    let table = admin(larch, "dir list", None).run().success().text();
    let row = table.lines().last().unwrap().split_whitespace().collect::<Vec<_>>();
    assert_eq!(row[..4], ["1", "sick:0", source.to_str().unwrap(), target.to_str().unwrap()]);

    begin_move(larch, WELL, &source);
    assert_eq!(
        json_of(&mut admin(larch, "dir cancel sick:0", None)),
        json!([{"broker": 1, "topic": SICK, "partition": 0, "to": target}])
    );
    command.wait().exited(1).complains(&["sick:0 was not moved", "cancelled"]);
    assert_eq!(replica(larch, WELL).1["moving_to"], json!(source));

    begin_move(larch, SICK, &target);
    admin(larch, "dir cancel", None).run().success().complains(&["cancelled 2 moves"]);
    admin(larch, "dir cancel", None).run().success().complains(&["cancelled 0 moves"]);
    for (topic, home) in [(SICK, source), (WELL, target)] {
        wait_only_in(larch, topic, &home);
        append(larch, topic, RECORDS..RECORDS + BATCH);
        assert_serves(larch, topic, 0..RECORDS + BATCH);
    }
    rig.assert_stays_online();
}

#[test]
fn a_move_that_is_cancelled_and_issued_again_while_its_copier_runs_leaves_one_whole_copy() {
    let mut rig = Rig::setup().start();
    let (larch, target) = (&rig.larch, rig.sick_dir());
    append(larch, WELL, 0..RECORDS);
    let end = Writer::new(larch, WELL, false).during(larch, WELL, || {
        let hold = hold_target(&rig);
        begin_move(larch, WELL, &target);
        rig.disk.wait_hit(hold);
        for _ in 0..3 {
            let hits = rig.disk.hits(hold);
            admin(larch, "dir cancel well:0", None).run().success().complains(&["1 move"]);
            begin_move(larch, WELL, &target);
            wait_until("the next copier to be held too", || rig.disk.hits(hold) > hits);
        }
        rig.disk.clear(hold);
        wait_only_in(larch, WELL, &target);
    });
    rig.assert_stays_online();
    rig.cut_power_and_restart();
    wait_only_in(&rig.larch, WELL, &target);
    assert_serves(&rig.larch, WELL, 0..end);
}

#[test]
fn a_replica_moves_there_and_straight_back_under_load() {
    let mut rig = Rig::setup().config(SMALL_SEGMENTS).filled();
    let (larch, home, away) = (&rig.larch, rig.sick_dir(), rig.well_dir());
    let end = Writer::new(larch, SICK, true).during(larch, SICK, || {
        // Back as soon as the move is committed, before the old copy has been removed.
        for to in [&away, &home, &away, &home] {
            assert_eq!(alter(larch, SICK, 0, to), ErrorCode::NONE, "to {to:?}");
            wait_until("the commit", || matches!(&copies(larch, SICK)[..], [it] if it.0 == *to));
        }
        // And back before that.
        for to in [&away, &home] {
            assert_eq!(alter(larch, SICK, 0, to), ErrorCode::NONE, "to {to:?}");
        }
        wait_only_in(larch, SICK, &home);
    });
    rig.assert_stays_online();
    rig.cut_power_and_restart();
    assert_serves(&rig.larch, SICK, 0..end);
}

#[test]
fn what_retention_and_delete_records_drop_during_a_move_stays_gone() {
    let setup = Rig::setup().config(SMALL_SEGMENTS).config(("retention.bytes", "11000000"));
    let mut rig = setup.filled();
    let (larch, target) = (&rig.larch, rig.well_dir());
    let hold = rig.disk.inject(Fault::hang(&[Op::Read], "sick-0/*12000.log"));
    let mut command = move_until(&rig, hold, SICK, &target);

    let end = RECORDS + 6000;
    append(larch, SICK, RECORDS..end);
    wait_until("retention", || larch.connect().offsets(SICK, 0).start == 4000);
    // This takes a segment that has been copied, and the one that is being read.
    assert_eq!(larch.connect().delete_records(SICK, 0, 16_200), Ok(16_200));
    rig.disk.clear(hold);

    command.wait().success();
    wait_only_in(larch, SICK, &target);
    assert_eq!(larch.segments(SICK, 0)[0], target.join(format!("sick-0/{:020}.log", 16_000)));
    assert_serves(larch, SICK, 16_200..end);
    rig.assert_stays_online();
    rig.larch.kill();
    rig.larch.restart();
    assert_serves(&rig.larch, SICK, 16_200..end);
}

#[test]
fn moving_a_segment_under_slow_consumers_offlines_nothing_and_rereads_nothing() {
    let rig = Rig::setup().filled();
    let fetches = Transport::BOTH.map(|over| Fetching::start(&rig.larch, over, SICK, 0));
    fetches.iter().for_each(Fetching::wait_begun);
    begin_move(&rig.larch, SICK, &rig.well_dir());
    wait_only_in(&rig.larch, SICK, &rig.well_dir());
    for outcome in fetches.map(Fetching::finish) {
        assert!(matches!(outcome, Ok(_) | Err(Refused::CutShort)), "{outcome:?}");
    }
    rig.assert_stays_online();
    assert_nothing_was_reread(&rig.larch);
    assert_serves(&rig.larch, SICK, 0..RECORDS);
}

#[test]
fn a_failed_send_of_a_segment_that_has_moved_meanwhile_counts_for_nothing() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).filled();
        let hang = rig.disk.inject(Fault::hang(Op::READS, SEGMENTS).times(2));
        let fetches = Transport::BOTH.map(|over| Fetching::start(&rig.larch, over, SICK, 0));
        wait_until("both sends to be held", || rig.disk.held(hang) == 2);
        begin_move(&rig.larch, SICK, &rig.well_dir());
        wait_only_in(&rig.larch, SICK, &rig.well_dir());
        let failure = rig.disk.inject(Fault::eio(Op::READS, "*.log"));
        rig.disk.clear(hang);

        for outcome in fetches.map(Fetching::finish) {
            match reads {
                Reads::Unverified => assert_eq!(outcome, Err(Refused::CutShort)),
                // No reply has begun, so it can come from the new place, or ask for another try.
                Reads::Verified => assert!(
                    matches!(
                        outcome,
                        Ok(_) | Err(Refused::Code(ErrorCode::NOT_LEADER_OR_FOLLOWER))
                    ),
                    "{outcome:?}"
                ),
            }
        }
        assert!(rig.disk.hits(failure) >= 2);
        rig.assert_stays_online();
        assert_nothing_was_reread(&rig.larch);
        assert_eq!(rig.larch.dir_metric(&rig.sick_dir(), "failures_total"), 0);
    });
}
