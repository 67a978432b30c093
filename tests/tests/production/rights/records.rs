//! Writing and reading with some rights.

use larch_protocol::acl::Operation::*;
use larch_protocol::acl::ResourceType::{Cluster, Topic, TransactionalId};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::Broker;
use larch_tests::raw::transactor::{Style, Transactor};
use larch_tests::raw::{batch, records_in, request};

use super::members::Group;
use super::site::*;
use super::support::*;

fn produce_to(topics: &[&str]) -> ProduceRequest {
    let mut request = request::produce("", []);
    let data = |name: &&str| request::produce(name, [(0, batch(["new"]))]).topic_data;
    request.topic_data = topics.iter().flat_map(data).collect();
    request
}

#[test]
fn a_request_for_allowed_and_denied_topics_is_served_in_part() {
    let (larch, mut ann) = start();
    create_topics(&larch, &["closed", "open"]);
    give(&larch, &[allow(Read, Topic, "open"), allow(Write, Topic, "open")]);
    let (names, mut root) = (["closed", "open", "absent"], larch.connect());

    let reply = ann.call(&produce_to(&names), 11);
    let code = |name: &str| {
        let topic = reply.responses.iter().find(|it| *it.name == *name).unwrap();
        ErrorCode(topic.partition_responses[0].error_code)
    };
    assert_eq!(names.map(code), [TOPIC_DENIED, OK, TOPIC_DENIED]);

    let mut fetch = request::fetch("", []);
    fetch.topics = names.iter().flat_map(|name| request::fetch(name, [(0, 0)]).topics).collect();
    let reply = ann.call(&fetch, 12);
    let found = reply.responses.iter().map(|topic| &topic.partitions[0]).map(|it| {
        (
            ErrorCode(it.error_code),
            it.high_watermark,
            records_in(it.records.as_ref().unwrap()).len(),
        )
    });
    assert_eq!(Vec::from_iter(found), [(TOPIC_DENIED, -1, 0), (OK, 2, 2), (TOPIC_DENIED, -1, 0)]);

    // Closing the connection is the only way to tell a client that expects no reply.
    let mut unanswered = produce_to(&names);
    unanswered.acks = 0;
    ann.send_unanswered(&unanswered, 11);
    assert_eq!(ann.wait_closed(), b"");
    assert_eq!(root.produce("open", 0, batch(["last"])), Ok(3));
    assert_eq!(root.read_values("closed", 0), ["closed"]);
}

#[test]
fn a_fetch_session_hears_of_a_right_that_is_taken_away_and_given_back() {
    let (larch, mut ann) = start();
    create_topics(&larch, &["t"]);
    give(&larch, &[allow(Read, Topic, "t")]);
    let mut first = request::fetch("t", [(0, 1)]);
    first.session_epoch = 0;
    let session_id = ann.call(&first, 12).session_id;
    assert_ne!(session_id, 0);
    let mut epochs = 1..;
    let mut go_on = || {
        let (session_epoch, max_bytes) = (epochs.next().unwrap(), first.max_bytes);
        let reply = ann.call(&message!(FetchRequest { session_id, session_epoch, max_bytes }), 12);
        assert_eq!(reply.error_code, 0);
        let found = &reply.responses.first()?.partitions[0];
        Some((ErrorCode(found.error_code), records_in(found.records.as_ref().unwrap()).len()))
    };
    assert_eq!(go_on(), None);
    give(&larch, &[]);
    assert_eq!(go_on(), Some((TOPIC_DENIED, 0)));
    larch.connect().produce("t", 0, batch(["later"])).unwrap();
    assert_eq!(go_on(), Some((TOPIC_DENIED, 0)));
    give(&larch, &[allow(Read, Topic, "t")]);
    assert_eq!(go_on(), Some((OK, 1)));
}

#[test]
fn a_waiting_fetch_gets_no_record_that_was_written_after_its_right_was_taken() {
    let (larch, mut ann) = start();
    create_topics(&larch, &["t"]);
    give(&larch, &[allow(Read, Topic, "t")]);
    let mut fetch = request::fetch("t", [(0, 1)]);
    fetch.max_wait_ms = FOREVER_MS;
    ann.send(&fetch, 12);
    wait_metric(&larch, "larch_waiting_fetches", 1);
    give(&larch, &[]);
    larch.connect().produce("t", 0, batch(["later"])).unwrap();
    let found = ann.receive::<FetchRequest>().responses.remove(0).partitions.remove(0);
    assert_eq!((ErrorCode(found.error_code), found.records.unwrap().len()), (TOPIC_DENIED, 0));
}

#[test]
fn producer_ids_and_transactional_ids_have_rights_of_their_own() {
    let (larch, mut ann) = start();
    create_topics(&larch, &["t"]);
    give(&larch, &[allow(IdempotentWrite, Cluster, "")]);
    assert_eq!(ann.call(&init_producer_id(), 4).error_code, 0);
    give(&larch, &[allow(Write, Topic, "t"), deny(Write, Topic, "*")]);
    assert_eq!(ann.call(&init_producer_id(), 4).error_code, CLUSTER_DENIED.0);

    Transactor::start(&larch, "x", Style::Old);
    let mut with_an_id = |acls: &[_]| {
        give(&larch, acls);
        let (mut init, mut produce) = (init_producer_id(), produce_to(&["t"]));
        (init.transactional_id, produce.transactional_id) = (Some("x".into()), Some("x".into()));
        let find = message!(FindCoordinatorRequest { key: "x".into(), key_type: 1 });
        let codes = [ann.call(&find, 3).error_code, ann.call(&init, 4).error_code];
        (codes.map(ErrorCode), produced(&ann.call(&produce, 11)).0)
    };
    let denied = ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED;
    assert_eq!(with_an_id(&[allow(Write, Topic, "t")]), ([denied; 2], denied));
    let both = [allow(Write, Topic, "t"), allow(Write, TransactionalId, "x")];
    assert_eq!(with_an_id(&both), ([OK; 2], OK));
}

#[test]
fn no_right_lets_a_client_write_to_the_offsets_topic_or_make_it_lose_commits() {
    let (larch, mut ann) = start();
    let (_group, offsets) = (Group::new(&larch, "t", 1), "__consumer_offsets");
    give(&larch, &[allow(All, Topic, "*")]);
    assert_eq!(ann.produce(offsets, 0, batch(["a"])), Err(ErrorCode::INVALID_TOPIC_EXCEPTION));
    let mut edit = |name, operation, value| {
        ann.call(&alter_config(offsets, name, operation, value), 1).responses[0].error_code
    };
    let refused = ErrorCode::INVALID_REQUEST.0;
    assert_eq!(edit("cleanup.policy", SET, Some("delete")), refused);
    assert_eq!(edit("cleanup.policy", DELETE, None), refused);
    assert_eq!(edit("delete.retention.ms", SET, Some("0")), refused);
    assert_eq!(edit("segment.ms", SET, Some("3600000")), 0);
    let replaced = ann.call(&replace_configs(offsets, &[("segment.ms", "3600000")]), 2);
    assert_eq!(replaced.responses[0].error_code, refused);
    assert_eq!(config(&mut ann, offsets, "cleanup.policy").0, "compact");
}
