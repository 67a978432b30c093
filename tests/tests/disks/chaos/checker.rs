//! Judges a history. It knows nothing of the cluster or its faults, and does no I/O.
//!
//! A record that was sent and never acknowledged may be in the log or not. Once anyone has read it,
//! it is held to the same rules as an acknowledged one.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::history::{Digest, Event, Number, Reader};

/// A partition, and an offset in it.
pub type Place = (usize, i64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Anomaly {
    /// It was acknowledged or read, and the last reader did not find it.
    Lost(Number),
    /// It was acknowledged or read at two places.
    Repeated(Number, [Place; 2]),
    /// It lies behind a record that was sent after it.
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
            Event::Sent { partition, number, digest } => {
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
        match reader {
            Reader::Last => self.found_at_last.insert(number),
            _ => self.owed.insert(number),
        };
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
        let Checker { owed, found_at_last, log, gaps, mut anomalies, .. } = self;
        anomalies.extend(owed.difference(&found_at_last).map(|&number| Anomaly::Lost(number)));
        for ((before, &behind), (place, &number)) in log.iter().zip(log.iter().skip(1)) {
            if before.0 == place.0 && number < behind {
                anomalies.push(Anomaly::Reordered { number, behind });
            }
        }
        for (reader, from, to) in gaps {
            let passed = log.range(from..to).next();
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
}
