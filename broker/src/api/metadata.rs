//! Metadata, and the topics that it creates on first use.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use larch_controller::{Image, NewTopic, Topic};
use larch_protocol::wire::metadata_request::MetadataRequestTopic;
use larch_protocol::wire::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use larch_protocol::wire::{MetadataRequest, MetadataResponse, StrBytes};
use larch_protocol::{ErrorCode, NodeId, TopicId, message, topic_name};

use super::cluster::{CLUSTER_OPERATIONS, Reachable};
use super::{Client, topics};
use crate::broker::CONTROLLER_PATIENCE;
use crate::replica;

/// Every ACL operation that applies to a topic, as a bit for each: Read, Write, Create, Delete,
/// Alter, Describe, DescribeConfigs and AlterConfigs.
const TOPIC_OPERATIONS: i32 = 0b1101_1111_1000;

pub async fn metadata(
    client: Arc<Client>,
    request: MetadataRequest,
    version: i16,
) -> MetadataResponse {
    let broker = &client.broker;
    // Version 0 has no null, so there an empty list means all.
    let mut wanted = request.topics.filter(|topics| version > 0 || !topics.is_empty());
    let mut failures = HashMap::new();
    if let Some(wanted) = &mut wanted {
        let mut seen = HashSet::new();
        // An id overrules the name beside it.
        let name = |it: &MetadataRequestTopic| it.name.clone().filter(|_| it.topic_id.is_zero());
        wanted.retain(|topic| seen.insert((name(topic), topic.topic_id)));
        if request.allow_auto_topic_creation && broker.config.topics.auto_create {
            failures = create_missing(&client, wanted).await;
        }
    }

    let image = broker.image();
    let mut topics: Vec<_> = match wanted {
        Some(wanted) => {
            wanted.into_iter().map(|it| look_up(&client, &image, it, &failures, version)).collect()
        }
        None => {
            let mut all: Vec<_> = image.topics().collect();
            all.sort_by_key(|topic| &topic.name);
            all.into_iter().map(|topic| describe(&client, &image, topic)).collect()
        }
    };
    if request.include_topic_authorized_operations {
        topics.iter_mut().for_each(|topic| topic.topic_authorized_operations = TOPIC_OPERATIONS);
    }
    let brokers = client.brokers(&image).filter(|it| !it.fenced);
    let brokers = brokers.map(|Reachable { id: node_id, at, rack, .. }| {
        message!(MetadataResponseBroker {
            node_id,
            host: at.host.as_str().into(),
            port: at.port.into(),
            rack
        })
    });
    let mut response = message!(MetadataResponse {
        brokers: brokers.collect(),
        cluster_id: Some(image.cluster_id().to_string().into()),
        controller_id: broker.node().to_wire(),
        topics,
    });
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    response
}

/// Returns the code for each topic that could not be created.
async fn create_missing(
    client: &Client,
    wanted: &[MetadataRequestTopic],
) -> HashMap<String, ErrorCode> {
    let (broker, rights) = (&client.broker, client.rights());
    let image = broker.image();
    let names =
        wanted.iter().filter(|it| it.topic_id.is_zero()).filter_map(|it| it.name.as_deref());
    let (missing, denied): (Vec<_>, Vec<_>) = names
        .filter(|name| image.topic_named(name).is_none() && !topic_name::is_internal(name))
        .partition(|name| rights.as_ref().is_none_or(|rights| rights.may_create(name)));
    let denied =
        denied.into_iter().map(|it| (it.to_owned(), ErrorCode::TOPIC_AUTHORIZATION_FAILED));
    let new = |name: &&str| NewTopic {
        id: TopicId::random(),
        name: name.to_string(),
        placement: topics::counts(broker, -1, -1),
        configs: Vec::new(),
    };
    let plan = topics::Plan { timeout: CONTROLLER_PATIENCE, validate_only: false };
    let created =
        topics::create_each(broker, missing.iter().map(new).map(Ok).collect(), plan).await;
    let failure = |(name, outcome): (&str, Result<_, larch_controller::Rejection>)| {
        let code = outcome.err()?.code;
        // The default follows the voters, whose brokers may be a moment from registering.
        let is_early = code == ErrorCode::INVALID_REPLICATION_FACTOR
            && broker.config.topics.replication_factor.is_none();
        let retry = code.is_retriable() || code == ErrorCode::TOPIC_ALREADY_EXISTS || is_early;
        Some((name.to_owned(), if retry { ErrorCode::LEADER_NOT_AVAILABLE } else { code }))
    };
    missing.into_iter().zip(created).filter_map(failure).chain(denied).collect()
}

fn look_up(
    client: &Client,
    image: &Image,
    wanted: MetadataRequestTopic,
    failures: &HashMap<String, ErrorCode>,
    version: i16,
) -> MetadataResponseTopic {
    let MetadataRequestTopic { topic_id, name, .. } = wanted;
    let found = match (TopicId::from_wire(topic_id), name.as_deref()) {
        (Some(id), _) => image.topic(id).ok_or(ErrorCode::UNKNOWN_TOPIC_ID),
        (None, None) => Err(ErrorCode::INVALID_REQUEST),
        (None, Some(name)) => {
            image.topic_named(name).ok_or_else(|| match topic_name::check(name) {
                Ok(()) => {
                    failures.get(name).copied().unwrap_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
                }
                Err(_) => ErrorCode::INVALID_TOPIC_EXCEPTION,
            })
        }
    };
    match found {
        Ok(topic) => describe(client, image, topic),
        Err(code) => {
            let name = name.or(no_name(version));
            message!(MetadataResponseTopic { error_code: code.0, name, topic_id })
        }
    }
}

/// Only from version 12 on can a name be null.
pub(super) fn no_name(version: i16) -> Option<StrBytes> {
    (version < 12).then(StrBytes::default)
}

fn describe(client: &Client, image: &Image, topic: &Topic) -> MetadataResponseTopic {
    let broker = &*client.broker;
    let listens =
        |node| image.broker(node).is_some_and(|it| it.listener(&client.caller.listener).is_some());
    let partitions = topic.partitions_with_ids().map(|(id, partition)| {
        // The broker knows of its own disk's failure before the metadata does.
        let lost = |node| node == broker.node() && replica::is_lost(broker, id, partition);
        let offline = partition.replicas.iter().filter(|it| image.is_offline(it) || lost(it.node));
        let leader = match broker.named_leader(id, partition) {
            Some(leader) if listens(leader) => Ok(leader),
            Some(_) => Err(ErrorCode::LISTENER_NOT_FOUND),
            None => Err(ErrorCode::LEADER_NOT_AVAILABLE),
        };
        message!(MetadataResponsePartition {
            error_code: leader.err().unwrap_or(ErrorCode::NONE).0,
            partition_index: id.index.to_wire(),
            leader_id: NodeId::option_to_wire(leader.ok()),
            leader_epoch: partition.leader_epoch.to_wire(),
            replica_nodes: partition.replicas.iter().map(|it| it.node.to_wire()).collect(),
            isr_nodes: partition.isr.iter().map(|node| node.to_wire()).collect(),
            offline_replicas: offline.map(|it| it.node.to_wire()).collect(),
        })
    });
    message!(MetadataResponseTopic {
        name: Some(topic.name.as_str().into()),
        topic_id: topic.id.to_wire(),
        is_internal: topic.is_internal(),
        partitions: partitions.collect(),
    })
}
