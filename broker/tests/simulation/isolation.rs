//! What has become of each transaction, and the invariants that a read-committed reader relies on.
//!
//! A transaction is committed once a high watermark has passed the record that a coordinator wrote
//! for its producer's wish to commit it. No marker, and no log's own account, has a say in that.

use std::collections::{BTreeMap, BTreeSet};

use larch_coordinator::transactions::Ending;
use larch_protocol::batch::{self, Admitted, Header, Marker, Outcome, ProducerStamp, Rules, admit};
use larch_protocol::compression::Codec;
use larch_protocol::fetch_reply::AbortedTransaction;
use larch_protocol::{ErrorCode, Offset};
use larch_storage::log::{Generation, Log};

use crate::clients::batch_id;
use crate::shard::{Grant, Question};
use crate::transact::IDS;
use crate::world::{World, node_index};

const ONLY_COMMITTED: &str = "no aborted or undecided record is read as committed";
const WHOLE: &str = "no committed transaction is lost or applied in part";

#[derive(Default)]
pub struct Outcomes {
    transactions: Vec<Transaction>,
    /// By batch id.
    owners: BTreeMap<i64, usize>,
    markers: BTreeMap<i64, Marker>,
}

#[derive(Debug, Default)]
struct Transaction {
    /// Each with its partition.
    batches: Vec<(usize, i64)>,
    /// The coordinators' batches that commit it.
    decisions: Vec<i64>,
    was_hidden: bool,
}

/// A read-committed reader that keeps up with one replica.
#[derive(Default)]
pub struct Tail {
    next: Offset,
    /// The log's start, generation and count of damaged ranges. It begins again when they change.
    shape: Option<(Offset, Generation, usize)>,
}

impl Outcomes {
    pub fn begin(&mut self) -> usize {
        self.transactions.push(Transaction::default());
        self.transactions.len() - 1
    }
}

/// Keeping the account.
impl World {
    pub fn transactional_batch(
        &mut self,
        transaction: usize,
        p: usize,
        records: usize,
        stamp: ProducerStamp,
    ) -> Admitted {
        let (id, builder) = self.new_records(records);
        self.outcomes.transactions[transaction].batches.push((p, id));
        self.outcomes.owners.insert(id, transaction);
        admit(builder.build_transactional(Codec::None, stamp), &Rules::ANY, id).unwrap()
    }

    pub fn marker_batch(&mut self, marker: Marker) -> Admitted {
        let id = self.schedule.number() as i64;
        self.outcomes.markers.insert(id, marker);
        marker.batch(id)
    }

    /// A coordinator that had a transaction open has answered, and writes `batch` next.
    pub fn note_decision(
        &mut self,
        asked: &Question,
        answer: Result<Grant, ErrorCode>,
        batch: i64,
    ) {
        match (asked, answer) {
            (&Question::End { outcome: Outcome::Commit, transaction, .. }, Ok(_)) => {
                self.outcomes.transactions[transaction].decisions.push(batch);
            }
            (Question::End { .. }, Err(_)) => {
                self.count("EndTxn refused within a later transaction")
            }
            _ => {}
        }
    }

    fn is_committed(&self, transaction: usize) -> bool {
        let history = &self.histories[self.coordinated.unwrap()];
        self.outcomes.transactions[transaction]
            .decisions
            .iter()
            .any(|&id| history.place(id).is_some())
    }

    /// A log may forget a trimmed marker. So no batch of its transaction arrives that late, and no
    /// copy of it once the producer has a later transaction open there.
    pub fn outlasts_its_marker(&self, p: usize, log: &Log, batch: &Admitted) -> bool {
        let (history, markers) = (&self.histories[p], &self.outcomes.markers);
        let marker = markers.get(&batch_id(batch));
        let serial = marker.map(|it| it.serial).or(batch.vouched_for);
        let Some((ProducerStamp { id, .. }, serial)) = batch.header().producer.zip(serial) else {
            return false;
        };
        let open = log.open_transaction(id);
        let copies = markers.iter().filter(|(_, it)| (it.producer, it.serial) == (id, serial));
        copies.filter_map(|(&id, _)| history.place(id)).any(|at| {
            at < history.trimmed && (marker.is_none() || open.is_some_and(|it| it.first > at))
        })
    }
}

/// The checks.
impl World {
    pub fn check_told(&mut self, transaction: usize, outcome: Outcome, ending: Ending) {
        assert!(
            self.is_committed(transaction) == (outcome == Outcome::Commit),
            "a producer is told the true outcome: {outcome:?} of transaction {transaction}"
        );
        self.count(match (outcome, ending) {
            (Outcome::Commit, Ending::SameEpoch) => "commit in the same epoch",
            (Outcome::Abort, Ending::SameEpoch) => "abort in the same epoch",
            (Outcome::Commit, _) => "commit with a new epoch",
            (Outcome::Abort, _) => "abort with a new epoch",
        });
    }

