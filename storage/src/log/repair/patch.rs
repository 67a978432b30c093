//! What one replica gives another for its damage, and how that is checked.
//!
//! Replicas roll and compact at different places, so a range is asked for by offset. Only
//! committed batches are given, and only committed offsets are asked for: there replicas agree.

use std::ops::Range;

use larch_protocol::batch::Header;
use larch_protocol::{LeaderEpoch, Offset};

use crate::log::follow::check;
use crate::log::verify::Run;
use crate::log::{CopyError, Log, ReadError, Standing};

/// What a replica has of a range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gift {
    /// Its first good batches there, end to end. It may have more after them.
    Batches(Vec<u8>),
    /// No good batch.
    Nothing,
    /// Only batches that it does not know to be committed.
    NotYet,
}

/// At least one checked batch, for some of a damaged range.
#[derive(Clone, Debug)]
pub struct Patch {
    pub(super) headers: Vec<Header>,
    pub(super) bytes: Vec<u8>,
}

impl Patch {
    /// The offsets that it stands for.
    pub fn offsets(&self) -> Range<Offset> {
        self.headers[0].base_offset..self.headers[self.headers.len() - 1].end_offset()
    }

    /// Its length.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }
}

impl Log {
    /// Reads and checks about a mebibyte of `wanted`, for another replica.
    pub fn donate(&self, wanted: Range<Offset>) -> Result<Gift, ReadError> {
        let Standing { start, committed, end, .. } = self.standing();
        let (from, until) = (wanted.start.max(start), wanted.end.min(committed));
        let segments = self.view.read().segments_past(from).to_vec();
        for segment in segments.iter().take_while(|it| it.base.max(from) < until) {
            let Some(run) = Run::read_from(segment, from..until)? else { continue };
            let given = run.batches().filter(|batch| {
                let (base, end) = (batch.header.base_offset, batch.header.end_offset());
                from < end && base < until && end <= committed
            });
            let bytes = Vec::from_iter(given.map(|batch| batch.bytes())).concat();
            if !bytes.is_empty() {
                return Ok(Gift::Batches(bytes));
            }
        }
        Ok(if from.max(committed) < wanted.end.min(end) { Gift::NotYet } else { Gift::Nothing })
    }

    /// Checks a gift's CRCs, its offsets, and its leader epochs against this log's. Never waits for
    /// the disk.
    pub fn check_patch(&self, wanted: Range<Offset>, bytes: &[u8]) -> Result<Patch, CopyError> {
        let epochs = self.epochs();
        // Damage may have hidden where an epoch begins, but then only until the next good batch.
        let newest = epochs.epoch_at(wanted.end).unwrap_or(LeaderEpoch(0));
        let (headers, flaw) = check(bytes, newest, wanted.start);
        flaw.map_or(Ok(()), Err)?;
        let (mut patch, mut rest) = (Patch { headers: Vec::new(), bytes: Vec::new() }, bytes);
        for header in headers {
            let own = rest.split_off(..header.batch_bytes).expect("it was parsed from these");
            let (base, end) = (header.base_offset, header.end_offset());
            let within = base.max(wanted.start)..end.min(wanted.end);
            if header.leader_epoch < epochs.epoch_at(within.start) {
                return Err(CopyError::Epoch(base));
            }
            if within == (base..end) {
                patch.headers.push(header);
                patch.bytes.extend_from_slice(own);
            } else if header.record_count == 0 && !within.is_empty() {
                // The giver has compacted away a run that reaches past the range.
                let (header, filler) = Header::filler(within, header.leader_epoch);
                patch.headers.push(header);
                patch.bytes.extend_from_slice(&filler);
            } else {
                return Err(CopyError::Misplaced { found: base, expected: wanted.start });
            }
        }
        match patch.headers.is_empty() {
            true => Err(CopyError::Misplaced { found: wanted.end, expected: wanted.start }),
            false => Ok(patch),
        }
    }
}
