//! CreateTopics, DeleteTopics and CreatePartitions.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use larch_controller::{
    AtMost, CreatePartitions, CreateTopics, DeleteTopics, Each, NewPartitions, NewTopic, Placement,
    Proposal, Rejection, Topic, TopicRef, topic_config,
};
use larch_protocol::wire::create_partitions_response::CreatePartitionsTopicResult;
use larch_protocol::wire::create_topics_request::CreatableTopic;
use larch_protocol::wire::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use larch_protocol::wire::delete_topics_response::DeletableTopicResult;
use larch_protocol::wire::{
    CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse,
    DeleteTopicsRequest, DeleteTopicsResponse, StrBytes, Uuid,
};
use larch_protocol::{ErrorCode, TopicId, message, topic_name};

use super::{Client, verdict};
use crate::broker::{Broker, CONTROLLER_PATIENCE};
use crate::replica;

/// How to make a change to topics.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub timeout: Duration,
    pub validate_only: bool,
}

impl Plan {
    /// A client that asks not to wait would be told of a timeout, which helps nobody.
    pub(super) fn of(timeout_ms: i32, validate_only: bool) -> Plan {
        let asked = u64::try_from(timeout_ms).ok().filter(|&ms| ms > 0).map(Duration::from_millis);
        Plan { timeout: asked.unwrap_or(CONTROLLER_PATIENCE), validate_only }
    }

    /// Proposes those of `items` that have not been refused already, and gives an outcome for each.
    pub(super) async fn propose_each<I, T, P: Proposal<Output = Each<T>>>(
        self,
        broker: &Broker,
        items: Each<I>,
        propose: impl FnOnce(Vec<I>) -> P,
    ) -> Each<T> {
        let mut accepted = Vec::new();
        let sorted: Each = items.into_iter().map(|item| item.map(|it| accepted.push(it))).collect();
        let outcomes = match accepted.is_empty() {
            // A client with no rights gets this far, and must not make the controller write.
            true => Ok(Vec::new()),
            false if self.validate_only => broker.controller.dry_run(propose(accepted)),
            false => broker.controller.propose(propose(accepted), self.timeout).await,
        };
        let mut outcomes = outcomes.map(Vec::into_iter);
        let mut next = || outcomes.as_mut().map_err(|it| it.clone())?.next().expect("one for each");
        sorted.into_iter().map(|item| item.and_then(|()| next())).collect()
    }

    /// As [`Plan::propose_each`], and waits until this broker's replicas show the change, so that
    /// the client's next request finds it made.
    pub(super) async fn carry_out<I, P: Proposal<Output = Each<Arc<Topic>>>>(
        self,
        broker: &Broker,
        items: Each<I>,
        propose: impl FnOnce(Vec<I>) -> P,
    ) -> Each<Arc<Topic>> {
        let deadline = tokio::time::Instant::now() + self.timeout;
        let outcomes = self.propose_each(broker, items, propose).await;
        let changed: HashSet<_> =
            outcomes.iter().flatten().map(|topic| topic.name.as_str()).collect();
        if !self.validate_only && !changed.is_empty() {
            // The change is made either way, so answer while the client still listens.
            let limit = deadline - self.timeout / 4;
            let settled = replica::settled(broker, |name| changed.contains(name));
            let _in_time_or_not = tokio::time::timeout_at(limit, settled).await;
        }
        outcomes
    }
}

fn within_limit<P>(broker: &Broker, proposal: P) -> AtMost<P> {
    AtMost { proposal, partitions: broker.config.limits.partitions as usize }
}

/// Deleting a coordinator's topic would lose all that it keeps, and growing it would misplace that.
fn refuse_internal(name: &str) -> Result<(), Rejection> {
    match matches!(name, topic_name::OFFSETS | topic_name::TRANSACTIONS) {
        true => Err(Rejection::new(ErrorCode::INVALID_REQUEST, "the topic is the broker's own")),
        false => Ok(()),
    }
}

/// `-1` stands for the broker's default.
pub(super) fn counts(broker: &Broker, partitions: i32, replicas: i16) -> Placement {
    let config = &broker.config;
    Placement::Counts {
        partitions: if partitions == -1 { config.topics.partitions as i32 } else { partitions },
        replication_factor: if replicas == -1 {
            broker.default_replication_factor()
        } else {
            replicas
        },
    }
}

pub(super) async fn create_each(
    broker: &Broker,
    topics: Each<NewTopic>,
    plan: Plan,
) -> Each<Arc<Topic>> {
    let defaults = broker.topic_defaults.clone();
    let propose = |topics| within_limit(broker, CreateTopics { topics, defaults });
    let outcomes = plan.carry_out(broker, topics, propose).await;
    for topic in outcomes.iter().flatten().filter(|_| !plan.validate_only) {
        tracing::info!(topic = topic.name, partitions = topic.partitions.len(), "created a topic");
    }
    outcomes
}

