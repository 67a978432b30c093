//! One look at the partitions of a fetch that may have something to say.

use std::sync::Arc;
use std::time::Duration;

use larch_controller::{Image, Partition};
use larch_protocol::compression::Codec;
use larch_protocol::fetch_reply::PartitionReply;
use larch_protocol::wire::FetchRequest;
use larch_protocol::{ErrorCode, NodeId, Offset, PartitionId, PartitionIndex};
use larch_storage::log::{ReadLimits, Slice};

use super::session::{Session, Wanted, is_urgent};
use crate::api::offsets::READ_COMMITTED;
use crate::api::{Client, Records};
use crate::heal::{self, Outlook};
use crate::replica::{self, Replica};

/// Kafka's `fetch.max.bytes`.
const REPLY_BYTES_MAX: usize = 55 << 20;
const REFRESH_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Round<'a> {
    client: &'a Client,
    image: Arc<Image>,
    version: i16,
    /// The client's, if it would rather read from a replica there (KIP-392).
    rack: Option<&'a str>,
    reads_committed: bool,
    bytes_max: usize,
    /// Whether the controller has confirmed the metadata, if it was asked to.
    is_current: Option<bool>,
    pub bytes: usize,
    /// Whether waiting would not help: the client has to act, or there is more than the reply holds.
    pub urgent: bool,
    pub starved: Option<PartitionId>,
}

impl<'a> Round<'a> {
    pub async fn run(
        client: &'a Client,
        request: &'a FetchRequest,
        version: i16,
        session: &mut Session,
        starved: Option<PartitionId>,
    ) -> Round<'a> {
        let rights = client.rights();
        if let Some(rights) = &rights {
            session.wake_all_unless_checked_by(rights.version());
        }
        let awake = session.take_awake();
        client.broker.metrics.fetch_partition_looks.inc_by(awake.len() as u64);
        let mut round = Round {
            client,
            image: client.broker.image(),
            version,
            rack: Some(request.rack_id.as_str()).filter(|rack| !rack.is_empty()),
            reads_committed: request.isolation_level == READ_COMMITTED,
            bytes_max: (request.max_bytes.max(0) as usize).min(REPLY_BYTES_MAX),
            is_current: None,
            bytes: 0,
            urgent: false,
            starved: None,
        };
        let find = |wanted: &Wanted| {
            rights.iter().try_for_each(|rights| rights.to_fetch(&wanted.topic))?;
            round.find(wanted)
        };
        let mut looks: Vec<_> = awake.into_iter().map(|(key, it)| (key, find(&it), it)).collect();
        // Starting where the last reply ran out lets every partition advance, in whatever order the
        // client lists them.
        let is_starved = |it: &Arc<Replica>| Some(it.log.name().id) == starved;
        let first = looks.iter().position(|(_, found, _)| found.as_ref().is_ok_and(is_starved));
        looks.rotate_left(first.unwrap_or(0));

