//! Who is a voter and who a learner, as the leader decides it.
//!
//! Invariant: of the members with one node id, all but one are marked as replaced. A new member
//! begins as a learner, and gets a vote only when it has caught up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use larch_protocol::NodeId;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::Node;
use super::forward::misfit;
use super::join::greet;
use crate::error::{rejection, require};
use crate::peer::message::{LeaderRequest, Origin, Reply};
use crate::raft::Regroup;
use crate::store::format::{self, node_of};
use crate::{Command, Rejection, UnregisterBroker};

/// The quorum, as its leader sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuorumStatus {
    /// The node that leads.
    pub leader: NodeId,
    /// By node id. A wiped voter is listed twice until its successor has taken over its vote.
    pub members: Vec<Member>,
}

/// A voter or a learner.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Its node id.
    pub node: NodeId,
    /// Where other nodes reach it. Empty for a node without peers.
    pub address: String,
    /// Whether it votes.
    pub voter: bool,
    /// Whether it answers the leader, and holds nearly all of the log.
    pub caught_up: bool,
    /// Whether its last heartbeat said that it cannot write its metadata.
    pub metadata_full: bool,
}

impl From<&Origin> for format::Member {
    fn from(origin: &Origin) -> Self {
        let address = origin.address.clone();
        format::Member { metadata_dir: Some(origin.metadata_dir), address, replaced: false }
    }
}

fn only_voter(node: NodeId) -> String {
    format!("node {node} is the only voter; make another node a voter first")
}

fn stranger(node: NodeId) -> Rejection {
    rejection!(BROKER_ID_NOT_REGISTERED, "no node with the id {node} has joined the cluster")
}

impl Node {
    pub fn voters_online(&self) -> usize {
        let online = |id: &u64| self.link.heard_within(*id, self.link.session_timeout);
        self.quorum.members().voter_ids().into_iter().filter(online).count()
    }

    pub async fn ask_status(&self) -> Result<QuorumStatus, Rejection> {
        match self.ask_leader(LeaderRequest::Status, true).await? {
            Reply::Status(status) => Ok(status),
            _ => Err(misfit()),
        }
    }

    pub async fn ask_set_voter(&self, node: NodeId, voter: bool) -> Result<(), Rejection> {
        match self.ask_leader(LeaderRequest::SetVoter(node, voter), true).await? {
            Reply::Done => self.catch_up().await,
            _ => Err(misfit()),
        }
    }

    pub fn require_other_voter(&self, node: NodeId) -> Result<(), Rejection> {
        let mut voters = self.quorum.members().voter_ids().into_iter().map(node_of);
        require!(voters.any(|voter| voter != node), INVALID_REQUEST, "{}", only_voter(node));
        Ok(())
    }

    pub async fn ask_remove(&self, node: NodeId) -> Result<(), Rejection> {
        self.catch_up().await?;
        if self.image().broker(node).is_none() {
            self.quorum.members().holder_of(node).ok_or_else(|| stranger(node))?;
        }
        match self.ask_leader(LeaderRequest::Remove(node), true).await? {
            // The removed node is sent nothing more.
            Reply::Done if node == self.link.own.node => Ok(()),
            Reply::Done => self.catch_up().await,
            _ => Err(misfit()),
        }
    }

    /// The members that have caught up, each with the index that it has reached.
    fn caught_up(&self) -> BTreeMap<u64, u64> {
        let mut members = self.quorum.up_to_date();
        members.retain(|&id, _| self.link.heard_within(id, self.link.session_timeout / 2));
        members.insert(self.link.own.id(), u64::MAX);
        members
    }

    pub(super) fn status(&self) -> QuorumStatus {
        let (members, caught_up) = (self.quorum.members(), self.caught_up());
        let voters = members.voter_ids();
        let shown =
            members.nodes.into_iter().filter(|(id, it)| !it.replaced || voters.contains(id));
        let members = shown.map(|(id, member)| Member {
            node: node_of(id),
            address: member.address,
            voter: voters.contains(&id),
            caught_up: caught_up.contains_key(&id),
            metadata_full: self.sessions.is_full(node_of(id)),
        });
        QuorumStatus { leader: self.link.own.node, members: members.collect() }
    }

    /// Makes a node a member, or records its new address. The log is committed up to `index`.
    pub(super) async fn admit(&self, joiner: &Origin, index: u64) -> Result<Reply, Rejection> {
        let (id, node, member) = (joiner.id(), joiner.node, format::Member::from(joiner));
        let _turn = self.regrouping.lock().await;
        let members = self.quorum.members();
        if let Some(known) = members.nodes.get(&id) {
            if *known == member {
                return Ok(Reply::At(index));
            }
            require!(
                known.metadata_dir == member.metadata_dir,
                INVALID_REQUEST,
                "the metadata directory's id is too like its predecessor's; empty it once more"
            );
        }
        let mut changes = BTreeMap::from([(id, member)]);
        if let Some(holder) = members.holder_of(node).filter(|&holder| holder != id) {
            let old = &members.nodes[&holder];
            let address = self.link.address_of(holder, old);
            if holder == self.link.own.id()
                || greet(&self.link, &address).await.is_ok_and(|it| it.from.id() == holder)
            {
                let newcomer = &joiner.address;
                self.link.warn(format!(
                    "refused the node at {newcomer:.255}: node id {node} is in use at {address}"
                ));
                return Ok(Reply::IdInUse(address));
            }
            if self.image().broker(node).is_some_and(|broker| !broker.fenced) {
                return Ok(Reply::Later(format!("the former node {node} is not fenced yet")));
            }
            changes.insert(holder, format::Member { replaced: true, ..old.clone() });
        }
        let index = self.quorum.regroup(Regroup::Describe(changes)).await?;
        tracing::info!("node {node} is a member of the cluster, at {}", joiner.address);
        Ok(Reply::At(index))
    }

