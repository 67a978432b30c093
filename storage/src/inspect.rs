//! Checks a log directory and decodes its files, for `verify` and `dump`. Nothing is written.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use crate::StorageError;
use crate::dir::marks::MarkFile;
use crate::dir::names::{self, Folder};
use crate::dir::scrub::ScrubNote;
use crate::disk::Disk;
use crate::files::ballast::Ballast;
use crate::files::{self, DirLock, Flaw, Format, Identity, LockNote, Slot, Slots};
use crate::journal::{self, Journal, Note, Opened};
use crate::log::location::Location;
use crate::log::{self, CacheLimits, Caches, Damage, Manifest, Mark};

/// Something that is wrong with a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The file.
    pub path: PathBuf,
    /// What is wrong.
    pub problem: Problem,
}

/// What is wrong with a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    /// A segment has lost records.
    Records(Damage),
    /// A file that holds no records cannot be used.
    File(Flaw),
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.problem {
            Problem::Records(damage) => write!(f, "{}: damaged at {damage}", self.path.display()),
            Problem::File(flaw) => write!(f, "{}: {flaw}", self.path.display()),
        }
    }
}

/// The outcome of [`verify`].
#[derive(Debug, Default)]
pub struct Report {
    /// How many replicas were read.
    pub replicas: usize,
    /// All that is wrong.
    pub findings: Vec<Finding>,
}

/// Reads every replica of a log directory that no broker is using.
pub fn verify(disk: Arc<dyn Disk>, root: &Path) -> Result<Report, StorageError> {
    let folders = names::list(&*disk, root)?;
    let _lock = DirLock::take_to_read(&*disk, root)?;
    DirLock::check_versions(&*disk, root)?;
    Slots::<ScrubNote>::load(&*disk, root, ScrubNote::NAME)?;
    let (identity_slots, identity) = Slots::<Identity>::load(&*disk, root, Identity::NAME)?;
    let (mark_slots, marks) = Slots::<MarkFile>::load(&*disk, root, MarkFile::NAME)?;
    if identity.is_none() && marks.is_none() {
        let cause = std::io::Error::other("it has no identity; give one of the broker's log_dirs");
        return Err(crate::Op::Open.on(root)(cause).into());
    }
    let Opened { live, unmarked, .. } =
        Journal::open(disk.clone(), root, Default::default(), &Default::default())?;
    let rot = live.flaw.clone().filter(|_| live.rotten);
    let flaws = [identity_slots.flaw(root, 1), mark_slots.flaw(root, 1), unmarked, rot];
    let flaws = flaws.into_iter().flatten();
    let findings =
        flaws.map(|(path, flaw)| Finding { path, problem: Problem::File(flaw) }).collect();

    let mut report = Report { replicas: 0, findings };
    let (marks, caches) = (marks.unwrap_or_default().marks, Caches::new(CacheLimits::default()));
    for (path, _) in folders.into_iter().filter(|(_, kind)| *kind == Folder::Replica) {
        let location = Location::new(disk.clone(), caches.clone(), path);
        // A segment need not hold what the next start will replay into it.
        let mark_of = |manifest: &Manifest| {
            let (id, mark) = (manifest.replica.id, marks.get(&manifest.replica.id)?.mark);
            let owed =
                live.pieces.get(&id).into_iter().flatten().filter(|it| manifest.lacks(&it.0));
            Some(owed.map(|(entry, _)| entry.from()).fold(mark, Mark::min))
        };
        report.findings.extend(log::inspect::verify(&location, mark_of)?);
        report.replicas += 1;
    }
    Ok(report)
}

/// Decodes a file of a log directory other than a segment. `None` if it is of no such kind.
pub fn decode(bytes: &[u8]) -> Option<Result<Value, Flaw>> {
    log::inspect::decode(bytes)
        .or_else(|| decode_as::<Slot<Identity>>(bytes))
        .or_else(|| decode_as::<Slot<MarkFile>>(bytes))
        .or_else(|| decode_as::<Slot<Note>>(bytes))
        .or_else(|| journal::decode(bytes))
        .or_else(|| decode_as::<Slot<ScrubNote>>(bytes))
        .or_else(|| decode_as::<LockNote>(bytes))
        .or_else(|| decode_as::<Ballast>(bytes))
}

pub(crate) fn decode_as<T: Format>(bytes: &[u8]) -> Option<Result<Value, Flaw>> {
    (files::kind_of(bytes) == Some(T::KIND)).then(|| {
        let contents =
            serde_json::to_value(files::decode::<T>(bytes)?.0).map_err(|_| Flaw::Alien)?;
        let kind = String::from_utf8_lossy(&T::KIND).into_owned();
        Ok(serde_json::json!({ "kind": kind, "version": T::VERSION, "contents": contents }))
    })
}
