//! The wrapping of every file of ours: magic, kind, version, length and checksums.
//!
//! Layout, big-endian: `LRCH`, four bytes of kind, `u16` version, `u32` body length, CRC-32C of
//! the body, CRC-32C of the 18 bytes before it, then the body in postcard. The header has its own
//! checksum so that a flipped bit is never taken for a newer version or a shorter file.

use std::io::IoSlice;
use std::path::Path;

use bytes::{Buf, BufMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{if_present, read_whole, sync_folder, write_all_at};
use crate::disk::{Disk, Open};
use crate::{IoError, Op, StorageError, Trouble};

const MAGIC: &[u8; 4] = b"LRCH";
const HEADER_BYTES: usize = 22;
/// No small file is longer; whatever follows in a longer one is not read.
const FILE_BYTES_MAX: u64 = 1 << 30;
/// No real counter comes near this, and counting on from it cannot overflow.
pub const COUNTER_MAX: u64 = 1 << 62;

/// A value that is stored in an envelope. Postcard knows fields by position, so any change to
/// them needs a new `VERSION` and a reader for the old one.
pub trait Format: Serialize + DeserializeOwned {
    /// Tells this kind of file from the others.
    const KIND: [u8; 4];
    /// The version that this release writes.
    const VERSION: u16;

    /// Whether Larch could have written this value. A checksum does not tell that.
    fn is_sound(&self) -> bool {
        true
    }
}

/// Why a file's contents cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Flaw {
    #[error("it is missing")]
    Missing,
    #[error("it is empty")]
    Empty,
    #[error("it is cut short")]
    Torn,
    #[error("its checksum is wrong")]
    Checksum,
    #[error("it is another kind of file")]
    Alien,
    #[error("it holds impossible values")]
    Unsound,
    #[error("it is out of date")]
    Stale,
    #[error("it has the newer format version {0}")]
    TooNew(u16),
}

/// Wraps a value.
pub fn encode<T: Format>(value: &T) -> Vec<u8> {
    let mut bytes = postcard::to_extend(value, vec![0; HEADER_BYTES])
        .expect("our formats hold only what postcard can write");
    let (header, body) = bytes.split_at_mut(HEADER_BYTES);
    let (fields, mut checksum) = header.split_at_mut(HEADER_BYTES - 4);
    let mut at = &mut fields[..];
    at.put_slice(MAGIC);
    at.put_slice(&T::KIND);
    at.put_u16(T::VERSION);
    at.put_u32(u32::try_from(body.len()).expect("a small file is under 4 GiB"));
    at.put_u32(crc32c::crc32c(body));
    checksum.put_u32(crc32c::crc32c(fields));
    bytes
}

/// Unwraps the value at the start of `bytes`, and returns what follows it too.
pub fn decode<T: Format>(bytes: &[u8]) -> Result<(T, &[u8]), Flaw> {
    if bytes.is_empty() {
        return Err(Flaw::Empty);
    }
    let (header, rest) = bytes.split_at_checked(HEADER_BYTES).ok_or(Flaw::Torn)?;
    let (fields, mut checksum) = header.split_at(HEADER_BYTES - 4);
    if checksum.get_u32() != crc32c::crc32c(fields) {
        return Err(Flaw::Checksum);
    }
    if kind_of(fields) != Some(T::KIND) {
        return Err(Flaw::Alien);
    }
    let mut at = &fields[8..];
    let (version, length, body_crc) = (at.get_u16(), at.get_u32(), at.get_u32());
    if version > T::VERSION {
        return Err(Flaw::TooNew(version));
    }
    let (body, rest) = rest.split_at_checked(length as usize).ok_or(Flaw::Torn)?;
    if body_crc != crc32c::crc32c(body) {
        return Err(Flaw::Checksum);
    }
    let value: T = postcard::from_bytes(body).map_err(|_| Flaw::Alien)?;
    if value.is_sound() { Ok((value, rest)) } else { Err(Flaw::Unsound) }
}

/// The kind that `bytes` claim to be, if they start as one of our files does.
pub fn kind_of(bytes: &[u8]) -> Option<[u8; 4]> {
    bytes.strip_prefix(MAGIC)?.first_chunk().copied()
}

/// Reads a file. The inner error is damage that the caller may mend; a newer version is not.
pub fn load<T: Format>(disk: &dyn Disk, path: &Path) -> Result<Result<T, Flaw>, StorageError> {
    load_as(disk, path, Open::Read)
}

pub(super) fn load_as<T: Format>(
    disk: &dyn Disk,
    path: &Path,
    mode: Open,
) -> Result<Result<T, Flaw>, StorageError> {
    let Some(bytes) = if_present(read_whole(disk, path, mode, FILE_BYTES_MAX))? else {
        return Ok(Err(Flaw::Missing));
    };
    match decode(&bytes) {
        Err(Flaw::TooNew(found)) => {
            Err(StorageError::TooNew { path: path.to_owned(), found, supported: T::VERSION })
        }
        decoded => Ok(decoded.map(|(value, _)| value)),
    }
}

/// Checks the version of a file whose contents are not needed. Only its header is read, and one
/// that is missing, damaged or on a bad sector passes.
pub fn refuse_newer<T: Format>(disk: &dyn Disk, path: &Path) -> Result<(), StorageError> {
    let header = match if_present(read_whole(disk, path, Open::Read, HEADER_BYTES as u64)) {
        Err(error) if error.op == Op::Read && error.trouble() == Trouble::Disk => None,
        header => header?,
    };
    match decode::<T>(&header.unwrap_or_default()) {
        Err(Flaw::TooNew(found)) => {
            Err(StorageError::TooNew { path: path.to_owned(), found, supported: T::VERSION })
        }
        _ => Ok(()),
    }
}

/// Replaces a file in one step: write `<name>.tmp`, sync, rename, sync the folder.
pub fn replace<T: Format>(disk: &dyn Disk, path: &Path, value: &T) -> Result<(), IoError> {
    put(disk, path, value)?;
    sync_folder(disk, path.parent().unwrap_or(path))
}

/// [`replace`] without the sync of the folder, so that several files can share one.
pub fn put<T: Format>(disk: &dyn Disk, path: &Path, value: &T) -> Result<(), IoError> {
    let draft = path.with_added_extension("tmp");
    // A draft left by a failed sync cannot be trusted to reach the device.
    if_present(disk.remove_file(&draft).map_err(Op::Remove.on(&draft)))?;
    let file = disk.open(&draft, Open::CreateNew).map_err(Op::Create.on(&draft))?;
    write_all_at(&*file, &draft, &mut [IoSlice::new(&encode(value))], 0)?;
    file.sync().map_err(Op::Sync.on(&draft))?;
    disk.rename(&draft, path).map_err(Op::Rename.on(&draft))
}
