//! Raft's calls, as our own messages.
//!
//! Invariant: anything but the expected answer from the expected member counts as no answer.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{RaftNetworkFactory, RaftNetworkV2};

use super::Types;
use super::convert::stored_snapshot;
use crate::Image;
use crate::peer::Link;
use crate::peer::message::{RaftRequest, Reply, Request, size_of};
use crate::store::format::{Entry, Member};

/// An append takes no more entries once it is this long.
const APPEND_BYTES_ENOUGH: usize = 1 << 20;
/// The slowest link on which a long message still arrives in time.
const BYTES_PER_SECOND_MIN: usize = 1 << 20;

pub struct Network(pub Arc<Link>);

pub struct Connection {
    link: Arc<Link>,
    id: u64,
    member: Member,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, id: u64, member: &Member) -> Connection {
        Connection { link: self.0.clone(), id, member: member.clone() }
    }
}

fn unreachable(cause: String) -> Unreachable<Types> {
    Unreachable::new(&io::Error::other(cause))
}

fn unexpected<T, E: From<Unreachable<Types>>>(reply: Reply) -> Result<T, E> {
    Err(E::from(unreachable(match reply {
        Reply::Refused(cause) | Reply::Later(cause) => cause,
        _ => "its answer does not fit the request".into(),
    })))
}

impl Connection {
    async fn call(&self, request: RaftRequest) -> Result<Reply, Unreachable<Types>> {
        let sending = Duration::from_secs((size_of(&request) / BYTES_PER_SECOND_MIN) as u64);
        let (request, patience) = (Request::Raft(request), self.link.session_timeout + sending);
        self.link.call_member(self.id, &self.member, request, patience).await.map_err(unreachable)
    }

    async fn ask_vote(
        &self,
        request: VoteRequest<Types>,
        trial: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (vote, last) = (request.vote.into(), request.last_log_id.map(Into::into));
        let handed_over = request.leadership_transfer;
        match self.call(RaftRequest::Vote { vote, last, trial, handed_over }).await? {
            Reply::Vote { vote, granted, last } => {
                Ok(VoteResponse::new(VoteOf::<Types>::from(vote), last.map(Into::into), granted))
            }
            other => unexpected(other),
        }
    }
}

impl RaftNetworkV2<Types> for Connection {
    type SnapshotData = Arc<Image>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let (offered, mut bytes) = (request.entries.len(), 0);
        let fits = |entry: &Entry| {
            let before = bytes;
            bytes += size_of(entry);
            before < APPEND_BYTES_ENOUGH
        };
        let entries: Vec<_> =
            request.entries.into_iter().map(Entry::from).take_while(fits).collect();
        let cut_at = entries.last().filter(|_| entries.len() < offered).map(|it| it.id.into());
        let (own, previous) = (request.vote.into(), request.prev_log_id.map(Into::into));
        let commit = request.leader_commit.map(Into::into);
        match self.call(RaftRequest::Append { vote: own, previous, entries, commit }).await? {
            Reply::Done if cut_at.is_some() => Ok(AppendEntriesResponse::PartialSuccess(cut_at)),
            Reply::Done => Ok(AppendEntriesResponse::Success),
            Reply::Conflict if previous.is_some() => Ok(AppendEntriesResponse::Conflict),
            Reply::Vote { vote, .. } if vote > own => {
                Ok(AppendEntriesResponse::HigherVote(vote.into()))
            }
            other => unexpected(other),
        }
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(request, false).await
    }

    /// The default would grant the vote.
    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(request, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Arc<Image>>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let snapshot = stored_snapshot(&snapshot.meta, snapshot.snapshot);
        tokio::select! {
            closed = cancel => Err(closed.into()),
            reply = self.call(RaftRequest::Snapshot { vote: vote.into(), snapshot }) => match reply? {
                Reply::Vote { vote, .. } => Ok(SnapshotResponse::new(vote.into())),
                other => unexpected(other),
            },
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let (vote, to) = ((*request.from_leader()).into(), *request.to_node_id());
        let last = request.last_log_id().map(|&id| id.into());
        match self.call(RaftRequest::TakeOver { vote, to, last }).await? {
            Reply::Done => Ok(Ok(())),
            other => unexpected(other),
        }
    }

    /// It does not grow, so that a member that returns is served at once.
    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(self.link.beat())))
    }
}
