//! One shard's task: it loads, then feeds requests to the groups and their records to the log.
//!
//! Invariant: one write runs at a time, and is never abandoned, so a load that follows it finds
//! whatever it left. All that gathers meanwhile shares the next batch and its sync.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, OptionFuture};
use larch_coordinator::Now;
use larch_coordinator::groups::{Answer, Groups, Store, Waiter};
use larch_protocol::batch::{self, BatchBuilder, Rules};
use larch_protocol::compression::Codec;
use larch_protocol::{PartitionIndex, now_ms};
use tokio::sync::{mpsc, oneshot};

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

/// A write that takes longer stops the groups' clock.
const STALL_AFTER: Duration = Duration::from_millis(500);

pub(super) type Job = Box<dyn FnOnce(&mut Desk, Now) + Send>;
/// Sends a reply. Dropping it tells the client to find the coordinator again.
type Release = Box<dyn FnOnce() + Send>;

/// A shard that serves.
pub(super) struct Desk {
    pub groups: Groups,
    waiting: HashMap<Waiter, oneshot::Sender<Answer>>,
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

pub(super) async fn run(broker: Arc<Broker>, shard: PartitionIndex) {
    let mut progress = broker.replicas.hub.progress.subscribe();
    let (mut images, mut pause) = (broker.controller.subscribe(), RETRY_MIN);
    let inbox = &broker.groups.inboxes[shard.0 as usize];
    loop {
        let Some(term) = Term::now(&broker, shard) else {
            tokio::select! {
                _ = progress.changed() => continue,
                Ok(()) = images.changed() => continue,
            }
        };
        match load(term).await {
            Ok(store) => {
                let (groups, offsets) = (store.group_count(), store.offset_count());
                tracing::debug!(%shard, groups, offsets, "coordinating groups");
                let (sender, jobs) = mpsc::channel(INBOX_JOBS);
                inbox.send_replace(Some(sender));
                let began = Instant::now();
                let Err(Refusal { code, .. }) = serve(term, store, jobs).await;
                inbox.send_replace(None);
                // A refusal that lasts must not have the whole shard read over and over.
                if term.replica().is_err() || began.elapsed() > RETRY_MAX {
                    pause = RETRY_MIN;
                }
                if term.replica().is_ok() {
                    if pause == RETRY_MIN {
                        tracing::warn!(%shard, "loading groups again, since a write failed: {code}");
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
                    let partition = format!("{}:{shard}", super::TOPIC);
                    tracing::error!(
                        "cannot load the groups of {partition}: {cause:#}; \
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
async fn serve(
    term: Term<'_>,
    store: Store,
    mut jobs: mpsc::Receiver<Job>,
) -> Result<Infallible, Refusal> {
    let broker = term.broker;
    let (mut progress, mut images) =
        (broker.replicas.hub.progress.subscribe(), broker.controller.subscribe());
    let (mut clock, mut write) = (Clock::default(), None::<Write>);
    let (settings, seed) = (broker.config.groups.settings(), RandomState::new().hash_one(0));
    let groups = Groups::new(settings, store, super::catalog(broker), clock.now(None), seed);
    let (waiting, batches, held) = Default::default();
    let mut desk = Desk { groups, waiting, waiters_made: 0, batches, held };
    let mut taken = Vec::new();
    loop {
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
        let wake = desk.groups.deadline().filter(|_| write.is_none());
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
            Some(()) = OptionFuture::from(wake) => {}
            Ok(()) = images.changed() => {}
            _ = progress.changed() => {}
        }

        let now = clock.now(write.as_ref());
        desk.groups.set_catalog(now, super::catalog(broker));
        taken.drain(..).for_each(|job| job(&mut desk, now));
        desk.groups.tick(now);
        desk.collect(now);
    }
}

impl Desk {
    /// Keeps a reply until all records so far are committed.
    pub fn hold<T: Send + 'static>(&mut self, reply: oneshot::Sender<T>, result: T) {
        self.held.push(Box::new(move || drop(reply.send(result))));
    }

    pub fn enlist(&mut self, reply: oneshot::Sender<Answer>) -> Waiter {
        self.waiters_made += 1;
        self.waiting.insert(Waiter(self.waiters_made), reply);
        Waiter(self.waiters_made)
    }

    fn collect(&mut self, now: Now) {
        let output = self.groups.take_output();
        for change in output.changes {
            let open = self.batches.pop_if(|batch| batch.size_bytes() < BATCH_BYTES);
            let mut batch = open.unwrap_or_default();
            for (key, value) in change.iter().map(|record| record.encode()) {
                batch.push(now.wall_ms, Some(&key), value.as_deref(), &[]);
            }
            self.batches.push(batch);
        }
        for (waiter, answer) in output.answers {
            if let Some(reply) = self.waiting.remove(&waiter) {
                self.hold(reply, answer);
            }
        }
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

/// The groups' time. Members cannot send a heartbeat while their last one waits for a write, so a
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
