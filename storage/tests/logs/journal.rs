//! Small appends that are durable in the journal alone.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use larch_protocol::batch::{BatchBuilder, Rules, admit};
use larch_protocol::compression::Codec;
use larch_protocol::{LeaderEpoch, Offset};
use larch_storage::log::{CacheLimits, Cause, Log, LogConfig};
use larch_storage::{JournalLimits, LogDir, Op, health, inspect};
use parking_lot::Mutex;

use crate::model::{Shape, read};
use crate::rig::Step::{self, *};
use crate::rig::*;
use crate::warnings;

const LARGE: Step = Append(Shape { value_bytes: 1000, ..Shape::SMALL });
/// Three small batches go in a group, and about three groups of one in the first file.
const SMALL_FILES: CacheLimits = CacheLimits { descriptors: 64, ..TINY_CACHES };

fn journal(name: &str) -> PathBuf {
    Path::new(ROOT).join("journal").join(name)
}

fn rig(seed: u64, steps: &[Step]) -> Rig {
    let mut rig = Rig::new(seed, segments_of(100), SMALL_FILES);
    rig.run(steps);
    rig
}

/// One file takes every group.
fn roomy(steps: &[Step]) -> Rig {
    let journal = JournalLimits { first_file_bytes: 16 << 10, ..JournalLimits::default() };
    let mut rig = Rig::new(0, segments_of(100), CacheLimits { journal, ..SMALL_FILES });
    rig.run(steps);
    rig
}

/// A power cut that keeps only so many batches of the first segment.
fn cut_power_keeping(rig: &Rig, batches: usize) {
    rig.disk.power_cut();
    rig.edit(&segment(0), |bytes| bytes.truncate(batches * SMALL_BYTES));
}

/// Where the journal's first file has the batch of this number.
fn place_of(rig: &Rig, batch: usize) -> usize {
    let (all, wanted) = (rig.disk.contents(journal("0")).unwrap(), &rig.model.batches[batch].bytes);
    all.windows(wanted.len()).position(|window| window == wanted).unwrap()
}

/// The paths that `work` syncs.
fn synced_by(rig: &mut Rig, work: impl FnOnce(&mut Rig)) -> Vec<PathBuf> {
    let synced = Arc::new(Mutex::new(Vec::new()));
    let noted = synced.clone();
    rig.disk.fail_when(move |op, path, _| {
        noted.lock().extend((op == Op::Sync).then(|| path.to_owned()));
        None
    });
    work(rig);
    rig.disk.clear_faults();
    synced.lock().clone()
}

fn begun(dir: &LogDir, topic: u8) -> Arc<Log> {
    let log = dir.create_log(&replica(topic), LogConfig::default(), 1_000_000).unwrap();
    log.begin_epoch(LeaderEpoch(0)).unwrap();
    log
}

fn put(log: &Log, value: &[u8]) {
    let mut builder = BatchBuilder::new();
    builder.push(0, None, Some(value), &[]);
    let batch = admit(builder.build(Codec::None, None), &Rules::ANY, 0).unwrap();
    log.append(&batch, log.epochs().latest().unwrap(), 0).unwrap();
}

#[track_caller]
fn journal_all(dir: &LogDir, logs: &[Arc<Log>]) {
    let mut rest = logs.to_vec();
    dir.journal(&mut rest, |_, _| true).unwrap();
    assert!(rest.is_empty() && !logs.iter().any(|log| log.is_dirty()), "{rest:?} are left");
}

fn reopened(rig: &Rig, topic: u8) -> Arc<Log> {
    rig.dir.open_log(replica(topic).id, LogConfig::default(), &rig.suspects, 0).unwrap()
}

