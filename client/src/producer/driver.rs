//! The producer's task: it takes closed batches, finds their leaders, and sends them.
//!
//! Invariant: all of a partition's requests in flight are on one connection, so they arrive in
//! order. The task never waits for one broker: every wait is a job in one set.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;

use super::accumulator::Key;
use super::request::{self, Reply};
use super::sequencer::{Identity, Sequencer};
use super::{Acks, Shared};
use crate::metadata::Metadata;
use crate::retry::{backoff, look_up_pause, wire_ms};
use crate::{Connection, Error, LeaderEpoch, NodeId, Result, Topic, TopicId};

/// A request takes no more batches once it is this large.
const REQUEST_BYTES: usize = 1 << 20;
/// How often pauses and timeouts are looked at while batches wait.
const TICK: Duration = Duration::from_millis(20);
/// When a busy producer looks for new partitions.
const REFRESH_AGE: Duration = Duration::from_secs(30);
/// A batch this old hints at a leader that has hung and been replaced.
const STALL: Duration = Duration::from_secs(1);
/// With `acks=0`, a link that has been quiet for this long is asked whether its records arrived.
/// A broker may then close it as idle without casting doubt on them.
const CONFIRM_AFTER: Duration = Duration::from_millis(200);

pub(super) struct Driver {
    shared: Arc<Shared>,
    identity: Option<Identity>,
    routes: BTreeMap<Key, Route>,
    links: HashMap<NodeId, Link>,
    jobs: FuturesUnordered<BoxFuture<'static, Event>>,
    /// Every batch with a lower serial has its result.
    settled: watch::Sender<u64>,
    refreshed: Option<Instant>,
    /// Whether an error has cast doubt on the leaders.
    doubt: bool,
    refreshing: bool,
    renewing: bool,
    /// Whether partitions are being added to the transaction.
    adding: bool,
    /// With `acks=0`, a connection that closes is the only sign of a refused record.
    unconfirmed: Option<Error>,
    /// How many confirmations are under way.
    confirming: usize,
}

struct Route {
    sequencer: Sequencer,
    leader: Option<NodeId>,
    known_at: (Option<TopicId>, Option<LeaderEpoch>),
    /// Where the requests in flight went.
    sent_to: Option<NodeId>,
    /// When a new leader epoch was learnt, if requests were in flight and none has ended since.
    superseded: Option<Instant>,
}

#[derive(Default)]
struct Link {
    connection: Option<Connection>,
    in_flight: usize,
    dialling: bool,
    failures: u32,
    /// When it last carried records with `acks=0`, unless they are being confirmed or have been.
    sent_blind: Option<Instant>,
}

enum Event {
    Replies(NodeId, Vec<Reply>),
    Confirmed(Result<()>),
    Dialled(NodeId, Result<Connection>),
    Metadata(Result<Metadata>),
    Identity(Result<Identity>),
    Added(BTreeSet<Key>, Result<()>),
}

impl Driver {
    pub fn new(
        shared: Arc<Shared>,
        identity: Option<Identity>,
        settled: watch::Sender<u64>,
    ) -> Self {
        Driver {
            shared,
            identity,
            routes: BTreeMap::new(),
            links: HashMap::new(),
            jobs: FuturesUnordered::new(),
            settled,
            refreshed: None,
            doubt: false,
            refreshing: false,
            renewing: false,
            adding: false,
            unconfirmed: None,
            confirming: 0,
        }
    }

    /// Runs until the producer is closed and every record has its result.
    pub async fn run(mut self) -> Result<()> {
        let shared = self.shared.clone();
        while let Some(pause) = self.turn(Instant::now()) {
            tokio::select! {
                Some(event) = self.jobs.next() => self.handle(event),
                () = shared.wake.notified() => {}
                () = tokio::time::sleep(pause) => {}
            }
            while let Some(Some(event)) = self.jobs.next().now_or_never() {
                self.handle(event);
            }
        }
        self.unconfirmed.map_or(Ok(()), Err)
    }

