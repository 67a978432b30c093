//! Where each leader epoch begins in a log.
//!
//! Invariant: epochs and their start offsets both rise, and none starts past the log's end. A
//! follower finds its truncation point here (KIP-101), so a wrong entry loses records.

use larch_protocol::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

use crate::files::Format;

/// The leader epochs of one log, each with its first offset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochCache {
    starts: Vec<(LeaderEpoch, Offset)>,
}

impl Format for EpochCache {
    const KIND: [u8; 4] = *b"EPOC";
    const VERSION: u16 = 1;
}

impl EpochCache {
    /// The file's name in a replica's folder.
    pub const NAME: &str = "epochs";

    /// Every epoch with its first offset, oldest first.
    pub fn starts(&self) -> &[(LeaderEpoch, Offset)] {
        &self.starts
    }

    /// The newest epoch.
    pub fn latest(&self) -> Option<LeaderEpoch> {
        self.starts.last().map(|&(epoch, _)| epoch)
    }

    /// The epoch in which `offset` was written.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.starts.iter().rev().find(|&&(_, start)| start <= offset).map(|&(epoch, _)| epoch)
    }

    /// The newest epoch that is no newer than `asked`, and the offset after its last (KIP-279).
    /// `None` if `asked` is newer than any here.
    pub fn end_of(&self, asked: LeaderEpoch, log_end: Offset) -> Option<(LeaderEpoch, Offset)> {
        if self.latest() == Some(asked) {
            return Some((asked, log_end));
        }
        let (older, newer) = self.starts.split_at(self.starts.partition_point(|e| e.0 <= asked));
        Some((older.last().map_or(asked, |&(epoch, _)| epoch), newer.first()?.1))
    }

    /// Notes that `epoch` writes from `offset` on. Epochs that it leaves empty are forgotten.
    pub(crate) fn begin(&mut self, epoch: LeaderEpoch, offset: Offset) {
        if self.latest() != Some(epoch) {
            self.starts.retain(|&(earlier, start)| earlier <= epoch && start < offset);
        }
        if self.latest() != Some(epoch) {
            self.starts.push((epoch, offset));
        }
    }

    /// Notes that the batch at `offset` is of `epoch`, whose first batches had been lost.
    pub(crate) fn learn(&mut self, epoch: LeaderEpoch, offset: Offset) {
        if self.epoch_at(offset).is_some_and(|known| known < epoch) {
            self.starts.retain(|&(other, start)| other > epoch || start < offset);
            self.starts.insert(self.starts.partition_point(|it| it.0 < epoch), (epoch, offset));
        }
    }

    pub(crate) fn truncate(&mut self, end: Offset) {
        self.starts.retain(|&(_, start)| start < end);
    }

    pub(crate) fn trim(&mut self, start: Offset) {
        let passed = self.starts.partition_point(|&(_, first)| first <= start);
        if let Some(covering) = passed.checked_sub(1) {
            self.starts.drain(..covering);
            self.starts[0].1 = start;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(starts: &[(u32, u64)]) -> EpochCache {
        let mut cache = EpochCache::default();
        starts.iter().for_each(|&(epoch, at)| cache.begin(LeaderEpoch(epoch), Offset(at)));
        cache
    }

    #[test]
    fn an_epoch_ends_where_the_next_known_one_begins() {
        let cache = cache(&[(2, 0), (3, 10), (4, 10), (7, 25)]);
        let end = |asked| cache.end_of(LeaderEpoch(asked), Offset(30)).map(|(e, o)| (e.0, o.0));
        assert_eq!(end(1), Some((1, 0)));
        assert_eq!(end(3), Some((2, 10)));
        assert_eq!(end(5), Some((4, 25)));
        assert_eq!(end(7), Some((7, 30)));
        assert_eq!(end(8), None);
    }

    #[test]
    fn trimming_keeps_the_epoch_that_covers_the_new_start() {
        let mut trimmed = cache(&[(1, 0), (2, 10), (3, 20)]);
        trimmed.trim(Offset(15));
        assert_eq!(trimmed, cache(&[(2, 15), (3, 20)]));
    }
}
