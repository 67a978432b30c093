//! No bytes make admission or request decoding panic, and what they accept is sound.
//!
//! Random bytes rarely get past the first check, so most inputs are good ones with a few changes.

use bytes::{Bytes, BytesMut};
use larch_protocol::batch::{Batch, BatchBuilder, HEADER_BYTES, Rules, admit};
use larch_protocol::compression::Codec;
use larch_protocol::frame::{self, LENGTH_BYTES};
use larch_protocol::versions::Api;
use larch_protocol::wire::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::reseal;

/// Bytes to write, and where.
type Edit = (Index, Vec<u8>);

/// Mostly the small, the negative and the huge, as fixed-width numbers and as varints.
fn any_chunk() -> impl Strategy<Value = Vec<u8>> {
    let edges: &[&[u8]] = &[
        &[0],
        &[1],
        &[2],
        &[0, 0],
        &[0, 0, 0, 1],
        &[0xff; 2],
        &[0xff; 4],
        &[0xff; 10],
        &[0x7f, 0xff, 0xff, 0xff],
        &[0x80, 0, 0, 0],
        &[0xfe, 0xff, 0xff, 0xff, 0x0f],
    ];
    prop_oneof![4 => select(edges.to_vec()).prop_map(Vec::from), 1 => vec(any::<u8>(), 1..5)]
}

fn any_edits() -> impl Strategy<Value = Vec<Edit>> {
    vec((any::<Index>(), any_chunk()), 0..4)
}

fn apply(edits: &[Edit], bytes: &mut [u8]) {
    for (at, new) in edits {
        let at = at.index(bytes.len());
        bytes[at..].iter_mut().zip(new).for_each(|(old, new)| *old = *new);
    }
}

fn any_rules() -> impl Strategy<Value = Rules> {
    let limit = || select(vec![0, 100, 1 << 20, 1 << 20]);
    let window = || select(vec![0, i64::MAX - 1, i64::MAX]);
    let codec = proptest::option::of(select(Codec::ALL.to_vec()));
    (limit(), limit(), codec, any::<bool>(), window(), window()).prop_map(|rules| Rules {
        batch_bytes_max: rules.0,
        decompressed_bytes_max: rules.1,
        codec: rules.2,
        log_append_time: rules.3,
        before_max_ms: rules.4,
        after_max_ms: rules.5,
        ..Rules::ANY
    })
}

fn sample(codec: Codec) -> Vec<u8> {
    let mut builder = BatchBuilder::new();
    builder.push(5, Some(b"key"), None, &[(b"name", Some(b"value")), (b"null", None)]);
    builder.push(9, None, Some(&[b'v'; 30]), &[]);
    builder.build(codec, None).into()
}

/// Whatever is admitted reads back whole, within its limit.
fn admit_and_check(bytes: Bytes, rules: &Rules, now_ms: i64) {
    let Ok(admitted) = admit(bytes, rules, now_ms) else { return };
    let batch = Batch::parse(admitted.bytes()).unwrap();
    batch.verify_crc().unwrap();
    assert_eq!((&batch.header, batch.bytes().len()), (admitted.header(), admitted.bytes().len()));
    assert!(batch.bytes().len() <= rules.batch_bytes_max);
    let body = batch.body(usize::MAX).unwrap();
    let offsets = batch.header.records(&body).map(|record| record.unwrap().offset.0);
    assert!(offsets.eq(0..batch.header.end_offset().0));
}

/// Decodes an empty request with `tail` in place of its end. Whatever decodes can be sent again.
fn decode<R: KafkaRequest + Default>(version: i16, edits: &[Edit], cut: Index, tail: &[u8]) {
    let encode = |request: &R| {
        let mut out = BytesMut::new();
        frame::encode_request(&mut out, 1, &"id".into(), request, version)
            .map(|()| out.split_off(LENGTH_BYTES))
    };
    let mut bytes = encode(&R::default()).unwrap().to_vec();
    assert!(frame::decode_request::<R>(bytes.clone().into(), version).is_ok());
    apply(edits, &mut bytes);
    bytes.truncate(bytes.len() - cut.index(bytes.len()) / 2);
    bytes.extend_from_slice(tail);
    if let Ok(request) = frame::decode_request::<R>(bytes.into(), version) {
        encode(&request).unwrap();
    }
}

