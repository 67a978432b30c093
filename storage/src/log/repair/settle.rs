//! What becomes of the transactions that are open where a range is given up.
//!
//! Invariant: no marker is lost without a settlement in its place. Otherwise the producer's next
//! marker would decide these records too, or none would ever come.

use larch_protocol::batch::Outcome;
use larch_protocol::{Offset, ProducerId};

use super::Repair;
use crate::log::ledger::Fate;
use crate::log::lookup::{Patience, with_index};
use crate::log::outcomes::{gaps, outcomes_in};
use crate::log::transactions::left_open;
use crate::log::{LogError, RewriteError};

impl Repair {
    /// The transactions that may have ended between the cursor and `end`. Each keeps the outcome
    /// that the index remembers, and is aborted if it remembers none.
    pub(super) fn endings(&self, end: Offset) -> Result<Vec<(ProducerId, Outcome)>, RewriteError> {
        let (log, source, at) = (&self.turn.0, &self.source, self.cursor);
        let (mut earlier, start) = {
            let view = log.view.read();
            (view.segments.clone(), view.start)
        };
        let (ledger, left) = self.draft.so_far();
        if ledger.entries() == 0 && !earlier.iter().any(|it| it.has_transactions()) {
            return Ok(Vec::new());
        }
        earlier.retain(|segment| segment.base < source.base);
        // Its repair may bring back records whose marker is given up here.
        let damage = earlier.iter().flat_map(|it| it.extent().damage).chain(left.to_vec());
        if let Some(first) = damage.map(|it| it.offsets).find(|it| it.end > start) {
            return Err(RewriteError::EarlierDamage(first.start.max(start)));
        }
        let mut open = left_open(&earlier).map_err(LogError::from)?;
        ledger.carry(&mut open);

        let (first_gap, unended) = with_index(source, Patience::Wait, |index, extent| {
            (gaps(index, extent).first().map(|gap| gap.start), index.ledger.open.clone())
        })?;
        if first_gap.is_some_and(|gap| gap < end) {
            return Ok(open.into_keys().map(|id| (id, Outcome::Abort)).collect());
        }
        let inherited = open.iter().filter(|(id, _)| !ledger.open.contains_key(id));
        let inherited = inherited.map(|(&id, begun)| (id, begun.first)).collect();
        let mut hidden = outcomes_in(&log.segments_from(source)?, inherited, Patience::Wait)?;
        hidden.extend(log.hidden_in(source, at..at, Patience::Wait)?);
        let ending = |id: ProducerId| match hidden.iter().find(|it| it.producer == id) {
            Some(it) if it.end < end && it.fate != Fate::Open => Some((id, Outcome::Abort)),
            Some(_) => None,
            None if ledger.open.contains_key(&id)
                && unended.get(&id).is_some_and(|begun| begun.first < at) =>
            {
                None
            }
            None => Some((id, Outcome::Commit)),
        };
        Ok(open.into_keys().filter_map(ending).collect())
    }
}
