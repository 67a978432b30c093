//! The ways in which a segment is damaged behind its broker's back.

use std::fs::{self, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use larch_tests::Larch;
use larch_tests::raw::headers_in;

const BLOCK_BYTES: usize = 4096;

/// The first five flip one bit of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    Record,
    Crc,
    Length,
    BaseOffset,
    LeaderEpoch,
    /// The block that holds the batch's header, and so the end of the batch before it.
    ZeroedBlock,
    CutShort,
    DeletedSegment,
}

/// The whole batches that a [`Harm`] has touched.
#[derive(Clone, Debug)]
pub struct Harmed {
    pub offsets: Range<i64>,
    pub bytes: u64,
}

impl Harm {
    pub const ALL: [Harm; 8] = {
        use Harm::*;
        [Record, Crc, Length, BaseOffset, LeaderEpoch, ZeroedBlock, CutShort, DeletedSegment]
    };

    /// Strikes at the batch that holds `offset` in a topic's first partition.
    #[track_caller]
    pub fn inflict(self, node: &Larch, topic: &str, offset: i64) -> Harmed {
        self.inflict_among(&node.segments(topic, 0), offset)
    }

    #[track_caller]
    pub fn inflict_among(self, segments: &[PathBuf], offset: i64) -> Harmed {
        let path = segments.iter().rfind(|path| base_of(path) <= offset).unwrap();
        let (content, mut end) = (fs::read(path).unwrap(), 0);
        let batches = Vec::from_iter(headers_in(&content).into_iter().map(|it| {
            end += it.batch_bytes;
            (it.base_offset.to_wire()..it.end_offset().to_wire(), end - it.batch_bytes..end)
        }));
        let batch =
            &batches.iter().find(|it| it.0.contains(&offset)).expect("it holds the offset").1;

        let file = OpenOptions::new().write(true).open(path).unwrap();
        let flip = |at: usize| {
            file.write_all_at(&[content[at] ^ 1], at as u64).unwrap();
            at..at + 1
        };
        let touched = match self {
            Harm::BaseOffset => flip(batch.start + 7),
            Harm::Length => flip(batch.start + 10),
            Harm::LeaderEpoch => flip(batch.start + 15),
            Harm::Crc => flip(batch.start + 18),
            Harm::Record => flip(batch.end - 2),
            Harm::ZeroedBlock => {
                let start = batch.start / BLOCK_BYTES * BLOCK_BYTES;
                let block = start..content.len().min(start + BLOCK_BYTES);
                file.write_all_at(&vec![0; block.len()], start as u64).unwrap();
                block
            }
            Harm::CutShort => {
                file.set_len(batch.start as u64 + 100).unwrap();
                batch.start..content.len()
            }
            Harm::DeletedSegment => {
                fs::remove_file(path).unwrap();
                0..content.len()
            }
        };
        let hit = batches.iter().filter(|it| it.1.start < touched.end && touched.start < it.1.end);
        let (first, last) = (hit.clone().next().unwrap(), hit.clone().next_back().unwrap());
        Harmed { offsets: first.0.start..last.0.end, bytes: (last.1.end - first.1.start) as u64 }
    }
}

/// A segment's first offset.
pub fn base_of(segment: &Path) -> i64 {
    segment.file_stem().unwrap().to_str().unwrap().parse().unwrap()
}
