//! Aborts what is open in a partition, and known to no coordinator. That takes lost records, as
//! after an unclean election, or offsets that a group took after their transaction's marker.
//!
//! Invariant: nothing is aborted unless every shard has answered, after it was seen to be open.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use larch_coordinator::groups::{Groups, Within};
use larch_coordinator::transactions::Transactions;
use larch_protocol::batch::{Marker, Outcome};
use larch_protocol::{ErrorCode, PartitionId, ProducerEpoch, ProducerId, now_ms};
use larch_storage::log::OpenTransaction;
use tokio::time::timeout;

use super::exchange::{self, Question};
use super::markers;
use crate::broker::Broker;
use crate::replica::Replica;
use crate::shards::{self, Machine};

/// Clients' usual timeout. Few transactions are older, so few rounds have anything to ask.
const INTERVAL_MAX: Duration = Duration::from_secs(60);

type Suspects = BTreeSet<(ProducerId, PartitionId)>;

pub async fn sweep(broker: Arc<Broker>) {
    let interval = broker.config.transactions.settings().timeout_max.min(INTERVAL_MAX);
    loop {
        tokio::time::sleep(interval).await;
        let before_ms = now_ms() - interval.as_millis() as i64;
        let _or_next_time = timeout(INTERVAL_MAX, round(&broker, before_ms)).await;
    }
}

/// How long the oldest transaction has been open, in the partitions that this broker leads.
pub fn oldest_open_seconds(broker: &Broker) -> u64 {
    let since_ms = open_here(broker).into_iter().map(|(_, it)| it.since_ms).min();
    since_ms.map_or(0, |it| now_ms().saturating_sub(it).max(0) as u64 / 1000)
}

async fn round(broker: &Broker, before_ms: i64) -> Result<(), ErrorCode> {
    let mut records = open_here(broker);
    records.retain(|(_, it)| it.since_ms < before_ms);
    let offsets = waiting_here(broker, before_ms).await;
    let of_records = records.iter().map(|(replica, it)| (it.producer, replica.log.name().id));
    let of_offsets = offsets.iter().map(|&(id, it)| (it.producer, id));
    let strays = unclaimed(broker, of_records.chain(of_offsets).collect()).await?;

    records.retain(|(replica, it)| strays.contains(&(it.producer, replica.log.name().id)));
    let abort = |(replica, open): (Arc<Replica>, OpenTransaction)| async move {
        let name = replica.log.name().clone();
        if markers::abort_open(broker, replica, open).await.is_ok() {
            tracing::warn!(
                partition = format!("{}:{}", name.topic, name.id.index),
                producer = open.producer.0,
                first_offset = open.first.0,
                "aborted a transaction that no coordinator knows"
            );
        }
    };
    let offsets = offsets.into_iter().filter(|&(id, it)| strays.contains(&(it.producer, id)));
    let settle = |(id, Within { producer, serial })| {
        let (epoch, outcome) = (ProducerEpoch::default(), Outcome::Abort);
        markers::write(broker, id, Marker { producer, epoch, outcome, serial })
    };
    let _or_next_time =
        tokio::join!(join_all(records.into_iter().map(abort)), join_all(offsets.map(settle)));
    Ok(())
}

fn open_here(broker: &Broker) -> Vec<(Arc<Replica>, OpenTransaction)> {
    let mut all = Vec::new();
    for replica in broker.replicas.all() {
        let open = replica.log.open_transactions();
        if !open.is_empty() && replica.epoch().is_some() {
            all.extend(open.into_iter().map(|it| (replica.clone(), it)));
        }
    }
    all
}

async fn waiting_here(broker: &Broker, before_ms: i64) -> Vec<(PartitionId, Within)> {
    let Some(topic) = broker.image().topic_named(Groups::TOPIC).map(|it| it.id) else {
        return Vec::new();
    };
    let ask = |index| async move {
        let read = move |groups: &mut Groups, _| groups.unsettled_since(before_ms);
        let waiting = shards::ask(broker, index, read).await.unwrap_or_default();
        waiting.into_iter().map(move |it| (PartitionId { topic, index }, it))
    };
    join_all(shards::all().map(ask)).await.into_iter().flatten().collect()
}

async fn unclaimed(broker: &Broker, mut suspects: Suspects) -> Result<Suspects, ErrorCode> {
    if suspects.is_empty() {
        return Ok(suspects);
    }
    let away = ErrorCode::COORDINATOR_NOT_AVAILABLE;
    let leaders = shards::find(broker, Transactions::TOPIC).await.or(Err(away))?;
    let ask = |shard: larch_protocol::PartitionIndex| {
        let leader = leaders.get(shard.0 as usize).copied().flatten();
        let question = Question::Claim(shard, suspects.clone());
        async move { exchange::ask(broker, leader.ok_or(away)?, question).await? }
    };
    let claims: Result<Vec<Suspects>, ErrorCode> = try_join_all(shards::all().map(ask)).await;
    claims?.iter().flatten().for_each(|it| _ = suspects.remove(it));
    Ok(suspects)
}
