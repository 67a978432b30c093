//! Members of either protocol, and an operator.

use std::collections::BTreeSet;

use bytes::{Bytes, BytesMut};
use larch_protocol::wire::consumer_group_heartbeat_request::TopicPartitions;
use larch_protocol::wire::join_group_request::JoinGroupRequestProtocol;
use larch_protocol::wire::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use larch_protocol::wire::offset_fetch_request::OffsetFetchRequestGroup;
use larch_protocol::wire::sync_group_request::SyncGroupRequestAssignment;
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::Connection;
use larch_tests::{Broker, wait_for, wait_until};

/// No test lasts as long, so only an event ends a session or a rebalance.
pub const LONG_MS: i32 = 1_000_000;

/// A group, and a topic of the same name.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub broker: &'a dyn Broker,
    pub name: &'a str,
}

impl<'a> Group<'a> {
    /// Creates the topic, and waits until the coordinator serves.
    pub fn new(broker: &'a dyn Broker, name: &'a str, partitions: i32) -> Group<'a> {
        broker.connect().create_topic(name, partitions, &[]);
        Group { broker, name }.served()
    }

    pub fn served(self) -> Self {
        let mut connection = self.broker.connect();
        wait_until("a coordinator", || {
            let found = connection.call(&message!(FindCoordinatorRequest { key: self.id() }), 3);
            found.error_code == 0 && self.fetch(None, -1).error_code == 0
        });
        self
    }

    pub fn id(self) -> StrBytes {
        self.name.into()
    }

    pub fn call<R: RequestResponsePair>(self, request: R, version: i16) -> R::Response {
        self.broker.connect().call(&request, version)
    }

    /// A commit for one partition, from no member.
    pub fn commit_request(
        self,
        partition_index: i32,
        committed_offset: i64,
    ) -> OffsetCommitRequest {
        let partitions =
            vec![message!(OffsetCommitRequestPartition { partition_index, committed_offset })];
        let topics = vec![message!(OffsetCommitRequestTopic { name: self.id(), partitions })];
        message!(OffsetCommitRequest { group_id: self.id(), topics })
    }

    pub fn send_commit(self, request: OffsetCommitRequest, version: i16) -> ErrorCode {
        ErrorCode(self.call(request, version).topics[0].partitions[0].error_code)
    }

    pub fn commit(self, partition: i32, offset: i64) -> ErrorCode {
        self.commit_as("", -1, partition, offset)
    }

    pub fn commit_as(self, member: &str, epoch: i32, partition: i32, offset: i64) -> ErrorCode {
        let mut request = self.commit_request(partition, offset);
        (request.member_id, request.generation_id_or_member_epoch) = (member.into(), epoch);
        self.send_commit(request, 9)
    }

    /// Asks for all of the group's offsets.
    pub fn fetch(
        self,
        member: Option<&str>,
        member_epoch: i32,
    ) -> offset_fetch_response::OffsetFetchResponseGroup {
        let (group_id, member_id) = (self.id(), member.map(Into::into));
        let group =
            message!(OffsetFetchRequestGroup { group_id, member_id, member_epoch, topics: None });
        self.call(message!(OffsetFetchRequest { groups: vec![group] }), 9).groups.remove(0)
    }

    /// Partitions and their offsets, in order.
    pub fn offsets(self) -> Vec<(i32, i64)> {
        let fetched = self.fetch(None, -1);
        assert_eq!(ErrorCode(fetched.error_code), ErrorCode::NONE);
        let partitions = fetched.topics.iter().flat_map(|topic| &topic.partitions);
        let sorted: BTreeSet<_> =
            partitions.map(|it| (it.partition_index, it.committed_offset)).collect();
        sorted.into_iter().collect()
    }

    pub fn delete_offset(self, partition_index: i32) -> ErrorCode {
        use offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
        let partitions = vec![message!(OffsetDeleteRequestPartition { partition_index })];
        let topics = vec![message!(OffsetDeleteRequestTopic { name: self.id(), partitions })];
        let reply = self.call(message!(OffsetDeleteRequest { group_id: self.id(), topics }), 0);
        ErrorCode(reply.topics.first().map_or(reply.error_code, |it| it.partitions[0].error_code))
    }

    pub fn delete(self, version: i16) -> ErrorCode {
        let request = message!(DeleteGroupsRequest { groups_names: vec![self.id()] });
        ErrorCode(self.call(request, version).results[0].error_code)
    }

    pub fn describe_classic(self, version: i16) -> describe_groups_response::DescribedGroup {
        let request = message!(DescribeGroupsRequest { groups: vec![self.id()] });
        self.call(request, version).groups.remove(0)
    }

    pub fn describe_consumer(
        self,
        version: i16,
    ) -> consumer_group_describe_response::DescribedGroup {
        let request = message!(ConsumerGroupDescribeRequest { group_ids: vec![self.id()] });
        self.call(request, version).groups.remove(0)
    }

    pub fn listed(
        self,
        request: ListGroupsRequest,
        version: i16,
    ) -> Option<list_groups_response::ListedGroup> {
        let answered = || Some(self.call(request.clone(), version)).filter(|it| it.error_code == 0);
        wait_for("a list", answered).groups.into_iter().find(|it| *it.group_id == *self.name)
    }

    /// Its type and state, such as `classic Stable`.
    pub fn standing(self) -> String {
        let listed = self.listed(ListGroupsRequest::default(), 5);
        listed.map_or("gone".into(), |it| format!("{} {}", it.group_type, it.group_state))
    }

    #[track_caller]
    pub fn wait_standing(self, standing: &str) {
        wait_until(&format!("the group to be {standing}"), || self.standing() == standing);
    }

    pub fn classic(self) -> Classic {
        let (name, metadata) = ("range".into(), self.subscription(&[]));
        let join = message!(JoinGroupRequest {
            group_id: self.id(),
            session_timeout_ms: LONG_MS,
            rebalance_timeout_ms: LONG_MS,
            protocol_type: "consumer".into(),
            protocols: vec![message!(JoinGroupRequestProtocol { name, metadata })],
        });
        Classic { connection: self.broker.connect(), join, version: 9, generation: -1 }
    }

    /// A classic member that has the group to itself, and all of `partitions`.
    pub fn sole_classic(self, partitions: &[i32]) -> Classic {
        let mut member = self.classic();
        assert_eq!(member.join().error_code, 0);
        let shares = [(member.id(), self.assignment(partitions))];
        assert_eq!(member.sync(&shares).error_code, 0);
        member
    }

    pub fn consumer(self, member: &str) -> Consumer {
        let request = message!(ConsumerGroupHeartbeatRequest {
            group_id: self.id(),
            member_id: member.into(),
            rebalance_timeout_ms: LONG_MS,
            subscribed_topic_names: Some(vec![self.id()]),
            topic_partitions: Some(Vec::new()),
        });
        Consumer { connection: self.broker.connect(), request, version: 1 }
    }

    pub fn subscription(self, owned: &[i32]) -> Bytes {
        use consumer_protocol_subscription::TopicPartition;
        let owned_partitions =
            vec![message!(TopicPartition { topic: self.id(), partitions: owned.to_vec() })];
        let it =
            message!(ConsumerProtocolSubscription { topics: vec![self.id()], owned_partitions });
        let mut bytes = BytesMut::new();
        encode_consumer_protocol_subscription(&mut bytes, &it, ApiVersion::new(1)).unwrap();
        bytes.freeze()
    }

    pub fn assignment(self, partitions: &[i32]) -> Bytes {
        use consumer_protocol_assignment::TopicPartition;
        let assigned_partitions =
            vec![message!(TopicPartition { topic: self.id(), partitions: partitions.to_vec() })];
        let it = message!(ConsumerProtocolAssignment { assigned_partitions });
        let mut bytes = BytesMut::new();
        encode_consumer_protocol_assignment(&mut bytes, &it, ApiVersion::new(1)).unwrap();
        bytes.freeze()
    }
}

