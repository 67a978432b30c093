//! Finding, making and deleting topics with some rights.

use larch_protocol::acl::Operation::*;
use larch_protocol::acl::ResourceType::{Cluster, Topic};
use larch_protocol::wire::describe_topic_partitions_request::{Cursor, TopicRequest};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, TopicId, message};
use larch_tests::Broker;
use larch_tests::raw::request;

use super::site::*;
use super::support::*;

const UNKNOWN: ErrorCode = ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;

#[test]
fn only_who_may_describe_a_topic_learns_whether_it_exists() {
    let (larch, mut ann) = start();
    create_topics(&larch, &["hidden", "shown"]);
    give(&larch, &["shown", "shown-absent"].map(|name| allow(Describe, Topic, name)));
    let names = ["hidden", "hidden-absent", "shown", "shown-absent"];
    assert_eq!(topic_names(&mut ann), ["shown"]);

    let reply = ann.call(&request::metadata(&names, false), 12);
    let found = |name| reply.topics.iter().find(|it| it.name.as_deref() == Some(name)).unwrap();
    let codes = names.map(|name| ErrorCode(found(name).error_code));
    assert_eq!(codes, [TOPIC_DENIED, TOPIC_DENIED, OK, UNKNOWN]);
    let mut renamed = found("hidden").clone();
    renamed.name = Some("hidden-absent".into());
    assert_eq!(renamed, *found("hidden-absent"));

    let delete = |name| ErrorCode(ann.call(&delete_topics(name, 6), 6).responses[0].error_code);
    assert_eq!(names.map(delete), [TOPIC_DENIED, TOPIC_DENIED, TOPIC_DENIED, UNKNOWN]);

    let id = |name| describe(&mut larch.connect(), name).topic_id;
    let ids = [id("hidden"), id("shown"), TopicId::random().to_wire()];
    let mut delete_by_id = |topic_id| {
        let topics =
            vec![message!(delete_topics_request::DeleteTopicState { name: None, topic_id })];
        let result = ann.call(&message!(DeleteTopicsRequest { topics }), 6).responses.remove(0);
        (ErrorCode(result.error_code), result.name)
    };
    let (shown, unknown) = (Some("shown".into()), (ErrorCode::UNKNOWN_TOPIC_ID, None));
    let expected = [(TOPIC_DENIED, None), (TOPIC_DENIED, shown.clone()), unknown];
    assert_eq!(ids.map(&mut delete_by_id), expected);
    give(&larch, &[allow(Delete, Topic, "shown")]);
    assert_eq!(delete_by_id(ids[1]), (OK, shown));
    give(&larch, &[allow(Delete, Cluster, "")]);
    assert_eq!(delete_by_id(ids[0]).0, OK);
}

#[test]
fn creating_needs_create_on_the_topic_or_the_cluster_and_shows_configs_only_to_their_readers() {
    let (larch, mut ann) = start();
    let mut on_first_use = |name: &str, more: &[_]| {
        give(&larch, &[&[allow(Write, Topic, name)], more].concat());
        ErrorCode(ann.call(&request::metadata(&[name], true), 12).topics[0].error_code)
    };
    assert_eq!(on_first_use("a", &[]), TOPIC_DENIED);
    assert_eq!(on_first_use("b", &[allow(Create, Topic, "b")]), OK);
    assert_eq!(on_first_use("c", &[allow(Create, Cluster, "")]), OK);

    let creator = |name| allow(Create, Topic, name);
    give(&larch, &[creator("e"), creator("f"), allow(DescribeConfigs, Topic, "f")]);
    let (names, mut request) = (["d", "e", "f"], request::create_topic("", 1, &[]));
    request.topics =
        names.iter().flat_map(|name| request::create_topic(name, 1, &[]).topics).collect();
    let reply = ann.call(&request, 7);
    let told = names.map(|name| {
        let it = reply.topics.iter().find(|it| *it.name == *name).unwrap();
        let has_configs = it.configs.as_ref().is_some_and(|configs| !configs.is_empty());
        (ErrorCode(it.error_code), ErrorCode(it.topic_config_error_code), has_configs)
    });
    assert_eq!(told, [(TOPIC_DENIED, OK, false), (OK, TOPIC_DENIED, false), (OK, OK, true)]);
    assert_eq!(topic_names(&mut larch.connect()), ["b", "c", "e", "f"]);

    let mut both = describe_configs(TOPIC, "e");
    both.resources.extend(describe_configs(TOPIC, "f").resources);
    let results = ann.call(&both, 4).results;
    let told = results
        .iter()
        .map(|it| (&*it.resource_name, ErrorCode(it.error_code), it.configs.is_empty()));
    assert_eq!(Vec::from_iter(told), [("f", OK, false), ("e", TOPIC_DENIED, true)]);
}

#[test]
fn pages_of_partitions_and_their_cursors_pass_over_hidden_topics() {
    let (larch, mut ann) = start();
    create_topics(&larch, &["a", "b", "c", "d"]);
    give(&larch, &["a", "c"].map(|name| allow(Describe, Topic, name)));
    let mut page = |names: &[&str], from: Option<&str>| {
        let request = message!(DescribeTopicPartitionsRequest {
            topics: names
                .iter()
                .map(|&name| message!(TopicRequest { name: name.into() }))
                .collect(),
            cursor: from.map(|name| message!(Cursor { topic_name: name.into() })),
            response_partition_limit: 1,
        });
        let reply = ann.call(&request, 0);
        let topics = reply
            .topics
            .iter()
            .map(|it| format!("{}:{:?}", it.name.as_deref().unwrap(), ErrorCode(it.error_code)));
        let next = reply.next_cursor.iter().map(|it| format!("next:{}", it.topic_name));
        Vec::from_iter(topics.chain(next)).join(" ")
    };
    assert_eq!(page(&[], None), "a:NONE next:c");
    assert_eq!(page(&[], Some("b")), "c:NONE");
    assert_eq!(page(&[], Some("c")), "c:NONE");
    assert_eq!(page(&[], Some("d")), "");
    assert_eq!(page(&["a", "b", "c"], Some("b")), "c:NONE b:TOPIC_AUTHORIZATION_FAILED");
    assert_eq!(page(&["a", "b", "c"], Some("c")), "c:NONE");
    assert_eq!(page(&["a"], Some("c")), "a:INVALID_REQUEST");
}
