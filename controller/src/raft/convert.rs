//! Between openraft's types and the ones that we store, so that its formats never reach a disk.

use std::io;
use std::sync::Arc;

use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf};
use openraft::{EntryPayload, Membership};

use super::Types;
use crate::Image;
use crate::store::format::{Entry, EntryId, Member, Members, Payload, Snapshot, Vote};

impl From<LogIdOf<Types>> for EntryId {
    fn from(id: LogIdOf<Types>) -> Self {
        EntryId { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<EntryId> for LogIdOf<Types> {
    fn from(id: EntryId) -> Self {
        Self::new(LeaderId { term: id.term, node_id: id.leader }, id.index)
    }
}

impl From<VoteOf<Types>> for Vote {
    fn from(vote: VoteOf<Types>) -> Self {
        Vote { term: vote.leader_id.term, node: vote.leader_id.node_id, granted: vote.committed }
    }
}

impl From<Vote> for VoteOf<Types> {
    fn from(vote: Vote) -> Self {
        Self {
            leader_id: LeaderId { term: vote.term, node_id: vote.node },
            committed: vote.granted,
        }
    }
}

impl From<&Membership<u64, Member>> for Members {
    fn from(membership: &Membership<u64, Member>) -> Self {
        let nodes = membership.nodes().map(|(&id, member)| (id, member.clone())).collect();
        Members { voters: membership.get_joint_config().clone(), nodes }
    }
}

fn membership(members: &Members) -> io::Result<Membership<u64, Member>> {
    if members.nodes.is_empty() {
        return Ok(Membership::default());
    }
    Membership::new(members.voters.clone(), members.nodes.clone()).map_err(io::Error::other)
}

impl From<EntryOf<Types>> for Entry {
    fn from(entry: EntryOf<Types>) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(command) => Payload::Command(command),
            EntryPayload::Membership(membership) => Payload::Members((&membership).into()),
        };
        Entry { id: entry.log_id.into(), payload }
    }
}

pub fn raft_entry(entry: &Entry) -> io::Result<EntryOf<Types>> {
    let payload = match &entry.payload {
        Payload::Blank => EntryPayload::Blank,
        Payload::Command(command) => EntryPayload::Normal(command.clone()),
        Payload::Members(members) => EntryPayload::Membership(membership(members)?),
    };
    Ok(openraft::Entry { log_id: entry.id.into(), payload })
}

pub fn stored_snapshot(meta: &SnapshotMetaOf<Types>, image: Arc<Image>) -> Snapshot {
    Snapshot {
        last: meta.last_log_id.map(Into::into),
        members_since: meta.last_membership.log_id().map(Into::into),
        members: meta.last_membership.membership().into(),
        image,
    }
}

pub fn snapshot_meta(snapshot: &Snapshot) -> io::Result<SnapshotMetaOf<Types>> {
    let since = snapshot.members_since.map(Into::into);
    Ok(SnapshotMetaOf::<Types> {
        last_log_id: snapshot.last.map(Into::into),
        last_membership: StoredMembershipOf::<Types>::new(since, membership(&snapshot.members)?),
    })
}