/// The partitions in a classic assignment.
pub fn partitions_in(assignment: Bytes) -> Vec<i32> {
    let (_, it) = decode_consumer_protocol_assignment(assignment, DecodeLimits::default()).unwrap();
    sorted(it.assigned_partitions.into_iter().flat_map(|topic| topic.partitions))
}

pub fn sorted(partitions: impl IntoIterator<Item = i32>) -> Vec<i32> {
    let mut partitions = Vec::from_iter(partitions);
    partitions.sort();
    partitions
}

/// A member that speaks the classic protocol.
pub struct Classic {
    pub connection: Connection,
    /// What it joins with, which holds its ids.
    pub join: JoinGroupRequest,
    /// Of JoinGroup.
    pub version: i16,
    pub generation: i32,
}

impl Classic {
    pub fn id(&self) -> StrBytes {
        self.join.member_id.clone()
    }

    /// Sends JoinGroup, after fetching an id if it needs one.
    pub fn start_join(&mut self) {
        if self.version >= 4 && self.id().is_empty() && self.join.group_instance_id.is_none() {
            let reply = self.connection.call(&self.join, self.version);
            assert_eq!(ErrorCode(reply.error_code), ErrorCode::MEMBER_ID_REQUIRED);
            self.join.member_id = reply.member_id;
        }
        self.connection.send(&self.join, self.version);
    }

