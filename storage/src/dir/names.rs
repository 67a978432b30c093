//! The folders of a log directory. A replica's name ends in a number, so no suffix here clashes.

use std::path::{Path, PathBuf};

use larch_protocol::{PartitionId, PartitionIndex};

use super::Arrival;
use crate::disk::Disk;
use crate::{IoError, Op};

const DELETED: &str = ".deleted";
const STAGING: &str = ".staging";
const ASIDE: &str = ".aside";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Folder {
    /// `<topic>-<partition>`.
    Replica,
    /// A replica whose removal has begun.
    Deleted,
    /// A copy of a replica that is moving in.
    Staging(Arrival),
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
    } else if let Some(arrival) = parse_staging(name) {
        Folder::Staging(arrival)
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

pub(super) fn staging(Arrival { id, move_id }: Arrival) -> String {
    format!("{}-{}.{move_id}{STAGING}", id.topic, id.index)
}

fn parse_staging(name: &str) -> Option<Arrival> {
    let (replica, move_id) = name.strip_suffix(STAGING)?.split_once('.')?;
    let (topic, index) = replica.rsplit_once('-')?;
    let id = PartitionId { topic: topic.parse().ok()?, index: PartitionIndex(index.parse().ok()?) };
    Some(Arrival { id, move_id: move_id.parse().ok()? })
}

pub(super) fn aside(folder: &Path, attempt: usize) -> String {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    format!("{}.{attempt}{ASIDE}", &name[..name.floor_char_boundary(200)])
}
