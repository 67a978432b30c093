//! Creating a log, and opening one, after a clean stop or a crash alike.
//!
//! Invariant: no one small file can stop a start or lose a record. What is flawed is rebuilt from
//! the segments or from its other copy, with one warning.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use larch_protocol::Offset;
use larch_protocol::batch::{Control, Header};
use parking_lot::{Mutex, RwLock};

use super::checkpoint::Keeper;
use super::compact::History;
use super::contents::{self, Contents, start_of, walk_durable, warn_of_damage};
use super::location::{INDEX, Location, SEGMENT, is_segment};
use super::manifest::{Cause, Damage, Extent, Generation, Manifest, Mark, ReplicaName, Snapshot};
use super::producers::ProducerFile;
use super::scan::Found;
use super::schedule::Schedule;
use super::segment::Segment;
use super::swap::settle_drafts;
use super::tail::Tail;
use super::{EpochCache, Log, LogConfig, View, tail, trim};
use crate::disk::Open;
use crate::files::{self, Flaw, Format, Slots, read_exact_at};
use crate::{IoError, StorageError, Trouble};

/// What the directory knows about a log that it opens.
pub(crate) struct Hints<'a> {
    /// The last mark that it saved for the log.
    pub(crate) mark: Option<Mark>,
    /// The high watermark that it saved with that mark.
    pub(crate) committed: Offset,
    /// Whether the mark is from this process, so that nothing above it ever counted as synced.
    pub(crate) mark_is_exact: bool,
    /// Whether its marks were lost, so that a missing one means nothing.
    pub(crate) marks_lost: bool,
    /// Whether the journal was replayed into it. A sync of its last segment may have failed.
    pub(crate) replayed: bool,
    /// Segments or indexes in which a read has failed. Their segments are read whole, and what
    /// still fails is damage.
    pub(crate) suspects: &'a BTreeSet<PathBuf>,
}

impl Log {
    /// Makes an empty log in a folder that exists.
    pub(crate) fn create(
        location: Arc<Location>,
        replica: ReplicaName,
        generation: Generation,
        config: LogConfig,
        now_ms: i64,
    ) -> Result<Log, StorageError> {
        let start = Offset(0);
        let segment = Segment::create(&location, start, generation)?;
        let open = segment.extent();
        let manifest = Manifest {
            replica,
            generation,
            start,
            sealed: Vec::new(),
            open,
            doubted: false,
            history: History::default(),
        };
        let mut slots = Slots::new(Manifest::NAME);
        slots.store_both(&*location.disk, location.folder(), &manifest)?;
        let derived = Derived::none(generation);
        let keeper = Keeper {
            slots,
            manifest,
            epochs: EpochCache::default(),
            schedule: Schedule::new(now_ms),
        };
        Ok(Log::assemble(location, keeper, vec![segment], derived, config))
    }

    /// Opens a log, recovering whatever lies past its last checkpoint.
    pub(crate) fn open(
        location: Arc<Location>,
        hints: &Hints<'_>,
        config: LogConfig,
        now_ms: i64,
    ) -> Result<Log, StorageError> {
        let fails = |path: &&PathBuf| {
            path.parent() == Some(location.folder())
                && is_segment(path)
                && tail::file_size(&location, path).is_err_and(|it| it.trouble() == Trouble::Disk)
        };
        let out_of_reach = hints.suspects.iter().filter(fails).cloned().collect();
        *location.out_of_reach.lock() = out_of_reach;
        let (mut slots, mut manifest) = open_manifest(&location)?;
        let mut derived = Derived::load(&location, &manifest, None)?;
        let saved_epochs = derived.epochs.state.clone();
        settle_drafts(&location, &manifest)?;
        let listing = trim::list(&location)?;
        trim::sweep(&location, &listing, &manifest)?;

        let mut segments = Vec::new();
        for extent in &manifest.sealed {
            let (contents, size) = check_listed(&location, extent, hints)?;
            if size > extent.bytes {
                // A truncation was cut short, or the file was out of reach when it was sealed.
                tail::set_aside_from(&location, extent.base, extent.bytes, size)?;
                tail::cut_file(&location, extent.base, extent.bytes)?;
            }
            segments.push(Segment::new(&location, contents));
        }
        let mut open = check_listed(&location, &manifest.open, hints)?.0;
        if open.index.is_none() {
            open = contents::load(&location, open.extent, || false)?;
        }
        segments.push(Segment::new(&location, open));
        replay(&location, &segments, &mut derived, now_ms)?;

        let open = segments.pop().expect("it was just pushed").contents.read().clone();
        let listed = manifest.clone();
        // Marks trail the syncs, so rot in what was acknowledged last looks like a torn tail.
        let mut before_cut = || {
            if config.sync_appends && !hints.mark_is_exact && !manifest.doubted {
                manifest.doubted = true;
                slots.store_both(&*location.disk, location.folder(), &manifest)?;
            }
            Ok(())
        };
        let tail = Tail::new(&location, &listed, hints, now_ms, &mut derived, &mut before_cut);
        let recovered = tail.recover(open, &listing)?;
        segments.extend(recovered);

        let end = segments.last().expect("a log always keeps one segment").end();
        if derived.producers.end.max(derived.epochs.end) > end {
            // They were saved after a sync, so only damage can have taken their batches.
            derived = Derived::none(manifest.generation);
            // Left on disk, they would pass for an account of the next batches at those offsets.
            trim::remove(&location, ProducerFile::NAME)?;
            trim::remove(&location, EpochCache::NAME)?;
            files::sync_folder(&*location.disk, location.folder())?;
            replay(&location, &segments, &mut derived, now_ms)?;
            location.unsaved.store(true, SeqCst);
        }
        // An index may know batches that a scan, or whoever saved the transactions, could not read.
        let ProducerFile { producers, transactions } = &mut derived.producers.state;
        let is_damaged = |extent: &Extent| !extent.damage.is_empty();
        if transactions.revisions != manifest.history.revisions
            || manifest.extents().any(is_damaged)
            || segments.iter().any(|segment| is_damaged(&segment.contents.read().extent))
        {
            transactions.review(&segments, manifest.start, producers, now_ms)?;
            transactions.revisions = manifest.history.revisions;
        }
        let keeper =
            Keeper { slots, manifest, epochs: saved_epochs, schedule: Schedule::new(now_ms) };
        let log = Log::assemble(location, keeper, segments, derived, config);
        if hints.mark.is_some_and(|mark| mark.generation == listed.generation) {
            log.commit(hints.committed);
        }
        Ok(log)
    }

