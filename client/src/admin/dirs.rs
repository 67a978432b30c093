//! A broker's log directories: their states, an operator's orders, and moves between them.
//!
//! Invariant: an order is sent at most once, since some destroy data. Only connecting and listing
//! are retried.

use larch_protocol::admin::{Command, Dir as LogDir};
use larch_protocol::{NodeId, PartitionIndex};

use super::own::{is_larch, require_larch, send};
use super::{Admin, kafka_dirs};
use crate::{Connection, Result};

impl Admin {
    /// A broker's log directories. Apache Kafka gives no reasons and no damage, and calls a
    /// directory only `online` or `offline`.
    pub async fn log_dirs(&self, broker: NodeId) -> Result<Vec<LogDir>> {
        let listing = || async {
            let connection = self.client.broker(broker).await?;
            match is_larch(&connection) {
                true => Ok(send(&connection, &Command::ListDirs).await?.dirs),
                false => kafka_dirs::describe(&connection, broker).await,
            }
        };
        self.client.retry(listing).await
    }

    /// Begins to move a broker's replica to the directory at `path`, in place of any earlier move.
    /// [`Admin::log_dirs`] shows how it goes.
    pub async fn move_replica(
        &self,
        broker: NodeId,
        topic: &str,
        partition: PartitionIndex,
        path: &str,
    ) -> Result<()> {
        let connection = self.reach(broker).await?;
        if !is_larch(&connection) {
            return self
                .once(&connection, kafka_dirs::alter(&connection, topic, partition, path))
                .await;
        }
        let command = Command::MoveReplica { topic: topic.into(), partition, path: path.into() };
        self.order(broker, command).await
    }

    /// Ends a replica's move between directories, if it has one. The replica stays where it is.
    pub async fn cancel_move(
        &self,
        broker: NodeId,
        topic: &str,
        partition: PartitionIndex,
    ) -> Result<()> {
        if is_larch(&self.reach(broker).await?) {
            return self
                .order(broker, Command::CancelMove { topic: topic.into(), partition })
                .await;
        }
        // Kafka ends a move when it is asked for one to where the replica is.
        let is_moving = |dir: &LogDir| {
            let mut moving = dir.replicas.iter().filter(|it| it.moving_to.is_some());
            moving.any(|it| it.topic == topic && it.partition == partition)
        };
        match self.log_dirs(broker).await?.into_iter().find(is_moving) {
            Some(home) => self.move_replica(broker, topic, partition, &home.path).await,
            None => Ok(()),
        }
    }

    /// Begins to bring a directory back, and ends its drain. It is `recovering` until that has
    /// succeeded or failed.
    pub async fn online_dir(&self, broker: NodeId, path: &str) -> Result<()> {
        self.order(broker, Command::OnlineDir { path: path.into(), new: false }).await
    }

    /// Takes in an empty disk at an offline directory's path. The old disk's records are lost.
    pub async fn replace_dir(&self, broker: NodeId, path: &str) -> Result<()> {
        self.order(broker, Command::OnlineDir { path: path.into(), new: true }).await
    }

    /// Takes a directory offline until [`Admin::online_dir`], across restarts too.
    pub async fn offline_dir(&self, broker: NodeId, path: &str) -> Result<()> {
        self.order(broker, Command::OfflineDir { path: path.into() }).await
    }

    /// Begins to move a directory's replicas to the broker's others, and keeps new ones away.
    pub async fn drain_dir(&self, broker: NodeId, path: &str) -> Result<()> {
        self.order(broker, Command::DrainDir { path: path.into() }).await
    }

    /// Drops an offline directory. Its records are lost.
    pub async fn forget_dir(&self, broker: NodeId, path: &str) -> Result<()> {
        self.order(broker, Command::ForgetDir { path: path.into() }).await
    }

    /// Begins to read back and check every record of a directory. [`Admin::log_dirs`] shows how
    /// far that is, and the damage that it finds.
    pub async fn scrub_dir(&self, broker: NodeId, path: &str) -> Result<()> {
        self.order(broker, Command::ScrubDir { path: path.into() }).await
    }

    /// Fails with [`crate::Error::NotLarch`] unless the broker takes Larch's own commands.
    pub async fn require_larch(&self, broker: NodeId) -> Result<()> {
        require_larch(self.reach(broker).await?).map(drop)
    }

    async fn order(&self, broker: NodeId, command: Command) -> Result<()> {
        let connection = require_larch(self.reach(broker).await?)?;
        self.once(&connection, send(&connection, &command)).await.map(drop)
    }

    async fn reach(&self, broker: NodeId) -> Result<Connection> {
        self.client.retry(|| self.client.broker(broker)).await
    }
}
