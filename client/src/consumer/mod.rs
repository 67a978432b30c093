//! The consumer of assigned partitions.
//!
//! Invariant: a partition's records come out in order, none twice and none passed over; what
//! cannot be read is an error at its place in that order. A reply is taken only once the one
//! before it is used up, so memory holds one reply for each broker and one more.

mod assign;
mod chunk;
mod config;
mod cursor;
mod exchange;
mod fetch;
mod lineage;
mod validate;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use larch_protocol::ErrorCode;
use larch_protocol::wire::{FetchResponse, OffsetForLeaderEpochResponse};
use tokio::task::JoinSet;

use self::chunk::Chunk;
pub use self::chunk::ConsumedRecord;
pub use self::config::{ConsumerConfig, Start};
use self::cursor::Cursor;
use self::exchange::{Answered, Pending};
use crate::client::missing_is_final;
use crate::metadata::Metadata;
use crate::retry::look_up_pause;
use crate::{Client, Connection, Error, NodeId, Offset, Offsets, PartitionIndex, Result, Topic};

/// How often pauses and timeouts are looked at while `next` waits.
const TICK: Duration = Duration::from_millis(100);
/// When a consumer without trouble looks for new partitions and leaders. A leader that is cut off
/// from its cluster looks merely idle, so only a look-up finds its successor.
const REFRESH_AGE: Duration = Duration::from_secs(1);
/// A broker can lag behind a topic's creation, so one miss does not prove a deletion.
const MISSES_MAX: u32 = 8;
/// How long trouble lasts before it is logged as a warning.
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(3);

/// A topic's name and a partition's number.
type Key = (Arc<str>, PartitionIndex);

/// Reads assigned partitions, following their leaders. It joins no group and commits nothing.
#[derive(Debug)]
pub struct Consumer {
    client: Client,
    config: ConsumerConfig,
    cursors: BTreeMap<Key, Cursor>,
    /// The topics whose new partitions are wanted, and how many they are known to have.
    growing: HashMap<Arc<str>, usize>,
    /// For each partition that was assigned, the offset up to which its batches are decoded.
    decoded: BTreeMap<Key, Offset>,
    chunks: VecDeque<Result<Chunk, (Key, Error)>>,
    records: VecDeque<ConsumedRecord>,
    jobs: JoinSet<Event>,
    connections: HashMap<NodeId, Connection>,
    pending: HashMap<NodeId, Pending>,
    requests: u64,
    /// When the last look-up ended, or `None` during one.
    refreshed: Option<Instant>,
    warned: bool,
}

enum Event {
    Fetched(Answered<FetchResponse>),
    Validated(Answered<OffsetForLeaderEpochResponse>),
    Abandoned,
    Metadata(Result<Metadata>),
}

impl Consumer {
    pub(crate) fn new(client: Client, config: ConsumerConfig) -> Consumer {
        Consumer {
            client,
            config,
            cursors: BTreeMap::new(),
            growing: HashMap::new(),
            decoded: BTreeMap::new(),
            chunks: VecDeque::new(),
            records: VecDeque::new(),
            jobs: JoinSet::new(),
            connections: HashMap::new(),
            pending: HashMap::new(),
            requests: 0,
            refreshed: Some(Instant::now()),
            warned: false,
        }
    }

    /// The next record, or `None` once no assigned partition has more to give.
    ///
    /// After [`Error::TimedOut`] the next call goes on trying. Any other error unassigns the
    /// partition that it concerns, and the others go on. Cancelling the call loses nothing.
    pub async fn next(&mut self) -> Result<Option<ConsumedRecord>> {
        loop {
            if let Some(record) = self.next_fetched()? {
                return Ok(Some(record));
            }
            if self.cursors.is_empty() {
                return Ok(None);
            }
            self.wait().await?;
        }
    }

    /// As [`Consumer::next`], but gives `None` where that would wait for a broker. That is the
    /// moment to flush what has been written.
    pub fn next_fetched(&mut self) -> Result<Option<ConsumedRecord>> {
        while self.records.is_empty() {
            let (key, error) = match self.chunks.pop_front() {
                None => break,
                Some(Err(failure)) => failure,
                Some(Ok(mut chunk)) => {
                    match chunk.decode_next(self.config.decompressed_bytes_max, &mut self.records) {
                        Ok(more) => {
                            if more {
                                let reached = chunk.wanted.start.min(chunk.wanted.end);
                                self.decoded.insert(chunk.key.clone(), reached);
                                self.chunks.push_front(Ok(chunk));
                            }
                            continue;
                        }
                        Err(cause) => {
                            let error =
                                fetch::damaged(&chunk.key, &chunk.from, chunk.wanted.start, cause);
                            (chunk.key, error)
                        }
                    }
                }
            };
            self.unassign(&key.0, key.1);
            return Err(error);
        }
        Ok(self.records.pop_front())
    }

    /// For each partition that was assigned, the offset after all that the caller has been given,
    /// and after the markers and gaps that followed it.
    pub(crate) fn positions(&self) -> Offsets {
        let owned = |topic: &str, index| (topic.to_owned(), index);
        let decoded = self.decoded.iter().map(|((topic, index), &at)| (owned(topic, *index), at));
        // The records that wait are all of one batch.
        let waiting = self.records.front().map(|it| (owned(&it.topic, it.partition), it.offset));
        let mut positions = Offsets::from_iter(decoded);
        positions.extend(waiting);
        positions
    }

