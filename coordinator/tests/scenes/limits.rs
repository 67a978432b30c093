//! What happens at each limit. A refusal writes nothing.

use larch_coordinator::ID_BYTES_MAX;
use larch_coordinator::groups::*;
use larch_protocol::ErrorCode;

use crate::scene::*;

fn join_code(scene: &mut Scene, request: &larch_protocol::wire::JoinGroupRequest) -> ErrorCode {
    ErrorCode(scene.join_at_once(request, 4).error_code)
}

#[test]
fn an_id_that_was_given_out_holds_a_seat() {
    let mut scene = Scene::with(Settings { members_max: 1, ..Settings::default() });
    let given = scene.join_at_once(&classic(""), 4).member_id;
    assert_eq!(join_code(&mut scene, &classic("")), ErrorCode::GROUP_MAX_SIZE_REACHED);
    assert_eq!(join_code(&mut scene, &classic(&given)), NONE);
}

#[test]
fn ids_are_given_out_up_to_a_limit_for_all_groups_and_again_once_they_lapse() {
    let (mut scene, mut request) = (Scene::new(), classic(""));
    for number in 0..PENDING_MEMBERS_MAX {
        request.group_id = number.to_string().into();
        assert_eq!(join_code(&mut scene, &request), ErrorCode::MEMBER_ID_REQUIRED);
    }
    assert_eq!(join_code(&mut scene, &classic("")), ErrorCode::COORDINATOR_LOAD_IN_PROGRESS);
    scene.pass(SESSION_SECONDS);
    assert_eq!((scene.groups.deadline(), scene.records_written), (None, 0));
    assert_eq!(join_code(&mut scene, &classic("")), ErrorCode::MEMBER_ID_REQUIRED);
}

#[test]
fn no_group_is_made_beyond_the_limit_until_one_is_deleted() {
    let mut scene = Scene::with(Settings { groups_max: 1, ..Settings::default() });
    let mut other = commit("t", 0, 1);
    other.group_id = "other".into();
    assert_eq!(scene.commit(&other), NONE);
    assert_eq!(scene.commit(&commit("t", 0, 1)), ErrorCode::INVALID_COMMIT_OFFSET_SIZE);
    let refused = [join_code(&mut scene, &classic("")), scene.beat(&mut consumer("a"))];
    assert_eq!((refused, scene.records_written), ([ErrorCode::GROUP_MAX_SIZE_REACHED; 2], 1));
    assert_eq!(scene.step(|groups, now| groups.delete(now, "other")), Ok(()));
    assert_eq!(scene.beat(&mut consumer("a")), NONE);
}

#[test]
fn nothing_may_grow_past_the_limit_in_bytes() {
    let mut scene = Scene::with(Settings { state_bytes_max: 1024, ..Settings::default() });
    let (large, mut wordy) = (bytes::Bytes::from(vec![0; 1024]), commit("t", 0, 1));
    assert_eq!(scene.commit(&wordy), NONE);
    wordy.topics[0].partitions[0].committed_metadata = Some("m".repeat(1024).into());
    assert_eq!(scene.commit(&wordy), ErrorCode::INVALID_COMMIT_OFFSET_SIZE);
    let full = ErrorCode::GROUP_MAX_SIZE_REACHED;
    assert_eq!(join_code(&mut scene, &offering("", &["range"], large.clone())), full);
    assert_eq!(scene.records_written, 1);

    let member = scene.join_at_once(&classic(""), 3);
    let waiter = scene.sync(&member, &[(member.member_id.clone(), large)]);
    assert_eq!((scene.synced(waiter), scene.state()), (Some(Err(full)), "CompletingRebalance"));
}

#[test]
fn names_and_lists_of_protocols_have_limits() {
    let (mut scene, long) = (Scene::new(), "n".repeat(ID_BYTES_MAX + 1));
    let (mut group, mut instance, mut offset) = (classic(""), classic(""), commit("t", 0, 1));
    (group.group_id, offset.group_id) = (long.as_str().into(), long.as_str().into());
    instance.group_instance_id = Some(long.as_str().into());
    let many = offering("", &["range"; PROTOCOLS_MAX + 1], Default::default());
    assert_eq!(
        [join_code(&mut scene, &group), scene.commit(&offset)],
        [ErrorCode::INVALID_GROUP_ID; 2]
    );
    let refused = [
        join_code(&mut scene, &instance),
        join_code(&mut scene, &many),
        scene.beat(&mut consumer(&long)),
    ];
    assert_eq!((refused, scene.records_written), ([ErrorCode::INVALID_REQUEST; 3], 0));
}
