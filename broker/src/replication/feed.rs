//! The leader's end: takes one follower's positions, and sends what it is owed.
//!
//! Records leave by the listener's own send path, and a failure is judged as a consumer's is.

use std::convert::Infallible;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use larch_controller::Image;
use larch_protocol::{DirId, NodeId, Offset, PartitionId};
use larch_storage::log::ReadLimits;
use parking_lot::{Mutex, RwLock};
use tokio::io::{AsyncRead, BufReader};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::ledger::Ledger;
use super::throttle;
use super::wire::{self, ENTRIES_MAX, Hello, Positions, Reply};
use crate::api::Records;
use crate::broker::Broker;
use crate::heal::{self, Outlook};
use crate::net::{Ending, Transport, send_records};
use crate::replica::Replica;
use crate::replica::machine::{Answer, Input, Offer, Verdict};

/// One partition's share of a reply, unless a single batch is larger.
const FETCH_BYTES_MAX: usize = 2 << 20;
/// A new high watermark waits this long for records to travel with.
const NEWS_DELAY: Duration = Duration::from_millis(10);
/// How long a follower rests when the records that it needs cannot be read.
const UNREADABLE_REST_MS: u32 = 100;

/// The connections of this broker's followers.
#[derive(Default)]
pub struct Feeds(RwLock<Vec<Arc<Feed>>>);

struct Feed {
    hello: Hello,
    ledger: Mutex<Ledger>,
    any_ready: Notify,
    replaced: Notify,
}

impl Feeds {
    /// Has a follower's position in a partition looked at again.
    pub fn wake(&self, follower: NodeId, id: PartitionId) {
        let feeds = self.0.read();
        let from = feeds.partition_point(|feed| feed.key().0 < follower);
        for feed in feeds[from..].iter().take_while(|feed| feed.key().0 == follower) {
            if feed.ledger.lock().mark_ready(id) {
                feed.any_ready.notify_one();
            }
        }
    }
}

/// Keeps a feed listed, in order of its key.
struct Listed<'a>(&'a Feeds, Arc<Feed>);

impl<'a> Listed<'a> {
    fn new(feeds: &'a Feeds, feed: Arc<Feed>) -> Listed<'a> {
        let mut all = feeds.0.write();
        match all.binary_search_by_key(&feed.key(), |known| known.key()) {
            Ok(at) => std::mem::replace(&mut all[at], feed.clone()).replaced.notify_one(),
            Err(at) => all.insert(at, feed.clone()),
        }
        Listed(feeds, feed)
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.0.write().retain(|feed| !Arc::ptr_eq(feed, &self.1));
    }
}

/// Serves a follower's connection until it ends, and says why it did.
pub async fn serve<T: Transport>(
    from: impl AsyncRead + Unpin,
    mut to: T,
    broker: &Broker,
) -> Ending {
    let (hub, mut from) = (&broker.replicas.hub, BufReader::new(from));
    let hello: Hello = match wire::read(&mut from, hub.silence_max()).await {
        Ok(hello) => hello,
        Err(cause) => return Ending::of_peer(cause),
    };
    if let Some(why) = refusal(broker, &hello) {
        let _if_it_listens = to.write(&wire::encode(&Reply::Refused(why.clone()))).await;
        let _if_it_listens = to.flush().await;
        return Ending::Refused(why);
    }
    let ledger = Mutex::new(Ledger::new(hello.window_bytes as usize));
    let feed = Feed { hello, ledger, any_ready: Notify::new(), replaced: Notify::new() };
    let listed = Listed::new(&hub.feeds, Arc::new(feed));
    let feed = &listed.1;
    let Err(ending) = tokio::select! {
        ended = feed.listen(broker, from) => ended,
        ended = feed.answer(broker, to) => ended,
        () = feed.replaced.notified() => {
            Err(Ending::Disconnected(io::Error::other("it has connected again")))
        }
    };
    ending
}

/// A follower that this broker has not heard of yet may only be ahead of its metadata.
fn refusal(broker: &Broker, hello: &Hello) -> Option<String> {
    let (image, node, epoch) = (broker.image(), hello.follower.node, hello.follower.epoch);
    let (theirs, ours) = (hello.cluster, image.cluster_id());
    if theirs != ours {
        return Some(format!(
            "follower {node} belongs to another cluster, {theirs}, and this is cluster {ours}"
        ));
    }
    if hello.leader != broker.node() {
        return Some(format!(
            "follower {node} wants broker {}, and this is broker {}",
            hello.leader,
            broker.node()
        ));
    }
    let current = image.broker(node)?.epoch;
    (epoch < current).then(|| {
        format!("follower {node} has the stale broker epoch {epoch}; it has registered again, in epoch {current}")
    })
}

/// An answer that is ready to leave.
type Owed = (PartitionId, Answer, Option<Records>);

impl Feed {
    fn key(&self) -> (NodeId, DirId) {
        (self.hello.follower.node, self.hello.dir)
    }

