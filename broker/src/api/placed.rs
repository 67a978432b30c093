//! This broker's replicas by directory, as the log-directory requests and Larch's own share them.

use larch_controller::{Image, Move, Rejection, Topic, TopicRef};
use larch_protocol::{DirId, ErrorCode, PartitionId, PartitionIndex};
use larch_storage::log::Progress;

use crate::broker::Broker;
use crate::dirs::operator;
use crate::{moves, replica};

/// A replica that the metadata places on this broker.
pub(super) struct Placed<'a> {
    pub id: PartitionId,
    pub topic: &'a Topic,
    pub dir: DirId,
    pub bytes: u64,
    /// Whether it is neither served nor lost.
    pub recovering: bool,
    pub moving: Option<(Move, Option<Progress>)>,
}

/// By topic name and partition.
pub(super) fn placed<'a>(broker: &Broker, image: &'a Image) -> Vec<Placed<'a>> {
    let mut all = Vec::new();
    for topic in image.topics() {
        for (id, partition) in topic.partitions_with_ids() {
            let Some(here) = partition.replica(broker.node()) else { continue };
            let Some(dir) = here.dir else { continue };
            let open = broker.replicas.get(id);
            let served = replica::is_served(broker, image, id, partition);
            all.push(Placed {
                id,
                topic,
                dir,
                bytes: open.map_or(0, |it| it.log.size_bytes()),
                recovering: !served && !replica::is_lost(broker, id, partition),
                moving: here.moving.map(|pending| (pending, broker.moves.progress(id, pending))),
            });
        }
    }
    all.sort_by_key(|it| (&it.topic.name, it.id.index));
    all
}

/// The old copies that rebuilds within this broker have not yet given up.
pub(super) fn former_copies<'a>(broker: &Broker, image: &'a Image) -> Vec<Placed<'a>> {
    let mut all = Vec::new();
    for topic in image.topics() {
        all.extend(topic.partitions_with_ids().filter_map(|(id, partition)| {
            let dir = partition.replica(broker.node())?.former()?.dir;
            Some(Placed { id, topic, dir, bytes: 0, recovering: false, moving: None })
        }));
    }
    all
}

pub(super) fn partition(
    broker: &Broker,
    topic: &str,
    index: PartitionIndex,
) -> Result<PartitionId, Rejection> {
    let image = broker.image();
    let topic = TopicRef::Name(topic.to_owned()).find(&image)?;
    match topic.partition(index) {
        Some(_) => Ok(PartitionId { topic: topic.id, index }),
        None => {
            let why = format!("topic {} has no partition {index}", topic.name);
            Err(Rejection::new(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, why))
        }
    }
}

pub(super) async fn move_replica(
    broker: &Broker,
    topic: &str,
    index: PartitionIndex,
    path: &str,
) -> Result<(), Rejection> {
    let to = operator::find(broker, path)?;
    moves::begin(broker, partition(broker, topic, index)?, &to).await
}
