//! Making many logs durable with one sync of the journal, and freeing the journal again.
//!
//! Invariants:
//! - A group is freed only once each log in it has synced its segments, been replayed, or gone.
//! - No log is opened while the journal has a live entry for it, so no entry can speak of bytes
//!   that a recovery has cut.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use larch_protocol::{Offset, PartitionId};

use super::spread::spread;
use super::{Held, LogDir};
use crate::journal::{Journal, Live, Place};
use crate::log::{Log, LogError, Mark, replay};
use crate::{IoError, StorageError};

/// A journal, and the logs that lean on it.
#[derive(Debug)]
pub(super) struct Journaling {
    pub journal: Journal,
    owing: BTreeMap<PartitionId, Owing>,
    freed: Place,
}

/// A log's last entry.
#[derive(Clone, Debug)]
struct Owing {
    log: Arc<Log>,
    group: u64,
    end: Mark,
}

impl Journaling {
    pub fn new(journal: Journal) -> Journaling {
        Journaling { journal, owing: BTreeMap::new(), freed: Place::default() }
    }

    pub fn forget(&mut self, id: PartitionId) {
        self.owing.remove(&id);
    }
}

/// A checkpoint of the journal that has begun.
#[derive(Debug)]
pub struct Checkpoint {
    /// The logs whose segments it needs synced. The caller may sync them side by side.
    pub logs: Vec<Arc<Log>>,
    place: Place,
}

impl LogDir {
    /// Makes those of `logs` durable whose new bytes the journal can take, and leaves the others in
    /// `logs`, to be synced in place. A log whose group fails has failed. `may_grow` is asked with
    /// the length of each file that the journal would add, and with its length then.
    pub fn journal(
        &self,
        logs: &mut Vec<Arc<Log>>,
        may_grow: impl Fn(u64, u64) -> bool,
    ) -> Result<(), IoError> {
        let mut state = self.journaling.lock();
        // A dirty descriptor that is evicted is synced on the writer's thread, one at a time.
        let mut newcomers = self.journaled_logs_max.saturating_sub(state.owing.len());
        let (mut pieces, mut taken) = (Vec::new(), Vec::new());
        for log in std::mem::take(logs) {
            let is_new = !state.owing.contains_key(&log.name().id);
            match log.take_recent().filter(|_| !is_new || newcomers > 0) {
                Some(piece) => {
                    newcomers -= usize::from(is_new);
                    pieces.push(piece);
                    taken.push(log);
                }
                None => logs.push(log),
            }
        }

        let (mut rest, mut outcome) = (&pieces[..], Ok(()));
        while !rest.is_empty() && outcome.is_ok() {
            let room = state.journal.make_room(rest, &may_grow, || self.check_mounted().is_ok());
            let Ok(count @ 1..) = room else {
                outcome = room.map(drop);
                break;
            };
            let (group, now) =
                (state.journal.place().number, rest.split_off(..count).expect("they fit"));
            outcome = state.journal.append(now);
            for (log, (entry, _)) in taken.drain(..count).zip(now) {
                log.journaled(outcome.clone().map(|()| entry.to));
                state.owing.insert(entry.id, Owing { log, group, end: entry.to });
            }
        }
        let unfreed_bytes = state.journal.place().bytes - state.freed.bytes;
        let is_due = unfreed_bytes >= self.caches.journal.checkpoint_bytes
            || state.journal.is_spoiled()
            || !taken.is_empty() && !state.owing.is_empty();
        self.journal_is_due.fetch_or(is_due, SeqCst);
        logs.extend(taken);
        outcome
    }

    /// Whether the journal is filling up or has failed. Never waits for the disk.
    pub fn journal_needs_checkpoint(&self) -> bool {
        self.journal_is_due.load(SeqCst)
    }

    /// Begins to free all that the journal holds now.
    pub fn begin_checkpoint(&self) -> Checkpoint {
        let state = self.journaling.lock();
        let logs = state.owing.values().map(|owing| owing.log.clone()).collect();
        Checkpoint { logs, place: state.journal.place() }
    }

    /// Syncs what segments are left, and moves the journal's mark, unless a later checkpoint has.
    pub fn finish_checkpoint(&self, checkpoint: Checkpoint) -> Result<(), StorageError> {
        let Checkpoint { logs, place } = checkpoint;
        for log in logs {
            if let Err(LogError::Storage(error)) = log.sync() {
                return Err(error);
            }
        }
        let mut state = self.journaling.lock();
        if self.lock.lock().is_none() || place < state.freed {
            return Ok(());
        }
        // These have failed or were closed, so the journal is all that can vouch for their bytes.
        let owes = |it: &&Owing| it.log.check_open().is_err() && !it.log.has_synced(it.end);
        let stopped =
            BTreeSet::from_iter(state.owing.values().filter(owes).map(|it| it.log.name().id));
        if !stopped.is_empty() {
            stopped.iter().for_each(|id| state.owing[id].log.settle());
            let live = state.journal.read_back()?;
            let doubt = live.rotten || live.flaw.is_some() && !state.journal.is_spoiled();
            self.replay(&live, doubt, |id| stopped.contains(&id), &BTreeSet::new())?;
        }
        state.journal.free_below(place.number)?;
        state.owing.retain(|_, owing| owing.group >= place.number);
        state.freed = place;
        self.journal_is_due.store(state.journal.is_spoiled(), SeqCst);
        Ok(())
    }

    /// Frees the journal, and if that leaves it empty, spares the next start from reading it.
    pub fn close_journal(&self) -> Result<(), StorageError> {
        self.finish_checkpoint(self.begin_checkpoint())?;
        let mut state = self.journaling.lock();
        match state.owing.is_empty() && self.lock.lock().is_some() {
            true => Ok(state.journal.close()?),
            false => Ok(()),
        }
    }

    /// Leaves the journal without a live entry for a log that has failed or been closed.
    pub(super) fn take_out_of_journal(&self, id: PartitionId) -> Result<(), StorageError> {
        let is_in = self.journaling.lock().owing.contains_key(&id);
        if is_in { self.finish_checkpoint(self.begin_checkpoint()) } else { Ok(()) }
    }

    /// Brings the segments of the `wanted` replicas up to what the journal holds.
    pub(super) fn replay(
        &self,
        live: &Live,
        doubt: bool,
        wanted: impl Fn(PartitionId) -> bool,
        suspects: &BTreeSet<PathBuf>,
    ) -> Result<(), StorageError> {
        let is_due = |id| wanted(id) && (doubt || live.pieces.contains_key(&id));
        let due =
            Vec::from_iter(self.replicas.lock().values().filter(|it| is_due(it.name.id)).cloned());
        spread(&due, |Held { name, folder, .. }| {
            let pieces = live.pieces.get(&name.id).map_or(&[][..], Vec::as_slice);
            let end = replay(&self.location(folder), pieces, doubt, suspects)?;
            let mut marks = self.marks.lock();
            marks.replayed.extend((doubt || end.is_some()).then_some(name.id));
            // Where the marks are lost, more may have been synced than the journal can tell.
            if let Some(end) = end.filter(|_| !marks.lost) {
                marks.offer(name.id, end, Offset(0));
            }
            Ok::<_, StorageError>(())
        })?;
        // Once the journal is freed, only the marks can tell a lost group's hole from a torn tail.
        let mut marks = self.marks.lock();
        if !marks.lost && !due.is_empty() {
            self.check_mounted()?;
            marks.save(&*self.disk, &self.root)?;
        }
        Ok(())
    }
}
