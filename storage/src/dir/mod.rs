//! A log directory: its identity, its lock, its marks, its journal and the replicas in it.
//!
//! Invariant: replicas are known by the id in their manifest, never by their folder's name, and a
//! replica has at most one open log. Every method blocks on the disk unless it says otherwise.

mod folders;
mod holdings;
mod journaling;
mod lifecycle;
pub(crate) mod marks;
mod moves;
pub(crate) mod names;
pub(crate) mod scrub;
mod spread;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use larch_protocol::{Offset, PartitionId};
use parking_lot::Mutex;

use crate::disk::{Disk, Open, Space};
use crate::files::{self, DirLock, Identity, sync_folder};
use crate::journal::{Journal, Opened};
use crate::log::location::Location;
use crate::log::{CacheLimits, Caches, Generation, Log, Mark, ReplicaName};
use crate::{IoError, Op, StorageError};
use folders::find_replicas;
pub use journaling::Checkpoint;
use journaling::Journaling;
use marks::Marks;
pub use moves::Arrival;
use names::Folder;
pub use scrub::Scrubber;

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
