//! Which replicas of a broker's dead directories are made again now, and where.
//!
//! Invariant: a plan is a function of the image and of what the broker has found out. It sends a
//! replica only to a directory that has room for all of it.

use std::collections::{BTreeMap, BTreeSet};

use larch_protocol::{DirId, NodeId, PartitionId};

use super::layout::Layout;
use crate::{Broker, DirState, Image, Partition, RebuildOrder, Replica, Topic};

/// How many of one broker's replicas are being filled at a time. More would only share the same
/// throttle, and keep the least protected waiting.
pub const REBUILDS_AT_ONCE: usize = 8;

/// The most that a follower may need room for at once. With less left, filling may have paused.
const FETCH_BYTES_MAX: u64 = 16 << 20;

/// What a plan needs to know beside the metadata.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// Those of [`Image::dirs_out_of_service`] that have been so for long enough.
    pub overdue: BTreeSet<DirId>,
    /// How many bytes of new replicas each directory can take, if its broker has said.
    pub room: BTreeMap<DirId, u64>,
    /// Each partition's size, if its leader has said.
    pub bytes: BTreeMap<PartitionId, u64>,
}

/// What a broker is to do about its dead directories.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RebuildPlan {
    /// What to propose.
    pub orders: Vec<RebuildOrder>,
    /// The replicas that are due and cannot be rebuilt, each with why.
    pub stuck: Vec<(PartitionId, String)>,
}

/// A replica that is to be rebuilt.
struct Need<'a> {
    id: PartitionId,
    topic: &'a Topic,
    partition: &'a Partition,
    old: Replica,
    /// The new copy of an earlier try, which has stalled.
    stalled: Option<NodeId>,
}

struct Planner<'a> {
    image: &'a Image,
    findings: &'a Findings,
    /// What is left of each directory's room, after the rebuilds that are under way or planned.
    room: BTreeMap<DirId, u64>,
    /// How many replicas each directory has.
    held: BTreeMap<DirId, u64>,
    layout: Option<Layout<'a>>,
}

impl Image {
    /// The directories that have failed, whose broker is fenced, or that are gone though a rebuild
    /// names them. One that an operator holds offline is not, so its wait begins when that ends.
    pub fn dirs_out_of_service(&self) -> BTreeSet<DirId> {
        let mut dirs = BTreeSet::new();
        for broker in self.brokers() {
            let out = broker.dirs.iter().filter(|dir| broker.fenced || dir.is_dead());
            dirs.extend(out.map(|dir| dir.id));
        }
        dirs.extend(self.topics().flat_map(|topic| topic.replicas()).filter_map(|replica| {
            let into = replica.rebuild?.into;
            self.broker(replica.node)?.dir(into).is_none().then_some(into)
        }));
        dirs
    }

    /// Whether a broker has a replica that a rebuild may be needed for, or is being done for.
    pub fn has_replicas_to_rebuild(&self, node: NodeId, overdue: &BTreeSet<DirId>) -> bool {
        self.topics().flat_map(|topic| &topic.partitions).any(|partition| {
            let dead = partition.replica(node).and_then(|own| self.dead_dir_of(own));
            dead.is_some_and(|dir| overdue.contains(&dir)) || partition.rebuild_from(node).is_some()
        })
    }

    /// The rebuilds that a broker is to begin, redirect or call off now, the least protected first.
    pub fn plan_rebuilds(&self, node: NodeId, findings: &Findings) -> RebuildPlan {
        let (mut planner, mut plan) = (Planner::new(self, findings), RebuildPlan::default());
        let (mut needs, mut under_way) = (Vec::new(), 0);
        for topic in self.topics() {
            for (id, partition) in topic.partitions_with_ids() {
                let Some(&own) = partition.replica(node) else { continue };
                let new = partition.rebuild_from(node).map(|(new, _)| new);
                let old = match own.former() {
                    Some(former) => Replica { dir: Some(former.dir), ..Replica::on(node) },
                    None => own,
                };
                let is_due =
                    self.dead_dir_of(&old).is_some_and(|it| findings.overdue.contains(&it));
                match new {
                    Some(new) if !new.filling => {
                        let why = "its new copy has been in sync and is out of service too; \
                                   bring either back, or `dir forget` one of them";
                        let is_out = new.home().is_some_and(|it| findings.overdue.contains(&it));
                        plan.stuck.extend((is_due && is_out).then(|| (id, why.to_owned())));
                    }
                    Some(new) if !planner.has_stalled(id, new) => {
                        under_way +=
                            usize::from(partition.leader.is_some() && !self.is_offline(new));
                    }
                    Some(_) if !self.is_offline(&old) => {
                        let seen = partition.partition_epoch;
                        plan.orders.push(RebuildOrder { partition: id, seen, target: None });
                    }
                    _ if is_due => {
                        needs.push(Need {
                            id,
                            topic,
                            partition,
                            old,
                            stalled: new.map(|it| it.node),
                        });
                    }
                    _ => {}
                }
            }
        }
        needs.sort_by_key(|Need { id, topic, partition, .. }| {
            let copies = partition.trusted().count();
            (copies, copies >= topic.min_in_sync(partition), findings.bytes.get(id))
        });
        for need in needs {
            let (partition, seen) = (need.id, need.partition.partition_epoch);
            match need.partition.require_rebuildable(&need.old).map_err(|it| it.message) {
                Ok(()) if under_way >= REBUILDS_AT_ONCE => {}
                allowed => match allowed.and_then(|()| planner.place(&need)) {
                    Ok(target) => {
                        plan.orders.push(RebuildOrder { partition, seen, target: Some(target) });
                        under_way += 1;
                    }
                    Err(why) => plan.stuck.push((partition, why)),
                },
            }
        }
        plan
    }
}

