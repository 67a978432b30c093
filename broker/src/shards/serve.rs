//! One shard's task: it loads, then feeds requests to its machine and that one's records to the log.
//!
//! Invariant: one write runs at a time, and is never abandoned, so a load that follows it finds
//! whatever it left. All that gathers meanwhile shares the next batch and its sync.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, OptionFuture};
use larch_coordinator::{Encoded, Now, Waiter};
use larch_protocol::batch::{self, BatchBuilder, Rules};
use larch_protocol::compression::Codec;
use larch_protocol::{PartitionIndex, now_ms};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::Machine;
use super::load::load;
use super::topic::Term;
use crate::broker::Broker;
use crate::replica::Refusal;

/// A batch takes no further change once it is this large. Once one is full, or this many replies
/// are held, requests wait in the inbox, and then in their connections.
const BATCH_BYTES: usize = 512 << 10;
const HELD_MAX: usize = 16_384;
const INBOX_JOBS: usize = 256;

const RETRY_MIN: Duration = Duration::from_millis(50);
const RETRY_MAX: Duration = Duration::from_secs(5);

/// A write that takes longer stops the machine's clock.
const STALL_AFTER: Duration = Duration::from_millis(500);

/// The key of the tombstone that is written when only the write itself matters.
pub(super) const FILLER_KEY: &[u8] = b"L\0";

pub(super) type Job<M> = Box<dyn FnOnce(&mut Desk<M>, Now) + Send>;
/// Sends a reply. Dropping it tells the client to find the coordinator again.
type Release = Box<dyn FnOnce() + Send>;

/// A shard that serves.
pub struct Desk<M: Machine> {
    pub machine: M,
    /// Whether a reply of this round needs a write to have been made since.
    pub(super) must_write: bool,
    /// They end with the shard.
    chores: JoinSet<Option<Job<M>>>,
    waiting: HashMap<Waiter, oneshot::Sender<M::Answer>>,
    waiters_made: u64,
    /// What the next write takes, and the replies that wait for it.
    batches: Vec<BatchBuilder>,
    held: Vec<Release>,
}

struct Write<'a> {
    committed: BoxFuture<'a, Result<(), Refusal>>,
    held: Vec<Release>,
    began: Instant,
}

pub(super) async fn run<M: Machine>(broker: Arc<Broker>, shard: PartitionIndex) {
    let mut progress = broker.replicas.hub.progress.subscribe();
    let (mut images, mut pause) = (broker.controller.subscribe(), RETRY_MIN);
    let inbox = &M::shards(&broker).0[shard.0 as usize];
    loop {
        let Some(term) = Term::now(&broker, M::TOPIC, shard) else {
            tokio::select! {
                _ = progress.changed() => continue,
                Ok(()) = images.changed() => continue,
            }
        };
        match load::<M>(term).await {
            Ok(store) => {
                tracing::debug!(%shard, "coordinating {}", M::KEEPS);
                let (sender, jobs) = mpsc::channel(INBOX_JOBS);
                inbox.send_replace(Some(sender));
                let began = Instant::now();
                let Err(Refusal { code, .. }) = serve(&broker, term, store, jobs).await;
                inbox.send_replace(None);
                // A refusal that lasts must not have the whole shard read over and over.
                if term.replica().is_err() || began.elapsed() > RETRY_MAX {
                    pause = RETRY_MIN;
                }
                if term.replica().is_ok() {
                    if pause == RETRY_MIN {
                        let kept = M::KEEPS;
                        tracing::warn!(%shard, "loading {kept} again, since a write failed: {code}");
                    }
                    pause = RETRY_MAX.min(pause * 2);
                }
            }
            Err(cause) => {
                // A move or a compaction can get in one try's way.
                let was_hopeful = pause < RETRY_MAX;
                pause = RETRY_MAX.min(pause * 2);
                if term.replica().is_err() {
                    pause = RETRY_MIN;
                } else if was_hopeful && pause == RETRY_MAX {
                    let (kept, partition) = (M::KEEPS, format!("{}:{shard}", M::TOPIC));
                    tracing::error!(
                        "cannot load the {kept} of {partition}: {cause:#}; \
                         try another replica with `larch-admin partition elect`"
                    );
                }
            }
        }
        if term.replica().is_ok() {
            tokio::time::sleep(pause).await;
        }
    }
}

