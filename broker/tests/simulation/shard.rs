//! The transaction coordinator, on whichever broker leads its partition. Each leader loads it from
//! the log, and lets no answer or marker leave before its records are committed.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use larch_coordinator::transactions::{
    Delivery, Ending, Id, Joining, Output, Phase, Producer, Record, Settings, Store, Transactions,
};
use larch_coordinator::{Now, Waiter};
use larch_protocol::batch::{self, BatchBuilder, Marker, Outcome, Rules, admit};
use larch_protocol::compression::Codec;
use larch_protocol::{ErrorCode, LeaderEpoch, Offset, ProducerId, TxnSerial};
use larch_storage::log::Log;

use crate::schedule::Scope;
use crate::world::{World, partition_index};

const RELOAD_AFTER_MS: u64 = 50;
const MARK_AGAIN_MS: u64 = 150;
const ID_EXPIRY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub enum Question {
    Init { id: String, timeout_ms: i32, was: Option<Producer> },
    Join(Joining),
    End { id: String, sender: Producer, outcome: Outcome, ending: Ending, transaction: usize },
}

#[derive(Clone, Copy, Debug)]
pub enum Grant {
    Producer(Producer),
    Serial(TxnSerial),
}

/// Takes the answer to each copy of a question.
pub type Reply = Rc<dyn Fn(&mut World, Result<Grant, ErrorCode>)>;
type Release = Box<dyn FnOnce(&mut World)>;

/// One load, and the service that follows it.
pub struct Shard {
    number: u64,
    epoch: LeaderEpoch,
    /// What was read, until the log is committed to this end.
    loaded: Option<(Store, Offset)>,
    desk: Option<Desk>,
}

struct Desk {
    machine: Transactions,
    /// The next write, with its id, and what waits for it.
    batch: (i64, BatchBuilder),
    held: Vec<Release>,
    must_write: bool,
    /// What waits for the write that is under way.
    writing: Option<Vec<Release>>,
    waiting: BTreeMap<Waiter, Release>,
    /// The partitions that each marker has yet to reach.
    unmarked: BTreeMap<Id, (Marker, BTreeSet<usize>)>,
    wakes_at: Option<Instant>,
}

/// A broker, and the number of its shard.
type At = (usize, u64);

impl Shard {
    /// `None` while it loads.
    pub fn store(&self) -> Option<&Store> {
        Some(self.desk.as_ref()?.machine.store())
    }
}

impl Question {
    fn id(&self) -> &str {
        let (Question::Init { id, .. }
        | Question::Join(Joining { id, .. })
        | Question::End { id, .. }) = self;
        id
    }
}

pub fn has_markers_under_way(store: &Store) -> bool {
    store.entries().any(|(_, entry)| matches!(entry.phase, Phase::Ending(_)))
}

/// Loading.
impl World {
    /// Ends a step: the shard lasts as long as the broker's leader epoch.
    pub fn watch_shard(&mut self, n: usize) {
        let Some(p) = self.coordinated.filter(|_| self.nodes[n].process.is_some()) else { return };
        let epoch = self.leading(n, p).map(|(epoch, _)| epoch);
        if self.process(n).shard.as_ref().map(|it| it.epoch) != epoch {
            self.process(n).shard = None;
            epoch.inspect(|&epoch| self.load(n, epoch, 0));
        }
        let committed = self.seat(n, p).map(|seat| seat.log.committed());
        let Some(shard) = &mut self.process(n).shard else { return };
        if let Some((store, _)) = shard.loaded.take_if(|(_, end)| Some(*end) <= committed) {
            let at = (n, shard.number);
            self.take_over(at, store);
        }
    }

    fn load(&mut self, n: usize, epoch: LeaderEpoch, pause_ms: u64) {
        let (number, p) = (self.schedule.number(), self.coordinated.unwrap());
        self.process(n).shard = Some(Shard { number, epoch, loaded: None, desk: None });
        let process = self.process_scope(n).unwrap();
        self.after(pause_ms, process, "load", move |world| {
            let dir = world.seat(n, p).map(|it| it.scope);
            let Some(dir @ Scope::Dir { number: lane, .. }) = dir else { return };
            // A broker waits for its last write before it loads.
            world.in_order(lane, process, "load", move |world| {
                if world.shard((n, number)).is_none() {
                    return;
                }
                let unmoved = world.seat(n, p).filter(|it| it.scope == dir && it.parked.is_none());
                let log = unmoved.map(|it| it.log.clone());
                match log.and_then(|log| world.replay(&log)) {
                    None => world.load(n, epoch, RELOAD_AFTER_MS),
                    loaded => world.shard((n, number)).unwrap().loaded = loaded,
                }
            });
        });
    }

