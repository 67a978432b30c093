//! A consumer's settings, and where it starts.

use std::time::Duration;

use crate::{Isolation, Offset};

/// Where a consumer starts in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the first record that is kept.
    Beginning,
    /// After the last record, so that only new ones are read.
    End,
    /// At this offset, which must lie in the log or at its end.
    Offset(Offset),
    /// This many offsets before the end, or at the beginning if the log is shorter.
    Last(u64),
    /// At the first record at or after this many milliseconds since 1970, or else at the end.
    Time(u64),
}

/// The settings of a [`Consumer`](super::Consumer).
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsumerConfig {
    pub(super) isolation: Isolation,
    pub(crate) stop_at_end: bool,
    pub(crate) outage_timeout: Option<Duration>,
    pub(super) wait_max: Duration,
    pub(super) fetch_bytes: u32,
    pub(super) partition_bytes: u32,
    pub(super) decompressed_bytes_max: usize,
}

impl Default for ConsumerConfig {
    fn default() -> Self {
        ConsumerConfig {
            isolation: Isolation::ReadCommitted,
            stop_at_end: false,
            outage_timeout: None,
            wait_max: Duration::from_millis(500),
            fetch_bytes: 16 << 20,
            partition_bytes: 4 << 20,
            decompressed_bytes_max: 256 << 20,
        }
    }
}

impl ConsumerConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Which records of transactions are read. Default: [`Isolation::ReadCommitted`].
    pub fn isolation(self, isolation: Isolation) -> Self {
        Self { isolation, ..self }
    }

    /// Whether each partition ends where its log ended when it was assigned. Default: no.
    pub fn stop_at_end(self, stop_at_end: bool) -> Self {
        Self { stop_at_end, ..self }
    }

    /// How long a partition may go without a good answer before `next` fails with a timeout.
    /// A partition that is merely idle never does. Default: for ever.
    pub fn outage_timeout(self, outage_timeout: Duration) -> Self {
        Self { outage_timeout: Some(outage_timeout), ..self }
    }

    /// How long a broker holds a fetch that finds no records. Default: 500 ms.
    pub fn wait_max(self, wait_max: Duration) -> Self {
        Self { wait_max, ..self }
    }

    /// How much to ask of one broker at a time. A larger batch still arrives. Default: 16 MiB.
    pub fn fetch_bytes(self, fetch_bytes: u32) -> Self {
        Self { fetch_bytes, ..self }
    }

    /// How much of that may come from one partition. Default: 4 MiB.
    pub fn partition_bytes(self, partition_bytes: u32) -> Self {
        Self { partition_bytes, ..self }
    }

    /// The most that one batch may decompress to. Default: 256 MiB.
    pub fn decompressed_bytes_max(self, decompressed_bytes_max: usize) -> Self {
        Self { decompressed_bytes_max, ..self }
    }
}
