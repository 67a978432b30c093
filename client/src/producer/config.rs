//! A producer's settings.

use std::time::Duration;

use crate::Codec;

/// Who must hold a record before it counts as acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Acks {
    /// Every in-sync replica. The producer is idempotent: a retry never repeats a record.
    #[default]
    All = -1,
    /// The leader alone. A retry can repeat a record, and a failover can lose it.
    Leader = 1,
    /// Nobody: a record counts once the socket has taken it.
    None = 0,
}

/// The settings of a [`Producer`](super::Producer).
#[derive(Clone, Debug)]
#[must_use]
pub struct ProducerConfig {
    pub(super) acks: Acks,
    pub(super) codec: Codec,
    pub(super) linger: Duration,
    pub(super) batch_bytes: usize,
    pub(super) memory_bytes: u32,
    pub(super) delivery_timeout: Duration,
    pub(super) auto_create: bool,
}

impl Default for ProducerConfig {
    fn default() -> Self {
        ProducerConfig {
            acks: Acks::All,
            codec: Codec::None,
            linger: Duration::from_millis(5),
            batch_bytes: 256 << 10,
            memory_bytes: 64 << 20,
            delivery_timeout: Duration::from_secs(120),
            auto_create: true,
        }
    }
}

impl ProducerConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Who must hold a record. Default: [`Acks::All`].
    pub fn acks(self, acks: Acks) -> Self {
        Self { acks, ..self }
    }

    /// How batches are compressed. Default: not at all.
    pub fn codec(self, codec: Codec) -> Self {
        Self { codec, ..self }
    }

    /// How long a batch that is not full waits for more records. Default: 5 ms.
    pub fn linger(self, linger: Duration) -> Self {
        Self { linger, ..self }
    }

    /// The size of a full batch, before compression; a larger record gets a batch of its own.
    /// A batch that a topic finds too large is split and sent again. Default: 256 KiB.
    pub fn batch_bytes(self, batch_bytes: usize) -> Self {
        Self { batch_bytes, ..self }
    }

    /// How many bytes of records may await their result before `send` waits. Default: 64 MiB.
    pub fn memory_bytes(self, memory_bytes: u32) -> Self {
        Self { memory_bytes, ..self }
    }

    /// How long a record may take from `send` to its result, retries included. Default: 2 min.
    pub fn delivery_timeout(self, delivery_timeout: Duration) -> Self {
        Self { delivery_timeout, ..self }
    }

    /// Whether to ask the cluster to create a missing topic. Default: yes.
    pub fn auto_create(self, auto_create: bool) -> Self {
        Self { auto_create, ..self }
    }
}

/// The settings of a [`TransactionalProducer`](super::TransactionalProducer).
#[derive(Clone, Debug)]
#[must_use]
pub struct TransactionConfig {
    pub(super) id: String,
    pub(super) timeout: Duration,
    pub(super) producer: ProducerConfig,
}

impl TransactionConfig {
    /// The defaults, for this transactional id. Give each running producer an id of its own, and
    /// the same one after a restart.
    pub fn new(id: impl Into<String>) -> Self {
        let (id, timeout) = (id.into(), Duration::from_secs(60));
        TransactionConfig { id, timeout, producer: ProducerConfig::new() }
    }

    /// How long a transaction may stay open before the coordinator aborts it and fences the
    /// producer. It also caps the delivery timeout. Default: 60 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How the records are sent. Only [`Acks::All`] is accepted.
    pub fn producer(self, producer: ProducerConfig) -> Self {
        Self { producer, ..self }
    }
}
