//! A compacted log on a simulated disk, beside the list of every record that it was given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use larch_protocol::batch::{self, Admitted, BatchBuilder, ProducerStamp, Rules, admit};
use larch_protocol::compression::Codec;
use larch_protocol::{DirId, LeaderEpoch, Offset, ProducerEpoch, ProducerId};
use larch_storage::disk::sim::SimDisk;
use larch_storage::files::{Identity, create_folders};
use larch_storage::log::{
    CacheLimits, Compaction, CompactionConfig, Copier, Log, LogConfig, LogError, RewriteError,
};
use larch_storage::{Arrival, LogDir};

use crate::model::read;
use crate::rig::{IDENTITY, replica};

pub const TOMBSTONE_MS: i64 = 1000;
pub const EAGER: CompactionConfig = CompactionConfig {
    tombstone_ms: TOMBSTONE_MS,
    lag_min_ms: 0,
    lag_max_ms: i64::MAX,
    dirty_per_mille: 0,
};
pub const ROOMY: usize = 1 << 20;

/// A key, and a value unless it is a tombstone.
pub type Entry = (u32, Option<u64>);

pub struct Sent {
    pub base: u64,
    pub epoch: LeaderEpoch,
    pub entries: Vec<Entry>,
    pub batch: Admitted,
}

impl Sent {
    pub fn end(&self) -> u64 {
        self.base + self.entries.len() as u64
    }
}

pub struct Rig {
    pub disk: SimDisk,
    pub dir: LogDir,
    pub log: Arc<Log>,
    pub sent: Vec<Sent>,
    pub epoch: LeaderEpoch,
    pub now_ms: i64,
    /// The highest watermark that the log was given.
    pub committed: u64,
    moves: u8,
    values: u64,
}

fn open_dir(disk: &SimDisk, number: u8) -> LogDir {
    let (root, identity) =
        (format!("/dir-{number}"), Identity { dir: DirId([number; 16]), ..IDENTITY });
    create_folders(disk, root.as_ref()).unwrap();
    let journal = larch_storage::JournalLimits { first_file_bytes: 8 << 10, ..Default::default() };
    let limits = CacheLimits { descriptors: 2, index_bytes: 1, journal };
    LogDir::open(Arc::new(disk.clone()), root.as_ref(), identity, limits).unwrap()
}

impl Rig {
    pub fn new(seed: u64, segment_bytes: u32, compaction: CompactionConfig) -> Rig {
        let (disk, now_ms, epoch) = (SimDisk::new(seed), 1_000_000, LeaderEpoch(1));
        let config =
            LogConfig { segment_bytes, compaction: Some(compaction), ..LogConfig::default() };
        let dir = open_dir(&disk, 0);
        let log = dir.create_log(&replica(1), config, now_ms).unwrap();
        log.begin_epoch(epoch).unwrap();
        Rig { disk, dir, log, sent: Vec::new(), epoch, now_ms, committed: 0, moves: 0, values: 0 }
    }

    pub fn end(&self) -> u64 {
        self.sent.last().map_or(0, Sent::end)
    }

    /// Appends one batch. A negative key is that key's tombstone.
    pub fn put_as(&mut self, keys: &[i32], codec: Codec, producer: Option<u64>) {
        let (mut builder, mut entries) = (BatchBuilder::new(), Vec::new());
        for &key in keys {
            self.values += 1;
            let (key, value) = (key.unsigned_abs(), (key >= 0).then_some(self.values));
            let bytes = value.map(u64::to_be_bytes);
            builder.push(
                self.now_ms,
                Some(&key.to_be_bytes()),
                bytes.as_ref().map(|it| &it[..]),
                &[],
            );
            entries.push((key, value));
        }
        let stamp = producer.map(|id| ProducerStamp {
            id: ProducerId(id),
            epoch: ProducerEpoch(0),
            base_sequence: self.sent_by(id).map(|it| it.entries.len() as i32).sum(),
        });
        let batch = admit(builder.build(codec, stamp), &Rules::ANY, self.now_ms).unwrap();
        let base = self.log.append(&batch, self.epoch, self.now_ms).unwrap().base.0;
        assert_eq!(base, self.end());
        // So that a crash finds entries for segments that have been compacted since.
        crate::rig::make_durable(&self.dir, &self.log).unwrap();
        self.sent.push(Sent { base, epoch: self.epoch, entries, batch });
    }

    pub fn put(&mut self, keys: &[i32]) {
        self.put_as(keys, Codec::None, None);
    }

    fn sent_by(&self, id: u64) -> impl Iterator<Item = &Sent> {
        let by = move |it: &&Sent| it.batch.header().producer.is_some_and(|it| it.id.0 == id);
        self.sent.iter().rev().filter(by)
    }

    pub fn new_epoch(&mut self) {
        self.epoch.0 += 1;
        self.log.begin_epoch(self.epoch).unwrap();
    }

    /// Seals what has rolled, and commits all but the last `spared` batches.
    pub fn commit(&mut self, spared: usize) {
        self.log.checkpoint(self.now_ms).unwrap();
        let kept = &self.sent[..self.sent.len().saturating_sub(spared)];
        self.committed = self.committed.max(kept.last().map_or(0, Sent::end));
        self.log.commit(Offset(self.committed));
    }

    /// Says that the other replicas have come as far as this one.
    pub fn others_keep_up(&self) {
        self.log.note_compacted_everywhere(self.log.compacted_end());
    }

    pub fn plan(&self, memory_bytes: usize) -> Option<Compaction> {
        Compaction::plan(&self.log, memory_bytes, self.now_ms)
    }

