//! A group consumer's settings.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::{ConsumerConfig, Start};

/// The settings of a [`GroupConsumer`](super::GroupConsumer).
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupConfig {
    pub(super) group: String,
    pub(super) topics: BTreeSet<String>,
    pub(super) consumer: ConsumerConfig,
    pub(super) start: Start,
    pub(super) session_timeout: Duration,
    pub(super) rebalance_timeout: Duration,
}

impl GroupConfig {
    /// The defaults, for a member of `group` that reads `topics`.
    pub fn new(
        group: impl Into<String>,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        GroupConfig {
            group: group.into(),
            topics: topics.into_iter().map(Into::into).collect(),
            consumer: ConsumerConfig::new(),
            start: Start::Beginning,
            session_timeout: Duration::from_secs(10),
            rebalance_timeout: Duration::from_secs(60),
        }
    }

    /// How the member's partitions are read. Its outage timeout covers the coordinator too.
    pub fn consumer(self, consumer: ConsumerConfig) -> Self {
        Self { consumer, ..self }
    }

    /// Where a partition starts if the group has no offset for it. Default: its beginning.
    pub fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// How long the group waits for a member that has fallen silent. Default: 10 s.
    pub fn session_timeout(self, session_timeout: Duration) -> Self {
        Self { session_timeout, ..self }
    }

    /// How long a rebalance waits for this member to give its partitions up. Default: 60 s.
    pub fn rebalance_timeout(self, rebalance_timeout: Duration) -> Self {
        Self { rebalance_timeout, ..self }
    }

    /// A rebalance waits for each member's next heartbeat, so they are frequent.
    pub(super) fn heartbeat_interval(&self) -> Duration {
        (self.session_timeout / 10).clamp(Duration::from_millis(50), Duration::from_secs(1))
    }
}
