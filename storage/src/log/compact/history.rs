//! How far a log has been compacted, and when.

use larch_protocol::Offset;
use serde::{Deserialize, Serialize};

/// With more passes, two that are close in time count as the later one.
const PASSES_MAX: usize = 16;

/// What a log's passes have done. A tombstone's retention runs from the pass that first met it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// Where each pass ended, and the broker's clock then. Offsets rise.
    passes: Vec<(Offset, i64)>,
    /// The first tombstone or marker that the last pass kept.
    pub(super) oldest_tombstone: Option<Offset>,
    /// How often damage has been repaired, given up or trimmed. Each may open or end transactions.
    pub(in crate::log) revisions: u32,
}

impl History {
    /// No key is in the log twice before this.
    pub fn end(&self) -> Offset {
        self.passes.last().map(|&(end, _)| end).unwrap_or_default()
    }

    /// How far it had been compacted at a time.
    pub(super) fn end_at(&self, ms: i64) -> Offset {
        let done = self.passes.iter().filter(|&&(_, then)| then <= ms);
        done.map(|&(end, _)| end).max().unwrap_or_default()
    }

    pub(super) fn note(&mut self, end: Offset, oldest_tombstone: Option<Offset>, now_ms: i64) {
        self.oldest_tombstone = oldest_tombstone;
        // Only the times of tombstones that are left matter.
        self.passes.retain(|&(passed, _)| oldest_tombstone.is_some_and(|oldest| passed > oldest));
        if end > self.end() {
            self.passes.push((end, now_ms));
        }
        if self.passes.len() > PASSES_MAX {
            // Dropping one makes those since its predecessor wait for its successor.
            let stretch = |&at: &usize| self.passes[at + 1].1.saturating_sub(self.passes[at - 1].1);
            let closest = (1..PASSES_MAX).min_by_key(stretch).expect("there are many");
            self.passes.remove(closest);
        }
    }

    pub(in crate::log) fn revise(&mut self, does: bool) {
        self.revisions = self.revisions.wrapping_add(does.into());
    }

    pub(in crate::log) fn truncate(&mut self, end: Offset) {
        if let Some(first_past) = self.passes.iter().position(|&(passed, _)| passed >= end) {
            self.passes.truncate(first_past + 1);
            self.passes[first_past].0 = end;
        }
        self.oldest_tombstone.take_if(|oldest| *oldest >= end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_stays_short_and_never_makes_a_tombstone_older_than_it_is() {
        let mut history = History::default();
        (1..=1000).for_each(|pass| history.note(Offset(10 * pass), Some(Offset(0)), pass as i64));
        assert_eq!((history.passes.len(), history.end()), (PASSES_MAX, Offset(10_000)));
        for ms in 1..=1000 {
            let end = history.end_at(ms).0 as i64;
            assert!((10 * (ms - 250)..=10 * ms).contains(&end), "{end} at {ms}");
        }
    }
}
