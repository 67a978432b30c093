//! A machine with its log, its clock and its topics, and the requests that tests send it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use larch_coordinator::groups::*;
use larch_coordinator::{Now, Waiter};
use larch_protocol::wire::join_group_request::JoinGroupRequestProtocol;
use larch_protocol::wire::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use larch_protocol::wire::sync_group_request::SyncGroupRequestAssignment;
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, TopicId, message};

pub const GROUP: &str = "g";
pub const NONE: ErrorCode = ErrorCode::NONE;
/// What classic members ask for. The session is also that of the consumer protocol.
pub const SESSION_SECONDS: u64 = 45;
pub const REBALANCE_SECONDS: u64 = 100;

/// Topics' names and partitions.
pub type Places = BTreeSet<(String, i32)>;

pub struct Scene {
    pub groups: Groups,
    settings: Settings,
    now: Now,
    pub topics: BTreeMap<String, (TopicId, u32)>,
    topics_made: u8,
    /// Every record so far, replayed; and what compaction would leave of them.
    replayed: Store,
    compacted: BTreeMap<Vec<u8>, Vec<u8>>,
    pub records_written: usize,
    waiters_made: u64,
    answers: BTreeMap<Waiter, Option<Answer>>,
}

impl Scene {
    /// It has a topic `t` of four partitions.
    pub fn new() -> Scene {
        Scene::with(Settings::default())
    }

    pub fn with(settings: Settings) -> Scene {
        let now = Now { instant: Instant::now(), wall_ms: 1_700_000_000_000 };
        let mut scene = Scene {
            groups: Groups::new(settings.clone(), Store::default(), Arc::default(), now, 0),
            settings,
            now,
            topics: BTreeMap::new(),
            topics_made: 0,
            replayed: Store::default(),
            compacted: BTreeMap::new(),
            records_written: 0,
            waiters_made: 0,
            answers: BTreeMap::new(),
        };
        scene.set_topic("t", 4);
        scene
    }

    /// Runs a step, and checks that the log, whole or compacted, says what the machine holds.
    pub fn step<T>(&mut self, step: impl FnOnce(&mut Groups, Now) -> T) -> T {
        let result = step(&mut self.groups, self.now);
        let Output { changes, answers } = self.groups.take_output();
        for (key, value) in changes.iter().flatten().map(Record::encode) {
            self.records_written += 1;
            self.replayed.apply(Record::decode(&key, value.as_deref()).unwrap());
            match value {
                Some(value) => self.compacted.insert(key, value),
                None => self.compacted.remove(&key),
            };
        }
        assert_eq!(self.groups.store(), &self.replayed);
        assert!(changes.is_empty() || self.load() == self.replayed);
        for (waiter, answer) in answers {
            assert!(self.answers.insert(waiter, Some(answer)).is_none(), "answered twice");
        }
        result
    }

    /// Backwards by key, which is not the order that they were written in.
    fn load(&self) -> Store {
        let mut store = Store::default();
        for (key, value) in self.compacted.iter().rev() {
            store.apply(Record::decode(key, Some(value)).unwrap());
        }
        store
    }

    /// Another coordinator takes over from the compacted log. Waiting requests are never answered.
    pub fn fail_over(&mut self) {
        let (settings, seed) = (self.settings.clone(), self.waiters_made + 1);
        self.groups = Groups::new(settings, self.load(), self.catalog(), self.now, seed);
        self.step(|_, _| ());
    }

    /// Wakes the machine only when it has asked to be woken.
    pub fn pass(&mut self, seconds: u64) {
        let (start, span) = (self.now, Duration::from_secs(seconds));
        let at = |instant: Instant| Now {
            instant,
            wall_ms: start.wall_ms + (instant - start.instant).as_millis() as i64,
        };
        while let Some(deadline) = self.groups.deadline().filter(|&it| it <= start.instant + span) {
            self.now = at(deadline.max(self.now.instant));
            self.step(Groups::tick);
        }
        self.now = at(start.instant + span);
    }

    /// Creates a topic, or grows it.
    pub fn set_topic(&mut self, name: &str, partitions: u32) {
        self.topics_made += u8::from(!self.topics.contains_key(name));
        self.topics.entry(name.into()).or_insert((TopicId([self.topics_made; 16]), 0)).1 =
            partitions;
        self.publish_topics();
    }

