//! Followers' connections: ordered streams that break. An offer, its lookup and the sending of its
//! region are a step each.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use larch_broker::machine::{Answer, Input, Offer, Position, Source, Verdict};
use larch_controller::Sender;
use larch_protocol::{DirId, NodeId, Offset};
use larch_storage::log::{Log, ReadLimits};

use crate::schedule::Scope;
use crate::world::{SESSION_MS, World, node_index, partition_id};

const UP: usize = 0;
const DOWN: usize = 1;

#[derive(Clone, Copy)]
pub struct Connection {
    follower: Sender,
    source: Source,
    /// Each of these is by direction: to the leader, and to the follower.
    receivers: [Scope; 2],
    lanes: [u64; 2],
    is_broken: [bool; 2],
}

#[derive(Default)]
pub struct Fetcher {
    followed: BTreeSet<usize>,
    connection: Option<usize>,
    is_running: bool,
}

pub struct Feed {
    connection: usize,
    positions: BTreeMap<usize, Position>,
    ready: VecDeque<usize>,
    is_busy: bool,
}

impl Connection {
    /// The follower and the leader.
    fn ends(&self) -> (usize, usize) {
        (node_index(self.follower.node), node_index(self.source.node))
    }

    fn key(&self) -> (usize, DirId) {
        (self.ends().0, self.source.dir)
    }
}

/// The follower's end.
impl World {
    pub fn tell(&mut self, n: usize, source: Source, p: usize, position: Option<Position>) {
        let fetcher = self.process(n).fetchers.entry(source).or_default();
        if position.is_some() {
            fetcher.followed.insert(p)
        } else {
            fetcher.followed.remove(&p)
        };
        match fetcher.connection {
            Some(c) => self.transmit(c, UP, "position", move |it| it.take_position(c, p, position)),
            None if !std::mem::replace(&mut fetcher.is_running, true) => self.connect(n, source, 1),
            None => {}
        }
    }

    fn connect(&mut self, n: usize, source: Source, pause_ms: u64) {
        let (scope, leader) = (self.process_scope(n).unwrap(), node_index(source.node));
        self.after(pause_ms, scope, "connect", move |world| {
            let followed = world.process(n).fetchers[&source].followed.clone();
            if followed.is_empty() {
                return drop(world.process(n).fetchers.remove(&source));
            }
            if !(world.sender(leader).is_some()
                && world.carries(n, leader)
                && world.carries(leader, n))
            {
                return world.connect(n, source, (pause_ms * 4).min(320));
            }
            let c = world.connections.len();
            let connection = Connection {
                follower: world.sender(n).unwrap(),
                source,
                receivers: [world.process_scope(leader).unwrap(), scope],
                lanes: [(); 2].map(|()| world.schedule.number()),
                is_broken: [false; 2],
            };
            world.connections.push(connection);
            world.process(n).fetchers.get_mut(&source).unwrap().connection = Some(c);
            world.transmit(c, UP, "hello", move |world| world.accept(c));
            followed.into_iter().for_each(|p| world.handle(n, p, Input::Reconnected(source)));
        });
    }

    /// Once a message is lost, so are all that follow it in that direction.
    fn transmit(
        &mut self,
        c: usize,
        direction: usize,
        what: &'static str,
        arrive: impl FnOnce(&mut World) + 'static,
    ) {
        let connection = self.connections[c];
        let (follower, leader) = connection.ends();
        let (from, to) = if direction == UP { (follower, leader) } else { (leader, follower) };
        if connection.is_broken[direction] || !self.carries(from, to) {
            return self.break_connection(c, direction, 2 * SESSION_MS);
        }
        self.in_order(connection.lanes[direction], connection.receivers[direction], what, arrive);
    }

    fn break_connection(&mut self, c: usize, direction: usize, noticed_after_ms: u64) {
        if std::mem::replace(&mut self.connections[c].is_broken[direction], true) {
            return;
        }
        let connection @ Connection { source, receivers, .. } = self.connections[c];
        self.after(noticed_after_ms, receivers[DOWN], "hang up", move |world| {
            let n = connection.ends().0;
            world.connections[c].is_broken = [true; 2];
            let fetcher = world.process(n).fetchers.get_mut(&source);
            if fetcher.and_then(|it| it.connection.take_if(|&mut open| open == c)).is_some() {
                world.count("broken connection");
                world.connect(n, source, 10);
            }
        });
    }

    /// Resets the connections of a leader's followers.
    pub fn hang_up_on(&mut self, leader: usize) {
        for c in 0..self.connections.len() {
            if self.connections[c].ends().1 == leader {
                let delay_ms = self.delay();
                self.break_connection(c, DOWN, delay_ms);
            }
        }
    }

    fn take_answer(&mut self, c: usize, p: usize, answer: Answer, records: Bytes) {
        let connection = self.connections[c];
        let n = connection.ends().0;
        if self
            .process(n)
            .fetchers
            .get(&connection.source)
            .is_some_and(|it| it.connection == Some(c))
        {
            self.handle(n, p, Input::Answer(answer, records));
        }
    }
}

/// The leader's end.
impl World {
    fn accept(&mut self, c: usize) {
        let (connection, (positions, ready)) = (self.connections[c], Default::default());
        let feed = Feed { connection: c, positions, ready, is_busy: false };
        if let Some(old) = self.process(connection.ends().1).feeds.insert(connection.key(), feed) {
            self.break_connection(old.connection, DOWN, 1);
        }
    }

