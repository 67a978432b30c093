//! Transactions as their coordinators see them: ListTransactions and DescribeTransactions.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use futures_util::future::join_all;
use larch_controller::Image;
use larch_coordinator::transactions::{Entry, Phase, Transactions};
use larch_coordinator::{Now, Pattern};
use larch_protocol::wire::describe_transactions_response::{self as described, TopicData};
use larch_protocol::wire::list_transactions_response as listed;
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};

use super::Client;
use super::groups::{Freshness, each_on_its_shard};
use crate::shards;

/// Lists the ids that this broker coordinates. A client asks every broker.
pub async fn list(
    client: Arc<Client>,
    request: ListTransactionsRequest,
    _version: i16,
) -> ListTransactionsResponse {
    let refuse = |code: ErrorCode| message!(ListTransactionsResponse { error_code: code.0 });
    let pattern = request.transactional_id_pattern.as_deref().filter(|it| !it.is_empty());
    let Ok(pattern) = pattern.map(Pattern::new).transpose() else {
        return refuse(ErrorCode::INVALID_REGULAR_EXPRESSION);
    };
    let (wanted, older_than_ms) = (request.state_filters, request.duration_filter);
    let is_wanted = |name: &&str| wanted.is_empty() || wanted.iter().any(|it| **it == **name);
    let states = BTreeSet::from_iter(Phase::NAMES.into_iter().filter(is_wanted));
    let producers = HashSet::<i64>::from_iter(request.producer_id_filters);
    let passes = Arc::new(move |id: &str, it: &Entry, now: Now| {
        let is_old =
            it.phase.is_under_way() && now.wall_ms.saturating_sub(it.since_ms) > older_than_ms;
        states.contains(it.phase.name())
            && (producers.is_empty() || producers.contains(&it.producer.id.to_wire()))
            && (older_than_ms < 0 || is_old)
            && pattern.as_ref().is_none_or(|pattern| pattern.matches(id))
    });
    let ask = |shard| {
        let passes = passes.clone();
        shards::ask(&client.broker, shard, move |all: &mut Transactions, now| {
            let passed = all.store().entries().filter(|(id, it)| passes(id, it, now));
            Vec::from_iter(passed.map(|(id, it)| {
                message!(listed::TransactionState {
                    transactional_id: (**id).into(),
                    producer_id: it.producer.id.to_wire(),
                    transaction_state: it.phase.name().into(),
                })
            }))
        })
    };
    let mut transaction_states = Vec::new();
    for shard in join_all(shards::all().map(ask)).await {
        match shard {
            Ok(listed) => transaction_states.extend(listed),
            Err(ErrorCode::NOT_COORDINATOR) => {}
            Err(code) => return refuse(code),
        }
    }
    let unknown = wanted.into_iter().filter(|it| !Phase::NAMES.contains(&&**it));
    message!(ListTransactionsResponse {
        transaction_states,
        unknown_state_filters: unknown.collect()
    })
}

pub async fn describe(
    client: Arc<Client>,
    request: DescribeTransactionsRequest,
    _version: i16,
) -> DescribeTransactionsResponse {
    let find = |all: &mut Transactions, _, id: &StrBytes| match id.is_empty() {
        true => Err(ErrorCode::INVALID_REQUEST),
        false => all.store().get(id).cloned().ok_or(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND),
    };
    let found =
        each_on_its_shard(&client.broker, Freshness::Any, request.transactional_ids, |id| id, find)
            .await;
    let image = client.broker.image();
    let states = found.into_iter().map(|(transactional_id, entry)| match entry {
        Ok(entry) => message!(described::TransactionState {
            transactional_id,
            transaction_state: entry.phase.name().into(),
            transaction_timeout_ms: entry.timeout_ms as i32,
            transaction_start_time_ms: if entry.phase.is_under_way() { entry.since_ms } else { -1 },
            producer_id: entry.producer.id.to_wire(),
            producer_epoch: entry.producer.epoch.to_wire(),
            topics: topics(&entry, &image),
        }),
        Err(code) => message!(described::TransactionState { transactional_id, error_code: code.0 }),
    });
    message!(DescribeTransactionsResponse { transaction_states: states.collect() })
}

fn topics(entry: &Entry, image: &Image) -> Vec<TopicData> {
    let mut by_name = BTreeMap::<&str, Vec<i32>>::new();
    for partition in &entry.partitions {
        if let Some(topic) = image.topic(partition.topic) {
            by_name.entry(&topic.name).or_default().push(partition.index.to_wire());
        }
    }
    let topic =
        |(name, partitions): (&str, _)| message!(TopicData { topic: name.into(), partitions });
    by_name.into_iter().map(topic).collect()
}
