//! The consumer protocol (KIP-848).

use larch_protocol::ErrorCode;
use larch_protocol::wire::*;
use larch_tests::{Broker, wait_until};

use super::support::*;
use crate::support::create_partitions;

on_both!(
    a_partition_passes_to_a_new_member_only_once_its_owner_has_let_go,
    the_range_assignor_gives_each_member_a_run,
    a_pattern_takes_the_topics_that_it_matches_in_full,
    members_get_topics_and_partitions_that_appear_later,
    a_static_member_keeps_its_partitions_while_it_is_away,
    a_bad_heartbeat_is_refused_and_changes_nothing,
    an_old_epoch_may_commit_only_what_the_member_has_owned_since,
);

/// Two members that share four partitions.
fn pair(group: Group) -> [Consumer; 2] {
    let [mut first, mut second] = ["first", "second"].map(|id| group.consumer(id));
    first.wait_owning(4);
    second.wait_owning(0);
    first.wait_owning(2);
    first.wait_owning(2);
    second.wait_owning(2);
    [first, second]
}

fn a_partition_passes_to_a_new_member_only_once_its_owner_has_let_go(
    broker: &dyn Broker,
    name: &str,
) {
    let group = Group::new(broker, name, 4);
    let [mut first, mut second] = ["first", "second"].map(|id| group.consumer(id));
    first.wait_owning(4);
    let epoch = first.epoch();
    second.wait_owning(0);
    first.wait_owning(2);
    // It has been told, and has not yet said that it has obeyed.
    assert_eq!(
        (second.heartbeat(), second.owned(), first.epoch()),
        (ErrorCode::NONE, vec![], epoch)
    );
    assert_eq!(group.standing(), "consumer Reconciling");

    first.wait_owning(2);
    second.wait_owning(2);
    assert_eq!(sorted([first.owned(), second.owned()].concat()), [0, 1, 2, 3]);
    assert!(first.epoch() > epoch && first.epoch() == second.epoch());
    assert_eq!(group.standing(), "consumer Stable");

    assert_eq!(first.heartbeat_at(-1), ErrorCode::NONE);
    second.wait_owning(4);
    assert_eq!(first.heartbeat(), ErrorCode::UNKNOWN_MEMBER_ID);
    assert_eq!(group.delete(2), ErrorCode::NON_EMPTY_GROUP);
    assert_eq!([second.heartbeat_at(-1), group.delete(2)], [ErrorCode::NONE; 2]);
}

fn the_range_assignor_gives_each_member_a_run(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 5);
    let mut members = ["a", "b"].map(|id| group.consumer(id));
    wait_until("the ranges", || {
        for member in &mut members {
            member.request.server_assignor = Some("range".into());
            assert_eq!(member.heartbeat(), ErrorCode::NONE);
        }
        members.each_ref().map(Consumer::owned) == [vec![0, 1, 2], vec![3, 4]]
    });
    assert_eq!(&*group.describe_consumer(1).assignor_name, "range");
}

fn a_pattern_takes_the_topics_that_it_matches_in_full(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    broker.connect().create_topic(&format!("{name}-7"), 2, &[]);
    broker.connect().create_topic(&format!("{name}-7x"), 4, &[]);
    let mut member = group.consumer("one");
    member.request.subscribed_topic_names = None;
    member.request.subscribed_topic_regex = Some(format!(r"(none)|{name}-\d+").into());
    member.wait_owning(2);
    member.request.subscribed_topic_names = Some(vec![group.id()]);
    member.wait_owning(3);
    member.request.subscribed_topic_regex = Some("".into());
    member.wait_owning(1);
}

fn members_get_topics_and_partitions_that_appear_later(broker: &dyn Broker, name: &str) {
    let (group, mut connection) = (Group { broker, name }.served(), broker.connect());
    let mut member = group.consumer("one");
    member.wait_owning(0);
    connection.create_topic(name, 1, &[]);
    member.wait_owning(1);
    assert_eq!(connection.call(&create_partitions(name, 3), 3).results[0].error_code, 0);
    member.wait_owning(3);
    crate::support::delete_topic(&mut connection, name, 6);
    member.wait_owning(0);
}

