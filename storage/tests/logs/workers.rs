//! A directory's threads: appends that share a write, and upkeep that passes over idle logs.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use larch_protocol::{LeaderEpoch, Offset, PartitionIndex};
use larch_storage::health::Witness;
use larch_storage::log::{CacheLimits, Log, LogConfig, LogError};
use larch_storage::workers::{Append, AppendError, Lane, Reserve, Workers, corked};
use larch_storage::{LogDir, Op};

use crate::model::{Model, Shape};
use crate::rig::{IDENTITY, ROOT, Rig, is_segment, replica, segments_of};

struct Site {
    rig: Rig,
    workers: Arc<Workers>,
    dir: Arc<LogDir>,
}

impl Site {
    fn new() -> Site {
        let rig = Rig::after(1, &[]);
        rig.dir.delete_log(replica(1).id).unwrap();
        rig.dir.close();
        let witness = Witness::new(|evidence, _| panic!("{evidence:?}"));
        let workers = Workers::new(Arc::new(rig.disk.clone()), witness, Reserve::Bytes(0), 1 << 30);
        let dir = LogDir::open(workers.disk(), ROOT.as_ref(), IDENTITY, CacheLimits::default());
        Site { rig, workers, dir: Arc::new(dir.unwrap()) }
    }

    fn log(&self, index: u32, batches_to_a_segment: usize) -> Arc<Log> {
        let mut name = replica(2);
        name.id.index = PartitionIndex(index);
        let config = LogConfig { sync_appends: false, ..segments_of(batches_to_a_segment) };
        let log = self.dir.create_log(&name, config, larch_protocol::now_ms()).unwrap();
        log.begin_epoch(self.rig.model.epoch).unwrap();
        log
    }

    fn settle(&self) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !self.workers.is_quiet() {
            assert!(Instant::now() < deadline, "the threads are still busy");
            std::thread::yield_now();
        }
    }
}

#[test]
fn pipelined_appends_share_a_write_and_fare_as_they_would_one_by_one() {
    let (site, mut model) = (Site::new(), Model::new());
    let (log, writes) = (site.log(0, 5), Arc::new(AtomicUsize::new(0)));
    let counted = writes.clone();
    site.rig.disk.fail_when(move |op, path, _| {
        counted.fetch_add(usize::from(op == Op::Write && is_segment(path)), SeqCst);
        None
    });
    for _ in 0..8 {
        let batch = model.next_batch(Shape { producer: Some(0), ..Shape::SMALL }, 0);
        model.batches.push(batch);
    }

    // A retry, a gap, a roll, and then a new epoch between two batches.
    let (told, outcomes) = mpsc::channel();
    let append = |number: usize| {
        let (log, batch, told) = (log.clone(), model.batches[number].sent.clone(), told.clone());
        let append = Append { log, batch, epoch: model.epoch };
        site.workers.append(&site.dir, append, move |outcome| told.send(outcome).unwrap());
    };
    corked(|| {
        [0, 1, 2, 1, 4, 3, 4, 5, 6].into_iter().for_each(append);
        let log = log.clone();
        site.workers.spawn(Lane::Write, move || log.begin_epoch(LeaderEpoch(9)).unwrap());
        append(7);
    });
    let words = outcomes.iter().take(10).map(|outcome| match outcome {
        Ok(stored) => stored.base.to_string(),
        Err(AppendError::Log(LogError::Sequence(_))) => "gap".into(),
        Err(AppendError::Log(LogError::Fenced(_))) => "fenced".into(),
        Err(other) => panic!("{other}"),
    });
    assert_eq!(Vec::from_iter(words).join(" "), "0 2 4 2 gap 6 8 10 12 fenced");
    assert_eq!(writes.load(SeqCst), 3);
    model.cut(14);
    model.assert_served_by(&log);
}

#[test]
fn a_tick_looks_at_what_has_changed_and_at_each_idle_log_in_its_turn() {
    const LOGS: u32 = 600;
    let site = Site::new();
    let logs = Vec::from_iter((0..LOGS).map(|index| site.log(index, 5)));
    let tick = || {
        let (told, seen) = mpsc::channel();
        site.workers.tick(&site.dir, move |log| told.send(log.name().id.index.0).ok().and(None));
        site.settle();
        Vec::from_iter(seen.try_iter())
    };
    assert_eq!(tick().len(), LOGS as usize);
    assert_eq!(tick(), Vec::from_iter(256..512));

    let batch = Model::new().next_batch(Shape::SMALL, 0);
    logs[7].append(&batch.sent, batch.epoch, 0).unwrap();
    assert_eq!(logs[7].positions().end, Offset(2));
    assert_eq!(tick(), Vec::from_iter([7].into_iter().chain(512..LOGS)));
    assert_eq!(tick(), Vec::from_iter(0..256));
}
