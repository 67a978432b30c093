//! The commands of Larch's own request that concern the whole cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use larch_controller::{
    ElectLeaders, Election, Image, Member, PlannedMove, RaiseFormat, Reassign, Rejection,
    SetDraining,
};
use larch_protocol::admin::{Cluster, Node, PartitionMove};
use larch_protocol::{ErrorCode, NodeId, message};

use crate::broker::{Broker, CONTROLLER_PATIENCE};

/// Long enough for an election, and short enough for an operator who asks what is wrong.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) async fn describe(broker: &Broker) -> Result<Cluster, Rejection> {
    let quorum = broker.controller.quorum(PATIENCE).await?;
    // A stale image could call an in-sync set full that is not.
    broker.controller.refresh(PATIENCE).await?;
    let image = broker.image();
    let partitions = || image.topics().flat_map(|topic| &topic.partitions);
    let mut loads = BTreeMap::<NodeId, (u64, u64)>::new();
    for partition in partitions() {
        for node in partition.nodes() {
            let (replicas, leads) = loads.entry(node).or_default();
            *replicas += 1;
            *leads += u64::from(partition.leader == Some(node));
        }
    }
    let node = |Member { node: id, address, voter, caught_up, metadata_full }| {
        let registered = image.broker(id);
        let (replicas, leads) = loads.get(&id).copied().unwrap_or_default();
        message!(Node {
            id,
            address,
            voter,
            fenced: registered.is_none_or(|broker| broker.fenced),
            draining: registered.is_some_and(|broker| broker.draining),
            caught_up,
            metadata_full,
            replicas,
            leads,
        })
    };
    let mut nodes: Vec<_> = quorum.members.into_iter().map(node).collect();
    nodes.sort_by_key(|node| node.id);
    let short = partitions().filter(|it| it.trusted().count() < it.replicas.len());
    Ok(message!(Cluster {
        id: image.cluster_id().to_string(),
        format_version: image.format_version(),
        controller: quorum.leader,
        nodes,
        partitions: image.partition_count() as u64,
        leaderless: partitions().filter(|it| it.leader.is_none()).count() as u64,
        under_replicated: short.count() as u64,
    }))
}

/// Gives every move that takes a replica off the broker, earlier ones too.
pub(super) async fn drain(broker: &Broker, node: NodeId) -> Result<Vec<PartitionMove>, Rejection> {
    // A drain that cannot end leaves no flag behind.
    plan(broker, move |image| image.plan_drain(node)).await?;
    broker.propose(SetDraining { node, draining: true }).await?;
    // Topics may have been created before the flag was set.
    begin(broker, &plan(broker, move |image| image.plan_drain(node)).await?).await?;
    tracing::info!("broker {node} is draining");
    let (image, mut moves) = (broker.image(), Vec::new());
    for topic in image.topics() {
        let held = topic.partitions_with_ids().filter(|(_, it)| it.replica(node).is_some());
        moves.extend(held.map(|(id, partition)| {
            let pending = partition.reassignment.as_ref();
            message!(PartitionMove {
                topic: topic.name.clone(),
                partition: id.index,
                from: pending.map_or_else(|| partition.target(), |it| it.original.clone()),
                to: partition.target(),
            })
        }));
    }
    moves.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    Ok(moves)
}

/// Gives the moves that must end first, or none if the broker has been removed.
pub(super) async fn remove(broker: &Broker, node: NodeId) -> Result<Vec<PartitionMove>, Rejection> {
    plan(broker, move |image| image.require_copies_beside(node)).await?;
    if broker.image().broker(node).is_some() {
        broker.controller.require_removable(node)?;
        let moves = drain(broker, node).await?;
        if !moves.is_empty() {
            return Ok(moves);
        }
    }
    broker.controller.remove_node(node, CONTROLLER_PATIENCE).await.map(|()| Vec::new())
}

pub(super) async fn rebalance(
    broker: &Broker,
    dry_run: bool,
) -> Result<Vec<PartitionMove>, Rejection> {
    let moves = plan(broker, |image| Ok(image.plan_rebalance())).await?;
    if !dry_run && !moves.is_empty() {
        begin(broker, &moves).await?;
        // A preferred leader that has yet to be filled is refused here, and takes over by itself.
        let led_anew = moves.iter().filter(|it| it.from[0] != it.to[0]);
        let partitions = led_anew.map(|it| (it.id, Election::Preferred)).collect();
        broker.propose(ElectLeaders { partitions }).await?;
    }
    let shown = |PlannedMove { id, topic, from, to }| {
        message!(PartitionMove { topic, partition: id.index, from, to })
    };
    Ok(moves.into_iter().map(shown).collect())
}

/// Without a version it takes the newest that any broker supports, so that a refusal names a
/// broker that was left behind.
pub(super) async fn upgrade(broker: &Broker, version: Option<u16>) -> Result<(), Rejection> {
    broker.controller.refresh(CONTROLLER_PATIENCE).await?;
    let image = broker.image();
    let newest = image.brokers().map(|it| *it.formats.end()).fold(image.format_version(), u16::max);
    broker.propose(RaiseFormat { version: version.unwrap_or(newest) }).await
}

/// Plans on the current image, and off the runtime: a large cluster takes seconds.
async fn plan<T: Send + 'static>(
    broker: &Broker,
    planner: impl FnOnce(&Image) -> Result<T, Rejection> + Send + 'static,
) -> Result<T, Rejection> {
    broker.controller.refresh(CONTROLLER_PATIENCE).await?;
    let image = broker.image();
    tokio::task::spawn_blocking(move || planner(&image)).await.map_err(|cause| {
        Rejection::new(ErrorCode::UNKNOWN_SERVER_ERROR, format!("planning failed: {cause}"))
    })?
}

async fn begin(broker: &Broker, moves: &[PlannedMove]) -> Result<(), Rejection> {
    if moves.is_empty() {
        return Ok(());
    }
    let outcomes = broker.propose(Reassign::from(moves)).await?;
    // A topic that was deleted meanwhile needs no move.
    let mut refusals = outcomes.into_iter().filter_map(Result::err);
    refusals.find(|it| it.code != ErrorCode::UNKNOWN_TOPIC_ID).map_or(Ok(()), Err)
}
