//! Each group request doing its job at one version.

use larch_protocol::versions::Api;
use larch_protocol::wire::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::{Broker, Transport};

use super::support::*;

/// `topic` has one partition, and names the group too.
pub fn case(broker: &dyn Broker, topic: &str, api: Api, version: i16) {
    let group = Group { broker, name: topic }.served();
    match api {
        Api::FindCoordinator => find_coordinator(group, version),
        Api::OffsetCommit => {
            assert_eq!(group.send_commit(group.commit_request(0, 2), version), ErrorCode::NONE);
            assert_eq!(group.offsets(), [(0, 2)]);
        }
        Api::OffsetFetch => offset_fetch(group, version),
        Api::OffsetDelete => {
            assert_eq!([group.commit(0, 2), group.delete_offset(0)], [ErrorCode::NONE; 2]);
            assert_eq!(group.offsets(), []);
        }
        Api::JoinGroup => {
            let mut member = Classic { version, ..group.classic() };
            let joined = member.join();
            assert_eq!(
                (joined.error_code, joined.generation_id, joined.leader),
                (0, 1, member.id())
            );
            assert_eq!(joined.protocol_name.as_deref(), Some("range"));
            assert_eq!(joined.protocol_type.as_deref(), (version >= 7).then_some("consumer"));
            assert_eq!(joined.members[0].metadata, group.subscription(&[]));
        }
        Api::SyncGroup => {
            let mut member = group.classic();
            member.join();
            let synced = group.call(member.sync_request(&[(member.id(), "mine".into())]), version);
            assert_eq!((synced.error_code, synced.assignment), (0, "mine".into()));
            assert_eq!(synced.protocol_name.as_deref(), (version >= 5).then_some("range"));
        }
        Api::Heartbeat => {
            let mut request = group.sole_classic(&[0]).heartbeat_request();
            assert_eq!(group.call(request.clone(), version).error_code, 0);
            request.generation_id += 1;
            assert_eq!(group.call(request, version).error_code, ErrorCode::ILLEGAL_GENERATION.0);
        }
        Api::LeaveGroup => {
            let mut member = group.sole_classic(&[0]);
            assert_eq!(member.leave(version), ErrorCode::NONE);
            assert_eq!(member.leave(version), ErrorCode::UNKNOWN_MEMBER_ID);
            group.wait_standing("classic Empty");
        }
        Api::DescribeGroups => describe_groups(group, version),
        Api::ListGroups => {
            let _member = group.sole_classic(&[0]);
            let listed = group.listed(ListGroupsRequest::default(), version).unwrap();
            assert_eq!(&*listed.protocol_type, "consumer");
            assert_eq!(&*listed.group_state, if version >= 4 { "Stable" } else { "" });
            assert_eq!(&*listed.group_type, if version >= 5 { "classic" } else { "" });
        }
        Api::DeleteGroups => {
            assert_eq!([group.commit(0, 2), group.delete(version)], [ErrorCode::NONE; 2]);
            assert_eq!(group.delete(version), ErrorCode::GROUP_ID_NOT_FOUND);
            assert_eq!(group.offsets(), []);
        }
        Api::ConsumerGroupHeartbeat => {
            let mut member = Consumer { version, ..group.consumer(["", "one"][version as usize]) };
            member.wait_owning(1);
            assert!(!member.request.member_id.is_empty() && member.epoch() > 0);
        }
        Api::ConsumerGroupDescribe => consumer_group_describe(group, version),
        other => panic!("{other:?} is not a request of groups"),
    }
}

fn find_coordinator(group: Group, version: i16) {
    let (error, node, host, port) = if version >= 4 {
        let coordinator_keys = vec!["one".into(), "two".into()];
        let mut found =
            group.call(message!(FindCoordinatorRequest { coordinator_keys }), version).coordinators;
        assert_eq!(found.iter().map(|found| &*found.key).collect::<Vec<_>>(), ["one", "two"]);
        let found = found.remove(1);
        (found.error_code, found.node_id, found.host, found.port)
    } else {
        let found = group.call(message!(FindCoordinatorRequest { key: "one".into() }), version);
        (found.error_code, found.node_id, found.host, found.port)
    };
    assert_eq!((error, node), (0, 1));
    assert_eq!(format!("{host}:{port}"), group.broker.address(Transport::Plain));
}

