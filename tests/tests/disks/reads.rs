//! Failed reads, and how each send path has them judged, with reads verified and without.

use std::ops::Range;

use larch_protocol::ErrorCode;
use larch_tests::Transport::{self, Plain, Tls};
use larch_tests::wait_until;
use serde_json::json;

use crate::faultfs::{Fault, Op, RuleId};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{EIO, Reads, Rig, SEGMENTS, SICK};

const MIDDLE: i64 = RECORDS / 2;

/// Makes one sector unreadable, well inside the batch at [`MIDDLE`].
fn bad_sector(rig: &Rig) -> (RuleId, Range<u64>) {
    let start = (rig.bytes_of_batch(0, MIDDLE).start + 50_000).next_multiple_of(4096);
    let sector = start..start + 512;
    (rig.disk.inject(Fault::eio(Op::READS, SEGMENTS).range(sector.clone())), sector)
}

/// Fails the first `pread` or `sendfile` of a fetch from [`MIDDLE`], and no other.
fn one_bad_read(rig: &Rig, op: Op) {
    let start = rig.bytes_of_batch(0, MIDDLE).start;
    let times = if op == Op::Send { 2 } else { 1 };
    rig.disk.inject(Fault::eio(&[op], SEGMENTS).range(start..start + 1).times(times));
}

/// Asserts that `reason` names the first segment, EIO, and a read that reached `bad`.
#[track_caller]
fn assert_names_the_read(rig: &Rig, reason: &str, bad: u64) {
    let head = format!("cannot read {} at byte ", rig.segment(0).display());
    let rest = reason.strip_prefix(&head).and_then(|rest| rest.split_once(": "));
    let (position, cause) = rest.expect(reason);
    assert!((bad.saturating_sub(256 << 10)..=bad).contains(&position.parse().unwrap()), "{reason}");
    assert!(cause.starts_with(EIO), "{reason}");
}

fn assert_all_but_the_bad_batch_comes_back(rig: &Rig) {
    rig.bring_online();
    for transport in Transport::BOTH {
        let holes = holes(&rig.larch, transport, SICK, 0..RECORDS);
        assert_eq!((holes.len(), holes.first()), (1, Some(&(MIDDLE..MIDDLE + BATCH))));
    }
    let damage = rig.larch.admin_json(&["dir", "damage"]);
    let place = ["broker", "topic", "partition", "first_offset", "last_offset"];
    let expected = json!([1, SICK, 0, MIDDLE, MIDDLE + BATCH - 1]);
    assert_eq!((damage.len(), json!(place.map(|key| &damage[0][key]))), (1, expected));
    assert_eq!(rig.larch.metric("larch_damaged_ranges", &[]), Some(1.0));
    append(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
    assert_eq!((rig.state(), rig.metric("failures_total")), ("online", 1));
}

#[test]
fn a_lasting_eio_on_tls_is_offline_at_the_first_failed_read() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).filled();
        rig.while_the_other_serves(|| {
            let (fault, sector) = bad_sector(&rig);
            assert_eq!(fetch(&rig.larch, Tls, SICK, 0), reads.refusal());
            assert_names_the_read(&rig, &rig.wait_offline("read"), sector.start);
            assert_eq!((rig.disk.hits(fault), rig.metric("rereads_total")), (1, 0));
            assert_all_but_the_bad_batch_comes_back(&rig);
        });
    });
}

#[test]
fn a_lasting_eio_on_plaintext_is_offline_once_one_reread_has_failed() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).filled();
        rig.while_the_other_serves(|| {
            let (fault, sector) = bad_sector(&rig);
            rig.disk.reset_counts();
            assert_eq!(fetch(&rig.larch, Plain, SICK, 0), reads.refusal());
            assert_names_the_read(&rig, &rig.wait_offline("read"), sector.start);
            assert_eq!(rig.metric("rereads_total"), 1);
            let sent = rig.disk.count(&[Op::Send], SEGMENTS);
            if reads == Reads::Verified {
                assert_eq!((sent.calls, rig.disk.hits(fault)), (0, 2));
            } else {
                assert_eq!(sent.bytes, sector.start);
                assert_eq!(rig.disk.count(&[Op::Read], SEGMENTS).calls, 1);
            }
            assert_all_but_the_bad_batch_comes_back(&rig);
        });
    });
}

