//! Tells which of a directory's folders are replicas, and puts the others out of the way.
//!
//! Invariant: a folder that may hold records is set aside, and only removed if it was being deleted.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};

use larch_protocol::PartitionId;

use super::names::{self, Folder};
use super::{Held, spread};
use crate::disk::{Disk, Open};
use crate::files::{Slots, remove_tree};
use crate::log::Manifest;
use crate::log::location::{SEGMENT, parse_segment_file};
use crate::{IoError, Op, StorageError};

pub(super) const NO_MANIFEST: &str = "neither copy of its manifest can be read";

/// Reads each folder's manifest, and clears away what an earlier process left half done.
pub(super) fn find_replicas(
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
pub(super) fn clear_away(
    disk: &dyn Disk,
    root: &Path,
    folder: &Path,
    why: &str,
) -> Result<(), IoError> {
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

pub(super) fn set_aside(
    disk: &dyn Disk,
    root: &Path,
    folder: &Path,
    why: &str,
) -> Result<(), IoError> {
    let taken = names::list(disk, root)?;
    let mut candidates = (1..).map(|attempt| root.join(names::aside(folder, attempt)));
    let aside = candidates.find(|name| taken.iter().all(|(path, _)| path != name));
    let aside = aside.expect("only so many names are taken");
    disk.rename(folder, &aside).map_err(Op::Rename.on(folder))?;
    tracing::warn!("set {} aside as {}: {why}", folder.display(), aside.display());
    Ok(())
}
