//! A node with two directories and one partition, a producer, and what the node owes to it.
//!
//! Whenever a test waits, appends go on, and these are checked: no segment is appended to outside the
//! directory that the metadata names, and whichever copy serves has all that was acknowledged.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use larch_controller::{CreateTopics, Image, NewTopic, Placement, Proposal, Rejection};
use larch_protocol::batch::{self, BatchBuilder, Rules};
use larch_protocol::compression::Codec;
use larch_protocol::{ErrorCode, Offset, PartitionId, PartitionIndex, TopicId, now_ms};
use larch_storage::Op;
use larch_storage::disk::Disk;
use larch_storage::disk::sim::SimDisk;
use larch_storage::health::State;
use larch_storage::log::{Log, Patience, ReadLimits};
use larch_storage::workers::Lane;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};

use super::machine::{Harm, Process, Trap};
use crate::broker::Broker;
use crate::config::{self, Config, Durability, Span};
use crate::dirs::{DirStatus, operator};
use crate::replica::{self, Refusal, Replica};
use crate::{moves, node};

pub const ID: PartitionId = PartitionId { topic: TopicId([7; 16]), index: PartitionIndex(0) };
pub const META: &str = "/meta";
const DIRS: [&str; 2] = ["/a", "/b"];
/// Only a test that has failed waits this long.
const FOREVER: Duration = Duration::from_secs(60);
/// The disk paces the producer, so that a slow machine does not make a run longer.
const OPERATIONS_PER_APPEND: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub enum Death {
    Kill,
    PowerCut,
}

pub struct Rig {
    pub disk: SimDisk,
    /// Where the replica was made, and the other directory.
    pub source: &'static str,
    pub target: &'static str,
    node: Option<Node>,
    order: Option<JoinHandle<Result<(), Rejection>>>,
    patience: Duration,
    ledger: Arc<Ledger>,
    sent: u64,
    append_at_operation: u64,
}

struct Node {
    broker: Arc<Broker>,
    process: Arc<Process>,
    _background: JoinSet<()>,
    runtime: Runtime,
}

#[derive(Default)]
struct Ledger {
    /// By the number that each record holds.
    answers: Mutex<BTreeMap<u64, Result<Offset, Refusal>>>,
    stray_writes: Mutex<Vec<PathBuf>>,
    stirred: Notify,
}

impl Rig {
    pub fn new(seed: usize) -> Rig {
        Rig::with_patience(seed, FOREVER)
    }

    /// A node whose replica has two segments, and which waits so long for its controller.
    pub fn with_patience(seed: usize, patience: Duration) -> Rig {
        let (disk, [source, target]) = (SimDisk::new(seed as u64), DIRS);
        let (node, ledger) = (None, Arc::default());
        let mut rig = Rig {
            disk,
            source,
            target,
            node,
            order: None,
            patience,
            ledger,
            sent: 0,
            append_at_operation: 0,
        };
        rig.start();
        let topic = NewTopic {
            id: ID.topic,
            name: "t".into(),
            placement: Placement::Counts { partitions: 1, replication_factor: 1 },
            configs: vec![("segment.bytes".into(), Some("1024".into()))],
        };
        let defaults = rig.broker().topic_defaults.clone();
        rig.propose(CreateTopics { topics: vec![topic], defaults }).remove(0).unwrap();
        rig.until("the replica is served", |rig| rig.leader().is_some());
        if rig.home() == Some(target) {
            (rig.source, rig.target) = (target, source);
        }
        (0..8).for_each(|_| _ = rig.send());
        rig.until("the first records are in", |rig| rig.unanswered() == 0);
        rig
    }

    pub fn start(&mut self) {
        let mut config = Config {
            metadata_dir: META.into(),
            log_dirs: DIRS.map(PathBuf::from).into(),
            listeners: Vec::new(),
            ..Config::default()
        };
        config.storage.durability = Some(Durability::Fsync);
        config.health.io_timeout = Span(FOREVER);
        // Where the controller is silent, no operator can bring a directory back.
        let unaided = self.patience < FOREVER;
        config.health.revive_after = config::Patience(unaided.then_some(Duration::from_millis(1)));

        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let (process, mut background) = (Process::on(&self.disk), JoinSet::new());
        let starting = node::start(config, process.clone(), self.patience, &mut background);
        let broker = runtime.block_on(starting).unwrap().0;
        let (ledger, images) = (self.ledger.clone(), broker.controller.subscribe());
        let tester = thread::current().id();
        self.disk.fail_when(move |op, path, _| {
            // A directory replays its journal as it opens, before it can know that a copy is old.
            let replays = thread::current().name() == Some("larch-admin");
            let appends =
                op == Op::Write && path.extension().is_some_and(|it| it == "log") && !replays;
            if appends
                && path.parent().is_some_and(|folder| folder.ends_with("t-0"))
                && home_in(&images.borrow()).is_some_and(|home| !path.starts_with(home))
            {
                ledger.stray_writes.lock().push(path.to_owned());
            }
            if thread::current().id() != tester {
                ledger.stirred.notify_one();
            }
            None
        });
        self.node = Some(Node { broker, process, _background: background, runtime });
    }

