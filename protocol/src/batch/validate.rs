//! Decides whether a producer's batch may be stored, and gives it the form that the topic asks for.

use bytes::Bytes;

use super::header::{CODEC_MASK, LOG_APPEND_TIME};
use super::{Batch, BatchError, Header, NO_TIMESTAMP, builder};
use crate::compression::Codec;
use crate::{Offset, TxnSerial};

/// An error names no more records than this.
const NAMED_MAX: usize = 100;

/// What a topic asks of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    /// The largest batch, as it arrives and as it is stored.
    pub batch_bytes_max: usize,
    /// The most that its records may decompress to.
    pub decompressed_bytes_max: usize,
    /// The codec to store it in; `None` keeps the producer's.
    pub codec: Option<Codec>,
    /// That codec's level; `None` is its default.
    pub codec_level: Option<i32>,
    /// Whether the broker's clock replaces the records' timestamps.
    pub log_append_time: bool,
    /// How far a record's own timestamp may lie before the broker's clock.
    pub before_max_ms: i64,
    /// How far it may lie after.
    pub after_max_ms: i64,
    /// Whether every record needs a key.
    pub keyed: bool,
}

impl Rules {
    /// Rules that take any well-formed batch as it is.
    pub const ANY: Rules = Rules {
        batch_bytes_max: usize::MAX,
        decompressed_bytes_max: usize::MAX,
        codec: None,
        codec_level: None,
        log_append_time: false,
        before_max_ms: i64::MAX,
        after_max_ms: i64::MAX,
        keyed: false,
    };
}

/// A batch that has passed [`admit`]. Its offset and leader epoch are still to be stamped.
#[derive(Clone, Debug)]
pub struct Admitted {
    header: Header,
    bytes: Bytes,
    /// Whether its producer is known to have sent the batch before it. It must then not become
    /// that producer's first in a log, or the earlier one could never be stored.
    pub has_predecessor: bool,
    /// Whether that one is transactional, and has not been acknowledged. This one must then not
    /// open the transaction in a log.
    pub awaits_predecessor: bool,
    /// For a batch that may open a transaction: the one that the coordinator says this partition
    /// belongs to (KIP-890). A log refuses the batch unless that [`TxnSerial::is_after`] the serial
    /// of the producer's last marker, since the transaction has then ended meanwhile.
    pub vouched_for: Option<TxnSerial>,
    /// For a marker that no coordinator sent: the first offset of the one transaction it may end.
    pub ends_only: Option<Offset>,
}

impl Admitted {
    pub(super) fn new(header: Header, bytes: Bytes) -> Admitted {
        Admitted {
            header,
            bytes,
            has_predecessor: false,
            awaits_predecessor: false,
            vouched_for: None,
            ends_only: None,
        }
    }

    /// The fixed fields.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The whole batch.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }
}

/// Checks one partition's records from a Produce request. They are copied only if they must change.
pub fn admit(bytes: Bytes, rules: &Rules, now_ms: i64) -> Result<Admitted, BatchError> {
    let batch = Batch::parse(&bytes)?;
    check_size(batch.header.batch_bytes, rules)?;
    batch.verify_crc()?;
    check_header(&batch.header, bytes.len())?;

    let body = batch.body(rules.decompressed_bytes_max)?;
    let newest = check_records(&batch.header, &body, rules, now_ms)?;

    // Some clients leave the largest timestamp unset. Kafka corrects it, and so do we.
    let mut header = Header { max_timestamp: newest, ..batch.header };
    if rules.log_append_time {
        header.attributes |= LOG_APPEND_TIME;
        header.max_timestamp = now_ms;
    }
    let mut rewritten = match rules.codec {
        Some(codec) if codec != header.codec()? => {
            header.attributes = header.attributes & !CODEC_MASK | codec as u16;
            builder::pack(&body, codec, rules.codec_level)
        }
        _ if header != batch.header => bytes.to_vec(),
        _ => return Ok(Admitted::new(header, bytes.clone())),
    };
    check_size(rewritten.len(), rules)?;
    header.seal(&mut rewritten);
    Ok(Admitted::new(header, rewritten.into()))
}

fn check_size(bytes: usize, rules: &Rules) -> Result<(), BatchError> {
    let limit_bytes = rules.batch_bytes_max;
    if bytes > limit_bytes { Err(BatchError::TooLarge { bytes, limit_bytes }) } else { Ok(()) }
}

fn check_header(header: &Header, sent_bytes: usize) -> Result<(), BatchError> {
    Err(BatchError::Invalid(if header.batch_bytes != sent_bytes {
        "a Produce request carries exactly one batch for each partition"
    } else if header.base_offset != Offset(0) {
        "a producer's batch starts at offset 0"
    } else if header.record_count != header.last_offset_delta + 1 {
        "the batch's record count does not match its offsets"
    } else if header.is_control() {
        "a producer cannot write a control batch"
    } else if header.is_log_append_time() {
        "only the broker sets the log append time"
    } else if header.producer.is_some_and(|producer| producer.base_sequence < 0) {
        "an idempotent batch needs a sequence number"
    } else if header.is_transactional() && header.producer.is_none() {
        "a transactional batch needs a producer id"
    } else {
        return Ok(());
    }))
}

/// Returns the largest timestamp.
fn check_records(header: &Header, body: &[u8], rules: &Rules, now: i64) -> Result<i64, BatchError> {
    let bound =
        |limit_ms, bounded, unbounded| if limit_ms == i64::MAX { unbounded } else { bounded };
    let earliest = bound(rules.before_max_ms, now.saturating_sub(rules.before_max_ms), i64::MIN);
    let latest = bound(rules.after_max_ms, now.saturating_add(rules.after_max_ms), i64::MAX);
    let (mut newest, mut keyless) = (NO_TIMESTAMP, Vec::new());
    for (index, record) in (0u32..).zip(header.records(body)) {
        let record = record?;
        if record.offset != Offset(index.into()) {
            return Err(BatchError::Invalid("the records' offsets do not count up from 0"));
        }
        if rules.keyed && record.key.is_none() && keyless.len() < NAMED_MAX {
            keyless.push(index);
        }
        if record.headers.clone().any(|(name, _)| str::from_utf8(name).is_err()) {
            return Err(BatchError::Invalid("a header's name is not UTF-8"));
        }
        let timestamp = record.timestamp;
        let unchecked = rules.log_append_time || timestamp == NO_TIMESTAMP;
        if !unchecked && !(earliest..=latest).contains(&timestamp) {
            return Err(BatchError::Timestamp { index, timestamp, earliest, latest });
        }
        newest = newest.max(timestamp);
    }
    if keyless.is_empty() { Ok(newest) } else { Err(BatchError::Keyless { indexes: keyless }) }
}
