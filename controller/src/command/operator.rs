//! An operator's word on a whole broker, and on the cluster's format.
//!
//! Invariant: no replica and no tombstone names a broker that is not registered.

use larch_protocol::NodeId;
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Broker, Image, Rejection};

/// Sets a broker's [`Throttle`](crate::Throttle). `None` leaves a rate as it is, and `Some(None)`
/// lifts it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetThrottle {
    /// The broker.
    pub node: NodeId,
    /// The bytes a second that it may send.
    pub leader: Option<Option<u64>>,
    /// The bytes a second that it may receive.
    pub follower: Option<Option<u64>>,
}

impl SetThrottle {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        let mut broker = image.registered(self.node)?.clone();
        broker.throttle.leader = self.leader.unwrap_or(broker.throttle.leader);
        broker.throttle.follower = self.follower.unwrap_or(broker.throttle.follower);
        image.put_broker(broker);
        Ok(())
    }
}

/// Keeps new replicas off a broker, or lets it take them again. It moves nothing: see
/// [`Image::plan_drain`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetDraining {
    /// The broker.
    pub node: NodeId,
    /// See [`Broker::draining`].
    pub draining: bool,
}

impl SetDraining {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        let broker = Broker { draining: self.draining, ..image.registered(self.node)?.clone() };
        image.put_broker(broker);
        // A topic that was placed before this must be placed again.
        image.cluster.topics_revision = image.cluster.topics_revision.saturating_add(1);
        Ok(())
    }
}

/// Drops a broker that has no replica. Repeating it changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnregisterBroker {
    /// The broker.
    pub node: NodeId,
}

impl UnregisterBroker {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        let node = self.node;
        image.require_no_replica_on(node)?;
        image.remove_broker(node);
        image.cluster.topics_revision = image.cluster.topics_revision.saturating_add(1);
        for id in image.deleted.clone().keys() {
            image.stop_awaiting(*id, node);
        }
        Ok(())
    }
}

/// Lets nodes write and send a newer format. Repeating it changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RaiseFormat {
    /// The version, which every registered broker must support, fenced ones too.
    pub version: u16,
}

impl RaiseFormat {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        let (version, current) = (self.version, image.format_version());
        require!(
            version >= current,
            INVALID_UPDATE_VERSION,
            "the cluster has format version {current}, and that can only rise"
        );
        for broker in image.brokers() {
            require!(
                broker.formats.contains(&version),
                INVALID_UPDATE_VERSION,
                "broker {} supports format versions {} to {}, not {version}; upgrade or remove it",
                broker.id,
                broker.formats.start(),
                broker.formats.end()
            );
        }
        image.cluster.format_version = version;
        Ok(())
    }
}

impl Image {
    pub(crate) fn require_no_replica_on(&self, node: NodeId) -> Result<(), Rejection> {
        for topic in self.topics() {
            for (id, partition) in topic.partitions_with_ids() {
                require!(
                    partition.replica(node).is_none(),
                    INVALID_REQUEST,
                    "broker {node} still has a replica of {}:{}",
                    topic.name,
                    id.index
                );
            }
        }
        Ok(())
    }
}
