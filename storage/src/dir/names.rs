//! The folders of a log directory. A replica's name ends in a number, so no suffix here clashes.

use std::path::{Path, PathBuf};

use larch_protocol::PartitionId;

use crate::disk::Disk;
use crate::{IoError, Op};

const DELETED: &str = ".deleted";
const ASIDE: &str = ".aside";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Folder {
    /// `<topic>-<partition>`.
    Replica,
    /// A replica whose removal has begun.
    Deleted,
    /// Set aside, or not ours.
    Other,
}

pub(crate) fn list(disk: &dyn Disk, root: &Path) -> Result<Vec<(PathBuf, Folder)>, IoError> {
    let entries = disk.list(root).map_err(Op::List.on(root))?;
    let folders = entries.into_iter().filter(|entry| entry.is_folder);
    Ok(folders.map(|entry| (root.join(&entry.name), kind(&entry.name))).collect())
}

fn kind(name: &str) -> Folder {
    if name.ends_with(DELETED) {
        Folder::Deleted
    } else if name.rsplit_once('-').is_some_and(|(_, index)| index.parse::<u32>().is_ok()) {
        Folder::Replica
    } else {
        Folder::Other
    }
}

/// By id, since the longest topic name leaves no room for a suffix.
pub(super) fn deleted(id: PartitionId) -> String {
    format!("{}-{}{DELETED}", id.topic, id.index)
}

pub(super) fn aside(folder: &Path, attempt: usize) -> String {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    format!("{}.{attempt}{ASIDE}", &name[..name.floor_char_boundary(200)])
}
