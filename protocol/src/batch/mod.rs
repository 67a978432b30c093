//! Kafka's v2 record batch: a borrowed view, an iterator over its records, and a builder.
//!
//! A batch's CRC leaves out its base offset, length and leader epoch, so a broker can stamp those
//! without reading the records.

mod builder;
mod control;
mod header;
mod marker;
mod records;
mod thin;
mod validate;
mod varint;

use std::borrow::Cow;
use std::sync::MutexGuard;

pub use builder::BatchBuilder;
pub use control::Control;
pub use header::{CHECKED_FROM, HEADER_BYTES, Header, ProducerStamp, STAMP_BYTES};
pub use marker::{Marker, Outcome};
pub use records::{Headers, Record, Records};
pub use thin::Thinned;
pub use validate::{Admitted, Rules, admit};

use crate::ErrorCode;
use crate::compression::{Codec, DecompressError, SMALL_BYTES_MAX, large_turn};

type Turn = MutexGuard<'static, ()>;

/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;

/// Why bytes are not a batch, or not one that a topic accepts.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum BatchError {
    #[error("the batch is cut short")]
    Truncated,
    #[error("the batch claims an impossible length of {0} bytes")]
    Length(i32),
    #[error("record format v{0} is not supported; use a client that sends v2")]
    Magic(i8),
    #[error("the batch's CRC is {stored:#010x}, but its bytes give {computed:#010x}")]
    Crc { stored: u32, computed: u32 },
    #[error("the batch names an unknown codec, {0}")]
    UnknownCodec(u8),
    #[error("{0}")]
    Invalid(&'static str),
    #[error("the topic is compacted, so every record needs a key")]
    Keyless { indexes: Vec<u32> },
    #[error(transparent)]
    Decompress(#[from] DecompressError),
    #[error("the batch has {bytes} bytes, and the topic's max.message.bytes is {limit_bytes}")]
    TooLarge { bytes: usize, limit_bytes: usize },
    #[error(
        "record {index} has timestamp {timestamp}, outside {earliest} to {latest}; \
         timestamps are milliseconds since 1970"
    )]
    Timestamp { index: u32, timestamp: i64, earliest: i64, latest: i64 },
}

impl BatchError {
    /// The records that are to blame, by their places in the batch (KIP-467).
    pub fn records(&self) -> &[u32] {
        match self {
            BatchError::Keyless { indexes } => indexes,
            BatchError::Timestamp { index, .. } => std::slice::from_ref(index),
            _ => &[],
        }
    }

    /// The code that a producer gets for this error.
    pub fn code(&self) -> ErrorCode {
        use BatchError::*;
        match self {
            Length(_) | Crc { .. } => ErrorCode::CORRUPT_MESSAGE,
            Truncated | Magic(_) | UnknownCodec(_) | Invalid(_) | Keyless { .. } => {
                ErrorCode::INVALID_RECORD
            }
            Decompress(DecompressError::Corrupt { .. }) => ErrorCode::INVALID_RECORD,
            Decompress(DecompressError::TooLarge { .. }) => ErrorCode::MESSAGE_TOO_LARGE,
            TooLarge { .. } => ErrorCode::MESSAGE_TOO_LARGE,
            Timestamp { .. } => ErrorCode::INVALID_TIMESTAMP,
        }
    }
}

/// One whole batch, borrowed. Its header is well formed; its CRC is checked only on request.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// The fixed fields.
    pub header: Header,
    bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Reads the batch at the start of `bytes`, which may go on past it.
    pub fn parse(bytes: &'a [u8]) -> Result<Batch<'a>, BatchError> {
        let header = Header::parse(bytes)?;
        let bytes = bytes.get(..header.batch_bytes).ok_or(BatchError::Truncated)?;
        Ok(Batch { header, bytes })
    }

    /// The whole batch, header included.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Checks the stored CRC against the bytes.
    pub fn verify_crc(&self) -> Result<(), BatchError> {
        let (stored, computed) = (self.header.crc, header::crc_of(self.bytes));
        if stored == computed { Ok(()) } else { Err(BatchError::Crc { stored, computed }) }
    }

    /// The records' bytes, decompressed if need be, for [`Header::records`].
    pub fn body(&self, limit_bytes: usize) -> Result<Cow<'a, [u8]>, BatchError> {
        let stored = &self.bytes[HEADER_BYTES..];
        Ok(match self.header.codec()? {
            Codec::None => Cow::Borrowed(stored),
            codec => Cow::Owned(codec.decompress(stored, limit_bytes)?),
        })
    }

    /// As [`Batch::body`], for a broker's threads: large records come with the turn to hold them.
    pub fn body_in_turn(
        &self,
        limit_bytes: usize,
    ) -> Result<(Option<Turn>, Cow<'a, [u8]>), BatchError> {
        match self.body(limit_bytes.min(SMALL_BYTES_MAX)) {
            Err(BatchError::Decompress(DecompressError::TooLarge { .. })) => {
                Ok((Some(large_turn()), self.body(limit_bytes)?))
            }
            small => Ok((None, small?)),
        }
    }
}

/// The batches that lie end to end in `bytes`. It ends after the first error. A Fetch reply from
/// Apache Kafka may end in part of a batch, which shows as [`BatchError::Truncated`].
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = Result<Batch<'_>, BatchError>> {
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let batch = Batch::parse(bytes);
        bytes = batch.as_ref().map_or(&[], |batch| &bytes[batch.header.batch_bytes..]);
        Some(batch)
    })
}
