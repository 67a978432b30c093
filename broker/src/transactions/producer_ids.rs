//! Hands out producer ids, to idempotent and transactional producers alike.

use larch_controller::AllocateProducerIds;
use larch_protocol::{ErrorCode, ProducerId};

use crate::broker::Broker;

const BLOCK_IDS: u32 = 1000;

/// What is left of the last block that the controller gave.
pub(super) type Block = tokio::sync::Mutex<std::ops::Range<ProducerId>>;

/// An id that no producer of this cluster has had.
pub async fn new_producer_id(broker: &Broker) -> Result<ProducerId, ErrorCode> {
    let mut ids = broker.transactions.producer_ids.lock().await;
    if ids.is_empty() {
        let block = AllocateProducerIds { sender: broker.sender, count: BLOCK_IDS };
        *ids = broker.propose(block).await.or(Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS))?;
    }
    let id = ids.start;
    ids.start.0 += 1;
    Ok(id)
}
