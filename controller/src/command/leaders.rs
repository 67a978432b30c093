//! Elections that an operator, or a preferred leader, asks for.

use larch_protocol::{NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::Each;
use super::election::Epoch;
use crate::error::{rejection, require};
use crate::{Image, Partition, Rejection, Replica};

/// Chooses leaders.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ElectLeaders {
    /// Each partition, with how its leader is chosen.
    pub partitions: Vec<(PartitionId, Election)>,
}

/// How a leader is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Election {
    /// The first replica, if it is in sync and has room.
    Preferred,
    /// This in-sync replica. If it leads already, it goes on under a new leader epoch.
    Of(NodeId),
    /// For a partition without a leader: this replica, or else the one with the best log. Whatever
    /// it lacks is lost, and a wiped one starts empty.
    Unclean(Option<NodeId>),
}

impl ElectLeaders {
    pub(super) fn apply(&self, image: &mut Image) -> Result<Each, Rejection> {
        let elect = |&(id, election): &(PartitionId, Election)| {
            image.edit_partition(id, |image, partition| election.hold(image, partition))
        };
        let outcomes = self.partitions.iter().map(elect).collect();
        image.drop_unused_dirs();
        Ok(outcomes)
    }
}

impl Election {
    fn hold(self, image: &Image, partition: &mut Partition) -> Result<Epoch, Rejection> {
        match self {
            Election::Preferred => {
                let none = || rejection!(PREFERRED_LEADER_NOT_AVAILABLE, "it has no replica");
                let node = partition.nodes().next().ok_or_else(none)?;
                let leads = partition.leader == Some(node);
                require!(!leads, ELECTION_NOT_NEEDED, "its preferred leader, {node}, leads it");
                if let Some(why) = image.why_it_cannot_lead(partition, node) {
                    return Err(rejection!(PREFERRED_LEADER_NOT_AVAILABLE, "{why}"));
                }
                partition.crown(node);
            }
            Election::Of(node) => {
                if let Some(why) = image.why_it_cannot_lead(partition, node) {
                    return Err(rejection!(ELIGIBLE_LEADERS_NOT_AVAILABLE, "{why}"));
                }
                partition.crown(node);
            }
            Election::Unclean(chosen) => {
                if let Some(leader) = partition.leader {
                    return Err(rejection!(ELECTION_NOT_NEEDED, "broker {leader} leads it"));
                }
                let running = |it: &&Replica| {
                    let again = if it.wiped { &Replica::on(it.node) } else { *it };
                    chosen.is_none_or(|node| node == it.node) && !image.is_offline(again)
                };
                let running = partition.replicas.iter().filter(running);
                let best = Partition::best_log(running.clone().filter(|it| !it.wiped));
                let best = best.or(running.clone().next()).ok_or_else(|| match chosen {
                    Some(node) => rejection!(
                        ELIGIBLE_LEADERS_NOT_AVAILABLE,
                        "broker {node} has no replica of it that is online"
                    ),
                    None => {
                        rejection!(ELIGIBLE_LEADERS_NOT_AVAILABLE, "no replica of it is online")
                    }
                })?;
                partition.start_over_from(best.node);
            }
        }
        Ok(Epoch::Raise)
    }
}

impl Image {
    /// Why a broker cannot take a partition over without a loss, if it cannot.
    pub fn why_it_cannot_lead(&self, partition: &Partition, node: NodeId) -> Option<String> {
        let Some(replica) = partition.replica(node) else {
            return Some(format!("broker {node} has no replica of it"));
        };
        let has_room = |node| partition.replica(node).is_some_and(|it| !self.is_full(it));
        let why = if self.is_offline(replica) {
            "is offline"
        } else if partition.trusted().all(|trusted| trusted != node) {
            "is not in sync"
        } else if self.is_full(replica) && partition.trusted().any(has_room) {
            "is in a full directory"
        } else {
            return None;
        };
        Some(format!("the replica on broker {node} {why}"))
    }
}
