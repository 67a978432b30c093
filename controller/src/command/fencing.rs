//! Taking brokers out of service and back, and starting over after the quorum was lost.

use larch_protocol::NodeId;
use serde::{Deserialize, Serialize};

use super::Sender;
use super::election::Epoch;
use crate::{Broker, Image, Rejection};

// Each is more than the entries that a recovered node lacks can plausibly have used.
const BROKER_EPOCHS_SKIPPED: u32 = 1_000_000;
const PARTITION_EPOCHS_SKIPPED: u32 = 1_000_000;
const PRODUCER_IDS_SKIPPED: u64 = 1 << 40;

/// Fences or unfences a broker, unless it has registered again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetFenced {
    /// The broker.
    pub sender: Sender,
    /// Whether it is out of service.
    pub fenced: bool,
}

impl SetFenced {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        let broker = Broker { fenced: self.fenced, ..self.sender.broker(image)?.clone() };
        image.put_broker(broker);
        image.settle_all_on(self.sender.node, |_| Epoch::Keep);
        Ok(())
    }
}

/// Fences all brokers but one, and skips the numbers that lost entries may have handed out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecoverQuorum {
    pub survivor: NodeId,
}

impl RecoverQuorum {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        let before = image.clone();
        image.cluster.last_broker_epoch.0 =
            image.cluster.last_broker_epoch.0.saturating_add(u64::from(BROKER_EPOCHS_SKIPPED));
        image.cluster.next_producer_id.0 =
            image.cluster.next_producer_id.0.saturating_add(PRODUCER_IDS_SKIPPED);
        for broker in before.brokers().filter(|broker| broker.id != self.survivor) {
            image.put_broker(Broker { fenced: true, ..Broker::clone(broker) });
        }
        for (id, partition) in before.topics().flat_map(|topic| topic.partitions_with_ids()) {
            let mut partition = partition.clone();
            partition.leader_epoch.0 =
                partition.leader_epoch.0.saturating_add(PARTITION_EPOCHS_SKIPPED);
            partition.partition_epoch =
                partition.partition_epoch.saturating_add(PARTITION_EPOCHS_SKIPPED);
            image.settle(id, partition, Epoch::Keep);
        }
        Ok(())
    }
}
