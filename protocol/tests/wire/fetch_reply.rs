//! Our Fetch reply equals, byte for byte, what two stock encoders write.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages as theirs;
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use larch_protocol::fetch_reply::{
    self, AbortedTransaction, Part, PartitionReply, Region, TopicReply,
};
use larch_protocol::versions::Api;
use larch_protocol::wire::FetchResponse;
use larch_protocol::wire::fetch_response::{self, FetchableTopicResponse, PartitionData};
use larch_protocol::{ErrorCode, NodeId, Offset, PartitionIndex, ProducerId, frame, message};
use proptest::collection::vec;
use proptest::prelude::*;

#[derive(Clone, Debug)]
struct Partition {
    index: i32,
    error: i16,
    /// The high watermark, the last stable offset and the log start.
    offsets: [i64; 3],
    /// Each a producer and a first offset.
    aborted: Vec<(i64, i64)>,
    preferred: i32,
    records: Option<Bytes>,
}

#[derive(Clone, Debug)]
struct Reply {
    correlation_id: i32,
    throttle_ms: i32,
    error: i16,
    session: i32,
    topics: Vec<(String, Vec<Partition>)>,
}

struct InMemory(Bytes);

impl Region for InMemory {
    fn size_bytes(&self) -> usize {
        self.0.len()
    }
}

fn any_reply() -> impl Strategy<Value = Reply> {
    let offset = prop_oneof![Just(-1), 0..=i64::MAX];
    // Around the sizes at which a compact length takes another byte.
    let length = prop_oneof![0..3usize, 125..130usize, 16_381..16_386usize];
    let records = (length, any::<u8>()).prop_map(|(length, byte)| Bytes::from(vec![byte; length]));
    let partition = (
        0..=i32::MAX,
        any::<i16>(),
        [offset.clone(), offset.clone(), offset],
        vec((0..=i64::MAX, 0..=i64::MAX), 0..3),
        -1..9,
        proptest::option::of(records),
    )
        .prop_map(|(index, error, offsets, aborted, preferred, records)| Partition {
            aborted,
            preferred,
            index,
            error,
            offsets,
            records,
        });
    let partitions = prop_oneof![9 => vec(partition.clone(), 0..4), 1 => vec(partition, 126..129)];
    let topics = vec(("[a-z._-]{0,249}", partitions), 0..3);
    (any::<i32>(), any::<i32>(), any::<i16>(), any::<i32>(), topics).prop_map(
        |(correlation_id, throttle_ms, error, session, topics)| Reply {
            session,
            correlation_id,
            throttle_ms,
            error,
            topics,
        },
    )
}

/// The stock encoders refuse a value that a version cannot carry.
fn since(first: i16, version: i16, value: i32, default: i32) -> i32 {
    if version >= first { value } else { default }
}

impl Reply {
    fn ours(&self, version: i16) -> Vec<u8> {
        let partition = |p: &Partition| PartitionReply {
            index: PartitionIndex(p.index as u32),
            error: ErrorCode(p.error),
            high_watermark: Offset::from_wire(p.offsets[0]),
            last_stable_offset: Offset::from_wire(p.offsets[1]),
            log_start_offset: Offset::from_wire(p.offsets[2]),
            aborted: Vec::from_iter(p.aborted.iter().map(|&(id, first)| AbortedTransaction {
                producer: ProducerId(id as u64),
                first: Offset(first as u64),
            })),
            preferred_replica: NodeId::from_wire(p.preferred),
            records: p.records.clone().map(InMemory),
        };
        let topics = self.topics.iter().map(|(name, partitions)| TopicReply {
            name: name.as_str().into(),
            partitions: partitions.iter().map(partition).collect(),
        });
        let parts = fetch_reply::encode(
            self.correlation_id,
            version,
            self.throttle_ms,
            ErrorCode(self.error),
            self.session,
            topics.collect(),
        );
        let parts = parts
            .unwrap()
            .into_iter()
            .map(|(Part::Memory(bytes) | Part::File(InMemory(bytes)))| bytes);
        Vec::from_iter(parts).concat()
    }

    fn by_kafka_wire(&self, version: i16) -> Vec<u8> {
        use fetch_response::AbortedTransaction;
        let aborted = |&(producer_id, first_offset): &(i64, i64)| {
            message!(AbortedTransaction { producer_id, first_offset })
        };
        let partition = |p: &Partition| {
            message!(PartitionData {
                partition_index: p.index,
                error_code: p.error,
                high_watermark: p.offsets[0],
                last_stable_offset: p.offsets[1],
                log_start_offset: p.offsets[2],
                preferred_read_replica: since(11, version, p.preferred, -1),
                aborted_transactions: Some(Vec::from_iter(p.aborted.iter().map(aborted))),
                records: Some(p.records.clone().unwrap_or_default()),
            })
        };
        let topics = self.topics.iter().map(|(name, partitions)| {
            let partitions = partitions.iter().map(partition).collect();
            message!(FetchableTopicResponse { topic: name.as_str().into(), partitions })
        });
        let response = message!(FetchResponse {
            throttle_time_ms: self.throttle_ms,
            error_code: self.error,
            session_id: since(7, version, self.session, 0),
            responses: topics.collect()
        });
        frame::encode_response(self.correlation_id, &response, version).unwrap().into()
    }

    fn by_kafka_protocol(&self, version: i16) -> Vec<u8> {
        let aborted = |&(id, first): &(i64, i64)| {
            theirs::fetch_response::AbortedTransaction::default()
                .with_producer_id(id.into())
                .with_first_offset(first)
        };
        let partition = |p: &Partition| {
            theirs::fetch_response::PartitionData::default()
                .with_partition_index(p.index)
                .with_error_code(p.error)
                .with_high_watermark(p.offsets[0])
                .with_last_stable_offset(p.offsets[1])
                .with_log_start_offset(p.offsets[2])
                .with_preferred_read_replica(since(11, version, p.preferred, -1).into())
                .with_aborted_transactions(Some(p.aborted.iter().map(aborted).collect()))
                .with_records(Some(p.records.clone().unwrap_or_default()))
        };
        let topics = self.topics.iter().map(|(name, partitions)| {
            theirs::fetch_response::FetchableTopicResponse::default()
                .with_topic(theirs::TopicName(name.clone().into()))
                .with_partitions(partitions.iter().map(partition).collect())
        });
        let mut body = BytesMut::new();
        let header = theirs::ResponseHeader::default().with_correlation_id(self.correlation_id);
        header.encode(&mut body, theirs::FetchResponse::header_version(version)).unwrap();
        let response = theirs::FetchResponse::default()
            .with_throttle_time_ms(self.throttle_ms)
            .with_error_code(self.error)
            .with_session_id(since(7, version, self.session, 0))
            .with_responses(topics.collect());
        response.encode(&mut body, version).unwrap();
        let mut frame = (body.len() as u32).to_be_bytes().to_vec();
        frame.put(body);
        frame
    }
}

proptest! {
    #![proptest_config(crate::cases(100))]

    #[test]
    fn it_equals_both_stock_encoders_at_every_version(reply in any_reply()) {
        for version in Api::Fetch.versions() {
            let ours = reply.ours(version);
            prop_assert!(ours == reply.by_kafka_wire(version), "kafka-wire, v{version}");
            prop_assert!(ours == reply.by_kafka_protocol(version), "kafka-protocol, v{version}");
        }
    }
}
