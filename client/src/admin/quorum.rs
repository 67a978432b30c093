//! A Larch cluster's nodes: their state, which of them vote, and their shares of the replicas.

use larch_protocol::NodeId;
use larch_protocol::admin::{
    Cluster as ClusterStatus, Command, LarchAdminRequest, Outcome, PartitionMove,
};

use super::Admin;
use super::own::{judge, require_larch, send};
use crate::Result;
use crate::error::left_out;

impl Admin {
    /// The cluster as its controller sees it. A broker that cannot reach a quorum has already
    /// waited for one when it says so, so that error is returned without a retry.
    pub async fn cluster_status(&self) -> Result<ClusterStatus> {
        require_larch(self.client.retry(|| self.controller()).await?)?;
        let request = LarchAdminRequest::new(&Command::DescribeCluster);
        let (from, reply) = self.client.retry(|| self.client.ask_any(&request)).await?;
        judge(&from, &reply)?.cluster.ok_or_else(|| left_out(&from, "the cluster"))
    }

    /// Makes a learner a voter.
    pub async fn add_voter(&self, node: NodeId) -> Result<()> {
        self.order_cluster(Command::AddVoter { node }).await.map(drop)
    }

    /// Makes a voter a learner. Its broker, if it runs, keeps its partitions.
    pub async fn remove_voter(&self, node: NodeId) -> Result<()> {
        self.order_cluster(Command::RemoveVoter { node }).await.map(drop)
    }

    /// Keeps new replicas off a broker, and begins to move its own away. Gives those moves.
    pub async fn drain_broker(&self, node: NodeId) -> Result<Vec<PartitionMove>> {
        Ok(self.order_cluster(Command::DrainBroker { node }).await?.1.moves)
    }

    /// Lets a broker take replicas again. Moves that have begun go on.
    pub async fn undrain_broker(&self, node: NodeId) -> Result<()> {
        self.order_cluster(Command::UndrainBroker { node }).await.map(drop)
    }

    /// Drops a broker, running or dead, from the cluster and its quorum. If it has replicas, this
    /// only drains it and gives the moves: call it again when they have ended.
    pub async fn remove_broker(&self, node: NodeId) -> Result<Vec<PartitionMove>> {
        // The broker itself may stop before it has answered.
        let connection = require_larch(self.order_taker(|id| id != node).await?)?;
        let command = Command::RemoveBroker { node };
        Ok(self.once(&connection, send(&connection, &command)).await?.moves)
    }

    /// The moves that [`Admin::rebalance`] would begin.
    pub async fn plan_rebalance(&self) -> Result<Vec<PartitionMove>> {
        Ok(self.order_cluster(Command::Rebalance { dry_run: true }).await?.1.moves)
    }

    /// Begins the moves that keep racks apart and even out replicas and preferred leaders.
    pub async fn rebalance(&self) -> Result<Vec<PartitionMove>> {
        Ok(self.order_cluster(Command::Rebalance { dry_run: false }).await?.1.moves)
    }

    /// Raises the cluster's format version to `version`, or to the newest, and gives it. From
    /// then on, no release that lacks that version can run in the cluster.
    pub async fn upgrade(&self, version: Option<u16>) -> Result<u16> {
        let (from, outcome) = self.order_cluster(Command::Upgrade { version }).await?;
        Ok(outcome.cluster.ok_or_else(|| left_out(&from, "the cluster"))?.format_version)
    }

    /// Gives the address that was asked, and its answer.
    async fn order_cluster(&self, command: Command) -> Result<(String, Outcome)> {
        let connection = require_larch(self.client.retry(|| self.controller()).await?)?;
        let outcome = self.once(&connection, send(&connection, &command)).await?;
        Ok((connection.address().to_owned(), outcome))
    }
}
