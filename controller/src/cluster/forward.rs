//! Takes a proposal from any node to the leader, and into the log.
//!
//! Invariant: a command that was handed to Raft holds its permit until Raft has answered, even if
//! its caller has given up. So a disk that hangs or stays full cannot make the log grow in memory.

use std::sync::Arc;
use std::time::Duration;

use larch_protocol::ErrorCode;
use tokio::time::{sleep, timeout};

use super::Node;
use crate::error::{rejection, require};
use crate::peer::message::{LeaderRequest, Reply, Request, size_of};
use crate::store::format::node_of;
use crate::{Command, Outcome, PEER_MESSAGE_BYTES_MAX, Proposal, Rejection};

/// It leaves room for the entries that share its message.
const COMMAND_BYTES_MAX: usize = PEER_MESSAGE_BYTES_MAX / 2;
/// How long a leader that stays the leader may take over a change.
const CHANGE_PATIENCE: Duration = Duration::from_secs(60);

pub(super) fn stopped() -> Rejection {
    rejection!(NOT_CONTROLLER, "the controller has stopped")
}

pub(super) fn misfit() -> Rejection {
    rejection!(NOT_CONTROLLER, "the leader's answer does not fit the request")
}

impl Node {
    /// Bounds some work, and says why if it does not finish.
    pub async fn within<T>(
        &self,
        patience: Duration,
        work: impl Future<Output = Result<T, Rejection>>,
    ) -> Result<T, Rejection> {
        tokio::select! {
            biased;
            () = self.stopped() => Err(stopped()),
            done = timeout(patience, work) => done.unwrap_or_else(|_| Err(self.late(patience))),
            _ = self.quorum.ended() => Err(stopped()),
        }
    }

    fn late(&self, patience: Duration) -> Rejection {
        if let Some(error) = &self.store.status.borrow().stall {
            return rejection!(REQUEST_TIMED_OUT, "the metadata is not writable: {error}");
        }
        if self.is_only_voter() {
            return rejection!(REQUEST_TIMED_OUT, "the controller took over {patience:?}");
        }
        let voters = self.quorum.members().voter_ids();
        let voters: Vec<_> = voters.into_iter().map(|id| node_of(id).to_string()).collect();
        rejection!(
            REQUEST_TIMED_OUT,
            "there is no quorum: no majority of the voters ({}) answered within {patience:?}",
            voters.join(", ")
        )
    }

    pub async fn propose<P: Proposal>(&self, proposal: P) -> Result<P::Output, Rejection> {
        let _turn = match P::READS_IMAGE {
            true => Some(self.planning.lock().await),
            false => None,
        };
        loop {
            // A refusal is then as current as a change, and a leader without a quorum is given
            // nothing that could take effect long after.
            self.catch_up().await?;
            let image = self.image();
            let plan = proposal.clone().plan(&image);
            let Some(command) = plan.command else { return Ok((plan.answer)(Outcome::Done)) };
            let command = Arc::new(command.planned_on(&image));
            require!(
                size_of(&command) <= COMMAND_BYTES_MAX,
                INVALID_REQUEST,
                "the change takes over {COMMAND_BYTES_MAX} bytes; make it in parts"
            );
            let request = LeaderRequest::Write(command.clone());
            match self.ask_leader(request, command.may_repeat()).await? {
                Reply::Written(index, result) => {
                    self.quorum.applied(index).await;
                    match result? {
                        outcome if !command.can_give(&outcome) => return Err(misfit()),
                        Outcome::Stale => {}
                        outcome => return Ok((plan.answer)(outcome)),
                    }
                }
                _ => return Err(misfit()),
            }
        }
    }

    /// Returns when the image shows all that had been acknowledged when it was called.
    pub async fn catch_up(&self) -> Result<(), Rejection> {
        let Reply::At(index) = self.ask_leader(LeaderRequest::Read, true).await? else {
            return Err(misfit());
        };
        self.quorum.applied(index).await;
        Ok(())
    }

    /// Asks until a leader has served the request. If one may have, and its answer is lost, that
    /// is `NOT_CONTROLLER` unless the request may be repeated.
    pub(super) async fn ask_leader(
        &self,
        request: LeaderRequest,
        may_repeat: bool,
    ) -> Result<Reply, Rejection> {
        loop {
            let leader = self.quorum.leader();
            if let Some(id) = leader {
                match self.ask(id, request.clone()).await {
                    Ok(Reply::Later(_) | Reply::Refused(_)) => {}
                    Ok(Reply::Rejected(doubt)) | Err(doubt)
                        if may_repeat && doubt.code == ErrorCode::NOT_CONTROLLER => {}
                    Ok(Reply::Rejected(rejection)) | Err(rejection) => return Err(rejection),
                    Ok(reply) => return Ok(reply),
                }
            }
            timeout(self.link.beat() / 4, self.quorum.leader_is_not(leader)).await.ok();
        }
    }

    async fn ask(&self, leader: u64, request: LeaderRequest) -> Result<Reply, Rejection> {
        let patience = match request {
            LeaderRequest::Read | LeaderRequest::Status => self.link.session_timeout,
            _ => CHANGE_PATIENCE,
        };
        let asked = async {
            match self.quorum.members().nodes.get(&leader) {
                _ if leader == self.link.own.id() => Ok(self.lead(&self.link.own, request).await),
                Some(member) => {
                    self.link.call_member(leader, member, Request::Leader(request), patience).await
                }
                None => Ok(Reply::Later("its address is not known yet".into())),
            }
        };
        let deposed = async {
            self.quorum.leader_is_not(Some(leader)).await;
            // An answer may be on its way from a leader that has handed over.
            sleep(self.link.beat()).await;
        };
        let answer = tokio::select! {
            answer = asked => answer,
            () = deposed => Err("it no longer leads".into()),
        };
        let node = node_of(leader);
        answer.map_err(|cause| {
            rejection!(NOT_CONTROLLER, "node {node} may or may not have made the change: {cause}")
        })
    }

    /// Logs a command, as the leader.
    pub(super) async fn write(&self, command: Arc<Command>) -> Result<Reply, Rejection> {
        let permit = self.in_flight.clone().acquire_owned().await.map_err(|_| stopped())?;
        // What waits here and times out leaves nothing behind to take effect later.
        let mut status = self.store.status.clone();
        status.wait_for(|status| status.stall.is_none()).await.map_err(|_| stopped())?;
        let quorum = self.quorum.clone();
        let written = tokio::spawn(async move {
            let _held = permit;
            quorum.write(command).await
        });
        let (index, result) = written.await.map_err(|_| stopped())??;
        Ok(Reply::Written(index, result))
    }
}
