//! Consensus on the order of commands. No other module names openraft or sees its types.

mod convert;
mod log;
mod machine;
mod network;
mod serve;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, Config, Raft, RaftMetrics, ReadPolicy, SnapshotPolicy};
use tokio::sync::watch;

use self::machine::Machine;
use crate::error::rejection;
use crate::peer::Link;
use crate::store::Store;
use crate::store::format::{Member, Members};
use crate::{Command, ControllerError, Image, Outcome, Rejection};

/// A member that lacks more entries than this has not caught up.
const LAG_ENTRIES_MAX: u64 = 64;
/// A log this long is folded into a snapshot, however few entries it has.
const LOG_BYTES_MAX: u64 = 1 << 20;

openraft::declare_raft_types!(
    pub(crate) Types: D = Arc<Command>, R = Result<Outcome, Rejection>, Node = Member
);

/// This node's part in the quorum.
#[derive(Clone)]
pub struct Quorum {
    raft: Raft<Types, Machine>,
    store: Store,
}

/// A change to the membership.
pub enum Regroup {
    /// Adds learners, or changes what is known of members.
    Describe(BTreeMap<u64, Member>),
    /// These become the voters. The others stay as learners.
    Voters(BTreeSet<u64>),
    RemoveLearners(BTreeSet<u64>),
}

fn unfinished(cause: impl Display) -> Rejection {
    rejection!(NOT_CONTROLLER, "the controller could not finish the change: {cause}")
}

fn stopped(cause: impl Display) -> ControllerError {
    ControllerError::Stopped(cause.to_string())
}

impl Quorum {
    /// Starts Raft, and gives the images that it will publish.
    pub async fn start(
        store: Store,
        link: Arc<Link>,
        snapshot_entries: u64,
    ) -> Result<(Quorum, watch::Receiver<Arc<Image>>), ControllerError> {
        // A follower waits out the leader's lease, which is the longest timeout, and then its own.
        // Together they stay under half of a session.
        let session_ms = link.session_timeout.as_millis() as u64;
        let config = Config {
            cluster_name: store.identity.cluster.to_string(),
            heartbeat_interval: session_ms / 25,
            election_timeout_min: session_ms / 9,
            election_timeout_max: session_ms / 5,
            install_snapshot_timeout: 60_000,
            enable_pre_vote: Some(true),
            // Each start takes a new term, whose first entry commits all that came before.
            enable_leader_restore: Some(false),
            snapshot_policy: SnapshotPolicy::LogsSinceLast(snapshot_entries),
            max_in_snapshot_log_to_keep: 0,
            ..Config::default()
        };
        let config = Arc::new(config.validate().map_err(stopped)?);
        let (node, machine) = (link.own.id(), Machine::new(store.clone()));
        let images = machine.images();
        let raft = Raft::new(node, config, network::Network(link), store.clone(), machine).await;
        let quorum = Quorum { raft: raft.map_err(stopped)?, store };
        // The metrics are blank until Raft's task has run.
        if !quorum.store.members().nodes.is_empty() {
            tokio::select! {
                () = quorum.until(|now| now.membership_config.log_id().is_some()) => {}
                cause = quorum.ended() => return Err(cause),
            }
        }
        Ok((quorum, images))
    }

    /// Stands for election without waiting for a timeout.
    pub async fn elect(&self) -> Result<(), ControllerError> {
        self.raft.trigger().elect(false).await.map_err(stopped)
    }

    /// Asks a voter to take over as leader.
    pub async fn hand_over(&self, to: u64) {
        // It fails only if Raft has stopped, which `ended` reports.
        self.raft.trigger().transfer_leader(to).await.ok();
    }

    /// Who this node believes to lead. A leader that is cut off goes on believing in itself.
    pub fn leader(&self) -> Option<u64> {
        self.raft.metrics().borrow_watched().current_leader
    }

    /// The newest membership, committed or not.
    pub fn members(&self) -> Members {
        self.raft.metrics().borrow_watched().membership_config.membership().into()
    }