    /// Ends a step: reads all that has become stable on a replica that serves.
    pub fn read_on(&mut self, n: usize, p: usize) {
        if self.coordinated.is_none_or(|it| it == p) {
            return;
        }
        let Some(seat) = self.seat(n, p).filter(|it| it.serves()) else { return };
        let (log, start) = (seat.log.clone(), seat.log.positions().start);
        let shape = Some((start, log.durable_mark().generation, log.damage().len()));
        if seat.tail.shape != shape {
            seat.tail = Tail { next: start, shape };
        }
        let mut next = seat.tail.next;
        while let Some((end, _)) = self.read_committed((n, p), &log, next, usize::MAX) {
            next = end;
        }
        self.seat(n, p).unwrap().tail.next = next;
    }

    /// One fetch. Gives the offset after it, and the batches that the application gets.
    pub fn read_committed(
        &mut self,
        (n, p): (usize, usize),
        log: &Log,
        from: Offset,
        bytes_max: usize,
    ) -> Option<(Offset, Vec<i64>)> {
        let stable = Some(log.last_stable(log.committed())).filter(|&it| it > from)?;
        let (slice, bytes) = self.read_whole(log, Log::read_committed, from..stable, bytes_max)?;
        self.check_reading((n, p), from, &bytes);
        let mut shown = Vec::new();
        for (header, is_shown) in filter_as_a_client(&bytes, &slice.aborted) {
            let (id, at) = (header.base_timestamp, header.base_offset);
            shown.extend(is_shown.then_some(id));
            let Some(&transaction) = self.outcomes.owners.get(&id) else { continue };
            let broken = if is_shown { ONLY_COMMITTED } else { WHOLE };
            assert!(
                is_shown == self.is_committed(transaction),
                "{broken}: n{n} p{p} at {at}, of transaction {transaction}, with {:?}",
                slice.aborted
            );
            self.outcomes.transactions[transaction].was_hidden |= !is_shown;
            self.count(if is_shown { "committed batch read" } else { "aborted batch hidden" });
        }
        Some((slice.end, shown))
    }

    /// What keeps the transactions from being over, if anything does.
    pub fn unended(&mut self) -> Option<String> {
        let coordinated = self.coordinated?;
        if let Some(why) = self.unanswered() {
            return Some(why);
        }
        let leader = self.partition(coordinated).leader.map(node_index);
        let store = leader.and_then(|n| self.nodes[n].process.as_ref()?.shard.as_ref()?.store());
        if store.is_none_or(|it| it.entries().any(|(_, entry)| entry.phase.is_under_way())) {
            return Some(format!("every transaction ends: the coordinator has {store:?}"));
        }
        self.data_replicas().into_iter().find_map(|(n, p)| {
            let Some(log) = self.seat(n, p).map(|seat| seat.log.clone()) else {
                return Some(format!("n{n} has no p{p}"));
            };
            let (stable, open) = (log.last_stable(log.committed()), log.open_transactions());
            (stable < log.positions().end).then(|| {
                format!("the last stable offset reaches the end: n{n} p{p} at {stable}, {open:?}")
            })
        })
    }

    /// Reads every replica once more, after [`World::commit_everywhere`] has had its time.
    pub fn check_transactions(&mut self) {
        let all = 0..self.outcomes.transactions.len();
        let committed = Vec::from_iter(all.clone().filter(|&it| self.is_committed(it)));
        assert!(
            committed.ends_with(&Vec::from_iter(all.end - IDS..all.end)),
            "every transactional id commits again: of {all:?}, only {committed:?} have"
        );
        for (n, p) in self.data_replicas() {
            let log = self.seat(n, p).unwrap().log.clone();
            let (start, end) = (log.positions().start, log.positions().end);
            let (mut next, mut shown) = (start.max(self.histories[p].trimmed), BTreeSet::new());
            while next < end {
                let read = self.read_committed((n, p), &log, next, usize::MAX);
                let (after, more) = read.unwrap_or_else(|| panic!("{WHOLE}: n{n} p{p} at {next}"));
                next = after;
                shown.extend(more);
            }
            for it in committed.iter().map(|&it| &self.outcomes.transactions[it]) {
                let mut here = it.batches.iter().filter(|batch| batch.0 == p);
                let is_whole = here.all(|&(_, id)| shown.contains(&id) || self.is_trimmed(p, id));
                assert!(is_whole && !it.was_hidden, "{WHOLE}: n{n} p{p}, {it:?}");
            }
        }
    }

    fn data_replicas(&self) -> Vec<(usize, usize)> {
        let of = |p| self.partition(p).nodes().map(move |node| (node_index(node), p));
        (0..self.coordinated.unwrap()).flat_map(of).collect()
    }
}

/// The batches of records in a reply, each with whether the application gets it.
fn filter_as_a_client(bytes: &[u8], aborted: &[AbortedTransaction]) -> Vec<(Header, bool)> {
    let (mut ahead, mut dropping, mut all) = (aborted.to_vec(), BTreeSet::new(), Vec::new());
    for batch @ batch::Batch { header, .. } in batch::batches(bytes).map(Result::unwrap) {
        let begun = ahead.extract_if(.., |it| it.first < header.end_offset());
        dropping.extend(begun.map(|it| it.producer));
        if let Some(Marker { producer, outcome: Outcome::Abort, .. }) = Marker::of(&batch) {
            dropping.remove(&producer);
        } else if !header.is_control() {
            let is_dropped = header.transaction().is_some_and(|it| dropping.contains(&it.id));
            all.push((header, !is_dropped));
        }
    }
    all
}
