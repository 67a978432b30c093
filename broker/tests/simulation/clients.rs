//! Producers, and the way of their batches through a broker. A batch is known by its timestamp.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use larch_broker::machine::{Fate, Reign};
use larch_protocol::batch::{Admitted, BatchBuilder, ProducerStamp, Rules, admit};
use larch_protocol::compression::Codec;
use larch_protocol::{LeaderEpoch, Offset, ProducerEpoch, ProducerId};
use larch_storage::log::{Appended, LogError, SequenceError};

use crate::schedule::Scope;
use crate::world::{World, node_index, partition_id};

const IN_FLIGHT_MAX: usize = 5;
const TIMEOUT_MS: u64 = 500;

pub struct Clients {
    /// An idempotent one for each partition.
    pub producers: Vec<Producer>,
    /// The last answer that has arrived for each batch.
    pub outcomes: BTreeMap<i64, Result<Offset, Refusal>>,
}

#[derive(Default)]
pub struct Producer {
    id: u64,
    next_sequence: i32,
    pub unacknowledged: VecDeque<Admitted>,
    /// Its broker and its lane, unless it is backing off.
    connection: Option<(usize, u64)>,
    in_flight: usize,
    has_sent: bool,
    backoff_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    NotLeader,
    TooFewReplicas,
    OutOfOrder,
    /// Its transaction has ended, or its producer has been fenced.
    Outside,
    Storage,
}

pub struct Request {
    p: usize,
    batch: Admitted,
    waits_for_all: bool,
    lane: u64,
    /// Who takes the answer, if that is the broker itself.
    then: Option<Then>,
}

type Then = Box<dyn FnOnce(&mut World, Result<Offset, Refusal>)>;

/// A batch that is written, and waits for the high watermark.
pub struct Waiter {
    request: Request,
    appended: Appended,
    reign: Arc<Reign>,
}

pub fn batch_id(batch: &Admitted) -> i64 {
    batch.header().base_timestamp
}

impl Clients {
    pub fn new(partitions: usize) -> Clients {
        let producers = (0..partitions).map(|_| Producer::default()).collect();
        Clients { producers, outcomes: BTreeMap::new() }
    }
}

/// The clients' side.
impl World {
    /// The records of a batch, and its id.
    pub fn new_records(&mut self, records: usize) -> (i64, BatchBuilder) {
        let (id, mut builder) = (self.schedule.number() as i64, BatchBuilder::new());
        (0..records).for_each(|_| builder.push(id, None, Some(&id.to_be_bytes()), &[]));
        (id, builder)
    }

    fn new_batch(&mut self, records: usize, producer: Option<ProducerStamp>) -> Admitted {
        let (id, builder) = self.new_records(records);
        admit(builder.build(Codec::None, producer), &Rules::ANY, id).unwrap()
    }

    /// Sends a batch to a broker once, without idempotence.
    pub fn produce(&mut self, n: usize, p: usize, records: usize, waits_for_all: bool) -> i64 {
        let (batch, lane) = (self.new_batch(records, None), self.schedule.number());
        let id = batch_id(&batch);
        self.request(n, Request { p, batch, waits_for_all, lane, then: None });
        id
    }

    /// Has the partition's idempotent producer send a batch until it is acknowledged.
    pub fn send(&mut self, p: usize, records: usize) -> i64 {
        let producer = &mut self.clients.producers[p];
        let (id, base_sequence) = (ProducerId(producer.id), producer.next_sequence);
        producer.next_sequence += records as i32;
        let stamp = ProducerStamp { id, epoch: ProducerEpoch(0), base_sequence };
        let batch = self.new_batch(records, Some(stamp));
        let id = batch_id(&batch);
        self.clients.producers[p].unacknowledged.push_back(batch);
        self.pump(p);
        id
    }

    /// The leader according to some broker, which may be out of date.
    pub fn believed_leader(&mut self, p: usize) -> Option<usize> {
        let running = (0..self.nodes.len()).filter(|&n| self.sender(n).is_some());
        let asked = self.random.choice(running.collect::<Vec<_>>())?;
        self.image_at(asked).partition(partition_id(p))?.leader.map(node_index)
    }

