//! Each request, in a form that reads or changes something real.

use std::collections::BTreeSet;
use std::io::Write;

use larch_protocol::acl::{Acl, Operation, ResourceType};
use larch_protocol::admin::{Command, LarchAdminRequest};
use larch_protocol::versions::Api;
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, frame, message};
use larch_tests::Broker;
use larch_tests::raw::request::{self, LATEST};
use larch_tests::raw::transactor::{Style, Transactor, added};
use larch_tests::raw::{self, Connection, batch};

use super::members::{Classic, Consumer, Group};
use super::security_requests::*;
use super::site::{OK, allow};
use super::support::*;

/// What a scene has besides its name. A reply may hold one only if its request does.
const RECORD: &str = "secret record";
const NOTE: &str = "secret note of a commit";
const RETENTION: &str = "987654321987";
const MEMBER: &str = "secret-member";
const USER: &str = "secret-user";
const CLIENT: &str = "secret-client";

/// Who is in a scene's group.
#[derive(Clone, Copy, PartialEq)]
pub enum Cast {
    Nobody,
    Classic,
    Consumer,
    /// Nobody, and a producer has a transaction open.
    Producer,
}

impl Cast {
    pub fn for_request(api: Api) -> Cast {
        match api {
            Api::JoinGroup | Api::SyncGroup | Api::Heartbeat | Api::LeaveGroup => Cast::Classic,
            Api::DescribeGroups => Cast::Classic,
            Api::ConsumerGroupHeartbeat | Api::ConsumerGroupDescribe => Cast::Consumer,
            Api::AddPartitionsToTxn | Api::AddOffsetsToTxn | Api::TxnOffsetCommit => Cast::Producer,
            Api::EndTxn | Api::WriteTxnMarkers | Api::DescribeProducers => Cast::Producer,
            Api::DescribeTransactions | Api::ListTransactions => Cast::Producer,
            _ => Cast::Nobody,
        }
    }
}

/// A topic with a record and a config, a group of the same name with a commit, an ACL, a user and a
/// quota.
pub struct Scene<'a> {
    pub group: Group<'a>,
    log_dir: StrBytes,
    classic: Option<Classic>,
    consumer: Option<Consumer>,
    pub producer: Option<Transactor>,
    /// What nobody without rights may learn, by kind.
    pub secrets: Vec<(&'static str, Vec<u8>)>,
}

impl<'a> Scene<'a> {
    pub fn new(broker: &'a dyn Broker, name: &'a str, cast: Cast) -> Scene<'a> {
        let mut root = broker.connect();
        root.create_topic(name, 1, &[("retention.ms", RETENTION)]);
        root.produce(name, 0, batch([RECORD])).unwrap();
        let group = Group { broker, name }.served();
        let mut commit = group.commit_request(0, 1);
        commit.topics[0].partitions[0].committed_metadata = Some(NOTE.into());
        let codes = [
            group.send_commit(commit, 9).0,
            root.call(&create_acls(&[users_acl(Operation::Read)]), 3).results[0].error_code,
            root.call(&put_user(USER, 4096), 0).results[0].error_code,
            root.call(&set_quota(CLIENT, 1000.0), 1).entries[0].error_code,
        ];
        assert_eq!(codes, [0; 4]);
        let classic = (cast == Cast::Classic).then(|| group.sole_classic(&[0]));
        let mut consumer = (cast == Cast::Consumer).then(|| group.consumer(MEMBER));
        consumer.iter_mut().for_each(|member| member.wait_owning(1));
        let mut producer =
            (cast == Cast::Producer).then(|| Transactor::start(broker, name, Style::Old));
        if let Some(producer) = &mut producer {
            producer.write(broker, name, 0, &[RECORD]).unwrap();
            producer.commit_offset(broker, name, name, 2).unwrap();
        }

        let member = classic.as_ref().map_or(MEMBER.into(), Classic::id);
        let dirs = root.call(&DescribeLogDirsRequest::default(), 4).results;
        let log_dir = dirs[0].log_dir.clone();
        let secrets = vec![
            ("name", name.into()),
            ("topic id", describe(&mut root, name).topic_id.to_bytes().into()),
            ("record", RECORD.into()),
            ("commit", NOTE.into()),
            ("config", RETENTION.into()),
            ("member", member.as_str().into()),
            ("user", USER.into()),
            ("quota", CLIENT.into()),
            ("directory", log_dir.as_str().into()),
        ];
        Scene { group, log_dir, classic, consumer, producer, secrets }
    }
}

