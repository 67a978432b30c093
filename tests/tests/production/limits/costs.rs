//! Requests that take far more memory than their frames, or keep it while they wait.

use std::io::{Read, Write};

use larch_protocol::message;
use larch_protocol::versions::Api;
use larch_protocol::wire::join_group_request::JoinGroupRequestProtocol;
use larch_protocol::wire::*;
use larch_tests::raw::{self, Connection, batch, request};
use larch_tests::{Broker, Larch, wait_for, wait_until};

use super::careless::{MIB, begin_frame};
use super::memory::{buffer_bytes, status_bytes};

fn with_budget(mebibytes: usize) -> Larch {
    let larch = Larch::builder().toml(&format!("limits.buffer_memory = {}", mebibytes * MIB));
    let larch = larch.start();
    larch.create_topic("t", 1, &[]);
    larch
}

fn join(metadata_bytes: usize) -> JoinGroupRequest {
    let metadata = vec![0; metadata_bytes].into();
    message!(JoinGroupRequest {
        group_id: "g".into(),
        session_timeout_ms: 1_800_000,
        rebalance_timeout_ms: 1_800_000,
        protocol_type: "test".into(),
        protocols: vec![message!(JoinGroupRequestProtocol { name: "p".into(), metadata })],
    })
}

/// Forms a stable group of one. It never joins again, so whoever else does waits.
fn sole_member(larch: &Larch, metadata_bytes: usize) -> Connection {
    let mut member = larch.connect();
    let JoinGroupResponse { generation_id, member_id, .. } = wait_for("the group to form", || {
        member.call(&message!(FindCoordinatorRequest { key: "g".into() }), 0);
        Some(member.call(&join(metadata_bytes), 1)).filter(|it| it.error_code == 0)
    });
    let sync = message!(SyncGroupRequest { group_id: "g".into(), generation_id, member_id });
    assert_eq!(member.call(&sync, 0).error_code, 0);
    member
}

#[test]
fn a_fetch_pays_for_each_partition_and_a_session_is_kept_only_within_its_share() {
    let larch = with_budget(8);
    let (mut waiting, mut fetch) = (larch.connect(), request::fetch("t", [(0, 0)].repeat(5000)));
    fetch.max_wait_ms = i32::MAX;
    waiting.send(&fetch, 4);
    wait_until("the fetch to be paid for", || buffer_bytes(&larch) >= 5000 * 750);
    drop(waiting);
    wait_until("it to be freed", || buffer_bytes(&larch) == 0);

    let mut fetch = request::fetch("t", (0..1500).map(|partition| (partition, 0)));
    fetch.session_epoch = 0;
    let [mut first, mut second] = [(); 2].map(|()| larch.connect());
    assert_ne!(first.call(&fetch, 12).session_id, 0);
    assert_eq!(second.call(&fetch, 12).session_id, 0);
    wait_until("one session to be paid for", || buffer_bytes(&larch) == 1500 * 512);
}

#[test]
fn large_replies_to_small_requests_are_not_all_built_at_once() {
    const REPLY_BYTES: usize = 7_000_000;
    let larch = with_budget(16);
    let _member = sole_member(&larch, REPLY_BYTES);
    let before = status_bytes(&larch, "VmHWM");
    let describe = raw::encode(1, &message!(DescribeGroupsRequest { groups: vec!["g".into()] }), 0);
    let mut askers: Vec<_> = (0..60).map(|_| larch.connect()).collect();
    askers.iter_mut().for_each(|it| it.write_all(&describe).unwrap());

    // They read nothing until the budget is overdrawn, and then leave one by one.
    wait_until("replies to fill the budget", || buffer_bytes(&larch) > 16 * MIB);
    std::thread::scope(|scope| {
        for mut asker in askers {
            scope.spawn(move || asker.read_exact(&mut [0; 4]).unwrap());
        }
    });
    let growth = status_bytes(&larch, "VmHWM") - before;
    assert!(growth < 30 * REPLY_BYTES, "{} MiB", growth / MIB);
}

#[test]
fn requests_behind_a_rebalance_do_not_keep_their_memory_from_a_producer() {
    let larch = with_budget(2);
    let _member = sole_member(&larch, 0);
    let [mut behind, mut large] = [(); 2].map(|()| larch.connect());
    behind.send(&join(0), 1);
    begin_frame(&mut behind, Api::Produce, 50_000, 50_000 - 8);
    large.send(&join(120_000), 1);
    wait_until("the large join to wait", || buffer_bytes(&larch) > 1_200_000);

    larch.connect().produce("t", 0, batch([vec![0; 1_000_000]])).unwrap();
    assert_eq!(large.wait_closed(), b"");
    wait_until("only the small join to be paid for", || {
        (1..10_000).contains(&buffer_bytes(&larch))
    });
}

#[test]
fn pipelined_produces_of_many_entries_never_overdraw_the_budget() {
    let larch = with_budget(8);
    let many = request::produce("absent", (0..6000).map(|at| (at, bytes::Bytes::new())));
    let mut producer = larch.connect();
    let (mut sender, frame) = (producer.socket().try_clone().unwrap(), raw::encode(1, &many, 11));
    std::thread::spawn(move || sender.write_all(&frame.repeat(8)));
    for _ in 0..8 {
        assert!(buffer_bytes(&larch) <= 8 * MIB);
        producer.read_frame().unwrap();
    }
}
