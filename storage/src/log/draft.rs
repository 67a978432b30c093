//! A compacted or repaired segment as it is being written, under a name that no reader uses.

use std::io::IoSlice;
use std::ops::Range;
use std::path::PathBuf;

use larch_protocol::batch::{Control, Header};
use larch_protocol::{LeaderEpoch, Offset};

use super::contents::Contents;
use super::ledger::Ledger;
use super::location::{DRAFT, Location};
use super::manifest::{Cause, Damage, Extent};
use super::scan::Found;
use crate::disk::{File, Open};
use crate::files::write_all_at;
use crate::{IoError, Op};

/// Bounds how long one sync takes.
const UNSYNCED_BYTES_MAX: u64 = 64 << 20;

pub(super) struct Draft {
    pub path: PathBuf,
    /// Whether the file that it replaces is to be set aside, for bytes that could not be read.
    pub spares_source: bool,
    file: Box<dyn File>,
    contents: Contents,
    /// The end of `contents`, still to be written.
    unwritten: Vec<u8>,
    synced_bytes: u64,
    /// The run of batches that have been dropped since the last one that stayed.
    gap: Option<(Range<Offset>, Option<LeaderEpoch>)>,
}

/// The extension of the draft that becomes this segment.
pub(super) fn extension(extent: &Extent) -> String {
    format!("{}.{DRAFT}", extent.rewrites)
}

impl Draft {
    /// Makes the file that is to take the place of `first`, and of the segments joined to it.
    pub fn create(location: &Location, first: &Extent) -> Result<Draft, IoError> {
        let mut contents = Contents::empty(first.base, first.born);
        contents.extent.rewrites = first.rewrites.wrapping_add(1);
        let path = location.segment_file(first.base, &extension(&contents.extent));
        let file = location.disk.open(&path, Open::CreateNew).map_err(Op::Create.on(&path))?;
        let (spares_source, unwritten, synced_bytes, gap) = Default::default();
        Ok(Draft { path, spares_source, file, contents, unwritten, synced_bytes, gap })
    }

    pub fn push(&mut self, header: &Header, bytes: &[u8]) {
        self.close_gap();
        let control = Control::of(header, bytes);
        self.contents.push(self.contents.extent.bytes, header, control.as_ref(), 0);
        self.unwritten.extend_from_slice(bytes);
    }

    /// Keeps bytes in the place of offsets that are still lost.
    pub fn push_damage(&mut self, offsets: Range<Offset>, bytes: &[u8]) {
        self.close_gap();
        self.unwritten.extend_from_slice(bytes);
        let position = self.size_bytes();
        let bytes = position..position + bytes.len() as u64;
        self.contents.note(Found::Damage(Damage { offsets, bytes, cause: Cause::Checksum }), 0);
    }

    pub fn size_bytes(&self) -> u64 {
        self.contents.extent.bytes
    }

    /// Its transactions and its damage.
    pub fn so_far(&self) -> (&Ledger, &[Damage]) {
        let index = self.contents.index.as_ref().expect("a draft's index is in memory");
        (&index.ledger, &self.contents.extent.damage)
    }

    /// Leaves a batch out.
    pub fn skip(&mut self, header: &Header) {
        let end = header.end_offset();
        match &mut self.gap {
            Some((gap, epoch))
                if *epoch == header.leader_epoch && end - gap.start <= Header::OFFSETS_MAX =>
            {
                gap.end = end;
            }
            _ => {
                self.close_gap();
                self.gap = Some((header.base_offset..end, header.leader_epoch));
            }
        }
    }

    pub fn flush(&mut self) -> Result<(), IoError> {
        let (bytes, unwritten) = (self.contents.extent.bytes, std::mem::take(&mut self.unwritten));
        let parts = &mut [IoSlice::new(&unwritten)];
        write_all_at(&*self.file, &self.path, parts, bytes - unwritten.len() as u64)?;
        if bytes - self.synced_bytes >= UNSYNCED_BYTES_MAX {
            self.file.sync().map_err(Op::Sync.on(&self.path))?;
            self.synced_bytes = bytes;
        }
        Ok(())
    }

    /// Makes it whole and durable.
    pub fn finish(mut self) -> Result<(Box<dyn File>, Contents), IoError> {
        self.close_gap();
        self.flush()?;
        self.file.sync().map_err(Op::Sync.on(&self.path))?;
        Ok((self.file, Contents { saved_bytes: None, ..self.contents }))
    }

    fn close_gap(&mut self) {
        if let Some((offsets, epoch)) = self.gap.take() {
            let (header, bytes) = Header::filler(offsets, epoch);
            self.push(&header, &bytes);
        }
    }
}
