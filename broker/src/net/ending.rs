//! Why a connection ended, and telling the log.
//!
//! Invariant: a client can neither flood the log with refusals, nor put a control character in it.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::tools::printable;

const REASON_CHARS_MAX: usize = 500;

/// Why a connection ended.
#[derive(Debug)]
pub enum Ending {
    /// The client left, or the network failed.
    Disconnected(io::Error),
    /// The client sent something that cannot be answered.
    Refused(String),
    /// A reply could not be finished, so nothing more can follow it.
    CutShort(String),
    /// Nothing happened for `limits.idle_timeout`.
    Idle,
}

impl Ending {
    /// After a failed read from another node.
    pub fn of_peer(cause: io::Error) -> Ending {
        match cause.kind() {
            io::ErrorKind::InvalidData => Ending::Refused(cause.to_string()),
            _ => Ending::Disconnected(cause),
        }
    }

    pub fn log(self, peer: SocketAddr) {
        static REFUSALS: Gate = Gate::new();
        match self {
            Ending::Refused(why) => match REFUSALS.pass() {
                Some(held_back) => {
                    tracing::warn!(%peer, held_back, "closing the connection: {}", tame(&why))
                }
                None => tracing::debug!(%peer, "closing the connection: {}", tame(&why)),
            },
            Ending::CutShort(why) => tracing::debug!(%peer, "a reply was cut short: {why}"),
            Ending::Disconnected(cause) => tracing::debug!(%peer, "the client left: {cause}"),
            Ending::Idle => tracing::debug!(%peer, "closing an idle connection"),
        }
    }
}

/// Shortens text, and escapes what is not printable.
fn tame(text: &str) -> String {
    printable(&format!("{text:.REASON_CHARS_MAX$}"))
}

/// Bounds the log lines of one kind: a burst, and then a few a second.
pub struct Gate(Mutex<Passed>);

struct Passed {
    /// When the lines so far would have been written, at the steady rate.
    until: Option<Instant>,
    held_back: u64,
}

impl Gate {
    const BURST: u32 = 200;
    const INTERVAL: Duration = Duration::from_millis(200);

    pub const fn new() -> Gate {
        Gate(Mutex::new(Passed { until: None, held_back: 0 }))
    }

    /// `Some` if a line may be written, with the number held back before it, if any were.
    pub fn pass(&self) -> Option<Option<u64>> {
        self.pass_at(Instant::now())
    }

    fn pass_at(&self, now: Instant) -> Option<Option<u64>> {
        let mut passed = self.0.lock();
        let until = passed.until.map_or(now, |until| until.max(now)) + Gate::INTERVAL;
        if until > now + Gate::INTERVAL * Gate::BURST {
            passed.held_back += 1;
            return None;
        }
        passed.until = Some(until);
        Some(Some(std::mem::take(&mut passed.held_back)).filter(|&lines| lines > 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_burst_lines_pass_at_a_steady_rate_and_count_those_held_back() {
        let (gate, start) = (Gate::new(), Instant::now());
        assert_eq!((0..1000).filter(|_| gate.pass_at(start) == Some(None)).count(), 200);
        assert_eq!(gate.pass_at(start + Gate::INTERVAL), Some(Some(800)));
        assert_eq!(gate.pass_at(start + Gate::INTERVAL), None);
        let later = start + Duration::from_secs(3600);
        assert_eq!((0..1000).filter_map(|_| gate.pass_at(later)).count(), 200);
    }

    #[test]
    fn a_reason_stays_one_short_line() {
        assert_eq!(tame("\"é\"\n\x1b[2J\u{202e}"), r#""é"\n\u{1b}[2J\u{202e}"#);
        assert_eq!(tame(&"x".repeat(9999)).len(), REASON_CHARS_MAX);
    }
}
