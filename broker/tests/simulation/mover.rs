//! Carries out a move between directories: copy, pause, freeze, finish the copy, commit.

use std::sync::Arc;

use larch_controller::{BeginMove, CancelMove, CommitMove, Move, MoveId};
use larch_storage::Arrival;
use larch_storage::log::{Copier, Log, Staging};

use crate::reconcile::placed;
use crate::schedule::Scope;
use crate::seat::Seat;
use crate::world::{World, partition_id};

const RETRY_AFTER_MS: u64 = 200;

#[derive(Clone, Copy)]
struct Mover {
    n: usize,
    p: usize,
    pending: Move,
    process: Scope,
}

struct Attempt {
    mover: Mover,
    log: Arc<Log>,
    source: usize,
    target: usize,
    /// The runs of both directories.
    scopes: [Scope; 2],
    is_frozen: bool,
}

impl World {
    /// Asks for a replica to be moved to its broker's other directory.
    pub fn begin_move(&mut self, n: usize, p: usize) {
        let (Some(sender), Some(d)) = (self.sender(n), self.seat(n, p).map(|it| it.d)) else {
            return;
        };
        let (id, target) = (MoveId(self.schedule.number()), self.nodes[n].dirs[1 - d].id);
        let begin = BeginMove { sender, partition: partition_id(p), id, target };
        self.propose(n, |_| begin, |_, _| ());
    }

    pub fn start_movers(&mut self, n: usize) {
        for p in 0..self.topics.len() {
            if let Some(pending) = placed(&self.image_at(n), n, p).and_then(|it| it.moving)
                && self.process(n).movers.insert(p)
            {
                self.attempt(Mover { n, p, pending, process: self.process_scope(n).unwrap() });
            }
        }
    }

    fn is_pending(&self, Mover { n, p, pending, .. }: Mover) -> bool {
        placed(&self.image_at(n), n, p).is_some_and(|it| it.moving == Some(pending))
    }

    fn attempt(&mut self, mover @ Mover { n, p, pending, .. }: Mover) {
        if !self.is_pending(mover) {
            self.process(n).movers.remove(&p);
            return self.follow_metadata(n);
        }
        let home = placed(&self.image_at(n), n, p).and_then(|it| it.dir);
        let find = |id| {
            let d = self.nodes[n].dirs.iter().position(|dir| Some(dir.id) == id)?;
            Some((d, self.dir_scope(n, d)?))
        };
        let ends = find(home).zip(find(Some(pending.target)));
        let Some(((source, from), (target, to))) = ends else {
            return self.give_up(mover, move |world| world.try_again(mover));
        };
        let serving = self.seat(n, p).filter(|it| it.scope == from && it.log.check_open().is_ok());
        let Some(log) = serving.map(|seat| seat.log.clone()) else { return self.try_again(mover) };
        let arrival = Arrival { id: partition_id(p), move_id: pending.id.0 };
        let staged = self.run(n, target).dir.stage(arrival);
        let Some(Some(staging)) = self.heard((n, target), staged) else {
            return self.try_again(mover);
        };
        let (copier, scopes) = (Copier::new(log.clone()), [from, to]);
        self.copy(
            Attempt { mover, log, source, target, scopes, is_frozen: false },
            copier,
            staging,
        );
    }

    fn try_again(&mut self, mover: Mover) {
        let delay_ms = if self.is_pending(mover) { RETRY_AFTER_MS } else { 0 };
        self.after(delay_ms, mover.process, "move", move |world| world.attempt(mover));
    }

    fn copy(&mut self, attempt: Attempt, mut copier: Copier, mut staging: Staging) {
        let Mover { n, process, .. } = attempt.mover;
        self.soon(process, "move", move |world| {
            let is_wanted = attempt.is_frozen || world.is_pending(attempt.mover);
            if !(is_wanted && attempt.scopes.iter().all(|&scope| world.is_alive(scope))) {
                return world.resume(attempt);
            }
            match copier.read() {
                Err(_) => world.resume(attempt),
                Ok(None) => world.pause(attempt, copier, staging),
                Ok(Some(piece)) => match world.heard((n, attempt.target), staging.apply(piece)) {
                    None => world.resume(attempt),
                    Some(()) if staging.is_whole() => world.commit_move(attempt),
                    Some(()) => world.copy(attempt, copier, staging),
                },
            }
        });
    }

    /// The seat, while it still has the log that is being moved.
    fn source_seat(&mut self, Attempt { mover, log, .. }: &Attempt) -> Option<&mut Seat> {
        self.seat(mover.n, mover.p).filter(|seat| Arc::ptr_eq(&seat.log, log))
    }

    fn pause(&mut self, mut attempt: Attempt, copier: Copier, staging: Staging) {
        let Some(seat) = self.source_seat(&attempt) else { return self.resume(attempt) };
        seat.parked = Some(Vec::new());
        let (Mover { n, process, .. }, source) = (attempt.mover, attempt.source);
        let lane = self.run(n, source).number;
        self.in_order(lane, process, "freeze", move |world| {
            attempt.is_frozen = true;
            match world.heard((n, source), attempt.log.freeze()) {
                Some(()) => world.copy(attempt, copier, staging),
                None => world.resume(attempt),
            }
        });
    }

    /// Ends an attempt that was not committed.
    fn resume(&mut self, attempt: Attempt) {
        self.count("move set back");
        attempt.log.thaw();
        let parked = self.source_seat(&attempt).and_then(|seat| seat.parked.take());
        parked.into_iter().flatten().for_each(|request| self.submit(attempt.mover.n, request));
        self.try_again(attempt.mover);
    }

    fn commit_move(&mut self, attempt: Attempt) {
        let mover @ Mover { n, p, pending: Move { id, .. }, .. } = attempt.mover;
        let commit = CommitMove { sender: self.sender(n).unwrap(), partition: partition_id(p), id };
        self.propose(
            n,
            |_| commit,
            move |world, outcome| match outcome {
                None => world.commit_move(attempt),
                Some(Ok(())) => world.await_handover(attempt),
                Some(Err(_)) if !world.is_pending(mover) => world.resume(attempt),
                Some(Err(_)) => world.give_up(mover, move |world| {
                    match placed(&world.image_at(n), n, p).is_some_and(|it| it.moved_by == Some(id))
                    {
                        true => world.await_handover(attempt),
                        false => world.resume(attempt),
                    }
                }),
            },
        );
    }

    fn await_handover(&mut self, attempt: Attempt) {
        let mover @ Mover { n, p, pending, process } = attempt.mover;
        let is_wanted =
            placed(&self.image_at(n), n, p).is_some_and(|it| it.dir == Some(pending.target));
        let may_come = is_wanted && self.is_alive(attempt.scopes[1]);
        match self.source_seat(&attempt) {
            Some(_) if may_come => {
                return self.after(20, process, "move", |world| world.await_handover(attempt));
            }
            Some(seat) => seat.parked = None,
            None => {}
        }
        attempt.log.close();
        self.try_again(mover);
    }

    fn give_up(
        &mut self,
        mover @ Mover { n, p, pending, .. }: Mover,
        then: impl FnOnce(&mut World) + 'static,
    ) {
        let sender = self.sender(n).unwrap();
        let cancel = CancelMove { sender, partition: partition_id(p), id: pending.id };
        self.propose(
            n,
            |_| cancel,
            move |world, outcome| match outcome {
                None => world.give_up(mover, then),
                Some(_) => then(world),
            },
        );
    }
}
