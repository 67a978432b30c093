//! Transactional producers. Each does one task at a time, and repeats its call until it is answered.

use std::collections::{BTreeMap, VecDeque};

use larch_coordinator::transactions::{Ending, Joining, Producer};
use larch_protocol::ErrorCode;
use larch_protocol::batch::{Outcome, ProducerStamp};

use crate::exchange::{Answer, Call};
use crate::schedule::Scope;
use crate::shard::Question;
use crate::world::{World, partition_id};

pub const IDS: usize = 2;
pub const NEW_EPOCH: Ending = Ending::NewEpoch { spare: None };

const RETRY_MIN_MS: u64 = 60;
const RETRY_MAX_MS: u64 = 500;
const PATIENCE_MS: u64 = 800;

#[derive(Default)]
pub struct Producers {
    pub instances: Vec<Instance>,
    /// By then every late message has arrived.
    quiet_at_ms: u64,
}

/// One run of an application.
pub struct Instance {
    id: usize,
    ending: Ending,
    timeout_ms: i32,
    producer: Option<Producer>,
    sequences: BTreeMap<usize, i32>,
    transaction: Option<usize>,
    tasks: VecDeque<Task>,
    /// The task in hand, with a number that tells its answers from those to earlier ones.
    turn: Option<(u64, Task)>,
    /// All that it has sent, and the last answer that it has heeded.
    pub calls: Vec<Call>,
    pub answer: Option<Answer>,
    is_gone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Init,
    Begin,
    Add(usize),
    /// Once its patience is over it aborts, though the batch may still be on its way.
    Write {
        p: usize,
        records: usize,
        patience_ms: u64,
    },
    Rest(u64),
    End(Outcome),
    Vanish,
}

impl Producers {
    pub fn await_copy(&mut self, at_ms: u64) {
        self.quiet_at_ms = self.quiet_at_ms.max(at_ms);
    }
}

impl Instance {
    pub fn is_busy(&self) -> bool {
        self.turn.is_some()
    }

    /// The tasks that write one batch.
    pub fn write(&self, p: usize, records: usize, patience_ms: u64) -> Vec<Task> {
        let add = (self.ending == Ending::SameEpoch).then_some(Task::Add(p));
        add.into_iter().chain([Task::Write { p, records, patience_ms }]).collect()
    }

    /// A batch whose fate is unknown must not pass for one of the next transaction (KIP-360).
    fn give_up(&mut self) {
        while self.tasks.pop_front_if(|it| *it != Task::Begin).is_some() {}
        if self.ending == Ending::SameEpoch {
            self.tasks.push_front(Task::Init);
        }
        self.tasks.push_front(Task::End(Outcome::Abort));
    }

    fn vanish(&mut self) {
        (self.is_gone, self.tasks) = (true, VecDeque::new());
    }
}

/// The load.
impl World {
    pub fn new_instance(&mut self, id: usize, ending: Ending, timeout_ms: i32) -> usize {
        let (producer, sequences, transaction, tasks, turn, calls, answer) = Default::default();
        self.producers.instances.push(Instance {
            id,
            ending,
            timeout_ms,
            producer,
            sequences,
            transaction,
            tasks,
            turn,
            calls,
            answer,
            is_gone: false,
        });
        let i = self.producers.instances.len() - 1;
        self.assign(i, [Task::Init]);
        i
    }

    pub fn assign(&mut self, i: usize, tasks: impl IntoIterator<Item = Task>) {
        self.producers.instances[i].tasks.extend(tasks);
        self.proceed(i);
    }

    /// Gives each id another transaction, at times by a new instance while the old one goes on.
    pub fn transact_some(&mut self) {
        let Some(partitions) = self.coordinated else { return };
        for id in 0..IDS {
            let all = self.producers.instances.iter().enumerate();
            let live = all.filter(|(_, it)| it.id == id && !it.is_gone).map(|(i, _)| i);
            let chosen = self.random.choice(Vec::from_iter(live));
            let i = match chosen {
                Some(i) if self.producers.instances[i].tasks.contains(&Task::Begin) => continue,
                Some(i) if !self.one_in(10) => i,
                _ => {
                    let ending = self.random.choice([Ending::SameEpoch, NEW_EPOCH]).unwrap();
                    let timeout_ms = self.random.choice([150, 600, 1500]).unwrap();
                    self.new_instance(id, ending, timeout_ms)
                }
            };
            let mut tasks = vec![Task::Begin];
            for _ in 0..self.random.usize(1..=3) {
                let p = self.random.usize(..partitions);
                let patience_ms = if self.one_in(10) { self.random.u64(..20) } else { PATIENCE_MS };
                let records = self.random.usize(1..=3);
                tasks.extend(self.producers.instances[i].write(p, records, patience_ms));
            }
            if self.one_in(6) {
                tasks.push(Task::Rest(self.random.u64(..300)));
            }
            tasks.push(match self.random.u8(..12) {
                0 => Task::Vanish,
                1..5 => Task::End(Outcome::Abort),
                _ => Task::End(Outcome::Commit),
            });
            self.assign(i, tasks);
        }
    }

