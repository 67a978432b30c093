//! Committing and deleting offsets, and listing groups.

use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::{Broker, wait_until};

use super::support::*;
use crate::support::delete_topic;

on_both!(
    each_partition_of_a_commit_is_judged_by_itself,
    a_member_of_a_group_that_does_not_exist_cannot_commit,
    an_offset_cannot_be_deleted_while_its_topic_is_subscribed_to,
    offsets_go_with_their_topic,
    a_list_is_filtered_by_state_and_type_in_any_case,
);

fn each_partition_of_a_commit_is_judged_by_itself(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 2);
    let mut request = group.commit_request(0, 5);
    let partitions = [(0, 4096), (1, 4097), (2, 0), (-1, 0)].map(|(index, metadata_bytes)| {
        let mut partition = request.topics[0].partitions[0].clone();
        partition.partition_index = index;
        partition.committed_metadata = Some("m".repeat(metadata_bytes).into());
        partition
    });
    request.topics[0].partitions = partitions.into();
    let reply = group.call(request, 9);
    let code = |index| {
        let partitions = reply.topics.iter().flat_map(|topic| &topic.partitions);
        partitions
            .filter(|it| it.partition_index == index)
            .map(|it| ErrorCode(it.error_code))
            .collect()
    };
    let unknown = ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
    let expected = [ErrorCode::NONE, ErrorCode::OFFSET_METADATA_TOO_LARGE, unknown, unknown];
    assert_eq!([0, 1, 2, -1].map::<_, Vec<_>>(code), expected.map(|code| vec![code]));
    assert_eq!((group.offsets(), group.standing()), (vec![(0, 5)], "classic Empty".into()));
}

fn a_member_of_a_group_that_does_not_exist_cannot_commit(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    let mut request = group.commit_request(0, 5);
    (request.member_id, request.generation_id_or_member_epoch) = ("nobody".into(), 1);
    assert_eq!(group.send_commit(request.clone(), 8), ErrorCode::ILLEGAL_GENERATION);
    assert_eq!(group.send_commit(request, 9), ErrorCode::GROUP_ID_NOT_FOUND);
    assert_eq!(group.delete_offset(0), ErrorCode::GROUP_ID_NOT_FOUND);
    assert_eq!(group.standing(), "gone");
}

fn an_offset_cannot_be_deleted_while_its_topic_is_subscribed_to(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 2);
    assert_eq!([group.commit(0, 5), group.commit(1, 6)], [ErrorCode::NONE; 2]);
    let mut classic = group.sole_classic(&[0, 1]);
    assert_eq!(group.delete_offset(0), ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC);
    assert_eq!(group.delete(2), ErrorCode::NON_EMPTY_GROUP);
    assert_eq!(classic.leave(5), ErrorCode::NONE);

    let mut modern = group.consumer("modern");
    modern.wait_owning(2);
    assert_eq!(group.delete_offset(0), ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC);
    modern.request.subscribed_topic_names = Some(vec!["another".into()]);
    modern.wait_owning(0);
    assert_eq!(group.delete_offset(2), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!((group.delete_offset(0), group.offsets()), (ErrorCode::NONE, vec![(1, 6)]));
}

fn offsets_go_with_their_topic(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    assert_eq!(group.commit(0, 5), ErrorCode::NONE);
    delete_topic(&mut broker.connect(), name, 6);
    wait_until("the offsets to go", || group.offsets().is_empty());
}

fn a_list_is_filtered_by_state_and_type_in_any_case(broker: &dyn Broker, name: &str) {
    let group = Group::new(broker, name, 1);
    let _member = group.sole_classic(&[0]);
    let is_listed = |states: &[&str], types: &[&str]| {
        let [states_filter, types_filter] =
            [states, types].map(|words| words.iter().map(|&word| word.into()).collect());
        group.listed(message!(ListGroupsRequest { states_filter, types_filter }), 5).is_some()
    };
    assert!(is_listed(&["empty", "STABLE"], &[]) && is_listed(&[], &["Classic"]));
    assert!(!is_listed(&["Empty"], &[]) && !is_listed(&["Stable"], &["consumer"]));
}