    /// Does all that can be done now. Returns how long to wait, or `None` at the end.
    fn turn(&mut self, now: Instant) -> Option<Duration> {
        let (mut pause, mut unsettled, ended) = self.collect(now);
        let (client, config) = (&self.shared.client, &self.shared.config);
        for route in self.routes.values_mut() {
            // Waiting for a quota is no failure, so the timeout runs from the end of the pause.
            let link = route.leader.and_then(|leader| self.links.get(&leader)?.connection.as_ref());
            let since = now.checked_sub(config.delivery_timeout);
            let throttled = link.zip(since).is_some_and(|(link, at)| link.is_throttled_at(at));
            if !throttled || route.sequencer.trouble.is_some() {
                let silence = || client.silence(route.leader);
                route.sequencer.expire(now, config.delivery_timeout, silence);
            }
        }
        self.spread_failure();
        let oldest = || self.routes.values().filter_map(|route| route.sequencer.oldest());
        unsettled = oldest().map(|batch| batch.serial).fold(unsettled, u64::min);
        self.settled.send_if_modified(|settled| std::mem::replace(settled, unsettled) != unsettled);
        let is_done = oldest().next().is_none();
        pause = pause.min(self.confirm(now, ended && is_done));
        if is_done {
            return (!ended || self.confirming > 0).then_some(pause);
        }
        pause = pause.min(TICK);
        self.refresh(now);
        self.renew_identity();
        self.add_partitions();
        for (leader, keys) in self.waiting_by_leader() {
            if let Some(connection) = self.connection(leader).filter(|it| !it.is_throttled_at(now))
            {
                while self.send_round(now, leader, &connection, &keys) {}
            }
        }
        Some(pause)
    }

    /// Takes the batches that are due. Returns the time until the next is, the lowest serial
    /// left behind, and whether the producer is closed.
    fn collect(&mut self, now: Instant) -> (Duration, u64, bool) {
        let config = &self.shared.config;
        // With no memory left, lingering cannot bring more records.
        let starved = self.shared.memory.available_permits() == 0;
        let linger = if starved { Duration::ZERO } else { config.linger };
        let linger = linger.min(config.delivery_timeout / 2);
        // A batch that could not leave anyway goes on filling, but not past its timeout.
        let longest = linger.max(STALL.min(config.delivery_timeout / 2));
        let mut accumulator = self.shared.accumulator.lock();
        let ended = accumulator.ended;
        accumulator.close_where(|key, batch| {
            let room = self.routes.get(key).is_none_or(|route| route.sequencer.has_room());
            ended || now.duration_since(batch.opened) >= if room { linger } else { longest }
        });
        for (key, batch) in accumulator.take_closed() {
            let route =
                self.routes.entry(key).or_insert_with(|| Route::new(self.identity, &self.shared));
            route.sequencer.push(batch);
        }
        let (mut pause, mut lowest) = (REFRESH_AGE, accumulator.next_serial());
        for batch in accumulator.open_batches() {
            let left = linger.checked_sub(now.duration_since(batch.opened));
            pause = pause.min(left.unwrap_or(TICK)).min(TICK);
            lowest = lowest.min(batch.serial);
        }
        (pause, lowest, ended)
    }

    /// Confirms the links that are quiet, or `all`. Returns the time until the next is due.
    fn confirm(&mut self, now: Instant, all: bool) -> Duration {
        let mut pause = Duration::MAX;
        for link in self.links.values_mut() {
            let (Some(connection), Some(sent)) = (&link.connection, link.sent_blind) else {
                continue;
            };
            match CONFIRM_AFTER.checked_sub(now.duration_since(sent)) {
                Some(left) if !all => pause = pause.min(left),
                _ => {
                    (link.sent_blind, self.confirming) = (None, self.confirming + 1);
                    self.jobs.push(request::confirm(connection).map(Event::Confirmed).boxed());
                }
            }
        }
        pause
    }

    fn waiting_by_leader(&mut self) -> BTreeMap<NodeId, Vec<Key>> {
        let mut waiting = BTreeMap::<_, Vec<_>>::new();
        for (key, route) in &self.routes {
            let drained = route.sequencer.in_flight() == 0 || route.sent_to == route.leader;
            let admitted = || self.shared.session.as_ref().is_none_or(|it| it.admits(key));
            match (route.sequencer.oldest(), route.leader) {
                (Some(_), Some(leader)) if drained && admitted() => {
                    waiting.entry(leader).or_default().push(key.clone())
                }
                _ => {}
            }
        }
        waiting
    }

    /// The open connection to a broker. Dials if there is none and its last requests have ended.
    fn connection(&mut self, node: NodeId) -> Option<Connection> {
        let link = self.links.entry(node).or_default();
        if let Some(closed) = link.connection.take_if(|connection| connection.is_closed()) {
            self.doubt = true;
            if link.sent_blind.take().is_some() {
                self.confirming += 1;
                self.jobs.push(request::confirm(&closed).map(Event::Confirmed).boxed());
            }
        }
        if link.connection.is_none() && !link.dialling && link.in_flight == 0 {
            link.dialling = true;
            let (client, pause) =
                (self.shared.client.clone(), link.failures.checked_sub(1).map(backoff));
            self.jobs.push(Box::pin(async move {
                if let Some(pause) = pause {
                    tokio::time::sleep(pause).await;
                }
                Event::Dialled(node, client.dedicated(node, client.config()).await)
            }));
        }
        link.connection.clone()
    }