    /// On the leader, the members that hold the newest membership and nearly all else, each with
    /// the index that it has reached.
    pub fn up_to_date(&self) -> BTreeMap<u64, u64> {
        let metrics = self.raft.metrics();
        let now = metrics.borrow_watched();
        let recent = now.last_log_index.unwrap_or(0).saturating_sub(LAG_ENTRIES_MAX);
        let needed = now.committed_membership_config.log_id().map_or(0, |id| id.index).max(recent);
        let reached = now.replication.iter().flatten();
        let reached = reached.filter_map(|(&member, id)| Some((member, id.as_ref()?.index)));
        reached.filter(|&(_, index)| index >= needed).collect()
    }

    /// Has a quorum confirm that this node leads. Gives an index that covers all that was ever
    /// acknowledged, and that the image has reached.
    pub async fn confirm_lead(&self) -> Option<u64> {
        let read = self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await;
        read.ok().map(|id| id.index())
    }

    /// Resolves when the image has reached an index.
    pub async fn applied(&self, index: u64) {
        self.until(|now| now.last_applied.is_some_and(|id| id.index >= index)).await;
    }

    /// Resolves when [`leader`](Self::leader) gives something else.
    pub async fn leader_is_not(&self, leader: Option<u64>) {
        self.until(|now| now.current_leader != leader).await;
    }

    /// Never resolves if Raft stops first.
    async fn until(&self, condition: impl Fn(&RaftMetrics<Types>) -> bool) {
        let mut metrics = self.raft.metrics();
        while !condition(&metrics.borrow_watched()) {
            if metrics.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Returns once the command has been committed and applied, with its index. After the outer
    /// error it may yet be.
    pub async fn write(
        &self,
        command: Arc<Command>,
    ) -> Result<(u64, Result<Outcome, Rejection>), Rejection> {
        let written = self.raft.client_write(command).await.map_err(unfinished)?;
        self.fold_long_log().await;
        Ok((written.log_id.index, written.data))
    }

    /// Returns once the change has been committed, with its index. If it is dropped half way,
    /// two sets of voters may be left in force.
    pub async fn regroup(&self, change: Regroup) -> Result<u64, Rejection> {
        let change = match change {
            Regroup::Describe(members) => ChangeMembers::SetNodes(members),
            Regroup::Voters(voters) => ChangeMembers::ReplaceAllVoters(voters),
            Regroup::RemoveLearners(learners) => ChangeMembers::RemoveNodes(learners),
        };
        Ok(self.raft.change_membership(change, true).await.map_err(unfinished)?.log_id.index)
    }

    async fn fold_long_log(&self) {
        if self.store.status.borrow().log_bytes > LOG_BYTES_MAX {
            // It fails only if Raft has stopped, which `ended` reports.
            self.raft.trigger().snapshot().await.ok();
        }
    }

    /// Resolves when Raft has stopped, for whatever cause.
    pub async fn ended(&self) -> ControllerError {
        let mut metrics = self.raft.metrics();
        let mut closed = false;
        loop {
            match &metrics.borrow_watched().running_state {
                Err(fatal) => return stopped(fatal),
                Ok(()) if closed => return stopped("Raft has stopped"),
                Ok(()) => {}
            }
            closed = metrics.changed().await.is_err();
        }
    }

    pub async fn shutdown(&self) {
        if let Err(cause) = self.raft.shutdown().await {
            tracing::warn!("Raft did not stop cleanly: {cause}");
        }
    }
}

#[cfg(test)]
mod tests {
    use larch_protocol::NodeId;
    use larch_storage::disk::sim::SimDisk;
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};

    use super::*;

    struct OnSimDisk;

    impl StoreBuilder<Types, Store, Machine> for OnSimDisk {
        async fn build(&self) -> Result<((), Store, Machine), StorageError<Types>> {
            let disk = Arc::new(SimDisk::new(0));
            let store =
                Store::open(disk, "/meta".into(), NodeId(0), Vec::new(), false).await.unwrap();
            Ok(((), store.clone(), Machine::new(store)))
        }
    }

    #[tokio::test]
    async fn the_store_passes_openrafts_storage_suite() {
        Suite::test_all(OnSimDisk).await.unwrap();
    }
}
