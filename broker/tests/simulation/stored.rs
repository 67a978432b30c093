//! The batches that a replica holds, read from its files and not through its log.

use std::path::{Path, PathBuf};

use larch_protocol::Offset;
use larch_protocol::batch::{self, Header};
use larch_storage::disk::sim::SimDisk;
use larch_storage::log::{Generation, Log, ReplicaName};

use crate::check::History;
use crate::dirs::ROOT;
use crate::world::{partition_id, topic_name};

#[derive(Default)]
pub struct Stored {
    /// From the first segment that it had when it was last read whole.
    pub batches: Vec<Header>,
    /// How many of them are known to be the committed ones.
    pub agreed: usize,
    generation: Option<Generation>,
    /// Where reading goes on: in this segment, at this byte and this offset.
    segment: Offset,
    position: usize,
    end: Offset,
}

pub fn folder(p: usize) -> PathBuf {
    Path::new(ROOT).join(ReplicaName { id: partition_id(p), topic: topic_name(p) }.to_string())
}

/// A replica's segments, in order, each with its base offset.
pub fn segments(disk: &SimDisk, p: usize) -> Vec<(Offset, PathBuf)> {
    let base = |path: &Path| path.file_name()?.to_str()?.strip_suffix(".log")?.parse().ok();
    disk.files(folder(p))
        .into_iter()
        .filter_map(|path| Some((Offset(base(&path)?), path)))
        .collect()
}

/// The good batches at the start of `bytes`.
pub fn good_batches(bytes: &[u8]) -> impl Iterator<Item = Header> {
    batch::batches(bytes)
        .map_while(|it| it.ok().filter(|it| it.verify_crc().is_ok()).map(|it| it.header))
}

/// The good batch that begins at an offset, wherever in its segment that lies.
pub fn find_batch(disk: &SimDisk, p: usize, at: Offset) -> Option<Header> {
    let (_, path) = segments(disk, p).into_iter().rfind(|(base, _)| *base <= at)?;
    let (bytes, base) = (disk.contents(path)?, at.0.to_be_bytes());
    let places = bytes.windows(base.len()).enumerate().filter(|(_, window)| *window == base);
    places.filter_map(|(place, _)| good_batches(&bytes[place..]).next()).next()
}

impl Stored {
    /// Reads what is new in an open log. Where some replica has rotted, a log that has the
    /// committed batch's epoch there, or damage, is taken to hold that batch: readers check it.
    pub fn catch_up(&mut self, disk: &SimDisk, p: usize, log: &Log, history: &History) {
        let (positions, generation) = (log.positions(), Some(log.durable_mark().generation));
        if generation != self.generation || positions.start > self.end {
            let bases = segments(disk, p).into_iter().map(|(base, _)| base);
            let segment =
                bases.filter(|&base| base <= positions.start).max().unwrap_or(positions.start);
            *self = Stored { generation, segment, end: segment, ..Stored::default() };
        }
        if !history.rotted.is_empty() {
            return self.catch_up_among_rot(disk, p, log, history);
        }
        while self.end < positions.end {
            let path = folder(p).join(format!("{:020}.log", self.segment.0));
            let bytes = disk.contents(&path).unwrap_or_default();
            for header in good_batches(bytes.get(self.position..).unwrap_or_default()) {
                if header.base_offset == self.end && self.end < positions.end {
                    (self.position, self.end) =
                        (self.position + header.batch_bytes, header.end_offset());
                    self.batches.push(header);
                }
            }
            if self.end < positions.end {
                assert!(
                    self.segment < self.end,
                    "a log is whole: {path:?} lacks offset {}",
                    self.end
                );
                (self.segment, self.position) = (self.end, 0);
            }
        }
    }

    /// Repairs move batches within their files, so each is searched for.
    fn catch_up_among_rot(&mut self, disk: &SimDisk, p: usize, log: &Log, history: &History) {
        let positions = log.positions();
        while self.end < positions.end {
            let at = self.end;
            let excused = history.at(at).copied().filter(|committed| {
                history.rotted.iter().any(|range| range.contains(&at))
                    && (at < positions.start
                        || log.epoch_at(at) == committed.leader_epoch
                        || log.damage().iter().any(|it| it.offsets.contains(&at)))
            });
            let header = excused.or_else(|| find_batch(disk, p, at));
            let header =
                header.unwrap_or_else(|| panic!("a log is whole: {log:?} lacks offset {at}"));
            self.end = header.end_offset();
            self.batches.push(header);
        }
    }

    /// The batches that hold `offset` or later ones.
    pub fn from(&self, offset: Offset) -> &[Header] {
        &self.batches[self.batches.partition_point(|it| it.end_offset() <= offset)..]
    }

    /// The offset up to which it holds what was committed.
    pub fn agreed_end(&self) -> Offset {
        self.batches.get(self.agreed).map_or(self.end, |next| next.base_offset)
    }
}
