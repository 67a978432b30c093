//! Shows that a directory can write, sync and read, before it is trusted again.

use std::collections::BTreeSet;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};

use crate::disk::{Disk, Open};
use crate::files::{if_present, read_whole, write_all_at};
use crate::log::location::SEGMENT;
use crate::{IoError, Op, Trouble, journal};

const NAME: &str = "probe.tmp";
const BYTES: usize = 4096;

/// Writes a block, syncs it, reads it back past the cache, and removes it.
pub fn probe(disk: &dyn Disk, root: &Path) -> Result<(), IoError> {
    let path = root.join(NAME);
    let remove = || if_present(disk.remove_file(&path).map_err(Op::Remove.on(&path))).map(drop);
    let round_trip = || {
        let block: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(BYTES).collect();
        let file = disk.open(&path, Open::CreateNew).map_err(Op::Create.on(&path))?;
        write_all_at(&*file, &path, &mut [IoSlice::new(&block)], 0)?;
        file.sync().map_err(Op::Sync.on(&path))?;
        match read_whole(disk, &path, Open::ReadUncached, BYTES as u64)? == block {
            true => Ok(()),
            false => Err(Op::Read.at(&path, 0)(io::Error::other("it is not what was written"))),
        }
    };
    remove()?;
    round_trip().and(remove())
}

/// Removes those of the small files among `suspects` that still cannot be read, so that they are
/// rebuilt as missing ones are. One of a pair goes only if the other can be read.
pub fn drop_unreadable(disk: &dyn Disk, suspects: &BTreeSet<PathBuf>) -> Result<(), IoError> {
    let read = |path: &Path| read_whole(disk, path, Open::ReadUncached, 1 << 30);
    for path in suspects {
        let replaceable = match path.extension().and_then(|it| it.to_str()) {
            Some(SEGMENT) => false,
            Some("0") => read(&path.with_extension("1")).is_ok(),
            Some("1") => read(&path.with_extension("0")).is_ok(),
            _ => !journal::holds_groups(path),
        };
        let unreadable = |error: IoError| error.op == Op::Read && error.trouble() == Trouble::Disk;
        if replaceable && read(path).is_err_and(unreadable) {
            disk.remove_file(path).map_err(Op::Remove.on(path))?;
        }
    }
    Ok(())
}
