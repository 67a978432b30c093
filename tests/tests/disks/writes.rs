//! Failed writes, syncs, renames and unlinks: the writer stops, and nothing acknowledged is lost.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use larch_protocol::ErrorCode;
use larch_protocol::wire::DeleteTopicsRequest;
use larch_tests::raw::{Connection, batch, records_in};
use larch_tests::{Broker, Run, program, wait_until};
use nix::errno::Errno;
use serde_json::Value;

use crate::faultfs::{Fault, FaultFs, Op};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{EIO, JOURNAL, Rig, SEGMENTS, SICK, patient_broker};
use Route::{InPlace, Journal};

/// Where a batch is made durable, which its size decides.
#[derive(Clone, Copy)]
enum Route {
    InPlace,
    Journal,
}

impl Route {
    fn files(self) -> &'static str {
        match self {
            Route::InPlace => SEGMENTS,
            Route::Journal => JOURNAL,
        }
    }

    /// One batch is too large for the journal, or thirty are small enough.
    fn records(self) -> i64 {
        match self {
            Route::InPlace => 130,
            Route::Journal => 2,
        }
    }
}

/// Producers that keep batches in flight, and remember what was acknowledged.
struct Producers {
    connections: Vec<Connection>,
    /// Each batch's connection and values, oldest first.
    in_flight: Vec<(usize, Vec<String>)>,
    sent: i64,
    records: i64,
    acknowledged: BTreeMap<i64, String>,
}

impl Producers {
    fn connect(rig: &Rig, route: Route) -> Producers {
        let connections = (0..3).map(|_| rig.larch.connect()).collect();
        let records = route.records();
        Producers {
            connections,
            in_flight: Vec::new(),
            sent: 0,
            records,
            acknowledged: BTreeMap::new(),
        }
    }

    /// Sends so many batches on each connection.
    fn send(&mut self, batches: usize) {
        for at in (0..self.connections.len()).cycle().take(batches * self.connections.len()) {
            let values: Vec<_> =
                (self.sent..self.sent + self.records).map(|n| value(-1 - n)).collect();
            send_batch(&mut self.connections[at], SICK, batch(&values));
            self.sent += self.records;
            self.in_flight.push((at, values));
        }
    }

    /// Reads all replies, and returns how many were acknowledgements.
    fn collect(&mut self) -> usize {
        let mut taken = 0;
        for (at, values) in self.in_flight.drain(..) {
            match acknowledgement(&mut self.connections[at]) {
                Err(code) => assert!(code.is_retriable(), "{code:?}"),
                Ok(first) => {
                    taken += 1;
                    for (offset, value) in (first..).zip(values) {
                        let earlier = self.acknowledged.insert(offset, value);
                        assert!(earlier.is_none(), "{offset} was acknowledged twice");
                    }
                }
            }
        }
        taken
    }

    /// Asserts that a filled topic has no gap and no damage, and that all that was acknowledged is
    /// found at its offset. Returns the log's batches.
    #[track_caller]
    fn assert_nothing_lost(&self, rig: &Rig) -> Vec<u8> {
        let mut connection = rig.larch.connect();
        connection.wait_served(SICK, 0..1);
        let batches = connection.read_batches(SICK, 0);
        let records = records_in(&batches);
        assert!(records.iter().map(|(offset, _)| *offset).eq(connection.offsets(SICK, 0)));
        let filled = (0..RECORDS).map(|offset| (offset, value(offset)));
        for (offset, value) in filled.chain(self.acknowledged.clone()) {
            let found = records.get(offset as usize).and_then(|(_, it)| it.value.as_deref());
            assert!(found == Some(value.as_bytes()), "the record at {offset} is lost");
        }
        for &offset in self.acknowledged.keys().step_by(10 * self.records as usize) {
            let found = records_in(&connection.fetch(SICK, 0, offset).records.unwrap());
            assert_eq!(found[0], records[offset as usize], "the index is wrong");
        }
        assert_eq!(rig.larch.metric("larch_damaged_ranges", &[]), Some(0.0));
        batches
    }
}

