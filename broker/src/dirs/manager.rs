//! The health manager's task: it feeds each directory's [`Health`] and carries out the effects.
//!
//! Invariant: it never waits for a disk or the controller. Its mailbox is bounded by the witnesses'
//! slots, and evidence from an earlier run of a directory is dropped.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use larch_controller::Controller;
use larch_protocol::{DirId, PartitionId};
use larch_storage::health::{Effect, Evidence, Failure, Health, Input, Slot, State, Witness};
use larch_storage::log::{Mark, Region, RegionError};
use larch_storage::workers::Lane;
use larch_storage::{LogDir, StorageError};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::MissedTickBehavior;

use super::open::{Opening, Survey, Surveyed, is_a_mistake};
use super::{DirRun, DirStatus, Dirs, Setup, Threads};

const TICK: Duration = Duration::from_millis(250);

/// Tells one run of a directory from all others.
type RunId = u64;

pub(super) enum Message {
    Heard(RunId, Evidence, Slot),
    Opened(RunId, Box<Result<LogDir, StorageError>>),
    Reload(Vec<PathBuf>),
    Order(PathBuf, Order, oneshot::Sender<()>),
}

/// An operator's word on one directory.
pub(super) enum Order {
    /// With `new`, the next attempt may give an empty path an identity.
    Online {
        new: bool,
    },
    Offline,
    Drain,
    Forget,
}

struct Manager {
    setup: Setup,
    controller: Controller,
    entries: Vec<Entry>,
    last_run: RunId,
    mailbox: mpsc::UnboundedSender<Message>,
    statuses: watch::Sender<Arc<[DirStatus]>>,
}

struct Entry {
    path: PathBuf,
    id: Option<DirId>,
    health: Health,
    run_id: RunId,
    /// Those of the latest run, kept after it so that it can be seen to end.
    threads: Option<Arc<Threads>>,
    /// Whether the latest run began with a probe.
    revived: bool,
    run: Option<Arc<DirRun>>,
    /// Whether an operator has said that its next disk is a new one.
    replacing: bool,
    /// How far its logs had been synced when it went offline.
    marks: BTreeMap<PartitionId, Mark>,
}

/// Opens the surveyed directories, and returns when each is open or offline.
pub async fn start(setup: Setup, survey: Survey, controller: Controller) -> anyhow::Result<Dirs> {
    let (mailbox, mut messages) = mpsc::unbounded_channel();
    let (statuses, subscription) = watch::channel(Arc::from([]));
    let dirs = Dirs { statuses: subscription, manager: mailbox.clone() };
    let mut manager =
        Manager { setup, controller, entries: Vec::new(), last_run: 0, mailbox, statuses };
    manager.take_in(survey);

    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while manager.entries.iter().any(|entry| entry.health.is_opening() && !entry.revived) {
        if let Some(mistake) = manager.step(&mut messages, &mut ticks).await {
            return Err(mistake.into());
        }
    }
    manager.show();
    tokio::spawn(async move {
        loop {
            manager.step(&mut messages, &mut ticks).await;
        }
    });
    Ok(dirs)
}

impl Manager {
    fn take_in(&mut self, survey: Survey) {
        let found: Vec<_> = survey.found().map(|(_, identity)| identity.dir).collect();
        for Surveyed { path, found: identity, threads } in &survey.0 {
            let own = identity.as_ref().ok().copied().flatten().map(|identity| identity.dir);
            // A known directory that turns up under another path has left this one free.
            let id = own.or(self.known_at(path).filter(|id| !found.contains(id)));
            self.add(path.clone(), id).threads = Some(threads.clone());
        }
        for (at, surveyed) in survey.0.into_iter().enumerate() {
            match surveyed.found {
                _ if self.apply_flags(at) => {}
                Ok(_) => self.open(at, false),
                Err(failure) => self.feed(at, Input::Heard(Evidence::Failed(failure)), None),
            }
        }
    }

    /// Applies what an operator said in an earlier run. Returns whether it is held offline.
    fn apply_flags(&mut self, at: usize) -> bool {
        let image = self.controller.image();
        let known = image.broker(self.setup.config.node_id).zip(self.entries[at].id);
        let Some(dir) = known.and_then(|(broker, id)| broker.dir(id)) else { return false };
        self.feed(at, Input::Drain(dir.draining), None);
        if dir.held_offline {
            self.feed(at, Input::Hold, None);
        }
        dir.held_offline
    }

    fn obey(&mut self, at: usize, order: Order) {
        let entry = &mut self.entries[at];
        match order {
            Order::Online { new } => {
                entry.replacing = new && !entry.health.is_opening();
                self.feed(at, Input::Drain(false), None);
                self.feed(at, Input::Revive, None);
                self.tick();
            }
            Order::Drain => self.feed(at, Input::Drain(true), None),
            Order::Offline | Order::Forget => {
                tracing::info!(dir = %entry.path.display(), "an operator takes the directory offline");
                self.feed(at, Input::Hold, None);
                if matches!(order, Order::Forget) {
                    self.entries.remove(at);
                }
            }
        }
    }