    async fn listen(
        &self,
        broker: &Broker,
        mut from: impl AsyncRead + Unpin,
    ) -> Result<Infallible, Ending> {
        let (follower, mut said_stale) = (self.hello.follower, false);
        loop {
            let read = wire::read::<Positions>(&mut from, broker.replicas.hub.silence_max());
            let positions = read.await.map_err(Ending::of_peer)?;
            refusal(broker, &self.hello).map_or(Ok(()), |why| Err(Ending::Refused(why)))?;
            let image = broker.image();
            for (id, position) in positions {
                if self.ledger.lock().note(id, position).map_err(Ending::Refused)? {
                    self.any_ready.notify_one();
                }
                let Some((position, replica)) = position.zip(broker.replicas.get(id)) else {
                    continue;
                };
                let (sent, current) =
                    (position.leader_epoch, image.partition(id).map(|it| it.leader_epoch));
                if let Some(current) = current.filter(|&current| sent < current && !said_stale) {
                    said_stale = true;
                    tracing::info!(
                        replica = %replica.log.name(),
                        "refusing follower {}: its leader epoch {sent} is stale, and the partition is in {current}",
                        follower.node
                    );
                }
                replica.seat.handle(Input::Position(follower, position));
            }
        }
    }

    async fn answer<T: Transport>(&self, broker: &Broker, mut to: T) -> Result<Infallible, Ending> {
        let (mut owed, mut due) = (Vec::<Owed>::new(), Instant::now());
        loop {
            let image = broker.image();
            while owed.len() < ENTRIES_MAX {
                let Some(id) = self.ledger.lock().next_ready() else { break };
                owed.extend(self.look_at(broker, &image, id, T::TELLS_SIDES_APART).await);
                tokio::task::coop::consume_budget().await;
            }
            drop(image);
            let now = Instant::now();
            if owed.len() == ENTRIES_MAX || owed.iter().any(|it| it.1.verdict != Verdict::News) {
                due = now;
            } else if !owed.is_empty() {
                due = due.min(now + NEWS_DELAY);
            }
            if now < due {
                let _or_due = timeout_at(due, self.any_ready.notified()).await;
                continue;
            }

            let length =
                |records: &Option<Records>| records.as_ref().map_or(0, |it| it.region.len());
            let list =
                owed.iter().map(|(id, answer, records)| (*id, *answer, length(records) as u32));
            let reply = wire::encode(&Reply::Answers(list.collect()));
            to.write(&reply).await.map_err(Ending::Disconnected)?;
            for records in owed.drain(..).filter_map(|(.., records)| records) {
                send_records(&mut to, records).await?;
            }
            to.flush().await.map_err(Ending::Disconnected)?;
            due = Instant::now() + broker.replicas.hub.ping_every();
        }
    }

    async fn look_at(
        &self,
        broker: &Broker,
        image: &Image,
        id: PartitionId,
        tells_sides_apart: bool,
    ) -> Option<Owed> {
        let (follower, replica) = (self.hello.follower, broker.replicas.get(id)?);
        let placed = image.partition(id).and_then(|it| it.replica(follower.node));
        let window = (placed.and_then(|it| it.dir), placed.is_some_and(|it| it.filling));
        let (position, room) = self.ledger.lock().position(id, window)?;
        replica.seat.handle(Input::Position(follower, position));
        let offer = replica.seat.ask(|it, log| it.offer(log, follower.node, position.serial, room));
        let (mut answer, from, throttled) = match offer? {
            Offer::Answer(answer) => return Some((id, answer, None)),
            Offer::Blocked => {
                self.ledger.lock().block(id, window);
                return None;
            }
            Offer::Records { answer, from, throttled } => (answer, from, throttled),
        };

        let mut bytes_max = FETCH_BYTES_MAX.min(self.hello.window_bytes as usize);
        if throttled {
            bytes_max = bytes_max.min(throttle::fetch_bytes_max(broker, image, follower.node));
        }
        let records = read(&replica, from, bytes_max, tells_sides_apart).await;
        let displaces = |it: &larch_controller::Partition| it.is_added_by_operator(follower.node);
        let is_in_vain = records.is_none()
            && match heal::outlook(broker, id, from) {
                Outlook::Repairing => false,
                Outlook::Waiting => !broker.image().partition(id).is_some_and(displaces),
                Outlook::Lost => true,
            };
        let hole = is_in_vain.then(|| replica.log.hole_at(from)).flatten();
        if !replica.seat.ask(|machine, _| machine.stands_by(&answer)) {
            return None;
        }
        match records.as_ref().map(|it| it.region.len()) {
            Some(bytes) => {
                self.ledger.lock().charge(id, position.serial, window, bytes);
                if throttled {
                    answer.rest_ms = throttle::send(broker, image, follower.node, bytes);
                }
            }
            None => match hole {
                Some((Range { start, end }, epoch)) => {
                    answer.verdict = Verdict::Hole { start, end, epoch }
                }
                None => answer.rest_ms = UNREADABLE_REST_MS,
            },
        }
        Some((id, answer, records))
    }
}

async fn read(
    replica: &Replica,
    from: Offset,
    bytes_max: usize,
    tells_sides_apart: bool,
) -> Option<Records> {
    let limits = ReadLimits { end: replica.log.positions().end, bytes_max, at_least_one: true };
    let region = replica.read(from, limits, tells_sides_apart).await.ok()?.region?;
    Some(Records { region, dir: replica.dir.clone() })
}
