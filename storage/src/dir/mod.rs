//! A log directory: its identity, its lock, its marks, its journal and the replicas in it.
//!
//! Invariant: replicas are known by the id in their manifest, never by their folder's name, and a
//! replica has at most one open log. Every method blocks on the disk unless it says otherwise.

mod journaling;
pub(crate) mod marks;
mod moves;
pub(crate) mod names;
pub(crate) mod scrub;
mod spread;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use larch_protocol::{Offset, PartitionId, PartitionIndex, TopicId};
use parking_lot::Mutex;

use crate::disk::{Disk, Open, Space};
use crate::files::{self, DirLock, Identity, Slots, remove_tree, sync_folder};
use crate::journal::{Journal, Opened};
use crate::log::location::{Location, SEGMENT, parse_segment_file};
use crate::log::{
    CacheLimits, Caches, Generation, Hints, Log, LogConfig, Manifest, Mark, ReplicaName,
};
use crate::{IoError, Op, StorageError};
pub use journaling::Checkpoint;
use journaling::Journaling;
use marks::Marks;
pub use moves::Arrival;
use names::Folder;
pub use scrub::Scrubber;

const NO_MANIFEST: &str = "neither copy of its manifest can be read";

/// An open log directory.
#[derive(Debug)]
pub struct LogDir {
    disk: Arc<dyn Disk>,
    root: PathBuf,
    identity: Identity,
    caches: Arc<Caches>,
    lock: Mutex<Option<DirLock>>,
    /// Held across a group's write and sync, and taken before any other lock.
    journaling: Mutex<Journaling>,
    journal_is_due: AtomicBool,
    journaled_logs_max: usize,
    /// The highest of any log that has been given up. Its entries may still be in the journal.
    generation_given_up: Mutex<Generation>,
    /// Held across saving them, and taken before `replicas`.
    marks: Mutex<Marks>,
    /// Never held across I/O.
    replicas: Mutex<BTreeMap<PartitionId, Held>>,
    /// Where the round of all logs has got to.
    last_tended: Mutex<Option<PartitionId>>,
    /// The staging folders, each with whoever writes to it.
    arrivals: Mutex<BTreeMap<Arrival, Weak<Location>>>,
}

#[derive(Clone, Debug)]
struct Held {
    name: ReplicaName,
    folder: PathBuf,
    log: Option<Arc<Log>>,
}

impl LogDir {
    /// Locks the directory, gives it `identity` if it has none, and replays its journal. It finds
    /// its replicas without opening them. The caller has read the identity and decided that it may be used.
    pub fn open(
        disk: Arc<dyn Disk>,
        root: &Path,
        identity: Identity,
        limits: CacheLimits,
    ) -> Result<LogDir, StorageError> {
        LogDir::reopen(disk, root, identity, limits, &BTreeSet::new())
    }

