//! The kafka-protocol crate reads our batches, and we read its.
//!
//! Both sides use our codecs here. Real clients judge those, in the workspace's `tests` crate.

use bytes::{Bytes, BytesMut};
use kafka_protocol::records::{
    self as theirs, Compression, RecordBatchDecoder, RecordBatchEncoder,
};
use larch_protocol::batch::{self, Batch, BatchBuilder, ProducerStamp, Rules};
use larch_protocol::compression::Codec;
use larch_protocol::{ProducerEpoch, ProducerId};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

const THEIR_CODECS: [Compression; 5] = [
    Compression::None,
    Compression::Gzip,
    Compression::Snappy,
    Compression::Lz4,
    Compression::Zstd,
];

type Field = Option<Vec<u8>>;

#[derive(Clone, Debug, PartialEq)]
struct Record {
    timestamp: i64,
    key: Field,
    value: Field,
    headers: Vec<(String, Field)>,
}

fn any_records() -> impl Strategy<Value = Vec<Record>> {
    let field = || proptest::option::of(prop_oneof![Just(Vec::new()), vec(any::<u8>(), 0..200)]);
    // The other crate keeps headers in a map, and time deltas in 32 bits.
    let headers = btree_map("[a-c\u{e9}]{0,3}", field(), 0..3).prop_map(Vec::from_iter);
    let record = (1_700_000_000_000..1_702_000_000_000i64, field(), field(), headers)
        .prop_map(|(timestamp, key, value, headers)| Record { timestamp, key, value, headers });
    vec(record, 1..70)
}

fn any_producer() -> impl Strategy<Value = ProducerStamp> {
    (0..=i64::MAX as u64, 0..=i16::MAX as u16, 0..1 << 30).prop_map(|(id, epoch, base_sequence)| {
        ProducerStamp { id: ProducerId(id), epoch: ProducerEpoch(epoch), base_sequence }
    })
}

fn in_their_form(records: &[Record], producer: ProducerStamp) -> Vec<theirs::Record> {
    let bytes = |field: &Field| field.clone().map(Bytes::from);
    let convert = |(n, record): (i32, &Record)| theirs::Record {
        transactional: false,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id: producer.id.to_wire(),
        producer_epoch: producer.epoch.to_wire(),
        timestamp_type: theirs::TimestampType::Creation,
        offset: n.into(),
        sequence: producer.base_sequence + n,
        timestamp: record.timestamp,
        key: bytes(&record.key),
        value: bytes(&record.value),
        headers: record
            .headers
            .iter()
            .map(|(name, value)| (name.clone().into(), bytes(value)))
            .collect(),
    };
    (0..).zip(records).map(convert).collect()
}

fn write_ours(records: &[Record], codec: Codec, producer: ProducerStamp) -> Bytes {
    let mut builder = BatchBuilder::new();
    for Record { timestamp, key, value, headers } in records {
        let headers = Vec::from_iter(headers.iter().map(|(n, v)| (n.as_bytes(), v.as_deref())));
        builder.push(*timestamp, key.as_deref(), value.as_deref(), &headers);
    }
    builder.build(codec, Some(producer))
}

fn read_ours(batch: Batch) -> Vec<Record> {
    let owned = |field: Option<&[u8]>| field.map(Vec::from);
    let body = batch.body(usize::MAX).unwrap();
    let records = batch.header.records(&body).map(Result::unwrap).map(|record| Record {
        timestamp: record.timestamp,
        key: owned(record.key),
        value: owned(record.value),
        headers: record
            .headers
            .map(|(n, v)| (str::from_utf8(n).unwrap().into(), owned(v)))
            .collect(),
    });
    records.collect()
}

proptest! {
    #![proptest_config(crate::cases(64))]

    #[test]
    fn they_read_ours(records in any_records(), producer in any_producer(), id in 0..5usize) {
        let codec = Codec::ALL[id];
        let mut bytes = write_ours(&records, codec, producer);
        let decompress = |packed: &mut Bytes, _| Ok(codec.decompress(packed, usize::MAX)?.into());
        let read = RecordBatchDecoder::decode_with_custom_compression(&mut bytes, Some(decompress));
        let read = read.unwrap();
        prop_assert_eq!((read.version, read.compression, bytes.len()), (2, THEIR_CODECS[id], 0));
        prop_assert_eq!(read.records, in_their_form(&records, producer));
    }

    #[test]
    fn we_admit_and_read_theirs(records in any_records(), producer in any_producer(), id in 0..5usize) {
        let codec = Codec::ALL[id];
        let options = theirs::RecordEncodeOptions { version: 2, compression: THEIR_CODECS[id] };
        let compress = |plain: &mut BytesMut, out: &mut BytesMut, _| {
            let mut packed = Vec::new();
            codec.compress(plain, None, &mut packed);
            out.extend_from_slice(&packed);
            Ok(())
        };
        let (mut bytes, sent) = (BytesMut::new(), in_their_form(&records, producer));
        RecordBatchEncoder::encode_with_custom_compression(&mut bytes, &sent, &options, Some(compress))
            .unwrap();

        let admitted = batch::admit(bytes.clone().freeze(), &Rules::ANY, 0).unwrap();
        prop_assert_eq!(admitted.bytes(), &bytes);
        let batch = Batch::parse(&bytes).unwrap();
        prop_assert_eq!((batch.header.codec(), batch.header.producer), (Ok(codec), Some(producer)));
        prop_assert_eq!(read_ours(batch), records);
    }
}
