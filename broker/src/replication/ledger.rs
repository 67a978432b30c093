//! One connection's open fetches, whose turn it is, and what is on its way to the follower.
//!
//! Invariant: records count against a window until the follower has fetched again. Each of its
//! directories has its own, so a slow one pauses only its partitions, in bounded memory.

use std::collections::{HashMap, VecDeque};

use larch_controller::PARTITIONS_PER_CLUSTER_MAX;
use larch_protocol::{DirId, PartitionId};

use crate::replica::machine::Position;

/// A follower's directory, and whether the records are throttled: those are held for long.
pub(super) type WindowKey = (Option<DirId>, bool);

pub(super) struct Ledger {
    window_bytes: usize,
    fetches: HashMap<PartitionId, Fetch>,
    ready: VecDeque<PartitionId>,
    windows: HashMap<WindowKey, Window>,
}

struct Fetch {
    position: Position,
    ready: bool,
    /// The window that it waits for.
    blocked: Option<WindowKey>,
    charged: Option<(WindowKey, usize)>,
}

#[derive(Default)]
struct Window {
    used_bytes: usize,
    /// Those that wait for room, the longest first.
    blocked: VecDeque<PartitionId>,
}

impl Ledger {
    pub fn new(window_bytes: usize) -> Ledger {
        let (fetches, ready, windows) = Default::default();
        Ledger { window_bytes: window_bytes.max(1), fetches, ready, windows }
    }

    /// Takes a position in place of the last. Returns whether that has made room for others.
    pub fn note(&mut self, id: PartitionId, position: Option<Position>) -> Result<bool, String> {
        let is_full = self.fetches.len() >= 2 * PARTITIONS_PER_CLUSTER_MAX;
        let released = match (self.fetches.get_mut(&id), position) {
            (Some(fetch), Some(position)) => {
                let is_next =
                    std::mem::replace(&mut fetch.position, position).serial != position.serial;
                fetch.charged.take_if(|_| is_next)
            }
            (_, None) => self.fetches.remove(&id).and_then(|fetch| fetch.charged),
            (None, _) if is_full => {
                return Err("it follows more partitions than a cluster has".into());
            }
            (None, Some(position)) => {
                self.fetches
                    .insert(id, Fetch { position, ready: false, blocked: None, charged: None });
                None
            }
        };
        let Some((key, bytes)) = released else { return Ok(false) };
        let window = self.windows.entry(key).or_default();
        window.used_bytes -= bytes;
        Ok(self.unblock(key))
    }

    /// Returns whether the partition is fetched here, and was not waiting for its turn already.
    pub fn mark_ready(&mut self, id: PartitionId) -> bool {
        let fetch = self.fetches.get_mut(&id);
        let is_new = fetch.is_some_and(|fetch| !std::mem::replace(&mut fetch.ready, true));
        self.ready.extend(is_new.then_some(id));
        is_new
    }

    pub fn next_ready(&mut self) -> Option<PartitionId> {
        let id = self.ready.pop_front()?;
        self.fetches.get_mut(&id).into_iter().for_each(|fetch| fetch.ready = false);
        Some(id)
    }

    /// A partition's last position, and whether its window has room.
    pub fn position(&self, id: PartitionId, key: WindowKey) -> Option<(Position, bool)> {
        Some((self.fetches.get(&id)?.position, self.has_room(key)))
    }

    /// Has a partition looked at again once its window has room.
    pub fn block(&mut self, id: PartitionId, key: WindowKey) {
        if self.fetches.get_mut(&id).is_some_and(|it| it.blocked.replace(key) != Some(key)) {
            self.windows.entry(key).or_default().blocked.push_back(id);
        }
        self.unblock(key);
    }

    /// Counts the records that answer a fetch, unless the follower has already gone on.
    pub fn charge(&mut self, id: PartitionId, serial: u64, key: WindowKey, bytes: usize) {
        let open = |it: &&mut Fetch| it.position.serial == serial && it.charged.is_none();
        if let Some(fetch) = self.fetches.get_mut(&id).filter(open) {
            fetch.charged = Some((key, bytes));
            self.windows.entry(key).or_default().used_bytes += bytes;
        }
    }

    fn has_room(&self, key: WindowKey) -> bool {
        self.windows.get(&key).is_none_or(|window| window.used_bytes < self.window_bytes)
    }

    fn unblock(&mut self, key: WindowKey) -> bool {
        if !self.has_room(key) {
            return false;
        }
        let blocked = std::mem::take(&mut self.windows.entry(key).or_default().blocked);
        let mut any = false;
        for id in blocked {
            self.fetches.get_mut(&id).into_iter().for_each(|fetch| fetch.blocked = None);
            any |= self.mark_ready(id);
        }
        any
    }
}

#[cfg(test)]
mod tests {
    use larch_protocol::{LeaderEpoch, Offset, PartitionIndex, TopicId};

    use super::*;

    fn id(index: u32) -> PartitionId {
        PartitionId { topic: TopicId([1; 16]), index: PartitionIndex(index) }
    }

    fn fetch(serial: u64) -> Option<Position> {
        let (start, stored_end, end) = (Offset(0), Offset(0), Offset(0));
        let (leader_epoch, last_epoch, joining_at) = (LeaderEpoch(0), None, None);
        Some(Position {
            leader_epoch,
            serial,
            start,
            stored_end,
            end,
            last_epoch,
            compacted_end: Offset(0),
            has_room: true,
            joining_at,
        })
    }

    #[test]
    fn a_full_window_holds_up_only_its_directory_and_opens_to_the_longest_waiter_first() {
        let ([slow, quick], mut ledger) =
            ([1, 2].map(|n| (Some(DirId([n; 16])), false)), Ledger::new(100));
        (0..4).for_each(|index| assert_eq!(ledger.note(id(index), fetch(1)), Ok(false)));
        ledger.charge(id(0), 1, slow, 100);
        let has_room = |ledger: &Ledger, index, key| ledger.position(id(index), key).unwrap().1;
        assert!(!has_room(&ledger, 1, slow) && has_room(&ledger, 3, quick));
        ledger.block(id(2), slow);
        ledger.block(id(1), slow);

        assert_eq!(ledger.note(id(0), fetch(1)), Ok(false), "a sync frees nothing");
        assert_eq!(ledger.next_ready(), None);
        assert_eq!(ledger.note(id(0), fetch(2)), Ok(true));
        ledger.mark_ready(id(0));
        let turns: Vec<_> = std::iter::from_fn(|| ledger.next_ready()).collect();
        assert_eq!(turns, [id(2), id(1), id(0)]);
    }
}