#[test]
fn one_sync_makes_every_log_durable() {
    let mut rig = roomy(&[PLAIN, Journal]);
    let logs = Vec::from_iter((2..30).map(|topic| begun(&rig.dir, topic)));
    logs.iter().zip(2..).for_each(|(log, topic)| put(log, &[topic; 20]));
    let stored = Vec::from_iter(logs.iter().map(|log| read(log, 0).unwrap()));
    assert_eq!(synced_by(&mut rig, |rig| journal_all(&rig.dir, &logs)), [journal("0")]);

    rig.disk.power_cut();
    for path in rig.disk.files(ROOT).into_iter().filter(|path| is_segment(path)) {
        rig.disk.overwrite(path, &[]);
    }
    assert_eq!(warnings::during(|| rig.recover()), [""; 0]);
    for (bytes, topic) in stored.into_iter().zip(2..) {
        let log = reopened(&rig, topic);
        assert_eq!((read(&log, 0).unwrap(), log.is_doubted()), (bytes, false));
    }
}

#[test]
fn a_large_append_is_synced_in_place_and_so_is_one_that_finds_the_journal_full() {
    let mut rig = rig(0, &[PLAIN, Journal]);
    assert_eq!(synced_by(&mut rig, |rig| rig.run(&[LARGE, Journal])), [segment(0)]);
    assert!(!rig.dir.journal_needs_checkpoint());
    let in_place = |rig: &mut Rig| synced_by(rig, |rig| rig.run(&[PLAIN, Journal])) == [segment(0)];
    assert!((0..50).any(|_| in_place(&mut rig)) && rig.dir.journal_needs_checkpoint());
    let files = rig.disk.files(journal(""));
    rig.run(&[FreeJournal]);
    assert!(!in_place(&mut rig) && !rig.dir.journal_needs_checkpoint());
    assert_eq!(rig.disk.files(journal("")), files);
    rig.assert_goes_on();
}

#[test]
fn a_journal_that_may_not_grow_takes_nothing() {
    let rig = rig(0, &[PLAIN]);
    let mut logs = vec![rig.log.clone()];
    rig.dir.journal(&mut logs, |_, _| false).unwrap();
    assert!(logs.len() == 1 && rig.log.is_dirty() && rig.disk.files(journal("")).is_empty());
}

fn floor(rig: &Rig) -> u64 {
    let floor_in = |slot| {
        let decoded = inspect::decode(&rig.disk.contents(journal(slot)).unwrap()).unwrap().unwrap();
        let number = |value: &serde_json::Value| value.as_u64().unwrap();
        (number(&decoded["contents"]["sequence"]), number(&decoded["contents"]["value"]["floor"]))
    };
    floor_in("mark.0").max(floor_in("mark.1")).1
}

#[test]
fn a_slow_checkpoint_at_5_leaves_the_mark_at_7_and_a_crash_then_loses_nothing() {
    for seed in 0..16 {
        let mut rig = rig(seed, &[PLAIN, Journal].repeat(5));
        let slow = rig.dir.begin_checkpoint();
        rig.run(&[PLAIN, Journal, PLAIN, Journal, FreeJournal]);
        assert_eq!(floor(&rig), 7);
        // The files that held the groups below 7 are written again.
        let (mut later, early) = (0, rig.disk.contents(journal("1")));
        while rig.disk.contents(journal("1")) == early {
            rig.run(&[PLAIN, Journal]);
            later += 1;
        }
        rig.dir.finish_checkpoint(slow).unwrap();
        assert_eq!(floor(&rig), 7);
        cut_power_keeping(&rig, 7 + later * (seed as usize % 2));
        assert_eq!(warnings::during(|| rig.recover()), [""; 0]);
        assert!(!rig.log.is_doubted());
    }
}

#[test]
fn a_crash_between_the_mark_and_the_recycling_replays_nothing() {
    let mut rig = rig(0, &[[PLAIN, Journal].repeat(5), vec![FreeJournal]].concat());
    rig.disk.power_cut();
    rig.disk.fail_when(|op, path, _| (op == Op::Write && is_segment(path)).then_some(libc::EIO));
    assert_eq!(warnings::during(|| rig.recover()), [""; 0]);
}

