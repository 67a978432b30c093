//! A workload, and then its recovery, failed at every operation in turn.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use larch_storage::Op;
use larch_storage::log::LogConfig;

use crate::rig::Step::{self, *};
use crate::rig::{Case, IDEMPOTENT, PLAIN, Rig, TINY_CACHES, is_segment, open_dir, segments_of};
use crate::rig::{ROOT, replica};

/// Two records to a batch and two batches to a segment.
#[rustfmt::skip]
const WORKLOAD: &[Step] = &[
    IDEMPOTENT, Journal, SaveMarks, PLAIN, Journal, NewEpoch, IDEMPOTENT, Sync, PLAIN, Journal,
    IDEMPOTENT, Trim(5), NewEpoch, CheckpointIfDue, PLAIN, Journal, IDEMPOTENT, Sync, SaveMarks,
    // Inside a segment, and then at the start of one.
    Truncate(11), IDEMPOTENT, Journal, FreeJournal, Wait(2_000), PLAIN, Journal, IDEMPOTENT, Sync,
    SaveMarks, Truncate(14), IDEMPOTENT, Journal, Retain(10), Checkpoint, PLAIN, Journal, IDEMPOTENT,
];

#[derive(Clone, Copy, Debug)]
enum Fault {
    Once(i32),
    Dying,
}

#[derive(Clone, Copy, Debug)]
enum Crash {
    Kill,
    PowerCut,
    KillThenPowerCut,
    SameProcess,
}

const CRASHES: [Crash; 4] =
    [Crash::Kill, Crash::PowerCut, Crash::KillThenPowerCut, Crash::SameProcess];

fn rig(seed: u64) -> Rig {
    Rig::new(seed, LogConfig { retention_ms: Some(1_000), ..segments_of(2) }, TINY_CACHES)
}

fn operations_of(rig: &mut Rig, work: impl FnOnce(&mut Rig)) -> u64 {
    let before = rig.disk.operations();
    work(rig);
    rig.disk.operations() - before
}

/// Runs the steps with the operation of this number failing.
fn run_failing(rig: &mut Rig, steps: &[Step], number: u64, fault: Fault) {
    let (number, fired) = (rig.disk.operations() + number, rig.disk.faults_fired());
    let hit: Arc<OnceLock<(Op, PathBuf)>> = Arc::default();
    match fault {
        Fault::Dying => rig.disk.fail_from(number, libc::EIO),
        Fault::Once(errno) => {
            let (disk, hit) = (rig.disk.clone(), hit.clone());
            rig.disk.fail_when(move |op, path, _| {
                let due = disk.operations() == number + 1;
                (due && hit.set((op, path.to_owned())).is_ok()).then_some(errno)
            });
        }
    }
    // The log's other files are written anew each time, so for them only a bad disk ends it.
    let ends_the_log = |(op, path): &(Op, PathBuf)| {
        let bad_disk = matches!(fault, Fault::Once(libc::EIO));
        let its_own = path.starts_with(crate::rig::file(""));
        matches!(op, Op::Write | Op::Sync) && (is_segment(path) || (bad_disk && its_own))
    };
    let mut frozen = None;
    for &step in steps {
        let outcome = rig.step(step);
        if let Some(positions) = frozen {
            assert!(
                outcome.is_err() || !matches!(step, Append(_) | Sync | Journal),
                "{step:?} succeeded"
            );
            assert_eq!(rig.log.positions(), positions, "{step:?} moved a position");
        } else if hit.get().is_some_and(ends_the_log) {
            frozen = Some(rig.log.positions());
        }
    }
    assert!(rig.disk.faults_fired() > fired, "the fault never fired");
    rig.disk.clear_faults();
}

fn crash_and_check(rig: &mut Rig, crash: Crash) {
    match crash {
        Crash::Kill => rig.disk.kill(),
        Crash::PowerCut => rig.disk.power_cut(),
        Crash::KillThenPowerCut => {
            rig.disk.kill();
            rig.start().unwrap();
            rig.model.adopt(&rig.log);
            rig.disk.power_cut();
        }
        Crash::SameProcess if rig.log.check_open().is_ok() => rig.log.close(),
        Crash::SameProcess => {}
    }
    match crash {
        Crash::SameProcess => rig.open_log().unwrap(),
        _ => rig.start().unwrap(),
    }
    rig.assert_recovered();
    if matches!(crash, Crash::Kill | Crash::SameProcess) {
        rig.assert_goes_on();
    } else {
        rig.run(&[IDEMPOTENT, Sync]);
    }
}

