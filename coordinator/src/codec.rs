//! The keys and values of both internal topics: a two-byte tag, then postcard.
//!
//! Invariant: changing a type that is packed here needs a new tag.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Tools for Kafka's own format read this as a kind of record that they do not know, and skip it.
const TAG: [u8; 2] = [b'L', 1];

/// A record's key, and its value unless it is a tombstone.
pub type Encoded = (Vec<u8>, Option<Vec<u8>>);

/// Bytes in the log that are not a record of this format.
#[derive(Debug, thiserror::Error)]
pub enum BadRecord {
    /// Another format, or a later one.
    #[error("it is not in a format that this version of Larch reads")]
    Format,
    /// This format, gone wrong.
    #[error("it is malformed: {0}")]
    Malformed(postcard::Error),
}

pub(crate) fn pack(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, TAG.to_vec()).expect("these types always serialize")
}

pub(crate) fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, BadRecord> {
    postcard::from_bytes(bytes.strip_prefix(&TAG).ok_or(BadRecord::Format)?)
        .map_err(BadRecord::Malformed)
}