fn decoder_for(api: Api) -> fn(i16, &[Edit], Index, &[u8]) {
    match api {
        Api::Produce => decode::<ProduceRequest>,
        Api::Fetch => decode::<FetchRequest>,
        Api::ListOffsets => decode::<ListOffsetsRequest>,
        Api::Metadata => decode::<MetadataRequest>,
        Api::FindCoordinator => decode::<FindCoordinatorRequest>,
        Api::OffsetCommit => decode::<OffsetCommitRequest>,
        Api::OffsetFetch => decode::<OffsetFetchRequest>,
        Api::JoinGroup => decode::<JoinGroupRequest>,
        Api::Heartbeat => decode::<HeartbeatRequest>,
        Api::LeaveGroup => decode::<LeaveGroupRequest>,
        Api::SyncGroup => decode::<SyncGroupRequest>,
        Api::DescribeGroups => decode::<DescribeGroupsRequest>,
        Api::ListGroups => decode::<ListGroupsRequest>,
        Api::DeleteGroups => decode::<DeleteGroupsRequest>,
        Api::OffsetDelete => decode::<OffsetDeleteRequest>,
        Api::ConsumerGroupHeartbeat => decode::<ConsumerGroupHeartbeatRequest>,
        Api::ConsumerGroupDescribe => decode::<ConsumerGroupDescribeRequest>,
        Api::ApiVersions => decode::<ApiVersionsRequest>,
        Api::CreateTopics => decode::<CreateTopicsRequest>,
        Api::DeleteTopics => decode::<DeleteTopicsRequest>,
        Api::DeleteRecords => decode::<DeleteRecordsRequest>,
        Api::InitProducerId => decode::<InitProducerIdRequest>,
        Api::OffsetForLeaderEpoch => decode::<OffsetForLeaderEpochRequest>,
        Api::DescribeConfigs => decode::<DescribeConfigsRequest>,
        Api::AlterConfigs => decode::<AlterConfigsRequest>,
        Api::CreatePartitions => decode::<CreatePartitionsRequest>,
        Api::IncrementalAlterConfigs => decode::<IncrementalAlterConfigsRequest>,
        Api::DescribeCluster => decode::<DescribeClusterRequest>,
        Api::AlterReplicaLogDirs => decode::<AlterReplicaLogDirsRequest>,
        Api::DescribeLogDirs => decode::<DescribeLogDirsRequest>,
        Api::ElectLeaders => decode::<ElectLeadersRequest>,
        Api::AlterPartitionReassignments => decode::<AlterPartitionReassignmentsRequest>,
        Api::ListPartitionReassignments => decode::<ListPartitionReassignmentsRequest>,
        Api::DescribeTopicPartitions => decode::<DescribeTopicPartitionsRequest>,
        Api::SaslHandshake => decode::<SaslHandshakeRequest>,
        Api::DescribeAcls => decode::<DescribeAclsRequest>,
        Api::CreateAcls => decode::<CreateAclsRequest>,
        Api::DeleteAcls => decode::<DeleteAclsRequest>,
        Api::SaslAuthenticate => decode::<SaslAuthenticateRequest>,
        Api::DescribeClientQuotas => decode::<DescribeClientQuotasRequest>,
        Api::AlterClientQuotas => decode::<AlterClientQuotasRequest>,
        Api::DescribeUserScramCredentials => decode::<DescribeUserScramCredentialsRequest>,
        Api::AlterUserScramCredentials => decode::<AlterUserScramCredentialsRequest>,
        Api::AddPartitionsToTxn => decode::<AddPartitionsToTxnRequest>,
        Api::AddOffsetsToTxn => decode::<AddOffsetsToTxnRequest>,
        Api::EndTxn => decode::<EndTxnRequest>,
        Api::WriteTxnMarkers => decode::<WriteTxnMarkersRequest>,
        Api::TxnOffsetCommit => decode::<TxnOffsetCommitRequest>,
        Api::DescribeProducers => decode::<DescribeProducersRequest>,
        Api::DescribeTransactions => decode::<DescribeTransactionsRequest>,
        Api::ListTransactions => decode::<ListTransactionsRequest>,
        Api::LarchAdmin => decode::<larch_protocol::admin::LarchAdminRequest>,
    }
}

proptest! {
    #![proptest_config(crate::cases(3000))]

    #[test]
    fn admit_survives_an_edited_batch(
        codec in select(Codec::ALL.to_vec()),
        edits in any_edits(),
        rules in any_rules(),
        now_ms in any::<i64>(),
    ) {
        let mut bytes = sample(codec);
        apply(&edits, &mut bytes);
        admit_and_check(bytes.clone().into(), &rules, now_ms);
        admit_and_check(reseal(bytes), &rules, now_ms);
    }

    #[test]
    fn admit_survives_any_bytes_with_or_without_a_header(
        codec in select(Codec::ALL.to_vec()),
        kept in 0..20usize,
        chunks in vec(any_chunk(), 0..40),
    ) {
        let rules = Rules { decompressed_bytes_max: 1 << 20, ..Rules::ANY };
        let noise = chunks.concat();
        // A codec's own header is kept in part, so that its decoder gets further.
        let bytes = [&sample(codec)[..HEADER_BYTES + kept], &noise].concat();
        admit_and_check(reseal(bytes), &rules, 0);
        admit_and_check(noise.into(), &rules, 0);
    }

    #[test]
    fn decode_request_survives_any_bytes_at_every_version(
        edits in any_edits(),
        cut in any::<Index>(),
        chunks in vec(any_chunk(), 0..30),
    ) {
        let tail = chunks.concat();
        for &api in Api::ALL {
            for version in api.versions().filter(|&version| api.serves(version)) {
                decoder_for(api)(version, &edits, cut, &tail);
            }
        }
    }
}
