//! The classic protocol.

use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::Broker;

use super::support::*;

on_both!(
    two_members_that_join_with_version_0_settle,
    what_is_sent_behind_a_waiting_join_is_answered_after_it,
    a_member_that_does_not_rejoin_in_time_is_left_behind,
    a_static_member_comes_back_without_a_rebalance_and_fences_its_old_self,
    a_bad_join_is_refused_and_leaves_the_group_stable,
    a_stale_generation_or_an_unknown_member_changes_nothing,
);

fn two_members_that_join_with_version_0_settle(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 2);
    let [mut first, mut second] = [(); 2].map(|()| Classic { version: 0, ..group.classic() });
    first.join();
    first.sync(&[]);
    second.start_join();
    // Version 0 has no rebalance timeout. Taken as zero, it would have thrown the first out by now.
    first.wait_for_rebalance();
    assert_eq!(group.standing(), "classic PreparingRebalance");
    let (led, followed) = (first.join(), second.finish_join());
    assert_eq!((led.generation_id, led.members.len(), &led.leader), (2, 2, &first.id()));
    assert_eq!(
        (followed.generation_id, followed.members.len(), followed.leader),
        (2, 0, first.id())
    );

    second.connection.send(&second.sync_request(&[]), 0);
    let shares = [(first.id(), "a".into()), (second.id(), "b".into())];
    assert_eq!(first.sync(&shares).assignment, "a");
    assert_eq!(second.connection.receive::<SyncGroupRequest>().assignment, "b");
    assert_eq!([first.heartbeat(), second.heartbeat()], [ErrorCode::NONE; 2]);

    assert_eq!(first.leave(0), ErrorCode::NONE);
    assert_eq!(second.heartbeat(), ErrorCode::REBALANCE_IN_PROGRESS);
    let alone = second.join();
    assert_eq!((alone.generation_id, alone.leader), (3, second.id()));
}

fn what_is_sent_behind_a_waiting_join_is_answered_after_it(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    let (mut first, mut second) = (group.sole_classic(&[0]), group.classic());
    second.start_join();
    let describe = message!(DescribeGroupsRequest { groups: vec![group.id()] });
    second.connection.send(&describe, 5);
    first.wait_for_rebalance();
    assert_eq!(group.commit_as(&first.id(), first.generation, 0, 5), ErrorCode::NONE);
    first.join();
    assert_eq!(second.finish_join().generation_id, 2);
    let described = second.connection.receive::<DescribeGroupsRequest>();
    assert_eq!(&*described.groups[0].group_state, "CompletingRebalance");
    assert_eq!(group.commit_as(&first.id(), 2, 0, 6), ErrorCode::REBALANCE_IN_PROGRESS);
    assert_eq!(group.offsets(), [(0, 5)]);
}

fn a_member_that_does_not_rejoin_in_time_is_left_behind(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    let [mut first, mut second] = [(); 2].map(|()| group.classic());
    (first.join.rebalance_timeout_ms, second.join.rebalance_timeout_ms) = (1000, 1000);
    first.join();
    first.sync(&[]);
    let joined = second.join();
    assert_eq!((joined.members.len(), joined.leader), (1, second.id()));
    assert_eq!(first.heartbeat(), ErrorCode::UNKNOWN_MEMBER_ID);
}

