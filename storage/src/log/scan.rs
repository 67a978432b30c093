//! Walks a segment's file batch by batch, trusting nothing in it.
//!
//! A batch is good if it is whole, its CRC holds, and its offsets and leader epoch are in order.
//! Memory stays at one window, whatever length a damaged header claims.

use std::ops::Range;
use std::path::Path;

use larch_protocol::batch::{CHECKED_FROM, Control, HEADER_BYTES, Header};
use larch_protocol::{LeaderEpoch, Offset};

use super::manifest::{Cause, Damage};
use crate::disk::{BLOCK_BYTES, File};
use crate::files::read_exact_at;
use crate::{IoError, Op, Trouble};

const WINDOW_BYTES: u64 = 1 << 20;

/// A place between two batches of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cursor {
    pub(crate) position: u64,
    pub(crate) offset: Offset,
}

pub(crate) enum Found<'a> {
    Batch { position: u64, header: &'a Header, control: Option<&'a Control> },
    Damage(Damage),
}

/// What is known about the bytes ahead, and so what a bad batch among them means.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ground {
    /// They were synced, up to this end and with no higher epoch: whatever is bad is damage.
    Durable { end: Cursor, epoch: Option<LeaderEpoch> },
    /// They may be torn: the walk ends at the first bad batch.
    Unsynced,
    /// Nothing is known: what is bad is damage if a good batch follows it.
    Unknown,
}

pub(crate) struct Scanner<'a> {
    /// `None` if it is missing.
    file: Option<&'a dyn File>,
    path: &'a Path,
    size: u64,
    window: Vec<u8>,
    window_at: u64,
    /// Whether a block that cannot be read is damage. If not, it is an error.
    forgiving: bool,
    unreadable: Vec<Range<u64>>,
}

/// What the next batch must satisfy.
#[derive(Clone, Copy)]
struct Bounds {
    position_max: u64,
    offset_max: Offset,
    epoch_min: Option<LeaderEpoch>,
    epoch_max: Option<LeaderEpoch>,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(
        file: Option<&'a dyn File>,
        path: &'a Path,
        forgiving: bool,
    ) -> Result<Self, IoError> {
        let size = file.map_or(Ok(0), File::size).map_err(Op::Stat.on(path))?;
        let (window, unreadable) = (Vec::new(), Vec::new());
        Ok(Scanner { file, path, size, window, window_at: 0, forgiving, unreadable })
    }

    /// Over a part of a file that has been read already.
    pub(crate) fn over(bytes: &[u8], position: u64) -> Self {
        Scanner {
            file: None,
            path: "".as_ref(),
            size: position + bytes.len() as u64,
            window: bytes.to_vec(),
            window_at: position,
            forgiving: false,
            unreadable: Vec::new(),
        }
    }

