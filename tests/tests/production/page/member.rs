//! A group with offsets and a member, under any names.

use std::io::Write;

use bytes::BytesMut;
use larch_protocol::wire::join_group_request::JoinGroupRequestProtocol;
use larch_protocol::wire::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use larch_protocol::wire::{
    FindCoordinatorRequest, JoinGroupRequest, OffsetCommitRequest, SyncGroupRequest,
};
use larch_protocol::{ErrorCode, frame, message};
use larch_tests::raw::Connection;
use larch_tests::{Broker, wait_for_ok};

/// Longer than any test.
const LONG_MS: i32 = 1_000_000;

/// Commits an offset for the first partition of a topic. The group must have no member.
pub fn commit(broker: &dyn Broker, group: &str, topic: &str, committed_offset: i64) {
    let partitions = vec![message!(OffsetCommitRequestPartition { committed_offset })];
    let topics = vec![message!(OffsetCommitRequestTopic { name: topic.into(), partitions })];
    let request = message!(OffsetCommitRequest { group_id: group.into(), topics });
    wait_for_ok("a commit", || {
        let reply = coordinator(broker, group)?.call(&request, 8);
        succeeded(reply.topics[0].partitions[0].error_code)
    });
}

/// The member is a static one, so a repeated attempt replaces the last.
pub fn join(broker: &dyn Broker, group: &str, client_id: &str) {
    let join = message!(JoinGroupRequest {
        group_id: group.into(),
        group_instance_id: Some("only".into()),
        session_timeout_ms: LONG_MS,
        rebalance_timeout_ms: LONG_MS,
        protocol_type: "test".into(),
        protocols: vec![message!(JoinGroupRequestProtocol { name: "any".into() })],
    });
    wait_for_ok("a member to join", || {
        let (mut connection, mut bytes) = (coordinator(broker, group)?, BytesMut::new());
        frame::encode_request(&mut bytes, 0, &client_id.into(), &join, 5).unwrap();
        connection.write_all(&bytes).unwrap();
        let reply = connection.read_frame().unwrap();
        let (_, joined) = frame::decode_response::<JoinGroupRequest>(reply, 5).unwrap();
        succeeded(joined.error_code)?;
        let sync = message!(SyncGroupRequest {
            group_id: group.into(),
            group_instance_id: join.group_instance_id.clone(),
            generation_id: joined.generation_id,
            member_id: joined.member_id,
        });
        succeeded(connection.call(&sync, 3).error_code)
    });
}

fn coordinator(broker: &dyn Broker, group: &str) -> Result<Connection, String> {
    let found = broker.connect().call(&message!(FindCoordinatorRequest { key: group.into() }), 3);
    succeeded(found.error_code)?;
    Ok(Connection::open(&format!("{}:{}", found.host, found.port), None).unwrap())
}

fn succeeded(code: i16) -> Result<(), String> {
    if code == 0 { Ok(()) } else { Err(format!("{:?}", ErrorCode(code))) }
}