    /// Notes that a log which is not synced may have lost any of its records.
    pub(crate) fn doubt(&self) {
        self.view.write().doubted = true;
    }

    /// All of `segments` is durable.
    fn assemble(
        location: Arc<Location>,
        mut keeper: Keeper,
        segments: Vec<Arc<Segment>>,
        derived: Derived,
        config: LogConfig,
    ) -> Log {
        let Manifest { generation, start, doubted, .. } = keeper.manifest;
        // For a log that is not synced, the directory notes a clean stop instead.
        let doubted = doubted && config.sync_appends;
        let history = keeper.manifest.history.clone();
        let mut epochs = derived.epochs.state;
        epochs.trim(start);
        keeper.epochs.trim(start);
        let last = segments.last().expect("a log always keeps one segment").extent();
        let (segment, position, offset) = (last.base, last.bytes, last.end);
        let end = Mark { generation, segment, position, offset, epoch: epochs.latest() };
        let ProducerFile { producers, transactions } = derived.producers.state;
        Log {
            name: keeper.manifest.replica.clone(),
            location,
            keeper: Mutex::new(keeper),
            syncing: Mutex::default(),
            writer: Mutex::new(producers),
            view: RwLock::new(View {
                config,
                segments,
                start,
                end,
                durable: end,
                synced: end,
                recent: Vec::new(),
                epochs,
                transactions,
                committed: start,
                doubted,
                following: false,
                history,
                compacted_everywhere: Offset(0),
            }),
            frozen: false.into(),
            stirred: false.into(),
            repairs: 0.into(),
            failure: OnceLock::new(),
            observer: OnceLock::new(),
        }
    }
}

/// Reads the manifest, and makes its copies agree before anything is done on its word.
fn open_manifest(location: &Location) -> Result<(Slots<Manifest>, Manifest), StorageError> {
    let (disk, folder) = (&*location.disk, location.folder());
    let (mut slots, manifest) = Slots::load(disk, folder, Manifest::NAME)?;
    let manifest = manifest.ok_or_else(|| StorageError::Damaged {
        path: folder.to_owned(),
        problem: "neither copy of its manifest can be read".into(),
    })?;
    slots.mend(disk, folder, &manifest)?;
    Ok((slots, manifest))
}

/// Compares a listed segment with its file, and returns what it holds and the file's length.
fn check_listed(
    location: &Location,
    extent: &Extent,
    hints: &Hints<'_>,
) -> Result<(Contents, u64), IoError> {
    let path = location.segment_file(extent.base, SEGMENT);
    let size = tail::file_size(location, &path)?.unwrap_or(0);
    let suspect = hints.suspects.contains(&path)
        || hints.suspects.contains(&location.segment_file(extent.base, INDEX));
    let known_short =
        |damage: &Damage| damage.bytes.start <= size && damage.bytes.end == extent.bytes;
    let newly_short = size < extent.bytes && !extent.damage.iter().any(known_short);
    let healed = extent.damage.iter().any(|damage| match damage.cause {
        Cause::Missing => !damage.bytes.is_empty() && damage.bytes.end <= size,
        Cause::Unreadable => reads_again(location, extent.base, damage),
        Cause::Checksum => false,
    });
    if !(suspect || newly_short || healed) {
        return Ok((Contents::listed(extent.clone()), size));
    }
    let contents = Contents::survey(location, extent, suspect)?;
    for damage in contents.extent.damage.iter().filter(|found| !extent.damage.contains(found)) {
        warn_of_damage(location, extent.base, damage);
    }
    location.unsaved.store(true, SeqCst);
    Ok((contents, size))
}

