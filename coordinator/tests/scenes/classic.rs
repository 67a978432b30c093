//! The classic protocol: its timers, and a coordinator that is lost in mid-rebalance.

use std::time::Duration;

use bytes::Bytes;
use larch_coordinator::groups::{Groups, Settings};
use larch_protocol::ErrorCode;
use larch_protocol::wire::JoinGroupResponse;

use crate::scene::*;

/// A leader and a follower that have joined generation 2, and have not synced.
fn pair(scene: &mut Scene) -> [JoinGroupResponse; 2] {
    let first = scene.found(&classic(""));
    let second = scene.join(&classic(""));
    [scene.join_at_once(&classic(&first.member_id), 3), scene.joined(second).unwrap()]
}

/// Lets time pass for a member that sends heartbeats and nothing else.
fn keep_beating(scene: &mut Scene, member: &JoinGroupResponse, seconds: u64) {
    for _ in 0..seconds {
        assert_ne!(scene.heartbeat(member), ErrorCode::UNKNOWN_MEMBER_ID);
        scene.pass(1);
    }
}

#[test]
fn heartbeats_keep_a_member_and_write_nothing_and_silence_removes_it() {
    let mut scene = Scene::new();
    let member = scene.found(&classic(""));
    let written = scene.records_written;
    keep_beating(&mut scene, &member, 3 * SESSION_SECONDS);
    scene.pass(SESSION_SECONDS - 2);
    assert_eq!((scene.state(), scene.records_written), ("Stable", written));
    scene.pass(1);
    assert_eq!((scene.state(), scene.heartbeat(&member)), ("Empty", ErrorCode::UNKNOWN_MEMBER_ID));
}

#[test]
fn a_join_outwaits_its_own_session_but_not_the_rebalance_timeout() {
    let mut scene = Scene::new();
    let busy = scene.found(&classic(""));
    let waiter = scene.join(&classic(""));
    keep_beating(&mut scene, &busy, REBALANCE_SECONDS - 1);
    assert_eq!(scene.joined(waiter), None);
    scene.pass(1);
    let joined = scene.joined(waiter).unwrap();
    assert_eq!(
        (joined.generation_id, joined.members.len(), joined.leader),
        (2, 1, joined.member_id)
    );
}

#[test]
fn a_leader_that_never_assigns_is_removed() {
    let mut scene = Scene::new();
    let [leader, follower] = pair(&mut scene);
    let waiter = scene.sync(&follower, &[]);
    keep_beating(&mut scene, &leader, REBALANCE_SECONDS);
    assert_eq!(scene.synced(waiter), Some(Err(ErrorCode::REBALANCE_IN_PROGRESS)));
    assert_eq!(scene.join_at_once(&classic(&follower.member_id), 3).leader, follower.member_id);
}

#[test]
fn the_initial_delay_starts_again_with_each_member_up_to_the_rebalance_timeout() {
    let initial_rebalance_delay = Duration::from_secs(40);
    for (members, last_wait) in [(2, 40), (4, REBALANCE_SECONDS - 90)] {
        let mut scene = Scene::with(Settings { initial_rebalance_delay, ..Settings::default() });
        let first = scene.join(&classic(""));
        for _ in 1..members {
            scene.pass(30);
            scene.join(&classic(""));
        }
        scene.pass(last_wait - 1);
        assert_eq!(scene.joined(first), None);
        scene.pass(1);
        let joined = scene.joined(first).unwrap();
        assert_eq!((joined.generation_id, joined.members.len()), (1, members));
    }
}

#[test]
fn a_rebalance_waits_for_a_member_that_was_given_an_id_until_its_session_is_over() {
    let mut scene = Scene::new();
    let [first, _second] = [(); 2].map(|()| scene.join_at_once(&classic(""), 4));
    assert_eq!(
        (ErrorCode(first.error_code), scene.records_written),
        (ErrorCode::MEMBER_ID_REQUIRED, 0)
    );
    let waiter = scene.send(Groups::join, &classic(&first.member_id), 4);
    scene.pass(SESSION_SECONDS - 1);
    assert_eq!(scene.joined(waiter), None);
    scene.pass(1);
    assert_eq!(scene.joined(waiter).unwrap().members.len(), 1);
}

#[test]
fn a_join_that_is_sent_again_takes_the_place_of_the_first() {
    let mut scene = Scene::new();
    let [leader, follower] = pair(&mut scene);
    scene.sync(&leader, &[]);
    assert_eq!(scene.join_at_once(&classic(&follower.member_id), 3), follower);
    let [lost, again] = [(); 2].map(|()| scene.join(&classic(&leader.member_id)));
    assert_eq!(scene.joined(lost).unwrap().error_code, ErrorCode::REBALANCE_IN_PROGRESS.0);
    assert_eq!(scene.leave(&follower.member_id), NONE);
    assert_eq!(scene.joined(again).unwrap().generation_id, 3);
}

#[test]
fn the_group_takes_the_shared_protocol_that_most_members_prefer() {
    let mut scene = Scene::new();
    let offer = |member: &str, protocols: &[&str]| offering(member, protocols, Bytes::new());
    let first = scene.found(&offer("", &["a", "b", "c"]));
    scene.join(&offer("", &["d", "c", "b"]));
    scene.join(&offer("", &["a", "c", "b"]));
    let joined = scene.join_at_once(&offer(&first.member_id, &["a", "b", "c"]), 3);
    assert_eq!(joined.protocol_name.as_deref(), Some("c"));
}

#[test]
fn a_static_member_that_misses_a_rebalance_stays_until_its_session_ends() {
    let mut scene = Scene::new();
    let mut request = classic("");
    (request.group_instance_id, request.session_timeout_ms) = (Some("host".into()), 120_000);
    scene.found(&request);
    let waiter = scene.join(&classic(""));
    scene.pass(REBALANCE_SECONDS);
    let joined = scene.joined(waiter).unwrap();
    assert_eq!((joined.members.len(), &joined.leader), (2, &joined.member_id));
    scene.sync(&joined, &[]);
    scene.pass(20);
    assert_eq!((scene.members(), scene.state()), (1, "PreparingRebalance"));
}

#[test]
fn a_new_coordinator_goes_on_from_each_step_of_a_rebalance() {
    let mut scene = Scene::new();
    let [leader, follower] = pair(&mut scene);
    scene.fail_over();
    scene.sync(&leader, &[(follower.member_id.clone(), "share".into())]);
    scene.fail_over();
    let waiter = scene.sync(&follower, &[]);
    assert_eq!(scene.synced(waiter), Some(Ok("share".into())));

    scene.join(&classic(&leader.member_id));
    scene.fail_over();
    assert_eq!(scene.heartbeat(&follower), ErrorCode::REBALANCE_IN_PROGRESS);
    scene.join(&classic(&follower.member_id));
    assert_eq!(scene.join_at_once(&classic(&leader.member_id), 3).generation_id, 3);
    scene.fail_over();
    scene.pass(SESSION_SECONDS);
    assert_eq!(scene.state(), "Empty");
}
