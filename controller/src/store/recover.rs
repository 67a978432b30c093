//! Opens the metadata directory: tells a torn tail from damage, and mends one copy from the other.
//!
//! Invariant: nothing is written until the directory is known to be this node's, and to hold all
//! that was acknowledged, or until it has given its identity up. A new directory gets its identity
//! last, so one that has an identity has had a log.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use larch_protocol::{DirId, NodeId};
use larch_storage::disk::Open;
use larch_storage::files::{self, DirLock, Flaw, Format, Identity, Slots};
use larch_storage::{IoError, Op, StorageError, Trouble};

use super::files::{Folder, LogWriter, draft_of};
use super::format::*;
use crate::ControllerError;

/// How often a step of the start is tried while it lacks room, descriptors or memory.
const ATTEMPTS: u32 = 6;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(20);

/// The folder that keeps the last damaged files.
const ASIDE: &str = "damaged";
const ADVICE: &str = "; if the cluster has other voters, list them in cluster.voters and this node \
                      rejoins; only the sole voter may restore it from a backup";

pub struct Recovered {
    pub identity: Identity,
    pub log: Log,
    pub snapshot: Option<Snapshot>,
}

/// Why a copy cannot be used.
type Problem = String;

/// Checks whose directory it is, makes it if need be, and locks it. `may_join` says that other
/// nodes can give back metadata that is missing.
pub fn claim(
    folder: &Folder,
    node: NodeId,
    log_dirs: &[(PathBuf, Identity)],
    may_join: bool,
) -> Result<DirLock, ControllerError> {
    let (disk, root) = (&*folder.disk, &folder.root);
    let own = persist(None, || Identity::read(disk, root))?;
    let cluster = match (own.filter(|own| own.cluster != NO_CLUSTER), log_dirs.first()) {
        (Some(own), _) => own.expect(root, own.cluster, node).map(|()| own.cluster)?,
        (None, Some((log_dir, _))) if !may_join => {
            if own.is_none() {
                persist(None, || require_unused(folder))?;
            }
            let (metadata_dir, log_dir) = (root.clone(), log_dir.clone());
            return Err(ControllerError::MetadataMissing { metadata_dir, log_dir });
        }
        (None, first) => first.map_or(NO_CLUSTER, |(_, found)| found.cluster),
    };
    log_dirs.iter().try_for_each(|(path, found)| found.expect(path, cluster, node))?;
    Ok(persist(None, || {
        files::create_folders(disk, root)?;
        DirLock::take(disk, root)
    })?)
}

/// Recovers a directory that has been claimed.
pub fn recover(folder: &Folder, node: NodeId) -> Result<(Recovered, LogWriter), StorageError> {
    persist(Some(folder), || match Identity::read(&*folder.disk, &folder.root)? {
        // Until it is in a cluster, a mistaken node id can be corrected.
        Some(identity) if identity.cluster == NO_CLUSTER => {
            reopen(folder, Identity { node, ..identity })
        }
        Some(identity) => {
            identity.expect(&folder.root, identity.cluster, node)?;
            reopen(folder, identity)
        }
        None => create(folder, node),
    })
}

/// As [`recover`], for a node whose peers can give it the metadata again. Files that are damaged
/// beyond mending are set aside, and it starts as a wiped node does: as a stranger, with no vote.
pub fn recover_or_start_over(
    folder: &Folder,
    node: NodeId,
) -> Result<(Recovered, LogWriter), StorageError> {
    match recover(folder, node) {
        Err(StorageError::Damaged { problem, .. }) => {
            persist(Some(folder), || Ok(set_aside(folder)?))?;
            let (root, what) = (folder.root.display(), problem.trim_end_matches(ADVICE));
            tracing::error!(
                "{root} is damaged: {what}; its files are now in {ASIDE}/, and this node fetches \
                 the metadata again before it votes"
            );
            recover(folder, node)
        }
        recovered => recovered,
    }
}

