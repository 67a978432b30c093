//! Which bytes of a segment were written or verified in the last minute.
//!
//! Invariant: it may forget a range, which costs a read, and never invents one.

use std::ops::Range;

/// A range is remembered for the rest of its period and all of the next.
const PERIOD_MS: i64 = 30_000;
/// In one period. Each reader of a segment adds one.
const RANGES_MAX: usize = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Fresh {
    /// Each with its period, the last that was noted at the end.
    ranges: Vec<(Range<u64>, i64)>,
}

impl Fresh {
    pub fn note(&mut self, mut bytes: Range<u64>, now_ms: i64) {
        let now = now_ms.div_euclid(PERIOD_MS);
        self.ranges.retain(|(known, then)| {
            let joins = *then == now && known.start <= bytes.end && bytes.start <= known.end;
            if joins {
                bytes = known.start.min(bytes.start)..known.end.max(bytes.end);
            }
            !joins && is_current(*then, now)
        });
        if self.ranges.len() == 2 * RANGES_MAX {
            self.ranges.remove(0);
        }
        self.ranges.push((bytes, now));
    }

    pub fn covers(&self, mut bytes: Range<u64>, now_ms: i64) -> bool {
        let now = now_ms.div_euclid(PERIOD_MS);
        let current = || self.ranges.iter().filter(|(_, then)| is_current(*then, now));
        while !bytes.is_empty() {
            let Some((known, _)) = current().find(|(it, _)| it.contains(&bytes.start)) else {
                return false;
            };
            bytes.start = known.end;
        }
        true
    }
}

fn is_current(then: i64, now: i64) -> bool {
    (now - 1..=now).contains(&then)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_fresh_for_at_most_a_minute_and_appends_do_not_renew_it() {
        let mut fresh = Fresh::default();
        (0..90).for_each(|second| fresh.note(second..second + 1, 1000 * second as i64));
        assert!(fresh.covers(30..90, 89_000));
        assert!(!fresh.covers(29..90, 89_000) && !fresh.covers(30..91, 89_000));
        assert!(!fresh.covers(89..90, 120_000) && !fresh.covers(89..90, 59_000));
    }

    #[test]
    fn scattered_reads_are_forgotten_oldest_first() {
        let mut fresh = Fresh::default();
        (0..1000).for_each(|at| fresh.note(2 * at..2 * at + 1, 0));
        assert_eq!(fresh.ranges.len(), 2 * RANGES_MAX);
        assert!(fresh.covers(1998..1999, 0) && !fresh.covers(0..1, 0));
        assert!(!fresh.covers(1996..1999, 0));
    }
}