    /// Waits for one reply or one tick.
    async fn wait(&mut self) -> Result<()> {
        let began = Instant::now();
        self.check_outages()?;
        self.refresh(began);
        self.start_requests(began);
        let event = tokio::select! {
            biased;
            Some(joined) = self.jobs.join_next() => Some(joined.map_err(|_| Error::Closed)?),
            () = tokio::time::sleep(TICK) => None,
        };
        let now = Instant::now();
        // Waiting for a quota is no outage.
        let throttled = self.connections.keys().filter(|&&node| self.is_throttled(node, began));
        let throttled: Vec<_> = throttled.map(|&node| Some(node)).collect();
        let waiting = self.cursors.values_mut().filter(|it| !throttled.contains(&it.leader));
        waiting.for_each(|cursor| cursor.waited += now - began);
        match event {
            Some(Event::Fetched(fetched)) => self.on_fetched(now, fetched),
            Some(Event::Validated(validated)) => self.on_validated(now, validated),
            Some(Event::Metadata(metadata)) => self.on_metadata(now, metadata),
            Some(Event::Abandoned) | None => {}
        }
        // The next reply travels while the caller reads this one.
        self.start_requests(now);
        Ok(())
    }

    fn check_outages(&mut self) -> Result<()> {
        let Some(worst) = self.cursors.values().max_by_key(|cursor| cursor.waited) else {
            return Ok(());
        };
        let cause = || worst.trouble.clone().unwrap_or_else(|| self.client.silence(worst.leader));
        if let Some(limit) = self.config.outage_timeout.filter(|&limit| worst.waited >= limit) {
            let error = cause().timed_out(limit);
            self.cursors.values_mut().for_each(|cursor| cursor.waited = Duration::ZERO);
            return Err(error);
        }
        let lasting = worst.waited >= WARN_AFTER.saturating_add(self.config.wait_max);
        if lasting && !self.warned {
            tracing::warn!("still trying: {}", cause());
        }
        self.warned = lasting;
        Ok(())
    }

    fn refresh(&mut self, now: Instant) {
        let overdue = self.config.wait_max.saturating_add(Duration::from_secs(1));
        let doubtful =
            |c: &&Cursor| c.trouble.is_some() || c.leader.is_none() || c.waited > overdue;
        let freshest = self.cursors.values().filter(doubtful).map(|cursor| cursor.waited).min();
        let due = freshest.map_or(REFRESH_AGE, look_up_pause);
        if self.refreshed.take_if(|at| now.duration_since(*at) >= due).is_some() {
            let names: BTreeSet<_> = self.cursors.keys().map(|(name, _)| &**name).collect();
            let names: Vec<_> = names.into_iter().map(str::to_owned).collect();
            let client = self.client.clone();
            self.jobs
                .spawn(async move { Event::Metadata(client.metadata(Some(&names), false).await) });
        }
    }

    fn on_metadata(&mut self, now: Instant, metadata: Result<Metadata>) {
        self.refreshed = Some(now);
        // The fetches meet the same trouble, and report it.
        let Ok(metadata) = metadata.inspect_err(|error| tracing::debug!("{error}")) else { return };
        for (name, topic) in metadata.topics {
            match topic {
                Ok(topic) => self.learn(&topic),
                Err(error) => self.judge(&name, |_, cursor| {
                    cursor.missing +=
                        u32::from(error.code() == Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
                    cursor.trouble = Some(error.clone());
                    let lasting = cursor.missing >= MISSES_MAX || !error.is_retriable();
                    lasting.then(|| missing_is_final(error.clone(), &name))
                }),
            }
        }
        self.abandon_requests();
    }

    fn learn(&mut self, topic: &Topic) {
        if let Some(known) = self.growing.get_mut(topic.name.as_str()) {
            for added in topic.partitions.iter().skip(*known) {
                let everything = || Cursor::new(Offset(0)..Offset(u64::MAX), topic.id);
                self.cursors
                    .entry((topic.name.as_str().into(), added.index))
                    .or_insert_with(everything);
            }
            *known = topic.partitions.len().max(*known);
        }
        self.judge(&topic.name, |index, cursor| {
            if cursor.topic_id.zip(topic.id).is_some_and(|(ours, theirs)| ours != theirs) {
                return Some(Error::TopicReplaced { topic: topic.name.clone() });
            }
            let partition = topic.partition(index).ok()?;
            cursor.missing = 0;
            cursor.on_leader(partition.leader, partition.leader_epoch);
            if cursor.leader.is_none() {
                cursor.trouble = topic.leader(index).err();
            }
            None
        });
    }

    /// Shows `verdict` each cursor of a topic, and fails those for which it gives an error.
    fn judge(
        &mut self,
        topic: &str,
        mut verdict: impl FnMut(PartitionIndex, &mut Cursor) -> Option<Error>,
    ) {
        let name: Arc<str> = topic.into();
        let all = (name.clone(), PartitionIndex(0))..=(name, PartitionIndex(u32::MAX));
        let cursors = self.cursors.range_mut(all);
        let failed =
            cursors.filter_map(|(key, cursor)| Some((key.clone(), verdict(key.1, cursor)?)));
        for (key, error) in failed.collect::<Vec<_>>() {
            self.fail(key, error);
        }
    }

    /// Stops fetching a partition. The error comes out after what has been fetched already.
    fn fail(&mut self, key: Key, error: Error) {
        self.cursors.remove(&key);
        self.chunks.push_back(Err((key, error)));
    }
}
