//! Kafka's wire protocol and record batches, as Larch's brokers and clients share them.
//!
//! Invariant: no input makes this crate panic or allocate without a bound. It opens no socket.
#![warn(missing_docs)]

pub mod acl;
pub mod admin;
pub mod batch;
pub mod compression;
pub mod discard;
mod error_code;
pub mod fetch_reply;
pub mod frame;
mod ids;
pub mod sasl;
pub mod tls;
pub mod topic_name;
pub mod versions;

pub use error_code::ErrorCode;
pub use ids::*;

/// Kafka's messages. Other crates reach the generated codec through this module alone.
pub mod wire {
    pub use kafka_wire::*;
    pub use kafka_wire_core::{
        ApiKey, ApiVersion, DecodeError, DecodeLimits, Decoder, EncodeError, KafkaDecode,
        KafkaEncode, StrBytes, Uuid,
    };
}

/// A struct literal for the types in [`wire`], which are `non_exhaustive`. Fields that are left
/// out take the protocol's defaults.
///
/// ```
/// use larch_protocol::{message, wire::MetadataRequest};
/// let request = message!(MetadataRequest { topics: None });
/// assert!(request.allow_auto_topic_creation);
/// ```
#[macro_export]
macro_rules! message {
    ($($path:ident)::+ { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        let mut built = <$($path)::+>::default();
        $(built.$field = $crate::message!(@value $field $($value)?);)*
        built
    }};
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
}
