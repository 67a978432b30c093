//! A group that changes from one protocol to the other.

use larch_protocol::ErrorCode;
use larch_tests::{Broker, wait_for};

use super::support::*;

on_both!(
    a_live_group_goes_to_the_consumer_protocol_and_back,
    an_empty_group_changes_protocol_and_keeps_its_offsets,
    a_group_that_is_not_of_consumers_stays_classic,
);

/// A cooperative member's round: it says what it owns, and hears what it may keep.
fn rejoin(group: Group, member: &mut Classic, owned: &[i32]) -> Option<Vec<i32>> {
    member.join.protocols[0].metadata = group.subscription(owned);
    assert_eq!(member.join().error_code, 0);
    let synced = member.sync(&[]);
    (synced.error_code == 0).then(|| partitions_in(synced.assignment))
}

fn a_live_group_goes_to_the_consumer_protocol_and_back(broker: &dyn Broker, name: &str) {
    let (group, all) = (Group::new(broker, name, 4), [0, 1, 2, 3]);
    let (mut classic, mut modern) = (group.sole_classic(&all), group.consumer("modern"));
    modern.wait_owning(0);
    let mut kinds: Vec<_> =
        group.describe_consumer(1).members.iter().map(|it| it.member_type).collect();
    kinds.sort();
    assert_eq!(kinds, [0, 1]);
    assert_eq!(group.commit_as(&classic.id(), classic.generation, 0, 5), ErrorCode::NONE);

    classic.wait_for_rebalance();
    let kept = wait_for("a smaller share", || {
        rejoin(group, &mut classic, &all).filter(|kept| kept.len() == 2)
    });
    assert_eq!((modern.heartbeat(), modern.owned()), (ErrorCode::NONE, vec![]));
    assert_eq!(rejoin(group, &mut classic, &kept), Some(kept.clone()));
    modern.wait_owning(2);
    assert_eq!(sorted([kept, modern.owned()].concat()), all);
    assert_eq!(
        (classic.heartbeat(), group.standing()),
        (ErrorCode::NONE, "consumer Stable".into())
    );
    let stale = group.commit_as(&classic.id(), classic.generation + 1, 0, 9);
    assert_eq!(stale, ErrorCode::ILLEGAL_GENERATION);

    assert_eq!(modern.heartbeat_at(-1), ErrorCode::NONE);
    group.wait_standing("classic PreparingRebalance");
    assert_eq!(classic.heartbeat(), ErrorCode::REBALANCE_IN_PROGRESS);
    let joined = classic.join();
    assert_eq!((joined.leader, joined.members.len()), (classic.id(), 1));
    assert_eq!(classic.sync(&[(classic.id(), group.assignment(&all))]).error_code, 0);
    assert_eq!((group.standing(), group.offsets()), ("classic Stable".into(), vec![(0, 5)]));
}

fn an_empty_group_changes_protocol_and_keeps_its_offsets(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    assert_eq!(group.commit(0, 5), ErrorCode::NONE);
    let mut modern = group.consumer("modern");
    modern.wait_owning(1);
    assert_eq!(modern.heartbeat_at(-1), ErrorCode::NONE);
    assert_eq!(group.standing(), "consumer Empty");
    assert_eq!(group.describe_classic(6).error_code, ErrorCode::GROUP_ID_NOT_FOUND.0);

    let mut classic = group.sole_classic(&[0]);
    assert_eq!(group.standing(), "classic Stable");
    assert_eq!(classic.leave(5), ErrorCode::NONE);
    group.consumer("later").wait_owning(1);
    assert_eq!(group.offsets(), [(0, 5)]);
}

fn a_group_that_is_not_of_consumers_stays_classic(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    let mut worker = group.classic();
    worker.join.protocol_type = "connect".into();
    worker.join();
    worker.sync(&[]);
    assert_eq!(group.consumer("modern").heartbeat(), ErrorCode::GROUP_ID_NOT_FOUND);
    assert_eq!(worker.heartbeat(), ErrorCode::NONE);
    assert_eq!(group.delete_offset(0), ErrorCode::NON_EMPTY_GROUP);
}
