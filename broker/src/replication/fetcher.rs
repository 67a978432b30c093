//! The follower's end: one task for each source, which sends positions and hands answers in.
//!
//! Invariant: it never waits for a disk. Records wait in their directory's queue, and the leader
//! sends no more for a directory than the window that it was given.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use larch_protocol::{NodeId, PartitionId};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::throttle;
use super::wire::{self, ENTRIES_MAX, Hello, Positions, Reply};
use crate::broker::Broker;
use crate::net::peers::{Dialer, Purpose};
use crate::replica::machine::{Input, Position, Source};

const RECONNECT_AFTER: std::ops::Range<Duration> =
    Duration::from_millis(10)..Duration::from_millis(320);
const WINDOW_BYTES: std::ops::Range<u64> = 64 << 10..16 << 20;
/// Longer records take memory only as they arrive.
const RESERVED_BYTES_MAX: usize = 4 << 20;

#[derive(Default)]
pub struct Fetchers {
    all: Mutex<HashMap<Source, Fetcher>>,
    any_new: Notify,
}

#[derive(Default)]
struct Fetcher {
    followed: HashSet<PartitionId>,
    unsent: HashMap<PartitionId, Option<Position>>,
    any_unsent: Arc<Notify>,
    running: bool,
}

impl Fetchers {
    /// Has a partition's position sent. `None` ends its following.
    pub fn tell(&self, source: Source, id: PartitionId, position: Option<Position>) {
        let mut all = self.all.lock();
        let fetcher = all.entry(source).or_default();
        match position {
            Some(_) => fetcher.followed.insert(id),
            None => fetcher.followed.remove(&id),
        };
        fetcher.unsent.insert(id, position);
        if fetcher.running { fetcher.any_unsent.notify_one() } else { self.any_new.notify_one() }
    }

    /// Only a fetcher's own task ends it.
    fn with<T>(&self, source: Source, use_it: impl FnOnce(&mut Fetcher) -> T) -> T {
        use_it(self.all.lock().entry(source).or_default())
    }

    /// Ends a fetcher that follows nothing, and returns whether it did.
    fn end_if_idle(&self, source: Source) -> bool {
        let mut all = self.all.lock();
        all.get(&source).is_some_and(|it| it.followed.is_empty()) && all.remove(&source).is_some()
    }
}

pub(super) async fn run_all(broker: &Arc<Broker>, dialer: Dialer) {
    let (fetchers, mut tasks) = (&broker.replicas.hub.fetchers, JoinSet::new());
    loop {
        tokio::select! {
            () = fetchers.any_new.notified() => {}
            Some(_) = tasks.join_next() => continue,
        }
        for (&source, fetcher) in fetchers.all.lock().iter_mut() {
            if !std::mem::replace(&mut fetcher.running, true) {
                tasks.spawn(run(broker.clone(), dialer.clone(), source));
            }
        }
    }
}

async fn run(broker: Arc<Broker>, dialer: Dialer, source: Source) {
    let (hub, leader) = (&broker.replicas.hub, source.node.0);
    let (mut pause, mut failing_since, mut said) = (RECONNECT_AFTER.start, None, false);
    while !hub.fetchers.end_if_idle(source) {
        let mut heard = false;
        let Err(cause) = follow(&broker, &dialer, source, &mut heard).await else { continue };
        if heard {
            (pause, failing_since, said) = (RECONNECT_AFTER.start, None, false);
        }
        // A leader that has died is soon replaced, and that needs no word from its followers.
        let lasts = failing_since.get_or_insert_with(Instant::now).elapsed() > hub.silence_max();
        if (lasts || cause.kind() == io::ErrorKind::InvalidData) && !said {
            said = true;
            tracing::warn!(leader, "cannot fetch from the leader: {cause}");
        } else {
            tracing::debug!(leader, "connecting to the leader again: {cause}");
        }
        sleep(pause).await;
        pause = RECONNECT_AFTER.end.min(pause * 2);
    }
}