#[test]
fn a_mark_that_is_empty_missing_or_stale_costs_one_warning_and_no_record() {
    for (slots, emptied) in [
        (&["mark.0", "mark.1"][..], true),
        (&["mark.0", "mark.1"], false),
        (&["mark.0"], true),
        (&["mark.1"], true),
    ] {
        let _case = Case(format!("{slots:?}, emptied: {emptied}"));
        let recycled = [[PLAIN, Journal].repeat(6), vec![FreeJournal]].concat().repeat(3);
        let mut rig = rig(0, &[recycled, [PLAIN, Journal].repeat(4)].concat());
        cut_power_keeping(&rig, 18);
        for path in slots.iter().map(|slot| journal(slot)) {
            if emptied { rig.disk.overwrite(path, &[]) } else { rig.disk.erase(path) }
        }
        let heard = warnings::during(|| rig.recover());
        assert!(heard.len() == 1 && heard[0].contains("journal/mark"), "{heard:?}");
        assert!(!rig.log.is_doubted());
        rig.run(&[PLAIN, Journal]);
        rig.disk.power_cut();
        assert_eq!(warnings::during(|| rig.recover()), [""; 0]);
    }
}

#[test]
fn a_torn_tail_costs_only_its_own_group_and_puts_every_replica_in_doubt() {
    // In its list of entries, in its records, and in the empty group behind it.
    for (shift, kept) in [(-20, 4), (100, 4), (SMALL_BYTES as isize + 30, 6)] {
        let mut rig = roomy(&[PLAIN, Journal].repeat(3));
        begun(&rig.dir, 2);
        let at = place_of(&rig, 2).strict_add_signed(shift);
        cut_power_keeping(&rig, 0);
        rig.edit(&journal("0"), |bytes| bytes[at..].fill(0));
        rig.model.durable = kept;
        let heard = warnings::during(|| rig.recover());
        assert!(heard.len() == 1 && heard[0].contains("torn"), "{heard:?}");
        assert_eq!(rig.log.positions().end.0, kept);
        // It may have been rot in a group that was acknowledged, and the doubt outlasts a crash.
        rig.assert_goes_on();
        assert!(rig.log.is_doubted() && reopened(&rig, 2).is_doubted());
    }
}

#[test]
fn damage_in_the_middle_costs_only_its_own_group_and_only_if_the_segment_lacks_it() {
    for (shift, unreadable, kept) in
        [(-20, false, 0), (100, false, 0), (100, false, 2), (0, true, 0)]
    {
        let _case = Case(format!("at {shift}, unreadable: {unreadable}, {kept} batches kept"));
        let pad = Append(Shape { value_bytes: 2100, ..Shape::SMALL });
        let middle = if unreadable { [pad, pad] } else { [PLAIN, Journal] };
        let mut rig = roomy(&[&[PLAIN, Journal][..], &middle, &[Journal, PLAIN, Journal]].concat());
        let (at, last) = (place_of(&rig, 1).strict_add_signed(shift), rig.model.batches.len() - 1);
        cut_power_keeping(&rig, kept);
        match unreadable {
            true => rig.disk.fail_when(|op, path, bytes| {
                let is_bad = op == Op::Read && path == journal("0") && bytes?.contains(&5000);
                is_bad.then_some(libc::EIO)
            }),
            false => rig.edit(&journal("0"), |bytes| bytes[at] ^= 1),
        }
        let report = inspect::verify(Arc::new(rig.disk.clone()), ROOT.as_ref()).unwrap();
        assert_eq!(Vec::from_iter(report.findings.into_iter().map(|it| it.path)), [journal("0")]);
        let heard = warnings::during(|| rig.start().unwrap());
        assert!(heard[0].contains("the journal is damaged"), "{heard:?}");

        let (lost, tail) = (rig.log.damage(), &rig.model.batches[last]);
        let lost = Vec::from_iter(lost.into_iter().map(|it| (it.offsets, it.cause)));
        let expected = (kept < 2).then_some((Offset(2)..Offset(tail.base), Cause::Checksum));
        assert_eq!(lost, Vec::from_iter(expected));
        assert_eq!(read(&rig.log, tail.base).unwrap(), tail.bytes);
        assert!(rig.log.is_doubted());
    }
}

