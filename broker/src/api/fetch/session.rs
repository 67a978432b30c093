//! The partitions that a consumer fetches, and which of them are worth a look (KIP-227).
//!
//! A session belongs to its connection, so none is ever evicted for another, and a client that
//! connects again starts a new one. A fetch without a session gets one that lasts for that request.
//!
//! Invariant: a partition is awake, or is watched since before it was last looked at.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use larch_controller::Image;
use larch_protocol::fetch_reply::{PartitionReply, TopicReply};
use larch_protocol::wire::fetch_request::FetchPartition;
use larch_protocol::wire::{FetchRequest, StrBytes};
use larch_protocol::{ErrorCode, LeaderEpoch, Offset, topic_name};

use crate::api::Records;
use crate::net::{Budget, Instalments};
use crate::replica::Replica;

const NO_SESSION: i32 = -1;
const NEW_SESSION: i32 = 0;

/// What a kept session takes from the budget for each partition. Without room, a client gets none.
const ENTRY_BYTES: usize = 512;
static LAST_ID: AtomicI32 = AtomicI32::new(0);

/// Names a partition within its session, in the order that they were first asked for.
pub(super) type Key = u64;

#[derive(Default)]
pub(super) struct Session {
    /// Its id, the epoch of its next request, and its share of the budget.
    kept: Option<(i32, i32, Instalments)>,
    entries: BTreeMap<Key, Entry>,
    keys: HashMap<(StrBytes, i32), Key>,
    last_key: Key,
    awake: BTreeSet<Key>,
    watches: FuturesUnordered<BoxFuture<'static, Key>>,
    /// The metadata whose ACLs allowed the partitions that are asleep.
    checked_by: Weak<Image>,
    /// What the reply in the making would say of the partitions that have been looked at.
    replies: BTreeMap<Key, PartitionReply<Records>>,
}

/// What a client wants of one partition.
#[derive(Clone)]
pub(super) struct Wanted {
    pub topic: StrBytes,
    pub partition: i32,
    pub believed: Option<LeaderEpoch>,
    pub offset: Option<Offset>,
    pub bytes_max: usize,
}

struct Entry {
    wanted: Wanted,
    watched: bool,
    /// The high watermark, last stable offset and start that the client was last told.
    told: Option<[Option<Offset>; 3]>,
}

impl Session {
    /// Takes the connection's session out of `kept` if the request goes on with it, and otherwise
    /// makes a new one.
    pub fn for_request(
        kept: &mut Option<Session>,
        request: &FetchRequest,
        budget: &Arc<Budget>,
    ) -> Result<Session, ErrorCode> {
        let is_named = |session: &mut Session| session.id() == request.session_id;
        let mut session = match request.session_epoch {
            epoch @ (NO_SESSION | NEW_SESSION) => {
                kept.take_if(|old| epoch == NEW_SESSION || is_named(old));
                Session::default()
            }
            epoch => {
                let mut session =
                    kept.take_if(is_named).ok_or(ErrorCode::FETCH_SESSION_ID_NOT_FOUND)?;
                match &mut session.kept {
                    Some((_, next, _)) if *next == epoch => {
                        *next = epoch.checked_add(1).unwrap_or(1)
                    }
                    _ => {
                        *kept = Some(session);
                        return Err(ErrorCode::INVALID_FETCH_SESSION_EPOCH);
                    }
                }
                session
            }
        };
        let is_full = session.kept.is_none();
        session.take_in(request, is_full);
        let count = session.entries.len();
        // Only sound names are worth their memory.
        let is_sound = request.topics.iter().all(|it| it.topic.len() <= topic_name::LENGTH_MAX);
        if !is_sound && !is_full {
            return Err(ErrorCode::FETCH_SESSION_ID_NOT_FOUND);
        }
        if request.session_epoch == NEW_SESSION
            && is_sound
            && count > 0
            && session.keys.len() == count
        {
            let id = (LAST_ID.fetch_add(1, Relaxed) & i32::MAX).max(1);
            session.kept = budget.lodge(count * ENTRY_BYTES).map(|share| (id, 1, share));
        } else if let Some((id, epoch, old)) =
            session.kept.take_if(|(.., share)| share.paid_bytes() != count * ENTRY_BYTES)
        {
            drop(old);
            // The client starts again with a full fetch, which needs no session.
            let share = budget.lodge(count * ENTRY_BYTES);
            session.kept = Some((id, epoch, share.ok_or(ErrorCode::FETCH_SESSION_ID_NOT_FOUND)?));
        }
        Ok(session)
    }

