//! The kinds of work that are timed in turns, and the shape of each one's requests.

use clap::ValueEnum;
use serde::Serialize;

use crate::contender::Durability;
use crate::load::{Batch, FULL_BATCH_RECORDS, Load, PARTITIONS, RECORD_BYTES};
use crate::plan::Plan;

/// What a server is asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    /// Produce full batches, unsynced
    Batches,
    /// Fetch those from the page cache
    FetchPlaintext,
    /// Fetch those from the page cache, over TLS
    FetchTls,
    /// Fetch those from the disk
    FetchDisk,
    /// Produce full batches, synced
    SyncedBatches,
    /// Produce one 100-byte record a request over 64 connections, unsynced
    TinyRequests,
    /// Produce one 1 KiB record a request over 100 partitions, unsynced
    Requests,
    /// The same, synced
    SyncedRequests,
    /// Produce one 1 KiB record a request at a fixed rate, unsynced
    Paced,
}

impl Work {
    pub fn is_fetch(self) -> bool {
        matches!(self, Work::FetchPlaintext | Work::FetchTls | Work::FetchDisk)
    }

    /// Whether it moves full batches. Such work has a bare loop, and a new topic for each turn.
    pub fn is_bulk(self) -> bool {
        self.is_fetch() || matches!(self, Work::Batches | Work::SyncedBatches)
    }

    /// Each partition has a connection of its own.
    pub fn partitions(self) -> i32 {
        match self {
            Work::TinyRequests => 64,
            Work::Requests | Work::SyncedRequests => 100,
            _ => PARTITIONS,
        }
    }

    pub fn durability(self) -> Durability {
        match self {
            Work::SyncedBatches | Work::SyncedRequests => Durability::Fsync,
            _ => Durability::PageCache,
        }
    }

    pub fn batch(self) -> Batch {
        match self {
            _ if self.is_bulk() => Batch::random(FULL_BATCH_RECORDS, RECORD_BYTES),
            Work::TinyRequests => Batch::random(1, 100),
            _ => Batch::random(1, RECORD_BYTES),
        }
    }

    /// One turn of it, at full speed. A fetch needs the batch that was produced.
    pub fn load(self, batch: &Batch, plan: &Plan) -> Load {
        let timed = Load::lasting(batch, plan.turn_time());
        match self {
            Work::Batches | Work::SyncedBatches => {
                Load { time: timed.time, ..Load::filling(batch, plan.turn_bytes()) }
            }
            // A second pass would come from the cache.
            Work::FetchDisk => Load { rereads: false, ..timed },
            // A percentile needs many requests, and these are few.
            Work::Paced => Load { time: 2 * timed.time, ..timed },
            _ => timed,
        }
    }
}