    pub fn publish_topics(&mut self) {
        let catalog = self.catalog();
        self.step(|groups, now| groups.set_catalog(now, catalog));
    }

    fn catalog(&self) -> Arc<Catalog> {
        Arc::new(self.topics.iter().map(|(name, &(id, count))| (&**name, id, count)).collect())
    }

    pub fn call<R, T>(
        &mut self,
        handler: fn(&mut Groups, Now, &Caller, &R) -> T,
        request: &R,
        version: i16,
    ) -> T {
        self.step(|groups, now| handler(groups, now, &caller(version), request))
    }

    pub fn send<R>(
        &mut self,
        handler: fn(&mut Groups, Now, &Caller, &R, Waiter),
        request: &R,
        version: i16,
    ) -> Waiter {
        self.waiters_made += 1;
        let waiter = Waiter(self.waiters_made);
        self.step(|groups, now| handler(groups, now, &caller(version), request, waiter));
        waiter
    }

    pub fn answer<T: TryFrom<Answer>>(&mut self, waiter: Waiter) -> Option<T> {
        self.answers.get_mut(&waiter)?.take()?.try_into().ok()
    }

    /// At version 3, which needs no round trip for an id.
    pub fn join(&mut self, request: &JoinGroupRequest) -> Waiter {
        self.send(Groups::join, request, 3)
    }

    pub fn joined(&mut self, waiter: Waiter) -> Option<JoinGroupResponse> {
        self.answer(waiter)
    }

    pub fn join_at_once(&mut self, request: &JoinGroupRequest, version: i16) -> JoinGroupResponse {
        let waiter = self.send(Groups::join, request, version);
        self.joined(waiter).expect("it does not wait")
    }

    pub fn sync(&mut self, member: &JoinGroupResponse, shares: &[(StrBytes, Bytes)]) -> Waiter {
        let shares = shares.iter().cloned().map(|(member_id, assignment)| {
            message!(SyncGroupRequestAssignment { member_id, assignment })
        });
        let request = message!(SyncGroupRequest {
            group_id: GROUP.into(),
            generation_id: member.generation_id,
            member_id: member.member_id.clone(),
            assignments: shares.collect(),
        });
        self.send(Groups::sync, &request, 3)
    }

    pub fn synced(&mut self, waiter: Waiter) -> Option<Result<Bytes, ErrorCode>> {
        let it: SyncGroupResponse = self.answer(waiter)?;
        Some(if it.error_code == 0 { Ok(it.assignment) } else { Err(ErrorCode(it.error_code)) })
    }

    /// The first member of a classic group, which is then stable.
    pub fn found(&mut self, request: &JoinGroupRequest) -> JoinGroupResponse {
        let member = self.join_at_once(request, 3);
        self.sync(&member, &[]);
        assert_eq!(self.state(), "Stable");
        member
    }

    pub fn heartbeat(&mut self, member: &JoinGroupResponse) -> ErrorCode {
        let (generation_id, member_id) = (member.generation_id, member.member_id.clone());
        let request =
            message!(HeartbeatRequest { group_id: GROUP.into(), generation_id, member_id });
        ErrorCode(self.call(Groups::heartbeat, &request, 2).error_code)
    }

    pub fn leave(&mut self, member: &str) -> ErrorCode {
        let request =
            message!(LeaveGroupRequest { group_id: GROUP.into(), member_id: member.into() });
        ErrorCode(self.call(Groups::leave, &request, 2).error_code)
    }

    /// Sends a heartbeat of the consumer protocol, and makes `request` the next that obeys it.
    pub fn beat(&mut self, request: &mut ConsumerGroupHeartbeatRequest) -> ErrorCode {
        let reply = self.call(Groups::consumer_heartbeat, request, 1);
        if reply.error_code == 0 {
            request.member_epoch = reply.member_epoch;
        }
        if let Some(assignment) = reply.assignment {
            let owned = assignment.topic_partitions.into_iter().map(|it| {
                let (topic_id, partitions) = (it.topic_id, it.partitions);
                message!(consumer_group_heartbeat_request::TopicPartitions { topic_id, partitions })
            });
            request.topic_partitions = Some(owned.collect());
        }
        ErrorCode(reply.error_code)
    }

