//! Runs steps on one log of a simulated disk, and keeps the model in step with it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use larch_protocol::{ClusterId, DirId, NodeId, Offset, PartitionId, PartitionIndex, TopicId};
use larch_storage::disk::sim::SimDisk;
use larch_storage::files::{Identity, create_folders};
use larch_storage::inspect::{self, Problem};
use larch_storage::log::{CacheLimits, Damage, Log, LogConfig, LogError, ReplicaName};
use larch_storage::{JournalLimits, LogDir, StorageError};

use crate::model::{Model, Shape};
use crate::warnings;

pub const ROOT: &str = "/data";
pub const IDENTITY: Identity =
    Identity { cluster: ClusterId([1; 16]), node: NodeId(1), dir: DirId([2; 16]) };
pub const TINY_CACHES: CacheLimits =
    CacheLimits { descriptors: 1, index_bytes: 1, journal: TINY_JOURNAL };
pub const TINY_JOURNAL: JournalLimits = JournalLimits {
    append_bytes: 3 * SMALL_BYTES,
    first_file_bytes: 960,
    files: 3,
    checkpoint_bytes: 1 << 20,
};
pub const PLAIN: Step = Step::Append(Shape::SMALL);
pub const IDEMPOTENT: Step = Step::Append(Shape { producer: Some(0), ..Shape::SMALL });
/// The length of a batch of [`Shape::SMALL`].
pub const SMALL_BYTES: usize = 135;

pub fn replica(topic: u8) -> ReplicaName {
    let id = PartitionId { topic: TopicId([topic; 16]), index: PartitionIndex(0) };
    ReplicaName { id, topic: format!("t{topic}") }
}

/// A file of the rig's replica.
pub fn file(name: &str) -> PathBuf {
    Path::new(ROOT).join(replica(1).to_string()).join(name)
}

pub fn segment(base: u64) -> PathBuf {
    file(&format!("{base:020}.log"))
}

pub fn is_segment(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "log")
}

pub fn segments_of(small_batches: usize) -> LogConfig {
    LogConfig { segment_bytes: (small_batches * SMALL_BYTES) as u32, ..LogConfig::default() }
}

pub fn open_dir(disk: &SimDisk, limits: CacheLimits) -> Result<LogDir, StorageError> {
    LogDir::open(Arc::new(disk.clone()), ROOT.as_ref(), IDENTITY, limits)
}

/// The journal gets no file of the default size, which would take a simulated disk long to fill.
pub fn make_durable(dir: &LogDir, log: &Arc<Log>) -> Result<(), LogError> {
    let mut rest = vec![log.clone()];
    let journaled = dir.journal(&mut rest, |bytes, _| bytes <= 64 << 10);
    rest.iter().try_for_each(|log| log.sync())?;
    Ok(journaled?)
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Append(Shape),
    NewEpoch,
    Sync,
    /// Makes the log durable as a broker does: by the journal, if that takes it.
    Journal,
    FreeJournal,
    SaveMarks,
    Checkpoint,
    CheckpointIfDue,
    Wait(i64),
    Trim(u64),
    Retain(u64),
    Truncate(u64),
}

pub struct Rig {
    pub disk: SimDisk,
    pub dir: LogDir,
    pub log: Arc<Log>,
    pub model: Model,
    pub now_ms: i64,
    pub suspects: BTreeSet<PathBuf>,
    pub limits: CacheLimits,
}

impl Rig {
    pub fn new(seed: u64, config: LogConfig, limits: CacheLimits) -> Rig {
        warnings::listen();
        let (disk, model, now_ms) = (SimDisk::new(seed), Model::new(), 1_000_000);
        create_folders(&disk, ROOT.as_ref()).unwrap();
        let dir = open_dir(&disk, limits).unwrap();
        let log = dir.create_log(&replica(1), config, now_ms).unwrap();
        log.begin_epoch(model.epoch).unwrap();
        Rig { disk, dir, log, model, now_ms, suspects: BTreeSet::new(), limits }
    }

    /// A log whose segments hold so many small batches, after these steps.
    pub fn after(small_batches: usize, steps: &[Step]) -> Rig {
        let mut rig = Rig::new(0, segments_of(small_batches), CacheLimits::default());
        rig.run(steps);
        rig
    }

    pub fn run(&mut self, steps: &[Step]) {
        for &step in steps {
            self.step(step).unwrap_or_else(|error| panic!("{step:?}: {error}"));
        }
    }

