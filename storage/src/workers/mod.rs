//! The threads of one log directory, from the time it is opened until it goes offline.
//!
//! Invariant: whatever may wait for this directory's disk runs here, on a bounded number of
//! threads, so a hung disk stalls only its own partitions. Every failure is told to the witness.

pub(crate) mod pool;
mod syncs;
mod upkeep;
mod watched;
mod writes;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use pool::corked;
pub use upkeep::{Reserve, Room};
pub use watched::Timing;
pub use writes::{Append, AppendError};

use crate::disk::Disk;
use crate::health::{Failure, Witness};
use pool::Pool;
use watched::WatchedDisk;

/// How many threads [`Lane::Read`] has.
pub const READERS: usize = 8;

/// Which threads a job runs on. Each lane has its own, so that one kind cannot hold up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Appends and epoch changes: one thread, in order.
    Write,
    /// Cold reads and sends.
    Read,
    /// The re-read after an ambiguous failure.
    Reread,
    /// Opening, creating, trimming, copying and deleting logs.
    Admin,
    /// The scrubber's reads.
    Scrub,
}

/// A directory's threads.
#[derive(Debug)]
pub struct Workers {
    disk: WatchedDisk,
    witness: Witness,
    write: Pool,
    read: Pool,
    reread: Pool,
    admin: Pool,
    scrub: Pool,
    /// Writes one group of the journal at a time, and leaves other syncs to `sync_helpers`.
    sync: Pool,
    sync_helpers: Pool,
    marks: Pool,
    /// Runs one checkpoint of the journal at a time, spread over `sync_helpers` too.
    journal: Pool,
    keeper: Pool,
    writes: writes::Writes,
    syncs: syncs::Syncs,
    due: Mutex<upkeep::Due>,
    room: Room,
}

impl Workers {
    /// Threads start when they are first needed. At most `queue_bytes_max` of batches may wait.
    pub fn new(
        disk: Arc<dyn Disk>,
        witness: Witness,
        reserve: Reserve,
        queue_bytes_max: usize,
    ) -> Arc<Workers> {
        Arc::new(Workers {
            disk: WatchedDisk::new(disk),
            witness,
            write: Pool::new("larch-write", 1),
            read: Pool::new("larch-read", READERS),
            reread: Pool::new("larch-reread", 1),
            admin: Pool::new("larch-admin", 8),
            scrub: Pool::new("larch-scrub", 1),
            sync: Pool::new("larch-sync", 1),
            sync_helpers: Pool::new("larch-sync", 15),
            marks: Pool::new("larch-marks", 1),
            journal: Pool::new("larch-journal", 1),
            keeper: Pool::new("larch-keeper", 1),
            writes: writes::Writes::new(queue_bytes_max),
            syncs: syncs::Syncs::new(),
            due: Mutex::default(),
            room: Room::new(reserve),
        })
    }

    /// The disk, as jobs must reach it.
    pub fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(self.disk.clone())
    }

    /// Where failures are told.
    pub fn witness(&self) -> &Witness {
        &self.witness
    }

    /// How much room the volume has.
    pub fn room(&self) -> &Room {
        &self.room
    }

    /// Queues a job. After [`Workers::stop`] it is dropped.
    pub fn spawn(&self, lane: Lane, job: impl FnOnce() + Send + 'static) {
        match lane {
            Lane::Write => self.after_appends(job),
            Lane::Read => self.read.spawn(|| watched::giving_way(job)),
            Lane::Reread => self.reread.spawn(job),
            Lane::Admin => self.admin.spawn(job),
            Lane::Scrub => self.scrub.spawn(job),
        }
    }

    /// Reports the directory as hung if one call has outlasted `limit`.
    pub fn check_for_hang(&self, now: Instant, limit: Duration) {
        let overdue = |call: &watched::Call| now.saturating_duration_since(call.began) > limit;
        if let Some(call) = self.disk.oldest_call().filter(overdue) {
            self.witness.failed(Failure::hung(call.op, &call.path, call.position, limit));
        }
    }

    /// Whether a call to the disk has been running for longer than this.
    pub fn has_call_older_than(&self, age: Duration) -> bool {
        self.longest_wait().is_some_and(|wait| wait > age)
    }

    /// How long the oldest call that has not returned has been running.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.disk.oldest_call().map(|call| call.began.elapsed())
    }

    /// Whether producers keep the disk busy with syncs, so that old records should give way.
    pub fn are_syncs_frequent(&self) -> bool {
        self.disk.are_syncs_frequent()
    }

    /// The calls of one kind that have returned so far.
    pub fn timing(&self, op: crate::Op) -> Timing {
        self.disk.timing(op)
    }

    /// Drops the queued jobs, and lets no further call reach the disk.
    pub fn stop(&self) {
        self.disk.shut();
        self.pools().iter().for_each(|pool| pool.stop());
    }

    /// Whether every job has ended and every call has returned.
    pub fn is_quiet(&self) -> bool {
        self.pools().iter().all(|pool| pool.is_idle()) && self.disk.is_quiet()
    }

    fn pools(&self) -> [&Pool; 10] {
        let Workers {
            write,
            read,
            reread,
            admin,
            scrub,
            sync,
            sync_helpers,
            marks,
            journal,
            keeper,
            ..
        } = self;
        [write, read, reread, admin, scrub, sync, sync_helpers, marks, journal, keeper]
    }
}
