//! A log as a plain list of batches, and what a real one owes to it.

use std::ops::RangeInclusive;

use larch_protocol::batch::{Admitted, BatchBuilder, ProducerStamp, Rules, admit};
use larch_protocol::compression::Codec;
use larch_protocol::{LeaderEpoch, Offset, ProducerEpoch, ProducerId};
use larch_storage::log::{Log, Patience, ReadError, ReadLimits};

pub const NO_LIMITS: ReadLimits =
    ReadLimits { end: Offset(u64::MAX), bytes_max: usize::MAX, at_least_one: true };

/// What a batch looks like.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub records: u64,
    pub value_bytes: usize,
    pub codec: Codec,
    pub producer: Option<u64>,
}

impl Shape {
    pub const SMALL: Shape =
        Shape { records: 2, value_bytes: 30, codec: Codec::None, producer: None };
}

#[derive(Clone)]
pub struct Stored {
    pub base: u64,
    pub end: u64,
    pub epoch: LeaderEpoch,
    pub times: Vec<i64>,
    pub sent: Admitted,
    /// As a segment must hold it.
    pub bytes: Vec<u8>,
}

pub struct Model {
    /// From offset zero, trimmed ones included.
    pub batches: Vec<Stored>,
    /// More than one value after a change that was not answered.
    pub start: RangeInclusive<u64>,
    pub durable: u64,
    pub epoch: LeaderEpoch,
    random: fastrand::Rng,
}

impl Model {
    pub fn new() -> Model {
        let (epoch, random) = (LeaderEpoch(5), fastrand::Rng::with_seed(1));
        Model { batches: Vec::new(), start: 0..=0, durable: 0, epoch, random }
    }

    pub fn end(&self) -> u64 {
        self.batches.last().map_or(0, |batch| batch.end)
    }

    /// The batches that hold `offset` or later ones.
    pub fn from(&self, offset: u64) -> &[Stored] {
        &self.batches[self.batches.partition_point(|batch| batch.end <= offset)..]
    }

    pub fn cut(&mut self, end: u64) {
        self.batches.retain(|batch| batch.end <= end);
    }

    /// A producer's batches, newest first.
    pub fn sent_by(&self, id: u64) -> impl Iterator<Item = &Stored> {
        let by = move |stamp: ProducerStamp| stamp.id == ProducerId(id);
        self.batches.iter().rev().filter(move |batch| batch.sent.header().producer.is_some_and(by))
    }

    /// A batch like no other, to follow the last.
    pub fn next_batch(&mut self, shape: Shape, now_ms: i64) -> Stored {
        let mut builder = BatchBuilder::new();
        let mut value = vec![0; shape.value_bytes];
        let mut times = Vec::new();
        for _ in 0..shape.records {
            let time = now_ms - self.random.i64(0..40);
            self.random.fill(&mut value);
            builder.push(time, None, Some(&value), &[]);
            times.push(time);
        }
        let producer = shape.producer.map(|id| ProducerStamp {
            id: ProducerId(id),
            epoch: ProducerEpoch(0),
            base_sequence: self.sent_by(id).map(|batch| batch.times.len() as i32).sum(),
        });
        let sent = admit(builder.build(shape.codec, producer), &Rules::ANY, now_ms).unwrap();
        let (base, epoch) = (self.end(), self.epoch);
        let mut bytes = sent.bytes().to_vec();
        bytes[..8].copy_from_slice(&base.to_be_bytes());
        bytes[12..16].copy_from_slice(&epoch.0.to_be_bytes());
        Stored { base, end: base + shape.records, epoch, times, sent, bytes }
    }

    /// Holds a recovered log to its promises, and takes on what it was free to choose.
    pub fn adopt(&mut self, log: &Log) {
        let positions = log.positions();
        let (start, end) = (positions.start.0, positions.end.0);
        assert!(self.start.contains(&start), "starts at {start}, not in {:?}", self.start);
        assert!(end >= self.durable, "ends at {end}, but {} was durable", self.durable);
        assert_eq!(positions.durable_end, positions.end);
        self.cut(end);
        assert_eq!(end, self.end(), "it ends where no append did");
        (self.start, self.durable) = (start..=start, end);
    }

    /// Checks that the log serves exactly these batches, and knows their epochs.
    pub fn assert_served_by(&self, log: &Log) {
        let (start, epochs) = (log.positions().start.0, log.epochs());
        let (mut offset, mut rest) = (start, self.from(start));
        while offset < self.end() {
            let bytes = read(log, offset).unwrap();
            let count = whole_batches(&bytes, rest);
            offset = rest[count - 1].end;
            rest = &rest[count..];
        }
        assert_eq!(log.positions().end.0, self.end());
        assert_eq!(log.damage(), []);
        for batch in self.from(start) {
            let offset = Offset(batch.base.max(start));
            assert_eq!(epochs.epoch_at(offset), Some(batch.epoch), "the epoch at {offset}");
        }
        if let Some(trimmed) = start.checked_sub(1) {
            assert!(matches!(read(log, trimmed), Err(ReadError::OutOfRange { .. })));
        }
    }
}

pub fn read(log: &Log, offset: u64) -> Result<Vec<u8>, ReadError> {
    let slice = log.read(Offset(offset), NO_LIMITS, Patience::Wait)?;
    Ok(slice.region.expect("the offset holds a record").read_all().unwrap())
}

/// How many of `expected` the bytes are. They must be nothing else.
pub fn whole_batches(mut bytes: &[u8], expected: &[Stored]) -> usize {
    let mut count = 0;
    while !bytes.is_empty() {
        let batch = expected.get(count).expect("more was served than was appended");
        let rest = bytes.strip_prefix(&batch.bytes[..]);
        bytes = rest.unwrap_or_else(|| panic!("the batch at {} has other bytes", batch.base));
        count += 1;
    }
    count
}
