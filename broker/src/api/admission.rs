//! Finds a produced batch's replica and checks the batch, without holding up other connections.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bytes::Bytes;
use larch_controller::Image;
use larch_protocol::batch::{self, Admitted, BatchError, Header, ProducerStamp, Rules};
use larch_protocol::compression::{Codec, DecompressError, SMALL_BYTES_MAX, large_turn};
use larch_protocol::wire::produce_request::PartitionProduceData;
use larch_protocol::{ErrorCode, now_ms, topic_name};
use tokio::sync::Semaphore;

use super::Client;
use crate::replica::{self, Refusal, Replica};

/// A connection that writes to more partitions starts its memory of them again.
const SEQUENCES_MAX: usize = 4096;

/// A batch that decompresses to more than [`SMALL_BYTES_MAX`] is checked off the runtime's threads.
/// One at a time waits there for its turn, and the others here.
static LARGE: Semaphore = Semaphore::const_new(1);

/// The batch that each producer of one connection would send next to each partition.
///
/// A log takes any sequence from a producer that it does not know. So if a producer's first batch
/// is refused for a moment, the one pipelined behind it would overtake it for good.
#[derive(Default)]
pub(super) struct Sequences(HashMap<u64, Sent>);

struct Sent {
    next: ProducerStamp,
    /// Only a transactional batch has one.
    receipt: Option<Receipt>,
}

/// Set once a batch is acknowledged.
pub(super) type Receipt = Arc<AtomicBool>;

impl Sequences {
    /// Notes a batch, whatever becomes of it, and returns the last one noted if it follows that.
    fn note(&mut self, topic: &str, index: i32, header: &Header) -> Option<Sent> {
        let stamp = header.producer?;
        if self.0.len() >= SEQUENCES_MAX {
            self.0.clear();
        }
        let base_sequence = ProducerStamp::sequence_after(stamp.base_sequence, header.record_count);
        let next = ProducerStamp { base_sequence, ..stamp };
        let sent = Sent { next, receipt: header.is_transactional().then(Receipt::default) };
        self.0.insert(self.key(topic, index, stamp), sent).filter(|last| last.next == stamp)
    }

    /// That of a batch that has just been admitted.
    pub fn receipt(&self, topic: &str, index: i32, header: &Header) -> Option<Receipt> {
        self.0.get(&self.key(topic, index, header.producer?))?.receipt.clone()
    }

    fn key(&self, topic: &str, index: i32, stamp: ProducerStamp) -> u64 {
        self.0.hasher().hash_one((topic, index, stamp.id))
    }
}

pub(super) async fn admit(
    client: &Client,
    image: &Image,
    topic: &str,
    data: PartitionProduceData,
    version: i16,
    waits_for_all: bool,
) -> Result<(Arc<Replica>, Admitted), Refusal> {
    let (broker, records) = (&client.broker, data.records.unwrap_or_default());
    let header = Header::parse(&records);
    let before =
        header.as_ref().ok().and_then(|it| client.sequences.lock().note(topic, data.index, it));
    if topic_name::is_internal(topic) {
        let why = "only the broker writes to this topic";
        return Err(Refusal::new(ErrorCode::INVALID_TOPIC_EXCEPTION, why));
    }
    let replica = replica::leading(broker, image, topic, data.index, None)?;
    if broker.replicas.is_winding_down() {
        return Err(Refusal::new(ErrorCode::NOT_LEADER_OR_FOLLOWER, "the broker is stopping"));
    }
    if waits_for_all && replica.is_short() {
        let why = "fewer replicas are in sync than the topic's min.insync.replicas";
        return Err(Refusal::new(ErrorCode::NOT_ENOUGH_REPLICAS, why));
    }
    let codec = header?.codec();
    if version < 7 && codec == Ok(Codec::Zstd) {
        return Err(ErrorCode::UNSUPPORTED_COMPRESSION_TYPE.into());
    }
    let rules = replica.settings().batch_rules(broker.config.limits.decompressed_bytes());
    let mut batch = match codec == Ok(Codec::None) && rules.codec.is_none() {
        true => batch::admit(records, &rules, now_ms())?,
        false => admit_compressed(records, rules).await?,
    };
    batch.has_predecessor = before.is_some();
    batch.awaits_predecessor = before.and_then(|it| it.receipt).is_some_and(|it| !it.load(SeqCst));
    broker.metrics.produce_bytes.inc_by(batch.bytes().len() as u64);
    Ok((replica, batch))
}

/// A few bytes can stand for a great deal of work, and one request can hold many such batches.
async fn admit_compressed(records: Bytes, rules: Rules) -> Result<Admitted, Refusal> {
    tokio::task::yield_now().await;
    let decompressed_bytes_max = rules.decompressed_bytes_max.min(SMALL_BYTES_MAX);
    match batch::admit(records.clone(), &Rules { decompressed_bytes_max, ..rules }, now_ms()) {
        Err(BatchError::Decompress(DecompressError::TooLarge { limit_bytes }))
            if limit_bytes < rules.decompressed_bytes_max => {}
        outcome => return Ok(outcome?),
    }
    let turn = LARGE.acquire().await;
    let check = move || {
        let _turns = (turn, large_turn());
        batch::admit(records, &rules, now_ms())
    };
    let checked = tokio::task::spawn_blocking(check).await;
    Ok(checked.map_err(|_| ErrorCode::NOT_LEADER_OR_FOLLOWER)??)
}