    /// Runs a pass, and returns whether one was due.
    pub fn pass(&self, memory_bytes: usize) -> Result<bool, RewriteError> {
        let Some(mut pass) = self.plan(memory_bytes) else { return Ok(false) };
        loop {
            match pass.step(self.now_ms) {
                Ok(Some(_)) => {}
                Ok(None) => return Ok(true),
                Err(error) => {
                    let _may_fail_too: Result<(), LogError> = pass.abandon();
                    return Err(error);
                }
            }
        }
    }

    /// Cuts what is not committed, as a follower does, and leads again.
    pub fn truncate(&mut self) {
        let end = self.log.truncate(Offset(self.committed), self.now_ms).unwrap();
        self.sent.retain(|it| it.end() <= end.0);
        self.new_epoch();
    }

    /// Starts again after a kill or a power cut.
    pub fn recover(&mut self) {
        self.dir = open_dir(&self.disk, self.moves);
        self.open_log();
        let end = self.log.positions().end.0;
        assert!(end >= self.committed, "it ends at {end}, and {} was committed", self.committed);
        self.sent.retain(|it| it.end() <= end);
    }

    fn open_log(&mut self) {
        let (id, config) = (replica(1).id, self.log.config());
        self.log = self.dir.open_log(id, config, &BTreeSet::new(), self.now_ms).unwrap();
        self.log.commit(Offset(self.committed));
        self.new_epoch();
    }

    /// Moves it to another directory, with a whole pass in the middle of the copy.
    pub fn move_on(&mut self, pieces_before_the_pass: usize) {
        self.moves += 1;
        let (target, arrival) =
            (open_dir(&self.disk, self.moves), Arrival { id: replica(1).id, move_id: 1 });
        let (mut staging, mut copier) =
            (target.stage(arrival).unwrap().unwrap(), Copier::new(self.log.clone()));
        let mut step =
            || copier.read().unwrap().map(|piece| staging.apply(piece).unwrap()).is_some();
        (0..pieces_before_the_pass).for_each(|_| _ = step());
        self.pass(ROOMY).unwrap();
        self.log.freeze().unwrap();
        while step() {}
        drop(staging);
        self.log.close();
        target.promote(arrival).unwrap();
        let compacted_end = self.log.compacted_end();
        self.dir = target;
        self.open_log();
        assert_eq!(self.log.compacted_end(), compacted_end);
    }

    /// The keys that it holds, in order, with tombstones negative.
    pub fn keys(&self) -> Vec<i32> {
        let signed = |(key, value): Entry| if value.is_some() { key as i32 } else { -(key as i32) };
        records_of(&self.log).into_values().map(signed).collect()
    }

    /// Holds the log to the model.
    pub fn check(&self) {
        let (stored, start) = (records_of(&self.log), self.log.positions().start.0);
        assert_eq!((self.log.positions().end.0, self.log.damage()), (self.end(), vec![]));
        let all = self.sent.iter().flat_map(|it| (it.base..).zip(it.entries.iter().copied()));
        let all: BTreeMap<u64, Entry> = all.filter(|&(offset, _)| offset >= start).collect();
        for (offset, entry) in &stored {
            assert_eq!(all.get(offset), Some(entry), "the record at {offset}");
        }
        // What is not committed may yet be cut, so it replaces nothing.
        let last: BTreeMap<u32, u64> =
            all.range(..self.committed).map(|(&at, &(key, _))| (key, at)).collect();
        for (&offset, &(key, value)) in all.iter().filter(|(at, _)| !stored.contains_key(at)) {
            assert!(offset < self.committed, "{offset} is gone, and was not committed");
            if last[&key] == offset {
                assert_eq!(value, None, "the last value of {key}, at {offset}, is gone");
                let earlier = stored.range(..offset).find(|(_, entry)| entry.0 == key);
                assert_eq!(earlier, None, "{key} has come back without its tombstone");
            }
        }
        let mut seen = BTreeSet::new();
        for (offset, (key, _)) in stored.range(..self.log.compacted_end().0) {
            assert!(seen.insert(key), "{key} is there twice, the second time at {offset}");
        }

        for sent in self.sent.iter().filter(|it| it.end() > start) {
            assert_eq!(self.log.epoch_at(Offset(sent.base.max(start))), Some(sent.epoch));
        }
    }

    /// A retry of each producer's newest batches is not stored again.
    pub fn check_retries(&self, batches: usize) {
        let start = self.log.positions().start.0;
        for sent in
            (0..2).flat_map(|id| self.sent_by(id).take(batches)).filter(|it| it.base >= start)
        {
            let again = self.log.append(&sent.batch, self.epoch, self.now_ms).unwrap();
            assert_eq!((again.base.0, again.end.0), (sent.base, sent.end()));
        }
    }
}

/// Every record from the log's start on. The batches must be sound, and leave no offset out.
pub fn records_of(log: &Log) -> BTreeMap<u64, Entry> {
    let (start, end) = (log.positions().start.0, log.positions().end.0);
    let (mut records, mut next) = (BTreeMap::new(), start);
    while next < end {
        for batch in batch::batches(&read(log, next).unwrap()) {
            let batch = batch.unwrap();
            batch.verify_crc().unwrap();
            assert!(batch.header.base_offset.0 == next || next == start, "a gap at {next}");
            next = batch.header.end_offset().0;
            for record in batch.header.records(&batch.body(usize::MAX).unwrap()) {
                let record = record.unwrap();
                let key = u32::from_be_bytes(record.key.unwrap().try_into().unwrap());
                let value = record.value.map(|it| u64::from_be_bytes(it.try_into().unwrap()));
                records
                    .extend((record.offset.0 >= start).then_some((record.offset.0, (key, value))));
            }
        }
    }
    records
}