/// One connection. It ends well once nothing has been followed for a while.
async fn follow(
    broker: &Broker,
    dialer: &Dialer,
    source: Source,
    heard: &mut bool,
) -> io::Result<()> {
    let (hub, image) = (&broker.replicas.hub, broker.image());
    let address = image.broker(source.node).and_then(|leader| leader.peer_address.clone());
    let address = address.ok_or_else(|| io::Error::other("it has no cluster listener"))?;
    // There is a window for each pair of a leader's directory and one of this broker's.
    let (own, others): (Vec<_>, _) = image.brokers().partition(|it| it.id == broker.node());
    let dirs = |brokers: Vec<&Arc<larch_controller::Broker>>| {
        brokers.iter().map(|it| it.dirs.len() as u64).sum::<u64>().max(1)
    };
    let reserve = broker.config.limits.buffer_memory.0 / 4 / dirs(own) / dirs(others);
    let hello = Hello {
        cluster: image.cluster_id(),
        follower: broker.sender,
        leader: source.node,
        dir: source.dir,
        window_bytes: reserve.clamp(WINDOW_BYTES.start, WINDOW_BYTES.end) as u32,
    };
    drop(image);
    let connect = dialer.connect(&address, Purpose::Following);
    let (from, mut to) = tokio::io::split(timeout(hub.timing.session_timeout, connect).await??);
    to.write_all(&wire::encode(&hello)).await?;

    let followed = hub.fetchers.with(source, |fetcher| {
        fetcher.unsent.clear();
        fetcher.followed.clone()
    });
    for replica in followed.into_iter().filter_map(|id| broker.replicas.get(id)) {
        replica.seat.handle(Input::Reconnected(source));
    }
    tokio::select! {
        // First, so that a refusal is read before a write fails because of it.
        biased;
        Err(cause) = receive(broker, source.node, BufReader::new(from), heard) => Err(cause),
        ended = send(broker, source, to) => ended,
    }
}

async fn send(broker: &Broker, source: Source, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let hub = &broker.replicas.hub;
    let any_unsent = hub.fetchers.with(source, |fetcher| fetcher.any_unsent.clone());
    let mut due = true;
    loop {
        let (unsent, is_idle): (Positions, _) = hub.fetchers.with(source, |fetcher| {
            (fetcher.unsent.drain().collect(), fetcher.followed.is_empty())
        });
        if unsent.is_empty() && due {
            if is_idle {
                return Ok(());
            }
            to.write_all(&wire::encode(&unsent)).await?;
        }
        for some in unsent.chunks(ENTRIES_MAX) {
            to.write_all(&wire::encode(&some)).await?;
        }
        to.flush().await?;
        due = timeout(hub.ping_every(), any_unsent.notified()).await.is_err();
    }
}

async fn receive(
    broker: &Broker,
    leader: NodeId,
    mut from: impl AsyncRead + Unpin,
    heard: &mut bool,
) -> io::Result<Infallible> {
    let (patience, mut held) = (broker.replicas.hub.silence_max(), JoinSet::new());
    loop {
        let answers = match wire::read(&mut from, patience).await? {
            Reply::Answers(answers) => answers,
            Reply::Refused(why) => {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    format!("it refuses: {why:.500}"),
                ));
            }
        };
        *heard = true;
        for (id, mut answer, length) in answers {
            let records = read_records(&mut from, length as usize, patience).await?;
            let Some(replica) = broker.replicas.get(id) else { continue };
            if length > 0 && replica.seat.ask(|machine, _| machine.is_filling()) {
                let leaders_ms = std::mem::take(&mut answer.rest_ms);
                let paid = throttle::receive(broker, id, leader, records.len(), leaders_ms);
                while held.try_join_next().is_some() {}
                held.spawn(async move {
                    paid.await;
                    replica.seat.handle(Input::Answer(answer, records));
                });
            } else {
                replica.seat.handle(Input::Answer(answer, records));
            }
        }
    }
}

async fn read_records(
    from: &mut (impl AsyncRead + Unpin),
    length: usize,
    patience: Duration,
) -> io::Result<Bytes> {
    let mut records = BytesMut::with_capacity(length.min(RESERVED_BYTES_MAX));
    while records.len() < length {
        let missing = length - records.len();
        records.reserve(missing.min(RESERVED_BYTES_MAX));
        if timeout(patience, from.read_buf(&mut (&mut records).limit(missing))).await?? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(records.freeze())
}
