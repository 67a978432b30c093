//! Where a segment may rot, and how.
//!
//! Rot keeps below a replica's durable mark. Above it, rot passes for a torn tail, and Larch
//! promises nothing if the other copies are then away.

use std::fmt;
use std::fs::{self, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use larch_protocol::batch::HEADER_BYTES;
use larch_tests::Run;
use larch_tests::raw::headers_in;
use larch_tests::tools::larch_broker;
use serde_json::Value;

use super::faults::Scene;
use super::machines::Replica;
use crate::faultfs::FaultFs;

/// Half of the rot is in so many of the newest segments, where half of the reads are.
const RECENT_SEGMENTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rot {
    FlippedBit,
    ZeroedBlock,
    ShortFile,
    MissingFile,
}

impl Rot {
    /// Whether it would keep to the bytes that may rot.
    pub fn fits(self, spot: &Spot) -> bool {
        spot.is_whole_file || matches!(self, Rot::FlippedBit | Rot::ZeroedBlock)
    }

    /// Cutting a file changes the pages that `sendfile` has queued, which no failing disk does.
    pub fn suits_a_running_broker(self) -> bool {
        self != Rot::ShortFile
    }

    /// While its broker runs, the cache keeps the good bytes, as it would on a real disk.
    pub fn apply(
        self,
        disk: &FaultFs,
        spot: &Spot,
        is_down: bool,
        dice: &mut Rng,
    ) -> io::Result<()> {
        let backing = disk.backing(&spot.path);
        let open = || OpenOptions::new().write(true).open(&backing);
        let write = |position, bytes: Vec<u8>| match is_down {
            true => open()?.write_all_at(&bytes, position),
            false => disk.rot_beneath_cache(&spot.path, position, bytes),
        };
        match self {
            Rot::FlippedBit => write(spot.position, vec![spot.byte ^ (1 << dice.u8(..8))]),
            Rot::ZeroedBlock => {
                let block = spot.block(if dice.bool() { 512 } else { 4096 });
                write(block.start, vec![0; (block.end - block.start) as usize])
            }
            Rot::ShortFile => open()?.set_len(spot.position),
            Rot::MissingFile => fs::remove_file(&backing),
        }?;
        disk.drop_cache();
        Ok(())
    }
}

/// A byte of a segment.
pub struct Spot {
    /// Below the disk's mount point.
    pub path: String,
    position: u64,
    byte: u8,
    /// How much of the file may rot.
    open_to_rot: u64,
    /// Whether that is all of it, and it takes no more appends.
    is_whole_file: bool,
}

impl Spot {
    /// Half of the spots are in a batch's header.
    pub fn choose(scene: &mut Scene<'_>, replica: Replica) -> Option<Spot> {
        let (disk, dice) = (scene.machines.disk(replica.disk), &mut *scene.dice);
        let limit = marked_end(disk, replica)?.min(scene.safe[replica.partition]);
        let segments = scene.machines.segments(replica);
        let count = segments.partition_point(|(base, _)| *base < limit);
        let oldest = if dice.bool() { 0 } else { count.saturating_sub(RECENT_SEGMENTS) };
        let index = dice.choice(oldest..count)?;
        let path = segments[index].1.clone();

        let (bytes, mut batches, mut end) = (disk.on_device(&path).ok()?, Vec::new(), 0);
        for header in headers_in(&bytes).iter().take_while(|it| it.end_offset().to_wire() <= limit)
        {
            batches.push(end..end + header.batch_bytes);
            end += header.batch_bytes;
        }
        let batch = dice.choice(batches)?;
        let reach = if dice.bool() { HEADER_BYTES } else { batch.len() };
        let position = batch.start + dice.usize(..reach);
        Some(Spot {
            path,
            position: position as u64,
            byte: bytes[position],
            open_to_rot: end as u64,
            is_whole_file: segments.get(index + 1).is_some_and(|(next, _)| *next <= limit),
        })
    }

    /// As much of the block of `bytes` around it as may rot.
    pub fn block(&self, bytes: u64) -> Range<u64> {
        let start = self.position / bytes * bytes;
        start..self.open_to_rot.min(start + bytes)
    }
}

impl fmt::Display for Spot {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(to, "byte {} of {}", self.position, self.path)
    }
}

/// The offset below which recovery takes a replica's records for durable. The newer file of each
/// pair may not have been synced, so the older counts.
fn marked_end(disk: &FaultFs, replica: Replica) -> Option<i64> {
    let older = |name: &str| {
        let [a, b] = [0, 1].map(|slot| {
            let file = disk.backing(format!("{name}.{slot}"));
            let dumped = larch_broker().args(["dump", "--json"]).arg(file).run();
            Some(serde_json::from_slice::<Value>(&dumped.stdout).ok()?.get("contents")?.clone())
        });
        Some(std::cmp::min_by_key(a?, b?, |slot| slot["sequence"].as_u64())["value"].clone())
    };
    let (manifest, marks) = (older(&format!("{}/manifest", replica.folder()))?, older("marks")?);
    let noted = marks.as_array()?.iter().find(|pair| pair[0] == manifest["replica"]["id"]);
    let mark = noted.map(|pair| &pair[1]["mark"]);
    let mark = mark.filter(|mark| mark["generation"] == manifest["generation"]);
    mark.and_then(|mark| mark["offset"].as_i64()).max(manifest["open"]["end"].as_i64())
}