    /// Zero if it will not outlast the request.
    pub fn id(&self) -> i32 {
        self.kept.as_ref().map_or(0, |&(id, ..)| id)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// A full fetch is answered for a partition as often as it names it.
    fn take_in(&mut self, request: &FetchRequest, is_full: bool) {
        for topic in &request.topics {
            // A copy, since the decoded name would keep the whole frame in memory.
            let name = StrBytes::from(topic.topic.as_str());
            for asked in &topic.partitions {
                let known =
                    self.keys.get(&(name.clone(), asked.partition)).filter(|_| !is_full).copied();
                let key = known.unwrap_or_else(|| {
                    self.last_key += 1;
                    self.last_key
                });
                if request.session_epoch != NO_SESSION {
                    self.keys.insert((name.clone(), asked.partition), key);
                }
                let wanted = Wanted::of(&name, asked);
                let (watched, told) =
                    self.entries.get(&key).map_or((false, None), |it| (it.watched, it.told));
                self.entries.insert(key, Entry { wanted, watched, told });
                self.awake.insert(key);
            }
        }
        for topic in request.forgotten_topics_data.iter().filter(|_| !is_full) {
            for &partition in &topic.partitions {
                if let Some(key) = self.keys.remove(&(topic.topic.clone(), partition)) {
                    self.entries.remove(&key);
                    self.awake.remove(&key);
                }
            }
        }
        // The watches of forgotten partitions end only when those change.
        if self.watches.len() > 2 * self.entries.len() + 64 {
            self.watches.clear();
            self.entries.values_mut().for_each(|entry| entry.watched = false);
            self.awake = self.entries.keys().copied().collect();
        }
    }

    /// Lets a client hear that it has lost a right, even if the partition stays quiet.
    pub fn wake_all_unless_checked_by(&mut self, image: Weak<Image>) {
        if !self.checked_by.ptr_eq(&image) {
            self.checked_by = image;
            self.awake.extend(self.entries.keys());
        }
    }

    /// The partitions to look at. Each is asleep from now on, unless its reply has more to it.
    pub fn take_awake(&mut self) -> Vec<(Key, Wanted)> {
        while let Some(Some(key)) = tokio::task::unconstrained(self.watches.next()).now_or_never() {
            self.wake(key);
        }
        let awake = std::mem::take(&mut self.awake).into_iter();
        awake.filter_map(|key| Some((key, self.entries.get(&key)?.wanted.clone()))).collect()
    }

    /// Comes before the look, so that no change is missed.
    pub fn watch(&mut self, key: Key, replica: &Replica) {
        if self.entries.get_mut(&key).is_some_and(|it| !std::mem::replace(&mut it.watched, true)) {
            self.watches.push(replica.changed().map(move |()| key).boxed());
        }
    }

    pub fn answer(&mut self, key: Key, reply: PartitionReply<Records>, has_more: bool) {
        if has_more || is_urgent(&reply) || reply.records.is_some() {
            self.awake.insert(key);
        }
        self.replies.insert(key, reply);
    }

    /// Resolves when a partition that is watched has changed.
    pub async fn any_change(&mut self) {
        match self.watches.next().await {
            Some(key) => self.wake(key),
            None => std::future::pending().await,
        }
    }

    fn wake(&mut self, key: Key) {
        if let Some(entry) = self.entries.get_mut(&key) {
            entry.watched = false;
            self.awake.insert(key);
        }
    }

    /// The reply, without the partitions of which the client knows all that it would say.
    pub fn take_replies(&mut self) -> Vec<TopicReply<Records>> {
        let mut topics: Vec<TopicReply<Records>> = Vec::new();
        for (key, reply) in std::mem::take(&mut self.replies) {
            let Some(entry) = self.entries.get_mut(&key) else { continue };
            let offsets = [reply.high_watermark, reply.last_stable_offset, reply.log_start_offset];
            let is_news = entry.told.replace(offsets) != Some(offsets);
            if !(is_news || is_urgent(&reply) || reply.records.is_some()) {
                continue;
            }
            match topics.last_mut().filter(|topic| topic.name == entry.wanted.topic) {
                Some(topic) => topic.partitions.push(reply),
                None => topics
                    .push(TopicReply { name: entry.wanted.topic.clone(), partitions: vec![reply] }),
            }
        }
        topics
    }
}

/// Whether the client has to act on it, so that waiting for records would not help.
pub(super) fn is_urgent(reply: &PartitionReply<Records>) -> bool {
    reply.error.is_error() || reply.preferred_replica.is_some()
}

impl Wanted {
    fn of(topic: &StrBytes, asked: &FetchPartition) -> Wanted {
        Wanted {
            topic: topic.clone(),
            partition: asked.partition,
            believed: LeaderEpoch::from_wire(asked.current_leader_epoch),
            offset: Offset::from_wire(asked.fetch_offset),
            bytes_max: asked.partition_max_bytes.max(0) as usize,
        }
    }
}
