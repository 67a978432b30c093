//! The checks of the requests that describe topics and the cluster. Brokers' addresses are no
//! secret. A name that may not be described gets the same answer whether or not it exists.

use larch_protocol::acl::CLUSTER_NAME;
use larch_protocol::acl::Operation::{Create, Describe};
use larch_protocol::acl::ResourceType::{Cluster, Topic};
use larch_protocol::wire::metadata_request::MetadataRequestTopic;
use larch_protocol::wire::metadata_response::MetadataResponseTopic;
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};

use super::{Rights, Ruling};
use crate::api::metadata::no_name;

const DENIED: i16 = ErrorCode::TOPIC_AUTHORIZATION_FAILED.0;

pub fn metadata(
    rights: &Rights,
    request: &mut MetadataRequest,
    version: i16,
) -> Ruling<MetadataResponse> {
    let wants_all = request.topics.as_ref().is_none_or(|it| version == 0 && it.is_empty());
    let is_denied = |it: &mut MetadataRequestTopic| {
        let name = it.name.as_deref().filter(|_| it.topic_id.is_zero());
        name.is_some_and(|name| !rights.require(Describe, Topic, name))
    };
    let denied = request.topics.iter_mut().flat_map(|topics| topics.extract_if(.., is_denied));
    let denied =
        denied.map(|it| message!(MetadataResponseTopic { error_code: DENIED, name: it.name }));
    let denied: Vec<_> = denied.collect();
    let wants_none = !wants_all && request.topics.as_ref().is_some_and(Vec::is_empty);

    Ruling::amend(move |rights, response: &mut MetadataResponse| {
        let name = |it: &MetadataResponseTopic| it.name.clone().unwrap_or_default();
        if wants_all {
            response.topics.retain(|it| rights.may_describe(&name(it)));
        } else if wants_none {
            // In version 0 the emptied list has stood for all.
            response.topics.clear();
        }
        for topic in &mut response.topics {
            // It was asked for by id, so only the response can tell which topic it is.
            if topic.error_code == 0 && !rights.require(Describe, Topic, &name(topic)) {
                let (name, topic_id) = (no_name(version), topic.topic_id);
                *topic = message!(MetadataResponseTopic { error_code: DENIED, name, topic_id });
            }
            let name = name(topic);
            rights.narrow(&mut topic.topic_authorized_operations, Topic, &name);
        }
        response.topics.extend(denied);
        rights.narrow_on_cluster(&mut response.cluster_authorized_operations);
    })
}

impl Rights {
    pub fn may_describe(&self, topic: &str) -> bool {
        self.has(Describe, Topic, topic)
    }

    /// Metadata asks this as it creates a topic, since a check could not know which will be missing.
    pub fn may_create(&self, topic: &str) -> bool {
        self.has_on_cluster(Create) || self.require(Create, Topic, topic)
    }

    fn narrow_on_cluster(&self, operations: &mut i32) {
        if *operations > 0 && !self.has_on_cluster(Describe) {
            *operations = 0;
        }
        self.narrow(operations, Cluster, CLUSTER_NAME);
    }
}

pub fn describe_cluster(
    _: &Rights,
    _: &mut DescribeClusterRequest,
    _: i16,
) -> Ruling<DescribeClusterResponse> {
    Ruling::amend(|rights, response: &mut DescribeClusterResponse| {
        rights.narrow_on_cluster(&mut response.cluster_authorized_operations)
    })
}

/// The topics are chosen before they are cut into pages, or a cursor could name a hidden one.
pub fn describe_topic_partitions(
    rights: &Rights,
    request: &mut DescribeTopicPartitionsRequest,
    _version: i16,
) -> Ruling<DescribeTopicPartitionsResponse> {
    use describe_topic_partitions_request::TopicRequest;
    use describe_topic_partitions_response::DescribeTopicPartitionsResponseTopic as Described;
    let DescribeTopicPartitionsRequest { topics, cursor, .. } = request;
    let start = cursor.as_ref().map(|it| it.topic_name.clone()).unwrap_or_default();
    let has_start = |topics: &[TopicRequest]| topics.iter().any(|it| it.name == start);
    let is_sound = topics.is_empty() || has_start(topics);
    let denied = if topics.is_empty() {
        let all = rights.image.topics().filter(|it| rights.may_describe(&it.name));
        topics.extend(all.map(|it| message!(TopicRequest { name: it.name.as_str().into() })));
        Default::default()
    } else {
        rights.withhold(Describe, Topic, topics, |it| &it.name)
    };
    let is_due = |it: &TopicRequest| *it.name >= *start;
    // A cursor must name one of the topics, so one whose topic is hidden moves on to the next.
    if is_sound && !has_start(topics) {
        topics.retain(is_due);
        *cursor = None;
    }
    let refuse = |it: TopicRequest| message!(Described { error_code: DENIED, name: Some(it.name) });
    let denied: Vec<_> = denied.filter(is_due).map(refuse).collect();
    // An empty list would stand for all.
    if topics.is_empty() {
        return Ruling::Refuse(message!(DescribeTopicPartitionsResponse { topics: denied }));
    }
    Ruling::amend(|rights, response: &mut DescribeTopicPartitionsResponse| {
        for topic in &mut response.topics {
            let name = topic.name.as_deref().unwrap_or_default();
            rights.narrow(&mut topic.topic_authorized_operations, Topic, name);
        }
        response.topics.extend(denied);
    })
}