    /// Has a new instance of each id commit a transaction that writes to every partition.
    pub fn commit_everywhere(&mut self) {
        for id in 0..IDS {
            let ending = self.random.choice([Ending::SameEpoch, NEW_EPOCH]).unwrap();
            let i = self.new_instance(id, ending, 60_000);
            let write = |p| self.producers.instances[i].write(p, 1, u32::MAX.into());
            let writes = Vec::from_iter((0..self.coordinated.unwrap()).flat_map(write));
            self.assign(i, [&[Task::Begin], &writes[..], &[Task::End(Outcome::Commit)]].concat());
        }
    }

    pub fn unanswered(&self) -> Option<String> {
        let busy = self.producers.instances.iter().position(Instance::is_busy);
        let turn = |i: usize| self.producers.instances[i].turn;
        busy.map(|i| format!("every producer is answered: instance {i} is at {:?}", turn(i)))
            .or((self.schedule.now_ms <= self.producers.quiet_at_ms).then(|| "a late copy".into()))
    }

    /// Without a new epoch nobody can tell a late EndTxn from that of the producer's next
    /// transaction (KIP-890). So none is that late.
    pub fn passes_for_the_next(&self, question: &Question) -> bool {
        let &Question::End { sender, ending: Ending::SameEpoch, transaction, .. } = question else {
            return false;
        };
        let mut all = self.producers.instances.iter();
        all.any(|it| it.producer == Some(sender) && it.transaction > Some(transaction))
    }
}

/// One instance's work.
impl World {
    fn proceed(&mut self, i: usize) {
        let (turn, it) = (self.schedule.number(), &mut self.producers.instances[i]);
        let is_idle = !it.is_busy();
        let Some(task) = it.tasks.pop_front_if(|_| is_idle) else { return };
        it.turn = Some((turn, task));
        let (id, producer, ending) = (format!("t{}", it.id), it.producer, it.ending);
        let joining = |p, adds| {
            let (producer, partitions) = (producer.unwrap(), vec![partition_id(p)]);
            Joining { id: id.clone(), producer, partitions, adds }
        };
        let call = match task {
            Task::Init => {
                Call::Ask(Question::Init { id, timeout_ms: it.timeout_ms, was: producer })
            }
            Task::Add(p) => Call::Ask(Question::Join(joining(p, true))),
            Task::End(outcome) => {
                let (sender, transaction) = (producer.unwrap(), it.transaction.unwrap());
                Call::Ask(Question::End { id, sender, outcome, ending, transaction })
            }
            Task::Write { p, records, patience_ms } => {
                let (Producer { id, epoch }, next) =
                    (producer.unwrap(), it.sequences.entry(p).or_default());
                let base_sequence = std::mem::replace(next, *next + records as i32);
                let (stamp, transaction) =
                    (ProducerStamp { id, epoch, base_sequence }, it.transaction.unwrap());
                let batch = self.transactional_batch(transaction, p, records, stamp);
                self.after(patience_ms, Scope::World, "give up", move |world| {
                    world.heed(i, turn, Err(ErrorCode::TRANSACTION_ABORTABLE));
                });
                Call::Produce(p, batch, joining(p, ending != Ending::SameEpoch))
            }
            Task::Rest(span_ms) => {
                return self.after(span_ms, Scope::World, "rest", move |world| {
                    world.heed(i, turn, Ok(None));
                });
            }
            Task::Begin => {
                it.transaction = Some(self.outcomes.begin());
                return self.heed(i, turn, Ok(None));
            }
            Task::Vanish => {
                it.vanish();
                return self.heed(i, turn, Ok(None));
            }
        };
        self.producers.instances[i].calls.push(call.clone());
        self.persist(i, turn, call, RETRY_MIN_MS);
    }

    fn persist(&mut self, i: usize, turn: u64, call: Call, pause_ms: u64) {
        if self.producers.instances[i].turn.is_some_and(|(current, _)| current == turn) {
            self.call(call.clone(), move |world, answer| world.heed(i, turn, answer));
            self.after(pause_ms, Scope::World, "call again", move |world| {
                world.persist(i, turn, call, RETRY_MAX_MS.min(2 * pause_ms));
            });
        }
    }

    fn heed(&mut self, i: usize, turn: u64, answer: Answer) {
        let it = &mut self.producers.instances[i];
        let is_final = answer
            .err()
            .is_none_or(|code| !code.is_retriable() && code != ErrorCode::CONCURRENT_TRANSACTIONS);
        let Some((_, task)) = it.turn.take_if(|it| it.0 == turn && is_final) else { return };
        if task != Task::Begin {
            it.answer = Some(answer);
        }
        match (task, answer) {
            (_, Ok(Some(named))) if it.producer != Some(named) => {
                (it.producer, it.sequences) = (Some(named), BTreeMap::new());
            }
            (_, Ok(_)) => {}
            (Task::Init, Err(_)) => it.vanish(),
            (Task::End(_), Err(_)) if it.tasks.front() == Some(&Task::Init) => {}
            (Task::End(_), Err(_)) => it.tasks.push_front(Task::Init),
            (_, Err(_)) => it.give_up(),
        }
        let (transaction, ending) = (it.transaction, it.ending);
        self.note(format_args!("instance {i} in {transaction:?}: {task:?} gives {answer:?}"));
        match (task, answer) {
            (Task::End(outcome), Ok(_)) => self.check_told(transaction.unwrap(), outcome, ending),
            (Task::Init, Err(_)) => self.count("producer fenced by a new instance"),
            _ => {}
        }
        self.proceed(i);
    }
}