#[test]
fn a_bad_sector_above_the_saved_mark_costs_no_acknowledged_record_after_it() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).start();
        let saving = rig.disk.inject(Fault::hang(&[Op::Open], "marks*"));
        append(&rig.larch, SICK, 0..RECORDS);
        bad_sector(&rig);
        assert_eq!(fetch(&rig.larch, Tls, SICK, MIDDLE), reads.refusal());
        rig.wait_offline("read");
        rig.disk.clear(saving);
        assert_all_but_the_bad_batch_comes_back(&rig);
    });
}

#[test]
fn a_passing_eio_on_tls_is_offline_though_a_second_try_would_work() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).filled();
        one_bad_read(&rig, Op::Read);
        rig.disk.reset_counts();
        assert_eq!(fetch(&rig.larch, Tls, SICK, MIDDLE), reads.refusal());
        assert_names_the_read(&rig, &rig.wait_offline("read"), rig.bytes_of_batch(0, MIDDLE).start);
        assert_eq!(
            (rig.disk.count(Op::READS, SEGMENTS).calls, rig.metric("rereads_total")),
            (1, 0)
        );

        rig.bring_online();
        assert_serves(&rig.larch, SICK, 0..RECORDS);
    });
}

#[test]
fn a_passing_eio_on_plaintext_is_reread_and_the_directory_stays_online() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).filled();
        let bytes_until =
            |end: i64| rig.bytes_of_batch(0, end - 1).end - rig.bytes_of_batch(0, MIDDLE).start;
        let mut reread_bytes = 0;
        // The second failure shows that the first re-read gave its slot back.
        for (round, op) in (1..).zip([reads.first_call(Plain), Op::Send]) {
            one_bad_read(&rig, op);
            // What is read again is the piece that was being verified, or all that was being sent.
            let (refusal, end) = match op {
                Op::Read => (reads.refusal(), MIDDLE + 2 * BATCH),
                _ => (Err(Refused::CutShort), RECORDS),
            };
            assert_eq!(fetch(&rig.larch, Plain, SICK, MIDDLE), refusal);
            reread_bytes += bytes_until(end);
            wait_until("the re-read", || rig.metric("reread_bytes_total") == reread_bytes);
            assert_serves(&rig.larch, SICK, 0..RECORDS);
            rig.assert_stays_online();
            assert_eq!(rig.metric("rereads_total"), round);
        }
    });
}

#[test]
fn a_failed_read_to_find_a_small_batch_is_judged_as_its_transports_send_would_be() {
    Reads::each(|reads| {
        let mut rig = Rig::setup().reads(reads).start();
        append_in_batches(&rig.larch, SICK, 0..100, 1);
        // Now it does not remember where the newest batches lie.
        rig.larch.restart();
        let refusal = Err(Refused::Code(ErrorCode::KAFKA_STORAGE_ERROR));

        rig.disk.inject(Fault::eio(Op::READS, SEGMENTS).times(1));
        assert_eq!(fetch(&rig.larch, Plain, SICK, 50), refusal);
        rig.assert_stays_online();
        assert_eq!(rig.metric("rereads_total"), 1);

        rig.disk.inject(Fault::eio(Op::READS, SEGMENTS).times(1));
        assert_eq!(fetch(&rig.larch, Tls, SICK, 50), refusal);
        rig.wait_offline("read");
        assert_eq!(rig.metric("rereads_total"), 1);
    });
}

fn a_failure_before_the_send_is_offline_at_once(op: Op, verb: &str) {
    Reads::each(|reads| {
        for transport in Transport::BOTH {
            let mut rig = Rig::setup().reads(reads).filled();
            // Now no segment is open.
            rig.larch.restart();
            rig.disk.inject(Fault::eio(&[op], SEGMENTS).times(1));
            assert!(fetch(&rig.larch, transport, SICK, MIDDLE).is_err());
            let (path, position) = (rig.segment(0), rig.bytes_of_batch(0, MIDDLE).start);
            let expected = format!("cannot {verb} {} at byte {position}: {EIO}", path.display());
            let reason = rig.wait_offline(verb);
            assert!(reason.starts_with(&expected), "{transport:?}: {reason}");
            assert_eq!(rig.metric("rereads_total"), 0);
        }
    });
}