pub async fn create(
    client: Arc<Client>,
    request: CreateTopicsRequest,
    version: i16,
) -> CreateTopicsResponse {
    let (broker, plan) = (&client.broker, Plan::of(request.timeout_ms, request.validate_only));
    let wanted = request.topics.iter().map(|topic| new_topic(broker, topic)).collect();
    let outcomes = create_each(broker, wanted, plan).await;
    let result = |(asked, outcome): (CreatableTopic, Result<Arc<Topic>, _>)| {
        let (error_code, error_message) = verdict(&outcome);
        let mut result =
            message!(CreatableTopicResult { name: asked.name, error_code, error_message });
        if let Some(topic) = outcome.ok().filter(|_| version >= 5) {
            let configs = topic_config::describe(&topic, &broker.topic_defaults).into_iter();
            let config = |it: topic_config::Described| {
                message!(CreatableTopicConfigs {
                    name: it.key.name.into(),
                    value: Some(it.value.into()),
                    read_only: it.read_only,
                    config_source: it.source as i8,
                })
            };
            result.topic_id = if plan.validate_only { Uuid::ZERO } else { topic.id.to_wire() };
            result.num_partitions = topic.partitions.len() as i32;
            result.replication_factor = topic.replication_factor() as i16;
            result.configs = Some(configs.map(config).collect());
        }
        result
    };
    message!(CreateTopicsResponse {
        topics: request.topics.into_iter().zip(outcomes).map(result).collect()
    })
}

fn new_topic(broker: &Broker, asked: &CreatableTopic) -> Result<NewTopic, Rejection> {
    let invalid = |problem| Err(Rejection::new(ErrorCode::INVALID_REQUEST, problem));
    let placement = match (&asked.assignments[..], asked.num_partitions, asked.replication_factor) {
        _ if topic_name::is_internal(&asked.name) => {
            return invalid("the name is kept for the broker's own use");
        }
        ([], partitions, replicas) => counts(broker, partitions, replicas),
        (given, -1, -1) => Placement::Assigned(
            given.iter().map(|it| (it.partition_index, it.broker_ids.clone())).collect(),
        ),
        _ => return invalid("give either an assignment, or partitions and a replication factor"),
    };
    let configs = asked.configs.iter().map(|it| (it.name.to_string(), owned(&it.value))).collect();
    Ok(NewTopic { id: TopicId::random(), name: asked.name.to_string(), placement, configs })
}

pub(super) fn owned(value: &Option<StrBytes>) -> Option<String> {
    value.as_deref().map(str::to_owned)
}

pub async fn delete(
    client: Arc<Client>,
    request: DeleteTopicsRequest,
    _version: i16,
) -> DeleteTopicsResponse {
    let by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::ZERO));
    let asked: Vec<_> =
        by_name.chain(request.topics.into_iter().map(|it| (it.name, it.topic_id))).collect();
    let image = client.broker.image();
    let reference =
        |(name, id): &(Option<StrBytes>, Uuid)| match (owned(name), TopicId::from_wire(*id)) {
            (Some(name), None) => refuse_internal(&name).map(|()| TopicRef::Name(name)),
            (None, Some(id)) => {
                let name = image.topic(id).map_or("", |topic| &topic.name);
                refuse_internal(name).map(|()| TopicRef::Id(id))
            }
            _ => Err(Rejection::new(
                ErrorCode::INVALID_REQUEST,
                "give either a topic's name or its id",
            )),
        };
    let (plan, wanted) =
        (Plan::of(request.timeout_ms, false), asked.iter().map(reference).collect());
    let outcomes = plan.carry_out(&client.broker, wanted, |topics| DeleteTopics { topics }).await;
    outcomes
        .iter()
        .flatten()
        .for_each(|topic| tracing::info!(topic = topic.name, "deleted a topic"));
    let result = |((name, id), outcome): (_, Result<Arc<Topic>, _>)| {
        let (error_code, error_message) = verdict(&outcome);
        let found = |it: Arc<Topic>| (Some(it.name.as_str().into()), it.id.to_wire());
        let (name, topic_id) = outcome.map_or((name, id), found);
        message!(DeletableTopicResult { name, topic_id, error_code, error_message })
    };
    message!(DeleteTopicsResponse {
        responses: asked.into_iter().zip(outcomes).map(result).collect()
    })
}

pub async fn create_partitions(
    client: Arc<Client>,
    request: CreatePartitionsRequest,
    _version: i16,
) -> CreatePartitionsResponse {
    let wanted = request.topics.iter().map(|topic| {
        refuse_internal(&topic.name)?;
        let given = topic.assignments.as_ref();
        let assignments = given.map(|all| all.iter().map(|it| it.broker_ids.clone()).collect());
        Ok(NewPartitions { name: topic.name.to_string(), count: topic.count, assignments })
    });
    let (plan, wanted) = (Plan::of(request.timeout_ms, request.validate_only), wanted.collect());
    let propose = |topics| within_limit(&client.broker, CreatePartitions { topics });
    let outcomes = plan.carry_out(&client.broker, wanted, propose).await;
    let results = request.topics.into_iter().zip(outcomes).map(|(topic, outcome)| {
        let (error_code, error_message) = verdict(&outcome);
        message!(CreatePartitionsTopicResult { name: topic.name, error_code, error_message })
    });
    message!(CreatePartitionsResponse { results: results.collect() })
}
