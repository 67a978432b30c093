//! A move meets a crash or a failing disk, at each of its operations in turn.

use std::path::Path;

use larch_storage::Op;
use larch_storage::health::State;
use nix::libc::{EIO, EMFILE, ENOMEM, ENOSPC};

use super::machine::{Caller, Harm, Trap, is_staged};
use super::rig::{Death, ID, META, Rig};
use super::sweep::{assert_reached, sweep};

const SOURCE_PARTS: [&str; 2] = ["t-0/", ".deleted"];
const STAGED_PARTS: [&str; 2] = [".staging/0", ".staging/manifest"];
const TARGET_PARTS: [&str; 3] = [".staging/0", ".staging/manifest", "t-0/"];

/// Whether a call asks for a volume's size, as each round of upkeep does.
fn measures(op: Op, path: &Path) -> bool {
    op == Op::Stat && path.parent() == Some(Path::new("/"))
}

fn crash_everywhere(death: Death) {
    let crash = |caller, n| {
        let mut rig = Rig::new(n);
        let trap = rig.trap("/", Harm::Crash, n, move |_, _| Caller::now() == caller);
        let sprung = rig.move_into(&trap)?;
        let recorded = rig.placed().unwrap();
        rig.restart(death);
        let home = rig.assert_whole();
        if recorded.moving.is_some() || recorded.moved_by.is_some() {
            assert_eq!(home, rig.target, "a recorded move outlives a crash");
        }
        Some(sprung)
    };
    let parts = [&[META][..], &SOURCE_PARTS, &TARGET_PARTS].concat();
    assert_reached(&sweep(|n| crash(Caller::Move, n)), &parts);
    assert_reached(&sweep(|n| crash(Caller::AppendsAndUpkeep, n)), &[".log"]);
}

#[test]
fn a_kill_at_any_operation_leaves_one_whole_copy() {
    crash_everywhere(Death::Kill);
}

#[test]
fn a_power_cut_at_any_operation_leaves_one_whole_copy() {
    crash_everywhere(Death::PowerCut);
}

/// Sweeps `harm` over the source's calls that `can_fail`, and then over the target's. `check`
/// takes over once the trap has sprung in a directory.
fn at_both_ends(
    harm: Harm,
    can_fail: fn(Op) -> bool,
    [source_parts, target_parts]: [&[&str]; 2],
    check: impl Fn(&mut Rig, &'static str, Trap, usize) + Sync,
) {
    let fail = |at_source, caller, n| {
        let mut rig = Rig::new(n);
        if at_source {
            // So that the copy has to open segments and load indexes.
            rig.runtime().block_on(rig.broker().dirs.finish());
            rig.restart(Death::Kill);
            rig.until("the replica is served", |rig| rig.leader().is_some());
        }
        let dir = if at_source { rig.source } else { rig.target };
        let trap = rig.trap(dir, harm, n, move |op, _| can_fail(op) && Caller::now() == caller);
        let sprung = rig.move_into(&trap)?;
        rig.await_order();
        check(&mut rig, dir, trap, n);
        assert!(rig.disk.faults_fired() > 0);
        Some(sprung)
    };
    assert_reached(&sweep(|n| fail(true, Caller::Move, n)), source_parts);
    assert_reached(&sweep(|n| fail(false, Caller::Move, n)), target_parts);
    let others = |at_source| sweep(|n| fail(at_source, Caller::AppendsAndUpkeep, n));
    assert_reached(&[others(true), others(false)].concat(), &[".log"]);
}

#[test]
fn a_directory_that_fails_at_any_operation_leaves_one_whole_copy_once_it_is_back() {
    at_both_ends(
        Harm::Fail(EIO, usize::MAX),
        |_| true,
        [&SOURCE_PARTS, &TARGET_PARTS],
        |rig, dir, trap, n| {
            rig.until("it is offline", |rig| rig.dir(dir).state == State::Offline);
            rig.until("the move is over", |rig| rig.placed().unwrap().moving.is_none());
            let other = if dir == rig.source { rig.target } else { rig.source };
            assert_eq!(rig.dir(other).state, State::Online);
            trap.lift();
            if n % 3 != 0 {
                rig.bring_online(dir);
                rig.assert_whole();
            }
            if n % 3 != 1 {
                rig.restart(Death::PowerCut);
                rig.assert_whole();
            }
        },
    );
}

/// A shortage passes by itself, and takes no directory offline.
fn assert_gets_over_it(rig: &mut Rig) -> &'static str {
    let home = rig.assert_whole();
    assert!([rig.source, rig.target].iter().all(|it| rig.dir(it).state != State::Offline));
    home
}

