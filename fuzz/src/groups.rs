//! Keys and values of the offsets topic in turn, replayed and then taken over by a coordinator.
//! An empty value is a tombstone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use larch_coordinator::Now;
use larch_coordinator::Waiter;
use larch_coordinator::groups::{Caller, Groups, Record, Settings, Store};
use larch_protocol::wire::join_group_request::JoinGroupRequestProtocol;
use larch_protocol::wire::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use larch_protocol::wire::*;
use larch_protocol::{TopicId, message};

use crate::{SEPARATOR, split};

const GROUP: &str = "g";

type Step = fn(&mut Groups, Now);

/// What a group has written after each of these scripts.
pub fn seeds() -> Vec<Vec<u8>> {
    let scripts: [&[Step]; 4] =
        [&[commit, join], &[beat], &[commit, beat, join], &[commit, join, beat]];
    let written = |script: &[Step]| {
        let (mut groups, now) = take_over(Store::default());
        script.iter().for_each(|step| step(&mut groups, now));
        let records = groups.take_output().changes.concat();
        assert!(!records.is_empty());
        let pairs = records.iter().map(Record::encode);
        let parts: Vec<_> =
            pairs.flat_map(|(key, value)| [key, value.unwrap_or_default()]).collect();
        parts.join(SEPARATOR)
    };
    scripts.map(written).into()
}

pub fn run(input: &[u8]) -> Option<()> {
    let (mut store, mut parts) = (Store::default(), split(input));
    while let Some(key) = parts.next() {
        let record = Record::decode(key, parts.next().filter(|value| !value.is_empty())).ok()?;
        let (key, value) = record.encode();
        assert_eq!(Record::decode(&key, value.as_deref()).unwrap(), record);
        store.apply(record);
    }
    let (mut groups, now) = take_over(store);
    for group in groups.list() {
        groups.describe_classic(&group.id).ok();
        groups.describe_consumer(&group.id).ok();
    }
    // A member of each protocol makes the coordinator read the others' subscriptions.
    for step in [beat, join, commit] {
        step(&mut groups, now);
    }
    for days in [1, 9] {
        let span = Duration::from_secs(days * 86_400);
        let wall_ms = now.wall_ms + span.as_millis() as i64;
        groups.tick(Now { instant: now.instant + span, wall_ms });
    }
    Some(())
}

fn take_over(store: Store) -> (Groups, Now) {
    let now = Now { instant: Instant::now(), wall_ms: 1000 };
    let catalog = Arc::new([("t", TopicId([6; 16]), 3)].into_iter().collect());
    (Groups::new(Settings::default(), store, catalog, now, 0), now)
}

fn caller(version: i16) -> Caller {
    Caller { client_id: "c".into(), host: "h".into(), version, may_describe: None }
}

fn join(groups: &mut Groups, now: Now) {
    let subscription = message!(ConsumerProtocolSubscription { topics: vec!["t".into()] });
    let mut bytes = BytesMut::new();
    encode_consumer_protocol_subscription(&mut bytes, &subscription, ApiVersion::new(1)).unwrap();
    let offer = message!(JoinGroupRequestProtocol { name: "range".into(), metadata: bytes.into() });
    let request = message!(JoinGroupRequest {
        group_id: GROUP.into(),
        session_timeout_ms: 10_000,
        rebalance_timeout_ms: 10_000,
        protocol_type: "consumer".into(),
        protocols: vec![offer],
    });
    groups.join(now, &caller(3), &request, Waiter(1));
}

fn beat(groups: &mut Groups, now: Now) {
    let request = message!(ConsumerGroupHeartbeatRequest {
        group_id: GROUP.into(),
        member_id: "m".into(),
        rebalance_timeout_ms: 10_000,
        subscribed_topic_names: Some(vec!["t".into()]),
        subscribed_topic_regex: Some("t.*".into()),
        topic_partitions: Some(Vec::new()),
    });
    groups.consumer_heartbeat(now, &caller(1), &request);
}

fn commit(groups: &mut Groups, now: Now) {
    let partitions = vec![message!(OffsetCommitRequestPartition { committed_offset: 5 })];
    let topics = vec![message!(OffsetCommitRequestTopic { name: "t".into(), partitions })];
    let request = message!(OffsetCommitRequest { group_id: GROUP.into(), topics });
    groups.commit(now, &caller(9), &request);
}
