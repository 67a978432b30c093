//! Consumer groups and transactions, each a state machine over one partition of a compacted topic.
//!
//! Nothing here does I/O, reads a clock or draws on the system's randomness. The caller writes the
//! records that a machine gives it, and holds every answer back until they are committed.
#![warn(missing_docs)]

mod codec;
pub mod groups;
mod pattern;
mod timers;
pub mod transactions;

use std::time::Instant;

pub use codec::{BadRecord, Encoded};
pub use pattern::{PATTERN_BYTES_MAX, Pattern};

/// The longest name of a group, a member, an instance or a transactional id.
pub const ID_BYTES_MAX: usize = 1024;

/// The caller's name for a request that a machine answers through its output, exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Waiter(pub u64);

/// One moment, by both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For timeouts.
    pub instant: Instant,
    /// Milliseconds since 1970, for what is stored.
    pub wall_ms: i64,
}

/// Which of `partitions` keeps a key's records. It is Kafka's choice, by Java's string hash.
pub fn partition_for(key: &str, partitions: u32) -> u32 {
    let hash =
        key.encode_utf16().fold(0i32, |it, unit| it.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) as u32 % partitions
}

fn require<E>(holds: bool, otherwise: E) -> Result<(), E> {
    if holds { Ok(()) } else { Err(otherwise) }
}

#[cfg(test)]
mod tests {
    use super::partition_for;

    #[test]
    fn a_key_maps_to_the_partition_that_kafka_would_choose() {
        assert_eq!(partition_for("hello", 50), 99_162_322 % 50);
        // Its hash is the one number that has no absolute value.
        assert_eq!(partition_for("polygenelubricants", 50), 0);
        assert_eq!(partition_for("\u{1F600}", 50), (0xD83D * 31 + 0xDE00) % 50);
    }
}
