//! What the groups that this broker coordinates show in its metrics.

use std::time::Duration;

use futures_util::future::join_all;
use larch_coordinator::groups::{Groups, Summary};
use larch_protocol::PartitionId;

use crate::broker::Broker;
use crate::metrics::{Labels, label, partition_labels};
use crate::shards;

const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Series {
    pub members: Vec<(Labels, u64)>,
    pub committed: Vec<(Labels, u64)>,
    pub lag: Vec<(Labels, u64)>,
}

pub async fn gather(broker: &Broker) -> Series {
    let shards = read_each(broker, PATIENCE, read).await;
    let (image, mut series) = (broker.image(), Series::default());
    for (group, offsets) in shards.into_iter().flatten() {
        let name = label("group", &group.id);
        let labels = vec![name.clone(), label("type", group.kind), label("state", group.state)];
        series.members.push((labels, group.members as u64));
        for (id, offset) in offsets {
            let (Some(topic), Ok(offset)) = (image.topic(id.topic), u64::try_from(offset)) else {
                continue;
            };
            let labels = [vec![name.clone()], partition_labels(&topic.name, id.index)].concat();
            // An in-sync follower learns the high watermark a moment after its leader.
            let in_sync =
                topic.partition(id.index).is_some_and(|it| it.isr.contains(&broker.node()));
            if let Some(replica) = broker.replicas.get(id).filter(|_| in_sync) {
                series
                    .lag
                    .push((labels.clone(), replica.high_watermark().0.saturating_sub(offset)));
            }
            series.committed.push((labels, offset));
        }
    }
    series
}

/// Reads each shard that is served here. One whose write is stuck is left out, so that it does not
/// hold up the rest.
pub async fn read_each<T: Send + 'static>(
    broker: &Broker,
    patience: Duration,
    read: fn(&Groups) -> T,
) -> Vec<T> {
    let ask = |shard| shards::ask(broker, shard, move |groups: &mut Groups, _| read(groups));
    let asked = shards::all().map(|shard| tokio::time::timeout(patience, ask(shard)));
    join_all(asked).await.into_iter().flatten().flatten().collect()
}

fn read(groups: &Groups) -> Vec<(Summary, Vec<(PartitionId, i64)>)> {
    let with_offsets = |group: Summary| {
        let offsets = groups.offsets(&group.id).collect();
        (group, offsets)
    };
    groups.list().into_iter().map(with_offsets).collect()
}
