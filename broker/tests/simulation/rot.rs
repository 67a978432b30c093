//! Damage to checkpointed records, and the precondition that it leaves one good copy of each.
//!
//! Which copies are good is read from the disks, and never asked of a log. Only a replica that the
//! metadata names, and that is not being filled, counts. A rebuild's new copy is spared, since
//! rot that nobody has seen cannot keep the old one from being given up.

use std::ops::Range;
use std::path::PathBuf;

use larch_controller::Image;
use larch_controller::topic_config::Durability;
use larch_protocol::Offset;
use larch_protocol::batch::{HEADER_BYTES, Header};
use larch_storage::disk::sim::SimDisk;
use larch_storage::files::Slots;
use larch_storage::log::Manifest;

use crate::reconcile::placed;
use crate::stored::{folder, good_batches, segments};
use crate::world::{World, node_id, node_index, partition_id};

/// In a batch's header. Its CRC covers none of them.
const FIELDS: [(&str, Range<usize>); 3] =
    [("rot in a base offset", 0..8), ("rot in a length", 8..12), ("rot in a leader epoch", 12..16)];

/// A segment that is as it was written.
struct Sound {
    path: PathBuf,
    bytes: Vec<u8>,
    /// Its committed batches below some offset, each with its place in the file.
    batches: Vec<(Range<usize>, Header)>,
}

pub fn manifest(disk: &SimDisk, p: usize) -> Option<Manifest> {
    // On a disk of its own, so that no trap springs and no operation is counted.
    let copy = SimDisk::new(0);
    for slot in 0..2 {
        let path = folder(p).join(format!("{}.{slot}", Manifest::NAME));
        disk.contents(&path).inspect(|bytes| copy.overwrite(&path, bytes));
    }
    Slots::<Manifest>::load(&copy, &folder(p), Manifest::NAME).ok()?.1
}

impl World {
    /// The directory in which the metadata has a broker's replica.
    fn recorded_dir(&self, image: &Image, n: usize, p: usize) -> Option<usize> {
        let id = placed(image, n, p)?.dir?;
        self.nodes[n].dirs.iter().position(|dir| dir.id == id)
    }

    fn sound_segments(&self, (n, d): (usize, usize), p: usize, below: Offset) -> Vec<Sound> {
        let (disk, history) = (&self.nodes[n].dirs[d].disk, &self.histories[p]);
        let read = |(base, path): (Offset, PathBuf)| {
            let (bytes, mut batches) = (disk.contents(&path)?, Vec::new());
            let (mut position, mut next) = (0, base);
            for header in good_batches(&bytes) {
                let is_committed = history.at(next) == Some(&header);
                let is_blank = header.record_count == 0 || header.is_control();
                let is_gone = is_blank && header.end_offset() <= history.trimmed;
                if header.base_offset != next || !(is_committed || is_gone || next >= history.end())
                {
                    return None;
                }
                let place = position..position + header.batch_bytes;
                (position, next) = (place.end, header.end_offset());
                batches.extend((is_committed && next <= below).then_some((place, header)));
            }
            (position == bytes.len()).then_some(Sound { path, bytes, batches })
        };
        segments(disk, p).into_iter().filter_map(read).collect()
    }

    /// The committed batches that a broker's replica durably holds in sound segments.
    fn sound_batches(&self, image: &Image, n: usize, p: usize) -> Vec<Header> {
        let Some(d) = self.recorded_dir(image, n, p) else { return Vec::new() };
        let dir = &self.nodes[n].dirs[d];
        let open = dir.run.as_ref().and_then(|run| run.open.get(&p));
        let durable_end = match open.filter(|(log, _)| log.check_open().is_ok()) {
            Some((log, _)) => log.positions().durable_end,
            None => manifest(&dir.disk, p).map(|it| it.open.end).unwrap_or_default(),
        };
        let sound = self.sound_segments((n, d), p, durable_end);
        sound.into_iter().flat_map(|it| it.batches).map(|(_, header)| header).collect()
    }

    /// Whether replicas other than one hold all of some ranges, but for what has been trimmed.
    fn are_kept(
        &self,
        image: &Image,
        p: usize,
        but: Option<usize>,
        ranges: &[Range<Offset>],
    ) -> bool {
        let history = &self.histories[p];
        let wanted = ranges.iter().flat_map(|range| history.within(range));
        let mut wanted = wanted.filter(|it| it.end_offset() > history.trimmed).peekable();
        if wanted.peek().is_none() {
            return true;
        }
        let replicas = image.partition(partition_id(p)).unwrap().replicas.iter();
        let others = replicas.filter(|it| !it.filling && !it.wiped).map(|it| node_index(it.node));
        let others = others.filter(|&n| Some(n) != but);
        let kept = Vec::from_iter(others.flat_map(|n| self.sound_batches(image, n, p)));
        wanted.all(|batch| kept.contains(batch))
    }