/// Lets `fault` hit a call of kind `op` while further batches are queued behind it.
fn fail_under_load(rig: &Rig, route: Route, op: Op, fault: Fault) -> Producers {
    let mut producers = Producers::connect(rig, route);
    producers.send(5);
    assert_eq!(producers.collect(), 15);

    let produces = || rig.larch.metric("larch_requests_total", &[("api", "Produce")]).unwrap();
    let (hang, before) = (rig.disk.inject(Fault::hang(&[op], route.files())), produces());
    producers.send(5);
    rig.disk.wait_hit(hang);
    wait_until("the batches to be queued", || produces() == before + 15.0);
    rig.disk.inject(fault);
    rig.disk.reset_counts();
    rig.disk.clear(hang);
    producers
}

/// The log takes appends again, and a power cut then takes nothing that it has served.
fn assert_recovered(mut rig: Rig, mut producers: Producers) {
    producers.assert_nothing_lost(&rig);
    producers.send(5);
    assert_eq!(producers.collect(), 15);
    let served = producers.assert_nothing_lost(&rig);
    rig.cut_power_and_restart();
    assert!(producers.assert_nothing_lost(&rig) == served, "the power cut changed the log");
    rig.larch.stop();
    Command::new(program("larch-broker")).arg("verify").arg(rig.sick_dir()).run().success();
}

fn the_writer_fails_closed(route: Route, op: Op, verb: &str, fault: Fault) {
    let rig = Rig::setup().filled();
    let mut producers = fail_under_load(&rig, route, op, fault);
    producers.send(5);
    assert_eq!(producers.collect(), 0, "an append succeeded after the failure");
    let reason = rig.wait_offline(verb);
    let file = match route {
        Route::InPlace => rig.segment(0),
        Route::Journal => rig.sick_dir().join(JOURNAL),
    };
    let head = format!("cannot {verb} {}", file.display());
    assert!(reason.starts_with(&head) && reason.contains(EIO), "{reason}");
    assert_eq!(rig.disk.count(&[op], route.files()).calls, 0, "it tried to {verb} again");

    rig.bring_online();
    assert_recovered(rig, producers);
}

#[test]
fn a_partial_write_fails_the_writer_closed_and_is_offline() {
    the_writer_fails_closed(
        InPlace,
        Op::Write,
        "write",
        Fault::partial_write(SEGMENTS, 5000, Errno::EIO),
    );
}

#[test]
fn a_failed_sync_fails_the_writer_closed_and_is_offline() {
    the_writer_fails_closed(InPlace, Op::Sync, "sync", Fault::eio(&[Op::Sync], SEGMENTS).times(1));
}

#[test]
fn a_failed_write_or_sync_of_the_journal_fails_the_writer_closed_and_is_offline() {
    the_writer_fails_closed(
        Journal,
        Op::Write,
        "write",
        Fault::partial_write(JOURNAL, 500, Errno::EIO),
    );
    the_writer_fails_closed(Journal, Op::Sync, "sync", Fault::eio(&[Op::Sync], JOURNAL).times(1));
}

fn the_writer_recovers_unaided(route: Route, op: Op, fault: Fault) {
    let rig = Rig::setup().filled();
    let mut producers = fail_under_load(&rig, route, op, fault);
    assert_eq!(producers.collect(), 0, "an append succeeded after the failure");
    wait_until("writes to resume", || {
        producers.send(1);
        producers.collect() == 3
    });
    rig.larch.assert_no_errors();
    let refused_from =
        *producers.acknowledged.keys().nth(15 * route.records() as usize - 1).unwrap() + 1;
    let resumed_from = producers.acknowledged.range(refused_from..).next().unwrap().0;
    assert!(rig.disk.backing(rig.segment(*resumed_from)).exists(), "it went on in the old file");
    assert_recovered(rig, producers);
}

#[test]
fn a_partial_write_for_lack_of_room_fails_the_writer_closed_until_it_has_recovered() {
    the_writer_recovers_unaided(
        InPlace,
        Op::Write,
        Fault::partial_write(SEGMENTS, 5000, Errno::ENOSPC),
    );
}

