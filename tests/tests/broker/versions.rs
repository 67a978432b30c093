//! Every advertised request does its job at every version in its range.

mod security;
mod security_requests;

use std::io::Write;

use larch_protocol::versions::Api;
use larch_protocol::wire::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, frame, message};
use larch_tests::raw::request::{self, LATEST};
use larch_tests::raw::{self, Connection, batch, records_in};
use larch_tests::{Broker, Larch, Transport, wait_for};

use crate::support::*;
use crate::{groups, transactions};

on_both!(
    every_request_works_at_every_version,
    a_too_new_api_versions_is_answered_and_the_connection_stays,
);

fn every_request_works_at_every_version(broker: &dyn Broker, prefix: &str) {
    for &api in Api::ALL {
        for version in api.versions() {
            println!("{} v{version}", api.name());
            let topic = format!("{prefix}-{}-{version}", api.name());
            let mut connection = with_topic(broker, &topic, &[]);
            connection.produce(&topic, 0, batch(["a", "b", "c"])).unwrap();
            let case = Case { broker, connection, topic, version };
            // No wildcard: a new request does not compile until it has a test.
            match api {
                Api::Produce if version < 3 => case.old_produce(),
                Api::Produce => case.produce(),
                Api::Fetch => case.fetch(),
                Api::ListOffsets => case.list_offsets(),
                Api::Metadata => case.metadata(),
                Api::FindCoordinator
                | Api::OffsetCommit
                | Api::OffsetFetch
                | Api::JoinGroup
                | Api::Heartbeat
                | Api::LeaveGroup
                | Api::SyncGroup
                | Api::DescribeGroups
                | Api::ListGroups
                | Api::DeleteGroups
                | Api::OffsetDelete
                | Api::ConsumerGroupHeartbeat
                | Api::ConsumerGroupDescribe => {
                    groups::versions::case(broker, &case.topic, api, version)
                }
                Api::ApiVersions => case.api_versions(),
                Api::CreateTopics => case.create_topics(),
                Api::DeleteTopics => case.delete_topics(),
                Api::DeleteRecords => case.delete_records(),
                Api::InitProducerId => case.init_producer_id(),
                Api::AddPartitionsToTxn
                | Api::AddOffsetsToTxn
                | Api::TxnOffsetCommit
                | Api::EndTxn
                | Api::WriteTxnMarkers
                | Api::DescribeProducers
                | Api::DescribeTransactions
                | Api::ListTransactions => {
                    transactions::versions::case(broker, &case.topic, api, version)
                }
                Api::OffsetForLeaderEpoch => case.offset_for_leader_epoch(),
                Api::DescribeConfigs => case.describe_configs(),
                Api::AlterConfigs => case.alter_configs(),
                Api::CreatePartitions => case.create_partitions(),
                Api::IncrementalAlterConfigs => case.incremental_alter_configs(),
                Api::DescribeCluster => case.describe_cluster(),
                Api::AlterReplicaLogDirs => case.alter_replica_log_dirs(),
                Api::DescribeLogDirs => case.describe_log_dirs(),
                Api::ElectLeaders => case.elect_leaders(),
                Api::AlterPartitionReassignments => case.alter_partition_reassignments(),
                Api::ListPartitionReassignments => case.list_partition_reassignments(),
                Api::DescribeTopicPartitions => case.describe_topic_partitions(),
                Api::SaslHandshake => case.sasl_handshake(),
                Api::SaslAuthenticate => case.sasl_authenticate(),
                Api::DescribeAcls => case.describe_acls(),
                Api::CreateAcls => case.create_acls(),
                Api::DeleteAcls => case.delete_acls(),
                Api::DescribeClientQuotas => case.quotas(1, version),
                Api::AlterClientQuotas => case.quotas(version, 1),
                Api::DescribeUserScramCredentials => case.users(0, version),
                Api::AlterUserScramCredentials => case.users(version, 0),
                Api::LarchAdmin => larch_admin(version),
            }
        }
    }
}

/// Apache Kafka has no such request, so this case brings its own broker.
fn larch_admin(version: i16) {
    use larch_protocol::admin::{Command, LarchAdminRequest};
    let larch = Larch::start();
    let reply = larch.connect().call(&LarchAdminRequest::new(&Command::ListDirs), version);
    let dirs = reply.content().unwrap().dirs;
    assert_eq!((dirs.len(), dirs[0].state.as_str()), (1, "online"));
    assert_eq!(larch.log_dirs()[0], *dirs[0].path);
}