#[test]
fn a_missing_file_puts_every_replica_in_doubt() {
    let mut rig = rig(0, &[PLAIN, Journal].repeat(5));
    rig.disk.kill();
    rig.disk.erase(journal("1"));
    assert_eq!(warnings::during(|| rig.recover()).len(), 1);
    assert!(rig.log.is_doubted());
}

#[test]
fn a_lost_group_s_records_are_synced_where_the_cache_still_has_them() {
    let mut rig = roomy(&[PLAIN, Journal, SaveMarks]);
    rig.disk.kill();
    rig.disk.erase(journal("0"));
    assert!(synced_by(&mut rig, Rig::recover).contains(&segment(0)));
    assert_eq!(rig.bases(), [0, 2], "it goes on in a new file");
    rig.disk.power_cut();
    rig.recover();
}

#[test]
fn a_second_crash_does_not_make_a_torn_tail_of_a_lost_group() {
    let mut rig = roomy(&[PLAIN, Journal].repeat(3));
    let at = place_of(&rig, 1);
    cut_power_keeping(&rig, 0);
    rig.edit(&journal("0"), |bytes| bytes[at + 100] ^= 1);
    rig.dir = open_dir(&rig.disk, rig.limits).unwrap();
    rig.disk.power_cut();
    rig.start().unwrap();
    assert_eq!(read(&rig.log, 4).unwrap(), rig.model.batches[2].bytes);
}

/// Starts after a failure that must name `path`, as a revival does.
fn revive_suspecting(rig: &mut Rig, path: PathBuf) {
    let failure = health::Failure::from(&rig.start().unwrap_err());
    assert_eq!(failure.unreadable.as_ref(), Some(&path), "{failure:?}");
    rig.suspects.insert(path);
    health::drop_unreadable(&rig.disk, &rig.suspects).unwrap();
    let disk = Arc::new(rig.disk.clone());
    rig.dir = LogDir::reopen(disk, ROOT.as_ref(), IDENTITY, rig.limits, &rig.suspects).unwrap();
    rig.disk.clear_faults();
}

#[test]
fn a_revival_replays_what_can_be_read_of_a_file_that_is_mostly_bad() {
    let journal_limits = JournalLimits { first_file_bytes: 128 << 10, ..JournalLimits::default() };
    let mut rig =
        Rig::new(0, segments_of(100), CacheLimits { journal: journal_limits, ..SMALL_FILES });
    rig.run(&[PLAIN, PLAIN]);
    journal_all(&rig.dir, &[rig.log.clone()]);
    rig.model.durable = 4;
    cut_power_keeping(&rig, 0);
    rig.disk.fail_when(|op, path, bytes| {
        (op == Op::Read && path == journal("0") && bytes?.end > 4096).then_some(libc::EIO)
    });
    revive_suspecting(&mut rig, journal("0"));
    rig.open_log().unwrap();
    rig.assert_recovered();
}

#[test]
fn a_bad_block_under_an_entry_is_replaced_at_the_revival() {
    let mut rig = roomy(&[PLAIN, Journal, PLAIN, Journal]);
    cut_power_keeping(&rig, 1);
    rig.disk.fail_when(|op, path, _| {
        (matches!(op, Op::Read | Op::Write) && path == segment(0)).then_some(libc::EIO)
    });
    revive_suspecting(&mut rig, segment(0));
    rig.open_log().unwrap();
    rig.assert_recovered();
}