    /// Whether all that has ever rotted has a good copy on another broker.
    pub fn is_dispensable(&self, n: usize, p: usize) -> bool {
        self.are_kept(&self.image(), p, Some(n), &self.histories[p].rotted)
    }

    /// Whether an operator's change of brokers would give up the last good copy of a range. A
    /// rebuild must see to that itself, unless its new copy has been destroyed unbeknown to it.
    pub fn drops_a_needed_range(&self, before: &Image, after: &Image, p: usize) -> bool {
        let Some((old, new)) =
            before.partition(partition_id(p)).zip(after.partition(partition_id(p)))
        else {
            return false;
        };
        let is_rebuilt = |node| {
            let heir = old.rebuild_from(node).map(|(heir, _)| heir.node);
            heir.is_some_and(|it| {
                it != node && new.replica(it).is_some() && self.harm(p, it).is_none()
            })
        };
        let mut dropped = old.replicas.iter().filter(|it| new.replica(it.node).is_none());
        dropped.any(|it| !it.filling && !is_rebuilt(it.node))
            && !self.are_kept(after, p, None, &self.histories[p].rotted)
    }

    /// Damages one segment of a broker's replica, whether that runs or not.
    pub fn rot_at_random(&mut self, n: usize, p: usize) {
        let image = self.image();
        let is_spared = self.topics[p].durability != Durability::Fsync
            || self.partition(p).replica(node_id(n)).is_none_or(|it| it.rebuild.is_some());
        let Some(d) = self.recorded_dir(&image, n, p).filter(|_| !is_spared) else { return };
        let disk = self.nodes[n].dirs[d].disk.clone();
        let Some(Manifest { open, .. }) = manifest(&disk, p) else { return };
        let mut sound = self.sound_segments((n, d), p, open.end);
        sound.retain(|it| {
            it.batches.last().is_some_and(|it| it.1.end_offset() > self.histories[p].trimmed)
        });
        let Some(Sound { path, mut bytes, batches }) = self.random.choice(sound) else { return };
        let (first, (last_place, last)) = (batches[0].1, batches[batches.len() - 1].clone());
        let (place, header) = self.random.choice(batches).unwrap();

        // Any other rot may be blamed on a whole segment, and so on records that are still to come.
        let is_sealed = last_place.end == bytes.len() && last.end_offset() <= open.base;
        let kind = if is_sealed { self.random.usize(..8) } else { 7 };
        let range = match is_sealed {
            true => first.base_offset..last.end_offset(),
            false => header.base_offset..header.end_offset(),
        };
        if !self.are_kept(&image, p, Some(n), std::slice::from_ref(&range)) {
            return;
        }
        let mut flip = |within: Range<usize>| {
            bytes[place.start + self.random.usize(within)] ^= 1 << self.random.u8(..8);
        };
        let what = match kind {
            0..3 => {
                flip(FIELDS[kind].1.clone());
                FIELDS[kind].0
            }
            3 => {
                let end = self.random.usize(place.start + HEADER_BYTES..=bytes.len());
                bytes[place.start..end].fill(0);
                "zeroed block"
            }
            4 => {
                bytes.truncate(self.random.usize(place));
                "short segment"
            }
            5 => "missing segment",
            _ => {
                flip(17..place.len());
                "rot under a CRC"
            }
        };
        match what {
            "missing segment" => disk.erase(&path),
            _ => disk.overwrite(&path, &bytes),
        }
        self.note(format_args!("n{n} d{d} p{p} rots in {path:?}, batch {header:?}"));
        self.count(what);
        let is_running = self.dir_scope(n, d).is_some();
        self.count(if is_running {
            "rot in a running replica"
        } else {
            "rot in a stopped replica"
        });
        self.histories[p].rotted.push(range);
    }

    /// Damages the batch at an offset, whatever other copies there are.
    pub fn rot_batch(&mut self, n: usize, p: usize, offset: Offset) {
        let d = self.recorded_dir(&self.image(), n, p).unwrap();
        for Sound { path, mut bytes, batches } in self.sound_segments((n, d), p, Offset(u64::MAX)) {
            if let Some((place, header)) = batches.iter().find(|it| it.1.base_offset == offset) {
                bytes[place.end - 1] ^= 1;
                self.nodes[n].dirs[d].disk.overwrite(&path, &bytes);
                return self.histories[p].rotted.push(offset..header.end_offset());
            }
        }
        panic!("n{n} has no sound batch at {offset}");
    }
}
