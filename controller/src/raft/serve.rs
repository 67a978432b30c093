//! Hands other members' Raft messages to openraft.
//!
//! Invariant: a message that contradicts itself never reaches openraft, which would assert on it.

use std::fmt::Display;

use larch_storage::files::COUNTER_MAX;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest,
};

use super::Quorum;
use super::convert::raft_entry;
use super::machine::raft_snapshot;
use crate::peer::message::{RaftRequest, Reply};
use crate::store::format::{EntryId, Vote};

impl Quorum {
    /// Fails if the request is malformed.
    pub async fn serve(&self, request: RaftRequest) -> Result<Reply, String> {
        if !is_coherent(&request) {
            return Err(malformed("its terms and indexes contradict each other"));
        }
        let own_vote = |vote: Vote| Reply::Vote { vote, granted: false, last: None };
        Ok(match request {
            RaftRequest::Append { vote, previous, entries, commit } => {
                let entries: Result<Vec<_>, _> = entries.iter().map(raft_entry).collect();
                let entries = entries.map_err(malformed)?;
                if !entries.is_empty() {
                    self.fold_long_log().await;
                }
                let request = AppendEntriesRequest {
                    vote: vote.into(),
                    prev_log_id: previous.map(Into::into),
                    entries,
                    leader_commit: commit.map(Into::into),
                };
                match self.raft.append_entries(request).await {
                    Ok(AppendEntriesResponse::Success) => Reply::Done,
                    Ok(AppendEntriesResponse::PartialSuccess(_)) => later("it took only a part"),
                    Ok(AppendEntriesResponse::Conflict) => Reply::Conflict,
                    Ok(AppendEntriesResponse::HigherVote(vote)) => own_vote(vote.into()),
                    Err(cause) => later(cause),
                }
            }
            RaftRequest::Vote { vote, last, trial, handed_over } => {
                let mut request = VoteRequest::new(vote.into(), last.map(Into::into));
                request.leadership_transfer = handed_over;
                let answer = match trial {
                    true => self.raft.pre_vote(request).await,
                    false => self.raft.vote(request).await,
                };
                answer.map_or_else(later, |it| Reply::Vote {
                    vote: it.vote.into(),
                    granted: it.vote_granted,
                    last: it.last_log_id.map(Into::into),
                })
            }
            RaftRequest::Snapshot { vote, snapshot } => {
                let snapshot = raft_snapshot(&snapshot).map_err(malformed)?;
                let answer = self.raft.install_full_snapshot(vote.into(), snapshot).await;
                answer.map_or_else(later, |it| own_vote(it.vote.into()))
            }
            RaftRequest::TakeOver { vote, to, last } => {
                let request = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
                let answer = self.raft.handle_transfer_leader(request).await;
                answer.map_or_else(later, |it| it.map_or_else(later, |()| Reply::Done))
            }
        })
    }
}

fn later(cause: impl Display) -> Reply {
    Reply::Later(cause.to_string())
}

fn malformed(cause: impl Display) -> String {
    format!("malformed peer message: {cause}")
}

fn is_coherent(request: &RaftRequest) -> bool {
    let leads = |vote: &Vote| vote.granted && vote.term < COUNTER_MAX;
    let covers = |vote: &Vote, id: &EntryId| {
        (id.term, id.leader) <= (vote.term, vote.node) && id.index < COUNTER_MAX
    };
    match request {
        RaftRequest::Append { vote, previous, entries, commit } => {
            let ids = || previous.iter().chain(entries.iter().map(|entry| &entry.id));
            leads(vote)
                && ids().chain(commit).all(|id| covers(vote, id))
                && (previous.is_some() || ids().next().is_none_or(|first| first.index == 0))
                && ids().zip(ids().skip(1)).all(|(a, b)| a < b && a.index + 1 == b.index)
        }
        RaftRequest::Vote { vote, .. } => !vote.granted && vote.term < COUNTER_MAX,
        RaftRequest::Snapshot { vote, snapshot } => {
            leads(vote)
                && snapshot.last.is_some_and(|last| covers(vote, &last))
                && snapshot.members_since <= snapshot.last
        }
        RaftRequest::TakeOver { vote, .. } => leads(vote),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::format::{Entry, Payload, Snapshot};

    #[test]
    fn a_message_that_contradicts_itself_is_not_coherent() {
        let vote = Vote { term: 2, node: 1, granted: true };
        let id = |(term, index)| EntryId { term, leader: 1, index };
        let append = |vote, previous: Option<_>, ids: &[_]| {
            let entries = ids.iter().map(|&it| Entry { id: id(it), payload: Payload::Blank });
            let (previous, entries) = (previous.map(id), entries.collect());
            is_coherent(&RaftRequest::Append { vote, previous, entries, commit: None })
        };
        assert!(append(vote, Some((1, 4)), &[(1, 5), (2, 6)]));
        assert!(!append(vote, Some((1, 4)), &[(1, 6)]));
        assert!(!append(vote, Some((2, 4)), &[(1, 5)]));
        assert!(!append(vote, Some((1, 4)), &[(3, 5)]));
        assert!(!append(vote, Some((1, u64::MAX)), &[(1, 0)]));
        assert!(!append(vote, None, &[(1, 5)]));
        assert!(!append(Vote { granted: false, ..vote }, None, &[]));
        assert!(!is_coherent(&RaftRequest::Snapshot { vote, snapshot: Snapshot::default() }));
    }
}