    /// `None` once the connection has been replaced.
    fn feed_of(&mut self, c: usize) -> Option<&mut Feed> {
        let connection = self.connections[c];
        let feed = self.process(connection.ends().1).feeds.get_mut(&connection.key());
        feed.filter(|feed| feed.connection == c)
    }

    fn take_position(&mut self, c: usize, p: usize, position: Option<Position>) {
        let connection @ Connection { follower, .. } = self.connections[c];
        let n = connection.ends().1;
        let is_stale = self.image_at(n).broker(follower.node).unwrap().epoch > follower.epoch;
        let Some(feed) = self.feed_of(c) else { return };
        match position {
            _ if is_stale => {
                self.process(n).feeds.remove(&connection.key());
                self.break_connection(c, DOWN, 1);
            }
            None => drop(feed.positions.remove(&p)),
            Some(position) => {
                feed.positions.insert(p, position);
                self.handle(n, p, Input::Position(follower, position));
            }
        }
    }

    /// Has a follower's position looked at again.
    pub fn feed(&mut self, n: usize, follower: NodeId, p: usize) {
        let mut idle = Vec::new();
        for (&(of, _), feed) in &mut self.process(n).feeds {
            if of == node_index(follower)
                && feed.positions.contains_key(&p)
                && !feed.ready.contains(&p)
            {
                feed.ready.push_back(p);
                idle.extend((!feed.is_busy).then_some(feed.connection));
            }
        }
        idle.into_iter().for_each(|c| self.next_turn(c));
    }

    fn next_turn(&mut self, c: usize) {
        let Some(feed) = self.feed_of(c) else { return };
        feed.is_busy = !feed.ready.is_empty();
        if feed.is_busy {
            self.soon(self.connections[c].receivers[UP], "offer", move |world| {
                if world.look_at(c).is_none() {
                    world.next_turn(c);
                }
            });
        }
    }

    /// `Some` if the turn goes on in a later step.
    fn look_at(&mut self, c: usize) -> Option<()> {
        let connection @ Connection { follower, receivers: [scope, _], .. } = self.connections[c];
        let (n, feed) = (connection.ends().1, self.feed_of(c)?);
        let p = feed.ready.pop_front()?;
        let position = *feed.positions.get(&p)?;
        self.handle(n, p, Input::Position(follower, position));
        let room = self.random.u32(..1000) >= self.roughness;
        let seat = self.seat(n, p)?;
        match seat.machine.offer(&seat.log, follower.node, position.serial, room)? {
            Offer::Answer(answer) => self.reply(c, p, answer, Bytes::new()),
            Offer::Blocked => self.after(20, scope, "room", move |it| it.feed(n, follower.node, p)),
            Offer::Records { mut answer, from, throttled } => {
                let log = seat.log.clone();
                answer.rest_ms = if throttled { self.random.u32(..20) } else { 0 };
                self.soon(scope, "lookup", move |world| world.look_up(c, p, answer, log, from));
                return Some(());
            }
        }
        None
    }

    fn look_up(&mut self, c: usize, p: usize, answer: Answer, log: Arc<Log>, from: Offset) {
        let (n, scope) = (self.connections[c].ends().1, self.connections[c].receivers[UP]);
        let bytes_max = if self.roughness > 0 && self.one_in(4) { 1 } else { usize::MAX };
        let limits = ReadLimits { end: log.positions().end, bytes_max, at_least_one: true };
        let region =
            self.read_verified(&log, Log::read, from, limits).ok().and_then(|it| it.region);
        let opened = region.and_then(|region| Some((region.open().ok()?, region)));
        let unmended = self.seat(n, p).map(|seat| seat.unmended.clone()).unwrap_or_default();
        let (image, follower) = (self.image_at(n), self.connections[c].follower.node);
        let must_wait = image.partition(partition_id(p)).unwrap().is_added_by_operator(follower);
        let is_in_vain = !must_wait && unmended.iter().any(|it| it.contains(&from));
        let hole = log.hole_at(from).filter(|_| is_in_vain);
        let rots = self.histories[p].rotted.len();
        match opened {
            _ if !self.seat(n, p).is_some_and(|seat| seat.machine.stands_by(&answer)) => {}
            None => {
                let answer = match hole {
                    Some((Range { start, end }, epoch)) => {
                        Answer { verdict: Verdict::Hole { start, end, epoch }, ..answer }
                    }
                    None => Answer { rest_ms: 100, ..answer },
                };
                self.reply(c, p, answer, Bytes::new());
            }
            // As with `sendfile`, what leaves is what the file holds by then.
            Some((file, mut region)) => {
                return self.soon(scope, "send", move |world| {
                    let mut records = vec![0; region.len()];
                    if region.is_stale() {
                        world.count("stale region");
                    }
                    // Rot shows only in pages that have left the cache, which are checked again.
                    let is_good = world.histories[p].rotted.len() == rots
                        || region.verify(world.schedule.wall_ms()).is_ok();
                    match region.read(&*file, &mut records) {
                        Ok(()) if is_good => world.reply(c, p, answer, records.into()),
                        _ => world.break_connection(c, DOWN, 1),
                    }
                    world.next_turn(c);
                });
            }
        }
        self.next_turn(c);
    }

    fn reply(&mut self, c: usize, p: usize, answer: Answer, records: Bytes) {
        self.transmit(c, DOWN, "answer", move |world| world.take_answer(c, p, answer, records));
    }
}
