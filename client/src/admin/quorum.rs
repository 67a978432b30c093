//! The nodes that keep a Larch cluster's metadata: their state, and which of them vote.

use larch_protocol::NodeId;
use larch_protocol::admin::{Cluster as ClusterStatus, Command, LarchAdminRequest};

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
        self.change_voters(Command::AddVoter { node }).await
    }

    /// Makes a voter a learner. Its broker, if it runs, keeps its partitions.
    pub async fn remove_voter(&self, node: NodeId) -> Result<()> {
        self.change_voters(Command::RemoveVoter { node }).await
    }

    async fn change_voters(&self, command: Command) -> Result<()> {
        let connection = require_larch(self.client.retry(|| self.controller()).await?)?;
        self.once(&connection, send(&connection, &command)).await.map(drop)
    }
}
