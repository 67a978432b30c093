//! The syncs that follow appends.
//!
//! While one group of logs is being journaled the next one gathers, so the busier a directory is,
//! the more appends each sync covers. Small appends become durable by one sync of the journal, and
//! large ones in place, each log at its own pace.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::Workers;
use crate::LogDir;
use crate::disk::Space;
use crate::log::Log;

/// A checkpoint leaves the other helpers to the syncs that producers wait for.
const CHECKPOINT_THREADS: usize = 8;

#[derive(Debug)]
pub(super) struct Syncs {
    /// The next group, by address. A job to sync it is queued whenever it is not empty.
    unsynced: Mutex<BTreeMap<usize, Arc<Log>>>,
    /// The addresses of the logs that are being synced in place. Each is looked at again afterwards.
    in_place: Mutex<HashSet<usize>>,
    pub(super) checkpoint_began: Mutex<Instant>,
}

impl Syncs {
    pub(super) fn new() -> Syncs {
        let (unsynced, in_place) = Default::default();
        Syncs { unsynced, in_place, checkpoint_began: Mutex::new(Instant::now()) }
    }
}

/// Tells a log from the failed one whose place it has taken.
fn address(log: &Arc<Log>) -> usize {
    Arc::as_ptr(log).addr()
}

impl Workers {
    pub(super) fn sync_soon(self: &Arc<Self>, dir: &Arc<LogDir>, log: Arc<Log>) {
        if self.syncs.in_place.lock().contains(&address(&log)) {
            return;
        }
        let mut group = self.syncs.unsynced.lock();
        let first = group.is_empty();
        group.insert(address(&log), log);
        drop(group);
        if first {
            let (workers, dir) = (self.clone(), dir.clone());
            self.sync.spawn(move || workers.sync_group(&dir));
        }
    }

    fn sync_group(self: &Arc<Self>, dir: &Arc<LogDir>) {
        let group = std::mem::take(&mut *self.syncs.unsynced.lock());
        let mut logs = Vec::from_iter(group.into_values());
        let may_grow = |bytes, all_bytes| {
            let is_modest = |space: Space| all_bytes <= space.total_bytes / 20;
            self.room.space().is_some_and(is_modest) && self.has_room_to_fill(dir, bytes)
        };
        let _told = self.witness.heard(dir.journal(&mut logs, may_grow));
        if dir.journal_needs_checkpoint() {
            self.checkpoint_soon(dir);
        }
        logs.into_iter().filter(|log| log.is_dirty()).for_each(|log| self.sync_in_place(dir, log));
    }

    /// The file system joins syncs that run side by side into one commit of its own journal.
    fn sync_in_place(self: &Arc<Self>, dir: &Arc<LogDir>, log: Arc<Log>) {
        if !self.syncs.in_place.lock().insert(address(&log)) {
            return;
        }
        let (workers, dir) = (self.clone(), dir.clone());
        self.sync_helpers.spawn(move || {
            let synced = workers.witness.heard(log.sync());
            workers.syncs.in_place.lock().remove(&address(&log));
            if synced.is_ok() && log.is_dirty() {
                workers.sync_soon(&dir, log);
            }
        });
    }

    /// Starts a checkpoint of the journal, unless one is running.
    pub(super) fn checkpoint_soon(self: &Arc<Self>, dir: &Arc<LogDir>) {
        if self.journal.is_idle() {
            *self.syncs.checkpoint_began.lock() = Instant::now();
            let (workers, dir) = (self.clone(), dir.clone());
            self.journal.spawn(move || {
                let checkpoint = dir.begin_checkpoint();
                let helper = workers.clone();
                let sync = move |logs: Vec<Arc<Log>>| {
                    logs.iter().for_each(|log| drop(helper.witness.heard(log.sync())))
                };
                let share = checkpoint.logs.len().div_ceil(CHECKPOINT_THREADS).max(1);
                let shares = checkpoint.logs.chunks(share).map(<[_]>::to_vec);
                workers.sync_helpers.for_each(shares.collect(), sync);
                let _told = workers.witness.heard(dir.finish_checkpoint(checkpoint));
            });
        }
    }
}
