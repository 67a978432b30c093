//! Consensus on the order of commands. No other module names openraft or sees its types.

mod convert;
mod log;
mod machine;
mod network;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;
use openraft::{Config, Raft, SnapshotPolicy};
use tokio::sync::watch;

use self::machine::Machine;
use crate::error::rejection;
use crate::store::Store;
use crate::store::format::Member;
use crate::{Command, ControllerError, Image, Outcome, Rejection};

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

fn stopped(cause: impl Display) -> ControllerError {
    ControllerError::Stopped(cause.to_string())
}

impl Quorum {
    /// Starts Raft, and gives the images that it will publish.
    pub async fn start(
        store: Store,
        snapshot_entries: u64,
    ) -> Result<(Quorum, watch::Receiver<Arc<Image>>), ControllerError> {
        let config = Config {
            cluster_name: store.identity.cluster.to_string(),
            heartbeat_interval: 100,
            election_timeout_min: 500,
            election_timeout_max: 1000,
            install_snapshot_timeout: 60_000,
            enable_pre_vote: Some(true),
            // Each start takes a new term, whose first entry commits all that came before.
            enable_leader_restore: Some(false),
            snapshot_policy: SnapshotPolicy::LogsSinceLast(snapshot_entries),
            max_in_snapshot_log_to_keep: 0,
            ..Config::default()
        };
        let config = Arc::new(config.validate().map_err(stopped)?);
        let (node, machine) = (store.identity.node.0.into(), Machine::new(store.clone()));
        let images = machine.images();
        let raft = Raft::new(node, config, network::Alone, store.clone(), machine).await;
        Ok((Quorum { raft: raft.map_err(stopped)?, store }, images))
    }

    /// Takes the lead as the only voter, and returns when the whole log has been applied.
    pub async fn lead_alone(&self) -> Result<(), ControllerError> {
        if self.raft.is_initialized().await.map_err(stopped)? {
            self.raft.trigger().elect(false).await.map_err(stopped)?;
        } else {
            let identity = self.store.identity;
            let member = Member { metadata_dir: Some(identity.dir) };
            let voters = BTreeMap::from([(u64::from(identity.node.0), member)]);
            self.raft.initialize(voters).await.map_err(stopped)?;
        }
        let wait = self.raft.wait(None);
        let current = wait.metrics(
            |now| {
                now.state.is_leader()
                    && now.last_applied.is_some_and(|id| id.leader_id.term == now.current_term)
            },
            "an entry of this term is applied",
        );
        current.await.map(drop).map_err(stopped)
    }

    /// Returns once the command has been committed and applied.
    pub async fn write(&self, command: Command) -> Result<Outcome, Rejection> {
        let written = self.raft.client_write(Arc::new(command)).await.map_err(|cause| {
            rejection!(NOT_CONTROLLER, "the controller could not finish the change: {cause}")
        })?;
        if self.store.status.borrow().log_bytes > LOG_BYTES_MAX {
            // It fails only if Raft has stopped, which `ended` reports.
            self.raft.trigger().snapshot().await.ok();
        }
        written.data
    }

    /// Resolves when Raft has stopped, for whatever cause.
    pub async fn ended(&self) -> ControllerError {
        let mut metrics = self.raft.metrics();
        loop {
            let closed = metrics.changed().await.is_err();
            match &metrics.borrow_watched().running_state {
                Err(fatal) => return stopped(fatal),
                Ok(()) if closed => return stopped("Raft has stopped"),
                Ok(()) => {}
            }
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
            let store = Store::open(disk, "/meta".into(), NodeId(0), Vec::new()).await.unwrap();
            Ok(((), store.clone(), Machine::new(store)))
        }
    }

    #[tokio::test]
    async fn the_store_passes_openrafts_storage_suite() {
        Suite::test_all(OnSimDisk).await.unwrap();
    }
}