/// Serves until the term ends or a write fails.
async fn serve<M: Machine>(
    broker: &Arc<Broker>,
    term: Term<'_>,
    store: M::Store,
    mut jobs: mpsc::Receiver<Job<M>>,
) -> Result<Infallible, Refusal> {
    let (mut progress, mut images) =
        (broker.replicas.hub.progress.subscribe(), broker.controller.subscribe());
    let (mut clock, mut write) = (Clock::default(), None::<Write>);
    let machine = M::take_over(broker, store, clock.now(None));
    let (chores, waiting, batches, held) = Default::default();
    let mut desk =
        Desk { machine, must_write: false, chores, waiting, waiters_made: 0, batches, held };
    let mut taken = Vec::<Job<M>>::new();
    loop {
        let now = clock.now(write.as_ref());
        desk.machine.begin_round(broker, now);
        taken.drain(..).for_each(|job| job(&mut desk, now));
        M::end_round(&mut desk, broker, now);
        if std::mem::take(&mut desk.must_write) && desk.batches.is_empty() {
            desk.write(now, [(FILLER_KEY.to_vec(), None)]);
        }

        match &mut write {
            None => {
                term.replica()?;
                write = desk.start_write(term);
            }
            Some(write) if desk.batches.is_empty() && write.held.len() < HELD_MAX => {
                write.held.append(&mut desk.held);
            }
            Some(_) => {}
        }

        let has_room = desk.batches.len() <= 1 && desk.held.len() < HELD_MAX;
        // The end of a write is the next look at the clock.
        let wake = desk.machine.deadline().filter(|_| write.is_none());
        let wake = wake.map(|at| tokio::time::sleep_until((at + clock.stopped_for).into()));
        tokio::select! {
            biased;
            Some(outcome) = OptionFuture::from(write.as_mut().map(|it| &mut it.committed)) => {
                outcome?;
                if let Some(Write { held, began, .. }) = write.take() {
                    clock.stopped_for += began.elapsed().saturating_sub(STALL_AFTER);
                    held.into_iter().for_each(|release| release());
                }
            }
            1.. = jobs.recv_many(&mut taken, INBOX_JOBS), if has_room => {}
            Some(done) = desk.chores.join_next() => taken.extend(done.ok().flatten()),
            Some(()) = OptionFuture::from(wake) => {}
            Ok(()) = images.changed() => {}
            _ = progress.changed() => {}
        }
    }
}

impl<M: Machine> Desk<M> {
    /// Keeps a reply until all records so far are committed.
    pub(super) fn hold<T: Send + 'static>(&mut self, reply: oneshot::Sender<T>, result: T) {
        self.held.push(Box::new(move || drop(reply.send(result))));
    }

    pub(super) fn enlist(&mut self, reply: oneshot::Sender<M::Answer>) -> Waiter {
        self.waiters_made += 1;
        self.waiting.insert(Waiter(self.waiters_made), reply);
        Waiter(self.waiters_made)
    }

    /// Queues records that are kept or lost together.
    pub fn write(&mut self, now: Now, records: impl IntoIterator<Item = Encoded>) {
        let open = self.batches.pop_if(|batch| batch.size_bytes() < BATCH_BYTES);
        let mut batch = open.unwrap_or_default();
        for (key, value) in records {
            batch.push(now.wall_ms, Some(&key), value.as_deref(), &[]);
        }
        self.batches.push(batch);
    }

    pub fn answer(&mut self, waiter: Waiter, answer: M::Answer) {
        if let Some(reply) = self.waiting.remove(&waiter) {
            self.hold(reply, answer);
        }
    }

    /// Starts `chore` once all records so far are committed, and then runs the step that it gives.
    pub fn once_committed<S>(&mut self, chore: impl Future<Output = S> + Send + 'static)
    where
        S: FnOnce(&mut M, Now) + Send + 'static,
    {
        let (start, started) = oneshot::channel();
        self.hold(start, ());
        self.chores.spawn(async move {
            started.await.ok()?;
            let step = chore.await;
            Some(Box::new(move |desk: &mut Desk<M>, now| step(&mut desk.machine, now)) as Job<M>)
        });
    }

    /// With nothing to write, the replies go at once.
    fn start_write<'a>(&mut self, term: Term<'a>) -> Option<Write<'a>> {
        let (batches, held) = (std::mem::take(&mut self.batches), std::mem::take(&mut self.held));
        if batches.is_empty() {
            held.into_iter().for_each(|release| release());
            return None;
        }
        Some(Write { committed: Box::pin(commit(term, batches)), held, began: Instant::now() })
    }
}

/// One batch after another, so that none can land without those before it.
async fn commit(term: Term<'_>, batches: Vec<BatchBuilder>) -> Result<(), Refusal> {
    for batch in batches {
        let batch = batch::admit(batch.build(Codec::None, None), &Rules::ANY, now_ms())?;
        term.replica()?.append(batch).await?.committed().await?;
    }
    // An append that was parked during a move may have gone into a later term.
    Ok(term.replica().map(drop)?)
}

/// A machine's time. Members cannot send a heartbeat while their last one waits for a write, so a
/// slow disk or a lost follower must not count against their sessions.
#[derive(Default)]
struct Clock {
    stopped_for: Duration,
}

impl Clock {
    fn now(&self, write: Option<&Write>) -> Now {
        let real = write.map_or(Instant::now(), |it| Instant::now().min(it.began + STALL_AFTER));
        Now { instant: real - self.stopped_for, wall_ms: now_ms() }
    }
}
