//! Random scripts, with the log held against a plain model after each step.

use larch_protocol::compression::Codec;
use larch_protocol::{LeaderEpoch, Offset};
use larch_storage::log::{LogConfig, Patience, ReadError, ReadLimits};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::model::{NO_LIMITS, Shape, Stored, whole_batches};
use crate::rig::{Rig, Step, TINY_CACHES};

/// Offsets are in hundredths of the log's end.
#[derive(Clone, Copy, Debug)]
enum Action {
    Step(Step),
    Restart { power_cut: bool },
    Read { at: u64, end: u64, bytes_max: usize, at_least_one: bool },
    Find { at: u64, end: u64, skew_ms: i64 },
}

fn shapes() -> impl Strategy<Value = Shape> {
    let bytes = prop_oneof![6 => 0..200usize, 4 => 2_000..9_000usize, 1 => 30_000..70_000usize];
    (1..5u64, bytes, 0..5usize, prop::option::of(0..2u64)).prop_map(
        |(records, value_bytes, codec, producer)| Shape {
            records,
            value_bytes,
            codec: Codec::ALL[codec],
            producer,
        },
    )
}

fn actions() -> impl Strategy<Value = Action> {
    let steps = prop_oneof![
        30 => shapes().prop_map(Step::Append),
        3 => Just(Step::NewEpoch),
        2 => Just(Step::Sync),
        8 => Just(Step::Journal),
        1 => Just(Step::FreeJournal),
        2 => Just(Step::Checkpoint),
        2 => Just(Step::CheckpointIfDue),
        4 => (0..400i64).prop_map(Step::Wait),
        1 => (0..110u64).prop_map(Step::Trim),
        2 => (0..150u64).prop_map(Step::Retain),
        2 => (40..110u64).prop_map(Step::Truncate),
    ];
    let bytes_max = prop_oneof![0..400usize, 0..200_000usize, Just(usize::MAX)];
    prop_oneof![
        20 => steps.prop_map(Action::Step),
        1 => any::<bool>().prop_map(|power_cut| Action::Restart { power_cut }),
        8 => (0..110u64, 50..130u64, bytes_max, any::<bool>()).prop_map(
            |(at, end, bytes_max, at_least_one)| Action::Read { at, end, bytes_max, at_least_one }
        ),
        2 => (0..100u64, 0..130u64, -2..3i64)
            .prop_map(|(at, end, skew_ms)| Action::Find { at, end, skew_ms }),
    ]
}

fn configs() -> impl Strategy<Value = LogConfig> {
    let segment_bytes = prop_oneof![300..5_000u32, 100_000..400_000u32, Just(1 << 30)];
    let segment_ms = prop_oneof![100..1_000i64, Just(i64::MAX)];
    let retention = (prop::option::of(0..300_000u64), prop::option::of(0..1_500i64));
    (segment_bytes, segment_ms, retention).prop_map(|(segment_bytes, segment_ms, retention)| {
        let (retention_bytes, retention_ms) = retention;
        LogConfig {
            segment_bytes,
            segment_ms,
            retention_bytes,
            retention_ms,
            uses_reserve: false,
            compaction: None,
            sync_appends: true,
        }
    })
}

/// The rig, with the segments that its log should have.
struct Subject {
    rig: Rig,
    bases: Vec<u64>,
    first_append_ms: i64,
}

impl Subject {
    fn offset(&self, hundredths: u64) -> u64 {
        self.rig.model.end() * hundredths / 100
    }

    fn start(&self) -> u64 {
        *self.rig.model.start.start()
    }

    fn segment(&self, index: usize) -> &[Stored] {
        let end = self.bases.get(index + 1).copied().unwrap_or(u64::MAX);
        let batches = self.rig.model.from(self.bases[index]);
        &batches[..batches.partition_point(|batch| batch.base < end)]
    }

    fn roll_at(&mut self, end: u64) {
        self.bases.retain(|&base| base < end);
        self.bases.push(end);
    }

    fn retained_from(&self, limit: u64) -> Option<u64> {
        let (config, mut start) = (self.rig.log.config(), None);
        for batches in (0..self.bases.len()).map(|index| self.segment(index)) {
            let Some(last) = batches.last().filter(|last| last.end <= limit) else { break };
            let newest = batches.iter().flat_map(|batch| &batch.times).max().unwrap();
            let rest = bytes_of(self.rig.model.from(last.end));
            if config.retention_ms.is_none_or(|ms| self.rig.now_ms - newest <= ms)
                && config.retention_bytes.is_none_or(|bytes| rest < bytes)
            {
                break;
            }
            start = Some(self.start().max(last.end));
        }
        start
    }

    fn step(&mut self, step: Step) {
        let step = match step {
            Step::Trim(at) => Step::Trim(self.offset(at)),
            Step::Retain(at) => Step::Retain(self.offset(at)),
            Step::Truncate(at) => Step::Truncate(self.offset(at)),
            other => other,
        };
        let (config, old_end) = (self.rig.log.config(), self.rig.model.end());
        let trimmed_to = match step {
            Step::Retain(limit) => self.retained_from(limit),
            Step::Trim(at) => Some(at.clamp(self.start(), old_end)),
            _ => None,
        };
        let expected_start = trimmed_to.unwrap_or(self.start());
        self.rig.run(&[step]);
        let (start, end) = (self.start(), self.rig.model.end());
        assert_eq!(start, expected_start.min(end));
        if end > old_end {
            let full = bytes_of(self.segment(self.bases.len() - 1)) > config.segment_bytes.into();
            let old = self.rig.now_ms - self.first_append_ms >= config.segment_ms;
            if full || old || self.bases.last() == Some(&old_end) {
                self.roll_at(old_end);
                self.first_append_ms = self.rig.now_ms;
            }
        } else if end < old_end || start == end {
            self.roll_at(end);
        }
        while self.bases.get(1).is_some_and(|&next| Some(next) <= trimmed_to) {
            self.bases.remove(0);
        }
    }