fn a_too_new_api_versions_is_answered_and_the_connection_stays(broker: &dyn Broker, _: &str) {
    let mut connection = broker.connect();
    let mut too_new = raw::encode(7, &api_versions(4), 4);
    too_new[6..8].copy_from_slice(&99i16.to_be_bytes());
    connection.write_all(&too_new).unwrap();

    let reply = connection.read_frame().unwrap();
    let (id, reply) = frame::decode_response::<ApiVersionsRequest>(reply, 0).unwrap();
    assert_eq!((id, ErrorCode(reply.error_code)), (7, ErrorCode::UNSUPPORTED_VERSION));
    let own = reply.api_keys.iter().find(|api| api.api_key == Api::ApiVersions.key()).unwrap();
    assert!(own.min_version == 0 && own.max_version >= 4, "{own:?}");
    assert_eq!(connection.call(&api_versions(4), 4).error_code, 0);
}

#[test]
fn exactly_the_version_table_is_advertised_and_one_feature() {
    let reply = Larch::start().connect().call(&api_versions(4), 4);
    let mut advertised: Vec<_> =
        reply.api_keys.iter().map(|api| (api.api_key, api.min_version..=api.max_version)).collect();
    let mut table: Vec<_> = Api::ALL.iter().map(|api| (api.key(), api.versions())).collect();
    advertised.sort_by_key(|&(key, _)| key);
    table.sort_by_key(|&(key, _)| key);
    assert_eq!(advertised, table);
    let levels = reply.finalized_features.iter().map(|it| (&*it.name, it.max_version_level));
    assert_eq!(Vec::from_iter(levels), [("transaction.version", 2)]);
}

fn api_versions(version: i16) -> ApiVersionsRequest {
    if version < 3 {
        return ApiVersionsRequest::default();
    }
    message!(ApiVersionsRequest {
        client_software_name: "larch-tests".into(),
        client_software_version: "1".into()
    })
}

/// One version of one request, with a topic of its own that holds three records.
struct Case<'a> {
    broker: &'a dyn Broker,
    connection: Connection,
    topic: String,
    version: i16,
}

