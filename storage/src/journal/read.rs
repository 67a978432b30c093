//! Reads back what the segments may lack. Nothing is written.
//!
//! Invariant: unless a flaw is reported, every group that was ever synced and not freed is found.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use larch_protocol::PartitionId;
use serde_json::{Value, json};

use super::format::{FILE_BYTES_MAX, Group, Note, Piece, Run, parse};
use crate::disk::{BLOCK_BYTES, Disk, Open};
use crate::files::{self, Flaw, Format, if_present, read_exact_at};
use crate::{IoError, Op, StorageError, Trouble};

/// More than this is a failing disk, which may yet recover, and not a bad spot. A suspect has
/// had that chance.
const BAD_BLOCKS_MAX: usize = 16;

/// What a journal holds above its floor.
#[derive(Debug, Default)]
pub(crate) struct Live {
    /// In the order in which they were written.
    pub pieces: BTreeMap<PartitionId, Vec<Piece>>,
    /// A number that no group has had.
    pub next: u64,
    /// A file in which something could not be read, which may have been an acknowledged group.
    pub flaw: Option<(PathBuf, Flaw)>,
    /// Whether a group is missing before a later one, so that it was no torn tail.
    pub rotten: bool,
}

/// The files' numbers, as the folder lists them.
pub(super) fn list(disk: &dyn Disk, folder: &Path) -> Result<Vec<usize>, IoError> {
    let entries = if_present(disk.list(folder).map_err(Op::List.on(folder)))?.unwrap_or_default();
    let number = |name: &str| name.parse().ok().filter(|it: &usize| it.to_string() == name);
    Ok(entries.iter().filter_map(|entry| number(&entry.name)).collect())
}

/// Without a `note`, the groups speak for themselves.
pub(super) fn live(
    disk: &dyn Disk,
    folder: &Path,
    note: Option<&Note>,
    suspects: &BTreeSet<PathBuf>,
) -> Result<Live, StorageError> {
    let numbers = match note {
        Some(Note { run: None, floor, .. }) => return Ok(Live { next: *floor, ..Live::default() }),
        Some(note) => (0..note.sizes.len()).collect(),
        None => list(disk, folder)?,
    };
    let mut contents = Vec::new();
    for path in numbers.into_iter().map(|number| super::file(folder, number)) {
        contents.push((read_forgiving(disk, &path, suspects.contains(&path))?, path));
    }
    let firsts =
        contents.iter().filter_map(|(bytes, _)| Some(files::decode::<Group>(bytes).ok()?.0));
    let latest = || firsts.max_by_key(|group| group.number).map(|group| group.run);
    let run = note.and_then(|note| note.run).or_else(latest);

    let (mut live, mut groups) = (Live::default(), BTreeMap::new());
    let mut floor = note.map_or(0, |note| note.floor);
    for (bytes, path) in contents {
        let flaw = walk(bytes, run, |group, pieces| {
            floor = floor.max(group.floor.min(group.number));
            // The empty group shows that all before it were written.
            live.next = live.next.max(group.number + u64::from(!pieces.is_empty()));
            groups.extend((!pieces.is_empty()).then_some((group.number, pieces)));
        });
        match flaw {
            Some(Flaw::TooNew(found)) => {
                return Err(StorageError::TooNew { path, found, supported: Group::VERSION });
            }
            flaw => live.flaw = live.flaw.or(flaw.map(|flaw| (path, flaw))),
        }
    }
    let groups = groups.split_off(&floor);
    let last = groups.last_key_value().map(|(&number, _)| number);
    live.rotten = last.is_some_and(|last| last + 1 - floor > groups.len() as u64);
    live.next = live.next.max(floor);
    if live.next - floor > groups.len() as u64 {
        live.flaw.get_or_insert((folder.to_owned(), Flaw::Torn));
    }
    for piece in groups.into_values().flatten() {
        live.pieces.entry(piece.0.id).or_default().push(piece);
    }
    Ok(live)
}

/// Visits a file's groups of one run, past any damage, and returns the first flaw.
fn walk(
    mut bytes: Bytes,
    run: Option<Run>,
    mut visit: impl FnMut(Group, Vec<Piece>),
) -> Option<Flaw> {
    let (mut flaw, mut at_start) = (None, true);
    loop {
        let bad = match parse(&bytes) {
            Ok((group, pieces, rest)) if Some(group.run) == run => {
                let is_last = pieces.is_empty();
                visit(group, pieces);
                if is_last {
                    return flaw;
                }
                (bytes, at_start) = (rest, false);
                continue;
            }
            Ok(_) if at_start => return None,
            // Only at the start can it not be a record's bytes.
            Err(newer @ Flaw::TooNew(_)) if at_start => return Some(newer),
            Ok(_) | Err(Flaw::TooNew(_)) => Flaw::Alien,
            Err(bad) => bad,
        };
        (flaw, at_start) = (flaw.or(Some(bad)), false);
        let begins = |&at: &usize| files::kind_of(&bytes[at..]) == Some(Group::KIND);
        match (1..bytes.len()).find(begins) {
            Some(at) => bytes = bytes.slice(at..),
            None => return flaw,
        }
    }
}

/// Reads past the cache, where a group whose sync failed looks as good as any. A missing file is
/// empty, and a block that cannot be read is zeros.
fn read_forgiving(disk: &dyn Disk, path: &Path, suspect: bool) -> Result<Bytes, IoError> {
    let opened = if_present(disk.open(path, Open::ReadUncached).map_err(Op::Open.on(path)))?;
    let Some(file) = opened else { return Ok(Bytes::new()) };
    let mut bytes = vec![0; file.size().map_err(Op::Stat.on(path))?.min(FILE_BYTES_MAX) as usize];
    match read_exact_at(&*file, path, &mut bytes, 0) {
        Err(error) if error.trouble() == Trouble::Disk => {}
        done => return done.map(|()| bytes.into()),
    }
    let (blocks, mut bad) = (bytes.len().div_ceil(BLOCK_BYTES as usize), 0);
    for (at, block) in bytes.chunks_mut(BLOCK_BYTES as usize).enumerate() {
        if let Err(error) = read_exact_at(&*file, path, block, at as u64 * BLOCK_BYTES) {
            bad += 1;
            if error.trouble() != Trouble::Disk
                || !suspect && (bad > BAD_BLOCKS_MAX || bad == blocks)
            {
                return Err(error);
            }
            block.fill(0);
        }
    }
    Ok(bytes.into())
}

/// A file's groups, without their bytes. `None` if it is no journal's.
pub(crate) fn decode(bytes: &[u8]) -> Option<Result<Value, Flaw>> {
    (files::kind_of(bytes) == Some(Group::KIND)).then(|| {
        let (run, mut groups) = (files::decode::<Group>(bytes)?.0.run, Vec::new());
        let flaw = walk(Bytes::copy_from_slice(bytes), Some(run), |group, _| {
            groups.push(
                json!({"number": group.number, "floor": group.floor, "entries": group.entries}),
            );
        });
        let contents = json!({"groups": groups, "flaw": flaw.map(|flaw| flaw.to_string())});
        Ok(json!({"kind": "JRNL", "version": Group::VERSION, "contents": contents}))
    })
}
