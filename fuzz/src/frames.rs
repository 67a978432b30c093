//! A request's frame without its length, or the messages of a login.

use bytes::{Bytes, BytesMut};
use larch_protocol::admin::{Command, LarchAdminRequest, LarchAdminResponse, Outcome};
use larch_protocol::frame::{self, LENGTH_BYTES, RequestHead};
use larch_protocol::versions::Api;
use larch_protocol::wire::produce_request::{PartitionProduceData, TopicProduceData};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, PartitionIndex, message};

use crate::{logins, tagged};

/// First bytes that start no request.
const LOGIN: u8 = 0xff;
const OUTCOME: u8 = 0xfe;

struct Kind {
    key: ApiKey,
    empty: fn(i16) -> Bytes,
    decode: fn(Bytes, i16) -> Option<()>,
}

macro_rules! kinds {
    ($($request:ident)*) => {
        &[$(Kind {
            key: <$request as KafkaRequest>::API_KEY,
            empty: |version| encode(&$request::default(), version),
            decode: decode::<$request>,
        }),*]
    };
}

const KINDS: &[Kind] = kinds! {
    AlterClientQuotasRequest AlterConfigsRequest AlterPartitionReassignmentsRequest
    AlterReplicaLogDirsRequest AlterUserScramCredentialsRequest ApiVersionsRequest
    ConsumerGroupDescribeRequest ConsumerGroupHeartbeatRequest CreateAclsRequest
    CreatePartitionsRequest CreateTopicsRequest DeleteAclsRequest DeleteGroupsRequest
    DeleteRecordsRequest DeleteTopicsRequest DescribeAclsRequest DescribeClientQuotasRequest
    DescribeClusterRequest DescribeConfigsRequest DescribeGroupsRequest DescribeLogDirsRequest
    DescribeTopicPartitionsRequest DescribeUserScramCredentialsRequest ElectLeadersRequest
    FetchRequest FindCoordinatorRequest HeartbeatRequest IncrementalAlterConfigsRequest
    InitProducerIdRequest JoinGroupRequest LarchAdminRequest LeaveGroupRequest ListGroupsRequest
    ListOffsetsRequest ListPartitionReassignmentsRequest MetadataRequest OffsetCommitRequest
    OffsetDeleteRequest OffsetFetchRequest OffsetForLeaderEpochRequest ProduceRequest
    SaslAuthenticateRequest SaslHandshakeRequest SyncGroupRequest
    AddOffsetsToTxnRequest AddPartitionsToTxnRequest DescribeProducersRequest
    DescribeTransactionsRequest EndTxnRequest ListTransactionsRequest TxnOffsetCommitRequest
    WriteTxnMarkersRequest
};

fn kind(api: Api) -> &'static Kind {
    let listed = KINDS.iter().find(|kind| kind.key.value() == api.key());
    listed.unwrap_or_else(|| panic!("add {} to KINDS in {}", api.name(), file!()))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let served = |api: Api| api.versions().filter(move |&version| api.serves(version));
    let empty = Api::ALL.iter().flat_map(|&api| served(api).map(kind(api).empty));
    let partition = message!(PartitionProduceData { index: 1, records: Some("batch".into()) });
    let topic = message!(TopicProduceData { name: "t".into(), partition_data: vec![partition; 2] });
    let produce = message!(ProduceRequest { topic_data: vec![topic; 2] });
    let (topic, partition) = (String::from("t"), PartitionIndex(1));
    let commands = [
        Command::OnlineDir { path: "/data".into(), new: true },
        Command::Elect { topic, partition, leader: None, unclean: false },
        Command::Upgrade { version: Some(1) },
    ];
    let frames = empty
        .chain(served(Api::Produce).map(|version| encode(&produce, version)))
        .chain(commands.iter().map(|command| encode(&LarchAdminRequest::new(command), 0)));

    let outcome = LarchAdminResponse::new(&Outcome {
        error: ErrorCode::NONE,
        message: None,
        dirs: vec![Default::default()],
        cluster: Some(Default::default()),
        moves: vec![Default::default()],
    });
    let outcome = frame::encode_response(1, &outcome, 0).unwrap();
    let logins = logins::seeds().into_iter().map(|seed| tagged(&[LOGIN], seed));
    frames
        .map(Vec::from)
        .chain(logins)
        .chain([tagged(&[OUTCOME], &outcome[LENGTH_BYTES..])])
        .collect()
}

pub fn run(input: &[u8]) -> Option<()> {
    match input.split_first()? {
        (&LOGIN, messages) => logins::run(messages),
        (&OUTCOME, response) => {
            let response = Bytes::copy_from_slice(response);
            frame::decode_response::<LarchAdminRequest>(response, 0)
                .ok()?
                .1
                .content()
                .ok()
                .map(drop)
        }
        _ => request(Bytes::copy_from_slice(input)),
    }
}

fn request(frame: Bytes) -> Option<()> {
    let RequestHead { api_key, version, .. } = RequestHead::parse(frame.first_chunk()?);
    assert!(frame::client_id(&frame).len() < frame.len());
    let api = Api::from_key(api_key).filter(|api| api.serves(version))?;
    if api == Api::Produce {
        let counted = frame::count_produce_entries(frame.clone(), version);
        let topics =
            frame::decode_request::<ProduceRequest>(frame.clone(), version).ok()?.topic_data;
        let decoded: usize = topics.iter().map(|it| it.partition_data.len().max(1)).sum();
        assert_eq!(counted.unwrap(), decoded);
    }
    if api == Api::LarchAdmin {
        let request = frame::decode_request::<LarchAdminRequest>(frame.clone(), version).ok()?;
        // An empty one is a seed, and is answered like any command that is not known.
        if let Ok(command) = request.content() {
            assert_eq!(LarchAdminRequest::new(&command).content(), Ok(command));
        }
    }
    (kind(api).decode)(frame, version)
}

/// Whatever decodes can be sent again, and is then the same.
fn decode<R: KafkaRequest>(frame: Bytes, version: i16) -> Option<()> {
    let again = encode(&frame::decode_request::<R>(frame, version).ok()?, version);
    assert_eq!(
        encode(&frame::decode_request::<R>(again.clone(), version).unwrap(), version),
        again
    );
    Some(())
}

fn encode<R: KafkaRequest>(request: &R, version: i16) -> Bytes {
    let mut out = BytesMut::new();
    frame::encode_request(&mut out, 1, &"id".into(), request, version).unwrap();
    out.split_off(LENGTH_BYTES).freeze()
}