/// The identity goes first, so that no crash leaves a voter that has forgotten its log.
fn set_aside(folder: &Folder) -> Result<(), IoError> {
    let (disk, aside) = (&*folder.disk, folder.root.join(ASIDE));
    files::create_folders(disk, &aside)?;
    let slots = |name| [0, 1].map(|slot| format!("{name}.{slot}"));
    let [logs, snapshots] = [LOG_NAMES, SNAPSHOT_NAMES].map(|names| names.map(String::from));
    for names in [slots(Identity::NAME), slots(MARK_NAME), logs, snapshots] {
        for name in names {
            let path = folder.root.join(&name);
            files::if_present(disk.rename(&path, &aside.join(name)).map_err(Op::Rename.on(&path)))?;
        }
        files::sync_folder(disk, &aside)?;
        files::sync_folder(disk, &folder.root)?;
    }
    Ok(())
}

/// Tries a step again while its trouble is not the disk's. Only the lock's holder, who passes
/// the folder, may release the ballast.
pub fn persist<T>(
    locked: Option<&Folder>,
    mut step: impl FnMut() -> Result<T, StorageError>,
) -> Result<T, StorageError> {
    for attempt in 1..ATTEMPTS {
        match (step(), locked) {
            (Err(StorageError::Io(error)), Some(folder)) if error.trouble() == Trouble::Full => {
                folder.release_ballast()?;
            }
            (Err(StorageError::Io(error)), _) if error.trouble() != Trouble::Disk => {}
            (done, _) => return done,
        }
        sleep(ATTEMPT_PAUSE * (attempt - 1));
    }
    step()
}

fn create(folder: &Folder, node: NodeId) -> Result<(Recovered, LogWriter), StorageError> {
    require_unused(folder)?;
    let (marks, mark) = Slots::<Position>::load(&*folder.disk, &folder.root, MARK_NAME)?;
    let mut writer = LogWriter::new(folder.clone(), marks, mark.unwrap_or_default());
    writer.commit(&Log::default(), Vec::new())?;
    writer.mend_mark()?;
    let identity = Identity { cluster: NO_CLUSTER, node, dir: DirId::random() };
    identity.keep(&*folder.disk, &folder.root)?;
    Ok((Recovered { identity, log: Log::default(), snapshot: None }, writer))
}

/// Checks that a directory with no identity holds at most what a first start leaves by crashing.
fn require_unused(folder: &Folder) -> Result<(), StorageError> {
    for name in LOG_NAMES.iter().chain(&SNAPSHOT_NAMES) {
        let path = folder.root.join(name);
        let bytes = files::if_present(files::read_whole(&*folder.disk, &path, Open::Read, 4096))?;
        let blank = |file: LogFile<'_>| file.unread.is_none() && file.into_log() == Log::default();
        if bytes.is_some_and(|bytes| !LogFile::parse(&bytes).is_ok_and(blank)) {
            return Err(lost(folder, format!("it holds {name}, but no readable identity")));
        }
    }
    Ok(())
}

fn reopen(folder: &Folder, identity: Identity) -> Result<(Recovered, LogWriter), StorageError> {
    let (disk, root) = (&*folder.disk, &folder.root);
    let (marks, mark) = Slots::<Position>::load(disk, root, MARK_NAME)?;
    let mark_flaw = marks.flaw(root, 1);

    let logs = read_copies::<Checkpoint, _>(folder, LOG_NAMES, |bytes| {
        let file = LogFile::parse(bytes)?;
        let damaged = mark.map_or_else(|| file.has_rot(), |mark| file.end() < mark);
        match file.unread {
            Some((flaw @ Flaw::TooNew(_), _)) => Err(flaw),
            Some((flaw, _)) if damaged => Err(flaw),
            None if damaged => Err(Flaw::Stale),
            _ => Ok((file.end(), file.into_log())),
        }
    })?;
    let newest = logs.iter().flatten().max_by_key(|(end, _)| *end);
    let (end, log) = newest.ok_or_else(|| both_damaged(folder, LOG_NAMES, &logs))?.clone();

    if identity.cluster == NO_CLUSTER && log.vote.is_some_and(|vote| vote.term > FOUNDING_TERM) {
        return Err(lost(folder, "it holds a cluster's log, but not the cluster's id".into()));
    }

    let snapshots = read_copies::<Snapshot, _>(folder, SNAPSHOT_NAMES, |bytes| {
        let (snapshot, _) = files::decode::<Snapshot>(bytes)?;
        if snapshot.last < log.purged { Err(Flaw::Stale) } else { Ok(snapshot) }
    })?;
    let snapshot = snapshots.iter().flatten().max_by_key(|snapshot| snapshot.last).cloned();
    if snapshot.is_none() && log.purged.is_some() {
        return Err(both_damaged(folder, SNAPSHOT_NAMES, &snapshots));
    }

    SNAPSHOT_NAMES.iter().try_for_each(|name| folder.remove(&draft_of(name)))?;
    let mut writer = LogWriter::new(folder.clone(), marks, end);
    writer.commit(&log, Vec::new())?;
    for (name, copy) in LOG_NAMES.iter().zip(&logs) {
        copy.as_ref().err().inspect(|problem| warn_mended(&root.join(name), problem));
    }
    let snapshot = mend_snapshots(folder, &snapshots, snapshot, &log)?;
    if let Some((path, flaw)) = mark_flaw {
        writer.mend_mark()?;
        warn_mended(&path, &flaw.to_string());
    }
    identity.keep(disk, root)?;
    Ok((Recovered { identity, log, snapshot }, writer))
}