#[test]
fn a_failed_fstat_is_a_file_read_error_on_both_listeners() {
    a_failure_before_the_send_is_offline_at_once(Op::Stat, "stat");
}

#[test]
fn a_failed_open_is_a_file_read_error_on_both_listeners() {
    a_failure_before_the_send_is_offline_at_once(Op::Open, "open");
}

#[test]
fn an_unreadable_index_is_offline_and_is_rebuilt_when_the_directory_returns() {
    Reads::each(|reads| {
        let mut rig = Rig::setup().reads(reads).config(SMALL_SEGMENTS).filled();
        rig.larch.restart();
        let index = format!("sick-0/{:020}.idx", 0);
        let fault = rig.disk.inject(Fault::eio(Op::READS, &index));
        assert_eq!(
            fetch(&rig.larch, Plain, SICK, 0),
            Err(Refused::Code(ErrorCode::KAFKA_STORAGE_ERROR))
        );
        assert!(rig.wait_offline("read").contains(&index));

        rig.bring_online();
        assert_serves(&rig.larch, SICK, 0..RECORDS);
        assert!(rig.disk.hits(fault) > 1, "the index was not tried again");
        assert_eq!((rig.state(), rig.metric("failures_total")), ("online", 1));
    });
}

/// Fails a plaintext fetch from the first segment, and holds the re-read that follows.
pub fn held_reread(rig: &Rig, reads: Reads) -> RuleId {
    let first = format!("sick-0/{:020}.log", 0);
    rig.disk.inject(match reads {
        Reads::Verified => Fault::eio(&[Op::Read], &first).times(1),
        Reads::Unverified => Fault::eio(&[Op::Send], &first),
    });
    let reread = rig.disk.inject(Fault::hang(&[Op::Read], &first).times(1));
    assert_eq!(fetch(&rig.larch, Plain, SICK, 0), reads.refusal());
    rig.disk.wait_hit(reread);
    reread
}

#[test]
fn a_known_failure_during_a_reread_is_not_dropped() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).config(SMALL_SEGMENTS).filled();
        let reread = held_reread(&rig, reads);
        rig.disk.inject(Fault::eio(&[Op::Read], SEGMENTS).times(1));
        assert_eq!(fetch(&rig.larch, Tls, SICK, 8000), reads.refusal());
        assert!(rig.wait_offline("read").contains(rig.segment(8000).to_str().unwrap()));
        assert_eq!(rig.disk.held(reread), 1);
    });
}

#[test]
fn a_storm_of_failures_starts_one_reread_and_one_report() {
    Reads::each(|reads| {
        let rig = Rig::setup().reads(reads).filled();
        let reread = held_reread(&rig, reads);
        let storm = |transport| {
            (0..50)
                .map(|n| Fetching::start(&rig.larch, transport, SICK, n * BATCH))
                .collect::<Vec<_>>()
        };
        let failing = rig.disk.inject(Fault::eio(Op::READS, SEGMENTS));
        rig.disk.reset_counts();
        for fetching in storm(Plain) {
            assert_eq!(fetching.finish(), reads.refusal());
        }
        rig.assert_stays_online();
        let own_reads = if reads == Reads::Verified { 50 } else { 0 };
        assert_eq!(rig.disk.count(&[Op::Read], SEGMENTS).calls, own_reads);
        assert_eq!((rig.metric("rereads_total"), rig.disk.held(reread)), (1, 1));
        rig.disk.clear(failing);

        // The re-read and the reads of several TLS clients now fail at the same moment.
        let hang = rig.disk.inject(Fault::hang(&[Op::Read], SEGMENTS));
        let fetches = storm(Tls);
        wait_until("several reads to be held", || rig.disk.held(hang) > 3);
        rig.disk.inject(Fault::eio(&[Op::Read], SEGMENTS));
        rig.disk.clear(hang);
        rig.disk.clear(reread);
        for fetching in fetches {
            assert!(fetching.finish().is_err());
        }
        rig.wait_offline("read");
        assert_eq!(rig.metric("rereads_total"), 1);
    });
}