fn a_static_member_keeps_its_partitions_while_it_is_away(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 2);
    let [mut old, mut new] = ["old", "new"].map(|id| group.consumer(id));
    (old.request.instance_id, new.request.instance_id) = (Some("host".into()), Some("host".into()));
    old.wait_owning(2);
    assert_eq!(new.heartbeat(), ErrorCode::UNRELEASED_INSTANCE_ID);
    assert_eq!([old.heartbeat_at(-2), new.heartbeat()], [ErrorCode::NONE; 2]);
    assert_eq!((new.owned(), new.epoch()), (vec![0, 1], old.epoch()));
    assert_eq!(old.heartbeat(), ErrorCode::FENCED_INSTANCE_ID);
}

fn a_bad_heartbeat_is_refused_and_changes_nothing(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    assert_eq!(group.consumer("early").heartbeat_at(3), ErrorCode::GROUP_ID_NOT_FOUND);
    let mut member = group.consumer("one");
    member.wait_owning(1);
    let before = group.describe_consumer(1);
    type Spoil = fn(&mut ConsumerGroupHeartbeatRequest);
    let cases: [(Spoil, ErrorCode); 11] = [
        (|it| it.group_id = "".into(), ErrorCode::INVALID_REQUEST),
        (|it| it.member_id = "".into(), ErrorCode::INVALID_REQUEST),
        (|it| it.instance_id = Some("".into()), ErrorCode::INVALID_REQUEST),
        (|it| it.rebalance_timeout_ms = -1, ErrorCode::INVALID_REQUEST),
        (|it| it.topic_partitions = None, ErrorCode::INVALID_REQUEST),
        (|it| it.subscribed_topic_names = None, ErrorCode::INVALID_REQUEST),
        (|it| it.member_epoch = -2, ErrorCode::INVALID_REQUEST),
        (|it| it.member_epoch = -3, ErrorCode::INVALID_REQUEST),
        (|it| it.member_epoch = 1, ErrorCode::UNKNOWN_MEMBER_ID),
        (|it| it.server_assignor = Some("best".into()), ErrorCode::UNSUPPORTED_ASSIGNOR),
        (
            |it| it.subscribed_topic_regex = Some("a)(b".into()),
            ErrorCode::INVALID_REGULAR_EXPRESSION,
        ),
    ];
    for (spoil, code) in cases {
        let mut other = group.consumer("other");
        spoil(&mut other.request);
        assert_eq!(other.heartbeat(), code, "{:?}", other.request);
    }
    assert_eq!(member.heartbeat_at(member.epoch() + 1), ErrorCode::FENCED_MEMBER_EPOCH);
    assert_eq!(group.describe_consumer(1), before);
}

fn an_old_epoch_may_commit_only_what_the_member_has_owned_since(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 4);
    let [first, second] = pair(group);
    let (epoch, kept, given) = (first.epoch(), first.owned()[0], second.owned()[0]);
    assert_eq!(group.commit_as("second", epoch, given, 7), ErrorCode::NONE);
    assert_eq!(group.commit_as("first", epoch - 1, kept, 7), ErrorCode::NONE);
    assert_eq!(group.commit_as("first", epoch - 1, given, 1), ErrorCode::STALE_MEMBER_EPOCH);
    assert_eq!(group.commit_as("first", epoch + 1, kept, 1), ErrorCode::STALE_MEMBER_EPOCH);
    assert_eq!(group.commit_as("nobody", epoch, kept, 1), ErrorCode::UNKNOWN_MEMBER_ID);
    assert_eq!(group.commit(kept, 1), ErrorCode::UNKNOWN_MEMBER_ID);
    let mut too_old = group.commit_request(kept, 1);
    (too_old.member_id, too_old.generation_id_or_member_epoch) = ("first".into(), epoch);
    assert_eq!(group.send_commit(too_old, 8), ErrorCode::UNSUPPORTED_VERSION);
    assert_eq!(group.offsets(), [(kept.min(given), 7), (kept.max(given), 7)]);

    let fetched = [("first", epoch), ("first", epoch + 1), ("nobody", epoch)]
        .map(|(member, epoch)| ErrorCode(group.fetch(Some(member), epoch).error_code));
    assert_eq!(
        fetched,
        [ErrorCode::NONE, ErrorCode::STALE_MEMBER_EPOCH, ErrorCode::UNKNOWN_MEMBER_ID]
    );
}
