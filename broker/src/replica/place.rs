//! Chooses a directory for each new replica.

use std::collections::HashMap;

use larch_controller::Image;
use larch_protocol::{DirId, NodeId, PartitionId};
use larch_storage::health::State;

use crate::dirs::DirStatus;

/// The choices that the metadata does not hold yet. Each directory's task asks for itself, so a
/// choice is remembered until it is recorded.
#[derive(Default)]
pub(super) struct Homes(HashMap<PartitionId, DirId>);

/// A directory that could take a replica.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub id: DirId,
    pub state: State,
    pub spare_bytes: u64,
    pub replicas: usize,
}

/// The directories that serve and that the metadata knows.
pub fn candidates(image: &Image, node: NodeId, dirs: &[DirStatus]) -> Vec<Candidate> {
    let candidate = |status: &DirStatus| {
        let run = status.run.as_ref()?;
        image.broker(node)?.dir(run.id()).filter(|known| !known.is_offline())?;
        let (spare_bytes, replicas) =
            (run.threads.workers.room().spare_bytes(), run.dir.replica_count());
        Some(Candidate { id: run.id(), state: status.state, spare_bytes, replicas })
    };
    dirs.iter().filter_map(candidate).collect()
}

/// The healthy directory that would have the most room for each of its replicas. A full or
/// draining one serves only where there is no other.
pub fn best<'a>(
    candidates: impl DoubleEndedIterator<Item = &'a mut Candidate>,
) -> Option<&'a mut Candidate> {
    let rank = |it: &&mut Candidate| {
        (it.state == State::Online, it.spare_bytes / (it.replicas as u64 + 1), !it.replicas)
    };
    candidates.rev().max_by_key(rank)
}

impl Homes {
    /// Gives each of `unplaced`, which is all of them, a home, and returns those that live `here`.
    /// One for which a rebuild has chosen a directory gets that or none.
    pub(super) fn settle(
        &mut self,
        unplaced: &[(PartitionId, Option<DirId>)],
        mut candidates: Vec<Candidate>,
        holder_of: impl Fn(PartitionId) -> Option<DirId>,
        here: DirId,
    ) -> Vec<PartitionId> {
        let mut homes = HashMap::with_capacity(unplaced.len());
        for &(id, chosen) in unplaced {
            let (holder, promised) = (holder_of(id), chosen.or(self.0.get(&id).copied()));
            let known = candidates.iter_mut().find(|it| Some(it.id) == promised.or(holder));
            if let Some(home) = known {
                home.replicas += usize::from(holder != Some(home.id));
                homes.insert(id, home.id);
            }
        }
        for &(id, chosen) in unplaced {
            if chosen.is_none()
                && !homes.contains_key(&id)
                && let Some(home) = best(candidates.iter_mut())
            {
                home.replicas += 1;
                homes.insert(id, home.id);
            }
        }
        self.0 = homes;
        unplaced.iter().map(|&(id, _)| id).filter(|id| self.0.get(id) == Some(&here)).collect()
    }
}

#[cfg(test)]
mod tests {
    use larch_protocol::{PartitionIndex, TopicId};

    use super::*;

    fn shares(dirs: &[(State, u64, usize)], count: u32) -> Vec<usize> {
        let candidates: Vec<_> = (0..)
            .zip(dirs)
            .map(|(n, &(state, spare_bytes, replicas))| Candidate {
                id: DirId([n; 16]),
                state,
                spare_bytes,
                replicas,
            })
            .collect();
        let id = |index| PartitionId { topic: TopicId([1; 16]), index: PartitionIndex(index) };
        let unplaced = Vec::from_iter((0..count).map(|index| (id(index), None)));
        let mut homes = Homes::default();
        let share =
            |it: &Candidate| homes.settle(&unplaced, candidates.clone(), |_| None, it.id).len();
        candidates.iter().map(share).collect()
    }

    #[test]
    fn new_replicas_follow_free_room_and_load_and_avoid_unhealthy_directories() {
        use State::*;
        assert_eq!(shares(&[(Online, 9000, 0), (Online, 3000, 0)], 8), [6, 2]);
        assert_eq!(shares(&[(Online, 9000, 4), (Online, 9000, 0)], 8), [2, 6]);
        assert_eq!(shares(&[(Draining, 9000, 0), (Full, 0, 0), (Online, 10, 9)], 8), [0, 0, 8]);
        assert_eq!(shares(&[(Full, 0, 0), (Full, 0, 0)], 8), [4, 4]);
    }
}