    /// Ends the node where it stands, and every trap with it.
    pub fn die(&mut self, death: Death) {
        let Some(Node { broker, process, .. }) = self.node.take() else { return };
        self.disk.fail_from(0, nix::libc::EIO);
        process.end();
        broker
            .dirs
            .all()
            .iter()
            .flat_map(|dir| &dir.run)
            .for_each(|run| run.threads.workers.stop());
        match death {
            Death::Kill => self.disk.kill(),
            Death::PowerCut => self.disk.power_cut(),
        }
        let mut answers = self.ledger.answers.lock();
        for number in 0..self.sent {
            answers.entry(number).or_insert(Err(ErrorCode::REQUEST_TIMED_OUT.into()));
        }
    }

    pub fn restart(&mut self, death: Death) {
        self.die(death);
        self.start();
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.node.as_ref().unwrap().broker
    }

    pub fn runtime(&self) -> &Runtime {
        &self.node.as_ref().unwrap().runtime
    }

    pub fn propose<P: Proposal>(&self, proposal: P) -> P::Output {
        self.runtime().block_on(self.broker().controller.propose(proposal, FOREVER)).unwrap()
    }

    pub fn dir(&self, path: &str) -> DirStatus {
        operator::find(self.broker(), path).unwrap()
    }

    /// Waits until the order of [`Rig::move_into`] has been answered.
    pub fn await_order(&mut self) {
        self.until("the order is in", |rig| rig.order.as_ref().unwrap().is_finished());
    }

    pub fn bring_online(&mut self, path: &str) {
        self.runtime().block_on(operator::online(self.broker(), path)).unwrap();
        self.until("it is online", |rig| rig.dir(path).state == State::Online);
    }

    /// A trap for the calls under `root`.
    pub fn trap(
        &self,
        root: &'static str,
        harm: Harm,
        spared: usize,
        watched: impl Fn(Op, &Path) -> bool + Send + Sync + 'static,
    ) -> Trap {
        Trap::set(&self.disk, harm, spared, move |op, at| at.starts_with(root) && watched(op, at))
    }

    /// Orders the move to the target, and runs until `trap` springs or the move is over.
    pub fn move_into(&mut self, trap: &Trap) -> Option<PathBuf> {
        let (broker, to) = (self.broker().clone(), self.dir(self.target));
        self.order =
            Some(self.runtime().spawn(async move { moves::begin(&broker, ID, &to).await }));
        self.until("the trap springs or the move ends", |rig| {
            trap.sprung().is_some() || rig.home() == Some(rig.target) && rig.is_tidy()
        });
        trap.sprung().or_else(|| trap.lift())
    }

    pub fn placed(&self) -> Option<larch_controller::Replica> {
        moves::placed(self.broker(), &self.broker().image(), ID)
    }

