//! Bytes that are wrong or gone on a disk that works: that range is lost, and nothing else.

use std::fs::{self, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use larch_protocol::ErrorCode;
use larch_tests::Transport::{self, Plain};
use larch_tests::{Broker, Output, wait_until};

use crate::faultfs::{Fault, Op};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{EIO, Reads, Rig, SEGMENTS, SICK};

fn behind_the_brokers_back(rig: &Rig, base: i64) -> fs::File {
    OpenOptions::new().write(true).open(rig.disk.backing(rig.segment(base))).unwrap()
}

#[track_caller]
fn assert_only_loss(rig: &Rig, transport: Transport, end: i64, lost: Range<i64>) {
    assert_eq!(holes(&rig.larch, transport, SICK, 0..end), std::slice::from_ref(&lost));
    let inside = fetch(&rig.larch, transport, SICK, lost.end - 1);
    assert_eq!(inside, Err(Refused::Code(ErrorCode::CORRUPT_MESSAGE)));
    assert_eq!(rig.larch.metric("larch_damaged_ranges", &[]), Some(1.0));
    rig.wait_upkeep();
    assert_eq!((rig.state(), rig.metric("failures_total")), ("online", 0));
}

#[test]
fn sendfile_returning_zero_is_reread_and_a_short_file_is_damage() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).config(SMALL_SEGMENTS).filled();
        let cut = rig.bytes_of_batch(0, 1000).start + 100;
        // The send has checked the file's length by the time that it is held.
        let hang = rig.disk.inject(Fault::hang(&[Op::Send], SEGMENTS).times(1));
        let fetching = Fetching::start(&rig.larch, Plain, SICK, 0);
        rig.disk.wait_hit(hang);
        behind_the_brokers_back(&rig, 0).set_len(cut).unwrap();
        rig.disk.clear(hang);

        assert_eq!(fetching.finish(), Err(Refused::CutShort));
        wait_until("the re-read to find the damage", || {
            rig.larch.metric("larch_damaged_ranges", &[]) == Some(1.0)
        });
        assert_eq!(rig.metric("rereads_total"), 1);
        assert_only_loss(&rig, Plain, RECORDS, 1000..4000);
    });
}

#[test]
fn a_segment_cut_short_under_a_running_broker_is_damage_and_not_offline() {
    Reads::each(|reads| {
        for transport in Transport::BOTH {
            let mut rig = Rig::setup().reads(reads).config(SMALL_SEGMENTS).filled();
            let cut = rig.bytes_of_batch(4000, 7000).start + 100;
            behind_the_brokers_back(&rig, 4000).set_len(cut).unwrap();
            assert_only_loss(&rig, transport, RECORDS, 7000..8000);

            append(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
            rig.cut_power_and_restart();
            assert_only_loss(&rig, transport, RECORDS + BATCH, 7000..8000);
        }
    });
}

#[test]
fn appends_to_a_segment_that_was_cut_short_are_served_and_the_gap_never_is() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).filled();
        let cut = rig.bytes_of_batch(0, 19_000).start + 100;
        behind_the_brokers_back(&rig, 0).set_len(cut).unwrap();
        assert_only_loss(&rig, Plain, RECORDS, 19_000..RECORDS);
        append(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
        assert_only_loss(&rig, Plain, RECORDS + BATCH, 19_000..RECORDS);
    });
}

#[test]
fn a_segment_gone_missing_under_a_running_broker_is_damage_and_not_offline() {
    Reads::each(|reads| {
        for transport in Transport::BOTH {
            let mut rig = Rig::setup().reads(reads).config(SMALL_SEGMENTS).filled();
            // An open descriptor would keep the file alive.
            rig.larch.restart();
            fs::remove_file(rig.disk.backing(rig.segment(4000))).unwrap();
            assert_only_loss(&rig, transport, RECORDS, 4000..8000);

            let damage = rig.larch.admin_json(&["dir", "damage"]);
            assert_eq!(damage.len(), 1);
            assert_eq!([&damage[0]["first_offset"], &damage[0]["last_offset"]], [4000, 7999]);
        }
    });
}

#[test]
fn a_checksum_mismatch_met_by_a_fetch_is_damage_and_not_offline() {
    Reads::each(|reads| {
        let mut rig = Rig::setup().reads(reads).start();
        append(&rig.larch, SICK, 0..BATCH);
        append_in_batches(&rig.larch, SICK, BATCH..BATCH + 20, 1);
        append(&rig.larch, SICK, BATCH + 20..3 * BATCH + 20);
        // Now finding a small batch takes a read, even if fetches are not verified.
        rig.larch.restart();
        // The base offset, which only the index's checksum covers.
        let position = rig.bytes_of_batch(0, BATCH + 5).start + 7;
        behind_the_brokers_back(&rig, 0).write_all_at(&[0], position).unwrap();

        let outcome = fetch(&rig.larch, Plain, SICK, BATCH + 5);
        assert_eq!(outcome, Err(Refused::Code(ErrorCode::CORRUPT_MESSAGE)));
        assert_only_loss(&rig, Plain, 3 * BATCH + 20, BATCH + 5..BATCH + 6);
    });
}

#[test]
fn a_checksum_mismatch_met_by_recovery_is_damage_and_not_offline() {
    let mut rig = Rig::setup().filled();
    rig.wait_upkeep();
    rig.larch.kill();
    let position = rig.bytes_of_batch(0, 10_000).start + 5000;
    behind_the_brokers_back(&rig, 0).write_all_at(b"rot", position).unwrap();
    rig.larch.restart();
    assert_only_loss(&rig, Plain, RECORDS, 10_000..10_000 + BATCH);
}

#[test]
fn only_a_verified_read_keeps_a_rotten_record_from_its_reader() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).start();
        append(&rig.larch, SICK, 0..3 * BATCH);
        let position = rig.bytes_of_batch(0, BATCH).start + 5000;
        behind_the_brokers_back(&rig, 0).write_all_at(b"rot", position).unwrap();
        let reply = rig.larch.connect().fetch(SICK, 0, BATCH);
        let has_rot = reply.records.unwrap_or_default().windows(3).any(|it| it == b"rot");
        assert_eq!(has_rot, reads == Reads::Unverified);
        if reads == Reads::Unverified {
            scrub(&rig).success().complains(&["1 damaged range"]);
        }
        assert_only_loss(&rig, Plain, 3 * BATCH, BATCH..2 * BATCH);
    });
}

fn scrub(rig: &Rig) -> Output {
    rig.larch.admin(&["dir", "scrub", rig.sick_dir().to_str().unwrap(), "--wait"])
}

#[test]
fn the_scrubber_reads_past_the_cache_and_a_read_that_fails_it_is_offline_at_once() {
    let rig = Rig::setup().start();
    append(&rig.larch, SICK, 0..3 * BATCH);
    let (segment, position) =
        (format!("sick-0/{:020}.log", 0), rig.bytes_of_batch(0, BATCH).end - 9);
    rig.disk.rot_beneath_cache(&segment, position, b"rot".into()).unwrap();
    assert_serves(&rig.larch, SICK, 0..3 * BATCH);
    scrub(&rig).success().complains(&["1 damaged range"]);
    assert_only_loss(&rig, Plain, 3 * BATCH, BATCH..2 * BATCH);

    rig.disk.inject(Fault::eio(Op::READS, SEGMENTS).times(1));
    scrub(&rig).exited(1).complains(&["the scrub has stopped", "is offline", EIO]);
    assert_eq!((rig.state(), rig.metric("rereads_total")), ("offline", 0));
}