    /// What a heartbeat says that its member owns.
    pub fn owned(&self, request: &ConsumerGroupHeartbeatRequest) -> Places {
        let mut owned = Places::new();
        for it in request.topic_partitions.iter().flatten() {
            let topic =
                self.topics.iter().find(|(_, (id, _))| id.to_wire() == it.topic_id).unwrap();
            owned.extend(it.partitions.iter().map(|&index| (topic.0.clone(), index)));
        }
        owned
    }

    pub fn commit(&mut self, request: &OffsetCommitRequest) -> ErrorCode {
        ErrorCode(self.call(Groups::commit, request, 9).topics[0].partitions[0].error_code)
    }

    pub fn offsets(&self) -> Vec<i64> {
        let request = message!(offset_fetch_request::OffsetFetchRequestGroup {
            group_id: GROUP.into(),
            topics: None
        });
        let topics = self.groups.fetch_offsets(&request, false).topics;
        topics.into_iter().flat_map(|it| it.partitions).map(|it| it.committed_offset).collect()
    }

    pub fn summary(&self) -> Option<Summary> {
        self.groups.list().into_iter().find(|it| it.id == GROUP)
    }

    pub fn state(&self) -> &'static str {
        self.summary().map_or("Dead", |it| it.state)
    }

    pub fn members(&self) -> usize {
        self.summary().map_or(0, |it| it.members)
    }
}

fn caller(version: i16) -> Caller {
    Caller { client_id: "test".into(), host: "/127.0.0.1".into(), version, may_describe: None }
}

/// A classic consumer of `t`.
pub fn classic(member: &str) -> JoinGroupRequest {
    offering(member, &["range"], subscription(&["t".into()], &Places::new()))
}

pub fn offering(member: &str, protocols: &[&str], metadata: Bytes) -> JoinGroupRequest {
    let protocols = protocols.iter().map(|&name| {
        message!(JoinGroupRequestProtocol { name: name.into(), metadata: metadata.clone() })
    });
    message!(JoinGroupRequest {
        group_id: GROUP.into(),
        member_id: member.into(),
        session_timeout_ms: SESSION_SECONDS as i32 * 1000,
        rebalance_timeout_ms: REBALANCE_SECONDS as i32 * 1000,
        protocol_type: "consumer".into(),
        protocols: protocols.collect(),
    })
}

/// The first heartbeat of a consumer of `t`.
pub fn consumer(member: &str) -> ConsumerGroupHeartbeatRequest {
    message!(ConsumerGroupHeartbeatRequest {
        group_id: GROUP.into(),
        member_id: member.into(),
        rebalance_timeout_ms: REBALANCE_SECONDS as i32 * 1000,
        subscribed_topic_names: Some(vec!["t".into()]),
        topic_partitions: Some(Vec::new()),
    })
}

/// A commit from no member.
pub fn commit(topic: &str, partition_index: i32, committed_offset: i64) -> OffsetCommitRequest {
    let partitions =
        vec![message!(OffsetCommitRequestPartition { partition_index, committed_offset })];
    let topics = vec![message!(OffsetCommitRequestTopic { name: topic.into(), partitions })];
    message!(OffsetCommitRequest { group_id: GROUP.into(), topics })
}

pub fn subscription(topics: &[StrBytes], owned: &Places) -> Bytes {
    use consumer_protocol_subscription::TopicPartition;
    let owned = owned.iter().map(|(topic, index)| {
        message!(TopicPartition { topic: topic.as_str().into(), partitions: vec![*index] })
    });
    let (topics, owned_partitions) = (topics.to_vec(), owned.collect());
    let (it, mut bytes) =
        (message!(ConsumerProtocolSubscription { topics, owned_partitions }), BytesMut::new());
    encode_consumer_protocol_subscription(&mut bytes, &it, ApiVersion::new(1)).unwrap();
    bytes.freeze()
}

pub fn assignment(places: &Places, user_data: Option<Bytes>) -> Bytes {
    use consumer_protocol_assignment::TopicPartition;
    let each = places.iter().map(|(topic, index)| {
        message!(TopicPartition { topic: topic.as_str().into(), partitions: vec![*index] })
    });
    let it =
        message!(ConsumerProtocolAssignment { assigned_partitions: each.collect(), user_data });
    let mut bytes = BytesMut::new();
    encode_consumer_protocol_assignment(&mut bytes, &it, ApiVersion::new(1)).unwrap();
    bytes.freeze()
}
