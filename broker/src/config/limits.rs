//! `[limits]`: how much clients and background work may take.

use std::time::Duration;

use larch_protocol::compression::SMALL_BYTES_MAX;
use serde::Deserialize;

use super::check::{Mistake, require};
use super::values::{Patience, Size, Span};

const PARTITIONS_MAX: u32 = larch_controller::PARTITIONS_PER_CLUSTER_MAX as u32;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    request_bytes: Option<Size>,
    pub buffer_memory: Size,
    pub connections: u32,
    pub connections_per_address: Option<u32>,
    /// From accepting a connection until it has finished TLS and logged in.
    pub handshake_timeout: Span,
    /// For a connection that sends nothing, and is owed nothing.
    pub idle_timeout: Patience,
    /// The largest frame from a client that has not logged in yet.
    pub login_frame_bytes: Size,
    /// In the whole cluster.
    pub partitions: u32,
    /// Per second.
    pub move_rate: Size,
    /// Per second.
    pub compaction_rate: Size,
}

impl Default for Limits {
    fn default() -> Self {
        Limits {
            request_bytes: None,
            buffer_memory: Size(256 << 20),
            connections: 10_000,
            connections_per_address: None,
            handshake_timeout: Span(Duration::from_secs(30)),
            idle_timeout: Patience(Some(Duration::from_secs(600))),
            login_frame_bytes: Size(8 << 10),
            partitions: PARTITIONS_MAX,
            move_rate: Size(100 << 20),
            compaction_rate: Size(100 << 20),
        }
    }
}

impl Limits {
    /// The largest frame.
    pub fn request_bytes(&self) -> usize {
        let default = (self.buffer_memory.0 / 2).min(100 << 20);
        self.request_bytes.map_or(default, |size| size.0) as usize
    }

    /// The most that one batch may decompress to. That memory lies outside the budget.
    pub fn decompressed_bytes(&self) -> usize {
        self.request_bytes().min((self.buffer_memory.0 as usize / 4).max(SMALL_BYTES_MAX))
    }

    pub(super) fn check(&self) -> Result<(), Mistake> {
        let (memory, request) = (self.buffer_memory.0, self.request_bytes() as u64);
        require(memory >= 1 << 20, "limits.buffer_memory", "it must be at least 1MiB")?;
        let in_range = (1 << 10..=1 << 30).contains(&request);
        require(in_range, "limits.request_bytes", "it must be from 1KiB to 1GiB")?;
        require(
            request <= memory,
            "limits.request_bytes",
            "it cannot exceed limits.buffer_memory",
        )?;
        let in_range = (1 << 10..=1 << 20).contains(&self.login_frame_bytes.0);
        require(in_range, "limits.login_frame_bytes", "it must be from 1KiB to 1MiB")?;
        let in_range = (1..=PARTITIONS_MAX).contains(&self.partitions);
        require(in_range, "limits.partitions", &format!("it must be from 1 to {PARTITIONS_MAX}"))?;
        for (key, count) in [
            ("connections", Some(self.connections)),
            ("connections_per_address", self.connections_per_address),
        ] {
            require(count != Some(0), format!("limits.{key}"), "it must be at least 1")?;
        }
        for (key, rate) in
            [("move_rate", self.move_rate), ("compaction_rate", self.compaction_rate)]
        {
            require(rate.0 >= 1 << 10, format!("limits.{key}"), "it must be at least 1KiB")?;
        }
        Ok(())
    }
}
