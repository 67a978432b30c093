//! The entries of a Produce, counted before it is decoded.

use bytes::{Bytes, BytesMut};
use larch_protocol::frame::{self, LENGTH_BYTES};
use larch_protocol::message;
use larch_protocol::wire::ProduceRequest;
use larch_protocol::wire::produce_request::{PartitionProduceData, TopicProduceData};

/// Its strings are of the byte that, in a length's place, would mean "one".
fn produce(version: i16, name_bytes: usize, has_id: bool, partitions: &[usize]) -> Bytes {
    let name = "\x02".repeat(name_bytes);
    let topic = |&count: &usize| {
        let partition_data = vec![PartitionProduceData::default(); count];
        message!(TopicProduceData { name: name.as_str().into(), partition_data })
    };
    let request = message!(ProduceRequest {
        transactional_id: has_id.then(|| name.as_str().into()),
        topic_data: partitions.iter().map(topic).collect()
    });
    let mut out = BytesMut::new();
    frame::encode_request(&mut out, 1, &name.as_str().into(), &request, version).unwrap();
    out.freeze().slice(LENGTH_BYTES..)
}

#[test]
fn every_partition_and_every_empty_topic_counts_whatever_the_lengths_before_them() {
    let shapes: [(&[usize], _); 6] =
        [(&[], 0), (&[0], 1), (&[1], 1), (&[2], 2), (&[1, 1], 2), (&[257], 257)];
    for (version, has_id) in [(8, false), (9, false), (11, false), (11, true)] {
        for (partitions, entries) in shapes {
            for name_bytes in [0, 1, 126, 127, 249] {
                let bytes = produce(version, name_bytes, has_id, partitions);
                assert_eq!(frame::count_produce_entries(bytes, version).unwrap(), entries);
            }
        }
    }
}

#[test]
fn a_produce_that_is_cut_short_is_never_counted_as_more() {
    let whole = produce(11, 5, false, &[1]);
    for length in 0..whole.len() {
        assert!(frame::count_produce_entries(whole.slice(..length), 11).unwrap_or(1) == 1);
    }
}
