//! A broker's log directories, each on a disk of its own, and what becomes of one that fails.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use larch_controller::{DirReport, DirState};
use larch_protocol::{DirId, Offset, PartitionId};
use larch_storage::disk::sim::SimDisk;
use larch_storage::files::{Identity, create_folders};
use larch_storage::log::{CacheLimits, Log, LogError, Mark};
use larch_storage::{JournalLimits, LogDir};
use nix::libc::{EIO, ENOSPC};

use crate::schedule::Scope;
use crate::world::{CLUSTER, World, node_id, partition_index};

pub const ROOT: &str = "/data";

/// Small enough that a run fills it, and recycles its files.
const JOURNAL: JournalLimits =
    JournalLimits { append_bytes: 512, first_file_bytes: 1024, files: 2, checkpoint_bytes: 2048 };

pub struct Dir {
    pub disk: SimDisk,
    pub id: DirId,
    pub run: Option<Run>,
    pub is_full: bool,
    /// For each partition, an offset that no mark on the disk can have passed.
    pub marked: BTreeMap<usize, Offset>,
    /// How far its logs had been synced when it went offline.
    reached: BTreeMap<PartitionId, Mark>,
    trap: Option<Trap>,
    faults_judged: u64,
}

/// One stretch of a directory's service.
pub struct Run {
    /// Also the lane of its writes.
    pub number: u64,
    pub dir: Rc<LogDir>,
    /// Each log, with whether it has been served.
    pub open: BTreeMap<usize, (Arc<Log>, bool)>,
    pub is_recording: bool,
    pub is_scrubbing: bool,
}

/// What happens in the middle of a disk operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trap {
    Error,
    NoRoom,
    Crash,
    PowerCut,
}

impl Dir {
    pub fn new(random: &mut Rng) -> Dir {
        let (disk, id) = (SimDisk::new(random.u64(..)), DirId(random.u128(..).to_be_bytes()));
        create_folders(&disk, Path::new(ROOT)).unwrap();
        let (marked, reached) = Default::default();
        Dir { disk, id, run: None, is_full: false, marked, reached, trap: None, faults_judged: 0 }
    }

    pub fn report(&self, d: usize) -> DirReport {
        let state = match &self.run {
            None => DirState::Offline { reason: "it has failed".into() },
            Some(_) if self.is_full => DirState::Full,
            Some(_) => DirState::Online,
        };
        DirReport { id: self.id, path: format!("/disk{d}"), state }
    }

    /// Sets a trap so many operations ahead, in place of any other.
    pub fn set_trap(&mut self, trap: Trap, ahead: u64) {
        self.disarm();
        let at = self.disk.operations() + ahead;
        match trap {
            Trap::Error => self.disk.fail_operation(at, EIO),
            Trap::NoRoom => self.disk.fail_operation(at, ENOSPC),
            Trap::Crash | Trap::PowerCut => self.disk.fail_from(at, EIO),
        }
        self.trap = Some(trap);
    }

    pub fn disarm(&mut self) {
        self.disk.clear_faults();
        (self.trap, self.faults_judged) = (None, self.disk.faults_fired());
    }

    pub fn end_process(&mut self) {
        self.disk.kill();
        self.disarm();
        (self.run, self.reached) = Default::default();
    }

    fn has_sprung(&self) -> bool {
        self.trap.is_some() && self.disk.faults_fired() > self.faults_judged
    }

    /// Comes before anything that may save the marks.
    fn note_marks(&mut self) {
        for log in self.run.iter().flat_map(|run| run.dir.logs()) {
            let marked = self.marked.entry(partition_index(log.name().id)).or_default();
            *marked = log.positions().end.max(*marked);
        }
    }
}

impl World {
    pub fn dir_scope(&self, n: usize, d: usize) -> Option<Scope> {
        let Some(run) = &self.nodes[n].dirs[d].run else { return None };
        Some(Scope::Dir { n, d, number: run.number })
    }

    pub fn run(&mut self, n: usize, d: usize) -> &mut Run {
        self.nodes[n].dirs[d].run.as_mut().unwrap()
    }