fn reads_again(location: &Location, base: Offset, damage: &Damage) -> bool {
    const STEP: u64 = 1 << 20;
    let path = location.segment_file(base, SEGMENT);
    let Ok(Some(file)) = location.open_segment(&path, Open::ReadUncached) else { return false };
    damage.bytes.clone().step_by(STEP as usize).all(|position| {
        let mut piece = vec![0; STEP.min(damage.bytes.end - position) as usize];
        read_exact_at(&*file, &path, &mut piece, position).is_ok()
    })
}

/// The producers and epochs, each as far as it has been brought.
pub(super) struct Derived {
    pub(super) producers: Snapshot<ProducerFile>,
    pub(super) epochs: Snapshot<EpochCache>,
    /// The base offset of the last batch that it saw.
    previous: Option<Offset>,
}

impl Derived {
    fn none(generation: Generation) -> Derived {
        Derived {
            producers: nothing_yet(generation),
            epochs: nothing_yet(generation),
            previous: None,
        }
    }

    /// Reads both files. One that is flawed, or reaches past `limit`, starts from nothing.
    pub(super) fn load(
        location: &Location,
        manifest: &Manifest,
        limit: Option<Offset>,
    ) -> Result<Derived, StorageError> {
        Ok(Derived {
            producers: load_snapshot(location, ProducerFile::NAME, manifest, limit)?,
            epochs: load_snapshot(location, EpochCache::NAME, manifest, limit)?,
            previous: None,
        })
    }

    pub(super) fn observe(&mut self, header: &Header, control: Option<&Control>, now_ms: i64) {
        if header.base_offset >= self.producers.end {
            let ProducerFile { producers, transactions } = &mut self.producers.state;
            producers.record(header, control, transactions, now_ms);
        }
        if let Some(epoch) = header.leader_epoch.filter(|_| header.base_offset >= self.epochs.end) {
            // Where epochs fall, a bit has flipped: in the batch before if that one alone has the
            // higher epoch, and otherwise in this one.
            let epochs = &mut self.epochs.state;
            let mut higher = epochs.starts().iter().filter(|&&(known, _)| known > epoch);
            if higher.all(|&(_, start)| Some(start) == self.previous) {
                epochs.begin(epoch, header.base_offset);
            }
        }
        self.previous = Some(header.base_offset);
    }
}

fn nothing_yet<T: Default>(generation: Generation) -> Snapshot<T> {
    Snapshot { generation, end: Offset(0), state: T::default() }
}

fn load_snapshot<T: Format + Default>(
    location: &Location,
    name: &str,
    manifest: &Manifest,
    limit: Option<Offset>,
) -> Result<Snapshot<T>, StorageError> {
    let (path, generation) = (location.file(name), manifest.generation);
    let loaded = files::load::<Snapshot<T>>(&*location.disk, &path)?;
    if let Some(limit) = limit {
        let usable = loaded.ok().filter(|it| it.generation == generation && it.end <= limit);
        return Ok(usable.unwrap_or_else(|| nothing_yet(generation)));
    }
    let flaw = match loaded {
        Ok(it) if it.generation == generation && it.end >= manifest.open.end => return Ok(it),
        Ok(_) => Flaw::Stale,
        // Nothing is saved before the first checkpoint.
        Err(Flaw::Missing) if manifest.open.end == Offset(0) => return Ok(nothing_yet(generation)),
        Err(flaw) => flaw,
    };
    tracing::warn!("rebuilding {} from the segments: {flaw}", path.display());
    location.unsaved.store(true, SeqCst);
    Ok(nothing_yet(generation))
}

/// Brings `derived` up to the end of `segments`.
pub(super) fn replay(
    location: &Location,
    segments: &[Arc<Segment>],
    derived: &mut Derived,
    now_ms: i64,
) -> Result<(), IoError> {
    let from = derived.producers.end.min(derived.epochs.end);
    for segment in segments.iter().filter(|segment| segment.end() > from) {
        let extent = segment.extent();
        walk_durable(location, &extent, start_of(&extent), false, |found| match found {
            Found::Batch { header, control, .. } => derived.observe(header, control, now_ms),
            Found::Damage(damage) => segment.add_damage(damage),
        })?;
    }
    Ok(())
}
