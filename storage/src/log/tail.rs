//! Recovers what a log wrote after its last checkpoint.
//!
//! Below the durable mark nothing is cut: a bad batch there is damage. Above it the first bad batch
//! is a torn tail, and what follows is set aside. Bytes above the mark may be in the cache only,
//! after a failed sync, so they are synced and then read from the device; and since the file that
//! holds them cannot be trusted with more, the log goes on in a new one.

use std::io::IoSlice;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use larch_protocol::Offset;
use larch_protocol::batch::Header;

use super::EpochCache;
use super::contents::{Contents, warn_of_damage};
use super::location::{CUT, Location, SEGMENT, parse_segment_file};
use super::manifest::{Damage, Manifest, Mark};
use super::recover::{Derived, Hints};
use super::scan::{Cursor, Found, Ground, Scanner};
use super::segment::Segment;
use crate::disk::{Entry, Open};
use crate::files::{if_present, read_exact_at, sync_folder, write_all_at};
use crate::{IoError, Op, Trouble};

pub(super) struct Tail<'a> {
    location: &'a Arc<Location>,
    manifest: &'a Manifest,
    hints: &'a Hints<'a>,
    mark: Mark,
    now_ms: i64,
    /// As they were known before the tail was read. No batch has a lower one than they give it.
    epochs: EpochCache,
    derived: &'a mut Derived,
    before_cut: &'a mut dyn FnMut() -> Result<(), IoError>,
}

impl<'a> Tail<'a> {
    /// `derived` is shown each batch, and `before_cut` is called before any byte is given up.
    pub(super) fn new(
        location: &'a Arc<Location>,
        manifest: &'a Manifest,
        hints: &'a Hints<'a>,
        now_ms: i64,
        derived: &'a mut Derived,
        before_cut: &'a mut dyn FnMut() -> Result<(), IoError>,
    ) -> Tail<'a> {
        let saved = hints.mark.filter(|mark| mark.generation == manifest.generation);
        let mark = saved.map_or(manifest.mark(), |saved| saved.max(manifest.mark()));
        let epochs = derived.epochs.state.clone();
        Tail { location, manifest, hints, mark, now_ms, epochs, derived, before_cut }
    }

    /// Returns the manifest's open segment and those after it, all durable.
    pub(super) fn recover(
        mut self,
        open: Contents,
        listing: &[Entry],
    ) -> Result<Vec<Arc<Segment>>, IoError> {
        let Tail { location, manifest, mark, .. } = self;
        let mut later: Vec<Offset> = listing
            .iter()
            .filter_map(|entry| parse_segment_file(&entry.name))
            .filter_map(|(base, extension)| (extension == SEGMENT).then_some(base))
            .chain([mark.segment])
            .filter(|&base| base > manifest.open.base)
            .collect();
        later.sort_by(|a, b| b.cmp(a));
        later.dedup();

        let mut recovered = Vec::new();
        let mut last = open;
        let settled = loop {
            let next = later.last().copied();
            let settled = self.segment(&mut last, next)?;
            if next != Some(last.extent.end) {
                break settled && !self.hints.replayed;
            }
            let following = Contents::empty(last.extent.end, manifest.generation);
            recovered.push(Segment::new(location, std::mem::replace(&mut last, following)));
            later.pop();
        };
        for base in later {
            self.set_aside_whole(base)?;
        }

        let (base, end) = (last.extent.base, last.extent.end);
        if settled || end > base {
            recovered.push(Segment::new(location, last));
        }
        if !settled {
            let path = location.segment_file(end, SEGMENT);
            if location.is_out_of_reach(&path) {
                self.set_aside_whole(end)?;
            }
            if_present(location.disk.remove_file(&path).map_err(Op::Remove.on(&path)))?;
            match Segment::create(location, end, manifest.generation) {
                // Reads need no new file, and a full directory must serve them.
                Err(error) if error.trouble() == Trouble::Full && end > base => {
                    location.must_roll.store(true, SeqCst);
                }
                created => recovered.push(created?),
            }
        }
        // Even if nothing changed here: the last process may have died before it synced a new name.
        sync_folder(&*location.disk, location.folder())?;
        Ok(recovered)
    }

    fn set_aside_whole(&mut self, base: Offset) -> Result<(), IoError> {
        let location = self.location;
        let path = location.segment_file(base, SEGMENT);
        if file_size(location, &path)? == Some(0) {
            return location.disk.remove_file(&path).map_err(Op::Remove.on(&path));
        }
        (self.before_cut)()?;
        let aside = location.segment_file(base, &format!("0.{CUT}"));
        location.disk.rename(&path, &aside).map_err(Op::Rename.on(&path))?;
        tracing::warn!(
            "{} cannot be joined to the log; it is now {}",
            path.display(),
            aside.display()
        );
        Ok(())
    }

    /// Extends `contents` by what its file holds. Returns whether the file ends exactly at the
    /// mark, so that it may take more appends.
    fn segment(&mut self, contents: &mut Contents, next: Option<Offset>) -> Result<bool, IoError> {
        let (base, mark) = (contents.extent.base, self.mark);
        let path = self.location.segment_file(base, SEGMENT);
        let found_size = file_size(self.location, &path)?;
        let size = found_size.unwrap_or(0);
        let whole = |offset| Cursor { position: size.max(contents.extent.bytes), offset };

        let durable = match next {
            Some(next) if base < mark.segment => whole(next),
            _ if base == mark.segment => Cursor { position: mark.position, offset: mark.offset },
            _ => contents.cursor(),
        };
        // With no mark, a later segment that holds anything shows that this one is no tail.
        let followed = match next.filter(|_| self.hints.marks_lost) {
            Some(next) => file_size(self.location, &self.location.segment_file(next, SEGMENT))?
                .is_some_and(|size| size > 0)
                .then(|| whole(next)),
            None => None,
        };
        // A mark or a file's name that contradicts the manifest takes no offset back.
        if durable != contents.cursor() && durable.offset >= contents.extent.end {
            // What only the journal had made durable may have been in a file whose sync failed.
            let mode = if self.hints.replayed { Open::ReadUncached } else { Open::Read };
            self.walk(contents, mode, Ground::Durable { end: durable, epoch: mark.epoch })?;
        }
        if size <= durable.position && followed.is_none() {
            return Ok(found_size == Some(durable.position));
        }

        if found_size.is_some() {
            let file = self.location.disk.open(&path, Open::Write).map_err(Op::Open.on(&path))?;
            file.sync().map_err(Op::Sync.on(&path))?;
        }
        let ground = match followed.filter(|end| end.offset >= contents.extent.end) {
            Some(end) => Ground::Durable { end, epoch: None },
            None if self.hints.marks_lost => Ground::Unknown,
            None => Ground::Unsynced,
        };
        self.walk(contents, Open::ReadUncached, ground)?;
        if contents.extent.bytes < size {
            (self.before_cut)()?;
            set_aside_from(self.location, base, contents.extent.bytes, size)?;
            cut_file(self.location, base, contents.extent.bytes)?;
        }
        Ok(false)
    }

    fn walk(&mut self, contents: &mut Contents, mode: Open, ground: Ground) -> Result<(), IoError> {
        let (location, base) = (self.location, contents.extent.base);
        let path = location.segment_file(base, SEGMENT);
        let suspect = self.hints.suspects.contains(&path);
        let mode = if suspect { Open::ReadUncached } else { mode };
        let file = location.open_segment(&path, mode)?;
        Scanner::new(file.as_deref(), &path, suspect)?.walk(
            contents.cursor(),
            self.epochs.epoch_at(contents.extent.end),
            ground,
            |found| {
                let found = match found {
                    Found::Batch { position, header, .. } if self.has_a_wrong_epoch(header) => {
                        Found::Damage(Damage::of_batch(position, header))
                    }
                    found => found,
                };
                match &found {
                    Found::Batch { header, control, .. } => {
                        self.derived.observe(header, *control, self.now_ms)
                    }
                    Found::Damage(damage) => {
                        warn_of_damage(location, base, damage);
                        location.unsaved.store(true, SeqCst);
                    }
                }
                contents.note(found, self.now_ms);
            },
        )?;
        Ok(())
    }

    /// Where one epoch gives way to the next, a flipped bit can leave the batches in order.
    fn has_a_wrong_epoch(&self, header: &Header) -> bool {
        let known = self.epochs.epoch_at(header.base_offset);
        let is_final = known.is_some() && header.base_offset < self.derived.epochs.end;
        header.leader_epoch < known || (is_final && header.leader_epoch != known)
    }
}