    /// Reports each good batch and damaged range from `at` on, and returns where they end.
    pub(crate) fn walk(
        &mut self,
        mut at: Cursor,
        epoch_min: Option<LeaderEpoch>,
        ground: Ground,
        mut visit: impl FnMut(Found<'_>),
    ) -> Result<Cursor, IoError> {
        let (end, epoch_max) = match ground {
            Ground::Durable { end, epoch } => (end, epoch),
            _ => (Cursor { position: u32::MAX.into(), offset: Offset(i64::MAX as u64) }, None),
        };
        let position_max = end.position.min(self.size);
        let mut bounds = Bounds { position_max, offset_max: end.offset, epoch_min, epoch_max };
        while at.position < position_max {
            let (position, header) = match self.next_in_order(at, bounds)? {
                Some(header) => (at.position, header),
                // Bytes that cannot be read may well have been synced: they are no torn tail.
                None if matches!(ground, Ground::Unsynced) && self.unreadable.is_empty() => break,
                None => match self.search(at, bounds)? {
                    Some(found) => found,
                    None => break,
                },
            };
            if position > at.position {
                visit(self.damage(at, Cursor { position, offset: header.base_offset }));
            }
            let control = match header.is_control() {
                true => Control::of(&header, self.bytes_from(position, header.batch_bytes as u64)?),
                false => None,
            };
            visit(Found::Batch { position, header: &header, control: control.as_ref() });
            bounds.epoch_min = header.leader_epoch;
            at = after(position, &header);
        }
        // Bytes past the last offset are a torn tail whose cut was not synced; they cost no record.
        if matches!(ground, Ground::Durable { .. }) && at.offset != end.offset {
            visit(self.damage(at, end));
            at = end;
        }
        Ok(at)
    }

    /// The batch at `at`, if it is good.
    fn next_in_order(&mut self, at: Cursor, bounds: Bounds) -> Result<Option<Header>, IoError> {
        let fits = |header: &Header| header.base_offset == at.offset;
        let Some(header) = self.batch_at(at.position, bounds, fits)? else { return Ok(None) };
        if header.leader_epoch > bounds.epoch_min {
            // A flipped bit can raise an epoch. Believed, it would condemn every batch after it.
            let next = after(at.position, &header);
            let lower = |later: &Header| {
                later.base_offset == next.offset && later.leader_epoch < header.leader_epoch
            };
            if let Some(second) = self.batch_at(next.position, bounds, lower)? {
                // Unless the flip is in the second batch, which a third can tell.
                let agrees = |third: &Header| third.leader_epoch == header.leader_epoch;
                let position = after(next.position, &second).position;
                return Ok(self.batch_at(position, bounds, agrees)?.map(|_| header));
            }
        }
        Ok(Some(header))
    }

    /// The first good batch after the bad one at `at`.
    fn search(&mut self, at: Cursor, bounds: Bounds) -> Result<Option<(u64, Header)>, IoError> {
        // A record can hold a whole batch, so first try where the bad one says that it ends.
        if let Some(bad) = self.header_at(at.position, bounds)? {
            let position = at.position + bad.batch_bytes as u64;
            let offset = at.offset + (bad.end_offset() - bad.base_offset);
            if let Some(header) = self.batch_at(position, bounds, |h| h.base_offset == offset)? {
                return Ok(Some((position, header)));
            }
        }
        for position in at.position + 1..bounds.position_max {
            if let Some(header) = self.batch_at(position, bounds, |h| h.base_offset > at.offset)? {
                // Its base offset has no checksum, so the next batch must not contradict it.
                let next = after(position, &header);
                let differs = |later: &Header| later.base_offset != next.offset;
                if self.batch_at(next.position, bounds, differs)?.is_none() {
                    return Ok(Some((position, header)));
                }
            }
        }
        Ok(None)
    }

    fn batch_at(
        &mut self,
        position: u64,
        bounds: Bounds,
        wanted: impl Fn(&Header) -> bool,
    ) -> Result<Option<Header>, IoError> {
        let Some(header) = self.header_at(position, bounds)?.filter(wanted) else {
            return Ok(None);
        };
        let end = after(position, &header);
        let in_bounds = end.position <= bounds.position_max
            && end.offset <= bounds.offset_max
            && header.leader_epoch.is_some()
            && header.leader_epoch >= bounds.epoch_min
            && bounds.epoch_max.is_none_or(|max| header.leader_epoch <= Some(max));
        if !in_bounds {
            return Ok(None);
        }
        let (mut crc, mut next) = (0, position + CHECKED_FROM as u64);
        while next < end.position {
            let bytes = self.bytes_from(next, 1)?;
            let bytes = &bytes[..bytes.len().min((end.position - next) as usize)];
            crc = crc32c::crc32c_append(crc, bytes);
            next += bytes.len() as u64;
        }
        let good = crc == header.crc && !self.is_unreadable(&(position..end.position));
        Ok(good.then_some(header))
    }

    fn header_at(&mut self, position: u64, bounds: Bounds) -> Result<Option<Header>, IoError> {
        if position + HEADER_BYTES as u64 > bounds.position_max {
            return Ok(None);
        }
        Ok(Header::parse(self.bytes_from(position, HEADER_BYTES as u64)?).ok())
    }

    /// The window from `position` on, holding at least `wanted` bytes, which the file has.
    fn bytes_from(&mut self, position: u64, wanted: u64) -> Result<&[u8], IoError> {
        let held = self.window_at..self.window_at + self.window.len() as u64;
        if position < held.start || position + wanted > held.end {
            self.fill(position, wanted.max(WINDOW_BYTES))?;
        }
        Ok(&self.window[(position - self.window_at) as usize..])
    }

    fn fill(&mut self, from: u64, length: u64) -> Result<(), IoError> {
        let file = self.file.expect("a missing file has no bytes to ask for");
        let until = self.size.min(from + length);
        self.window_at = from;
        self.window.resize((until - from) as usize, 0);
        let forgiven = |error: &IoError| self.forgiving && error.trouble() == Trouble::Disk;
        match read_exact_at(file, self.path, &mut self.window, from) {
            Err(error) if forgiven(&error) => {}
            done => return done,
        }
        let mut start = from;
        while start < until {
            let end = until.min((start + 1).next_multiple_of(BLOCK_BYTES));
            let block = &mut self.window[(start - from) as usize..(end - from) as usize];
            let known = self.unreadable.contains(&(start..end));
            match if known { None } else { Some(read_exact_at(file, self.path, block, start)) } {
                Some(Ok(())) => {}
                Some(Err(error)) if !forgiven(&error) => return Err(error),
                _ => {
                    block.fill(0);
                    self.unreadable.extend((!known).then_some(start..end));
                }
            }
            start = end;
        }
        Ok(())
    }

    fn is_unreadable(&self, bytes: &Range<u64>) -> bool {
        self.unreadable.iter().any(|bad| bad.start < bytes.end && bytes.start < bad.end)
    }

    fn damage(&self, from: Cursor, to: Cursor) -> Found<'static> {
        let bytes = from.position..to.position;
        let cause = if self.is_unreadable(&bytes) {
            Cause::Unreadable
        } else if bytes.is_empty() || bytes.end > self.size {
            Cause::Missing
        } else {
            Cause::Checksum
        };
        Found::Damage(Damage { offsets: from.offset..to.offset, bytes, cause })
    }
}

fn after(position: u64, header: &Header) -> Cursor {
    Cursor { position: position + header.batch_bytes as u64, offset: header.end_offset() }
}
