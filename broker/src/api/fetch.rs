//! Fetch: resolves each partition to a file region, and waits until there is enough to send.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use larch_protocol::compression::Codec;
use larch_protocol::fetch_reply::{self, PartitionReply, TopicReply};
use larch_protocol::frame::RequestHead;
use larch_protocol::wire::FetchRequest;
use larch_protocol::wire::fetch_request::FetchPartition;
use larch_protocol::{ErrorCode, LeaderEpoch, Offset, PartitionId, PartitionIndex};
use larch_storage::log::{ReadLimits, Slice};
use tokio::sync::futures::OwnedNotified;
use tokio::time::{Instant, timeout_at};

use super::{Client, Records, Reply};
use crate::metrics::Counted;
use crate::replica::{self, Replica};

/// Kafka's `fetch.max.bytes`.
const REPLY_BYTES_MAX: usize = 55 << 20;
const REFRESH_PATIENCE: Duration = Duration::from_secs(1);

pub async fn fetch(client: Arc<Client>, head: RequestHead, request: FetchRequest) -> Reply {
    // There are no sessions: every reply names session 0, so a client never has one to continue.
    let (error, topics) = if !matches!(request.session_epoch, -1 | 0) {
        (ErrorCode::FETCH_SESSION_ID_NOT_FOUND, Vec::new())
    } else {
        (ErrorCode::NONE, gather(&client, &request, head.version).await)
    };
    match fetch_reply::encode(head.correlation_id, head.version, error, topics) {
        Ok(parts) => Reply::Parts(parts),
        Err(cause) => Reply::Close(format!("cannot encode the reply: {cause}")),
    }
}

async fn gather(client: &Client, request: &FetchRequest, version: i16) -> Vec<TopicReply<Records>> {
    let deadline = Instant::now() + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    let mut waiting = None;
    loop {
        let round = Round::run(client, request, version).await;
        let enough = round.bytes >= request.min_bytes.max(0) as usize;
        let mut done =
            enough || round.urgent || round.changes.is_empty() || Instant::now() >= deadline;
        if !done {
            waiting.get_or_insert_with(|| Counted::new(&client.broker.metrics.waiting_fetches));
            let any_change = select_all(round.changes.into_iter().map(Box::pin));
            done = tokio::select! {
                changed = timeout_at(deadline, any_change) => changed.is_err(),
                () = client.hurry.notified() => true,
            };
        }
        if done {
            *client.starved.lock() = round.starved;
            let mut replies = round.replies.into_iter();
            let topics = request.topics.iter().map(|topic| TopicReply {
                name: topic.topic.clone(),
                partitions: replies.by_ref().take(topic.partitions.len()).collect(),
            });
            return topics.collect();
        }
    }
}

/// One look at every partition of a request.
struct Round {
    /// In the request's order.
    replies: Vec<PartitionReply<Records>>,
    bytes: usize,
    /// Whether waiting would not help: there is an error, or more than the reply can hold.
    urgent: bool,
    starved: Option<PartitionId>,
    /// Taken before the partitions were read, so that no change is missed.
    changes: Vec<OwnedNotified>,
    /// Whether the controller has confirmed the metadata, if it was asked to.
    is_current: Option<bool>,
}

impl Round {
    async fn run(client: &Client, request: &FetchRequest, version: i16) -> Round {
        let (broker, image) = (&client.broker, client.broker.image());
        let mut round = Round {
            replies: Vec::new(),
            bytes: 0,
            urgent: false,
            starved: None,
            changes: Vec::new(),
            is_current: None,
        };
        let mut readable = Vec::new();
        for topic in &request.topics {
            for wanted in &topic.partitions {
                let believed = LeaderEpoch::from_wire(wanted.current_leader_epoch);
                let index = PartitionIndex(wanted.partition as u32);
                let mut reply = PartitionReply {
                    index,
                    error: ErrorCode::NONE,
                    high_watermark: None,
                    last_stable_offset: None,
                    log_start_offset: None,
                    records: None,
                };
                match replica::leading(broker, &image, &topic.topic, wanted.partition, believed) {
                    Ok(replica) => readable.push((round.replies.len(), wanted, replica)),
                    Err(code) => reply.error = code,
                }
                round.replies.push(reply);
            }
        }

        // Starting where the last reply ran out lets every partition advance, in whatever order the
        // client lists them.
        let starved = *client.starved.lock();
        let first = readable.iter().position(|(.., it)| Some(it.log.name().id) == starved);
        readable.rotate_left(first.unwrap_or(0));
        let bytes_max = (request.max_bytes.max(0) as usize).min(REPLY_BYTES_MAX);
        for (at, wanted, replica) in readable {
            round.changes.push(replica.changed());
            if let Err(code) = round.read(client, at, wanted, &replica, bytes_max, version).await {
                round.replies[at].error = code;
            }
        }

        for reply in round.replies.iter_mut().filter(|reply| reply.error.is_error()) {
            round.urgent = true;
            if reply.error == ErrorCode::KAFKA_STORAGE_ERROR && version < 6 {
                reply.error = ErrorCode::NOT_LEADER_OR_FOLLOWER;
            }
        }
        round
    }

    /// Whether an offset above the high watermark is surely one that no leader has shown. "Out of
    /// range" makes a consumer jump, so neither a new leader nor a deposed one may say it.
    async fn may_judge(&mut self, client: &Client, replica: &Replica, offset: Offset) -> bool {
        let (broker, id) = (&client.broker, replica.log.name().id);
        if !replica.knows_the_watermark() {
            return false;
        }
        if offset <= replica.log.positions().end || broker.image().brokers().len() == 1 {
            return true;
        }
        if self.is_current.is_none() {
            self.is_current = Some(broker.controller.refresh(REFRESH_PATIENCE).await.is_ok());
        }
        self.is_current == Some(true)
            && broker.image().partition(id).is_some_and(|it| replica.leads(it))
    }

    async fn read(
        &mut self,
        client: &Client,
        at: usize,
        wanted: &FetchPartition,
        replica: &Replica,
        bytes_max: usize,
        version: i16,
    ) -> Result<(), ErrorCode> {
        if version < 10 && replica.settings().codec == Some(Codec::Zstd) {
            return Err(ErrorCode::UNSUPPORTED_COMPRESSION_TYPE);
        }
        let offset =
            Offset::from_wire(wanted.fetch_offset).ok_or(ErrorCode::OFFSET_OUT_OF_RANGE)?;
        let limits = ReadLimits {
            end: replica.high_watermark(),
            bytes_max: (wanted.partition_max_bytes.max(0) as usize)
                .min(bytes_max.saturating_sub(self.bytes)),
            at_least_one: self.bytes == 0,
        };
        if offset > limits.end && !self.may_judge(client, replica, offset).await {
            // Older clients do not know the code, and would not retry.
            return Err(match version {
                11.. => ErrorCode::OFFSET_NOT_AVAILABLE,
                _ => ErrorCode::NOT_LEADER_OR_FOLLOWER,
            });
        }
        let Slice { region, more } = replica.read(offset, limits, client.tells_sides_apart).await?;

        self.urgent |= more;
        self.bytes += region.as_ref().map_or(0, |region| region.len());
        if more && region.is_none() {
            self.starved.get_or_insert(replica.log.name().id);
        }
        let reply = &mut self.replies[at];
        (reply.high_watermark, reply.last_stable_offset) = (Some(limits.end), Some(limits.end));
        reply.log_start_offset = Some(replica.log.positions().start);
        reply.records = region.map(|region| Records { region, dir: replica.dir.clone() });
        Ok(())
    }
}