    /// Records without a key are not the machine's.
    fn replay(&mut self, log: &Log) -> Option<(Store, Offset)> {
        let (mut store, mut next, end) = (Store::default(), Offset(0), log.positions().end);
        while next < end {
            let (_, bytes) = self.read_whole(log, Log::read, next..end, usize::MAX)?;
            for batch in batch::batches(&bytes).map(Result::unwrap) {
                let body = batch.body(usize::MAX).unwrap();
                for record in batch.header.records(&body).map(Result::unwrap) {
                    record
                        .key
                        .inspect(|key| store.apply(Record::decode(key, record.value).unwrap()));
                }
                next = batch.header.end_offset();
            }
        }
        Some((store, end))
    }

    fn take_over(&mut self, at: At, store: Store) {
        self.note(format_args!("n{} coordinates {store:?}", at.0));
        if has_markers_under_way(&store) {
            self.count("new coordinator with markers under way");
        }
        let settings = Settings { id_expiry: ID_EXPIRY, ..Settings::default() };
        let machine = Transactions::new(settings, store, self.now());
        let batch = (self.schedule.number() as i64, BatchBuilder::new());
        let (held, must_write, writing, waiting, unmarked, wakes_at) = Default::default();
        self.shard(at).unwrap().desk =
            Some(Desk { machine, batch, held, must_write, writing, waiting, unmarked, wakes_at });
        self.end_round(at);
    }

    fn shard(&mut self, (n, number): At) -> Option<&mut Shard> {
        self.process(n).shard.as_mut().filter(|it| it.number == number)
    }

    fn desk(&mut self, at: At) -> Option<&mut Desk> {
        self.shard(at)?.desk.as_mut()
    }

    fn now(&self) -> Now {
        Now { instant: self.schedule.instant(), wall_ms: self.schedule.wall_ms() }
    }
}

/// Serving. A shard that ends drops the answers that it holds.
impl World {
    pub fn ask(&mut self, n: usize, question: Question, reply: Reply) {
        self.decide(n, question, reply, true);
    }

    fn decide(&mut self, n: usize, question: Question, reply: Reply, may_wait: bool) {
        if self.passes_for_the_next(&question) {
            return;
        }
        let (now, number) = (self.now(), self.schedule.number());
        let Some(Shard { number: shard, desk: Some(desk), .. }) = &mut self.process(n).shard else {
            return reply(self, Err(ErrorCode::NOT_COORDINATOR));
        };
        let (at, batch, machine) = ((n, *shard), desk.batch.0, &mut desk.machine);
        let was_open =
            machine.store().get(question.id()).is_some_and(|it| it.phase == Phase::Ongoing);
        let answer = match question {
            Question::Init { ref id, timeout_ms, was } => {
                let spare = ProducerId(u64::from(u32::MAX) + number);
                machine.init(now, id, timeout_ms, was, spare).map(Grant::Producer)
            }
            Question::Join(ref joining) => machine.join(now, joining).map(Grant::Serial),
            Question::End { ref id, sender, outcome, ending, .. } => {
                machine.end(now, id, sender, outcome, ending).map(Grant::Producer)
            }
        };
        desk.must_write |= !matches!(answer, Ok(Grant::Serial(_)));
        if may_wait && answer.is_err_and(|code| code == ErrorCode::CONCURRENT_TRANSACTIONS) {
            let (waiter, again) = (Waiter(number), question.clone());
            machine.await_markers(now, question.id(), waiter);
            desk.waiting.insert(waiter, Box::new(move |it| it.decide(n, again, reply, false)));
        } else {
            desk.held.push(Box::new(move |world| reply(world, answer)));
        }
        self.note(format_args!("n{n} has {answer:?} for {question:?}, after batch {batch}"));
        if was_open {
            self.note_decision(&question, answer, batch);
        }
        self.end_round(at);
    }

