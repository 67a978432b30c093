//! Creates, opens and gives up a directory's replicas.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use larch_protocol::PartitionId;

use super::folders::{NO_MANIFEST, clear_away, set_aside};
use super::{Held, LogDir, names};
use crate::files::{self, remove_tree, sync_folder};
use crate::log::{Generation, Hints, Log, LogConfig, ReplicaName};
use crate::{IoError, Op, StorageError};

impl LogDir {
    /// Makes an empty replica. Its folder's name must be free.
    pub fn create_log(
        &self,
        name: &ReplicaName,
        config: LogConfig,
        now_ms: i64,
    ) -> Result<Arc<Log>, StorageError> {
        let (folder, log) = self.make_log(name, config, now_ms)?;
        self.sync_names()?;
        Ok(self.hold(folder, log))
    }

    /// As [`LogDir::create_log`], for many that share one [`LogDir::sync_names`]. A power cut before
    /// that may take the replica away, so it must get no record until then.
    pub fn create_log_unsynced(
        &self,
        name: &ReplicaName,
        config: LogConfig,
        now_ms: i64,
    ) -> Result<Arc<Log>, StorageError> {
        self.make_log(name, config, now_ms).map(|(folder, log)| self.hold(folder, log))
    }

    /// Makes the names of its replicas' folders durable.
    pub fn sync_names(&self) -> Result<(), StorageError> {
        Ok(sync_folder(&*self.disk, &self.root)?)
    }

    fn make_log(
        &self,
        name: &ReplicaName,
        config: LogConfig,
        now_ms: i64,
    ) -> Result<(PathBuf, Log), StorageError> {
        self.check_mounted()?;
        let folder = self.root.join(name.to_string());
        let create = || self.disk.create_folder(&folder).map_err(Op::Create.on(&folder));
        match create() {
            // An earlier try ran out of room or descriptors half way.
            Err(error) if error.cause.kind() == std::io::ErrorKind::AlreadyExists => {
                self.check_name_is_free(&folder, Op::Create)?;
                clear_away(&*self.disk, &self.root, &folder, NO_MANIFEST)?;
                create()?;
            }
            created => created?,
        }
        let generation = Generation::first(now_ms).max(self.generation_given_up.lock().next());
        let log = Log::create(self.location(&folder), name.clone(), generation, config, now_ms)?;
        Ok((folder, log))
    }

    /// Opens a replica, recovering it as after a crash. A log that it had before must be closed or
    /// failed; that one is closed once the new one is open. In `suspects`, segments in which a read
    /// has failed, whatever still cannot be read is marked as damaged.
    pub fn open_log(
        &self,
        id: PartitionId,
        config: LogConfig,
        suspects: &BTreeSet<PathBuf>,
        now_ms: i64,
    ) -> Result<Arc<Log>, StorageError> {
        let Held { folder, log: before, .. } = self.held(id)?;
        if let Some(before) = &before {
            assert!(before.check_open().is_err(), "{before:?} is opened twice");
            self.take_out_of_journal(id)?;
        }
        let hints = {
            let mut marks = self.marks.lock();
            if let Some(before) = &before {
                marks.offer_log(before);
            }
            Hints {
                mark: marks.get(id),
                committed: marks.committed(id),
                mark_is_exact: before.is_some(),
                marks_lost: marks.lost && marks.get(id).is_none(),
                replayed: marks.replayed.contains(&id),
                suspects,
            }
        };
        before.as_deref().inspect(|before| before.settle());
        let log = Log::open(self.location(&folder), &hints, config, now_ms)?;
        self.marks.lock().replayed.remove(&id);
        let whole = match &before {
            Some(before) => !before.is_doubted() && log.positions().end >= before.positions().end,
            None => self.marks.lock().stopped.remove(&id),
        };
        if !(whole || config.sync_appends) {
            log.doubt();
        }
        let log = self.hold(folder, log);
        before.inspect(|before| before.close());
        Ok(log)
    }

    /// Closes a replica and removes its files.
    pub fn delete_log(&self, id: PartitionId) -> Result<(), StorageError> {
        let doomed = self.root.join(names::deleted(id));
        // After the rename a crash leaves no half of a replica under a replica's name.
        self.give_up(id, |folder| {
            remove_tree(&*self.disk, &doomed)?;
            self.disk.rename(folder, &doomed).map_err(Op::Rename.on(folder))
        })?;
        sync_folder(&*self.disk, &self.root)?;
        Ok(remove_tree(&*self.disk, &doomed)?)
    }

    /// Closes a replica and keeps its files under another name, which no broker will open.
    pub fn set_aside(&self, id: PartitionId, why: &str) -> Result<(), StorageError> {
        self.close_whole(id)?;
        self.give_up(id, |folder| set_aside(&*self.disk, &self.root, folder, why))
    }

    /// Closes a replica, and removes it if it holds no records or else sets it aside.
    pub fn clear_log(&self, id: PartitionId, why: &str) -> Result<(), StorageError> {
        self.close_whole(id)?;
        self.give_up(id, |folder| clear_away(&*self.disk, &self.root, folder, why))
    }

    /// Closes a replica, with all of its durable records in its own files.
    fn close_whole(&self, id: PartitionId) -> Result<(), StorageError> {
        self.held(id).ok().and_then(|held| held.log).inspect(|log| log.close());
        self.take_out_of_journal(id)
    }

    /// Refuses the folder of another replica, which is still to be deleted.
    pub(super) fn check_name_is_free(&self, folder: &Path, op: Op) -> Result<(), IoError> {
        match self.replicas.lock().values().any(|held| held.folder == folder) {
            true => Err(op.on(folder)(std::io::ErrorKind::ResourceBusy.into())),
            false => Ok(()),
        }
    }

    fn give_up(
        &self,
        id: PartitionId,
        rename: impl FnOnce(&Path) -> Result<(), IoError>,
    ) -> Result<(), StorageError> {
        let Ok(held) = self.held(id) else { return Ok(()) };
        if let Some(log) = &held.log {
            log.close();
            log.settle();
            let mut highest = self.generation_given_up.lock();
            *highest = log.durable_mark().generation.max(*highest);
        }
        // No replay may be writing in the folder.
        let mut journaling = self.journaling.lock();
        // A folder that somebody else has removed is no failure of the disk.
        if files::if_present(rename(&held.folder))?.is_none() {
            self.check_mounted()?;
        }
        journaling.forget(id);
        self.replicas.lock().remove(&id);
        drop(journaling);
        self.marks.lock().retain(|kept| kept != id);
        Ok(())
    }

    pub(super) fn held(&self, id: PartitionId) -> Result<Held, StorageError> {
        self.replicas.lock().get(&id).cloned().ok_or_else(|| StorageError::Damaged {
            path: self.root.clone(),
            problem: format!("it holds no partition {} of topic {}", id.index, id.topic),
        })
    }

    pub(super) fn hold(&self, folder: PathBuf, log: Log) -> Arc<Log> {
        let log = Arc::new(log);
        let held = Held { name: log.name().clone(), folder, log: Some(log.clone()) };
        self.replicas.lock().insert(held.name.id, held);
        if self.lock.lock().is_none() {
            log.close();
        }
        // It may have stirred while the directory did not hold it yet.
        log.calm();
        log.stir();
        if !log.damage().is_empty() {
            self.caches.alarm.raise();
        }
        log
    }
}
