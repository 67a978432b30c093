//! A log directory with one file replaced: inspected, recovered, read and written to.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use larch_protocol::batch::{Admitted, Rules, admit};
use larch_protocol::compression::Codec;
use larch_protocol::{
    ClusterId, DirId, LeaderEpoch, NodeId, Offset, PartitionId, PartitionIndex, TopicId,
};
use larch_storage::disk::sim::SimDisk;
use larch_storage::files::{Identity, create_folders};
use larch_storage::log::{
    CacheLimits, Compaction, CompactionConfig, Log, LogConfig, Need, Patience, ReadLimits, Repair,
    ReplicaName,
};
use larch_storage::{JournalLimits, LogDir, Scrubber, inspect};

use crate::batches;
use crate::directory::{CAPACITY_BYTES, Directory};

const ROOT: &str = "/data";
const IDENTITY: Identity =
    Identity { cluster: ClusterId([1; 16]), node: NodeId(1), dir: DirId([2; 16]) };
const PARTITION: PartitionId = PartitionId { topic: TopicId([3; 16]), index: PartitionIndex(0) };
const NOW_MS: i64 = 1000;
/// How many the sound log holds, each of two records.
const BATCHES: i32 = 8;

static SOUND: LazyLock<Directory> = LazyLock::new(|| {
    let disk = SimDisk::new(0);
    disk.set_capacity(CAPACITY_BYTES);
    create_folders(&disk, ROOT.as_ref()).unwrap();
    let dir = open_dir(&disk).unwrap();
    dir.set_ballast(true).unwrap();
    let name = ReplicaName { id: PARTITION, topic: "t".into() };
    let log = dir.create_log(&name, config(), NOW_MS).unwrap();
    // It ends with sealed segments, batches past its checkpoint, and one past its mark.
    for number in 0..BATCHES {
        let epoch = LeaderEpoch(number as u32 / 3);
        if number % 3 == 0 {
            log.begin_epoch(epoch).unwrap();
        }
        log.append(&batch(number), epoch, NOW_MS).unwrap();
        if number < BATCHES - 1 {
            log.sync().unwrap();
            dir.save_marks().unwrap();
        }
        if number == 4 {
            log.checkpoint(NOW_MS).unwrap();
        }
    }
    let plain = Directory::copied_from(&disk, ROOT.as_ref());
    // That last batch is in the journal too, and a scrub is under way.
    dir.journal(&mut vec![log], |_, _| true).unwrap();
    let mut scrubber = Scrubber::open(&dir).unwrap();
    scrubber.begin();
    scrubber.step(&dir, NOW_MS).unwrap();
    let mut all = plain.with_new_files_of(Directory::copied_from(&disk, ROOT.as_ref()));
    all.fix_journal_run();
    all
});

pub fn seeds() -> Vec<Vec<u8>> {
    SOUND.seeds()
}

pub fn run(input: &[u8]) -> Option<()> {
    let (disk, bytes) = SOUND.changed_by(input)?;
    inspect::decode(&bytes);
    inspect::verify(Arc::new(disk.clone()), ROOT.as_ref()).ok();
    let dir = open_dir(&disk)?;
    let used = use_log(&dir);
    dir.close();
    used
}

fn use_log(dir: &LogDir) -> Option<()> {
    let id = dir.replicas().first()?.id;
    let log = dir.open_log(id, config(), &BTreeSet::new(), NOW_MS).ok()?;
    read(&log);
    heal(dir, &log);
    let epoch = LeaderEpoch(9);
    log.begin_epoch(epoch).ok()?;
    // A retry, and then a new batch.
    log.append(&batch(BATCHES - 4), epoch, NOW_MS).ok();
    log.append(&batch(BATCHES), epoch, NOW_MS).ok();
    log.checkpoint(NOW_MS).ok()?;
    dir.save_marks().ok()?;
    log.truncate(log.positions().start + 11, NOW_MS).ok()?;
    log.commit(log.positions().end);
    if let Some(mut pass) = Compaction::plan(&log, 4096, NOW_MS) {
        while pass.step(NOW_MS).ok()?.is_some() {}
    }
    log.apply_retention(log.positions().end, NOW_MS).ok()?;
    log.trim(log.positions().start + 5, NOW_MS).ok().map(drop)
}

/// Scrubs, and gives up what is damaged.
fn heal(dir: &LogDir, log: &Arc<Log>) -> Option<()> {
    let mut scrubber = Scrubber::open(dir).ok()?;
    for _ in 0..2 * BATCHES {
        scrubber.step(dir, NOW_MS).ok()?;
    }
    let positions = log.positions();
    log.commit(positions.end);
    log.donate(positions.start..positions.end).ok();
    let damage = log.damage().into_iter().next()?;
    let mut repair = Repair::begin(log, damage.offsets.start, NOW_MS).ok()?;
    for _ in 0..2 * BATCHES {
        match repair.step().ok()? {
            Need::Step(_) => {}
            Need::Batches(wanted) => {
                repair.give_up(wanted.end.min(wanted.start + (1 << 32))).ok()?
            }
            Need::Finish => return repair.finish(NOW_MS).ok().map(drop),
        }
    }
    repair.abandon().ok()
}

fn read(log: &Log) {
    let positions = log.positions();
    let (start, end) = (positions.start, positions.end);
    assert!(start <= end && positions.durable_end <= end, "{positions:?}");
    for offset in (start.0..end.0).step_by(3).take(BATCHES as usize).map(Offset) {
        let limits = ReadLimits { end, bytes_max: 300, at_least_one: true };
        let slice = log.read_records(offset, limits, Patience::Wait);
        if let Some(mut region) = slice.ok().and_then(|slice| slice.region) {
            region.verify(NOW_MS).ok();
            region.read_all().ok();
        }
        log.epoch_at(offset).and_then(|epoch| log.end_of_epoch(epoch));
    }
    log.find_time(6, end).ok();
    log.find_newest(end).ok();
    log.size_bytes();
    log.standing();
}

fn open_dir(disk: &SimDisk) -> Option<LogDir> {
    let journal = JournalLimits { first_file_bytes: 640, ..JournalLimits::default() };
    let limits = CacheLimits { journal, ..CacheLimits::default() };
    LogDir::open(Arc::new(disk.clone()), ROOT.as_ref(), IDENTITY, limits).ok()
}

/// Two batches to a segment.
fn config() -> LogConfig {
    let compaction =
        CompactionConfig { tombstone_ms: 0, lag_min_ms: 0, lag_max_ms: 1, dirty_per_mille: 0 };
    LogConfig {
        segment_bytes: 2 * batch(0).bytes().len() as u32,
        retention_bytes: Some(1000),
        retention_ms: Some(10 * NOW_MS),
        compaction: Some(compaction),
        ..LogConfig::default()
    }
}

fn batch(number: i32) -> Admitted {
    admit(batches::sample(Codec::None, Some(2 * number)), &Rules::ANY, NOW_MS).unwrap()
}
