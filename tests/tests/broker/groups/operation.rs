//! Restarts, settings, limits and metrics, which are Larch's own.

use larch_protocol::ErrorCode;
use larch_tests::raw::batch;
use larch_tests::{Broker, Larch, wait_until};

use super::support::*;

fn larch_with(groups: &str) -> Larch {
    Larch::builder().toml(&format!("[groups]\n{groups}")).start()
}

#[test]
fn members_and_offsets_outlast_a_kill_without_a_rebalance() {
    let mut larch = Larch::start();
    let (old, new) = (Group::new(&larch, "old", 2), Group::new(&larch, "new", 2));
    let (mut classic, mut modern) = (old.sole_classic(&[0, 1]), new.consumer("one"));
    modern.wait_owning(2);
    let epoch = modern.epoch();
    assert_eq!(old.commit_as(&classic.id(), 1, 1, 5), ErrorCode::NONE);
    assert_eq!(new.commit_as("one", epoch, 0, 6), ErrorCode::NONE);

    larch.kill();
    larch.restart();
    let [old, new] = ["old", "new"].map(|name| Group { broker: &larch, name }.served());
    assert_eq!((old.offsets(), new.offsets()), (vec![(1, 5)], vec![(0, 6)]));
    (classic.connection, modern.connection) = (larch.connect(), larch.connect());
    assert_eq!([classic.heartbeat(), modern.heartbeat()], [ErrorCode::NONE; 2]);
    assert_eq!((modern.epoch(), modern.owned()), (epoch, vec![0, 1]));
    assert_eq!(classic.sync(&[]).assignment, old.assignment(&[0, 1]));
}

#[test]
fn a_coordinator_that_cannot_read_all_of_its_log_serves_none_of_it() {
    let mut larch = Larch::start();
    let group = Group::new(&larch, "hello", 1);
    assert_eq!([group.commit(0, 5), group.commit(0, 6)], [ErrorCode::NONE; 2]);
    larch.stop();
    let segment = larch.segments("__consumer_offsets", 99_162_322 % 16).remove(0);
    let mut bytes = std::fs::read(&segment).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&segment, bytes).unwrap();

    larch.restart();
    wait_until("the error", || {
        larch.has_logged(&["cannot load the groups of __consumer_offsets:2"])
    });
    let fetched = Group { broker: &larch, name: "hello" }.fetch(None, -1);
    assert_eq!(ErrorCode(fetched.error_code), ErrorCode::COORDINATOR_LOAD_IN_PROGRESS);
    assert_eq!(Group::new(&larch, "another", 1).commit(0, 1), ErrorCode::NONE);
}

#[test]
fn silent_members_of_both_protocols_are_removed_and_their_offsets_expire() {
    let larch = larch_with(
        "session_timeout_min = '1ms'\nsession_timeout = '300ms'\nheartbeat_interval = '100ms'\n\
         offsets_retention = '1s'",
    );
    let groups = [Group::new(&larch, "old", 1), Group::new(&larch, "new", 1)];
    assert_eq!(groups.map(|group| group.commit(0, 5)), [ErrorCode::NONE; 2]);
    let mut classic = Classic { version: 3, ..groups[0].classic() };
    classic.join.session_timeout_ms = 300;
    assert_eq!([classic.try_join(), groups[1].consumer("one").heartbeat()], [ErrorCode::NONE; 2]);
    groups.iter().for_each(|group| group.wait_standing("gone"));
}

#[test]
fn a_new_group_waits_out_the_initial_delay() {
    let larch = larch_with("initial_rebalance_delay = '1h'");
    let group = Group::new(&larch, "g", 1);
    let mut members = [(); 2].map(|()| group.classic());
    members.iter_mut().for_each(Classic::start_join);
    wait_until("both to wait", || group.describe_classic(5).members.len() == 2);
    assert_eq!(group.standing(), "classic PreparingRebalance");
}

#[test]
fn a_full_group_or_coordinator_refuses_more_and_serves_what_it_has() {
    let larch = larch_with("members_max = 1\noffsets_max = 1");
    let group = Group::new(&larch, "g", 2);
    assert_eq!(group.commit(0, 1), ErrorCode::NONE);
    assert_eq!(group.commit(1, 1), ErrorCode::INVALID_COMMIT_OFFSET_SIZE);
    assert_eq!((group.commit(0, 2), group.offsets()), (ErrorCode::NONE, vec![(0, 2)]));
    let mut member = group.sole_classic(&[0, 1]);
    let refused = [group.classic().try_join(), group.consumer("other").heartbeat()];
    assert_eq!(refused, [ErrorCode::GROUP_MAX_SIZE_REACHED; 2]);
    assert_eq!((member.heartbeat(), group.standing()), (ErrorCode::NONE, "classic Stable".into()));
}

#[test]
fn the_metrics_show_offsets_and_lag_under_escaped_names() {
    let larch = Larch::start();
    let group = Group::new(&larch, "t", 1);
    larch.connect().produce("t", 0, batch(["a", "b", "c"])).unwrap();
    let mut request = group.commit_request(0, 1);
    request.group_id = "a\"b\\c\nd".into();
    Group { name: &request.group_id, ..group }.served();
    assert_eq!(group.send_commit(request, 9), ErrorCode::NONE);

    let (_, text) = larch.http_get("/metrics");
    for line in [
        r#"larch_partition_end_offset{topic="t",partition="0"} 3"#,
        r#"larch_group_committed_offset{group="a\"b\\c\nd",topic="t",partition="0"} 1"#,
        r#"larch_group_lag{group="a\"b\\c\nd",topic="t",partition="0"} 2"#,
        r#"larch_group_members{group="a\"b\\c\nd",type="classic",state="Empty"} 0"#,
    ] {
        assert!(text.lines().any(|it| it == line), "no {line} in {text}");
    }
}

#[test]
fn groups_go_on_in_the_reserve_of_a_full_directory() {
    let mut larch = Larch::start();
    assert_eq!(Group::new(&larch, "t", 1).commit(0, 1), ErrorCode::NONE);
    larch.stop();
    larch.reconfigure(|setup| setup.toml("storage.reserve = '1000TiB'"));
    larch.restart();
    let refused = larch.connect().produce("t", 0, batch(["v"]));
    assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));

    let group = Group { broker: &larch, name: "t" }.served();
    let member = group.sole_classic(&[0]);
    assert_eq!(group.commit_as(&member.id(), 1, 0, 2), ErrorCode::NONE);
    assert_eq!(group.offsets(), [(0, 2)]);
}