    /// Sends the next batch of each partition that has one ready. Returns whether any had.
    fn send_round(
        &mut self,
        now: Instant,
        node: NodeId,
        connection: &Connection,
        keys: &[Key],
    ) -> bool {
        let config = &self.shared.config;
        // The broker gives up on its followers before this client gives up on the broker.
        let timeout_ms = wire_ms(self.shared.client.config().request_timeout / 4 * 3);
        let mut ready = keys.iter().filter_map(|key| {
            let route = self.routes.get_mut(key)?;
            let (ticket, bytes) = route.sequencer.next(now, config.codec)?;
            route.sent_to = Some(node);
            Some((key.clone(), ticket, bytes))
        });
        let mut any = false;
        loop {
            let (mut batches, mut bytes) = (Vec::new(), 0);
            while let Some(batch) = (bytes < REQUEST_BYTES).then(|| ready.next()).flatten() {
                bytes += batch.2.len();
                batches.push(batch);
            }
            if batches.is_empty() {
                return any;
            }
            any = true;
            let link = self.links.entry(node).or_default();
            link.in_flight += 1;
            link.sent_blind = (config.acks == Acks::None).then_some(now);
            let id = self.shared.session.as_ref().map(|session| session.id());
            let replies = request::produce(connection, config.acks, id, timeout_ms, batches);
            self.jobs.push(replies.map(move |replies| Event::Replies(node, replies)).boxed());
        }
    }

    fn refresh(&mut self, now: Instant) {
        let missed = self.routes.values().filter_map(|route| route.leader_missed_for(now)).min();
        let missed = if self.doubt { Some(missed.unwrap_or_default()) } else { missed };
        let due = missed.map_or(REFRESH_AGE, look_up_pause);
        if self.refreshing || self.refreshed.is_some_and(|at| now.duration_since(at) < due) {
            return;
        }
        (self.refreshing, self.doubt) = (true, false);
        let names: BTreeSet<_> = self.routes.keys().map(|(name, _)| &**name).collect();
        let names: Vec<_> = names.into_iter().map(str::to_owned).collect();
        let client = self.shared.client.clone();
        self.jobs.push(Box::pin(async move {
            Event::Metadata(client.metadata(Some(&names), false).await)
        }));
    }

    fn renew_identity(&mut self) {
        if !self.renewing && self.routes.values().any(|route| route.sequencer.needs_identity()) {
            self.renewing = true;
            let client = self.shared.client.clone();
            self.jobs.push(Box::pin(async move {
                Event::Identity(request::new_identity(&client).await)
            }));
        }
    }

    /// Tells the coordinator of the partitions that have their first batch of a transaction.
    fn add_partitions(&mut self) {
        let Some(session) = &self.shared.session else { return };
        if self.adding || session.failure().is_some() {
            return;
        }
        let waiting = self.routes.iter().filter(|(_, route)| route.sequencer.oldest().is_some());
        let new = waiting.map(|(key, _)| key).filter(|key| !session.admits(key));
        let keys = BTreeSet::from_iter(new.cloned());
        if !keys.is_empty() {
            self.adding = true;
            let session = session.clone();
            self.jobs.push(Box::pin(async move {
                let added = session.add_partitions(&keys).await;
                Event::Added(keys, added)
            }));
        }
    }

    /// One lost batch fails its transaction, and with it the other batches. They wait for the
    /// requests under way, so that none of those arrives behind the abort.
    fn spread_failure(&mut self) {
        let Some(session) = &self.shared.session else { return };
        if let Some(cause) = self.routes.values().find_map(|route| route.sequencer.lost.as_ref()) {
            session.fail(cause.clone());
        }
        if let Some(cause) = session.failure().filter(|_| !self.adding) {
            let idle = self.routes.values_mut().filter(|it| it.sequencer.in_flight() == 0);
            idle.for_each(|route| route.sequencer.abandon_all(cause));
        }
    }

