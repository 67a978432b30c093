//! A topic of small batches, and its bytes as they were before any harm came to them.

use std::ops::Range;

use larch_protocol::ErrorCode;
use larch_tests::raw::{headers_in, numbered};
use larch_tests::{Broker, Cluster, Larch, Transport, wait_for_ok, wait_until};

use super::metric;

/// The records in a batch. Twelve such batches share an entry of the index.
pub const BATCH: i64 = 10;
/// The records in a sealed segment.
pub const SEGMENT: i64 = 19 * BATCH;
/// Four sealed segments, and a part of the open one.
pub const RECORDS: i64 = 4 * SEGMENT + 6 * BATCH;
pub const SEGMENT_BYTES: &str = "segment.bytes=101000";

pub struct Written {
    pub topic: &'static str,
    /// Its batches, end to end.
    pub bytes: Vec<u8>,
    pub end: i64,
}

impl Written {
    /// For a topic that has just been created.
    pub fn empty(topic: &'static str) -> Written {
        Written { topic, bytes: Vec::new(), end: 0 }
    }

    /// Creates a topic of `records`, led by the first of `replicas`.
    #[track_caller]
    pub fn new(cluster: &Cluster, topic: &'static str, replicas: &[i32], records: i64) -> Written {
        cluster.create_on(topic, replicas, &[SEGMENT_BYTES]);
        let mut written = Written::empty(topic);
        written.append(cluster, replicas[0], records);
        cluster.assert_replicas_hold(topic, 0..records);
        written
    }

    /// Appends so many records, and takes their bytes from a `leader` that is whole.
    #[track_caller]
    pub fn append(&mut self, cluster: &Cluster, leader: i32, records: i64) {
        let mut connection = cluster[leader].connect();
        for first in (self.end..self.end + records).step_by(BATCH as usize) {
            let batch = numbered::batch(first..first + BATCH);
            let landed = wait_for_ok("a batch to be acknowledged", || {
                connection.produce(self.topic, 0, batch.clone()).map_err(|code| code.to_string())
            });
            assert_eq!(landed, first);
        }
        let stored = cluster.stored(leader, self.topic);
        assert!(stored.starts_with(&self.bytes), "node {leader} is not whole");
        (self.bytes, self.end) = (stored, self.end + records);
    }

    /// Reads all of it from `node` as a consumer would, and asserts that each byte which arrives is
    /// the one that was written. Returns the ranges that got `refusal`.
    #[track_caller]
    pub fn refused(&self, node: &Larch, over: Transport, refusal: ErrorCode) -> Vec<Range<i64>> {
        let mut connection = node.connect_over(over);
        connection.wait_served(self.topic, 0..1);
        let (mut rest, mut refused) = (&self.bytes[..], Vec::<Range<i64>>::new());
        while let Some(next) = headers_in(rest).first() {
            let offsets = next.base_offset.to_wire()..next.end_offset().to_wire();
            let served = wait_for_ok(&format!("a fetch of {offsets:?} to be answered"), || {
                let reply = connection.fetch(self.topic, 0, offsets.start);
                match ErrorCode(reply.error_code) {
                    ErrorCode::NONE => {
                        reply.records.filter(|it| !it.is_empty()).map(Some).ok_or("empty".into())
                    }
                    code if code == refusal => Ok(None),
                    code => {
                        let may_pass = code.is_retriable() && code != ErrorCode::CORRUPT_MESSAGE;
                        assert!(may_pass, "{code} for {offsets:?}");
                        Err(code.to_string())
                    }
                }
            });
            let Some(served) = served else {
                match refused.last_mut().filter(|last| last.end == offsets.start) {
                    Some(last) => last.end = offsets.end,
                    None => refused.push(offsets),
                }
                rest = &rest[next.batch_bytes..];
                continue;
            };
            rest = rest.strip_prefix(&served[..]).unwrap_or_else(|| {
                panic!("{over:?} gave wrong bytes of {} from {} on", self.topic, offsets.start)
            });
        }
        refused
    }

    /// Asserts that `node` serves every byte as it was written, on both listeners.
    #[track_caller]
    pub fn assert_served(&self, node: &Larch) {
        for transport in Transport::BOTH {
            assert_eq!(self.refused(node, transport, ErrorCode::CORRUPT_MESSAGE), []);
        }
    }

    /// Waits until these nodes store every byte as it was written, and know of no damage.
    #[track_caller]
    pub fn wait_whole(&self, cluster: &Cluster, ids: &[i32]) {
        for &id in ids {
            wait_until(&format!("node {id} to have all of {}", self.topic), || {
                cluster.stored(id, self.topic) == self.bytes
                    && metric(&cluster[id], "larch_damaged_ranges") == 0
            });
        }
    }
}