    fn pump(&mut self, p: usize) {
        let producer = &mut self.clients.producers[p];
        let Some((n, lane)) = producer.connection else {
            let backoff_ms = producer.backoff_ms;
            return self.once(backoff_ms, Scope::World, ("reconnect", p), move |world| {
                let Some(n) = world.believed_leader(p) else { return world.back_off(p) };
                let (lane, producer) = (world.schedule.number(), &mut world.clients.producers[p]);
                (producer.connection, producer.in_flight, producer.has_sent) =
                    (Some((n, lane)), 0, false);
                world.pump(p);
            });
        };
        let next = producer.unacknowledged.get(producer.in_flight);
        let Some(mut batch) = next.filter(|_| producer.in_flight < IN_FLIGHT_MAX).cloned() else {
            return;
        };
        producer.in_flight += 1;
        batch.has_predecessor = std::mem::replace(&mut producer.has_sent, true);
        let id = batch_id(&batch);
        if producer.in_flight == IN_FLIGHT_MAX {
            self.count("five batches in flight");
        }
        self.request(n, Request { p, batch, waits_for_all: true, lane, then: None });
        self.after(TIMEOUT_MS, Scope::World, "time out", move |world| {
            if world.is_awaited(p, lane, id) {
                world.back_off(p);
            }
        });
        self.pump(p);
    }

    /// Whether the producer's oldest batch is this one, on this connection.
    fn is_awaited(&self, p: usize, lane: u64, id: i64) -> bool {
        let producer = &self.clients.producers[p];
        producer.connection.is_some_and(|(_, open)| open == lane)
            && producer.unacknowledged.iter().any(|batch| batch_id(batch) == id)
    }

    fn back_off(&mut self, p: usize) {
        let producer = &mut self.clients.producers[p];
        (producer.connection, producer.backoff_ms) =
            (None, (producer.backoff_ms * 2).clamp(40, 1000));
        self.pump(p);
    }

    fn take_reply(&mut self, request: Request, outcome: Result<Offset, Refusal>) {
        let (p, lane, id) = (request.p, request.lane, batch_id(&request.batch));
        self.clients.outcomes.insert(id, outcome);
        if !self.is_awaited(p, lane, id) {
            return;
        }
        let producer = &mut self.clients.producers[p];
        let is_oldest = producer.unacknowledged.front().map(batch_id) == Some(id);
        match outcome {
            Ok(_) if is_oldest => {
                producer.unacknowledged.pop_front();
                (producer.in_flight, producer.backoff_ms) = (producer.in_flight - 1, 0);
                self.pump(p);
            }
            // The batches before it are gone, as page-cache durability allows.
            Err(Refusal::OutOfOrder) if is_oldest && self.histories[p].is_waived => {
                *producer = Producer { id: producer.id + 1, ..Producer::default() };
                self.send(p, 1);
            }
            _ => self.back_off(p),
        }
    }
}

/// The broker's side.
impl World {
    /// A broker's reign, if its metadata and its replica agree that it leads.
    pub fn leading(&mut self, n: usize, p: usize) -> Option<(LeaderEpoch, Arc<Reign>)> {
        let epoch = self.image_at(n).partition(partition_id(p))?.leader_epoch;
        let (led, reign) = self.seat(n, p)?.machine.leading()?;
        (led == epoch).then(|| (epoch, reign.clone()))
    }

    /// Has a broker write a batch, and go on once that is committed or refused.
    pub fn append(
        &mut self,
        n: usize,
        p: usize,
        batch: Admitted,
        then: impl FnOnce(&mut World, Result<Offset, Refusal>) + 'static,
    ) {
        let (lane, then) = (self.schedule.number(), Some(Box::new(then) as Then));
        let request = Request { p, batch, waits_for_all: true, lane, then };
        match self.leading(n, p) {
            None => self.respond(n, request, Err(Refusal::NotLeader)),
            Some(_) => self.submit(n, request),
        }
    }

    fn request(&mut self, n: usize, request: Request) {
        let Some(scope) = self.process_scope(n) else { return };
        self.in_order(request.lane, scope, "request", move |world| {
            match world.leading(n, request.p) {
                None => world.respond(n, request, Err(Refusal::NotLeader)),
                Some((_, reign)) if request.waits_for_all && reign.is_short() => {
                    world.respond(n, request, Err(Refusal::TooFewReplicas));
                }
                Some(_) => world.submit(n, request),
            }
        });
    }