    fn handle(&mut self, event: Event) {
        let now = Instant::now();
        match event {
            Event::Replies(node, replies) => {
                self.links.entry(node).or_default().in_flight -= 1;
                for (key, ticket, reply) in replies {
                    if let Err(error) = &reply {
                        tracing::debug!("{error}");
                        self.doubt |= error.is_retriable();
                    }
                    let route = self.routes.get_mut(&key).expect("routes are never removed");
                    route.superseded = None;
                    route.sequencer.on_reply(now, ticket, reply);
                }
            }
            Event::Confirmed(outcome) => {
                self.confirming -= 1;
                self.unconfirmed = outcome.err().or(self.unconfirmed.take());
            }
            Event::Dialled(node, dialled) => {
                let link = self.links.entry(node).or_default();
                link.dialling = false;
                match dialled {
                    Ok(connection) => (link.connection, link.failures) = (Some(connection), 0),
                    Err(error) => {
                        (link.failures, self.doubt) = (link.failures + 1, true);
                        self.block(&error, |_, route| route.leader == Some(node));
                    }
                }
            }
            Event::Metadata(metadata) => {
                (self.refreshing, self.refreshed) = (false, Some(now));
                match metadata {
                    Ok(metadata) => metadata.topics.iter().for_each(|(name, topic)| match topic {
                        Ok(topic) => self.learn(now, topic),
                        Err(error) => self.block(error, |key, _| *key.0 == **name),
                    }),
                    Err(error) => self.block(&error, |_, route| route.leader.is_none()),
                }
            }
            Event::Identity(identity) => {
                self.renewing = false;
                match identity {
                    Ok(new) => {
                        self.routes.values_mut().for_each(|route| route.sequencer.adopt(new))
                    }
                    Err(error) => self.block(&error, |_, route| route.sequencer.needs_identity()),
                }
            }
            Event::Added(keys, added) => {
                self.adding = false;
                if let Err(error) = added {
                    self.block(&error, |key, _| keys.contains(key));
                }
            }
        }
    }

    fn block(&mut self, error: &Error, affected: impl Fn(&Key, &Route) -> bool) {
        tracing::debug!("{error}");
        for (key, route) in &mut self.routes {
            if affected(key, route) {
                route.sequencer.on_blocked(error);
            }
        }
    }

    fn learn(&mut self, now: Instant, topic: &Topic) {
        self.shared.accumulator.lock().learn(topic);
        let name: Arc<str> = topic.name.as_str().into();
        for partition in &topic.partitions {
            // A route for every partition spares each a look-up before its first batch.
            let route = self.routes.entry((name.clone(), partition.index));
            let route = route.or_insert_with(|| Route::new(self.identity, &self.shared));
            if route.known_at.0 == topic.id && partition.leader_epoch < route.known_at.1 {
                continue;
            }
            if route.known_at != (topic.id, partition.leader_epoch) {
                route.sequencer.on_new_leader();
                route.superseded = (route.sequencer.in_flight() > 0).then_some(now);
            }
            (route.leader, route.known_at) = (partition.leader, (topic.id, partition.leader_epoch));
            if let Err(error) = topic.leader(partition.index) {
                route.sequencer.on_blocked(&error);
            }
            if let Some(link) = route.dead_end(now).and_then(|old| self.links.get(&old)) {
                link.connection.iter().for_each(Connection::close);
            }
        }
    }
}

impl Route {
    fn new(identity: Option<Identity>, shared: &Shared) -> Route {
        Route {
            sequencer: Sequencer::new(identity, shared.session.is_some()),
            leader: None,
            known_at: (None, None),
            sent_to: None,
            superseded: None,
        }
    }

    fn waited(&self, now: Instant) -> Option<Duration> {
        self.sequencer.oldest().map(|batch| now.duration_since(batch.opened))
    }

    /// How long the oldest batch has waited, if another leader may be what it needs.
    fn leader_missed_for(&self, now: Instant) -> Option<Duration> {
        let troubled = self.leader.is_none() || self.sequencer.trouble.is_some();
        self.waited(now).filter(|&waited| troubled || waited >= STALL)
    }

    /// The broker whose replies are no longer worth waiting for: another leads, or it leads anew and
    /// stays silent, as on a connection from before its machine went down.
    fn dead_end(&self, now: Instant) -> Option<NodeId> {
        let stalled = self.sequencer.in_flight() > 0 && self.waited(now) >= Some(STALL);
        let replaced = self.leader.is_some() && self.leader != self.sent_to;
        let silent = self.superseded.is_some_and(|at| now.duration_since(at) >= STALL);
        self.sent_to.filter(|_| stalled && (replaced || silent))
    }
}