fn a_static_member_comes_back_without_a_rebalance_and_fences_its_old_self(
    broker: &dyn Broker,
    name: &str,
) {
    let group = Group::new(broker, name, 1);
    let [mut old, mut new, mut newest] = [9, 9, 8].map(|version| {
        let mut member = Classic { version, ..group.classic() };
        member.join.group_instance_id = Some("host-1".into());
        member
    });
    old.join();
    old.sync(&[(old.id(), "mine".into())]);

    let joined = new.join();
    assert_eq!(
        (joined.generation_id, &joined.leader, joined.skip_assignment),
        (1, &new.id(), true)
    );
    assert_eq!(new.sync(&[]).assignment, "mine");
    assert_eq!([old.heartbeat(), old.try_join()], [ErrorCode::FENCED_INSTANCE_ID; 2]);
    assert_eq!(ErrorCode(old.sync(&[]).error_code), ErrorCode::FENCED_INSTANCE_ID);
    let mut commit = group.commit_request(0, 1);
    (commit.member_id, commit.generation_id_or_member_epoch) = (old.id(), 1);
    commit.group_instance_id = Some("host-1".into());
    assert_eq!(group.send_commit(commit, 9), ErrorCode::FENCED_INSTANCE_ID);

    // It cannot be told to skip the assignment, so it is not told that it leads.
    let joined = newest.join();
    assert_eq!((joined.generation_id, joined.leader, joined.members.len()), (1, new.id(), 0));

    let group_instance_id = Some("host-1".into());
    let members = vec![message!(leave_group_request::MemberIdentity { group_instance_id })];
    let removed = group.call(message!(LeaveGroupRequest { group_id: group.id(), members }), 5);
    assert_eq!((removed.members[0].error_code, group.offsets()), (0, vec![]));
    group.wait_standing("classic Empty");
}

fn a_bad_join_is_refused_and_leaves_the_group_stable(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    let mut member = group.sole_classic(&[0]);
    type Spoil = fn(&mut JoinGroupRequest);
    let cases: [(Spoil, ErrorCode); 8] = [
        (|it| it.group_id = "".into(), ErrorCode::INVALID_GROUP_ID),
        (|it| it.session_timeout_ms = 5999, ErrorCode::INVALID_SESSION_TIMEOUT),
        (|it| it.session_timeout_ms = 1_800_001, ErrorCode::INVALID_SESSION_TIMEOUT),
        (|it| it.session_timeout_ms = -1, ErrorCode::INVALID_SESSION_TIMEOUT),
        (|it| it.member_id = "nobody".into(), ErrorCode::UNKNOWN_MEMBER_ID),
        (|it| it.protocol_type = "connect".into(), ErrorCode::INCONSISTENT_GROUP_PROTOCOL),
        (|it| it.protocols[0].name = "sticky".into(), ErrorCode::INCONSISTENT_GROUP_PROTOCOL),
        (|it| it.protocols.clear(), ErrorCode::INCONSISTENT_GROUP_PROTOCOL),
    ];
    for (spoil, code) in cases {
        for version in [0, 9] {
            let mut other = Classic { version, ..group.classic() };
            spoil(&mut other.join);
            assert_eq!(other.try_join(), code, "{:?}", other.join);
        }
    }
    assert_eq!(member.heartbeat(), ErrorCode::NONE);
    assert_eq!(group.describe_classic(5).members.len(), 1);
}

fn a_stale_generation_or_an_unknown_member_changes_nothing(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    let mut member = group.sole_classic(&[0]);
    assert_eq!(group.commit_as(&member.id(), 1, 0, 5), ErrorCode::NONE);
    for (id, generation, code) in [
        (member.id(), 0, ErrorCode::ILLEGAL_GENERATION),
        (member.id(), 2, ErrorCode::ILLEGAL_GENERATION),
        ("nobody".into(), 1, ErrorCode::UNKNOWN_MEMBER_ID),
        ("".into(), -1, ErrorCode::UNKNOWN_MEMBER_ID),
    ] {
        let mut other = Classic { generation, ..group.classic() };
        other.join.member_id = id.clone();
        let synced = ErrorCode(other.sync(&[(member.id(), "other".into())]).error_code);
        let committed = group.commit_as(&id, generation, 0, 9);
        assert_eq!([other.heartbeat(), synced, committed], [code; 3], "{id} at {generation}");
    }
    let mut mismatched = member.sync_request(&[]);
    mismatched.protocol_name = Some("sticky".into());
    assert_eq!(group.call(mismatched, 5).error_code, ErrorCode::INCONSISTENT_GROUP_PROTOCOL.0);
    assert_eq!(member.sync(&[]).assignment, group.assignment(&[0]));
    assert_eq!(group.offsets(), [(0, 5)]);
}