        for (key, found, wanted) in looks {
            let mut reply = PartitionReply::new(PartitionIndex(wanted.partition as u32));
            let has_more = match found {
                Ok(replica) => {
                    session.watch(key, &replica);
                    round.read(&wanted, &replica, &mut reply).await
                }
                Err(code) => Err(code),
            };
            reply.error = match has_more {
                Ok(_) => ErrorCode::NONE,
                // Older clients do not know these codes, and would not retry.
                Err(ErrorCode::KAFKA_STORAGE_ERROR) if version < 6 => {
                    ErrorCode::NOT_LEADER_OR_FOLLOWER
                }
                Err(ErrorCode::OFFSET_NOT_AVAILABLE) if version < 11 => {
                    ErrorCode::NOT_LEADER_OR_FOLLOWER
                }
                Err(code) => code,
            };
            round.urgent |= has_more == Ok(true) || is_urgent(&reply);
            session.answer(key, reply, has_more == Ok(true));
        }
        round
    }

    fn find(
        &self,
        Wanted { topic, partition, believed, .. }: &Wanted,
    ) -> Result<Arc<Replica>, ErrorCode> {
        let (broker, image) = (&self.client.broker, &self.image);
        match self.rack {
            Some(_) => replica::in_sync(broker, image, topic, *partition, *believed),
            None => replica::leading(broker, image, topic, *partition, *believed),
        }
    }

    /// Fills in `reply`, and returns whether there is more than it holds.
    async fn read(
        &mut self,
        wanted: &Wanted,
        replica: &Arc<Replica>,
        reply: &mut PartitionReply<Records>,
    ) -> Result<bool, ErrorCode> {
        // It may have stepped down, or moved, before it was watched.
        if !Arc::ptr_eq(&self.find(wanted)?, replica) {
            return Ok(true);
        }
        if self.version < 10 && replica.settings().codec == Some(Codec::Zstd) {
            return Err(ErrorCode::UNSUPPORTED_COMPRESSION_TYPE);
        }
        let (id, standing) = (replica.log.name().id, replica.log.standing());
        let offset = wanted.offset.ok_or(ErrorCode::OFFSET_OUT_OF_RANGE)?;
        let partition = self.image.partition(id).ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        if partition.leader != Some(self.client.broker.node()) {
            // Only the leader can say that an offset does not exist.
            if offset > standing.end {
                return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER);
            }
        } else if offset > standing.committed {
            if !self.may_judge(replica, offset).await {
                return Err(ErrorCode::OFFSET_NOT_AVAILABLE);
            }
        } else if offset >= standing.start {
            reply.preferred_replica = self.nearer_replica(partition);
        }

        let high_watermark = replica.high_watermark();
        let last_stable = replica.log.last_stable(high_watermark);
        let limits = ReadLimits {
            end: if self.reads_committed { last_stable } else { high_watermark },
            bytes_max: wanted.bytes_max.min(self.bytes_max.saturating_sub(self.bytes)),
            at_least_one: self.bytes == 0,
        };
        let sides = self.client.tells_sides_apart;
        let read = match reply.preferred_replica {
            Some(_) => Ok(Slice::default()),
            None if self.reads_committed => replica.read_committed(offset, limits, sides).await,
            None => replica.read_records(offset, limits, sides).await,
        };
        let Slice { region, more, aborted, .. } = match read {
            // Clients try again on this code, and give up on the other.
            Err(ErrorCode::CORRUPT_MESSAGE) if self.may_heal(replica, offset) => {
                return Err(ErrorCode::KAFKA_STORAGE_ERROR);
            }
            read => read?,
        };
        self.bytes += region.as_ref().map_or(0, |region| region.len());
        if more && region.is_none() {
            self.starved.get_or_insert(id);
        }
        (reply.high_watermark, reply.last_stable_offset) =
            (Some(high_watermark), Some(last_stable));
        reply.aborted = aborted;
        reply.log_start_offset = Some(replica.log.positions().start);
        reply.records = region.map(|region| Records { region, dir: replica.dir.clone() });
        Ok(more)
    }

    /// Whether the damage that stops a read may be repaired. It lies ahead if it hides a marker.
    fn may_heal(&self, replica: &Replica, offset: Offset) -> bool {
        let next = replica.log.damage().into_iter().find(|it| it.offsets.end > offset);
        let damaged = next.map_or(offset, |it| it.offsets.start.max(offset));
        heal::outlook(&self.client.broker, replica.log.name().id, damaged) != Outlook::Lost
    }

    /// An in-sync follower in the client's rack, unless this broker is in it too.
    fn nearer_replica(&self, partition: &Partition) -> Option<NodeId> {
        let rack = self.rack?;
        let is_near = |&node: &NodeId| {
            self.image.broker(node).is_some_and(|broker| {
                broker.rack.as_deref() == Some(rack)
                    && broker.listener(&self.client.caller.listener).is_some()
            })
        };
        partition.trusted().find(is_near).filter(|_| !is_near(&self.client.broker.node()))
    }

    /// Whether an offset above the high watermark is surely one that no leader has shown. "Out of
    /// range" makes a consumer jump, so neither a new leader nor a deposed one may say it.
    async fn may_judge(&mut self, replica: &Replica, offset: Offset) -> bool {
        let (broker, id) = (&self.client.broker, replica.log.name().id);
        if !replica.knows_the_watermark() {
            return false;
        }
        if offset <= replica.log.positions().end || self.image.brokers().len() == 1 {
            return true;
        }
        if self.is_current.is_none() {
            self.is_current = Some(broker.controller.refresh(REFRESH_PATIENCE).await.is_ok());
        }
        self.is_current == Some(true)
            && broker.image().partition(id).is_some_and(|it| replica.leads(it))
    }
}
