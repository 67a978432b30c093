//! What a journal's files hold: groups end to end, and then an empty group where the next will go.
//!
//! A group is an envelope that lists its entries, followed by their bytes. What lies past the empty
//! one is left from the file's earlier use.

use bytes::Bytes;
use larch_protocol::{Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::files::{self, COUNTER_MAX, Format};
use crate::log::Mark;

/// No file of a journal is longer.
pub(super) const FILE_BYTES_MAX: u64 = 64 << 20;
const FILES_MAX: usize = 64;

/// Random, and told to no client. It tells our groups from those that an earlier process left, and
/// from bytes in a record that look like a group.
pub(crate) type Run = [u8; 16];

/// The journal's mark.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Note {
    /// `None` says that the segments hold everything.
    pub run: Option<Run>,
    /// The segments hold all that the groups below this number do.
    pub floor: u64,
    /// The length of each file.
    pub sizes: Vec<u64>,
}

impl Note {
    pub const NAME: &str = "mark";
}

impl Format for Note {
    const KIND: [u8; 4] = *b"JMRK";
    const VERSION: u16 = 1;

    fn is_sound(&self) -> bool {
        self.floor < COUNTER_MAX
            && self.sizes.len() <= FILES_MAX
            && self.sizes.iter().all(|&size| size <= FILE_BYTES_MAX)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Group {
    pub run: Run,
    pub number: u64,
    /// As in the mark, so that replay can do without that.
    pub floor: u64,
    pub entries: Vec<Entry>,
    /// Of the entries' bytes.
    pub crc: u32,
}

impl Format for Group {
    const KIND: [u8; 4] = *b"JRNL";
    const VERSION: u16 = 1;
}

/// Whole batches of one segment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub id: PartitionId,
    pub first: Offset,
    pub bytes: u32,
    /// Where they end.
    pub to: Mark,
}

impl Entry {
    /// Where they begin.
    pub fn from(&self) -> Mark {
        Mark { position: self.to.position - u64::from(self.bytes), offset: self.first, ..self.to }
    }

    fn is_sound(&self) -> bool {
        (self.bytes.into()..=u32::MAX.into()).contains(&self.to.position)
            && (self.to.segment..self.to.offset).contains(&self.first)
            && i64::try_from(self.to.offset.0).is_ok()
    }
}

/// An entry with its bytes.
pub(crate) type Piece = (Entry, Bytes);

/// No group takes more than this besides its entries, nor does the empty one.
pub(super) const GROUP_BYTES_MAX: u64 = 80;
/// No entry takes more than this besides its bytes.
pub(super) const ENTRY_BYTES_MAX: u64 = 96;

/// The envelope that comes before these pieces' bytes.
pub(super) fn head(run: Run, number: u64, floor: u64, pieces: &[Piece]) -> Vec<u8> {
    let entries = pieces.iter().map(|(entry, _)| *entry).collect();
    let crc = pieces.iter().fold(0, |crc, (_, bytes)| crc32c::crc32c_append(crc, bytes));
    files::encode(&Group { run, number, floor, entries, crc })
}

/// The group at the start of `bytes` with its pieces, and what follows them.
pub(super) fn parse(bytes: &Bytes) -> Result<(Group, Vec<Piece>, Bytes), files::Flaw> {
    let (group, rest) = files::decode::<Group>(bytes)?;
    let length = group.entries.iter().map(|entry| entry.bytes as usize).sum();
    let whole = rest.get(..length).is_some_and(|body| crc32c::crc32c(body) == group.crc);
    if !whole || !group.entries.iter().all(Entry::is_sound) || group.number >= COUNTER_MAX {
        return Err(files::Flaw::Checksum);
    }
    let mut rest = bytes.slice(bytes.len() - rest.len()..);
    let pieces = group.entries.iter().map(|&it| (it, rest.split_to(it.bytes as usize))).collect();
    Ok((group, pieces, rest))
}