/// `None` if the file is missing.
pub(super) fn file_size(location: &Location, path: &Path) -> Result<Option<u64>, IoError> {
    let file = location.open_segment(path, Open::Read)?;
    file.map(|file| file.size().map_err(Op::Stat.on(path))).transpose()
}

/// Cuts a segment's file, durably.
pub(super) fn cut_file(location: &Location, base: Offset, bytes: u64) -> Result<(), IoError> {
    let path = location.segment_file(base, SEGMENT);
    let Some(file) = location.open_segment(&path, Open::Write)? else { return Ok(()) };
    file.set_size(bytes).map_err(Op::Truncate.at(&path, bytes))?;
    file.sync().map_err(Op::Sync.on(&path))
}

/// Copies a torn tail to a file of its own. A full volume or an unreadable tail must not stop the
/// recovery, so then the tail is only dropped.
pub(super) fn set_aside_from(
    location: &Location,
    base: Offset,
    from: u64,
    size: u64,
) -> Result<(), IoError> {
    const STEP: u64 = 1 << 20;
    let (disk, path) = (&*location.disk, location.segment_file(base, SEGMENT));
    let aside = location.segment_file(base, &format!("{from}.{CUT}"));
    let remove = || if_present(disk.remove_file(&aside).map_err(Op::Remove.on(&aside)));
    let copy = || {
        let source = disk.open(&path, Open::Read).map_err(Op::Open.on(&path))?;
        let target = disk.open(&aside, Open::CreateNew).map_err(Op::Create.on(&aside))?;
        for position in (from..size).step_by(STEP as usize) {
            let mut piece = vec![0; STEP.min(size - position) as usize];
            read_exact_at(&*source, &path, &mut piece, position)?;
            write_all_at(&*target, &aside, &mut [IoSlice::new(&piece)], position - from)?;
        }
        target.sync().map_err(Op::Sync.on(&aside))
    };
    remove()?;
    let outcome = match copy() {
        Ok(()) => format!("they are kept in {}", aside.display()),
        Err(error) if error.trouble() == Trouble::Full || error.op == Op::Read => {
            remove()?;
            format!("they could not be kept: {error}")
        }
        Err(error) => return Err(error),
    };
    tracing::warn!("cut a torn tail of {} bytes from {}; {outcome}", size - from, path.display());
    Ok(())
}