    pub(super) async fn set_voter(&self, node: NodeId, voter: bool) -> Result<Reply, Rejection> {
        let _turn = self.regrouping.lock().await;
        let members = self.quorum.members();
        let id = members.holder_of(node).ok_or_else(|| stranger(node))?;
        let mut voters = members.voters.last().cloned().unwrap_or_default();
        voters.retain(|&other| node_of(other) != node);
        voters.extend(voter.then_some(id));
        if members.voters == [voters.clone()] {
            return Ok(Reply::Done);
        }
        require!(!voters.is_empty(), INVALID_REQUEST, "{}", only_voter(node));
        // A member that is well may be an instant behind.
        let deadline = Instant::now() + self.link.session_timeout / 2;
        while let Err(unready) = self.require_ready(&voters, voter.then_some(id)) {
            if deadline <= Instant::now() {
                return Err(unready);
            }
            sleep(self.link.beat() / 4).await;
        }
        self.quorum.regroup(Regroup::Voters(voters)).await?;
        tracing::info!("node {node} is now a {}", if voter { "voter" } else { "learner" });
        Ok(Reply::Done)
    }

    /// Takes a node's vote, then its registration, then its place as a learner. Each step is
    /// passed over if it is done, so any leader can finish what another began.
    pub(super) async fn remove(&self, node: NodeId) -> Result<Reply, Rejection> {
        self.image().require_no_replica_on(node)?;
        if self.quorum.members().holder_of(node).is_some() {
            self.set_voter(node, false).await?;
        }
        if node == self.link.own.node {
            return Ok(Reply::Later("it has yet to hand over".into()));
        }
        let unregister = Command::UnregisterBroker(UnregisterBroker { node });
        if let Reply::Written(_, Err(refusal)) = self.write(Arc::new(unregister)).await? {
            return Err(refusal);
        }
        let _turn = self.regrouping.lock().await;
        let members = self.quorum.members().nodes.into_keys();
        let learners: BTreeSet<_> = members.filter(|&id| node_of(id) == node).collect();
        if !learners.is_empty() {
            self.quorum.regroup(Regroup::RemoveLearners(learners)).await?;
            tracing::info!("node {node} is no longer a member of the cluster");
        }
        Ok(Reply::Done)
    }

    fn require_ready(&self, voters: &BTreeSet<u64>, new: Option<u64>) -> Result<(), Rejection> {
        let caught_up = self.caught_up();
        if let Some(node) = new.filter(|id| !caught_up.contains_key(id)).map(node_of) {
            return Err(rejection!(INVALID_REQUEST, "node {node} is down or has not caught up"));
        }
        let (ready, all) =
            (voters.iter().filter(|id| caught_up.contains_key(id)).count(), voters.len());
        require!(
            ready * 2 > all,
            INVALID_REQUEST,
            "that would leave no quorum: only {ready} of the {all} voters would be running"
        );
        Ok(())
    }

    /// Takes the next step of whatever change is unfinished, this leader's or an earlier one's.
    pub(super) async fn tend_members(&self) {
        let _turn = self.regrouping.lock().await;
        let members = self.quorum.members();
        let (mut voters, caught_up) = (members.voter_ids(), self.caught_up());
        let replaced = members.nodes.iter().filter(|(_, it)| it.replaced).map(|(&id, _)| id);
        let (voting, idle): (BTreeSet<_>, _) = replaced.partition(|id| voters.contains(id));
        let succession = voting.into_iter().find_map(|old| {
            Some((old, members.holder_of(node_of(old)).filter(|new| caught_up.contains_key(new))?))
        });
        let change = match (&members.voters[..], succession) {
            // Its volume is full, and the other voters can go on without it.
            _ if self.is_stalled() => return self.hand_over().await,
            ([_, goal], _) => Regroup::Voters(goal.clone()),
            _ if !voters.contains(&self.link.own.id()) => return self.hand_over().await,
            (_, Some((old, new))) => {
                tracing::info!("node {} has caught up, and gets its vote back", node_of(new));
                voters.remove(&old);
                voters.insert(new);
                Regroup::Voters(voters)
            }
            _ if !idle.is_empty() => Regroup::RemoveLearners(idle),
            _ => return,
        };
        if self.quorum.confirm_lead().await.is_some()
            && let Err(cause) = self.quorum.regroup(change).await
        {
            tracing::debug!("the membership is unchanged for now: {cause}");
        }
    }

    /// Passes the lead to the voter that is furthest along, and waits until another node has it.
    pub(super) async fn hand_over(&self) {
        let (own, voters, image) =
            (self.link.own.id(), self.quorum.members().voter_ids(), self.image());
        // One that has just retired still counts as caught up.
        let serves = |id| image.broker(node_of(id)).is_some_and(|broker| !broker.fenced);
        let heirs =
            self.caught_up().into_iter().filter(|(id, _)| *id != own && voters.contains(id));
        if let Some((heir, _)) = heirs.max_by_key(|&(id, index)| (serves(id), index)) {
            self.quorum.hand_over(heir).await;
            self.quorum.leader_is_not(Some(own)).await;
            self.quorum.leader_is_not(None).await;
        }
    }
}
