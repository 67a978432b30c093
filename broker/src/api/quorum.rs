//! The commands of Larch's own request that concern the whole cluster.

use std::time::Duration;

use larch_controller::{Member, Rejection};
use larch_protocol::admin::{Cluster, Node};
use larch_protocol::message;

use crate::broker::Broker;

/// Long enough for an election, and short enough for an operator who asks what is wrong.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) async fn describe(broker: &Broker) -> Result<Cluster, Rejection> {
    let quorum = broker.controller.quorum(PATIENCE).await?;
    let image = broker.image();
    let node = |Member { node: id, address, voter, caught_up, .. }| {
        let fenced = image.broker(id).is_none_or(|broker| broker.fenced);
        message!(Node { id, address, voter, fenced, caught_up })
    };
    let mut nodes: Vec<_> = quorum.members.into_iter().map(node).collect();
    nodes.sort_by_key(|node| node.id);
    let partitions = || image.topics().flat_map(|topic| &topic.partitions);
    Ok(message!(Cluster {
        id: image.cluster_id().to_string(),
        format_version: image.format_version(),
        controller: quorum.leader,
        nodes,
        partitions: image.partition_count() as u64,
        leaderless: partitions().filter(|it| it.leader.is_none()).count() as u64,
        under_replicated: partitions().filter(|it| it.isr.len() < it.replicas.len()).count() as u64,
    }))
}