#[test]
fn the_entries_of_a_segment_that_cannot_be_opened_are_kept_beside_it() {
    let mut rig = roomy(&[PLAIN, Journal]);
    cut_power_keeping(&rig, 0);
    rig.disk.fail_when(|op, path, _| (op == Op::Open && path == segment(0)).then_some(libc::EIO));
    revive_suspecting(&mut rig, segment(0));
    let kept = rig.disk.contents(segment(0).with_extension("0.cut")).unwrap();
    assert_eq!(kept, rig.model.batches[0].bytes);
}

#[test]
fn no_journal_is_begun_on_a_bare_mount_point() {
    let rig = roomy(&[PLAIN, Journal, PLAIN]);
    rig.dir.close_journal().unwrap();
    put(&rig.log, b"late");
    rig.disk.fail_when(|op, _, _| (op == Op::Open).then_some(libc::ENOENT));
    let mut logs = vec![rig.log.clone()];
    rig.dir.journal(&mut logs, |_, _| true).unwrap();
    assert_eq!(logs.len(), 1);
}

#[test]
fn neither_a_stale_group_nor_one_inside_a_record_is_replayed() {
    // A group from another journal, with a later number, for the same place in the same log.
    let other = roomy(&[PLAIN, Journal, FreeJournal].repeat(9));
    put(&other.log, b"forged");
    let start = place_of(&other, 8) + SMALL_BYTES;
    other.dir.journal(&mut vec![other.log.clone()], |_, _| true).unwrap();
    let forged = other.disk.contents(journal("0")).unwrap()[start..][..300].to_vec();
    other.dir.close();

    let mut rig = roomy(&[PLAIN, Journal]);
    let carrier = begun(&rig.dir, 2);
    put(&carrier, &forged);
    journal_all(&rig.dir, &[carrier]);
    let at = place_of(&rig, 0) + SMALL_BYTES;
    rig.disk.power_cut();
    // The damage has replay search the rest of the file.
    rig.edit(&journal("0"), |bytes| bytes[at] ^= 1);
    rig.recover();
    assert_eq!(rig.disk.contents(segment(0)).unwrap(), rig.model.batches[0].bytes);

    // A recycled file has old groups behind its new ones, which a search finds too.
    let mut rig = Rig::new(
        0,
        segments_of(100),
        CacheLimits { journal: JournalLimits { files: 1, ..SMALL_FILES.journal }, ..SMALL_FILES },
    );
    rig.run(&[[PLAIN, Journal].repeat(3), vec![FreeJournal, PLAIN, Journal]].concat());
    let (stale, end) = (place_of(&rig, 2), place_of(&rig, 3) + SMALL_BYTES);
    assert!(stale > end);
    rig.disk.power_cut();
    rig.edit(&journal("0"), |bytes| bytes[end] ^= 1);
    rig.disk.fail_when(|op, path, bytes| {
        let is_stale = op == Op::Write && is_segment(path) && bytes?.start < 3 * SMALL_BYTES as u64;
        is_stale.then_some(libc::EIO)
    });
    rig.recover();
}

#[test]
fn small_appends_a_roll_and_a_large_append_all_outlive_a_power_cut() {
    for seed in 0..32 {
        let mut rig = Rig::new(seed, segments_of(4), SMALL_FILES);
        rig.run(&[PLAIN, Journal, IDEMPOTENT, Journal, LARGE]);
        assert_eq!(rig.bases(), [0, 4]);
        // Whether the large one is acknowledged or not, and with the marks or without.
        rig.run(&[&[Journal][..seed as usize % 2], &[SaveMarks][..seed as usize / 2 % 2]].concat());
        rig.disk.power_cut();
        rig.recover();
    }
}

