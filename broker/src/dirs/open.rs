//! Deciding whether a path may be used as a log directory, and opening it.
//!
//! Invariant: nothing is written to a path that the metadata knows unless its identity is there.
//! An empty mount point is not an empty log.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::join_all;
use larch_protocol::{DirId, PartitionId};
use larch_storage::disk::Disk;
use larch_storage::files::{DirLock, Identity, ballast, create_folders};
use larch_storage::health::{self, Failure, Witness};
use larch_storage::log::{CacheLimits, Mark};
use larch_storage::workers::Lane;
use larch_storage::{LogDir, StorageError, Trouble};

use super::{Setup, Threads};

/// What each configured path held at the start: an identity, none, or a failure.
pub struct Survey(pub(super) Vec<Surveyed>);

pub(super) struct Surveyed {
    pub path: PathBuf,
    pub found: Result<Option<Identity>, Failure>,
    /// One of them may still hang.
    pub threads: Arc<Threads>,
}

impl Survey {
    pub fn found(&self) -> impl Iterator<Item = (PathBuf, Identity)> {
        self.0.iter().filter_map(|it| Some((it.path.clone(), (*it.found.as_ref().ok()?)?)))
    }
}

/// Reads every directory's identity and writes nothing. Only an operator's mistake is an error.
pub async fn survey(setup: &Setup) -> anyhow::Result<Survey> {
    let limit = setup.config.health.io_timeout.0;
    let look = async |path: &PathBuf| {
        let (threads, root) = (setup.threads(Witness::new(|_, _| ())), path.clone());
        let disk = threads.workers.disk();
        let read = move || {
            DirLock::take_to_read(&*disk, &root)?;
            Identity::read(&*disk, &root)
        };
        let found = tokio::time::timeout(limit, threads.on(Lane::Admin, read)).await;
        threads.stop();
        let hung = || format!("cannot read {}: hung for over {limit:?}", path.display());
        let found = match found {
            Ok(Ok(Err(error))) if is_a_mistake(&error) => return Err(error),
            Ok(Ok(found)) => found.map_err(|error| Failure::from(&error)),
            _ => Err(Failure::new("hung", hung())),
        };
        Ok(Surveyed { path: path.clone(), found, threads })
    };
    let looked = join_all(setup.config.log_dirs.iter().map(look)).await;
    Ok(Survey(looked.into_iter().collect::<Result<_, _>>()?))
}

/// Whether an error should stop the start, since waiting will not mend it.
pub(super) fn is_a_mistake(error: &StorageError) -> bool {
    !matches!(error, StorageError::Io(_) | StorageError::Damaged { .. })
}

/// All that opening a directory needs to know.
pub(super) struct Opening {
    pub path: PathBuf,
    /// The metadata directory's, for the cluster and the node.
    pub ours: Identity,
    /// Whether a path without an identity may be given one.
    pub may_format: bool,
    /// The directories that the metadata has for this node.
    pub known: BTreeSet<DirId>,
    /// The directories that are open under other paths.
    pub in_use: BTreeSet<DirId>,
    /// `Some` after a failure: the files whose reads failed.
    pub suspects: Option<BTreeSet<PathBuf>>,
    /// How far its logs had been synced when it went offline.
    pub marks: Vec<(PartitionId, Mark)>,
    pub limits: CacheLimits,
}

impl Opening {
    /// Runs on one of the directory's threads.
    pub(super) fn open(&self, disk: Arc<dyn Disk>) -> Result<LogDir, StorageError> {
        let path = &self.path;
        if let Some(suspects) = &self.suspects {
            // The other copy then says whose directory it is.
            let copies =
                suspects.iter().filter(|it| it.with_extension("") == path.join(Identity::NAME));
            health::drop_unreadable(&*disk, &copies.cloned().collect())?;
        }
        let identity = match Identity::read(&*disk, path)? {
            Some(found) => {
                found.expect(path, self.ours.cluster, self.ours.node)?;
                found
            }
            None if self.may_format => {
                create_folders(&*disk, path)?;
                Identity { dir: DirId::random(), ..self.ours }
            }
            None => return Err(no_identity(path)),
        };
        if self.in_use.contains(&identity.dir) {
            let (found, expected) = ("another of log_dirs".into(), "one of its own".into());
            return Err(StorageError::Foreign { path: path.clone(), found, expected });
        }
        if let Some(suspects) = &self.suspects {
            let _ours_alone = DirLock::take_to_read(&*disk, path)?;
            match health::probe(&*disk, path) {
                // A full disk still serves reads.
                Err(error) if error.trouble() == Trouble::Full => {}
                probed => probed?,
            }
            health::drop_unreadable(&*disk, suspects)?;
        }
        let suspects = self.suspects.clone().unwrap_or_default();
        let open = || LogDir::reopen(disk.clone(), path, identity, self.limits, &suspects);
        let dir = match open() {
            Err(StorageError::Io(error)) if error.trouble() == Trouble::Full => {
                ballast::release(&*disk, path)?;
                open()?
            }
            opened => opened?,
        };
        dir.offer_marks(&self.marks);
        if !self.known.contains(&identity.dir) {
            for replica in dir.replicas() {
                dir.set_aside(replica.id, "the metadata does not know its directory")?;
            }
        }
        Ok(dir)
    }
}

fn no_identity(path: &Path) -> StorageError {
    StorageError::Damaged { path: path.to_owned(), problem: Identity::MISSING.into() }
}
