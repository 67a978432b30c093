//! The checks of the requests that create, delete and grow topics.

use larch_protocol::acl::Operation::{Alter, Create, Delete, DescribeConfigs};
use larch_protocol::acl::ResourceType::Topic;
use larch_protocol::wire::delete_topics_response::DeletableTopicResult;
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, TopicId, message};

use super::{Rights, Ruling, lacking};

const DENIED: ErrorCode = ErrorCode::TOPIC_AUTHORIZATION_FAILED;

pub fn create(
    rights: &Rights,
    request: &mut CreateTopicsRequest,
    version: i16,
) -> Ruling<CreateTopicsResponse> {
    use create_topics_response::CreatableTopicResult;
    let denied = request.topics.extract_if(.., |it| !rights.may_create(&it.name)).map(|it| {
        let error_message = lacking(Create, "the topic or the cluster");
        message!(CreatableTopicResult { name: it.name, error_code: DENIED.0, error_message })
    });
    let denied: Vec<_> = denied.collect();
    Ruling::amend(move |rights, response: &mut CreateTopicsResponse| {
        for topic in response.topics.iter_mut().filter(|it| it.error_code == 0 && version >= 5) {
            if !rights.has(DescribeConfigs, Topic, &topic.name) {
                *topic = message!(CreatableTopicResult {
                    name: topic.name.clone(),
                    topic_id: topic.topic_id,
                    error_message: None,
                    topic_config_error_code: DENIED.0,
                });
            }
        }
        response.topics.extend(denied);
    })
}

pub fn delete(
    rights: &Rights,
    request: &mut DeleteTopicsRequest,
    _version: i16,
) -> Ruling<DeleteTopicsResponse> {
    if rights.has_on_cluster(Delete) {
        return Ruling::Allow;
    }
    let mut answers = Vec::new();
    let mut passes = |name, id| {
        let refusal = refuse_deletion(rights, name, id);
        refusal.map(|it| answers.push(it)).is_none()
    };
    request.topic_names.retain(|name| passes(Some(name.clone()), Uuid::ZERO));
    request.topics.retain(|it| passes(it.name.clone(), it.topic_id));
    Ruling::adding(answers, |it| &mut it.responses)
}

/// Only who may describe a topic learns whether it exists, or which name an id stands for.
fn refuse_deletion(
    rights: &Rights,
    asked: Option<StrBytes>,
    topic_id: Uuid,
) -> Option<DeletableTopicResult> {
    let refusal = |name, code: ErrorCode| {
        let error_message = lacking(Delete, "the topic").filter(|_| code == DENIED);
        Some(message!(DeletableTopicResult { name, topic_id, error_code: code.0, error_message }))
    };
    let name = match TopicId::from_wire(topic_id).map(|id| rights.image.topic(id)) {
        Some(Some(topic)) => topic.name.as_str().into(),
        // The controller may know the id already, and would delete a topic that nobody checked.
        Some(None) => return refusal(asked, ErrorCode::UNKNOWN_TOPIC_ID),
        None => asked.clone().unwrap_or_default(),
    };
    match (rights.require(Delete, Topic, &name), rights.may_describe(&name)) {
        (true, true) => None,
        (_, false) => refusal(asked, DENIED),
        _ if rights.image.topic_named(&name).is_some() => refusal(Some(name), DENIED),
        _ => refusal(asked, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
    }
}

pub fn create_partitions(
    rights: &Rights,
    request: &mut CreatePartitionsRequest,
    _version: i16,
) -> Ruling<CreatePartitionsResponse> {
    use create_partitions_response::CreatePartitionsTopicResult;
    let answers = rights.withhold(Alter, Topic, &mut request.topics, |it| &it.name).map(|it| {
        let error_message = lacking(Alter, "the topic");
        message!(CreatePartitionsTopicResult { name: it.name, error_code: DENIED.0, error_message })
    });
    Ruling::adding(answers, |it| &mut it.results)
}
