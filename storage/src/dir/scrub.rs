//! A pass over all that a directory stores, to find damage that no client reads.
//!
//! Its place is saved now and then, so a restart repeats a few seconds of it at most. Without that
//! note a pass is due.

use larch_protocol::{Offset, PartitionId};
use serde::{Deserialize, Serialize};

use super::LogDir;
use crate::files::{COUNTER_MAX, Format, Slots};
use crate::log::{LogError, ReadError, RewriteError};
use crate::{IoError, StorageError};

const SAVE_EVERY_MS: u64 = 2000;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ScrubNote {
    /// When the last whole pass ended.
    finished_ms: Option<i64>,
    pass: Option<Pass>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Pass {
    /// The log in hand, where its check goes on, and where the log ended when that began.
    place: Option<(PartitionId, Offset, Offset)>,
    read_bytes: u64,
}

impl ScrubNote {
    pub(crate) const NAME: &str = "scrub";
}

impl Format for ScrubNote {
    const KIND: [u8; 4] = *b"SCRB";
    const VERSION: u16 = 1;

    fn is_sound(&self) -> bool {
        self.pass.is_none_or(|pass| pass.read_bytes < COUNTER_MAX)
    }
}

/// A directory's passes. It may have one of these at a time.
#[derive(Debug)]
pub struct Scrubber {
    slots: Slots<ScrubNote>,
    note: ScrubNote,
    saved_ms: Option<i64>,
}

impl Scrubber {
    /// Reads where the last one was.
    pub fn open(dir: &LogDir) -> Result<Scrubber, StorageError> {
        let (slots, note) = Slots::load(&*dir.disk, &dir.root, ScrubNote::NAME)?;
        Ok(Scrubber { slots, note: note.unwrap_or_default(), saved_ms: None })
    }

    /// When the last whole pass ended.
    pub fn finished_ms(&self) -> Option<i64> {
        self.note.finished_ms
    }

    /// How much the pass that is under way has read.
    pub fn read_bytes(&self) -> Option<u64> {
        self.note.pass.map(|pass| pass.read_bytes)
    }

    /// Begins a pass, in the place of any that is under way. Never waits for the disk.
    pub fn begin(&mut self) {
        (self.note.pass, self.saved_ms) = (Some(Pass::default()), None);
    }

    /// Checks about a mebibyte past the page cache, and returns how many bytes. Damage is marked
    /// in its log. After an error the pass can go on.
    pub fn step(&mut self, dir: &LogDir, now_ms: i64) -> Result<u64, RewriteError> {
        let Some(pass) = &mut self.note.pass else { return Ok(0) };
        let mut read_bytes = 0;
        let in_hand = pass.place.and_then(|(id, from, end)| Some((dir.log(id)?, from..end)));
        match in_hand.filter(|(log, _)| log.check_open().is_ok()).map(|(log, rest)| log.scrub(rest))
        {
            // The next step sees what has taken the segment's place.
            Some(Err(RewriteError::Read(ReadError::Changed))) => {}
            Some(Err(error)) => return Err(error),
            Some(Ok(Some((next, bytes)))) => {
                pass.place = pass.place.map(|(id, _, end)| (id, next, end));
                (pass.read_bytes, read_bytes) = (pass.read_bytes + bytes, bytes);
            }
            Some(Ok(None)) | None => match dir.logs_after(pass.place.map(|(id, ..)| id), 1).pop() {
                Some(log) => {
                    let positions = log.positions();
                    pass.place = Some((log.name().id, positions.start, positions.end));
                }
                None => self.note = ScrubNote { finished_ms: Some(now_ms), pass: None },
            },
        }
        let is_old = |saved_ms: i64| now_ms.abs_diff(saved_ms) >= SAVE_EVERY_MS;
        if self.note.pass.is_none() || self.saved_ms.is_none_or(is_old) {
            self.saved_ms = Some(now_ms);
            self.save(dir).map_err(LogError::from)?;
        }
        Ok(read_bytes)
    }

    fn save(&mut self, dir: &LogDir) -> Result<(), IoError> {
        dir.check_mounted()?;
        self.slots.store_one(&*dir.disk, &dir.root, &self.note)
    }
}