    fn end_round(&mut self, at @ (n, _): At) {
        let (now, next_id) = (self.now(), self.schedule.number() as i64);
        let (scope, desk) = (self.process_scope(n).unwrap(), self.desk(at).unwrap());
        let open = |it: &Transactions| {
            it.store().entries().filter(|(_, entry)| entry.phase == Phase::Ongoing).count()
        };
        let open_before = open(&desk.machine);
        desk.machine.tick(now);
        let has_timed_out = open(&desk.machine) < open_before;

        let Output { records, deliveries, woken } = desk.machine.take_output();
        let (id, builder) = &mut desk.batch;
        for (key, value) in records.iter().map(Record::encode) {
            builder.push(*id, Some(&key), value.as_deref(), &[]);
        }
        if std::mem::take(&mut desk.must_write) && builder.record_count() == 0 {
            builder.push(*id, None, None, &[]);
        }
        desk.held.extend(woken.iter().map(|waiter| desk.waiting.remove(waiter).unwrap()));
        for delivery in deliveries {
            desk.held.push(Box::new(move |world| world.deliver(at, delivery)));
        }

        let is_sooner = |&at: &Instant| desk.wakes_at.is_none_or(|known| at < known);
        let wakes_at = desk.machine.deadline().filter(is_sooner);
        desk.wakes_at = wakes_at.or(desk.wakes_at);
        match (&mut desk.writing, builder.record_count()) {
            (Some(held), 0) => held.append(&mut desk.held),
            (Some(_), _) => {}
            (None, 0) => {
                let held = std::mem::take(&mut desk.held);
                held.into_iter().for_each(|release| self.soon(scope, "release", release));
            }
            (None, _) => {
                desk.writing = Some(std::mem::take(&mut desk.held));
                let (_, builder) =
                    std::mem::replace(&mut desk.batch, (next_id, BatchBuilder::new()));
                self.write_records(at, builder);
            }
        }
        if has_timed_out {
            self.count("transaction timed out");
        }
        let Some(wakes_at) = wakes_at else { return };
        self.after((wakes_at - now.instant).as_millis() as u64, scope, "wake", move |world| {
            if let Some(desk) = world.desk(at).filter(|it| it.wakes_at == Some(wakes_at)) {
                desk.wakes_at = None;
                world.end_round(at);
            }
        });
    }

    fn write_records(&mut self, at @ (n, _): At, builder: BatchBuilder) {
        let batch = builder.build(Codec::None, None);
        let batch = admit(batch, &Rules::ANY, self.schedule.wall_ms()).unwrap();
        self.append(n, self.coordinated.unwrap(), batch, move |world, outcome| {
            let scope = world.process_scope(n).unwrap();
            let Some(Shard { epoch, desk: Some(desk), .. }) = world.shard(at) else { return };
            let (epoch, held) = (*epoch, desk.writing.take().unwrap());
            if outcome.is_err() {
                world.count("coordinator loaded again after a failed write");
                return world.load(n, epoch, RELOAD_AFTER_MS);
            }
            held.into_iter().for_each(|release| world.soon(scope, "release", release));
            world.end_round(at);
        });
    }

    fn deliver(&mut self, at: At, Delivery { id, marker, partitions }: Delivery) {
        let Some(desk) = self.desk(at) else { return };
        let partitions = BTreeSet::from_iter(partitions.into_iter().map(partition_index));
        desk.unmarked.insert(id.clone(), (marker, partitions.clone()));
        partitions.into_iter().for_each(|p| self.mark_until_done(at, id.clone(), marker, p));
    }

    fn unmarked(&mut self, at: At, id: &Id, marker: Marker) -> Option<&mut BTreeSet<usize>> {
        let (known, partitions) = self.desk(at)?.unmarked.get_mut(id)?;
        (*known == marker).then_some(partitions)
    }

    fn mark_until_done(&mut self, at @ (n, _): At, id: Id, marker: Marker, p: usize) {
        if !self.unmarked(at, &id, marker).is_some_and(|left| left.contains(&p)) {
            return;
        }
        let (scope, same) = (self.process_scope(n).unwrap(), id.clone());
        self.after(MARK_AGAIN_MS, scope, "mark", move |it| it.mark_until_done(at, same, marker, p));
        self.send_marker(n, p, marker, move |world| {
            let (now, Some(left)) = (world.now(), world.unmarked(at, &id, marker)) else { return };
            if left.remove(&p) && left.is_empty() {
                world.desk(at).unwrap().machine.delivered(now, &id, marker);
                world.end_round(at);
            }
        });
    }
}
