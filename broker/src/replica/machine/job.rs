//! The changes that a replica makes to its log.

use std::ops::Range;

use bytes::Bytes;
use larch_protocol::{LeaderEpoch, Offset};
use larch_storage::log::{Log, LogError};

/// Names one run of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub(super) u64);

/// A change to a log. The first three run in order with producers' appends.
#[derive(Clone, Debug)]
pub enum Job {
    /// Takes producers' batches, in this epoch.
    Lead(LeaderEpoch),
    /// Refuses them.
    Follow,
    /// Appends a leader's batches. Under `fsync`, whoever runs it has the log synced afterwards.
    Append {
        /// The batches.
        records: Bytes,
        /// The leader's epoch.
        epoch: LeaderEpoch,
        /// Its high watermark.
        committed: Offset,
    },
    /// Goes on after offsets that the leader has lost.
    Skip {
        /// The offsets.
        offsets: Range<Offset>,
        /// The epoch in which they were written.
        epoch: LeaderEpoch,
        /// The leader's high watermark.
        committed: Offset,
    },
    /// Drops the records from this offset on.
    Truncate(Offset),
    /// Drops every record, and goes on from this offset.
    Restart(Offset),
    /// Drops the records before this offset.
    Trim(Offset),
}

impl Job {
    /// Makes the change. It blocks on the disk.
    pub fn run(&self, log: &Log, now_ms: i64) -> Result<(), LogError> {
        match *self {
            Job::Lead(epoch) => log.begin_epoch(epoch),
            Job::Follow => log.follow(),
            Job::Append { ref records, epoch, committed } => {
                let appended = log.append_copies(records, epoch, now_ms);
                log.commit(committed);
                appended
            }
            Job::Skip { ref offsets, epoch, committed } => {
                let skipped = log.skip(offsets.clone(), epoch, now_ms);
                log.commit(committed);
                skipped
            }
            Job::Truncate(offset) => log.truncate(offset, now_ms).map(drop),
            Job::Restart(offset) => log.restart_at(offset, now_ms),
            Job::Trim(start) => log.expire_before(start, now_ms),
        }
    }
}