    fn known_at(&self, path: &std::path::Path) -> Option<DirId> {
        let image = self.controller.image();
        Some(image.broker(self.setup.config.node_id)?.dir_at(path.to_str()?)?.id)
    }

    fn add(&mut self, path: PathBuf, id: Option<DirId>) -> &mut Entry {
        let health = Health::new(self.setup.config.health.revive_after.0);
        let (threads, run) = (None, None);
        self.entries.push(Entry {
            path,
            id,
            health,
            run_id: 0,
            threads,
            revived: false,
            run,
            replacing: false,
            marks: BTreeMap::new(),
        });
        self.entries.last_mut().expect("it was just pushed")
    }

    /// Handles one message or tick. Returns an operator's mistake that it met.
    async fn step(
        &mut self,
        messages: &mut mpsc::UnboundedReceiver<Message>,
        ticks: &mut tokio::time::Interval,
    ) -> Option<StorageError> {
        let message = tokio::select! {
            message = messages.recv() => message,
            _ = ticks.tick() => None,
        };
        let mut mistake = None;
        match message {
            None => self.tick(),
            Some(Message::Heard(run, evidence, slot)) => {
                self.feed(self.current(run)?, Input::Heard(evidence), Some(slot));
            }
            Some(Message::Opened(run, outcome)) => {
                mistake = outcome.as_ref().as_ref().err().filter(|it| is_a_mistake(it)).cloned();
                self.opened(self.current(run)?, *outcome);
            }
            Some(Message::Reload(paths)) => self.reload(paths),
            Some(Message::Order(path, order, done)) => {
                self.obey(self.entries.iter().position(|entry| entry.path == path)?, order);
                self.show();
                let _or_it_left = done.send(());
            }
        }
        self.show();
        mistake
    }

    fn current(&self, run: RunId) -> Option<usize> {
        self.entries.iter().position(|entry| entry.run_id == run)
    }

    fn tick(&mut self) {
        let limit = self.setup.config.health.io_timeout.0;
        for at in 0..self.entries.len() {
            let threads = self.entries[at].threads.as_ref();
            if let Some(live) = threads.filter(|threads| !threads.is_stopped()) {
                live.workers.check_for_hang(Instant::now(), limit);
            }
            let quiet = threads.is_none_or(|it| it.is_stopped() && it.workers.is_quiet());
            self.feed(at, Input::Tick { quiet }, None);
        }
    }

    fn reload(&mut self, paths: Vec<PathBuf>) {
        for entry in self.entries.iter().filter(|entry| !paths.contains(&entry.path)) {
            let path = entry.path.display();
            tracing::warn!("{path} is no longer in log_dirs, and stays in use until a restart");
        }
        for path in paths {
            if self.entries.iter().all(|entry| entry.path != path) {
                let id = self.known_at(&path);
                self.add(path, id);
                let at = self.entries.len() - 1;
                if !self.apply_flags(at) {
                    self.open(at, false);
                }
            }
        }
    }

    fn open(&mut self, at: usize, revived: bool) {
        self.last_run += 1;
        let (run_id, mailbox) = (self.last_run, self.mailbox.clone());
        let tell = move |evidence, slot| drop(mailbox.send(Message::Heard(run_id, evidence, slot)));
        let threads = self.setup.threads(Witness::new(tell));

        let image = self.controller.image();
        let known = image.broker(self.setup.config.node_id).into_iter().flat_map(|it| &it.dirs);
        let entry = &self.entries[at];
        let others = self.entries.iter().filter(|other| other.path != entry.path);
        let opening = Opening {
            path: entry.path.clone(),
            ours: self.controller.identity(),
            may_format: entry.id.is_none() || entry.replacing,
            marks: entry.marks.clone().into_iter().collect(),
            known: known.map(|dir| dir.id).collect(),
            in_use: others
                .filter(|it| !it.revived && it.health.is_opening() || it.run.is_some())
                .filter_map(|it| it.id)
                .collect(),
            suspects: revived.then(|| entry.health.suspects().clone()),
            limits: self.setup.cache_limits(self.entries.len()),
        };
        let (workers, mailbox) = (threads.workers.clone(), self.mailbox.clone());
        threads.workers.spawn(Lane::Admin, move || {
            let outcome = opening.open(workers.disk());
            outcome.as_ref().ok().inspect(|dir| _ = workers.measure(dir));
            drop(mailbox.send(Message::Opened(run_id, Box::new(outcome))));
        });
        let entry = &mut self.entries[at];
        (entry.run_id, entry.threads, entry.revived) = (run_id, Some(threads), revived);
        entry.replacing = false;
    }