    /// Offsets are held to the log's end. A change that fails may or may not outlive a crash.
    pub fn step(&mut self, step: Step) -> Result<(), LogError> {
        let (log, was_open) = (self.log.clone(), self.log.check_open().is_ok());
        let (model, now_ms, before) = (&mut self.model, self.now_ms, log.positions());
        let mut doomed_from = u64::MAX;
        let outcome = match step {
            Step::Append(shape) => {
                let batch = model.next_batch(shape, now_ms);
                let outcome = log.append(&batch.sent, model.epoch, now_ms);
                if let Ok(at) = outcome {
                    assert_eq!((at.base.0, at.end.0), (batch.base, batch.end));
                }
                if outcome.is_ok() || (was_open && log.check_open().is_err()) {
                    model.batches.push(batch);
                }
                outcome.map(drop)
            }
            Step::NewEpoch => {
                model.epoch.0 += 1;
                log.begin_epoch(model.epoch)
            }
            Step::Sync => {
                log.sync().inspect(|()| assert_eq!(log.positions().durable_end, before.end))
            }
            Step::Journal => make_durable(&self.dir, &log)
                .inspect(|()| assert_eq!(log.positions().durable_end, before.end)),
            Step::FreeJournal => {
                self.dir.finish_checkpoint(self.dir.begin_checkpoint()).map_err(LogError::from)
            }
            Step::SaveMarks => self.dir.save_marks().map_err(LogError::from),
            Step::Checkpoint => log.checkpoint(now_ms),
            Step::CheckpointIfDue => log.checkpoint_if_due(now_ms),
            Step::Wait(ms) => {
                self.now_ms += ms;
                Ok(())
            }
            Step::Trim(to) | Step::Retain(to) => {
                let to = Offset(to).min(before.end);
                let outcome = match step {
                    Step::Trim(_) => {
                        log.trim(to, now_ms).map(|start| assert_eq!(start, to.max(before.start)))
                    }
                    _ => log.apply_retention(to, now_ms),
                };
                let start = log.positions().start.0;
                assert!(start <= to.max(before.start).0, "it gave up too much");
                if was_open {
                    let unanswered = if outcome.is_ok() { start } else { to.0 };
                    model.start = start..=unanswered.max(*model.start.end());
                }
                outcome
            }
            Step::Truncate(at) => {
                let holder = model.from(at.max(before.start.0)).first();
                let end = holder.map_or(model.end(), |batch| batch.base);
                let outcome = log.truncate(Offset(at), now_ms);
                if was_open {
                    model.start = end.min(*model.start.start())..=*model.start.end();
                    doomed_from = end;
                }
                outcome.and_then(|answer| {
                    assert_eq!(answer.0, end);
                    model.cut(end);
                    model.start = *model.start.start()..=end.min(*model.start.end());
                    model.epoch.0 += 1;
                    log.begin_epoch(model.epoch)
                })
            }
        };
        if was_open {
            model.durable = log.positions().durable_end.0.min(doomed_from);
        }
        outcome
    }

    /// Opens the directory and the log, as a new process does.
    pub fn start(&mut self) -> Result<(), StorageError> {
        self.dir = open_dir(&self.disk, self.limits)?;
        self.open_log()
    }

    pub fn open_log(&mut self) -> Result<(), StorageError> {
        let config = self.log.config();
        self.log = self.dir.open_log(replica(1).id, config, &self.suspects, self.now_ms)?;
        Ok(())
    }

    /// Starts, and checks all that a recovered log owes.
    pub fn recover(&mut self) {
        self.start().unwrap();
        self.assert_recovered();
    }

    pub fn assert_recovered(&mut self) {
        self.model.adopt(&self.log);
        self.model.assert_served_by(&self.log);
        self.log.begin_epoch(self.model.epoch).unwrap();
        self.assert_retries_are_known();
    }

    pub fn assert_retries_are_known(&self) {
        let before = self.log.positions();
        let recent = (0..2).flat_map(|producer| self.model.sent_by(producer).take(5));
        for batch in recent.filter(|batch| batch.end > before.start.0) {
            let at = self.log.append(&batch.sent, self.model.epoch, self.now_ms).unwrap();
            assert_eq!((at.base.0, at.end.0), (batch.base, batch.end), "a retry was stored again");
        }
        assert_eq!(self.log.positions(), before);
    }

    /// Checks that the log takes an append which then outlives a power cut.
    pub fn assert_goes_on(&mut self) {
        self.run(&[IDEMPOTENT, Step::Journal, Step::SaveMarks]);
        self.disk.power_cut();
        self.recover();
    }

    /// The base offsets in the names of the segments' files.
    pub fn bases(&self) -> Vec<u64> {
        let segments = self.disk.files(file("")).into_iter().filter(|path| is_segment(path));
        segments.map(|path| path.file_stem().unwrap().to_str().unwrap().parse().unwrap()).collect()
    }

    pub fn edit(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.disk.contents(path).unwrap();
        change(&mut bytes);
        self.disk.overwrite(path, &bytes);
    }

    /// Closes the directory, and returns the lost records that `verify` names.
    pub fn verify(&self) -> Vec<(PathBuf, Damage)> {
        self.dir.close();
        let report = inspect::verify(Arc::new(self.disk.clone()), ROOT.as_ref()).unwrap();
        let lost = report.findings.into_iter().filter_map(|finding| match finding.problem {
            Problem::Records(damage) => Some((finding.path, damage)),
            Problem::File(_) => None,
        });
        lost.collect()
    }
}

/// Names the case in hand if it panics.
pub struct Case(pub String);

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in the case: {}", self.0);
        }
    }
}
