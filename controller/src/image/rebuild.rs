//! Making a replica again, in place of one whose directory is dead.
//!
//! Invariant: the old copy stays on record, with the right to lead that it had, until the new one
//! is in sync. It is given up only when the new one has no damage either.

use larch_protocol::{DirId, NodeId};
use serde::{Deserialize, Serialize};

use super::{MoveId, Partition, Replica};

/// What makes a replica the new copy of a rebuild.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rebuild {
    /// The directory that it is made in.
    pub into: DirId,
    /// What it takes the place of.
    pub old: OldCopy,
}

/// The copy that a rebuild replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OldCopy {
    /// The replica on this other broker, which the partition's reassignment removes.
    On(NodeId),
    /// One in another directory of the same broker. It neither follows nor leads meanwhile.
    Here(FormerCopy),
}

/// What a broker's replica was before a rebuild, and is again if that is called off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FormerCopy {
    /// See [`Replica::dir`].
    pub dir: DirId,
    /// See [`Replica::moved_by`].
    pub moved_by: Option<MoveId>,
    pub(crate) filling: bool,
    /// It ends when it would have ended for a replica that is only offline.
    pub(crate) claim: Option<Claim>,
}

/// An absent copy's right to lead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Claim {
    Eligible { doubted: bool },
    LastMember,
}

impl Replica {
    /// The directory that it is in, or that a rebuild is about to make it in.
    pub fn home(&self) -> Option<DirId> {
        self.dir.or(self.rebuild.map(|rebuild| rebuild.into))
    }

    /// The copy on the same broker that it is rebuilt in place of.
    pub fn former(&self) -> Option<FormerCopy> {
        match self.rebuild?.old {
            OldCopy::Here(former) => Some(former),
            OldCopy::On(_) => None,
        }
    }

    /// The move that brought it, or its former copy, to its directory.
    pub fn last_move(&self) -> Option<MoveId> {
        self.moved_by.or_else(|| self.former()?.moved_by)
    }

    /// The broker whose replica it is rebuilt in place of, if that is another.
    pub fn replaces(&self) -> Option<NodeId> {
        match self.rebuild?.old {
            OldCopy::On(node) => Some(node),
            OldCopy::Here(_) => None,
        }
    }

    /// Ends the right of its former copy to lead, if `ends` says so.
    pub(crate) fn end_claim(&mut self, ends: impl FnOnce(&mut Claim) -> bool) {
        if let Some(Rebuild { old: OldCopy::Here(former), .. }) = &mut self.rebuild {
            former.claim.take_if(ends);
        }
    }
}

impl Partition {
    /// A rebuild within one broker keeps the old copy until the new one is whole.
    pub fn has_former_copy(&self) -> bool {
        self.replicas.iter().any(|replica| replica.former().is_some())
    }

    /// The new copy that is being made in place of a broker's old one, there or elsewhere.
    pub fn rebuild_from(&self, node: NodeId) -> Option<(&Replica, Rebuild)> {
        let is_heir = |it: &&Replica| match it.replaces() {
            Some(old) => old == node,
            None => it.node == node,
        };
        self.replicas.iter().filter(is_heir).find_map(|it| Some((it, it.rebuild?)))
    }

    /// Whether a broker has a new copy whose old one may go once that is in sync and whole. One
    /// that is back, and makes up the minimum, may not.
    pub fn may_end_rebuild(&self, node: NodeId, minimum: usize) -> bool {
        let Some(new) = self.replica(node).filter(|it| it.rebuild.is_some()) else { return false };
        let staying = self.trusted().filter(|&it| Some(it) != new.replaces()).count();
        staying >= minimum.min(self.trusted().count())
    }

    /// Whether others may lose their replica as soon as this one is in sync. It must then wait for
    /// a range that one of them may have, where a rebuild's new copy goes on with a hole.
    pub fn is_added_by_operator(&self, node: NodeId) -> bool {
        self.reassignment.as_ref().is_some_and(|pending| pending.adding().any(|it| it == node))
            && self.replica(node).and_then(Replica::replaces).is_none()
    }

    /// Whether its brokers are changing, and not by rebuilds alone.
    pub fn is_reassigned_by_operator(&self) -> bool {
        self.reassignment.as_ref().is_some_and(|pending| {
            pending.adding().any(|node| self.is_added_by_operator(node))
                || self
                    .nodes()
                    .any(|node| !pending.target.contains(&node) && !self.is_replacing(node))
        })
    }

    /// Whether a broker's replica is being rebuilt on another.
    pub(crate) fn is_replacing(&self, node: NodeId) -> bool {
        self.replicas.iter().any(|it| it.replaces() == Some(node))
    }
}