impl<'a> Planner<'a> {
    fn new(image: &'a Image, findings: &'a Findings) -> Planner<'a> {
        let (room, held) = (findings.room.clone(), BTreeMap::new());
        let mut planner = Planner { image, findings, room, held, layout: None };
        for (id, partition) in image.topics().flat_map(|topic| topic.partitions_with_ids()) {
            for replica in &partition.replicas {
                let to_come = findings.bytes.get(&id).filter(|_| replica.filling);
                replica.home().inspect(|&dir| planner.book(dir, to_come.copied().unwrap_or(0)));
            }
        }
        planner
    }

    fn book(&mut self, dir: DirId, bytes: u64) {
        self.room.entry(dir).and_modify(|room| *room = room.saturating_sub(bytes));
        *self.held.entry(dir).or_default() += 1;
    }

    /// Whether a new copy's directory has long been out of service, or is out of room.
    fn has_stalled(&self, id: PartitionId, new: &Replica) -> bool {
        let Findings { overdue, room, bytes } = self.findings;
        new.home().is_some_and(|dir| {
            let known = room.get(&dir).zip(bytes.get(&id));
            overdue.contains(&dir) || known.is_some_and(|(&room, &bytes)| room < slack(bytes))
        })
    }

    /// A directory of the same broker, or else of the best other one.
    fn place(&mut self, need: &Need<'_>) -> Result<(NodeId, DirId), String> {
        let (image, from) = (self.image, need.old.node);
        let bytes = *self.findings.bytes.get(&need.id).ok_or("its leader has not told its size")?;
        let roomy = image.brokers().filter_map(|it| Some((it.id, self.best_dir(it, bytes)?)));
        let roomy: BTreeMap<_, _> = roomy.collect();
        let to = if roomy.contains_key(&from) && need.old.dir.is_some() {
            from
        } else if need.partition.is_reassigned_by_operator() {
            return Err("this broker has no directory for it, and an operator is moving it".into());
        } else {
            let layout = self.layout.get_or_insert_with(|| Layout::of(image));
            let (at, leaves) = (layout.find(need.id), need.stalled.unwrap_or(from));
            let is_free = |it| need.partition.replica(it).is_none() || need.stalled == Some(it);
            let able = roomy.keys().copied().filter(|&it| it != from && is_free(it));
            let to = layout.best_among(able, at, leaves).ok_or(
                "no directory has room for it, here or on a running broker that lacks a replica of it",
            )?;
            layout.replace(at, leaves, to);
            to
        };
        self.book(roomy[&to], bytes);
        Ok((to, roomy[&to]))
    }

    /// Of a broker's directories that can hold so much, the one with the most room for each replica.
    fn best_dir(&self, broker: &Broker, bytes: u64) -> Option<DirId> {
        let open = broker.dirs.iter().filter(|dir| {
            let serves = dir.state == DirState::Online && !dir.is_offline() && !broker.fenced;
            serves && !dir.draining && !broker.draining
        });
        let rooms = open.filter_map(|dir| Some((dir.id, *self.room.get(&dir.id)?)));
        let share = |&(dir, room): &(DirId, u64)| room / (self.held.get(&dir).unwrap_or(&0) + 1);
        let fits = |&(_, room): &(DirId, u64)| room > bytes.saturating_add(slack(bytes));
        rooms.filter(fits).max_by_key(share).map(|(dir, _)| dir)
    }
}

/// The room that must be left after a copy of this size, lest its own bytes make it look stalled.
fn slack(bytes: u64) -> u64 {
    bytes.min(FETCH_BYTES_MAX)
}
