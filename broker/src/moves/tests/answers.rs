//! The controller's answer to a commit does not come in time.

use std::time::Duration;

use larch_controller::{AllocateProducerIds, CancelMove, Proposal};
use larch_protocol::ErrorCode;
use larch_storage::Op;
use larch_storage::health::State;
use nix::libc::{EIO, ENOSPC};

use super::machine::{Harm, Trap, is_staged};
use super::rig::{Death, ID, META, Rig};

const NO_ROOM: Harm = Harm::Fail(ENOSPC, usize::MAX);

/// A node whose move has frozen its source, and is held just short of its commit.
fn about_to_commit() -> (Rig, Trap) {
    let mut rig = Rig::with_patience(0, Duration::from_millis(100));
    let last = |_, path: &std::path::Path| is_staged(path) && path.ends_with("manifest.1");
    let held = rig.trap(rig.target, Harm::Hold, 0, last);
    rig.move_into(&held).unwrap();
    (rig, held)
}

fn block_metadata(rig: &Rig, harm: Harm) -> Trap {
    rig.trap(META, harm, 0, |op, _| op == Op::Write)
}

fn time_out(rig: &Rig, proposal: impl Proposal) {
    let answer = rig.runtime().block_on(rig.broker().propose(proposal));
    assert_eq!(answer.err().map(|it| it.code), Some(ErrorCode::REQUEST_TIMED_OUT));
}

/// Lets the controller stay silent for longer than a commit and its repeat take to time out.
fn outwait(rig: &Rig) {
    let sender = rig.broker().sender;
    (0..6).for_each(|_| time_out(rig, AllocateProducerIds { sender, count: 1 }));
}

/// Checks that appends wait while `blocked` stands, and then all go on in order. Returns where.
fn assert_paused_by(rig: &mut Rig, blocked: Trap) -> &'static str {
    rig.until("the metadata is blocked", |_| blocked.sprung().is_some());
    let (source, parked) = (rig.leader().unwrap(), [(); 3].map(|()| rig.send().unwrap()));
    let end = source.log.positions().end;
    outwait(rig);
    assert!(parked.iter().all(|&number| rig.answer(number).is_none()));
    assert_eq!((source.log.positions().end, rig.home()), (end, Some(rig.source)));

    blocked.lift();
    let home = rig.assert_whole();
    rig.until("all are answered", |rig| rig.unanswered() == 0);
    assert!(rig.refusals().is_empty(), "{:?}", rig.refusals());
    rig.restart(Death::PowerCut);
    assert_eq!(rig.assert_whole(), home);
    home
}

#[test]
fn a_commit_that_takes_effect_late_keeps_appends_for_the_target() {
    for harm in [Harm::Hold, NO_ROOM] {
        let (mut rig, held) = about_to_commit();
        let blocked = block_metadata(&rig, harm);
        held.lift();
        assert_eq!(assert_paused_by(&mut rig, blocked), rig.target);
    }
}

#[test]
fn a_commit_that_never_takes_effect_keeps_appends_for_the_source() {
    for harm in [Harm::Hold, NO_ROOM] {
        let (mut rig, held) = about_to_commit();
        let blocked = block_metadata(&rig, harm);
        let (sender, id) = (rig.broker().sender, rig.placed().unwrap().moving.unwrap().id);
        time_out(&rig, CancelMove { sender, partition: ID, id });
        held.lift();
        assert_eq!(assert_paused_by(&mut rig, blocked), rig.source);
    }
}

/// Whatever it took would be lost to the repeat of the commit.
#[test]
fn a_source_that_fails_and_returns_stays_shut_until_the_commit_is_answered() {
    let (mut rig, held) = about_to_commit();
    let (source, blocked) = (rig.source, block_metadata(&rig, NO_ROOM));
    time_out(&rig, AllocateProducerIds { sender: rig.broker().sender, count: 1 });
    held.lift();
    let run = rig.dir(rig.target).run.unwrap();
    rig.until("the copy is whole", |_| run.dir.arrivals().iter().all(|&(_, busy)| !busy));

    let before = rig.dir(source).run.unwrap();
    let _failure = rig.trap(source, Harm::Fail(EIO, 1), 0, |op, _| op == Op::Stat);
    rig.until("the source has failed", |_| before.threads.is_stopped());
    rig.until("the source is back", |rig| rig.dir(source).state == State::Online);
    outwait(&rig);
    assert!(rig.dir(source).logs().is_empty(), "the source was opened again");
    blocked.lift();
    rig.assert_whole();
}
