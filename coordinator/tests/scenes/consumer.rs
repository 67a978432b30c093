//! The consumer protocol: its timers, lost answers, patterns and classic guests.

use larch_protocol::ErrorCode;

use crate::scene::*;

#[test]
fn a_stable_members_heartbeats_write_nothing_even_to_a_new_coordinator() {
    let (mut scene, mut member) = (Scene::new(), consumer("a"));
    scene.beat(&mut member);
    let written = scene.records_written;
    scene.set_topic("another", 1);
    assert_eq!(scene.beat(&mut member), NONE);
    scene.fail_over();
    assert_eq!((scene.beat(&mut member), scene.records_written), (NONE, written));
}

#[test]
fn a_member_that_will_not_give_a_partition_up_is_removed() {
    let mut scene = Scene::new();
    let [mut stubborn, mut other] = ["a", "b"].map(consumer);
    scene.beat(&mut stubborn);
    scene.beat(&mut other);
    scene.beat(&mut stubborn.clone());
    scene.fail_over();
    for _ in 0..REBALANCE_SECONDS {
        assert_eq!([scene.beat(&mut stubborn.clone()), scene.beat(&mut other)], [NONE; 2]);
        assert!(scene.owned(&other).is_empty());
        scene.pass(1);
    }
    assert_eq!(scene.beat(&mut stubborn), ErrorCode::UNKNOWN_MEMBER_ID);
    scene.beat(&mut other);
    assert_eq!(scene.owned(&other).len(), 4);
}

#[test]
fn a_member_that_missed_its_new_epoch_is_fenced_only_if_it_claims_too_much() {
    let mut scene = Scene::new();
    let [mut first, mut second] = ["a", "b"].map(consumer);
    scene.beat(&mut first);
    let mut greedy = first.clone();
    scene.beat(&mut second);
    scene.beat(&mut first);
    scene.beat(&mut first.clone());
    assert_eq!(scene.beat(&mut greedy), ErrorCode::FENCED_MEMBER_EPOCH);
    assert_eq!((scene.beat(&mut first), first.member_epoch), (NONE, second.member_epoch));
}

#[test]
fn a_static_member_that_stays_away_loses_its_partitions_with_its_session() {
    let mut scene = Scene::new();
    let [mut away, mut other] = ["a", "b"].map(consumer);
    away.instance_id = Some("host".into());
    scene.beat(&mut away);
    away.member_epoch = -2;
    assert_eq!(scene.beat(&mut away), NONE);
    scene.pass(SESSION_SECONDS - 1);
    scene.beat(&mut other);
    assert!(scene.owned(&other).is_empty());
    scene.pass(1);
    scene.beat(&mut other);
    assert_eq!(scene.owned(&other).len(), 4);
}

#[test]
fn a_pattern_follows_new_topics() {
    let (mut scene, mut member) = (Scene::new(), consumer("a"));
    (member.subscribed_topic_names, member.subscribed_topic_regex) = (None, Some("^log.*".into()));
    scene.beat(&mut member);
    scene.set_topic("logs", 1);
    scene.set_topic("catalog", 1);
    scene.beat(&mut member);
    assert_eq!(scene.owned(&member), [("logs".into(), 0)].into());
}

#[test]
fn a_pattern_that_is_too_long_or_compiles_too_large_is_refused() {
    let mut scene = Scene::new();
    for pattern in ["a".repeat((16 << 10) + 1), "((a{100}){100}){100}".into()] {
        let mut member = consumer("a");
        member.subscribed_topic_regex = Some(pattern.into());
        assert_eq!(scene.beat(&mut member), ErrorCode::INVALID_REGULAR_EXPRESSION);
    }
    assert_eq!(scene.records_written, 0);
}

#[test]
fn a_group_whose_assignments_cannot_be_kept_up_stays_classic() {
    for share in [assignment(&Places::new(), Some("private".into())), "\0\0garbage".into()] {
        let mut scene = Scene::new();
        let member = scene.join_at_once(&classic(""), 3);
        scene.sync(&member, &[(member.member_id.clone(), share)]);
        let written = scene.records_written;
        assert_eq!(scene.beat(&mut consumer("a")), ErrorCode::GROUP_ID_NOT_FOUND);
        assert_eq!((scene.heartbeat(&member), scene.records_written), (NONE, written));
    }
}

#[test]
fn a_guest_that_does_not_join_again_when_told_is_removed() {
    let (mut scene, mut modern) = (Scene::new(), consumer("a"));
    let guest = scene.found(&classic(""));
    for _ in 0..REBALANCE_SECONDS {
        assert_eq!(scene.beat(&mut modern), NONE);
        assert_eq!(scene.heartbeat(&guest), ErrorCode::REBALANCE_IN_PROGRESS);
        scene.pass(1);
    }
    assert_eq!(scene.heartbeat(&guest), ErrorCode::UNKNOWN_MEMBER_ID);
}

#[test]
fn a_static_member_changes_protocol_both_ways_and_takes_the_group_with_it() {
    let (mut scene, mut old, mut modern) = (Scene::new(), classic(""), consumer("a"));
    (old.group_instance_id, modern.instance_id) = (Some("host".into()), Some("host".into()));
    scene.found(&old);
    assert_eq!((scene.beat(&mut modern), scene.members()), (NONE, 1));
    assert_eq!((scene.owned(&modern).len(), scene.summary().unwrap().kind), (4, "consumer"));

    let back = scene.join_at_once(&old, 5);
    let waiter = scene.sync(&back, &[]);
    assert_eq!(scene.synced(waiter), Some(Err(ErrorCode::REBALANCE_IN_PROGRESS)));
    old.member_id = back.member_id;
    assert_eq!(scene.found(&old).members.len(), 1);
    assert_eq!(scene.beat(&mut modern), ErrorCode::GROUP_ID_NOT_FOUND);
}
