//! The way of a transaction's requests and markers to a broker. Any may be lost, late or repeated.

use std::rc::Rc;

use larch_coordinator::transactions::{Joining, Producer};
use larch_protocol::ErrorCode;
use larch_protocol::batch::{Admitted, Marker};

use crate::clients::Refusal;
use crate::schedule::Scope;
use crate::shard::{Grant, Question, Reply};
use crate::world::{World, node_index, partition_id};

/// What a transactional producer sends.
#[derive(Clone, Debug)]
pub enum Call {
    Ask(Question),
    /// With what its leader asks the coordinator.
    Produce(usize, Admitted, Joining),
}

/// It names the producer, if that has been given an epoch.
pub type Answer = Result<Option<Producer>, ErrorCode>;

impl World {
    /// Sends a call to the broker that some broker names for it.
    pub fn call(&mut self, call: Call, then: impl Fn(&mut World, Answer) + Copy + 'static) {
        let (p, what) = match call {
            Call::Ask(_) => (self.coordinated.unwrap(), "question"),
            Call::Produce(p, ..) => (p, "produce"),
        };
        let Some(n) = self.believed_leader(p) else { return };
        let answer = move |world: &mut World, answer| {
            world.soon(Scope::World, "answer", move |world| then(world, answer));
        };
        self.post(n, what, move |world| match call.clone() {
            Call::Ask(question) => {
                let name = |it| if let Grant::Producer(it) = it { Some(it) } else { None };
                world.ask(n, question, Rc::new(move |world, it| answer(world, it.map(name))));
            }
            Call::Produce(p, batch, joining) => world.vouch((n, p), batch, joining, answer),
        });
    }

    /// The next batch of a transaction that its log has open needs no asking.
    fn vouch(
        &mut self,
        (n, p): (usize, usize),
        batch: Admitted,
        joining: Joining,
        then: impl Fn(&mut World, Answer) + Copy + 'static,
    ) {
        let write = move |world: &mut World, batch| {
            world.append(n, p, batch, move |world, outcome| {
                then(world, outcome.map(|_| None).map_err(code));
            });
        };
        if self.leading(n, p).is_none() {
            return then(self, Err(code(Refusal::NotLeader)));
        }
        let Producer { id, epoch } = joining.producer;
        if self.seat(n, p).unwrap().log.open_transaction(id).is_some_and(|it| it.epoch == epoch) {
            return write(self, batch);
        }
        let Some(coordinator) = self.reachable_leader(n, self.coordinated.unwrap()) else { return };
        let home = self.process_scope(n).unwrap();
        let reply: Reply = Rc::new(move |world, verdict| {
            if !(world.is_alive(home) && world.carries(coordinator, n)) {
                return;
            }
            let batch = batch.clone();
            world.post(n, "verdict", move |world| match verdict {
                Ok(Grant::Serial(serial)) => {
                    let mut batch = batch.clone();
                    batch.vouched_for = Some(serial);
                    write(world, batch);
                }
                refused => then(world, refused.map(|_| None)),
            });
        });
        self.post(coordinator, "join", move |world| {
            world.ask(coordinator, Question::Join(joining.clone()), reply.clone());
        });
    }

    /// Has a coordinator send a marker once. It hears only of success.
    pub fn send_marker(
        &mut self,
        from: usize,
        p: usize,
        marker: Marker,
        done: impl FnOnce(&mut World) + Clone + 'static,
    ) {
        let Some(n) = self.reachable_leader(from, p) else { return };
        let home = self.process_scope(from).unwrap();
        self.post(n, "marker", move |world| {
            let (batch, done) = (world.marker_batch(marker), done.clone());
            world.append(n, p, batch, move |world, outcome| {
                if outcome.is_ok() && world.carries(n, from) {
                    world.soon(home, "marked", done);
                }
            });
        });
    }

    fn reachable_leader(&self, from: usize, p: usize) -> Option<usize> {
        let leader = self.image_at(from).partition(partition_id(p))?.leader.map(node_index);
        leader.filter(|&to| self.carries(from, to))
    }

    /// Now and then a message arrives late, or twice.
    fn post(
        &mut self,
        n: usize,
        what: &'static str,
        arrive: impl Fn(&mut World) + Clone + 'static,
    ) {
        let Some(scope) = self.process_scope(n) else { return };
        let luck = if self.roughness > 0 { self.random.u8(..12) } else { u8::MAX };
        if luck < 3 {
            let most_ms = self.random.choice([80, 250, 1000]).unwrap();
            let delay_ms = self.random.u64(..most_ms);
            self.producers.await_copy(self.schedule.now_ms + delay_ms);
            self.after(delay_ms, scope, what, arrive.clone());
        }
        if luck > 0 {
            self.soon(scope, what, arrive);
        }
    }
}

fn code(refusal: Refusal) -> ErrorCode {
    match refusal {
        Refusal::NotLeader => ErrorCode::NOT_LEADER_OR_FOLLOWER,
        Refusal::TooFewReplicas => ErrorCode::NOT_ENOUGH_REPLICAS,
        Refusal::OutOfOrder => ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER,
        Refusal::Outside => ErrorCode::INVALID_TXN_STATE,
        Refusal::Storage => ErrorCode::KAFKA_STORAGE_ERROR,
    }
}