#[test]
fn replay_brings_back_nothing_that_was_truncated_or_trimmed() {
    let journaled = [PLAIN, Journal].repeat(4);
    let mut rig = roomy(&[journaled, vec![Truncate(4), Trim(2)]].concat());
    rig.disk.power_cut();
    // Recovery would cut what came back as a torn tail, and warn.
    assert_eq!(warnings::during(|| rig.recover()), [""; 0]);
    assert_eq!((rig.log.positions().end.0, rig.bases()), (4, vec![0, 4]));
    assert_eq!(rig.disk.contents(segment(0)).unwrap().len(), 2 * SMALL_BYTES);

    // The new segment has the name of the one that was cut, and then that one is trimmed.
    rig.run(&[PLAIN, Journal, PLAIN, Journal, Truncate(4), IDEMPOTENT, Journal]);
    rig.disk.power_cut();
    rig.recover();
    rig.run(&[PLAIN, Journal, Trim(8)]);
    rig.disk.power_cut();
    rig.disk.fail_when(|op, path, _| (op == Op::Write && is_segment(path)).then_some(libc::EIO));
    rig.recover();
    assert_eq!(rig.bases(), [8]);
}

#[test]
fn replay_brings_back_no_deleted_replica_nor_its_records_into_one_made_again() {
    // Under its old id and at the same time by the clock, or as a topic of the same name.
    for again in [
        None,
        Some(replica(2)),
        Some(larch_storage::log::ReplicaName { id: replica(3).id, ..replica(2) }),
    ] {
        let mut rig = roomy(&[]);
        let doomed = begun(&rig.dir, 2);
        put(&doomed, b"doomed");
        journal_all(&rig.dir, &[doomed]);
        rig.dir.delete_log(replica(2).id).unwrap();
        if let Some(name) = &again {
            rig.dir.create_log(name, LogConfig::default(), 1_000_000).unwrap();
        }
        rig.disk.power_cut();
        rig.recover();
        let segments = rig.disk.files(ROOT).into_iter().filter(|path| is_segment(path));
        let lengths = Vec::from_iter(segments.map(|path| rig.disk.contents(path).unwrap().len()));
        assert_eq!(lengths, vec![0; 1 + again.iter().count()]);
    }
}

#[test]
fn a_replica_that_is_set_aside_takes_its_records_along() {
    for seed in 0..8 {
        let rig = rig(seed, &[PLAIN, Journal]);
        rig.dir.set_aside(replica(1).id, "it is unknown").unwrap();
        rig.disk.power_cut();
        let kept = rig.disk.files(ROOT).into_iter().find(|path| is_segment(path)).unwrap();
        assert_eq!(rig.disk.contents(kept).unwrap(), rig.model.batches[0].bytes);
    }
}

#[test]
fn a_failed_sync_of_a_segment_loses_nothing_that_the_journal_had() {
    for restart in [false, true] {
        let mut rig = rig(0, &[PLAIN, Journal, PLAIN, Journal]);
        rig.disk.fail_operation(rig.disk.operations(), libc::ENOSPC);
        rig.step(FreeJournal).unwrap_err();
        assert_eq!(floor(&rig), 0);
        if restart {
            rig.disk.kill();
            rig.start().unwrap();
        } else {
            rig.open_log().unwrap();
        }
        assert_eq!((floor(&rig), rig.bases()), (2, vec![0, 4]), "it goes on in a new file");
        rig.disk.power_cut();
        rig.recover();
    }
}

#[test]
fn a_failed_sync_of_the_journal_fails_its_logs_alone_and_is_not_tried_again() {
    let mut rig = roomy(&[PLAIN, Journal, PLAIN]);
    let bystander = begun(&rig.dir, 2);
    rig.disk
        .fail_when(|op, path, _| (op == Op::Sync && path == journal("0")).then_some(libc::ENOSPC));
    rig.step(Journal).unwrap_err();
    assert!(rig.log.check_open().is_err() && rig.log.positions().durable_end.0 == 2);
    put(&bystander, b"beside");
    let mut logs = vec![bystander];
    rig.dir.journal(&mut logs, |_, _| true).unwrap();
    assert_eq!((logs.len(), rig.disk.faults_fired()), (1, 1));

    rig.open_log().unwrap();
    assert_eq!(rig.disk.contents(journal("0")), None, "it goes on in a new file");
    rig.disk.clear_faults();
    rig.assert_recovered();
    rig.run(&[PLAIN, Journal, PLAIN]);
    assert_eq!(synced_by(&mut rig, |rig| rig.run(&[Journal])), [journal("0")]);
    rig.assert_goes_on();
}

