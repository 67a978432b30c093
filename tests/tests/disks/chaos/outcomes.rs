//! What a history says of each transaction's outcome, and of the offsets that it carried.
//!
//! A commit that was asked for and never answered may have happened or not. Once any of its records
//! or its offset has been read as committed, it is held to the same rules as one that was answered.

use std::collections::BTreeMap;

use super::checker::Anomaly;
use super::history::{Event, Step, Transaction, Writer};

#[derive(Default)]
pub struct Outcomes {
    all: BTreeMap<Transaction, Known>,
    latest: BTreeMap<Writer, Transaction>,
    /// Each offset that a writer has read, and its latest transaction then.
    fetches: Vec<(Writer, Option<Transaction>, Transaction)>,
}

struct Known {
    writer: Writer,
    has_offset: bool,
    /// The last of its steps.
    step: Option<Step>,
    was_seen: bool,
}

impl Outcomes {
    pub fn take(&mut self, event: &Event) {
        match *event {
            Event::Began { transaction, writer } => {
                let known = Known { writer, has_offset: false, step: None, was_seen: false };
                self.all.insert(transaction, known);
                self.latest.insert(writer, transaction);
            }
            Event::Took(step, transaction) => {
                let known = self.all.get_mut(&transaction).expect("it has begun");
                (known.step, known.has_offset) =
                    (Some(step), known.has_offset || step == Step::Offset);
            }
            Event::Fetched { writer, offset } => {
                self.fetches.push((writer, offset, self.latest[&writer]));
                offset.inspect(|&transaction| self.see(transaction));
            }
            _ => {}
        }
    }

    /// Notes that something of a transaction was read as committed.
    pub fn see(&mut self, transaction: Transaction) {
        self.all.entry(transaction).and_modify(|known| known.was_seen = true);
    }

    /// Whether its writer has asked for a commit so far, and has not heard of an abort.
    pub fn may_be_committed(&self, transaction: Transaction) -> bool {
        matches!(self.all[&transaction].step, Some(Step::Committing | Step::Committed))
    }

    pub fn writer(&self, transaction: Transaction) -> Writer {
        self.all[&transaction].writer
    }

    pub fn is_committed(&self, transaction: Transaction) -> bool {
        let Known { step, was_seen, .. } = self.all[&transaction];
        step == Some(Step::Committed) || (step == Some(Step::Committing) && was_seen)
    }

    /// A writer reads its offset between two transactions, so it must be the last one committed.
    pub fn wrong_offsets(&self) -> impl Iterator<Item = Anomaly> {
        self.fetches.iter().filter_map(|&(writer, found, latest)| {
            let mut before = self.all.range(..=latest).rev();
            let owed = before.find(|&(&transaction, it)| {
                it.writer == writer && it.has_offset && self.is_committed(transaction)
            });
            let owed = owed.map(|(&transaction, _)| transaction);
            (found != owed).then_some(Anomaly::WrongOffset { writer, found, owed })
        })
    }
}
