//! What a directory does by the clock: marks, checkpoints, retention, and watching its room.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use larch_protocol::{Offset, PartitionId, now_ms};
use parking_lot::Mutex;

use super::Workers;
use crate::LogDir;
use crate::disk::Space;
use crate::log::Log;

/// No record stays in the journal alone for much longer, however little is written.
const JOURNAL_AGE_MAX: Duration = Duration::from_secs(10);

/// A log that does not change is looked at this rarely, for what its age makes due.
const TICKS_PER_ROUND: usize = 20;

/// The logs that each chore has yet to look at.
#[derive(Debug, Default)]
pub(super) struct Due {
    marks: BTreeSet<PartitionId>,
    keeper: BTreeSet<PartitionId>,
}

/// How much of a volume appends leave free, for metadata, recovery and deleting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reserve {
    /// 1 GiB or a twentieth of the volume, whichever is less.
    #[default]
    Default,
    /// This many bytes.
    Bytes(u64),
}

/// What is known of a volume's room.
#[derive(Debug)]
pub struct Room {
    reserve: Reserve,
    space: Mutex<Option<Space>>,
    /// What may be written before the volume is asked again.
    credit_bytes: AtomicU64,
    full: AtomicBool,
}

impl Room {
    pub(super) fn new(reserve: Reserve) -> Room {
        Room { reserve, space: Mutex::default(), credit_bytes: 0.into(), full: false.into() }
    }

    /// The volume's size when it was last asked.
    pub fn space(&self) -> Option<Space> {
        *self.space.lock()
    }

    /// The room above the reserve when the volume was last asked.
    pub fn spare_bytes(&self) -> u64 {
        self.space().map_or(0, |space| space.free_bytes.saturating_sub(self.reserve_bytes(space)))
    }

    /// What new replicas may take of that, and still leave room for those beside them: all but a
    /// fiftieth of the volume, up to 256 MiB.
    pub fn fill_bytes(&self) -> u64 {
        let margin = |space: Space| (space.total_bytes / 50).min(256 << 20);
        self.spare_bytes().saturating_sub(self.space().map_or(0, margin))
    }

    /// Refuses appends, or takes them again, and returns the old setting. This is the health
    /// manager's to call.
    pub fn set_full(&self, full: bool) -> bool {
        self.full.swap(full, SeqCst)
    }

    fn reserve_bytes(&self, space: Space) -> u64 {
        match self.reserve {
            Reserve::Default => (space.total_bytes / 20).min(1 << 30),
            Reserve::Bytes(bytes) => bytes,
        }
    }

    /// Enough above the reserve that resuming does not end at the next batch.
    fn is_ample(&self) -> bool {
        let margin = |space| (self.reserve_bytes(space) / 8).min(16 << 20);
        self.space().is_some_and(|space| self.spare_bytes() > margin(space))
    }
}

impl Workers {
    /// Starts whatever is due and not still running. Call it about twice a second. `expirable`
    /// says how far retention may reach in a log, and `None` keeps retention away from it.
    pub fn tick(
        self: &Arc<Self>,
        dir: &Arc<LogDir>,
        expirable: impl Fn(&Log) -> Option<Offset> + Send + 'static,
    ) {
        let (logs, due) = (dir.logs_to_tend(TICKS_PER_ROUND), &mut *self.due.lock());
        for waiting in [&mut due.marks, &mut due.keeper] {
            waiting.extend(logs.iter().map(|log| log.name().id));
        }
        let take = |waiting: &mut BTreeSet<_>| {
            Vec::from_iter(std::mem::take(waiting).into_iter().filter_map(|id| dir.log(id)))
        };
        if self.marks.is_idle() {
            let (workers, dir, logs) = (self.clone(), dir.clone(), take(&mut due.marks));
            self.marks.spawn(move || {
                let _told = workers.witness.heard(dir.save_marks_of(logs));
                workers.watch_room(&dir);
            });
        }
        let is_old = self.syncs.checkpoint_began.lock().elapsed() >= JOURNAL_AGE_MAX;
        if is_old || dir.journal_needs_checkpoint() {
            self.checkpoint_soon(dir);
        }
        if self.keeper.is_idle() {
            let (workers, dir, logs) = (self.clone(), dir.clone(), take(&mut due.keeper));
            self.keeper.spawn(move || {
                logs.into_iter().for_each(|log| workers.keep(&dir, expirable(&log), log));
            });
        }
    }

    /// Syncs and checkpoints every log and saves the marks, so that the next start reads nothing
    /// again. No append is taken after it. Blocks, and belongs on the writer's thread.
    pub fn finish(self: &Arc<Self>, dir: &LogDir) {
        self.writes.finished.store(true, SeqCst);
        let workers = self.clone();
        self.sync_helpers.for_each(dir.logs(), move |log| {
            let _told = workers.witness.heard(log.checkpoint(now_ms()));
        });
        let _told = self.witness.heard(dir.close_journal());
        let _told = self.witness.heard(dir.save_stop());
    }

    /// Whether `bytes` more may be written without eating into the reserve. Blocks when it has to
    /// ask the volume, which it does more often as the room shrinks.
    pub fn take_room(&self, dir: &LogDir, bytes: u64) -> bool {
        let take = |credit: u64| credit.checked_sub(bytes);
        !self.room.full.load(SeqCst)
            && (self.room.credit_bytes.fetch_update(SeqCst, SeqCst, take).is_ok()
                || self.measure(dir))
    }

    /// Whether a new replica may take `bytes` more. Blocks.
    pub fn has_room_to_fill(&self, dir: &LogDir, bytes: u64) -> bool {
        self.measure(dir) && self.room.fill_bytes() > bytes
    }

    /// Asks the volume, and returns whether it has room above the reserve.
    pub fn measure(&self, dir: &LogDir) -> bool {
        let Ok(space) = self.witness.heard(dir.space()) else { return false };
        *self.room.space.lock() = Some(space);
        let spare_bytes = self.room.spare_bytes();
        // Only a share, since other directories may be on the same volume.
        self.room.credit_bytes.store(spare_bytes / 8, SeqCst);
        if spare_bytes == 0 {
            self.witness.reached_the_reserve();
        }
        spare_bytes > 0
    }

    fn watch_room(&self, dir: &LogDir) {
        // A quota does not show in the volume's size, so a write has to prove the room.
        if self.measure(dir)
            && self.room.full.load(SeqCst)
            && self.room.is_ample()
            && self.witness.heard(dir.check_mounted()).is_ok()
            && self.witness.heard(crate::health::probe(&*self.disk(), dir.root())).is_ok()
        {
            self.witness.found_room();
        }
    }

    fn keep(self: &Arc<Self>, dir: &Arc<LogDir>, expirable: Option<Offset>, log: Arc<Log>) {
        if log.check_open().is_err() {
            return;
        }
        if let Some(limit) = expirable {
            let _told = self.witness.heard(log.apply_retention(limit, now_ms()));
        }
        let _told = self.witness.heard(log.checkpoint_if_due(now_ms()));
        // A sync that found no descriptor for the folder has left its log dirty.
        if log.config().sync_appends && log.is_dirty() {
            log.stir();
            self.sync_soon(dir, log);
        }
    }
}