    /// As [`LogDir::open`], after reads of the files in `suspects` have failed.
    pub fn reopen(
        disk: Arc<dyn Disk>,
        root: &Path,
        identity: Identity,
        limits: CacheLimits,
        suspects: &BTreeSet<PathBuf>,
    ) -> Result<LogDir, StorageError> {
        let lock = DirLock::take(&*disk, root)?;
        if let Some(found) = Identity::read(&*disk, root)?.filter(|found| *found != identity) {
            let (found, expected) = (format!("directory {}", found.dir), identity.dir.to_string());
            return Err(StorageError::Foreign { path: root.to_owned(), found, expected });
        }
        identity.keep(&*disk, root)?;
        let folders = names::list(&*disk, root)?;
        let arrivals = folders.iter().filter_map(|(_, kind)| match kind {
            Folder::Staging(arrival) => Some((*arrival, Weak::new())),
            _ => None,
        });
        let arrivals = Mutex::new(arrivals.collect());
        let replicas = find_replicas(&*disk, root, folders)?;
        // The last process may have died between creating or removing a folder and syncing that.
        sync_folder(&*disk, root)?;
        let mut marks = Marks::load(&*disk, root, !replicas.is_empty())?;
        marks.retain(|id| replicas.contains_key(&id));
        let Opened { journal, live, unmarked } =
            Journal::open(disk.clone(), root, limits.journal, suspects)?;
        let dir = LogDir {
            journaling: Mutex::new(Journaling::new(journal)),
            journal_is_due: false.into(),
            journaled_logs_max: (limits.descriptors / 2).max(8),
            generation_given_up: Mutex::new(Generation(0)),
            disk,
            root: root.to_owned(),
            identity,
            caches: Caches::new(limits),
            lock: Mutex::new(Some(lock)),
            marks: Mutex::new(marks),
            replicas: Mutex::new(replicas),
            last_tended: Mutex::default(),
            arrivals,
        };
        if let Some((path, flaw)) = unmarked {
            tracing::warn!("replaying the journal without {}: {flaw}", path.display());
        }
        if let Some((path, flaw)) = &live.flaw {
            let (path, what) = (path.display(), if live.rotten { "damaged" } else { "torn" });
            tracing::warn!(
                "the journal is {what} in {path} ({flaw}), so every replica here is in doubt"
            );
        }
        dir.replay(&live, live.flaw.is_some(), |_| true, suspects)?;
        dir.journaling.lock().journal.close()?;
        Ok(dir)
    }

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

    /// Writes down how far each open log has been synced, if any has moved.
    pub fn save_marks(&self) -> Result<(), IoError> {
        self.save_marks_of(self.logs())
    }

    /// As [`LogDir::save_marks`], where only these can have moved.
    pub(crate) fn save_marks_of(&self, logs: Vec<Arc<Log>>) -> Result<(), IoError> {
        let mut marks = self.marks.lock();
        // One that has been given up meanwhile must not get its mark back.
        for log in logs.iter().filter_map(|log| self.log(log.name().id)) {
            marks.offer_log(&log);
        }
        drop(marks);
        self.check_mounted()?;
        let mut marks = self.marks.lock();
        // A saved file would say that a log without a mark has synced nothing, and so let its rot be
        // cut as a torn tail.
        let unopened = || self.replicas.lock().keys().any(|&id| marks.get(id).is_none());
        if marks.lost && unopened() { Ok(()) } else { marks.save(&*self.disk, &self.root) }
    }

    /// Saves the marks of logs that will take no more appends. One that does not sync its appends
    /// is doubted at its next opening, unless it has been synced and noted here.
    pub fn save_stop(&self) -> Result<(), IoError> {
        {
            let mut marks = self.marks.lock();
            marks.stopped.clone().into_iter().for_each(|unopened| marks.note_stop(unopened));
            for log in self.logs().iter().filter(|log| !log.config().sync_appends) {
                if log.check_open().is_ok() && !log.is_dirty() && !log.is_doubted() {
                    marks.offer_log(log);
                    marks.note_stop(log.name().id);
                }
            }
        }
        self.save_marks()
    }

    /// Takes the marks that this directory's logs had reached before it went offline, when nothing
    /// could be saved.
    pub fn offer_marks(&self, reached: &[(PartitionId, Mark)]) {
        let mut marks = self.marks.lock();
        reached
            .iter()
            .filter(|(id, _)| self.holds(*id))
            .for_each(|&(id, mark)| marks.offer(id, mark, Offset(0)));
    }

    /// The size of its volume.
    pub fn space(&self) -> Result<Space, IoError> {
        self.disk.space(&self.root).map_err(Op::Stat.on(&self.root))
    }

    /// Puts the ballast in place if there is room, or gives its room back.
    pub fn set_ballast(&self, wanted: bool) -> Result<(), IoError> {
        self.check_mounted()?;
        let change = if wanted { files::ballast::ensure } else { files::ballast::release };
        change(&*self.disk, &self.root).map(drop)
    }