fn fail_every_operation(fault: Fault, crashes: &[Crash]) {
    let count = operations_of(&mut rig(0), |rig| rig.run(WORKLOAD));
    for number in 0..count {
        for (round, &crash) in (0..).zip(crashes) {
            let _case = Case(format!("{fault:?} at {number} of {count}, {crash:?} ({round})"));
            let mut rig = rig(number * 16 + round);
            run_failing(&mut rig, WORKLOAD, number, fault);
            crash_and_check(&mut rig, crash);
        }
    }
}

#[test]
fn the_workload_rolls_trims_and_expires_segments() {
    let mut rig = rig(0);
    rig.run(WORKLOAD);
    assert_eq!(rig.bases(), [10, 14, 18]);
    assert_eq!(rig.log.positions().start.0, 10);
    assert_eq!(rig.verify(), []);
}

#[test]
fn an_io_error_at_any_operation_loses_nothing_durable() {
    fail_every_operation(Fault::Once(libc::EIO), &CRASHES);
}

#[test]
fn a_full_volume_at_any_operation_loses_nothing_durable() {
    fail_every_operation(Fault::Once(libc::ENOSPC), &CRASHES);
}

#[test]
fn a_lack_of_descriptors_at_any_operation_loses_nothing_durable() {
    fail_every_operation(Fault::Once(libc::EMFILE), &CRASHES);
}

#[test]
fn dying_at_any_operation_loses_nothing_durable() {
    fail_every_operation(Fault::Dying, &[&CRASHES[..], &[Crash::PowerCut; 4]].concat());
}

/// Fails each operation of the start that follows `crashed`, which gets a seed.
fn fail_every_operation_of_recovery(name: &str, crashed: impl Fn(u64) -> Rig) {
    for (round, crash) in (0..).zip([Crash::Kill, Crash::PowerCut, Crash::PowerCut]) {
        let count = operations_of(&mut crashed(round), |rig| rig.start().unwrap());
        for number in 0..count {
            let _case = Case(format!("{name}: start fails at {number}, {crash:?} ({round})"));
            let mut rig = crashed(round);
            let (number, fired) = (rig.disk.operations() + number, rig.disk.faults_fired());
            match round {
                0 => rig.disk.fail_operation(number, libc::EIO),
                1 => rig.disk.fail_from(number, libc::EIO),
                _ => rig.disk.fail_operation(number, libc::ENOSPC),
            }
            if rig.start().is_ok() {
                rig.model.adopt(&rig.log);
            }
            assert!(rig.disk.faults_fired() > fired, "the fault never fired");
            crash_and_check(&mut rig, crash);
        }
    }
}

#[test]
fn recovery_from_a_torn_tail_can_fail_at_any_operation() {
    fail_every_operation_of_recovery("torn", |seed| {
        let mut rig = Rig::new(seed, segments_of(2), Default::default());
        rig.run(&[IDEMPOTENT, Checkpoint, PLAIN, IDEMPOTENT, Sync, SaveMarks, PLAIN, IDEMPOTENT]);
        rig.disk.fail_when(|op, _, _| (op == Op::Sync).then_some(libc::EIO));
        rig.step(Sync).unwrap_err();
        rig.disk.kill();
        rig
    });
}

#[test]
fn recovery_from_half_a_truncation_can_fail_at_any_operation() {
    fail_every_operation_of_recovery("truncation", |seed| {
        let mut rig = rig(seed);
        rig.run(&[IDEMPOTENT, IDEMPOTENT, PLAIN, PLAIN, IDEMPOTENT, Sync, SaveMarks]);
        rig.disk.fail_when(|op, path, _| {
            (op == Op::Write && path.ends_with("manifest.1")).then_some(libc::EIO)
        });
        rig.step(Truncate(2)).unwrap_err();
        rig.disk.kill();
        rig
    });
}

#[test]
fn replay_can_fail_at_any_operation() {
    for torn in [false, true] {
        fail_every_operation_of_recovery("replay", |seed| {
            let mut rig = Rig::new(seed, segments_of(4), TINY_CACHES);
            rig.run(&[[IDEMPOTENT, Journal].repeat(7), vec![SaveMarks, PLAIN]].concat());
            if torn {
                rig.disk.fail_from(rig.disk.operations(), libc::EIO);
                rig.step(Journal).unwrap_err();
            }
            rig.disk.power_cut();
            rig
        });
    }
}

