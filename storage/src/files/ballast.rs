//! A file that only takes room. Removing it when the volume fills leaves enough to start, delete
//! and apply retention, each of which needs a write.

use std::io::IoSlice;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Format, encode, if_present, write_all_at};
use crate::disk::{Disk, Open};
use crate::{IoError, Op, Trouble};

/// The ballast file's name.
pub const NAME: &str = "ballast";

const BYTES_MAX: u64 = 16 << 20;

/// The start of the ballast file; zeros follow.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ballast {
    /// The file's length.
    pub bytes: u64,
}

impl Format for Ballast {
    const KIND: [u8; 4] = *b"BLST";
    const VERSION: u16 = 1;
}

/// Puts the ballast in place, 16 MiB or a fiftieth of the volume, whichever is less. Does nothing
/// while that would take over half of the free room. Returns whether it is in place.
pub fn ensure(disk: &dyn Disk, root: &Path) -> Result<bool, IoError> {
    let path = root.join(NAME);
    let space = disk.space(root).map_err(Op::Stat.on(root))?;
    let bytes = (space.total_bytes / 50).min(BYTES_MAX);
    if let Some(file) = if_present(disk.open(&path, Open::Read).map_err(Op::Open.on(&path)))?
        && file.size().map_err(Op::Stat.on(&path))? >= bytes
    {
        return Ok(true);
    }
    if space.free_bytes < 2 * bytes {
        return Ok(false);
    }
    let fill = || {
        let file = disk.open(&path, Open::WriteOrCreate).map_err(Op::Create.on(&path))?;
        write_all_at(&*file, &path, &mut [IoSlice::new(&encode(&Ballast { bytes }))], 0)?;
        file.allocate(bytes).map_err(Op::Write.on(&path))
    };
    match fill() {
        Err(error) if error.trouble() == Trouble::Full => release(disk, root).map(|_| false),
        filled => filled.map(|()| true),
    }
}

/// Gives the ballast's room back to the volume. Returns whether there was any.
pub fn release(disk: &dyn Disk, root: &Path) -> Result<bool, IoError> {
    let path = root.join(NAME);
    Ok(if_present(disk.remove_file(&path).map_err(Op::Remove.on(&path)))?.is_some())
}
