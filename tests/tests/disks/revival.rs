//! A directory comes back by itself, but only when it is quiet and has passed its probe.

use std::time::{Duration, Instant};

use larch_tests::Transport::Tls;
use larch_tests::{Broker, wait_until, wait_within};

use crate::faultfs::{Fault, Op};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{EIO, Reads, Rig, SEGMENTS, SICK};

const REVIVE_AFTER: Duration = Duration::from_millis(200);
const PROBE: &str = "probe*";

fn reviving() -> Rig {
    Rig::setup().revive_after(REVIVE_AFTER).filled()
}

fn fail_one_read(rig: &Rig) {
    rig.disk.inject(Fault::eio(Op::READS, SEGMENTS).times(1));
    assert_eq!(fetch(&rig.larch, Tls, SICK, 0), Reads::Verified.refusal());
    wait_until("the failure to be counted", || rig.metric("failures_total") > 0);
}

#[test]
fn a_directory_comes_back_after_revive_after_and_serves_everything() {
    let rig = reviving();
    rig.while_the_other_serves(|| {
        let before = Instant::now();
        fail_one_read(&rig);
        rig.wait_state("online");
        assert!(before.elapsed() >= REVIVE_AFTER);
        assert_serves(&rig.larch, SICK, 0..RECORDS);
        append(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
    });
    assert_eq!(rig.metric("failures_total"), 1);
}

#[test]
fn a_range_that_still_fails_after_a_revival_is_damage_and_fails_the_directory_no_more() {
    Reads::each(|reads| {
        let mut rig =
            Rig::setup().reads(reads).revive_after(REVIVE_AFTER).config(SMALL_SEGMENTS).filled();
        let start = rig.bytes_of_batch(4000, 6000).start + 50_000;
        let segment = format!("sick-0/{:020}.log", 4000);
        let sector = rig.disk.inject(Fault::eio(Op::READS, &segment).range(start..start + 512));
        // The damage is remembered, so the second process never fails.
        for failures in [1, 0] {
            let holes = holes(&rig.larch, Tls, SICK, 0..RECORDS);
            assert_eq!((holes.len(), holes.first()), (1, Some(&(6000..6000 + BATCH))));
            assert_eq!((rig.state(), rig.metric("failures_total")), ("online", failures));
            rig.larch.restart();
        }

        rig.disk.clear(sector);
        rig.larch.restart();
        assert_serves(&rig.larch, SICK, 0..RECORDS);
    });
}

#[test]
fn revival_backs_off_while_the_probe_fails() {
    let rig = reviving();
    let probes = rig.disk.inject(Fault::eio(&[Op::Write], PROBE));
    let before = Instant::now();
    fail_one_read(&rig);
    for attempt in 1..=4 {
        wait_until("the next probe", || rig.disk.hits(probes) >= attempt);
        let least = REVIVE_AFTER * ((1 << attempt) - 1);
        assert!(before.elapsed() >= least, "probe {attempt} came after {:?}", before.elapsed());
    }
    rig.wait_offline("read");

    rig.disk.clear(probes);
    rig.bring_online();
    assert_serves(&rig.larch, SICK, 0..RECORDS);
}

#[test]
fn the_probe_needs_a_write_a_sync_and_a_read() {
    let rig = Rig::setup().filled();
    fail_one_read(&rig);
    for op in [Op::Write, Op::Sync, Op::Read] {
        let fault = rig.disk.inject(Fault::eio(&[op], PROBE));
        rig.larch.dir_online(&rig.sick_dir()).exited(1).complains(&[EIO]);
        assert_eq!((rig.disk.hits(fault), rig.state()), (1, "offline"), "{op:?}");
        rig.disk.clear(fault);
    }
    rig.bring_online();
}

#[test]
fn a_hung_directory_cannot_return_until_its_calls_have() {
    let mut rig = reviving();
    rig.set_io_timeout(Duration::from_secs(2));
    // All later calls work, so only the wait keeps the late write from landing in a reopened log.
    let hang = rig.disk.inject(Fault::hang(&[Op::Write], SEGMENTS).times(1));
    let late = batch_for(RECORDS..RECORDS + BATCH);
    assert!(rig.larch.connect().produce(SICK, 0, late).is_err());
    rig.wait_offline("hung");

    rig.disk.reset_counts();
    let touched = || (rig.disk.count(Op::ANY, "*").calls > 0).then_some(());
    assert_eq!(wait_within(8 * REVIVE_AFTER, touched), None);
    assert_eq!((rig.state(), rig.disk.held(hang)), ("offline", 1));

    rig.disk.clear(hang);
    rig.wait_state("online");
    let mut connection = rig.larch.connect();
    connection.wait_served(SICK, 0..1);
    let end = connection.offsets(SICK, 0).end;
    append(&rig.larch, SICK, end..end + BATCH);
    assert!(end >= RECORDS);
    assert_serves(&rig.larch, SICK, 0..end + BATCH);
}