#[test]
fn verify_takes_nothing_for_lost_that_the_next_start_will_replay() {
    let mut rig = rig(0, &[PLAIN, Journal, FreeJournal, PLAIN, Journal, SaveMarks]);
    cut_power_keeping(&rig, 1);
    assert_eq!(rig.verify(), []);
    rig.edit(&segment(0), |bytes| bytes[100] ^= 1);
    assert_eq!(rig.verify().len(), 1);
    rig.edit(&segment(0), |bytes| bytes[100] ^= 1);
    rig.recover();
}

#[test]
fn a_start_after_a_clean_stop_reads_no_group_and_uses_the_same_files() {
    let mut rig = rig(0, &[PLAIN, Journal]);
    rig.dir.close_journal().unwrap();
    rig.disk.power_cut();
    let is_new_work = |op| matches!(op, Op::Read | Op::Create | Op::Remove);
    rig.disk.fail_when(move |op, path, _| {
        (is_new_work(op) && path == journal("0")).then_some(libc::EIO)
    });
    rig.recover();
    rig.run(&[PLAIN, Journal, PLAIN]);
    assert_eq!(synced_by(&mut rig, |rig| rig.run(&[Journal])), [journal("0")]);
    rig.disk.power_cut();
    assert!(warnings::during(|| rig.recover()).iter().all(|it| !it.contains("journal")));
}

#[test]
fn a_busy_directorys_checkpoint_frees_nothing_of_a_quiet_one_on_the_same_disk() {
    for seed in 0..8 {
        let mut busy = rig(seed, &[]);
        let open_quiet = |rig: &Rig| {
            let identity =
                larch_storage::files::Identity { dir: larch_protocol::DirId([3; 16]), ..IDENTITY };
            larch_storage::files::create_folders(&rig.disk, "/quiet".as_ref()).unwrap();
            LogDir::open(Arc::new(rig.disk.clone()), "/quiet".as_ref(), identity, SMALL_FILES)
                .unwrap()
        };
        let quiet = open_quiet(&busy);
        let log = begun(&quiet, 2);
        put(&log, b"the only one");
        journal_all(&quiet, std::slice::from_ref(&log));
        let stored = read(&log, 0).unwrap();
        busy.run(&[[PLAIN, Journal].repeat(7), vec![FreeJournal]].concat().repeat(4));
        busy.disk.power_cut();
        busy.recover();
        let log =
            open_quiet(&busy).open_log(replica(2).id, log.config(), &busy.suspects, 0).unwrap();
        assert_eq!(read(&log, 0).unwrap(), stored);
    }
}

#[test]
fn a_busy_logs_checkpoint_loses_nothing_of_quiet_ones_in_the_same_journal() {
    for seed in 0..8 {
        let mut rig = rig(seed, &[]);
        let quiet = [2, 3].map(|topic| begun(&rig.dir, topic));
        let write = |rig: &Rig, log: &Arc<Log>| {
            put(log, b"the only one");
            journal_all(&rig.dir, std::slice::from_ref(log));
            read(log, 0).unwrap()
        };
        let before = write(&rig, &quiet[0]);
        rig.run(&[PLAIN, Journal].repeat(3));
        let checkpoint = rig.dir.begin_checkpoint();
        let during = write(&rig, &quiet[1]);
        rig.dir.finish_checkpoint(checkpoint).unwrap();
        rig.run(&[PLAIN, Journal].repeat(3));
        rig.disk.power_cut();
        rig.recover();
        assert_eq!([2, 3].map(|topic| read(&reopened(&rig, topic), 0).unwrap()), [before, during]);
    }
}