    /// Comes before anything is made in the root, which is a bare mount point once the disk has been
    /// unmounted. Within a replica's folder that needs no check: the folder is gone too.
    pub fn check_mounted(&self) -> Result<(), IoError> {
        for slot in 0..2 {
            let path = self.root.join(format!("{}.{slot}", Identity::NAME));
            let opened = self.disk.open(&path, Open::Read).map_err(Op::Open.on(&path));
            if files::if_present(opened)?.is_some() {
                return Ok(());
            }
        }
        Err(Op::Open.on(&self.root)(std::io::Error::other(Identity::MISSING)))
    }

    /// Refuses the folder of another replica, which is still to be deleted.
    fn check_name_is_free(&self, folder: &Path, op: Op) -> Result<(), IoError> {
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

    fn held(&self, id: PartitionId) -> Result<Held, StorageError> {
        self.replicas.lock().get(&id).cloned().ok_or_else(|| StorageError::Damaged {
            path: self.root.clone(),
            problem: format!("it holds no partition {} of topic {}", id.index, id.topic),
        })
    }

    fn hold(&self, folder: PathBuf, log: Log) -> Arc<Log> {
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

    fn location(&self, folder: &Path) -> Arc<Location> {
        Location::new(self.disk.clone(), self.caches.clone(), folder.to_owned())
    }
}

/// None of these waits for the disk.
impl LogDir {
    /// Where it is.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whose it is.
    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// Every replica in it, open or not.
    pub fn replicas(&self) -> Vec<ReplicaName> {
        self.replicas.lock().values().map(|held| held.name.clone()).collect()
    }

    /// The topics of those replicas, with their names.
    pub fn topics(&self) -> Vec<(TopicId, String)> {
        let replicas = self.replicas.lock();
        let next = |&(&id, _): &(&PartitionId, &Held)| {
            let last = PartitionId { index: PartitionIndex(u32::MAX), ..id };
            replicas.range((Excluded(last), Unbounded)).next()
        };
        let firsts = std::iter::successors(replicas.first_key_value(), next);
        firsts.map(|(id, held)| (id.topic, held.name.topic.clone())).collect()
    }

    /// Those of one topic.
    pub fn replicas_of(&self, topic: TopicId) -> Vec<PartitionId> {
        let [first, last] = [0, u32::MAX].map(|n| PartitionId { topic, index: PartitionIndex(n) });
        self.replicas.lock().range(first..=last).map(|(&id, _)| id).collect()
    }

    /// How many it has.
    pub fn replica_count(&self) -> usize {
        self.replicas.lock().len()
    }

    /// Whether it has this replica, open or not.
    pub fn holds(&self, id: PartitionId) -> bool {
        self.replicas.lock().contains_key(&id)
    }

    /// The logs that have been opened.
    pub fn logs(&self) -> Vec<Arc<Log>> {
        self.replicas.lock().values().filter_map(|held| held.log.clone()).collect()
    }

    /// A replica's log, if it has been opened.
    pub fn log(&self, id: PartitionId) -> Option<Arc<Log>> {
        self.replicas.lock().get(&id)?.log.clone()
    }

    /// The next of the logs that have been opened, in the order of their ids.
    pub(crate) fn logs_after(&self, id: Option<PartitionId>, count: usize) -> Vec<Arc<Log>> {
        let (replicas, later) = (self.replicas.lock(), (id.map_or(Unbounded, Excluded), Unbounded));
        replicas.range(later).filter_map(|(_, held)| held.log.clone()).take(count).collect()
    }

    /// The logs that have changed since the last call, and the next of a round of them all, which
    /// takes at most `calls` calls.
    pub(crate) fn logs_to_tend(&self, calls: usize) -> Vec<Arc<Log>> {
        /// So few cost less to look at than to think about.
        const AT_LEAST: usize = 256;
        let stirred = std::mem::take(&mut *self.caches.stirred.lock());
        let mut logs = Vec::from_iter(stirred.into_iter().filter_map(|id| self.log(id)));
        logs.iter().for_each(|log| log.calm());
        let count = self.replicas.lock().len().div_ceil(calls).max(AT_LEAST);
        let mut last = self.last_tended.lock();
        let next = self.logs_after(*last, count);
        *last = next.last().filter(|_| next.len() == count).map(|log| log.name().id);
        logs.extend(next);
        logs
    }

    /// Has `found` called whenever a log is opened with damage, or finds some. It must not wait.
    /// Only the first call counts.
    pub fn on_damage(&self, found: impl Fn() + Send + Sync + 'static) {
        self.caches.alarm.0.get_or_init(|| Box::new(found));
    }

    /// Closes every log without syncing it, and lets go of the lock.
    pub fn close(&self) {
        let _released_last = self.lock.lock().take();
        self.logs().iter().for_each(|log| log.close());
        if let Some(mut journaling) = self.journaling.try_lock() {
            journaling.journal.release();
        }
    }
}

/// Reads each folder's manifest, and clears away what an earlier process left half done.
fn find_replicas(
    disk: &dyn Disk,
    root: &Path,
    folders: Vec<(PathBuf, Folder)>,
) -> Result<BTreeMap<PartitionId, Held>, StorageError> {
    let mut replicas = BTreeMap::new();
    let mut strays = Vec::new();
    let named = spread::spread(&folders, |(folder, kind)| match kind {
        Folder::Replica => Slots::<Manifest>::load(disk, folder, Manifest::NAME)
            .map(|it| it.1.map(|manifest| manifest.replica)),
        _ => Ok(None),
    })?;
    for ((folder, kind), name) in folders.into_iter().zip(named) {
        match kind {
            Folder::Other | Folder::Staging(_) => {}
            Folder::Deleted => remove_tree(disk, &folder)?,
            Folder::Replica => match name {
                None => clear_away(disk, root, &folder, NO_MANIFEST)?,
                Some(name) if !folder.ends_with(name.to_string()) => {
                    strays.push(Held { name, folder, log: None });
                }
                Some(name) => {
                    replicas.insert(name.id, Held { name, folder, log: None });
                }
            },
        }
    }
    // A folder under another name is still the replica, unless it is a copy of one.
    for stray in strays {
        if let Entry::Vacant(free) = replicas.entry(stray.name.id) {
            free.insert(stray);
        } else {
            set_aside(disk, root, &stray.folder, &format!("it is a copy of {}", stray.name))?;
        }
    }
    Ok(replicas)
}

/// Frees the name of a folder that is no replica: removes it if it holds no records.
fn clear_away(disk: &dyn Disk, root: &Path, folder: &Path, why: &str) -> Result<(), IoError> {
    for entry in disk.list(folder).map_err(Op::List.on(folder))? {
        let path = folder.join(&entry.name);
        let harmless = match parse_segment_file(&entry.name) {
            Some((_, SEGMENT)) => {
                let file = disk.open(&path, Open::Read).map_err(Op::Open.on(&path))?;
                file.size().map_err(Op::Stat.on(&path))? == 0
            }
            _ => entry.name.starts_with(Manifest::NAME),
        };
        if !harmless {
            return set_aside(disk, root, folder, why);
        }
    }
    remove_tree(disk, folder)
}

fn set_aside(disk: &dyn Disk, root: &Path, folder: &Path, why: &str) -> Result<(), IoError> {
    let taken = names::list(disk, root)?;
    let mut candidates = (1..).map(|attempt| root.join(names::aside(folder, attempt)));
    let aside = candidates.find(|name| taken.iter().all(|(path, _)| path != name));
    let aside = aside.expect("only so many names are taken");
    disk.rename(folder, &aside).map_err(Op::Rename.on(folder))?;
    tracing::warn!("set {} aside as {}: {why}", folder.display(), aside.display());
    Ok(())
}