    /// Takes the outcome of work on a disk. Only a trap may make that fail.
    pub fn heard<T>(
        &mut self,
        (n, d): (usize, usize),
        outcome: Result<T, impl Into<LogError>>,
    ) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error.into(),
        };
        self.excuse((n, d), &error, matches!(error, LogError::Storage(_)));
        None
    }

    pub fn excuse(&mut self, (n, d): (usize, usize), error: &dyn Error, is_the_disks: bool) {
        self.note(format_args!("n{n} d{d}: {error}"));
        let is_excused = !is_the_disks || self.nodes[n].dirs[d].has_sprung();
        assert!(is_excused, "a sound disk stays online: n{n} d{d}: {error}");
    }

    /// Opens a directory of a running broker, unless it is open.
    pub fn open_dir(&mut self, n: usize, d: usize) {
        let Dir { disk, id, run: None, .. } = &self.nodes[n].dirs[d] else { return };
        let identity = Identity { cluster: CLUSTER, node: node_id(n), dir: *id };
        let journal =
            if self.journals { JOURNAL } else { JournalLimits { append_bytes: 0, ..JOURNAL } };
        let limits = CacheLimits { journal, ..CacheLimits::default() };
        let opened = LogDir::open(Arc::new(disk.clone()), ROOT.as_ref(), identity, limits);
        let Some(opened) = self.heard((n, d), opened) else { return };
        let (number, dir) = (self.schedule.number(), &mut self.nodes[n].dirs[d]);
        opened.offer_marks(&Vec::from_iter(dir.reached.clone()));
        let (open, is_recording, is_scrubbing) = Default::default();
        dir.run = Some(Run { number, dir: opened.into(), open, is_recording, is_scrubbing });
        self.follow_metadata(n);
    }

    pub fn take_offline(&mut self, n: usize, d: usize) {
        self.note(format_args!("n{n} d{d} goes offline"));
        let dir = &mut self.nodes[n].dirs[d];
        dir.note_marks();
        let Some(run) = dir.run.take() else { return };
        run.dir.close();
        dir.reached.retain(|&id, _| run.dir.holds(id));
        dir.reached.extend(run.dir.logs().iter().map(|log| (log.name().id, log.durable_mark())));
        self.follow_metadata(n);
    }

    pub fn set_full(&mut self, n: usize, d: usize, is_full: bool) {
        self.note(format_args!("n{n} d{d} is full: {is_full}"));
        self.nodes[n].dirs[d].is_full = is_full;
        self.follow_metadata(n);
    }

    /// Does what follows from a trap that has sprung.
    pub fn judge_disks(&mut self, n: usize) {
        for d in 0..2 {
            let dir = &mut self.nodes[n].dirs[d];
            if !dir.has_sprung() {
                continue;
            }
            let trap = dir.trap.unwrap();
            dir.disarm();
            // The operation may have been a sync.
            self.lose_cache(n, d);
            match trap {
                Trap::Error => {
                    self.count("disk error");
                    self.take_offline(n, d);
                    self.revive_later(n, d);
                }
                Trap::NoRoom => {
                    self.count("write without room");
                    self.fill_for_a_while(n, d);
                    self.revive_later(n, d);
                }
                Trap::Crash => {
                    self.count("crash within an operation");
                    self.kill(n);
                    self.restart_later(n);
                }
                Trap::PowerCut => {
                    self.count("power cut within an operation");
                    self.cut_power(n);
                    self.restart_later(n);
                }
            }
        }
    }

    /// Has a log that was changed synced, and in time checkpointed and its mark saved.
    pub fn keep_up(&mut self, (n, d): (usize, usize), p: usize) {
        let Some(scope) = self.dir_scope(n, d) else { return };
        let with_log = move |world: &mut World, work: &dyn Fn(&Log) -> Result<(), LogError>| {
            let outcome = world.run(n, d).open.get(&p).map_or(Ok(()), |(log, _)| work(log));
            world.heard((n, d), outcome);
        };
        if self.log_config(p).sync_appends {
            let delay_ms = self.delay() + self.delay();
            self.once(delay_ms, scope, ("sync", p), move |world| world.sync_group((n, d), p));
        }
        let [checkpoint_ms, marks_ms] = [(); 2].map(|()| match self.roughness {
            0 => 1000,
            _ => self.random.u64(..1500),
        });
        self.once(checkpoint_ms, scope, ("checkpoint", p), move |world| {
            let now_ms = world.schedule.wall_ms();
            with_log(world, &|log| log.checkpoint_if_due(now_ms));
        });
        self.once(marks_ms, scope, ("marks", 0), move |world| {
            world.nodes[n].dirs[d].note_marks();
            let saved = world.run(n, d).dir.save_marks();
            world.heard((n, d), saved);
        });
    }

    /// Makes a log durable, and now and then the others of its directory in the same group.
    fn sync_group(&mut self, (n, d): (usize, usize), p: usize) {
        let (all, run) = (self.roughness > 0 && self.random.bool(), self.run(n, d));
        let is_due = |(&other, (log, _)): (_, &(Arc<Log>, _))| {
            (log.config().sync_appends && (all || other == p)).then(|| (other, log.clone()))
        };
        let (dir, due) = (run.dir.clone(), Vec::from_iter(run.open.iter().filter_map(is_due)));
        let mut rest = Vec::from_iter(due.iter().map(|(_, log)| log.clone()));
        let journaled = dir.journal(&mut rest, |_, _| true);
        self.heard((n, d), journaled);
        for (p, log) in due {
            if rest.iter().any(|it| Arc::ptr_eq(it, &log)) {
                self.heard((n, d), log.sync());
            } else {
                // Replay takes the end of an entry as a mark.
                let marked = self.nodes[n].dirs[d].marked.entry(p).or_default();
                *marked = log.positions().end.max(*marked);
                self.count("append synced in the journal");
            }
        }
        if dir.journal_needs_checkpoint() {
            let (checkpoint, delay_ms) = (dir.begin_checkpoint(), self.delay());
            let Some(scope) = self.dir_scope(n, d) else { return };
            self.once(delay_ms, scope, ("journal", 0), move |world| {
                world.count("journal checkpoint");
                let finished = world.run(n, d).dir.finish_checkpoint(checkpoint);
                world.heard((n, d), finished);
            });
        }
    }

    /// A directory's part in a clean stop.
    pub fn finish_dir(&mut self, n: usize, d: usize) {
        self.nodes[n].dirs[d].note_marks();
        let Some(dir) = self.nodes[n].dirs[d].run.as_ref().map(|run| run.dir.clone()) else {
            return;
        };
        for log in dir.logs() {
            self.heard((n, d), log.checkpoint(self.schedule.wall_ms()));
        }
        self.heard((n, d), dir.close_journal());
        self.heard((n, d), dir.save_stop());
    }
}
