//! Orders that overtake a move.

use std::sync::Arc;

use larch_controller::{DeleteTopics, ElectLeaders, Election, TopicRef};
use larch_storage::Op;
use larch_storage::workers::Lane;
use nix::libc::{EIO, ENOMEM};
use parking_lot::RwLock;

use super::machine::{Caller, Harm, is_staged};
use super::rig::{Death, ID, Rig};
use super::sweep::{assert_reached, sweep};
use crate::moves;

/// Holds the target at every third operation in turn, gives `order`, lets go, and runs `check`.
fn overtake(order: impl Fn(&mut Rig) + Sync, check: impl Fn(&mut Rig) + Sync) {
    let sprung = sweep(|n| {
        let mut rig = Rig::new(n);
        let held = rig.trap(rig.target, Harm::Hold, 3 * n, |_, _| Caller::now() == Caller::Move);
        let sprung = rig.move_into(&held)?;
        rig.await_order();
        order(&mut rig);
        held.lift();
        check(&mut rig);
        Some(sprung)
    });
    assert_reached(&sprung, &[".staging", "t-0/"]);
}

/// The move may be committed first, and then it stands.
fn cancel(rig: &mut Rig) {
    let answer = rig.runtime().block_on(moves::cancel(rig.broker(), ID));
    assert!(answer.is_ok() || rig.home() == Some(rig.target), "{answer:?}");
    assert_eq!(rig.placed().unwrap().moving, None);
}

fn order_and_wait(rig: &mut Rig, to: &'static str) {
    rig.runtime().block_on(moves::begin(rig.broker(), ID, &rig.dir(to))).unwrap();
    rig.until("it has moved", |rig| rig.home() == Some(to));
}

fn assert_undisturbed(rig: &mut Rig) -> &'static str {
    let home = rig.assert_whole();
    assert!(rig.refusals().is_empty(), "{:?}", rig.refusals());
    assert!([rig.source, rig.target].iter().all(|dir| rig.dir(dir).run.is_some()));
    home
}

#[test]
fn a_cancelled_move_leaves_nothing_behind_and_refuses_no_append() {
    overtake(cancel, |rig| _ = assert_undisturbed(rig));
}

#[test]
fn a_move_that_is_cancelled_while_its_folder_is_made_leaves_no_folder() {
    // With the target's threads busy, the folder is made only after the cancel has been seen.
    let mut rig = Rig::new(0);
    let (target, busy) = (rig.dir(rig.target).run.unwrap(), Arc::new(RwLock::new(())));
    let all_busy = busy.write();
    for busy in std::iter::repeat_n(busy.clone(), 64) {
        target.threads.workers.spawn(Lane::Admin, move || drop(busy.read()));
    }
    rig.runtime().block_on(moves::begin(rig.broker(), ID, &rig.dir(rig.target))).unwrap();
    rig.until("the mover has begun", |rig| {
        rig.broker().moves.turns.available_permits() < moves::AT_ONCE
    });
    cancel(&mut rig);
    rig.assert_whole();
    drop(all_busy);
    rig.until("the mover has ended", |rig| {
        rig.broker().moves.turns.available_permits() == moves::AT_ONCE
    });
    assert_eq!(assert_undisturbed(&mut rig), rig.source);
}

#[test]
fn a_move_that_is_cancelled_and_ordered_again_arrives() {
    let reissue = |rig: &mut Rig| {
        cancel(rig);
        rig.runtime().block_on(moves::begin(rig.broker(), ID, &rig.dir(rig.target))).unwrap();
    };
    overtake(reissue, |rig| assert_eq!(assert_undisturbed(rig), rig.target));
}

#[test]
fn a_topic_that_is_deleted_in_mid_move_leaves_nothing_in_either_directory() {
    let delete = |rig: &mut Rig| {
        rig.propose(DeleteTopics { topics: vec![TopicRef::Id(ID.topic)] }).remove(0).unwrap();
    };
    overtake(delete, |rig| {
        rig.until("all of it is gone", |rig| {
            let confirmed = !rig.broker().image().is_deleted(ID.topic);
            confirmed && rig.unanswered() == 0 && rig.folders().is_empty()
        });
        assert!([rig.source, rig.target].iter().all(|dir| rig.dir(dir).run.is_some()));
    });
}

#[test]
fn a_replica_moves_there_and_straight_back_again_and_again() {
    let mut rig = Rig::new(0);
    for to in [rig.target, rig.source].repeat(5) {
        order_and_wait(&mut rig, to);
    }
    assert_eq!(assert_undisturbed(&mut rig), rig.source);
}

#[test]
fn a_replica_that_moves_back_replaces_its_old_copy_even_across_a_power_cut() {
    let sprung = sweep(|n| {
        let mut rig = Rig::new(n);
        let (source, target) = (rig.source, rig.target);
        let kept = rig.trap(source, Harm::Fail(ENOMEM, usize::MAX), 0, |op, path| {
            op == Op::Rename && path.ends_with("t-0")
        });
        rig.move_into(&kept).unwrap();
        let promoting = |op, path: &std::path::Path| op == Op::Read && is_staged(path);
        let held = rig.trap(source, Harm::Hold, 0, promoting);
        order_and_wait(&mut rig, source);
        rig.until("it is being promoted", |_| held.sprung().is_some());
        assert!(rig.folders().contains(&format!("{source}/t-0")));

        let crash = rig.trap(source, Harm::Crash, 2 * n, |_, _| Caller::now() == Caller::Move);
        kept.lift();
        held.lift();
        let is_open =
            |rig: &Rig| rig.leader().is_some_and(|it| !it.dir.dir.root().starts_with(target));
        rig.until("it crashes or is back", |rig| crash.sprung().is_some() || is_open(rig));
        rig.restart(Death::PowerCut);
        assert_eq!(rig.assert_whole(), source);
        crash.sprung()
    });
    assert_reached(&sprung, &[".deleted", "t-0/"]);
}

#[test]
fn an_epoch_after_a_move_is_saved_in_the_new_directory_and_the_old_path_is_left_alone() {
    let mut rig = Rig::new(0);
    let target = rig.target;
    order_and_wait(&mut rig, target);
    rig.assert_whole();
    let old = format!("{}/t-0", rig.source);
    let touched = rig.trap(rig.source, Harm::Fail(EIO, 1), 0, move |_, it| it.starts_with(&old));
    let epochs = |rig: &Rig| rig.disk.contents(format!("{target}/t-0/epochs"));
    let (saved, epoch) = (epochs(&rig), rig.leader().unwrap().epoch());

    rig.until("all are answered", |rig| rig.unanswered() == 0);
    rig.propose(ElectLeaders { partitions: vec![(ID, Election::Of(rig.broker().node()))] });
    rig.until("it leads anew", |rig| rig.leader().is_some_and(|it| it.epoch() > epoch));
    rig.until("the epochs are saved", |rig| epochs(rig) != saved);
    assert_eq!((rig.assert_whole(), touched.sprung()), (target, None));
}