#[test]
fn a_sync_that_fails_for_lack_of_room_fails_the_writer_closed_until_it_has_recovered() {
    for route in [InPlace, Journal] {
        let failure = Fault::fail(&[Op::Sync], route.files(), Errno::ENOSPC).times(1);
        the_writer_recovers_unaided(route, Op::Sync, failure);
    }
}

/// The directory's state does not change here, so only the writer itself can refuse what is queued.
#[test]
fn a_write_or_sync_that_fails_for_lack_of_memory_fails_the_writer_closed_too() {
    the_writer_recovers_unaided(
        InPlace,
        Op::Write,
        Fault::partial_write(SEGMENTS, 5000, Errno::ENOMEM),
    );
    let failure = Fault::fail(&[Op::Sync], SEGMENTS, Errno::ENOMEM).times(1);
    the_writer_recovers_unaided(InPlace, Op::Sync, failure);
}

#[test]
fn bytes_that_a_failed_sync_left_in_the_cache_never_count_as_durable() {
    let mut rig = Rig::setup().filled();
    let length = || fs::metadata(rig.disk.backing(rig.segment(0))).unwrap().len();
    let synced = length();
    rig.disk.inject(Fault::eio(&[Op::Sync], SEGMENTS).times(1));
    let refused = rig.larch.connect().produce(SICK, 0, batch(vec!["in the cache alone"; 5000]));
    assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));
    assert!(length() > synced);

    rig.larch.kill();
    rig.larch.restart();
    assert_serves(&rig.larch, SICK, 0..RECORDS);
    append(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
    rig.cut_power_and_restart();
    assert_serves(&rig.larch, SICK, 0..RECORDS + BATCH);
}

/// The number below which the journal's groups have been freed.
fn journal_floor(dir: &Path) -> u64 {
    let floor = |slot| {
        let mut dump = Command::new(program("larch-broker"));
        let dumped =
            dump.args(["dump", "--json"]).arg(dir.join(format!("journal/mark.{slot}"))).run();
        serde_json::from_slice::<Value>(&dumped.stdout).ok()?["contents"]["value"]["floor"].as_u64()
    };
    floor(0).max(floor(1)).expect("one slot is whole")
}

#[test]
fn small_appends_to_a_busy_and_a_quiet_directory_outlive_a_power_cut_just_after_a_checkpoint() {
    let disk = FaultFs::mount();
    let dirs = ["busy", "quiet"].map(|name| disk.path().join(name));
    let mut larch = patient_broker().log_dirs(dirs.clone()).start();
    let mut connection = larch.connect();
    let mut topics = ["a", "b"];
    topics.iter().for_each(|topic| connection.create_topic(topic, 1, &[]));
    topics.sort_by_key(|topic| !dirs[0].join(format!("{topic}-0")).exists());
    let [busy, quiet] = topics;
    assert!(dirs[1].join(format!("{quiet}-0")).exists());

    let mut ends = [0, 0];
    let mut write = |at: usize, records| {
        let offsets = ends[at]..ends[at] + records;
        assert_eq!(connection.produce(topics[at], 0, batch_for(offsets)), Ok(ends[at]));
        ends[at] += records;
    };
    // Saving a log's first epoch syncs it in place, so the records that count come after that.
    (0..2).for_each(|at| write(at, 1));
    for (dir, topic) in dirs.iter().zip(topics) {
        wait_until("its epoch", || dir.join(format!("{topic}-0/epochs")).exists());
    }
    write(1, 1);
    let freed = journal_floor(&dirs[0]);
    wait_until("a checkpoint", || {
        (0..50).for_each(|_| write(0, 100));
        journal_floor(&dirs[0]) > freed
    });
    (0..2).for_each(|at| write(at, 1));
    larch.kill();
    assert!(disk.cut_power_keeping(0.0) > 0, "the segments held everything");
    disk.clear_all();
    larch.restart();
    assert_serves(&larch, busy, 0..ends[0]);
    assert_serves(&larch, quiet, 0..ends[1]);
}

