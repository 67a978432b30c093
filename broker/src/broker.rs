//! What the parts of a running broker share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use larch_controller::topic_config::TopicDefaults;
use larch_controller::{Controller, Image, Partition, Proposal, Rejection, Sender};
use larch_protocol::{NodeId, PartitionId};

use crate::config::Config;
use crate::dirs::Dirs;
use crate::http::status::Board;
use crate::login::Logins;
use crate::metrics::Metrics;
use crate::moves::Moves;
use crate::net::peers::Dialer;
use crate::net::{Addresses, Budget, Certificates};
use crate::quotas::Quotas;
use crate::replica::{self, Replicas};
use crate::{groups, transactions};

/// How long the broker waits for the controller where no client has said.
pub const CONTROLLER_PATIENCE: Duration = Duration::from_secs(10);

pub struct Broker {
    pub config: Arc<Config>,
    pub topic_defaults: TopicDefaults,
    pub controller: Controller,
    /// How long [`Broker::propose`] waits.
    pub controller_patience: Duration,
    /// This process, as the controller knows it.
    pub sender: Sender,
    pub dirs: Dirs,
    pub replicas: Replicas,
    pub moves: Moves,
    pub groups: groups::Coordinator,
    pub transactions: transactions::Coordinator,
    pub budget: Arc<Budget>,
    pub addresses: Addresses,
    pub certificates: Certificates,
    pub logins: Logins,
    pub status: Board,
    /// `None` on a node that has no peers.
    pub dialer: Option<Dialer>,
    pub quotas: Quotas,
    pub metrics: Arc<Metrics>,
    /// Registered and recovered, and not stopping.
    pub ready: AtomicBool,
}

impl Broker {
    pub fn node(&self) -> NodeId {
        self.sender.node
    }

    pub fn image(&self) -> Arc<Image> {
        self.controller.image()
    }

    /// How many replicas a topic gets unless it says otherwise.
    pub fn default_replication_factor(&self) -> i16 {
        let voters = || self.controller.voter_count().clamp(1, 3) as i16;
        self.config.topics.replication_factor.map_or_else(voters, |replicas| replicas as i16)
    }

    /// The leader that clients are sent to: the metadata's, unless that is this broker and it cannot.
    pub fn named_leader(&self, id: PartitionId, partition: &Partition) -> Option<NodeId> {
        let cannot = || replica::is_lost(self, id, partition) || replica::is_stranded(self, id);
        partition.leader.filter(|&leader| leader != self.node() || !cannot())
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(SeqCst)
            && !self.replicas.is_winding_down()
            && self.image().broker(self.node()).is_some_and(|it| !it.fenced)
    }

    pub async fn propose<P: Proposal>(&self, proposal: P) -> Result<P::Output, Rejection> {
        self.controller.propose(proposal, self.controller_patience).await
    }
}