impl Case<'_> {
    fn call<R: RequestResponsePair>(&mut self, request: R) -> R::Response {
        self.connection.call(&request, self.version)
    }

    /// These versions are advertised only because older librdkafka looks for them.
    fn old_produce(mut self) {
        let request = request::produce(&self.topic, [(0, batch(["d"]))]);
        let mut frame = raw::encode(1, &request, 3);
        // Version 3 added a transactional id, of two bytes when null, after the client id.
        let body = 14 + usize::from(u16::from_be_bytes([frame[12], frame[13]]));
        frame.drain(body..body + 2);
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        frame[6..8].copy_from_slice(&self.version.to_be_bytes());
        self.connection.write_all(&frame).unwrap();
        assert_eq!(self.connection.wait_closed(), b"");
        assert_eq!(self.broker.connect().offsets(&self.topic, 0), 0..3);
    }

    fn produce(mut self) {
        let reply = self.call(request::produce(&self.topic, [(0, batch(["d"]))]));
        assert_eq!(produced(&reply), (ErrorCode::NONE, 3));
        let partition = &reply.responses[0].partition_responses[0];
        assert_eq!(partition.log_append_time_ms, -1);
        assert_eq!(partition.log_start_offset, if self.version >= 5 { 0 } else { -1 });
        assert_eq!(self.connection.read_values(&self.topic, 0), ["a", "b", "c", "d"]);
    }

    fn fetch(mut self) {
        let reply = self.call(request::fetch(&self.topic, [(0, 0)]));
        assert_eq!(records_in(&fetched(&reply)[0]).len(), 3);
        let partition = &reply.responses[0].partitions[0];
        assert_eq!((partition.high_watermark, partition.last_stable_offset), (3, 3));
        assert_eq!(partition.log_start_offset, if self.version >= 5 { 0 } else { -1 });
        assert_eq!(partition.preferred_read_replica, -1);
    }

    fn list_offsets(mut self) {
        let epoch = if self.version >= 4 { self.leader_epoch() } else { -1 };
        let reply = self.call(request::list_offsets(&self.topic, 0, LATEST));
        let found = &reply.topics[0].partitions[0];
        assert_eq!((found.error_code, found.offset, found.timestamp), (0, 3, -1));
        assert_eq!(found.leader_epoch, epoch);
    }

    fn metadata(mut self) {
        let reply = self.call(request::metadata(&[&self.topic], true));
        let [node] = &reply.brokers[..] else { panic!("{reply:?}") };
        self.assert_is_the_broker(node.node_id, &node.host, node.port);
        assert_eq!(reply.controller_id, if self.version >= 1 { 1 } else { -1 });
        assert_eq!(reply.cluster_id.is_some(), self.version >= 2);
        let [topic] = &reply.topics[..] else { panic!("{reply:?}") };
        assert_eq!((topic.error_code, topic.name.as_deref()), (0, Some(&*self.topic)));
        assert_eq!(topic.topic_id.is_zero(), self.version < 10);
        assert!(!topic.is_internal);
        let [partition] = &topic.partitions[..] else { panic!("{reply:?}") };
        assert_eq!(
            (partition.error_code, partition.partition_index, partition.leader_id),
            (0, 0, 1)
        );
        assert_eq!((&partition.replica_nodes, &partition.isr_nodes), (&vec![1], &vec![1]));
        assert_eq!(partition.leader_epoch >= 0, self.version >= 7);
    }

    fn api_versions(mut self) {
        let reply = self.call(api_versions(self.version));
        assert_eq!(reply.error_code, 0);
        for api in Api::ALL.iter().filter(|&&api| api != Api::LarchAdmin) {
            let listed = reply.api_keys.iter().find(|listed| listed.api_key == api.key()).unwrap();
            let range = listed.min_version..=listed.max_version;
            assert!(api.versions().all(|version| range.contains(&version)), "{api:?}: {range:?}");
        }
    }

    fn create_topics(mut self) {
        let name = format!("{}-new", self.topic);
        let mut request = request::create_topic(&name, 2, &[("retention.ms", "123456")]);
        request.topics[0].replication_factor = 1;
        let created = self.call(request).topics.remove(0);
        assert_eq!((created.error_code, &*created.name), (0, &*name));
        self.connection.wait_served(&name, 0..2);
        if self.version >= 5 {
            assert_eq!((created.num_partitions, created.replication_factor), (2, 1));
            let configs = created.configs.unwrap();
            let set = configs.iter().find(|config| &*config.name == "retention.ms").unwrap();
            assert_eq!((set.value.as_deref(), set.config_source), (Some("123456"), 1));
        }
        if self.version >= 7 {
            assert_eq!(created.topic_id, describe(&mut self.connection, &name).topic_id);
        }
    }

    fn delete_topics(mut self) {
        delete_topic(&mut self.connection, &self.topic, self.version);
    }

    fn delete_records(mut self) {
        let reply = self.call(request::delete_records(&self.topic, 0, 2));
        let partition = &reply.topics[0].partitions[0];
        assert_eq!((partition.error_code, partition.low_watermark), (0, 2));
        assert_eq!(self.connection.offsets(&self.topic, 0), 2..3);
    }

    /// The directory that holds the topic's one partition, and the size that it reports for it.
    fn log_dir(&mut self, version: i16) -> (StrBytes, i64) {
        let reply =
            self.connection.call(&message!(DescribeLogDirsRequest { topics: None }), version);
        let sizes = reply.results.into_iter().filter_map(|dir| {
            let topic = dir.topics.iter().find(|topic| *topic.name == self.topic)?;
            Some((dir.log_dir, topic.partitions[0].partition_size))
        });
        let [only] = sizes.collect::<Vec<_>>().try_into().unwrap();
        only
    }

    fn describe_log_dirs(mut self) {
        let (path, bytes) = self.log_dir(self.version);
        assert!(path.starts_with('/'), "{path}");
        assert_eq!(bytes, batch(["a", "b", "c"]).len() as i64);
    }

    fn alter_replica_log_dirs(mut self) {
        use alter_replica_log_dirs_request::{AlterReplicaLogDir, AlterReplicaLogDirTopic};
        let known = (self.log_dir(1).0, ErrorCode::NONE);
        for (path, expected) in [known, ("/no/such/dir".into(), ErrorCode::LOG_DIR_NOT_FOUND)] {
            let name = self.topic.as_str().into();
            let topics = vec![message!(AlterReplicaLogDirTopic { name, partitions: vec![0] })];
            let dirs = vec![message!(AlterReplicaLogDir { path, topics })];
            let reply = self.call(message!(AlterReplicaLogDirsRequest { dirs }));
            assert_eq!(ErrorCode(reply.results[0].partitions[0].error_code), expected);
        }
    }

    fn init_producer_id(mut self) {
        // Apache Kafka is still loading when it is first asked.
        let [first, second] = [(); 2].map(|()| {
            wait_for("a producer id", || {
                Some(self.call(init_producer_id())).filter(|reply| reply.error_code == 0)
            })
        });
        assert!(first.producer_id >= 0 && second.producer_id != first.producer_id);
        assert_eq!((first.producer_epoch, second.producer_epoch), (0, 0));
        transactions::versions::case(self.broker, &self.topic, Api::InitProducerId, self.version);
    }

    fn offset_for_leader_epoch(mut self) {
        let leader_epoch = self.leader_epoch();
        let partitions = vec![message!(OffsetForLeaderPartition { partition: 0, leader_epoch })];
        let topic =
            message!(OffsetForLeaderTopic { topic: self.topic.as_str().into(), partitions });
        let reply = self.call(message!(OffsetForLeaderEpochRequest { topics: vec![topic] }));
        let end = &reply.topics[0].partitions[0];
        assert_eq!((end.error_code, end.leader_epoch, end.end_offset), (0, leader_epoch, 3));
    }

    fn describe_configs(mut self) {
        let reply = self.call(describe_configs(TOPIC, &self.topic));
        let retention = config_in(&reply, "retention.ms");
        assert_eq!((retention.value.as_deref(), retention.config_source), (Some("604800000"), 5));
        const LONG: i8 = 5;
        assert_eq!(retention.config_type, if self.version >= 3 { LONG } else { 0 });
    }

    fn alter_configs(mut self) {
        let reply = self.call(replace_configs(&self.topic, &[("retention.ms", "7654321")]));
        assert_eq!(reply.responses[0].error_code, 0);
        wait_config(&mut self.connection, &self.topic, "retention.ms", "7654321");
    }

    fn create_partitions(mut self) {
        assert_eq!(self.call(create_partitions(&self.topic, 3)).results[0].error_code, 0);
        self.connection.wait_served(&self.topic, 0..3);
        assert_eq!(self.connection.produce(&self.topic, 2, batch(["new"])), Ok(0));
    }

    fn incremental_alter_configs(mut self) {
        let reply = self.call(alter_config(&self.topic, "retention.ms", SET, Some("7654321")));
        assert_eq!(reply.responses[0].error_code, 0);
        wait_config(&mut self.connection, &self.topic, "retention.ms", "7654321");
    }

    fn describe_cluster(mut self) {
        let reply = self.call(DescribeClusterRequest::default());
        assert_eq!((reply.error_code, reply.controller_id), (0, 1));
        let [node] = &reply.brokers[..] else { panic!("{reply:?}") };
        self.assert_is_the_broker(node.broker_id, &node.host, node.port);
        let metadata = self.connection.call(&request::metadata(&[], false), 12);
        assert_eq!(Some(reply.cluster_id), metadata.cluster_id);
    }

    fn elect_leaders(mut self) {
        use elect_leaders_request::TopicPartitions;
        let (needless, unknown) =
            (ErrorCode::ELECTION_NOT_NEEDED, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
        // Version 0 knows only the preferred election.
        for election_type in 0..=self.version.min(1) as i8 {
            for (topic, expected) in [(self.topic.clone(), needless), ("absent".into(), unknown)] {
                let named =
                    message!(TopicPartitions { topic: topic.into(), partitions: vec![0, 9] });
                let topic_partitions = Some(vec![named]);
                let reply =
                    self.call(message!(ElectLeadersRequest { election_type, topic_partitions }));
                let results = &reply.replica_election_results[0].partition_result;
                let results = results.iter().map(|it| (it.partition_id, ErrorCode(it.error_code)));
                assert_eq!(Vec::from_iter(results), [(0, expected), (9, unknown)]);
            }
            let all =
                self.call(message!(ElectLeadersRequest { election_type, topic_partitions: None }));
            let own = all.replica_election_results.iter().find(|it| *it.topic == self.topic);
            assert_eq!((all.error_code, own.unwrap().partition_result.len()), (0, 0));
        }
    }

    fn alter_partition_reassignments(mut self) {
        use alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
        let invalid = ErrorCode::INVALID_REPLICA_ASSIGNMENT;
        for (partition_index, replicas, expected) in [
            (0, Some(vec![1]), ErrorCode::NONE),
            (0, None, ErrorCode::NO_REASSIGNMENT_IN_PROGRESS),
            (0, Some(vec![]), invalid),
            (0, Some(vec![1, 1]), invalid),
            (0, Some(vec![9]), invalid),
            (0, Some(vec![-1]), invalid),
            (9, Some(vec![1]), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
            (-1, None, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
        ] {
            let partitions = vec![message!(ReassignablePartition { partition_index, replicas })];
            let name = self.topic.as_str().into();
            let topics = vec![message!(ReassignableTopic { name, partitions })];
            let reply = self.call(message!(AlterPartitionReassignmentsRequest { topics }));
            let result = &reply.responses[0].partitions[0];
            assert_eq!((reply.error_code, result.partition_index), (0, partition_index));
            assert_eq!(ErrorCode(result.error_code), expected, "{result:?}");
        }
    }

    fn list_partition_reassignments(mut self) {
        use list_partition_reassignments_request::ListPartitionReassignmentsTopics as Named;
        let named =
            |name: &str| message!(Named { name: name.into(), partition_indexes: vec![0, 9] });
        for topics in [None, Some(vec![named(&self.topic), named("absent")])] {
            let reply = self.call(message!(ListPartitionReassignmentsRequest { topics }));
            assert_eq!((reply.error_code, reply.topics.len()), (0, 0));
        }
    }

    fn describe_topic_partitions(mut self) {
        use describe_topic_partitions_request::{Cursor, TopicRequest};
        let (wide, absent) = (format!("{}-wide", self.topic), format!("{}-absent", self.topic));
        self.connection.create_topic(&wide, 4, &[]);
        let named = |name: &String| message!(TopicRequest { name: name.as_str().into() });
        let topics = [&wide, &self.topic].map(named).into();
        let mut request =
            message!(DescribeTopicPartitionsRequest { topics, response_partition_limit: 2 });
        let mut pages = Vec::new();
        while pages.is_empty() || request.cursor.is_some() {
            let reply = self.call(request.clone());
            let mut page = Vec::new();
            for topic in &reply.topics {
                assert!(topic.error_code == 0 && !topic.topic_id.is_zero(), "{topic:?}");
                for it in &topic.partitions {
                    assert_eq!((it.leader_id, &it.isr_nodes), (1, &vec![1]));
                    assert_eq!(it.eligible_leader_replicas, Some(vec![]));
                    page.push((topic.name.as_deref() == Some(&wide), it.partition_index));
                }
            }
            pages.push(page);
            request.cursor = reply.next_cursor.map(|it| {
                message!(Cursor { topic_name: it.topic_name, partition_index: it.partition_index })
            });
        }
        assert_eq!(
            pages,
            [vec![(false, 0), (true, 0)], vec![(true, 1), (true, 2)], vec![(true, 3)]]
        );

        request.topics = vec![named(&absent)];
        let code = |reply: DescribeTopicPartitionsResponse| ErrorCode(reply.topics[0].error_code);
        assert_eq!(code(self.call(request.clone())), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
        request.cursor = Some(message!(Cursor { topic_name: wide.into(), partition_index: 0 }));
        assert_eq!(code(self.call(request)), ErrorCode::INVALID_REQUEST);
    }

    fn leader_epoch(&mut self) -> i32 {
        describe(&mut self.connection, &self.topic).partitions[0].leader_epoch
    }

    #[track_caller]
    fn assert_is_the_broker(&self, id: i32, host: &str, port: i32) {
        assert_eq!((id, format!("{host}:{port}")), (1, self.broker.address(Transport::Plain)));
    }
}
