//! Whole reads and writes on the disk trait, with errors that name the path.

use std::io::{ErrorKind, IoSlice};
use std::path::Path;

use crate::disk::{Disk, File, Open};
use crate::{IoError, Op};

/// Writes all of `parts`, end to end. After an error any prefix of them may be in the file.
pub fn write_all_at(
    file: &dyn File,
    path: &Path,
    mut parts: &mut [IoSlice<'_>],
    mut position: u64,
) -> Result<(), IoError> {
    IoSlice::advance_slices(&mut parts, 0);
    while !parts.is_empty() {
        let written = file.write_at(parts, position).and_then(|count| match count {
            0 => Err(ErrorKind::WriteZero.into()),
            count => Ok(count),
        });
        let count = written.map_err(Op::Write.at(path, position))?;
        IoSlice::advance_slices(&mut parts, count);
        position += count as u64;
    }
    Ok(())
}

/// Fills `buffer`. A file that ends first gives an error of kind `UnexpectedEof`.
pub fn read_exact_at(
    file: &dyn File,
    path: &Path,
    mut buffer: &mut [u8],
    mut position: u64,
) -> Result<(), IoError> {
    while !buffer.is_empty() {
        let read = file.read_at(buffer, position).and_then(|count| match count {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            count => Ok(count),
        });
        let count = read.map_err(Op::Read.at(path, position))?;
        buffer = &mut buffer[count..];
        position += count as u64;
    }
    Ok(())
}

/// Reads a file up to its end, or up to `limit_bytes` if it is longer.
pub fn read_whole(
    disk: &dyn Disk,
    path: &Path,
    mode: Open,
    limit_bytes: u64,
) -> Result<Vec<u8>, IoError> {
    let file = disk.open(path, mode).map_err(Op::Open.on(path))?;
    let size = file.size().map_err(Op::Stat.on(path))?;
    let mut bytes = vec![0; size.min(limit_bytes) as usize];
    read_exact_at(&*file, path, &mut bytes, 0)?;
    Ok(bytes)
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: Result<T, IoError>) -> Result<Option<T>, IoError> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// Makes a folder's entries durable.
pub fn sync_folder(disk: &dyn Disk, path: &Path) -> Result<(), IoError> {
    disk.sync_folder(path).map_err(Op::Sync.on(path))
}

/// Makes a folder and its missing parents, durably. `path` is absolute.
pub fn create_folders(disk: &dyn Disk, path: &Path) -> Result<(), IoError> {
    create_unsynced(disk, path)?;
    // A process that died before its syncs may have made any folder on the path.
    path.ancestors().skip(1).try_for_each(|ancestor| {
        sync_folder(disk, ancestor).or_else(|error| match error.cause.kind() {
            // We cannot have made anything in such a folder.
            ErrorKind::PermissionDenied
            | ErrorKind::ReadOnlyFilesystem
            | ErrorKind::InvalidInput => Ok(()),
            _ => Err(error),
        })
    })
}

fn create_unsynced(disk: &dyn Disk, path: &Path) -> Result<(), IoError> {
    let Some(parent) = path.parent() else { return Ok(()) };
    let mut created = disk.create_folder(path);
    if created.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::NotFound) {
        create_unsynced(disk, parent)?;
        created = disk.create_folder(path);
    }
    match created {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => Err(Op::Create.on(path)(cause)),
        _ => Ok(()),
    }
}

/// Removes a folder with all that it holds. One that is missing is no error.
pub fn remove_tree(disk: &dyn Disk, path: &Path) -> Result<(), IoError> {
    let Some(entries) = if_present(disk.list(path).map_err(Op::List.on(path)))? else {
        return Ok(());
    };
    for entry in entries {
        let child = path.join(&entry.name);
        if entry.is_folder {
            remove_tree(disk, &child)?;
        } else {
            if_present(disk.remove_file(&child).map_err(Op::Remove.on(&child)))?;
        }
    }
    if_present(disk.remove_folder(path).map_err(Op::Remove.on(path))).map(drop)
}
