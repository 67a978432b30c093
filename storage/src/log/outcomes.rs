//! Which of a segment's records do not count as committed, and reads that say so.
//!
//! Invariant: a transactional record counts as committed only if the ledgers have seen every batch
//! from it up to its commit marker.

use std::ops::Range;
use std::sync::Arc;

use larch_protocol::batch::Outcome;
use larch_protocol::fetch_reply::AbortedTransaction;
use larch_protocol::{Offset, ProducerId};

use super::index::Index;
use super::ledger::{Fate, Stretch};
use super::lookup::with_index;
use super::manifest::Extent;
use super::segment::Segment;
use super::{Log, Patience, ReadError, ReadLimits, Slice};

impl Log {
    /// As [`Log::read_records`], with the aborted transactions among the batches. `limits` must end
    /// by the last stable offset. A record whose outcome lies in damage is refused as that damage.
    pub fn read_committed(
        &self,
        offset: Offset,
        mut limits: ReadLimits,
        patience: Patience,
    ) -> Result<Slice, ReadError> {
        let (wanted_end, mut may_retry) = (limits.end, true);
        loop {
            let mut slice = self.read_records(offset, limits, patience)?;
            let Some(region) = &slice.region else { return Ok(slice) };
            let hidden = match self.hidden_in(&region.segment, offset..slice.end, patience) {
                // Compaction has put another segment in the place of one.
                Err(ReadError::Changed) if std::mem::take(&mut may_retry) => continue,
                hidden => hidden?,
            };
            let stop = |stretch: &Stretch| match stretch.fate {
                Fate::Aborted => slice.end,
                // A client would go on dropping that producer's records to the end of the reply.
                Fate::Settled => stretch.end + 1,
                Fate::Unknown | Fate::Open => stretch.first,
            };
            match hidden.iter().filter(|it| stop(it) < slice.end).min_by_key(|it| stop(it)) {
                Some(it) if it.fate == Fate::Unknown && it.first <= offset => {
                    return Err(self.undecided(it));
                }
                Some(it) => limits.end = stop(it),
                None => {
                    let listed = |it: &Stretch| AbortedTransaction {
                        first: it.first,
                        producer: it.producer,
                    };
                    slice.aborted = hidden.iter().map(listed).collect();
                    slice.aborted.sort_unstable();
                    slice.more |= limits.end < wanted_end;
                    return Ok(slice);
                }
            }
        }
    }

    /// The stretches that reach into `offsets` of a segment, wherever they end.
    pub(super) fn hidden_in(
        &self,
        segment: &Arc<Segment>,
        offsets: Range<Offset>,
        patience: Patience,
    ) -> Result<Vec<Stretch>, ReadError> {
        if !segment.has_transactions() {
            return Ok(Vec::new());
        }
        // Asked first: a marker may be appended, and the segment rolled, during the look.
        let is_sealed = self.view.read().end.segment != segment.base;
        let (mut hidden, open, gap) = with_index(segment, patience, |index, extent| {
            let open = index.ledger.open.iter();
            let open = open.filter(|(_, it)| it.first < offsets.end && offsets.start < it.end);
            let open = Vec::from_iter(open.map(|(&producer, it)| (producer, it.first)));
            let last_gap = gaps(index, extent).pop().filter(|gap| gap.end == extent.end);
            (Vec::from_iter(index.ledger.hidden_in(offsets.clone())), open, last_gap)
        })?;
        match gap {
            _ if open.is_empty() => {}
            Some(gap) => hidden.extend(stretches(open, gap.start, Fate::Unknown)),
            None if is_sealed => {
                hidden.extend(outcomes_in(&self.segments_from(segment)?[1..], open, patience)?);
            }
            None => hidden.extend(outcomes_in(&[], open, patience)?),
        }
        Ok(hidden)
    }

    /// A segment that is still the log's, and those after it.
    pub(super) fn segments_from(
        &self,
        segment: &Arc<Segment>,
    ) -> Result<Vec<Arc<Segment>>, ReadError> {
        match self.view.read().segments_from(segment.base) {
            all @ [first, ..] if Arc::ptr_eq(first, segment) => Ok(all.to_vec()),
            _ => Err(ReadError::Changed),
        }
    }

    /// Why the records of a stretch that is not decided cannot be used.
    pub(super) fn undecided(&self, stretch: &Stretch) -> ReadError {
        let damage = self.damage().into_iter().find(|it| it.offsets.contains(&stretch.end));
        damage.map_or(ReadError::Changed, ReadError::Damaged)
    }
}

/// Follows transactions, each with its first offset, that are open where `segments` begin. Those
/// that commit are left out.
pub(super) fn outcomes_in(
    segments: &[Arc<Segment>],
    mut open: Vec<(ProducerId, Offset)>,
    patience: Patience,
) -> Result<Vec<Stretch>, ReadError> {
    let mut hidden = Vec::new();
    for segment in segments {
        if open.is_empty() {
            break;
        }
        if !segment.has_transactions() && segment.contents.read().extent.damage.is_empty() {
            continue;
        }
        let (gap, markers) = with_index(segment, patience, |index, extent| {
            let marker = |(id, _): &(ProducerId, _)| index.ledger.ended.get(id).map(|it| it.first);
            let markers = Vec::from_iter(open.iter().map(marker));
            (gaps(index, extent).first().map(|gap| gap.start), markers)
        })?;
        for (transaction, marker) in std::mem::take(&mut open).into_iter().zip(markers) {
            match (marker.filter(|&(at, _)| gap.is_none_or(|gap| at < gap)), gap) {
                (Some((_, Outcome::Commit)), _) => {}
                (Some((at, _)), _) => hidden.extend(stretches([transaction], at, Fate::Aborted)),
                (None, Some(gap)) => hidden.extend(stretches([transaction], gap, Fate::Unknown)),
                (None, None) => open.push(transaction),
            }
        }
    }
    hidden.extend(stretches(open, Offset(u64::MAX), Fate::Open));
    Ok(hidden)
}

fn stretches(
    open: impl IntoIterator<Item = (ProducerId, Offset)>,
    end: Offset,
    fate: Fate,
) -> impl Iterator<Item = Stretch> {
    open.into_iter().map(move |(producer, first)| Stretch { producer, first, end, fate })
}

/// The damage whose batches the index has never seen.
pub(super) fn gaps(index: &Index, extent: &Extent) -> Vec<Range<Offset>> {
    match extent.damage.is_empty() {
        true => Vec::new(),
        false => index.gaps(extent).into_iter().map(|gap| gap.offsets).collect(),
    }
}
