//! A log's open transactions, and its last stable offset.
//!
//! Invariant: it describes exactly the batches before the log's end. Where batches are taken back,
//! lost or regained, it is worked out again from the segments' ledgers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use larch_protocol::{Offset, ProducerEpoch, ProducerId, TxnSerial};
use serde::{Deserialize, Serialize};

use super::ledger::Begun;
use super::producers::Producers;
use super::segment::Segment;
use super::{Log, LogError, View};
use crate::StorageError;

/// With more markers above the high watermark, the oldest two count as the later one.
const ENDING_MAX: usize = 1024;

/// A transaction that has records in a log, and no marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenTransaction {
    /// Whose it is.
    pub producer: ProducerId,
    /// The epoch of its batches.
    pub epoch: ProducerEpoch,
    /// Its first offset that this log has seen. That may lie before the log's start.
    pub first: Offset,
    /// The broker's clock when this log learned that it is open.
    pub since_ms: i64,
    /// That of the producer's last marker, or 0.
    pub last_serial: TxnSerial,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Transactions {
    open: BTreeMap<ProducerId, OpenTransaction>,
    /// Their first offsets.
    firsts: BTreeSet<Offset>,
    /// The first offset and the marker of those whose marker may not be committed. Both rise: one
    /// that lies within a later one is left out.
    ending: VecDeque<(Offset, Offset)>,
    /// No marker lies at or after this.
    markers_end: Offset,
    /// The manifest's count of revisions when the ledgers were last consulted.
    pub revisions: u32,
}

impl Transactions {
    pub fn get(&self, id: ProducerId) -> Option<OpenTransaction> {
        self.open.get(&id).copied()
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    /// Notes a batch, as the transaction that it would open.
    pub fn extend(&mut self, new: OpenTransaction) {
        let open = self.open.entry(new.producer).or_insert_with(|| {
            self.firsts.insert(new.first);
            new
        });
        open.epoch = new.epoch;
    }

    pub fn end(&mut self, id: ProducerId, marker: Offset) {
        self.markers_end = marker + 1;
        let Some(OpenTransaction { first, .. }) = self.open.remove(&id) else { return };
        self.firsts.remove(&first);
        self.ending.truncate(self.ending.partition_point(|&(known, _)| known < first));
        self.ending.push_back((first, marker));
        if self.ending.len() > ENDING_MAX {
            self.ending[1].0 = self.ending[0].0;
            self.ending.pop_front();
        }
    }

    pub fn commit(&mut self, high_watermark: Offset) {
        while self.ending.pop_front_if(|&mut (_, marker)| marker < high_watermark).is_some() {}
    }

    /// Forgets what began at or after `end`. Returns whether a marker may lie there, whose
    /// transaction [`Transactions::review`] must then open again.
    pub fn truncate(&mut self, end: Offset) -> bool {
        self.open.retain(|_, open| open.first < end);
        self.firsts.retain(|&first| first < end);
        self.ending.retain(|&(first, _)| first < end);
        self.ending.iter_mut().for_each(|(_, marker)| *marker = Offset(end.0 - 1).min(*marker));
        self.markers_end > end
    }

    /// Takes the open transactions from the ledgers of a whole log. One with no record from `start`
    /// on is forgotten, since its marker may have been lost and trimmed.
    pub fn review(
        &mut self,
        segments: &[Arc<Segment>],
        start: Offset,
        producers: &Producers,
        now_ms: i64,
    ) -> Result<(), StorageError> {
        let found = left_open(segments)?;
        let before = std::mem::take(&mut self.open);
        self.firsts.clear();
        self.markers_end = segments.last().map_or(start, |last| last.end());
        for (producer, Begun { first, end, epoch }) in found {
            // The producer may remember a marker where a ledger has a gap.
            let (floor, last_serial) = producers.after_last_marker(producer);
            if end <= floor.max(start) {
                continue;
            }
            let known = before.get(&producer);
            let is_exact = |known: &Offset| *known >= floor && (first < floor || *known < start);
            let first = known.map(|it| it.first).filter(is_exact).unwrap_or(first.max(floor));
            let since_ms = known.map_or(now_ms, |it| it.since_ms);
            self.extend(OpenTransaction { producer, epoch, first, since_ms, last_serial });
        }
        Ok(())
    }
}

/// The transactions that are open at the end of `segments`.
pub(super) fn left_open(
    segments: &[Arc<Segment>],
) -> Result<BTreeMap<ProducerId, Begun>, StorageError> {
    let mut open = BTreeMap::new();
    for segment in segments.iter().filter(|segment| segment.has_transactions()) {
        segment.with_index(|index, _| index.ledger.clone())?.carry(&mut open);
    }
    Ok(open)
}

impl View {
    pub(super) fn last_stable(&self, high_watermark: Offset) -> Offset {
        let Transactions { firsts, ending, .. } = &self.transactions;
        let ending = ending.get(ending.partition_point(|&(_, marker)| marker < high_watermark));
        let unstable = firsts.first().into_iter().chain(ending.map(|(first, _)| first));
        unstable.fold(high_watermark, |stable, &first| stable.min(first.max(self.start)))
    }
}

impl Log {
    /// Every transaction with a record before this has its marker below `high_watermark`. Never
    /// waits for the disk.
    pub fn last_stable(&self, high_watermark: Offset) -> Offset {
        self.view.read().last_stable(high_watermark)
    }

    /// A producer's transaction, if it has records here and no marker. Never waits for the disk.
    pub fn open_transaction(&self, id: ProducerId) -> Option<OpenTransaction> {
        self.view.read().transactions.get(id)
    }

    /// All of them, by producer id. Never waits for the disk.
    pub fn open_transactions(&self) -> Vec<OpenTransaction> {
        self.view.read().transactions.open.values().copied().collect()
    }

    /// Follows a revision that the manifest has counted. The caller holds `keeper`.
    pub(super) fn review_transactions(&self, now_ms: i64) -> Result<(), LogError> {
        let producers = self.writer.lock();
        let (mut transactions, segments, start) = {
            let view = self.view.read();
            let revisions = view.history.revisions;
            let transactions = Transactions { revisions, ..view.transactions.clone() };
            (transactions, view.segments.clone(), view.start)
        };
        transactions.review(&segments, start, &producers, now_ms).map_err(|it| self.fail(it))?;
        self.view.write().transactions = transactions;
        self.location.unsaved.store(true, SeqCst);
        Ok(())
    }
}