#[test]
fn a_cut_that_was_never_synced_and_comes_undone_is_no_damage() {
    for seed in 0..16 {
        let mut rig = Rig::new(seed, segments_of(1), Default::default());
        rig.run(&[PLAIN, Sync, SaveMarks]);
        rig.disk.kill();
        rig.edit(&crate::rig::segment(0), |bytes| bytes.extend([7; 40]));
        let disk = rig.disk.clone();
        rig.disk.fail_when(move |op, _, _| {
            if op == Op::Truncate {
                disk.fail_from(disk.operations(), libc::EIO);
            }
            None
        });
        rig.start().unwrap_err();
        crash_and_check(&mut rig, Crash::Kill);
        assert_eq!(rig.verify(), []);
    }
}

#[test]
fn a_crash_while_creating_or_deleting_leaves_a_whole_replica_or_none() {
    let (name, config) = (replica(2), LogConfig::default());
    let work = |rig: &mut Rig| {
        let created = rig.dir.create_log(&name, config, 0).is_ok();
        let deleted = created && rig.dir.delete_log(replica(1).id).is_ok();
        (created, deleted)
    };
    let filled = |seed| {
        let mut rig = rig(seed);
        rig.run(&[PLAIN, PLAIN, PLAIN, Checkpoint]);
        rig
    };
    let count = operations_of(&mut filled(0), |rig| assert_eq!(work(rig), (true, true)));
    for seed in 0..4 * (count + 1) {
        let _case = Case(format!("seed {seed}"));
        let mut rig = filled(seed);
        rig.disk.fail_from(rig.disk.operations() + seed / 4, libc::EIO);
        let (created, deleted) = work(&mut rig);
        assert_eq!(rig.disk.faults_fired() > 0, seed / 4 < count);
        rig.disk.power_cut();
        rig.dir = open_dir(&rig.disk, TINY_CACHES).unwrap();
        if rig.dir.holds(name.id) {
            rig.dir.open_log(name.id, config, &rig.suspects, 0).unwrap();
        } else {
            assert!(!created);
            rig.dir.create_log(&name, config, 0).unwrap();
        }
        if rig.dir.holds(replica(1).id) {
            assert!(!deleted);
            rig.open_log().unwrap();
            rig.assert_recovered();
        } else {
            assert!(created);
            assert_eq!(rig.disk.files(ROOT).iter().filter(|path| is_segment(path)).count(), 1);
        }
    }
}

#[test]
fn one_log_outlives_a_run_of_faults_and_crashes() {
    for seed in 0..300 {
        let mut fired = 0;
        let (mut random, mut rig) = (fastrand::Rng::with_seed(seed), rig(seed));
        rig.disk.set_short_io(seed % 4 == 0);
        for round in 0..10 {
            let _case = Case(format!("seed {seed}, round {round}"));
            let arm = |rig: &Rig, random: &mut fastrand::Rng| {
                let number = rig.disk.operations() + random.u64(..70);
                match random.choice([0, libc::EIO, libc::ENOSPC, libc::EMFILE]).unwrap() {
                    0 => rig.disk.fail_from(number, libc::EIO),
                    errno => rig.disk.fail_operation(number, errno),
                }
            };
            arm(&rig, &mut random);
            for _ in 0..random.u8(..14) {
                let at = rig.model.end().saturating_sub(random.u64(..9));
                let step = match WORKLOAD[random.usize(..WORKLOAD.len())] {
                    Trim(_) => Trim(at),
                    Retain(_) => Retain(at),
                    Truncate(_) => Truncate(at),
                    other => other,
                };
                if let Err(error) = rig.step(step) {
                    assert!(rig.disk.faults_fired() > fired, "{step:?} met no fault: {error}");
                }
            }
            for attempt in 0.. {
                if random.bool() {
                    rig.disk.kill()
                } else {
                    rig.disk.power_cut()
                }
                if attempt < 2 {
                    arm(&rig, &mut random);
                }
                match rig.start() {
                    Ok(()) => break,
                    Err(error) => assert!(attempt < 2, "{error}"),
                }
            }
            rig.disk.clear_faults();
            rig.assert_recovered();
            fired = rig.disk.faults_fired();
        }
        assert!(fired > 0, "no fault fired under seed {seed}");
        assert_eq!(rig.verify(), []);
    }
}
