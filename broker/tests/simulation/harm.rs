//! Faults that destroy records, and the precondition that they leave one good copy.
//!
//! A good copy is that of a member, or a last member, which no such fault has touched since it
//! last held everything. Records rot or are wiped only while there is another. Until the controller
//! has recorded that, the other is not dropped from its sets; and a replica that has rotted does
//! not run out of patience while every good copy is away. In those cases the design gives up the
//! records, or leaves the choice to an operator.

use larch_controller::topic_config::Durability;
use larch_controller::{Image, Partition, Update, UpdatePartitions};
use larch_protocol::NodeId;

use crate::dirs::Dir;
use crate::reconcile::placed;
use crate::rot::manifest;
use crate::stored::{folder, good_batches, segments};
use crate::world::{World, node_id, node_index, partition_id, partition_index};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    /// It does not sync its appends, and its page cache is gone. Nothing keeps this from happening.
    LostCache,
    Destroyed,
}

/// The replicas that the controller may choose from.
fn contenders(partition: &Partition) -> impl Iterator<Item = NodeId> {
    partition.isr.iter().chain(&partition.eligible).chain(&partition.last_members).copied()
}

impl World {
    pub fn harm(&self, p: usize, node: NodeId) -> Option<Harm> {
        self.harms.get(&(p, node_index(node))).copied()
    }

    fn has_another_good_copy(&self, n: usize, p: usize) -> bool {
        !self.histories[p].is_waived
            && self.is_dispensable(n, p)
            && contenders(self.partition(p))
                .any(|it| it != node_id(n) && self.harm(p, it).is_none())
    }

    /// Whether a broker's replica is in this directory, may soon be, or keeps its old copy there.
    fn lies_in(&self, n: usize, d: usize, p: usize) -> bool {
        let id = self.nodes[n].dirs[d].id;
        placed(&self.image(), n, p).is_some_and(|it| {
            [it.dir, it.moving.map(|it| it.target), it.former().map(|it| it.dir)]
                .contains(&Some(id))
        })
    }

    /// Removes a replica's folder from a broker that is down.
    pub fn lose_folder(&mut self, n: usize, p: usize) {
        for d in 0..2 {
            if self.lies_in(n, d, p) && self.has_another_good_copy(n, p) {
                self.count("replica folder lost");
                self.nodes[n].dirs[d].disk.erase(folder(p));
                self.harms.insert((p, n), Harm::Destroyed);
            }
        }
    }

    /// Puts an empty disk in the place of a directory that is not open.
    pub fn replace_disk(&mut self, n: usize, d: usize) {
        let held: Vec<_> = (0..self.topics.len()).filter(|&p| self.lies_in(n, d, p)).collect();
        if self.dir_scope(n, d).is_none() && held.iter().all(|&p| self.has_another_good_copy(n, p))
        {
            self.count("disk replaced");
            self.nodes[n].dirs[d] = Dir::new(&mut self.random);
            self.harms.extend(held.into_iter().map(|p| ((p, n), Harm::Destroyed)));
        }
    }

    /// Flips a bit in the first batch above the mark, on a broker that is down.
    pub fn rot(&mut self, n: usize, p: usize) {
        for d in 0..2 {
            if !(self.lies_in(n, d, p) && self.has_another_good_copy(n, p)) {
                continue;
            }
            let Dir { disk, marked, .. } = &self.nodes[n].dirs[d];
            let Some(manifest) = manifest(disk, p) else { continue };
            let mark = manifest.open.end.max(marked.get(&p).copied().unwrap_or_default());
            let rotted = segments(disk, p).into_iter().find_map(|(_, path)| {
                let (mut bytes, mut end) = (disk.contents(&path)?, 0);
                let hit = good_batches(&bytes)
                    .inspect(|it| end += it.batch_bytes)
                    .find(|it| it.base_offset >= mark)?;
                bytes[end - 1] ^= 1;
                disk.overwrite(&path, &bytes);
                Some(hit.base_offset)
            });
            if let Some(offset) = rotted {
                self.count(if offset < self.histories[p].end() {
                    "rot in committed records"
                } else {
                    "rot in a tail"
                });
                self.harms.insert((p, n), Harm::Destroyed);
            }
        }
    }

    pub fn lose_cache(&mut self, n: usize, d: usize) {
        for p in 0..self.topics.len() {
            if self.topics[p].durability == Durability::PageCache && self.lies_in(n, d, p) {
                self.harms.entry((p, n)).or_insert(Harm::LostCache);
                self.review_harms(p);
            }
        }
    }

    pub fn review_harms(&mut self, p: usize) {
        if self.topics[p].durability == Durability::PageCache
            && !self.histories[p].is_waived
            && contenders(self.partition(p)).all(|it| self.harm(p, it).is_some())
        {
            self.count("page cache lost everywhere");
            self.histories[p].is_waived = true;
        }
    }

    /// Whether a change would leave only copies that are destroyed, and not yet known to be, or
    /// none of a range that has rotted.
    pub fn drops_the_last_good_copy(&self, before: &Image, after: &Image) -> bool {
        let is_left = |image: &Image, p| {
            let mut all = contenders(image.partition(partition_id(p)).unwrap());
            all.any(|it| self.harm(p, it) != Some(Harm::Destroyed))
        };
        if (0..self.topics.len()).any(|p| self.drops_a_needed_range(before, after, p)) {
            return true;
        }
        self.harms.iter().any(|(&(p, n), &harm)| {
            let is_unknown = before.partition(partition_id(p)).unwrap().is_member(node_id(n))
                && placed(before, n, p).is_some_and(|it| !it.doubted);
            harm == Harm::Destroyed && is_unknown && is_left(before, p) && !is_left(after, p)
        })
    }

    pub fn spare_good_copies(&self, mut proposal: UpdatePartitions) -> UpdatePartitions {
        let image = self.image();
        for (id, _, update) in &mut proposal.updates {
            let Update::Report { waited_enough, .. } = update else { continue };
            let (p, partition) = (partition_index(*id), image.partition(*id).unwrap());
            let members = || partition.replicas.iter().filter(|it| partition.is_member(it.node));
            let is_here = |it: &larch_controller::Replica| {
                !image.is_offline(it) && (it.report.is_some() || it.node == proposal.sender.node)
            };
            *waited_enough &= members().any(|it| self.harm(p, it.node).is_none() && is_here(it));
        }
        proposal
    }
}