    pub fn submit(&mut self, n: usize, request: Request) {
        let seat = self.seat(n, request.p).unwrap();
        if let Some(parked) = &mut seat.parked {
            return parked.push(request);
        }
        let (Some((epoch, reign)), scope @ Scope::Dir { d, number, .. }) =
            (seat.machine.leading(), seat.scope)
        else {
            return self.respond(n, request, Err(Refusal::NotLeader));
        };
        let (log, reign) = (seat.log.clone(), reign.clone());
        self.in_order(number, scope, "append", move |world| {
            let (Request { p, batch, .. }, end) = (&request, log.positions().end);
            let (p, id) = (*p, batch_id(batch));
            let follows = batch.header().producer.filter(|_| batch.has_predecessor);
            if world.is_trimmed(p, id)
                || world.outlasts_its_marker(p, &log, batch)
                || world.nodes[n].dirs[d].is_full
                || follows.is_some_and(|producer| !log.knows_producer(producer.id))
            {
                return world.respond(n, request, Err(Refusal::Storage));
            }
            let appended = match log.append(batch, epoch, world.schedule.wall_ms()) {
                Err(LogError::Sequence(SequenceError::OutOfOrder { .. })) => {
                    return world.respond(n, request, Err(Refusal::OutOfOrder));
                }
                Err(LogError::Sequence(_)) => {
                    world.count("batch refused after its transaction's marker");
                    return world.respond(n, request, Err(Refusal::Outside));
                }
                outcome => world.heard((n, d), outcome),
            };
            let Some(appended) = appended else {
                return world.respond(n, request, Err(Refusal::Storage));
            };
            world.note(format_args!(
                "n{n} p{p} has batch {id} at {}..{}",
                appended.base, appended.end
            ));
            world.keep_up((n, d), p);
            if appended.base < end {
                world.count("retry of a stored batch");
                let marks = batch.header().producer.filter(|_| batch.header().is_control());
                if marks.is_some_and(|it| log.open_transaction(it.id).is_some()) {
                    world.count("marker repeated within a later transaction");
                }
            }
            if !request.waits_for_all {
                world.count("write with acks=1");
                return world.respond(n, request, Ok(appended.base));
            }
            if let Some(seat) = world.seat(n, p) {
                seat.waiters.push(Waiter { request, appended, reign });
                world.answer_waiters(n, p);
            }
        });
    }

    pub fn answer_waiters(&mut self, n: usize, p: usize) {
        let seat = self.seat(n, p).unwrap();
        let is_open = seat.log.check_open().is_ok();
        for waiter in std::mem::take(&mut seat.waiters) {
            let outcome = match waiter.reign.fate(waiter.appended.end) {
                Fate::Committed => {
                    self.check_acknowledgement(p, &waiter.request.batch, waiter.appended.base);
                    Ok(waiter.appended.base)
                }
                _ if !is_open => Err(Refusal::Storage),
                Fate::Unknown => Err(Refusal::NotLeader),
                Fate::TooFewReplicas => Err(Refusal::TooFewReplicas),
                Fate::Pending => {
                    self.seat(n, p).unwrap().waiters.push(waiter);
                    continue;
                }
            };
            self.respond(n, waiter.request, outcome);
        }
    }

    fn respond(&mut self, n: usize, mut request: Request, outcome: Result<Offset, Refusal>) {
        let scope = self.process_scope(n).unwrap();
        self.in_order(request.lane, scope, "reply", move |world| match request.then.take() {
            Some(then) => then(world, outcome),
            None => world.take_reply(request, outcome),
        });
    }

    /// Has a leader give up the records before `start`, which is no higher than its watermark.
    pub fn trim(&mut self, n: usize, p: usize, start: Offset) {
        self.histories[p].trimmed = self.histories[p].trimmed.max(start);
        let seat = self.seat(n, p).unwrap();
        let (log, d, scope) = (seat.log.clone(), seat.d, seat.scope);
        self.soon(scope, "trim", move |world| {
            if world.heard((n, d), log.trim(start, world.schedule.wall_ms())).is_some() {
                world.count("trim");
            }
        });
    }
}