    fn restart(&mut self, power_cut: bool) {
        self.rig.run(&[Step::Journal]);
        if power_cut {
            self.rig.disk.power_cut()
        } else {
            self.rig.disk.kill()
        }
        self.rig.recover();
        // A segment that had bytes past the last checkpoint takes no more.
        if self.rig.bases().last() == Some(&self.rig.model.end()) {
            self.roll_at(self.rig.model.end());
        }
    }

    fn read(&self, offset: u64, limits: ReadLimits) {
        let (log, model) = (&self.rig.log, &self.rig.model);
        let hasty = log.read(Offset(offset), limits, Patience::Never);
        let outcome = log.read(Offset(offset), limits, Patience::Wait);
        if !matches!(hasty, Err(ReadError::WouldWait)) {
            assert_eq!(format!("{hasty:?}"), format!("{outcome:?}"));
        }
        if !(self.start()..=model.end()).contains(&offset) {
            return assert!(matches!(outcome, Err(ReadError::OutOfRange { .. })));
        }
        let (slice, all) = (outcome.unwrap(), model.from(offset));
        let allowed = &all[..all.partition_point(|batch| batch.end <= limits.end.0)];
        let bytes = slice.region.map_or(Vec::new(), |region| region.read_all().unwrap());
        let count = whole_batches(&bytes, allowed);
        assert!(bytes.len() <= limits.bytes_max || (count == 1 && limits.at_least_one));
        let goes_out =
            |first: &Stored| limits.at_least_one || first.bytes.len() <= limits.bytes_max;
        assert_eq!(count > 0, allowed.first().is_some_and(goes_out));
        let next = all.get(count).map_or(u64::MAX, |batch| batch.base);
        assert!(slice.more || count == allowed.len(), "it hides that offset {next} can be read");
        assert!(!slice.more || next < limits.end.0, "there is no more");
    }

    fn find(&self, at: u64, limit: u64, skew_ms: i64) {
        let (log, batches) = (&self.rig.log, &self.rig.model.batches);
        let all = || batches.iter().flat_map(|batch| (batch.base..).zip(batch.times.clone()));
        let live = || all().filter(|(offset, _)| (self.start()..limit).contains(offset));
        let time = all().nth(at as usize).map_or(0, |(_, time)| time + skew_ms);
        let found = log.find_time(time, Offset(limit)).unwrap();
        assert_eq!(found.map(|it| (it.offset.0, it.timestamp)), live().find(|it| it.1 >= time));
        let newest = log.find_newest(Offset(limit)).unwrap();
        assert_eq!(newest.map(|it| (it.offset.0, it.timestamp)), live().min_by_key(|it| -it.1));
    }

    fn assert_in_step(&self) {
        let (log, model) = (&self.rig.log, &self.rig.model);
        assert_eq!(self.rig.bases(), self.bases);
        assert_eq!(log.size_bytes(), bytes_of(model.from(self.bases[0])));
        assert_eq!((log.positions().start.0, log.positions().end.0), (self.start(), model.end()));
        for pair in model.from(self.start()).windows(2).filter(|it| it[0].epoch < it[1].epoch) {
            let asked = LeaderEpoch(pair[1].epoch.0 - 1);
            let answer = log.epochs().end_of(asked, Offset(model.end()));
            assert_eq!(answer, Some((pair[0].epoch, Offset(pair[0].end))));
        }
        self.rig.assert_retries_are_known();
    }
}

fn bytes_of(batches: &[Stored]) -> u64 {
    batches.iter().map(|batch| batch.bytes.len() as u64).sum()
}

proptest! {
    #![proptest_config(Config {
        cases: 200,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    })]

    #[test]
    fn the_log_behaves_as_a_list_of_batches(
        seed: u64,
        config in configs(),
        script in prop::collection::vec(actions(), 0..120),
    ) {
        let rig = Rig::new(seed, config, TINY_CACHES);
        rig.disk.set_short_io(true);
        let mut subject = Subject { rig, bases: vec![0], first_append_ms: 0 };
        for action in script {
            match action {
                Action::Step(step) => subject.step(step),
                Action::Restart { power_cut } => subject.restart(power_cut),
                Action::Read { at, end, bytes_max, at_least_one } => {
                    let end = Offset(subject.offset(end));
                    subject.read(subject.offset(at), ReadLimits { end, bytes_max, at_least_one });
                }
                Action::Find { at, end, skew_ms } => {
                    subject.find(subject.offset(at), subject.offset(end), skew_ms);
                }
            }
            subject.assert_in_step();
        }
        subject.rig.model.assert_served_by(&subject.rig.log);
        assert_eq!(subject.rig.verify(), []);
    }
}

#[test]
fn a_read_that_stops_short_of_its_end_says_that_there_is_more() {
    // Three to a span of the index, so that the end lies inside the second.
    let batch = Step::Append(Shape { records: 1, value_bytes: 20_000, ..Shape::SMALL });
    let subject =
        Subject { rig: Rig::after(9_000, &[batch; 6]), bases: vec![0], first_append_ms: 0 };
    subject.read(0, ReadLimits { end: Offset(5), ..NO_LIMITS });
}