fn users_acl(operation: Operation) -> Acl {
    Acl { principal: format!("User:{USER}"), ..allow(operation, ResourceType::Topic, "any") }
}

/// Sends requests about a scene, and notes what their replies give away.
pub struct Visitor<'a> {
    pub connection: &'a mut Connection,
    pub scene: &'a Scene<'a>,
    pub version: i16,
    /// The kinds of secret that a reply has held, and its request has not.
    pub learned: BTreeSet<&'static str>,
}

impl<'a> Visitor<'a> {
    pub fn new(connection: &'a mut Connection, scene: &'a Scene<'a>, version: i16) -> Visitor<'a> {
        Visitor { connection, scene, version, learned: BTreeSet::new() }
    }

    pub fn call<R: RequestResponsePair>(&mut self, request: R) -> R::Response {
        let sent = raw::encode(0, &request, self.version);
        self.connection.write_all(&sent).unwrap();
        let received = self.connection.read_frame().unwrap();
        for (kind, secret) in &self.scene.secrets {
            let holds = |bytes: &[u8]| bytes.windows(secret.len()).any(|it| it == secret);
            if holds(&received) && !holds(&sent) {
                self.learned.insert(kind);
            }
        }
        frame::decode_response::<R>(received, self.version).unwrap().1
    }

    /// Gives the reply's code, or nothing if the reply is a list that leaves the scene out. For
    /// CreateTopics, the scene's topic must have been deleted if it is to succeed.
    pub fn attempt(&mut self, api: Api) -> Option<ErrorCode> {
        let (scene, version) = (self.scene, self.version);
        let (group, name, id) = (scene.group, scene.group.name, scene.group.id());
        let classic = || scene.classic.as_ref().unwrap();
        let producer = || scene.producer.as_ref().unwrap();
        // No wildcard: a new request does not compile until it is tried here.
        let code = match api {
            Api::ApiVersions => {
                let software = || if version >= 3 { "tests" } else { "" }.into();
                let request = message!(ApiVersionsRequest {
                    client_software_name: software(),
                    client_software_version: software()
                });
                self.call(request).error_code
            }
            Api::SaslHandshake => {
                let code = self.call(SaslHandshakeRequest::default()).error_code;
                unless(ErrorCode::ILLEGAL_SASL_STATE, code)
            }
            Api::SaslAuthenticate => {
                let code = self.call(SaslAuthenticateRequest::default()).error_code;
                unless(ErrorCode::ILLEGAL_SASL_STATE, code)
            }
            Api::DescribeCluster => self.call(DescribeClusterRequest::default()).error_code,

            Api::Produce => produced(&self.call(request::produce(name, [(0, batch(["new"]))]))).0.0,
            Api::InitProducerId => self.call(init_producer_id()).error_code,
            Api::Fetch => {
                self.call(request::fetch(name, [(0, 0)])).responses[0].partitions[0].error_code
            }
            Api::ListOffsets => {
                let reply = self.call(request::list_offsets(name, 0, LATEST));
                let found = &reply.topics[0].partitions[0];
                assert_eq!(found.offset, if found.error_code == 0 { 1 } else { -1 });
                found.error_code
            }
            Api::OffsetForLeaderEpoch => {
                use offset_for_leader_epoch_request::*;
                let partitions = vec![OffsetForLeaderPartition::default()];
                let topics = vec![message!(OffsetForLeaderTopic { topic: id, partitions })];
                let reply = self.call(message!(OffsetForLeaderEpochRequest { topics }));
                let found = &reply.topics[0].partitions[0];
                assert!(found.error_code == 0 || found.end_offset == -1, "{found:?}");
                found.error_code
            }
            Api::DeleteRecords => {
                self.call(request::delete_records(name, 0, 1)).topics[0].partitions[0].error_code
            }

            Api::AddPartitionsToTxn => added(&self.call(producer().add_request(name, &[0])))[0].0,
            Api::AddOffsetsToTxn => self.call(producer().add_offsets_request(name)).error_code,
            Api::TxnOffsetCommit => {
                self.call(producer().commit_request(name, name, 3)).topics[0].partitions[0]
                    .error_code
            }
            Api::EndTxn => self.call(producer().end_request(true)).error_code,
            Api::WriteTxnMarkers => {
                let reply = self.call(producer().abort_request(name, 0));
                reply.markers[0].topics[0].partitions[0].error_code
            }
            Api::DescribeProducers => {
                use describe_producers_request::TopicRequest;
                let topics = vec![message!(TopicRequest { name: id, partition_indexes: vec![0] })];
                let reply = self.call(message!(DescribeProducersRequest { topics }));
                let found = &reply.topics[0].partitions[0];
                assert_eq!(found.active_producers.is_empty(), found.error_code != 0);
                found.error_code
            }
            Api::DescribeTransactions => {
                let request = message!(DescribeTransactionsRequest { transactional_ids: vec![id] });
                let found = self.call(request).transaction_states.remove(0);
                assert_eq!(found.topics, [], "the manual's right does not show the topics");
                found.error_code
            }
            Api::ListTransactions => {
                let reply = self.call(ListTransactionsRequest::default());
                reply.transaction_states.iter().find(|it| it.transactional_id == id)?;
                reply.error_code
            }

            Api::Metadata => {
                let topic = self.call(request::metadata(&[name], true)).topics.remove(0);
                assert_eq!(topic.partitions.is_empty(), topic.error_code != 0);
                topic.error_code
            }
            Api::DescribeTopicPartitions => {
                let topics =
                    vec![message!(describe_topic_partitions_request::TopicRequest { name: id })];
                self.call(message!(DescribeTopicPartitionsRequest { topics })).topics[0].error_code
            }
            Api::CreateTopics => {
                self.call(request::create_topic(name, 1, &[])).topics[0].error_code
            }
            Api::DeleteTopics => self.call(delete_topics(name, version)).responses[0].error_code,
            Api::CreatePartitions => self.call(create_partitions(name, 2)).results[0].error_code,
            Api::DescribeConfigs => self.call(describe_configs(TOPIC, name)).results[0].error_code,
            Api::AlterConfigs => self.call(replace_configs(name, &[])).responses[0].error_code,
            Api::IncrementalAlterConfigs => {
                self.call(alter_config(name, "retention.ms", DELETE, None)).responses[0].error_code
            }

            Api::FindCoordinator if version < 4 => {
                self.call(message!(FindCoordinatorRequest { key: id })).error_code
            }
            Api::FindCoordinator => {
                let request = message!(FindCoordinatorRequest { coordinator_keys: vec![id] });
                self.call(request).coordinators[0].error_code
            }
            Api::JoinGroup => self.call(classic().join.clone()).error_code,
            Api::SyncGroup => {
                let mut request = classic().sync_request(&[]);
                if version < 5 {
                    (request.protocol_type, request.protocol_name) = (None, None);
                }
                self.call(request).error_code
            }
            Api::Heartbeat => self.call(classic().heartbeat_request()).error_code,
            Api::LeaveGroup => {
                let (member_id, mut request) =
                    (classic().id(), message!(LeaveGroupRequest { group_id: id }));
                match version {
                    ..3 => request.member_id = member_id,
                    _ => {
                        request.members =
                            vec![message!(leave_group_request::MemberIdentity { member_id })]
                    }
                }
                self.call(request).error_code
            }
            Api::ConsumerGroupHeartbeat => self.call(group.consumer("newcomer").request).error_code,
            Api::OffsetCommit => {
                self.call(group.commit_request(0, 0)).topics[0].partitions[0].error_code
            }
            Api::OffsetFetch => self.fetch_offset(),
            Api::OffsetDelete => {
                use offset_delete_request::*;
                let partitions = vec![OffsetDeleteRequestPartition::default()];
                let topics =
                    vec![message!(OffsetDeleteRequestTopic { name: id.clone(), partitions })];
                let reply = self.call(message!(OffsetDeleteRequest { group_id: id, topics }));
                reply.topics.first().map_or(reply.error_code, |it| it.partitions[0].error_code)
            }
            Api::ListGroups => {
                let reply = self.call(ListGroupsRequest::default());
                assert_eq!(reply.error_code, 0);
                reply.groups.iter().find(|it| it.group_id == id).map(|_| 0)?
            }
            Api::DescribeGroups => {
                self.call(message!(DescribeGroupsRequest { groups: vec![id] })).groups[0].error_code
            }
            Api::ConsumerGroupDescribe => {
                assert!(scene.consumer.is_some());
                let request = message!(ConsumerGroupDescribeRequest { group_ids: vec![id] });
                self.call(request).groups[0].error_code
            }
            Api::DeleteGroups => {
                self.call(message!(DeleteGroupsRequest { groups_names: vec![id] })).results[0]
                    .error_code
            }

            Api::DescribeLogDirs => {
                let reply = self.call(message!(DescribeLogDirsRequest { topics: None }));
                (version >= 3 || !reply.results.is_empty()).then_some(reply.error_code)?
            }
            Api::AlterReplicaLogDirs => {
                use alter_replica_log_dirs_request::*;
                let topics =
                    vec![message!(AlterReplicaLogDirTopic { name: id, partitions: vec![0] })];
                let path = scene.log_dir.clone();
                let dirs = vec![message!(AlterReplicaLogDir { path, topics })];
                let reply = self.call(message!(AlterReplicaLogDirsRequest { dirs }));
                reply.results[0].partitions[0].error_code
            }
            Api::ElectLeaders => {
                let named = message!(elect_leaders_request::TopicPartitions {
                    topic: id,
                    partitions: vec![0]
                });
                let reply = self
                    .call(message!(ElectLeadersRequest { topic_partitions: Some(vec![named]) }));
                let code = reply.replica_election_results[0].partition_result[0].error_code;
                unless(ErrorCode::ELECTION_NOT_NEEDED, code)
            }
            Api::AlterPartitionReassignments => {
                use alter_partition_reassignments_request::*;
                let partitions = vec![message!(ReassignablePartition { replicas: Some(vec![1]) })];
                let topics = vec![message!(ReassignableTopic { name: id, partitions })];
                self.call(message!(AlterPartitionReassignmentsRequest { topics })).error_code
            }
            Api::ListPartitionReassignments => {
                self.call(message!(ListPartitionReassignmentsRequest { topics: None })).error_code
            }
            Api::DescribeAcls => self.call(describe_acls()).error_code,
            Api::CreateAcls => {
                self.call(create_acls(&[users_acl(Operation::All)])).results[0].error_code
            }
            Api::DeleteAcls => {
                self.call(delete_acls(&format!("User:{USER}"))).filter_results[0].error_code
            }
            Api::DescribeClientQuotas => {
                self.call(DescribeClientQuotasRequest::default()).error_code
            }
            Api::AlterClientQuotas => self.call(set_quota(CLIENT, 2000.0)).entries[0].error_code,
            Api::DescribeUserScramCredentials => {
                self.call(message!(DescribeUserScramCredentialsRequest { users: None })).error_code
            }
            Api::AlterUserScramCredentials => self.call(put_user(USER, 8192)).results[0].error_code,
            Api::LarchAdmin => self.command(&Command::ListDirs).0,
        };
        Some(ErrorCode(code))
    }

    pub fn command(&mut self, command: &Command) -> ErrorCode {
        self.call(LarchAdminRequest::new(command)).content().unwrap().error
    }

    fn fetch_offset(&mut self) -> i16 {
        use offset_fetch_request::*;
        let (name, group_id) = (self.scene.group.id(), self.scene.group.id());
        let partition_indexes = vec![0];
        let (code, offset) = if self.version < 8 {
            let topics = Some(vec![message!(OffsetFetchRequestTopic { name, partition_indexes })]);
            let reply = self.call(message!(OffsetFetchRequest { group_id, topics }));
            let found = reply.topics.first().map(|it| &it.partitions[0]);
            found.map_or((reply.error_code, -1), |it| (it.error_code, it.committed_offset))
        } else {
            let topics = Some(vec![message!(OffsetFetchRequestTopics { name, partition_indexes })]);
            let groups = vec![message!(OffsetFetchRequestGroup { group_id, topics })];
            let reply = self.call(message!(OffsetFetchRequest { groups })).groups.remove(0);
            let found = reply.topics.first().map(|it| &it.partitions[0]);
            found.map_or((reply.error_code, -1), |it| (it.error_code, it.committed_offset))
        };
        assert_eq!(offset, if code == 0 { 1 } else { -1 });
        code
    }
}

/// For a request whose handler answers with `usual`.
fn unless(usual: ErrorCode, code: i16) -> i16 {
    assert_ne!(code, OK.0);
    if code == usual.0 { OK.0 } else { code }
}