fn offset_fetch(group: Group, version: i16) {
    let mut commit = group.commit_request(0, 2);
    let partition = &mut commit.topics[0].partitions[0];
    (partition.committed_leader_epoch, partition.committed_metadata) = (7, Some("note".into()));
    assert_eq!(group.send_commit(commit, 9), ErrorCode::NONE);

    let (group_id, name, partition_indexes) = (group.id(), group.id(), vec![0, 1]);
    let found: Vec<_> = if version >= 8 {
        let topics = Some(vec![message!(OffsetFetchRequestTopics { name, partition_indexes })]);
        let groups = vec![message!(OffsetFetchRequestGroup { group_id, topics })];
        let mut reply = group.call(message!(OffsetFetchRequest { groups }), version);
        let each = reply.groups[0].topics.remove(0).partitions.into_iter();
        each.map(|it| (it.error_code, it.committed_offset, it.committed_leader_epoch, it.metadata))
            .collect()
    } else {
        let topics = Some(vec![message!(OffsetFetchRequestTopic { name, partition_indexes })]);
        let mut reply = group.call(message!(OffsetFetchRequest { group_id, topics }), version);
        let each = reply.topics.remove(0).partitions.into_iter();
        each.map(|it| (it.error_code, it.committed_offset, it.committed_leader_epoch, it.metadata))
            .collect()
    };
    let epoch = if version >= 5 { 7 } else { -1 };
    assert_eq!(found, [(0, 2, epoch, Some("note".into())), (0, -1, -1, Some("".into()))]);
}

fn describe_groups(group: Group, version: i16) {
    let missing = group.describe_classic(version);
    let code = if version >= 6 { ErrorCode::GROUP_ID_NOT_FOUND } else { ErrorCode::NONE };
    assert_eq!((ErrorCode(missing.error_code), &*missing.group_state), (code, "Dead"));

    let member = group.sole_classic(&[0]);
    let (groups, include_authorized_operations) = (vec![group.id()], version >= 3);
    let request = message!(DescribeGroupsRequest { groups, include_authorized_operations });
    let found = group.call(request, version).groups.remove(0);
    let words = [&*found.group_state, &*found.protocol_type, &*found.protocol_data];
    assert_eq!((found.error_code, words), (0, ["Stable", "consumer", "range"]));
    assert_eq!(found.authorized_operations, if version >= 3 { 0b1101_0100_1000 } else { i32::MIN });
    let shown = &found.members[0];
    assert_eq!((&shown.member_id, &*shown.client_host), (&member.id(), "/127.0.0.1"));
    assert!(!shown.client_id.is_empty() && shown.member_id.starts_with(&*shown.client_id));
    assert_eq!(shown.member_metadata, group.subscription(&[]));
    assert_eq!(shown.member_assignment, group.assignment(&[0]));
}

fn consumer_group_describe(group: Group, version: i16) {
    assert_eq!(group.describe_consumer(version).error_code, ErrorCode::GROUP_ID_NOT_FOUND.0);
    let mut member = group.consumer("one");
    member.wait_owning(1);
    let found = group.describe_consumer(version);
    assert_eq!(
        (found.error_code, &*found.group_state, &*found.assignor_name),
        (0, "Stable", "uniform")
    );
    let shown = &found.members[0];
    assert_eq!(
        [found.group_epoch, found.assignment_epoch, shown.member_epoch],
        [member.epoch(); 3]
    );
    assert_eq!((&*shown.member_id, shown.member_type), ("one", [-1, 1][version as usize]));
    assert_eq!(shown.subscribed_topic_names, [group.id()]);
    let assigned = &shown.assignment.topic_partitions[0];
    assert_eq!((&assigned.topic_name, &assigned.partitions[..]), (&group.id(), &[0][..]));
    assert_eq!(shown.target_assignment, shown.assignment);
}