#[test]
fn a_volume_that_is_full_at_any_operation_leaves_one_whole_copy() {
    let takes_room =
        |op| matches!(op, Op::Create | Op::Write | Op::Truncate | Op::Rename | Op::Sync);
    at_both_ends(Harm::Fail(ENOSPC, 1), takes_room, [&[], &STAGED_PARTS], |rig, _, _, _| {
        assert_gets_over_it(rig);
    });
}

#[test]
fn a_lack_of_descriptors_at_any_operation_only_delays_the_move() {
    // Syncing a folder opens it.
    let opens = |op| matches!(op, Op::Create | Op::Open | Op::List | Op::Sync);
    at_both_ends(Harm::Fail(EMFILE, 1), opens, [&["t-0/"], &STAGED_PARTS], |rig, _, _, _| {
        assert_eq!(assert_gets_over_it(rig), rig.target);
    });
}

#[test]
fn a_source_whose_removal_fails_half_way_is_removed_later() {
    let mut rig = Rig::new(0);
    let emptying = |op, path: &Path| op == Op::Remove && path.ends_with("manifest.0");
    rig.move_into(&rig.trap(rig.source, Harm::Fail(ENOMEM, 1), 0, emptying)).unwrap();
    assert_eq!(assert_gets_over_it(&mut rig), rig.target);
}

#[test]
fn a_move_that_would_fill_its_target_is_given_up_and_says_so_until_the_next_order() {
    let mut rig = Rig::new(0);
    let held = rig.trap(rig.target, Harm::Hold, 0, |_, path| is_staged(path));
    rig.move_into(&held).unwrap();
    // Under the reserve, but with room for the source and the metadata, which share the volume.
    let space = larch_storage::disk::Disk::space(&rig.disk, Path::new("/")).unwrap();
    let used_bytes = space.total_bytes - space.free_bytes;
    assert!(used_bytes > 32 << 20, "the ballast makes the reserve large enough for that");
    rig.disk.set_capacity(used_bytes + used_bytes / 25);
    held.lift();
    rig.until("it is given up", |rig| rig.broker().moves.failure(ID).is_some());
    assert_eq!(rig.broker().moves.failure(ID).unwrap(), "it would fill its target");

    rig.disk.set_capacity(1 << 40);
    assert_eq!(assert_gets_over_it(&mut rig), rig.source);
    let stay = rig.dir(rig.source);
    rig.runtime().block_on(crate::moves::begin(rig.broker(), ID, &stay)).unwrap();
    assert_eq!(rig.broker().moves.failure(ID), None);
}

#[test]
fn a_volume_that_cannot_be_measured_for_a_moment_does_not_end_the_move() {
    let mut rig = Rig::new(0);
    let harm = Harm::Fail(ENOMEM, 2);
    let trap = rig.trap(rig.target, harm, 0, measures);
    rig.move_into(&trap).unwrap();
    rig.await_order();
    assert_eq!(rig.assert_whole(), rig.target);
}

#[test]
fn a_source_that_outlives_a_crash_is_kept_unserved_until_the_promoted_copy_works() {
    for death in [Death::Kill, Death::PowerCut] {
        let mut rig = Rig::new(0);
        let (source, target) = (rig.source, rig.target);
        let deleting = |op, path: &Path| op == Op::Rename && path.ends_with("t-0");
        rig.move_into(&rig.trap(source, Harm::Crash, 0, deleting)).unwrap();
        rig.die(death);
        assert_eq!(rig.folders(), ["/a/t-0", "/b/t-0"]);

        let trap = rig.trap(target, Harm::Fail(EIO, usize::MAX), 0, |_, _| true);
        rig.start();
        let looks = rig.trap(source, Harm::Hold, 2, measures);
        rig.until("the source has had its upkeep", |_| looks.sprung().is_some());
        looks.lift();
        assert_eq!((rig.home(), rig.dir(target).state), (Some(target), State::Offline));
        assert!(rig.leader().is_none());
        assert_eq!(rig.folders(), ["/a/t-0", "/b/t-0"]);

        trap.lift();
        rig.bring_online(target);
        assert_eq!(rig.assert_whole(), target);
    }
}
