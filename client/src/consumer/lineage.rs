//! Whether a leader's log still holds what a consumer has read from it (KIP-320). No I/O.
//!
//! Invariant: while there is a question, the partition is not fetched. Two logs agree up to the end
//! of the last leader epoch that both have, so the leader is asked where an epoch ends.

use std::collections::VecDeque;
use std::ops::Range;

use crate::{LeaderEpoch, Offset};

/// How many epochs are remembered. A cut below all of them is reported too high.
const EPOCHS_MAX: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Lineage {
    /// The leader's epoch when the wanted offsets were fixed. All of those that existed then are
    /// from that epoch or an earlier one.
    assigned_in: Option<LeaderEpoch>,
    /// Each epoch that batches were read from, and the first offset seen of it.
    read: VecDeque<(LeaderEpoch, Offset)>,
    state: State,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    /// Nothing has cast doubt on the position since the last good fetch.
    #[default]
    Trusted,
    AskingPosition,
    /// A consumer that stops at the end must not wait for offsets that were cut off.
    AskingEnd,
    /// The leader has just vouched for the position.
    Confirmed,
}

impl Lineage {
    /// The epoch whose end the leader must give before the next fetch.
    pub fn question(&self) -> Option<LeaderEpoch> {
        match self.state {
            State::AskingPosition => self.read.back().map(|it| it.0).or(self.assigned_in),
            State::AskingEnd => self.assigned_in,
            State::Trusted | State::Confirmed => None,
        }
    }

    pub fn on_new_leader(&mut self, epoch: Option<LeaderEpoch>) {
        match self.assigned_in {
            None => self.assigned_in = epoch,
            Some(_) => self.state = State::AskingPosition,
        }
    }

    /// Notes a good fetch, with the epoch and base offset of each of its batches.
    pub fn on_fetched(&mut self, batches: impl Iterator<Item = (LeaderEpoch, Offset)>) {
        self.state = State::Trusted;
        for (epoch, base) in batches {
            if self.read.back().is_none_or(|&(last, _)| last < epoch) {
                self.read.push_back((epoch, base));
                self.read.drain(..self.read.len().saturating_sub(EPOCHS_MAX));
            }
        }
    }

    /// Hears that the position is out of range. Returns whether to validate it before believing so.
    pub fn doubt(&mut self) -> bool {
        let doubted = self.state != State::Confirmed && self.assigned_in.is_some();
        if doubted {
            self.state = State::AskingPosition;
        }
        doubted
    }

    /// Takes the leader's answer: its last epoch up to the one asked about, and where that ends, if
    /// it can tell. The error is the offset at which its log parts from what was read.
    pub fn on_answer(
        &mut self,
        found: Option<(LeaderEpoch, Offset)>,
        wanted: &mut Range<Offset>,
    ) -> Result<(), Offset> {
        let asked = std::mem::replace(&mut self.state, State::Confirmed);
        let Some((epoch, end)) = found else { return Ok(()) };
        if asked == State::AskingEnd {
            wanted.end = wanted.end.min(end);
            return Ok(());
        }
        // What was read from an epoch that the leader lacks is gone, wherever its own ends (KIP-279).
        let unknown = self.read.iter().find(|&&(read, _)| read > epoch);
        let shared_end = unknown.map_or(end, |&(_, first)| first.min(end));
        if shared_end < wanted.start {
            return Err(shared_end);
        }
        if wanted.end != Offset(u64::MAX) {
            self.state = State::AskingEnd;
        }
        Ok(())
    }
}
