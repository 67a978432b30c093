//! What a leader knows of one follower.

use std::time::{Duration, Instant};

use larch_controller::Sender;
use larch_protocol::Offset;

use super::Position;
use super::assignment::Peer;

/// A follower's last fetch.
#[derive(Clone, Copy)]
pub(super) enum Fetch {
    None,
    Open(Position),
    /// It was answered with records.
    Served(Position),
    /// The follower was told to cut its log, so nothing more under this serial can be believed.
    Refused(Position),
}

pub(super) struct Progress {
    pub broker: Sender,
    pub fetch: Fetch,
    /// How much of the leader's log it is known to have stored.
    pub stored_end: Option<Offset>,
    /// What it was last sent: the start, the high watermark, and how far all have compacted.
    pub told: Option<(Offset, Offset, Offset)>,
    /// Since when it has been behind, and where the leader's log ended then.
    behind: Option<(Instant, Offset)>,
    /// Until when the watermark waits for it, though it is not in sync.
    awaited_until: Option<Instant>,
    in_sync: bool,
}

impl Progress {
    pub fn new(broker: Sender) -> Progress {
        Progress {
            broker,
            fetch: Fetch::None,
            stored_end: None,
            told: None,
            behind: None,
            awaited_until: None,
            in_sync: false,
        }
    }

    pub fn position(&self) -> Option<Position> {
        match self.fetch {
            Fetch::None => None,
            Fetch::Open(at) | Fetch::Served(at) | Fetch::Refused(at) => Some(at),
        }
    }

    /// How much of the leader's log it is known to have compacted.
    pub fn compacted_end(&self) -> Offset {
        self.position().map(|at| at.compacted_end).min(self.stored_end).unwrap_or_default()
    }

    pub fn open_fetch(&self) -> Option<Position> {
        if let Fetch::Open(at) = self.fetch { Some(at) } else { None }
    }

    /// Notes a position, unless it is known or out of date.
    pub fn take(&mut self, at: Position) -> bool {
        self.fetch = match self.fetch {
            _ if self.position().is_some_and(|last| at == last || at.serial < last.serial) => {
                return false;
            }
            Fetch::Refused(last) if last.serial == at.serial => return false,
            Fetch::Served(last) if last.serial == at.serial => Fetch::Served(at),
            Fetch::Open(last) if last.serial == at.serial => Fetch::Open(at),
            last => {
                // Only the records that it went on from show that it has heard the rest.
                let heard = matches!(last, Fetch::Served(last) if last.end < at.end);
                self.told = self.told.filter(|&(start, ..)| heard && at.start >= start);
                Fetch::Open(at)
            }
        };
        true
    }

    /// Keeps its clock, given where the leader's log ends. It keeps up if it soon stores what the
    /// leader had a moment ago, however much has come since.
    pub fn pace(
        &mut self,
        now: Instant,
        end: Offset,
        in_sync: bool,
        may_join: bool,
        lag_max: Duration,
    ) {
        self.in_sync = in_sync;
        self.awaited_until.take_if(|until| *until <= now || !may_join);
        if let Some((since, _)) = self.behind.take_if(|(_, then)| self.stored_end >= Some(*then)) {
            // Under steady load the watermark would always be a step ahead of it.
            let grace = lag_max / 4;
            self.awaited_until = (may_join && now <= since + grace).then(|| now + grace);
        }
        if self.stored_end < Some(end) {
            self.behind.get_or_insert((now, end));
        }
    }

    pub fn is_overdue(&self, now: Instant, lag_max: Duration) -> bool {
        self.behind.is_some_and(|(since, _)| now > since + lag_max)
    }

    /// Whether it lacks records that it has no room for.
    pub fn is_stuck(&self, peer: &Peer, end: Offset) -> bool {
        peer.full && self.position().is_some_and(|at| at.end < end)
    }

    pub fn is_closing_in(&self) -> bool {
        self.awaited_until.is_some()
    }

    /// Whether the leader must act when its clock runs out.
    pub fn is_timed(&self) -> bool {
        self.is_closing_in() || (self.in_sync && self.behind.is_some())
    }
}
