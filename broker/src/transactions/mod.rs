//! The transaction coordinator, on the shards of the transaction topic.
//!
//! Invariant: an answer that ends or refuses anything has been confirmed by a write. Only a
//! partition's admission may come from a coordinator that was replaced, and the partition's own log
//! refuses that once the transaction's marker is there.

mod exchange;
mod markers;
mod producer_ids;
mod strays;

use std::sync::Arc;
use std::time::Instant;

use larch_coordinator::transactions::{Joining, Record, Store, Transactions};
use larch_coordinator::{BadRecord, Now};
use larch_protocol::{ErrorCode, NodeId, PartitionIndex, TxnSerial, topic_name};

pub use exchange::answer_peer;
pub use markers::abort_open;
pub use producer_ids::new_producer_id;
pub use strays::{oldest_open_seconds, sweep};

use crate::broker::Broker;
use crate::shards::{self, Desk, Machine, Shards, shard_of};
use exchange::{Lines, Question};

#[derive(Default)]
pub struct Coordinator {
    shards: Shards<Transactions>,
    lines: Lines,
    producer_ids: producer_ids::Block,
}

impl Machine for Transactions {
    const TOPIC: &str = topic_name::TRANSACTIONS;
    const KEEPS: &str = "transactions";
    type Store = Store;
    type Answer = ();

    fn shards(broker: &Broker) -> &Shards<Transactions> {
        &broker.transactions.shards
    }

    fn replay(store: &mut Store, key: &[u8], value: Option<&[u8]>) -> Result<(), BadRecord> {
        Record::decode(key, value).map(|record| store.apply(record))
    }

    fn take_over(broker: &Broker, store: Store, now: Now) -> Transactions {
        Transactions::new(broker.config.transactions.settings(), store, now)
    }

    fn deadline(&self) -> Option<Instant> {
        Transactions::deadline(self)
    }

    fn end_round(desk: &mut Desk<Transactions>, broker: &Arc<Broker>, now: Now) {
        desk.machine.tick(now);
        let output = desk.machine.take_output();
        output.records.iter().for_each(|record| desk.write(now, [record.encode()]));
        output.woken.into_iter().for_each(|waiter| desk.answer(waiter, ()));
        for delivery in output.deliveries {
            let broker = broker.clone();
            desk.once_committed(async move {
                markers::deliver(&broker, delivery.marker, delivery.partitions).await;
                move |all: &mut Transactions, now| all.delivered(now, &delivery.id, delivery.marker)
            });
        }
    }
}

/// Runs a request on its id's shard here. If the id's last transaction is still being ended, the
/// request waits a moment for that, which is sooner than its client would try again.
pub async fn decide<T: Send + 'static>(
    broker: &Broker,
    id: &str,
    step: impl Fn(&mut Transactions, Now, &str) -> Result<T, ErrorCode> + Clone + Send + 'static,
) -> Result<T, ErrorCode> {
    let attempt = || {
        let (step, name) = (step.clone(), id.to_owned());
        shards::ask_firmly(broker, shard_of(id), move |all, now| step(all, now, &name))
    };
    match attempt().await? {
        Err(ErrorCode::CONCURRENT_TRANSACTIONS) => await_markers(broker, id).await?,
        outcome => return outcome,
    }
    attempt().await?
}

async fn await_markers(broker: &Broker, id: &str) -> Result<(), ErrorCode> {
    let name = id.to_owned();
    let wait = move |all: &mut Transactions, now, waiter| all.await_markers(now, &name, waiter);
    shards::wait_for(broker, shard_of(id), wait).await
}

/// Asks an id's coordinator, wherever it is, for the transaction that some partitions belong to.
pub async fn join(broker: &Broker, joining: Joining) -> Result<TxnSerial, ErrorCode> {
    let node = coordinator(broker, shard_of(&joining.id));
    let node = node.ok_or(ErrorCode::COORDINATOR_NOT_AVAILABLE)?;
    exchange::ask(broker, node, Question::Join(joining)).await?
}

fn coordinator(broker: &Broker, shard: PartitionIndex) -> Option<NodeId> {
    broker.image().topic_named(Transactions::TOPIC)?.partition(shard)?.leader
}

/// As [`join`], for an id whose coordinator is this broker.
pub async fn join_here(broker: &Broker, joining: Joining) -> Result<TxnSerial, ErrorCode> {
    // So a partition that a later coordinator does not know can only have been deleted.
    let image = broker.image();
    if joining.partitions.iter().any(|&it| image.partition(it).is_none()) {
        return Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    }
    let joining = Arc::new(joining);
    let (id, asked) = (&joining.id, joining.clone());
    let step = move |all: &mut Transactions, now: Now| all.join(now, &asked);
    match shards::ask(broker, shard_of(id), step.clone()).await? {
        Ok(serial) => return Ok(serial),
        Err(ErrorCode::CONCURRENT_TRANSACTIONS) => await_markers(broker, id).await?,
        Err(_) => {}
    }
    shards::ask_firmly(broker, shard_of(id), step).await?
}
