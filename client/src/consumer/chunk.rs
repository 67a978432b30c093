//! Turns the bytes fetched for one partition into records, a batch at a time.
//!
//! Invariant: a record comes out only if its batch passed its CRC, it lies in the wanted range,
//! and, for a reader of committed records, its transaction was not aborted.

use std::borrow::Cow;
use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use larch_protocol::batch::{Batch, BatchError, Marker, Outcome, batches};
use larch_protocol::{LeaderEpoch, Offset, PartitionIndex, ProducerId};

/// One record. Its bytes share the memory of the reply that brought them, so copy what you keep
/// for long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumedRecord {
    /// Its topic.
    pub topic: Arc<str>,
    /// Its partition.
    pub partition: PartitionIndex,
    /// Its place in the partition.
    pub offset: Offset,
    /// Milliseconds since 1970, or -1 if it has no time.
    pub timestamp: i64,
    /// The key. Null and empty differ.
    pub key: Option<Bytes>,
    /// The value. Null and empty differ.
    pub value: Option<Bytes>,
    /// The headers, in order.
    pub headers: Vec<(Bytes, Option<Bytes>)>,
}

#[derive(Debug)]
pub(super) struct Chunk {
    pub key: super::Key,
    /// The broker that sent it.
    pub from: Arc<str>,
    /// The offsets that are still wanted.
    pub wanted: Range<Offset>,
    bytes: Bytes,
    /// Where each aborted transaction starts, the last first.
    aborted: Vec<(Offset, ProducerId)>,
    aborting: HashSet<ProducerId>,
}

impl Chunk {
    pub fn new(
        key: super::Key,
        from: Arc<str>,
        wanted: Range<Offset>,
        bytes: Bytes,
        mut aborted: Vec<(Offset, ProducerId)>,
    ) -> Chunk {
        aborted.sort_by(|a, b| b.cmp(a));
        Chunk { key, from, wanted, bytes, aborted, aborting: HashSet::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Where the next fetch starts: after the last whole batch, if there is one.
    pub fn end(&self) -> Option<Offset> {
        batches(&self.bytes).map_while(Result::ok).map(|batch| batch.header.end_offset()).max()
    }

    /// The leader epoch and base offset of each whole batch that has an epoch.
    pub fn epochs(&self) -> impl Iterator<Item = (LeaderEpoch, Offset)> {
        let headers = batches(&self.bytes).map_while(Result::ok).map(|batch| batch.header);
        headers.filter_map(|header| Some((header.leader_epoch?, header.base_offset)))
    }

    /// Adds the next batch's records to `out`, all or none. Returns whether there was a batch.
    pub fn decode_next(
        &mut self,
        limit_bytes: usize,
        out: &mut VecDeque<ConsumedRecord>,
    ) -> Result<bool, BatchError> {
        let bytes = self.bytes.clone();
        let batch = match Batch::parse(&bytes) {
            _ if self.wanted.is_empty() => return Ok(false),
            // Apache Kafka cuts a reply at its byte limit, inside a batch.
            Err(BatchError::Truncated) => return Ok(false),
            parsed => parsed?,
        };
        let header = batch.header;
        batch.verify_crc()?;
        // Compaction can leave a header alone, which has no body to decompress.
        if header.record_count > 0 && !self.is_hidden(&batch) {
            let body = match batch.body(limit_bytes)? {
                Cow::Borrowed(plain) => bytes.slice_ref(plain),
                Cow::Owned(unpacked) => unpacked.into(),
            };
            let share = |field: &[u8]| body.slice_ref(field);
            let before = out.len();
            for record in header.records(&body) {
                let record = record.inspect_err(|_| out.truncate(before))?;
                if self.wanted.contains(&record.offset) {
                    out.push_back(ConsumedRecord {
                        topic: self.key.0.clone(),
                        partition: self.key.1,
                        offset: record.offset,
                        timestamp: record.timestamp,
                        key: record.key.map(share),
                        value: record.value.map(share),
                        headers: record.headers.map(|(n, v)| (share(n), v.map(share))).collect(),
                    });
                }
            }
        }
        self.wanted.start = self.wanted.start.max(header.end_offset());
        self.bytes = bytes.slice(header.batch_bytes..);
        Ok(true)
    }

    /// Whether the batch is a marker, or lies between an aborted transaction's start and marker.
    fn is_hidden(&mut self, batch: &Batch<'_>) -> bool {
        let header = &batch.header;
        while let Some((_, producer)) =
            self.aborted.pop_if(|(first, _)| *first < header.end_offset())
        {
            self.aborting.insert(producer);
        }
        if let Some(Marker { producer, outcome: Outcome::Abort, .. }) = Marker::of(batch) {
            self.aborting.remove(&producer);
        }
        let is_aborted = header.producer.is_some_and(|stamp| self.aborting.contains(&stamp.id));
        header.is_control() || (header.is_transactional() && is_aborted)
    }
}
