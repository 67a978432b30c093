//! Judges a history. It knows nothing of the cluster or its faults, and does no I/O.
//!
//! A record that was sent and never acknowledged may be in the log or not. Once anyone has read it,
//! it is held to the same rules as an acknowledged one. A transaction's records are held to them
//! if it has committed, and are otherwise hidden from whoever reads committed records.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::history::{Digest, Event, Number, Reader, Transaction, Writer};
use super::outcomes::Outcomes;

/// A partition, and an offset in it.
pub type Place = (usize, i64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Anomaly {
    /// It was acknowledged, read or committed, and the last reader did not find it.
    Lost(Number),
    /// It was acknowledged or read at two places.
    Repeated(Number, [Place; 2]),
    /// It lies behind a record that its producer sent after it.
    Reordered { number: Number, behind: Number },
    /// It was read with other contents, or from another partition, than it was sent with.
    Changed(Number, Place),
    /// What was read there had not been sent.
    NeverSent(Place),
    /// Two records were acknowledged or read at one place.
    Disputed(Place, [Number; 2]),
    /// A reader passed over the record at this place.
    Skipped(Reader, Place),
    /// A reader was given this place although it was past it.
    WentBack(Reader, Place),
    /// It was read as committed before its writer had asked for a commit, or after an abort.
    ReadUncommitted(Reader, Number),
    /// It was read as committed, and its writer was then told of an abort.
    AbortedAfterAll(Number),
    /// A group's offset is not that of its writer's last committed transaction.
    WrongOffset { writer: Writer, found: Option<Transaction>, owed: Option<Transaction> },
    /// A client gave up.
    Failed(Box<str>),
}

/// Everything that is wrong with a history.
pub fn check(history: &[Event]) -> Vec<Anomaly> {
    let mut checker = Checker::default();
    history.iter().for_each(|event| checker.take(event));
    checker.finish()
}

#[derive(Default)]
struct Checker {
    sent: HashMap<Number, (usize, Digest)>,
    transactions: BTreeMap<Number, Transaction>,
    outcomes: Outcomes,
    /// The records that the last reader must find.
    owed: BTreeSet<Number>,
    found_at_last: BTreeSet<Number>,
    /// The first word on each place and on each record.
    log: BTreeMap<Place, Number>,
    places: HashMap<Number, Place>,
    /// The offset that each reader is to get next from each partition.
    positions: HashMap<(Reader, usize), i64>,
    /// Offsets that a reader passed over. That is wrong if anyone finds a record there.
    gaps: Vec<(Reader, Place, Place)>,
    anomalies: Vec<Anomaly>,
}

impl Checker {
    fn take(&mut self, event: &Event) {
        match *event {
            Event::Sent { partition, number, digest, transaction } => {
                self.transactions.extend(transaction.map(|it| (number, it)));
                self.sent.insert(number, (partition, digest));
            }
            Event::Acked { partition, number, offset } => {
                self.owed.insert(number);
                if let Some(offset) = offset {
                    self.locate(number, (partition, offset));
                }
            }
            Event::Seek { reader, partition, offset } => {
                self.positions.insert((reader, partition), offset);
            }
            Event::Read { reader, partition, offset, number, digest } => {
                self.advance(reader, (partition, offset));
                self.read(reader, (partition, offset), number, digest);
            }
            Event::Began { .. } | Event::Took(..) | Event::Fetched { .. } => {
                self.outcomes.take(event)
            }
            Event::Failed(ref why) => self.anomalies.push(Anomaly::Failed(why.clone())),
        }
    }

    fn advance(&mut self, reader: Reader, place @ (partition, offset): Place) {
        let expected = self.positions.insert((reader, partition), offset + 1).unwrap_or(0);
        if offset < expected {
            self.anomalies.push(Anomaly::WentBack(reader, place));
        } else if offset > expected {
            self.gaps.push((reader, (partition, expected), place));
        }
    }

    fn read(&mut self, reader: Reader, place: Place, number: Number, digest: Digest) {
        let Some(&sent) = self.sent.get(&number) else {
            return self.anomalies.push(Anomaly::NeverSent(place));
        };
        if sent != (place.0, digest) {
            self.anomalies.push(Anomaly::Changed(number, place));
        }
        self.locate(number, place);
        match self.transactions.get(&number) {
            Some(_) if !reader.reads_committed() => return,
            Some(&it) if !self.outcomes.may_be_committed(it) => {
                return self.anomalies.push(Anomaly::ReadUncommitted(reader, number));
            }
            Some(&it) => self.outcomes.see(it),
            None => {}
        }
        self.owed.insert(number);
        if reader == Reader::Last {
            self.found_at_last.insert(number);
        }
    }

    fn locate(&mut self, number: Number, place: Place) {
        let first = *self.places.entry(number).or_insert(place);
        if first != place {
            self.anomalies.push(Anomaly::Repeated(number, [first, place]));
        }
        let first = *self.log.entry(place).or_insert(number);
        if first != number {
            self.anomalies.push(Anomaly::Disputed(place, [first, number]));
        }
    }

    fn finish(self) -> Vec<Anomaly> {
        let Checker { transactions, outcomes, mut owed, found_at_last, log, gaps, .. } = self;
        let mut anomalies = self.anomalies;
        for (&number, &transaction) in &transactions {
            if outcomes.is_committed(transaction) {
                owed.insert(number);
            } else if owed.remove(&number) {
                anomalies.push(Anomaly::AbortedAfterAll(number));
            }
        }
        anomalies.extend(owed.difference(&found_at_last).map(|&number| Anomaly::Lost(number)));
        anomalies.extend(outcomes.wrong_offsets());

        let mut last = HashMap::new();
        for (&(partition, _), &number) in &log {
            let writer = transactions.get(&number).map(|&it| outcomes.writer(it));
            let behind = last.insert((partition, writer), number).filter(|&it| it > number);
            anomalies.extend(behind.map(|behind| Anomaly::Reordered { number, behind }));
        }
        let is_hidden = |it| transactions.get(it).is_some_and(|&it| !outcomes.is_committed(it));
        for (reader, from, to) in gaps {
            let passed =
                log.range(from..to).find(|(_, it)| !(reader.reads_committed() && is_hidden(*it)));
            anomalies.extend(passed.map(|(&place, _)| Anomaly::Skipped(reader, place)));
        }
        anomalies
    }
}

mod tests {
    use super::super::history::{Reader, parse};
    use super::Anomaly::{self, *};

    /// Records 0, 1 and 2 go to partition 0, and record 3 to partition 1.
    const SENT: &str = "sent 0 0 100, sent 0 1 101, sent 0 2 102, sent 1 3 103";
    const ACKED: &str = "acked 0 0 0, acked 0 1 1";
    const FOUND: &str = "read last 0 0 0 100, read last 0 1 1 101";

    /// Transaction 10 has record 11 in partition 0, record 12 in partition 1, and an offset.
    const WRITTEN: &str = "began 10 0, sent 0 11 111 10, sent 1 12 112 10, offset 10";
    const COMMITTED: &str = "committing 10, committed 10";
    const HALF: &str = "read last 0 0 11 111";
    const WHOLE: &str = "read last 0 0 11 111, read last 1 0 12 112";

    fn check(parts: &[&str]) -> Vec<Anomaly> {
        let lines = format!("{SENT},{}", parts.join(",")).replace(',', "\n");
        super::check(&Vec::from_iter(parse(&lines)))
    }

    #[test]
    fn a_good_history_passes_whether_or_not_it_keeps_what_was_never_acknowledged() {
        let reads = "read tail 0 0 0 100, seek tls 0 1, read tls 0 1 1 101, seek tls 0 0";
        assert_eq!(check(&[ACKED, reads, "read tls 0 0 0 100", FOUND]), []);
        assert_eq!(check(&[ACKED, FOUND, "read last 1 0 3 103, read last 0 2 2 102"]), []);
    }

    #[test]
    fn an_acknowledged_record_that_is_gone_is_lost() {
        assert_eq!(check(&[ACKED, "read last 0 0 0 100"]), [Lost(1)]);
        assert_eq!(check(&[ACKED, "acked 0 2", FOUND]), [Lost(2)]);
        assert_eq!(check(&[ACKED, "read tail 0 0 0 100"]), [Lost(0), Lost(1)]);
        let hole = check(&[ACKED, "read last 0 1 1 101"]);
        assert_eq!(hole, [Lost(0), Skipped(Reader::Last, (0, 0))]);
    }

    #[test]
    fn a_record_that_was_only_read_and_is_gone_is_lost() {
        assert_eq!(check(&[ACKED, "read tail 1 0 3 103", FOUND]), [Lost(3)]);
    }

    #[test]
    fn a_record_at_two_offsets_is_repeated() {
        let twice = check(&[ACKED, FOUND, "read last 0 2 1 101"]);
        assert_eq!(twice, [Repeated(1, [(0, 1), (0, 2)])]);
        let moved = check(&["acked 1 3 5, read last 1 0 3 103"]);
        assert_eq!(moved, [Repeated(3, [(1, 5), (1, 0)])]);
    }

    #[test]
    fn records_that_swap_places_are_reordered_even_if_all_agree() {
        let swapped = "acked 0 0 1, acked 0 1 0, read last 0 0 1 101, read last 0 1 0 100";
        assert_eq!(check(&[swapped]), [Reordered { number: 0, behind: 1 }]);
    }

    #[test]
    fn a_record_with_other_contents_or_in_another_partition_is_changed() {
        assert_eq!(check(&[ACKED, "read tail 0 0 0 999", FOUND]), [Changed(0, (0, 0))]);
        assert_eq!(check(&[ACKED, FOUND, "read last 1 0 2 102"]), [Changed(2, (1, 0))]);
    }

    #[test]
    fn a_record_that_nobody_had_sent_is_found_out() {
        assert_eq!(check(&[ACKED, FOUND, "read last 0 2 -1 100"]), [NeverSent((0, 2))]);
        assert_eq!(check(&["read tail 1 0 4 104, sent 1 4 104"]), [NeverSent((1, 0))]);
    }

    #[test]
    fn two_records_at_one_offset_are_a_dispute() {
        let reads = check(&["read tail 0 0 0 100, read last 0 0 1 101"]);
        assert_eq!(reads, [Disputed((0, 0), [0, 1]), Lost(0)]);
        let acknowledgements = check(&[ACKED, "acked 0 2 1", FOUND]);
        assert_eq!(acknowledgements, [Disputed((0, 1), [1, 2]), Lost(2)]);
    }

    #[test]
    fn a_reader_that_skips_or_goes_back_without_a_seek_is_found_out() {
        let skips = check(&["read tail 0 1 1 101", ACKED, FOUND]);
        assert_eq!(skips, [Skipped(Reader::Tail, (0, 0))]);
        let repeats = check(&[ACKED, "read tail 0 0 0 100, read tail 0 0 0 100", FOUND]);
        assert_eq!(repeats, [WentBack(Reader::Tail, (0, 0))]);
    }

    #[test]
    fn an_error_that_reaches_the_application_counts() {
        let failed = check(&[ACKED, "failed tail t _BAD_MSG", FOUND]);
        assert_eq!(failed, [Failed("tail t _BAD_MSG".into())]);
    }

    #[test]
    fn a_transaction_passes_whole_if_it_may_have_committed_and_unseen_if_it_may_have_aborted() {
        for asked in ["committing 10", COMMITTED] {
            assert_eq!(check(&[WRITTEN, asked, "fetched 0 10", WHOLE]), []);
        }
        let passed_over = "read plain 0 0 11 111, acked 0 0 2, read last 0 2 0 100";
        for ending in ["offset 10", "aborted 10", "committing 10", "committing 10, aborted 10"] {
            assert_eq!(check(&[WRITTEN, ending, "fetched 0 -1001", passed_over]), []);
        }
    }

    #[test]
    fn an_open_or_aborted_record_that_is_read_as_committed_is_found_out() {
        let early = check(&[WRITTEN, "read tail 0 0 11 111", COMMITTED, WHOLE]);
        assert_eq!(early, [ReadUncommitted(Reader::Tail, 11)]);
        assert_eq!(check(&[WRITTEN, "aborted 10", HALF]), [ReadUncommitted(Reader::Last, 11)]);
        let undone = check(&[WRITTEN, "committing 10, read tls 0 0 11 111, aborted 10"]);
        assert_eq!(undone, [AbortedAfterAll(11)]);
    }

    #[test]
    fn a_committed_transaction_that_is_gone_in_whole_or_in_part_is_lost() {
        assert_eq!(check(&[WRITTEN, COMMITTED]), [Lost(11), Lost(12)]);
        assert_eq!(check(&[WRITTEN, COMMITTED, HALF]), [Lost(12)]);
    }

    #[test]
    fn a_commit_that_was_never_answered_must_be_all_or_nothing() {
        assert_eq!(check(&[WRITTEN, "committing 10", HALF]), [Lost(12)]);
        assert_eq!(check(&[WRITTEN, "committing 10, fetched 0 10"]), [Lost(11), Lost(12)]);
        let no_offset = check(&[WRITTEN, "committing 10, fetched 0 -1001", WHOLE]);
        assert_eq!(no_offset, [WrongOffset { writer: 0, found: None, owed: Some(10) }]);
    }

    #[test]
    fn an_offset_must_be_that_of_the_last_transaction_that_committed_one() {
        let wrong = |found, owed| [WrongOffset { writer: 0, found, owed }];
        assert_eq!(check(&[WRITTEN, "aborted 10, fetched 0 10"]), wrong(Some(10), None));
        assert_eq!(check(&[WRITTEN, COMMITTED, "fetched 0 -1001", WHOLE]), wrong(None, Some(10)));
        let next = |steps| check(&[WRITTEN, COMMITTED, WHOLE, "began 20 0", steps]);
        assert_eq!(next("committing 20, committed 20, fetched 0 10"), []);
        assert_eq!(next("offset 20, aborted 20, fetched 0 10"), []);
        assert_eq!(next("offset 20, committed 20, fetched 0 10"), wrong(Some(10), Some(20)));
    }

    #[test]
    fn a_reader_may_pass_over_no_committed_record_and_the_plain_one_over_none() {
        let later = "acked 0 0 2, read last 0 2 0 100";
        let skips = check(&[WRITTEN, COMMITTED, "read tail 0 2 0 100", WHOLE, later]);
        assert_eq!(skips, [Skipped(Reader::Tail, (0, 0))]);
        let twice = "read plain 0 0 11 111, seek plain 0 0, read plain 0 2 0 100";
        assert_eq!(check(&[WRITTEN, "aborted 10", twice, later]), [Skipped(Reader::Plain, (0, 0))]);
    }

    #[test]
    fn a_committed_record_is_stored_once_and_in_its_writers_order() {
        let twice = check(&[WRITTEN, COMMITTED, WHOLE, "read last 1 1 12 112"]);
        assert_eq!(twice, [Repeated(12, [(1, 0), (1, 1)])]);
        let swapped = "read last 0 0 13 113, read last 0 1 11 111, read last 1 0 12 112";
        let anomalies = check(&[WRITTEN, "sent 0 13 113 10", COMMITTED, swapped]);
        assert_eq!(anomalies, [Reordered { number: 11, behind: 13 }]);
    }
}