    fn opened(&mut self, at: usize, outcome: Result<LogDir, StorageError>) {
        let in_use: Vec<_> =
            self.entries.iter().flat_map(|it| &it.run).map(|run| run.id()).collect();
        let entry = &mut self.entries[at];
        let Some(threads) = entry.threads.clone().filter(|_| entry.health.is_opening()) else {
            return;
        };
        let input = match outcome {
            Err(error) => Input::Heard(Evidence::Failed(Failure::from(&error))),
            Ok(dir) if in_use.contains(&dir.identity().dir) => Input::Heard(Evidence::Failed(
                Failure::new("unusable", "its disk is open under another path"),
            )),
            Ok(dir) => {
                let suspects = entry.revived.then(|| entry.health.suspects().clone());
                entry.id = Some(dir.identity().dir);
                let (dir, attention) = (Arc::new(dir), Arc::default());
                let (verifies_reads, healing) =
                    (self.setup.config.storage.verify_reads, Default::default());
                let run = DirRun { dir, threads, suspects, attention, verifies_reads, healing };
                entry.run = Some(Arc::new(run));
                tracing::info!(dir = %entry.path.display(), "the log directory is online");
                Input::Opened
            }
        };
        self.feed(at, input, None);

        // A disk that turns up under another path has left its old one, which is offline.
        let Some(run) = self.entries[at].run.clone() else { return };
        let left = |it: &mut Entry| it.id == Some(run.id()) && it.path != run.dir.root();
        for old in self.entries.extract_if(.., left) {
            old.threads.inspect(|threads| threads.stop());
            let (from, to) = (old.path.display(), run.dir.root().display());
            tracing::warn!("the disk of {from} is now at {to}; take the old path out of log_dirs");
        }
    }

    /// `slot` stays taken until the effects have been carried out.
    fn feed(&mut self, at: usize, input: Input, mut slot: Option<Slot>) {
        for effect in self.entries[at].health.handle(Instant::now(), input) {
            let entry = &mut self.entries[at];
            let dir = entry.path.display();
            match effect {
                Effect::Open => self.open(at, true),
                Effect::Stop => {
                    entry.threads.as_ref().inspect(|threads| threads.stop());
                    if let Some(run) = entry.run.take() {
                        run.dir.close();
                        entry.marks.retain(|&id, _| run.dir.holds(id));
                        let logs = run.dir.logs().into_iter();
                        entry.marks.extend(logs.map(|log| (log.name().id, log.durable_mark())));
                    }
                }
                Effect::Announce(Failure { cause, reason, .. }) => {
                    self.setup.metrics.count_failure(&entry.path, cause);
                    tracing::error!(%dir, "the log directory is offline: {reason}");
                }
                Effect::Reread(region) => self.reread(at, region, slot.take()),
                Effect::SetFull(full) => {
                    let room = entry.threads.as_ref().map(|threads| threads.workers.room());
                    match (
                        room.is_some_and(|room| room.set_full(full) != full),
                        entry.health.reason(),
                    ) {
                        (true, Some(why)) => {
                            tracing::warn!(%dir, "the log directory is full: {why}")
                        }
                        (true, None) => tracing::info!(%dir, "the log directory has room again"),
                        (false, _) => {}
                    }
                }
                Effect::SetBallast(wanted) => {
                    let Some(run) = entry.run.clone() else { continue };
                    let (workers, slot) = (run.threads.workers.clone(), slot.take());
                    workers.spawn(Lane::Admin, move || {
                        let _told = run.witness().heard(run.dir.set_ballast(wanted));
                        drop(slot);
                    });
                }
            }
        }
    }

    fn reread(&self, at: usize, region: Region, slot: Option<Slot>) {
        let entry = &self.entries[at];
        let Some(run) = entry.run.clone().filter(|_| !region.is_stale()) else { return };
        let [rereads, bytes] = self.setup.metrics.rereads(&entry.path);
        rereads.inc();
        run.threads.workers.clone().spawn(Lane::Reread, move || {
            match region.reread(|count| _ = bytes.inc_by(count as u64)) {
                Err(RegionError::File(error)) => drop(run.witness().heard(Err::<(), _>(error))),
                outcome => tracing::debug!("re-read {region:?} after a failed send: {outcome:?}"),
            }
            drop(slot);
        });
    }

    /// Lets the rest of the broker see the states, if any has changed.
    fn show(&self) {
        let status = |entry: &Entry| DirStatus {
            path: entry.path.clone(),
            id: entry.id,
            state: entry.health.state(),
            reason: entry.health.reason().map(str::to_owned),
            full: entry.health.is_full(),
            opening: entry.health.is_coming_back(),
            run: entry.run.clone().filter(|_| entry.health.state() != State::Offline),
        };
        let now: Arc<[DirStatus]> = self.entries.iter().map(status).collect();
        let facts = |it: &DirStatus| (it.id, it.state, it.reason.clone(), it.full, it.opening);
        if !self.statuses.borrow().iter().map(facts).eq(now.iter().map(facts)) {
            self.statuses.send_replace(now);
        }
    }
}