    /// The directory that the metadata names.
    pub fn home(&self) -> Option<&'static str> {
        home_in(&self.broker().image())
    }

    /// The copy that a client would be served from.
    pub fn leader(&self) -> Option<Arc<Replica>> {
        replica::leading(self.broker(), &self.broker().image(), "t", 0, None).ok()
    }

    /// The folders in both directories, but for their journals.
    pub fn folders(&self) -> Vec<String> {
        let within = |dir: &'static str| {
            let entries = self.disk.list(dir.as_ref()).unwrap_or_default().into_iter();
            let folders = entries.filter(|it| it.is_folder && it.name != "journal");
            folders.map(move |it| format!("{dir}/{}", it.name))
        };
        DIRS.into_iter().flat_map(within).collect()
    }

    /// Whether no move is pending, and the copy that the metadata names serves and is the only one.
    fn is_tidy(&self) -> bool {
        let Some((home, leader)) = self.home().zip(self.leader()) else { return false };
        let runs = DIRS.map(|path| self.dir(path).run);
        self.placed().is_some_and(|it| it.moving.is_none())
            && leader.dir.dir.root() == Path::new(home)
            && runs.iter().flatten().map(|run| run.dir.replicas().len()).sum::<usize>() == 1
            && self.folders() == [format!("{home}/t-0")]
    }

    /// Sends a record as Produce does with `acks=all`, and returns its number.
    pub fn send(&mut self) -> Option<u64> {
        let (leader, number, mut builder) = (self.leader()?, self.sent, BatchBuilder::new());
        builder.push(now_ms(), None, Some(&number.to_be_bytes().repeat(12)), &[]);
        let batch = batch::admit(builder.build(Codec::None, None), &Rules::ANY, now_ms()).unwrap();
        let (written, ledger) = (leader.append(batch), self.ledger.clone());
        self.runtime().spawn(async move {
            let answer = async {
                let written = written.await?;
                written.committed().await.map(|()| written.appended.base)
            };
            let answer = answer.await;
            ledger.answers.lock().insert(number, answer);
            ledger.stirred.notify_one();
        });
        self.sent += 1;
        Some(number)
    }

    pub fn answer(&self, number: u64) -> Option<Result<Offset, Refusal>> {
        self.ledger.answers.lock().get(&number).cloned()
    }

    pub fn unanswered(&self) -> usize {
        self.sent as usize - self.ledger.answers.lock().len()
    }

    pub fn refusals(&self) -> Vec<Refusal> {
        self.ledger.answers.lock().values().filter_map(|it| it.clone().err()).collect()
    }

    fn acknowledged(&self) -> Vec<(u64, Offset)> {
        let answers = self.ledger.answers.lock();
        answers.iter().filter_map(|(&number, it)| Some((number, *it.as_ref().ok()?))).collect()
    }

    /// Runs the node and the producer until `done`.
    pub fn until(&mut self, what: &str, done: impl Fn(&Rig) -> bool) {
        let deadline = Instant::now() + FOREVER;
        loop {
            assert_eq!(*self.ledger.stray_writes.lock(), [] as [PathBuf; 0], "two copies are live");
            if let Some((leader, (_, last))) = self.leader().zip(self.acknowledged().pop()) {
                assert!(
                    leader.log.positions().end > last,
                    "{:?} serves without {last}",
                    leader.log
                );
            }
            let before = self.disk.operations();
            if done(self) {
                return;
            }
            // Looking at the disk is no reason to append.
            self.append_at_operation += self.disk.operations() - before;
            if self.disk.operations() >= self.append_at_operation {
                self.append_at_operation = self.disk.operations() + OPERATIONS_PER_APPEND;
                self.send();
            }
            let state = || (self.placed(), self.folders(), DIRS.map(|it| self.dir(it).reason));
            assert!(Instant::now() < deadline, "in vain until {what}: {:?}", state());
            let stirred = self.ledger.stirred.notified();
            let pause = async {
                tokio::task::yield_now().await;
                tokio::time::timeout(Duration::from_millis(20), stirred).await
            };
            let _or_time_to_look = self.runtime().block_on(pause);
        }
    }

    /// Waits until one copy is left, and checks that it takes a record, and has every acknowledged
    /// one at its offset, with none twice or out of order. Returns its directory.
    pub fn assert_whole(&mut self) -> &'static str {
        loop {
            self.until("one copy is left", |rig| {
                rig.is_tidy()
                    && !rig.dir(rig.home().unwrap()).full
                    && rig.leader().is_some_and(|it| it.log.check_open().is_ok())
            });
            let Some(number) = self.send() else { continue };
            self.until("a record is answered", |rig| rig.answer(number).is_some());
            if self.answer(number).unwrap().is_ok() {
                break;
            }
            assert!(self.refusals().len() < 1000, "{:?}", self.answer(number));
        }
        let (acknowledged, leader) = (self.acknowledged(), self.leader().unwrap());
        let log = leader.log.clone();
        let stored = self.runtime().block_on(leader.dir.on(Lane::Read, move || numbers_in(&log)));
        let stored = stored.unwrap();
        assert!(stored.is_sorted_by(|a, b| a < b), "out of order: {stored:?}");
        for (number, offset) in acknowledged {
            assert_eq!(stored.get(offset.0 as usize), Some(&number), "the record at {offset}");
        }
        self.home().unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.die(Death::Kill);
    }
}

fn home_in(image: &Image) -> Option<&'static str> {
    let replica = image.partition(ID)?.replicas[0];
    let path = &image.broker(replica.node)?.dir(replica.dir?)?.path;
    DIRS.into_iter().find(|dir| dir == path)
}

fn numbers_in(log: &Log) -> Vec<u64> {
    let limits = ReadLimits { end: log.positions().end, bytes_max: usize::MAX, at_least_one: true };
    let mut numbers = Vec::new();
    while let Some(region) =
        log.read(Offset(numbers.len() as u64), limits, Patience::Wait).unwrap().region
    {
        for batch in batch::batches(&region.read_all().unwrap()).map(Result::unwrap) {
            batch.verify_crc().unwrap();
            let body = batch.body(usize::MAX).unwrap();
            let record = batch.header.records(&body).next().unwrap().unwrap();
            numbers.push(u64::from_be_bytes(record.value.unwrap()[..8].try_into().unwrap()));
        }
    }
    numbers
}
