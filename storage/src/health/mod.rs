//! Decides what state a log directory is in. It does no I/O and reads no clock.
//!
//! Invariants: a directory goes offline once for each time that it was online, only on a known
//! failure or an operator's word, and is opened again only when every earlier call has returned.

mod evidence;
mod probe;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use evidence::{Evidence, Failure, SendFailure, Slot, Telling, Witness};
pub use probe::{drop_unreadable, probe};

use crate::log::Region;

/// The wait before a revival doubles with each failure in a row, up to this many times.
const DOUBLINGS_MAX: u32 = 6;
/// After this long online, a failure is no longer one in a row.
const FORGIVEN_AFTER: Duration = Duration::from_secs(600);
/// A volume that refused a write stays full at least this long, whatever its size says.
const FULL_AT_LEAST: Duration = Duration::from_secs(1);

/// A directory's state, as operators see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It serves reads and writes, and takes new replicas.
    Online,
    /// It serves reads, and refuses writes until there is room.
    Full,
    /// It serves reads and writes while its replicas move away.
    Draining,
    /// It serves nothing.
    Offline,
}

impl State {
    /// Every state.
    pub const ALL: [State; 4] = [State::Online, State::Full, State::Draining, State::Offline];

    /// Its name in metrics and JSON.
    pub fn name(self) -> &'static str {
        ["online", "full", "draining", "offline"][self as usize]
    }
}

/// What happens to a directory.
#[derive(Debug)]
pub enum Input {
    /// Its witness has something to tell.
    Heard(Evidence),
    /// It has been opened.
    Opened,
    /// Time has passed. `quiet` says that every earlier call on it has returned.
    Tick {
        /// Whether it has.
        quiet: bool,
    },
    /// An operator wants it online.
    Revive,
    /// An operator wants it offline until further notice.
    Hold,
    /// An operator starts or stops draining it.
    Drain(bool),
}

/// What must be done about it.
#[derive(Debug)]
pub enum Effect {
    /// Open it: probe it, then recover its logs. The outcome is [`Input::Opened`] or a failure.
    Open,
    /// Stop its replicas and its threads, without a write to its disk.
    Stop,
    /// It was online, and this failure has ended that.
    Announce(Failure),
    /// Read the region in the background, and tell the witness if that fails.
    Reread(Region),
    /// Refuse appends, or take them again.
    SetFull(bool),
    /// Give up the ballast, or put it back.
    SetBallast(bool),
}

#[derive(Debug)]
enum Phase {
    /// `first` is true for the attempt at the broker's start.
    Opening {
        first: bool,
    },
    Serving {
        since: Instant,
    },
    /// `asked` is true once an operator has asked for it back.
    Offline {
        open_at: Option<Instant>,
        asked: bool,
    },
}

/// One directory's health.
#[derive(Debug)]
pub struct Health {
    revive_after: Option<Duration>,
    phase: Phase,
    reason: Option<String>,
    /// The earliest that a full directory may resume.
    full_until: Option<Instant>,
    draining: bool,
    failures_in_a_row: u32,
    suspects: BTreeSet<PathBuf>,
}

impl Health {
    /// A directory that is being opened for the first time in this process.
    pub fn new(revive_after: Option<Duration>) -> Health {
        Health {
            revive_after,
            phase: Phase::Opening { first: true },
            reason: Some("it is being opened".into()),
            full_until: None,
            draining: false,
            failures_in_a_row: 0,
            suspects: BTreeSet::new(),
        }
    }

    /// Its state.
    pub fn state(&self) -> State {
        match self.phase {
            Phase::Opening { .. } | Phase::Offline { .. } => State::Offline,
            Phase::Serving { .. } if self.draining => State::Draining,
            Phase::Serving { .. } if self.is_full() => State::Full,
            Phase::Serving { .. } => State::Online,
        }
    }

    /// Whether it refuses writes for lack of room, draining or not.
    pub fn is_full(&self) -> bool {
        self.full_until.is_some()
    }

    /// Whether an attempt to open it is under way.
    pub fn is_opening(&self) -> bool {
        matches!(self.phase, Phase::Opening { .. })
    }

    /// Whether it is being opened, or will be as soon as its earlier calls have returned.
    pub fn is_coming_back(&self) -> bool {
        matches!(self.phase, Phase::Opening { .. } | Phase::Offline { asked: true, .. })
    }

    /// Why it is offline or full.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    /// The files whose reads took it offline.
    pub fn suspects(&self) -> &BTreeSet<PathBuf> {
        &self.suspects
    }

    /// Takes one input.
    pub fn handle(&mut self, now: Instant, input: Input) -> Vec<Effect> {
        match (input, &mut self.phase) {
            (Input::Drain(draining), _) => self.draining = draining,
            (Input::Hold, _) => {
                self.go_offline(None, "an operator took it offline".into());
                return vec![Effect::Stop];
            }
            (Input::Revive, Phase::Offline { open_at, asked }) => {
                (*open_at, *asked) = (Some(now), true);
            }
            (Input::Tick { quiet: true }, Phase::Offline { open_at: Some(at), .. })
                if *at <= now =>
            {
                self.phase = Phase::Opening { first: false };
                return vec![Effect::Open];
            }
            (Input::Opened, Phase::Opening { .. }) => {
                self.phase = Phase::Serving { since: now };
                self.suspects.clear();
                if !self.is_full() {
                    self.reason = None;
                    return vec![Effect::SetBallast(true)];
                }
            }
            (Input::Heard(_), Phase::Offline { .. }) => {}
            (Input::Heard(evidence), _) => return self.judge(now, evidence),
            (Input::Revive | Input::Tick { .. } | Input::Opened, _) => {}
        }
        Vec::new()
    }

    fn judge(&mut self, now: Instant, evidence: Evidence) -> Vec<Effect> {
        match evidence {
            Evidence::Failed(failure) => self.fail(now, failure),
            Evidence::Ambiguous(region) => vec![Effect::Reread(region)],
            Evidence::OutOfRoom => {
                self.full_until = Some(now + FULL_AT_LEAST);
                self.reason = Some("its volume or quota has no room left".into());
                vec![Effect::SetFull(true), Effect::SetBallast(false)]
            }
            Evidence::AtReserve if !self.is_full() => {
                self.full_until = Some(now);
                self.reason = Some("only the reserve is left on its volume".into());
                vec![Effect::SetFull(true)]
            }
            Evidence::Room if self.full_until.is_some_and(|until| until <= now) => {
                (self.full_until, self.reason) = (None, None);
                vec![Effect::SetFull(false), Effect::SetBallast(true)]
            }
            Evidence::AtReserve | Evidence::Room => Vec::new(),
        }
    }

    fn fail(&mut self, now: Instant, failure: Failure) -> Vec<Effect> {
        let news = !matches!(self.phase, Phase::Opening { first: false });
        if matches!(self.phase, Phase::Serving { since } if now - since >= FORGIVEN_AFTER) {
            self.failures_in_a_row = 0;
        }
        let doublings = self.failures_in_a_row.min(DOUBLINGS_MAX);
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        let wait = self.revive_after.map(|wait| wait.saturating_mul(1 << doublings));
        self.go_offline(wait.and_then(|wait| now.checked_add(wait)), failure.reason.clone());
        self.suspects.extend(failure.unreadable.clone());
        [Effect::Stop].into_iter().chain(news.then_some(Effect::Announce(failure))).collect()
    }

    fn go_offline(&mut self, open_at: Option<Instant>, reason: String) {
        self.phase = Phase::Offline { open_at, asked: false };
        (self.reason, self.full_until) = (Some(reason), None);
    }
}