/// Brings both copies up to the newest, and gives a snapshot that both of them reach.
fn mend_snapshots(
    folder: &Folder,
    copies: &[Result<Snapshot, Problem>; 2],
    newest: Option<Snapshot>,
    log: &Log,
) -> Result<Option<Snapshot>, StorageError> {
    for (name, copy) in SNAPSHOT_NAMES.iter().zip(copies) {
        // A crash or a full volume may leave a copy behind, or unwritten, until the log is purged.
        let unwritten =
            |problem: &&Problem| log.purged.is_none() && **problem == Flaw::Missing.to_string();
        let damage = copy.as_ref().err().filter(|problem| !unwritten(problem));
        let mended = match &newest {
            Some(newest) if copy.as_ref().is_ok_and(|copy| copy.last == newest.last) => Ok(()),
            Some(newest) => folder.replace(name, newest),
            None => damage.map_or(Ok(()), |_| folder.remove(name)),
        };
        match mended {
            Err(error) if error.trouble() == Trouble::Full && damage.is_none() => {
                return Ok(copy.clone().ok());
            }
            mended => mended?,
        }
        damage.inspect(|problem| warn_mended(&folder.root.join(name), problem));
    }
    Ok(newest)
}

/// Reads both copies of a file from the device, since the cache may hold bytes whose sync failed.
fn read_copies<F: Format, T>(
    folder: &Folder,
    names: [&str; 2],
    parse: impl Fn(&[u8]) -> Result<T, Flaw>,
) -> Result<[Result<T, Problem>; 2], StorageError> {
    let read = |name| {
        let (disk, path) = (&*folder.disk, folder.root.join(name));
        let Some(file) =
            files::if_present(disk.open(&path, Open::Read).map_err(Op::Open.on(&path)))?
        else {
            return Ok(Err(Flaw::Missing.to_string()));
        };
        file.sync().map_err(Op::Sync.on(&path))?;
        let size = file.size().map_err(Op::Stat.on(&path))?;
        match files::read_whole(disk, &path, Open::ReadUncached, size).map(|bytes| parse(&bytes)) {
            Ok(Err(Flaw::TooNew(found))) => {
                Err(StorageError::TooNew { path, found, supported: F::VERSION })
            }
            Ok(parsed) => Ok(parsed.map_err(|flaw| flaw.to_string())),
            // A bad sector is what the other copy is for.
            Err(error) if error.op == Op::Read && error.trouble() == Trouble::Disk => {
                Ok(Err(format!("it cannot be read: {}", error.cause)))
            }
            Err(error) => Err(error.into()),
        }
    };
    Ok([read(names[0])?, read(names[1])?])
}

fn warn_mended(path: &Path, problem: &str) {
    tracing::warn!("restored {} from the other files beside it: {problem}", path.display());
}

fn both_damaged<T>(
    folder: &Folder,
    names: [&str; 2],
    copies: &[Result<T, Problem>],
) -> StorageError {
    let problems = names.iter().zip(copies).filter_map(|(name, copy)| {
        copy.as_ref().err().map(|problem| format!("{name} ({problem})"))
    });
    lost(folder, format!("neither {} can be used", problems.collect::<Vec<_>>().join(" nor ")))
}

fn lost(folder: &Folder, what: String) -> StorageError {
    StorageError::Damaged { path: folder.root.clone(), problem: what + ADVICE }
}