#[test]
fn a_failed_rename_is_offline() {
    let rig = Rig::setup().config(SMALL_SEGMENTS).filled();
    rig.wait_upkeep();
    rig.disk.inject(Fault::eio(&[Op::Rename], "sick-0/*").times(1));
    // This rolls the segment, and the checkpoint that follows renames its files into place.
    append(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
    assert!(rig.wait_offline("rename").contains(EIO));
    let refused = rig.larch.connect().produce(SICK, 0, batch_for(0..1));
    assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));

    rig.bring_online();
    assert_serves(&rig.larch, SICK, 0..RECORDS + BATCH);
}

#[test]
fn a_failed_unlink_is_offline_and_the_trimmed_records_stay_gone() {
    let rig = Rig::setup().config(SMALL_SEGMENTS).filled();
    rig.disk.inject(Fault::eio(&[Op::Remove], SEGMENTS).times(1));
    let refused = rig.larch.connect().delete_records(SICK, 0, 5000);
    assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));
    assert!(rig.wait_offline("remove").contains(rig.segment(0).to_str().unwrap()));

    rig.bring_online();
    assert_serves(&rig.larch, SICK, 5000..RECORDS);
    assert!(!rig.disk.backing(rig.segment(0)).exists());
}

#[test]
fn a_deletion_that_fails_is_offline_and_is_finished_when_the_directory_returns() {
    for (op, verb) in [(Op::Rename, "rename"), (Op::Remove, "remove")] {
        let rig = Rig::setup().filled();
        rig.disk.inject(Fault::eio(&[op], "*.deleted*").times(1));
        delete_topic(&rig.larch, SICK);
        rig.wait_offline(verb);
        rig.bring_online();
        wait_until("the replica's folder to go", || {
            let mut left = fs::read_dir(rig.disk.backing("")).unwrap().map(|it| it.unwrap().path());
            left.all(|it| !it.is_dir() || it.ends_with("journal"))
        });
    }
}

#[test]
fn a_segment_whose_name_cannot_be_made_durable_acknowledges_nothing() {
    for (op, pattern, verb) in [(Op::Create, SEGMENTS, "create"), (Op::Sync, "sick-0", "sync")] {
        let rig = Rig::setup().config(SMALL_SEGMENTS).filled();
        rig.wait_upkeep();
        rig.disk.inject(Fault::eio(&[op], pattern));
        let refused = rig.larch.connect().produce(SICK, 0, batch_for(RECORDS..RECORDS + BATCH));
        assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));
        rig.wait_offline(verb);
    }
}

#[test]
fn a_queued_sync_that_meets_a_deleted_topic_offlines_nothing_and_skips_no_other() {
    let mut rig = Rig::setup().crowded().topic("doomed").start();
    let (hang, mut busy) = rig.hold_every_sync("doomed");
    let [mut doomed, mut kept] = ["doomed", SICK].map(|topic| rig.write(topic, 0));
    delete_topic(&rig.larch, "doomed");
    wait_until("the folder to go", || !rig.disk.backing("doomed-0").exists());
    rig.disk.clear(hang);

    assert_eq!([acknowledgement(&mut busy[0]), acknowledgement(&mut kept)], [Ok(0); 2]);
    assert!(acknowledgement(&mut doomed).is_err_and(ErrorCode::is_retriable));
    rig.assert_stays_online();
    rig.cut_power_and_restart();
    assert_serves(&rig.larch, SICK, 0..BATCH);
    assert_serves(&rig.larch, "b0", 0..BATCH);
}

#[test]
fn a_running_sync_whose_topic_is_deleted_offlines_nothing() {
    let rig = Rig::setup().start();
    let hang = rig.disk.inject(Fault::hang(&[Op::Sync], SEGMENTS));
    let (mut producer, mut admin) = (rig.larch.connect(), rig.larch.connect());
    send_batch(&mut producer, SICK, batch_for(0..BATCH));
    rig.disk.wait_hit(hang);
    admin.send(&deletion_of(SICK), 5);
    assert!(acknowledgement(&mut producer).is_err_and(ErrorCode::is_retriable));
    rig.disk.clear(hang);

    assert_eq!(admin.receive::<DeleteTopicsRequest>().responses[0].error_code, 0);
    wait_until("the folder to go", || !rig.disk.backing("sick-0").exists());
    rig.assert_stays_online();
}