    pub fn finish_join(&mut self) -> JoinGroupResponse {
        let reply = self.connection.receive::<JoinGroupRequest>();
        if reply.error_code == 0 {
            (self.join.member_id, self.generation) = (reply.member_id.clone(), reply.generation_id);
        }
        reply
    }

    pub fn join(&mut self) -> JoinGroupResponse {
        self.start_join();
        self.finish_join()
    }

    /// What one JoinGroup is answered with.
    pub fn try_join(&mut self) -> ErrorCode {
        ErrorCode(self.connection.call(&self.join, self.version).error_code)
    }

    pub fn sync_request(&self, shares: &[(StrBytes, Bytes)]) -> SyncGroupRequest {
        let shares = shares.iter().cloned().map(|(member_id, assignment)| {
            message!(SyncGroupRequestAssignment { member_id, assignment })
        });
        message!(SyncGroupRequest {
            group_id: self.join.group_id.clone(),
            generation_id: self.generation,
            member_id: self.id(),
            group_instance_id: self.join.group_instance_id.clone(),
            protocol_type: Some(self.join.protocol_type.clone()),
            protocol_name: Some("range".into()),
            assignments: shares.collect(),
        })
    }

    pub fn sync(&mut self, shares: &[(StrBytes, Bytes)]) -> SyncGroupResponse {
        self.connection.call(&self.sync_request(shares), 5)
    }

    pub fn heartbeat_request(&self) -> HeartbeatRequest {
        message!(HeartbeatRequest {
            group_id: self.join.group_id.clone(),
            generation_id: self.generation,
            member_id: self.id(),
            group_instance_id: self.join.group_instance_id.clone(),
        })
    }

    pub fn heartbeat(&mut self) -> ErrorCode {
        ErrorCode(self.connection.call(&self.heartbeat_request(), 4).error_code)
    }

    #[track_caller]
    pub fn wait_for_rebalance(&mut self) {
        wait_until("a rebalance", || self.heartbeat() == ErrorCode::REBALANCE_IN_PROGRESS);
    }

    pub fn leave(&mut self, version: i16) -> ErrorCode {
        let mut request = message!(LeaveGroupRequest { group_id: self.join.group_id.clone() });
        let member_id = self.id();
        match version {
            ..3 => request.member_id = member_id,
            _ => {
                request.members = vec![message!(leave_group_request::MemberIdentity { member_id })]
            }
        }
        let reply = self.connection.call(&request, version);
        ErrorCode(reply.members.first().map_or(reply.error_code, |it| it.error_code))
    }
}

/// A member that speaks the consumer protocol, and obeys at once.
pub struct Consumer {
    pub connection: Connection,
    /// Its next heartbeat, which holds its epoch and what it owns.
    pub request: ConsumerGroupHeartbeatRequest,
    pub version: i16,
}

impl Consumer {
    pub fn heartbeat(&mut self) -> ErrorCode {
        let reply = self.connection.call(&self.request, self.version);
        if reply.error_code == 0 {
            assert!(reply.heartbeat_interval_ms > 0 || reply.member_epoch < 0, "{reply:?}");
            self.request.member_epoch = reply.member_epoch;
            self.request.member_id = reply.member_id.unwrap();
        }
        if let Some(assignment) = reply.assignment {
            let owned = assignment.topic_partitions.into_iter().map(|it| {
                message!(TopicPartitions { topic_id: it.topic_id, partitions: it.partitions })
            });
            self.request.topic_partitions = Some(owned.collect());
        }
        ErrorCode(reply.error_code)
    }

    /// Sends a heartbeat with another epoch than its own.
    pub fn heartbeat_at(&mut self, epoch: i32) -> ErrorCode {
        let mut request = self.request.clone();
        request.member_epoch = epoch;
        ErrorCode(self.connection.call(&request, self.version).error_code)
    }

    pub fn epoch(&self) -> i32 {
        self.request.member_epoch
    }

    /// The partitions of all its topics.
    pub fn owned(&self) -> Vec<i32> {
        sorted(self.request.topic_partitions.iter().flatten().flat_map(|it| it.partitions.clone()))
    }

    #[track_caller]
    pub fn wait_owning(&mut self, count: usize) {
        wait_until(&format!("a member to own {count} partitions"), || {
            assert_eq!(self.heartbeat(), ErrorCode::NONE);
            self.owned().len() == count
        });
    }
}
