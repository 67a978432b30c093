//! Larch's own admin request.

use std::collections::HashMap;
use std::sync::Arc;

use larch_controller::{ElectLeaders, Election, Rejection, SetDraining};
use larch_protocol::admin::{
    Cluster, Command, Dir, DirReplica, LarchAdminRequest, LarchAdminResponse, Outcome,
    PartitionMove,
};
use larch_protocol::{DirId, ErrorCode, NodeId, PartitionId, PartitionIndex, message};

use super::placed::{Placed, former_copies, move_replica, partition, placed};
use super::{Client, quorum};
use crate::broker::{Broker, CONTROLLER_PATIENCE};
use crate::dirs::{DirStatus, operator};
use crate::{heal, moves, replica};

pub async fn admin(
    client: Arc<Client>,
    request: LarchAdminRequest,
    _version: i16,
) -> LarchAdminResponse {
    let broker = &client.broker;
    let outcome = match request.content() {
        Ok(command) => obey_any(broker, command).await,
        Err(why) => {
            Err(Rejection::new(ErrorCode::INVALID_REQUEST, format!("unknown command: {why:.200}")))
        }
    };
    let (error, message, (cluster, moves)) = match outcome {
        Ok(told) => (ErrorCode::NONE, None, told),
        Err(refusal) => (refusal.code, Some(refusal.message), Default::default()),
    };
    LarchAdminResponse::new(&Outcome { error, message, dirs: list(broker), cluster, moves })
}

/// Gives the cluster or the moves, for the commands that have them.
async fn obey_any(
    broker: &Broker,
    command: Command,
) -> Result<(Option<Cluster>, Vec<PartitionMove>), Rejection> {
    let described = async || Ok((Some(quorum::describe(broker).await?), Vec::new()));
    let moves = match command {
        Command::DescribeCluster => return described().await,
        Command::Upgrade { version } => {
            quorum::upgrade(broker, version).await?;
            return described().await;
        }
        Command::DrainBroker { node } => quorum::drain(broker, node).await?,
        Command::RemoveBroker { node } => quorum::remove(broker, node).await?,
        Command::Rebalance { dry_run } => quorum::rebalance(broker, dry_run).await?,
        other => obey(broker, other).await.map(|()| Vec::new())?,
    };
    Ok((None, moves))
}

async fn obey(broker: &Broker, command: Command) -> Result<(), Rejection> {
    let set_voter = |node, voter| broker.controller.set_voter(node, voter, CONTROLLER_PATIENCE);
    match command {
        Command::AddVoter { node } => set_voter(node, true).await,
        Command::RemoveVoter { node } => set_voter(node, false).await,
        Command::UndrainBroker { node } => {
            broker.propose(SetDraining { node, draining: false }).await
        }
        Command::ListDirs => Ok(()),
        Command::OnlineDir { path, new: false } => operator::online(broker, &path).await,
        Command::OnlineDir { path, new: true } => operator::replace(broker, &path).await,
        Command::OfflineDir { path } => operator::offline(broker, &path).await,
        Command::DrainDir { path } => operator::drain(broker, &path).await,
        Command::ForgetDir { path } => operator::forget(broker, &path).await,
        Command::ScrubDir { path } => operator::scrub(broker, &path),
        Command::Discard { first_offset, last_offset, .. } if first_offset > last_offset => {
            let why = format!("offset {first_offset} lies after {last_offset}");
            Err(Rejection::new(ErrorCode::INVALID_REQUEST, why))
        }
        Command::Discard { topic, partition: index, first_offset, last_offset } => {
            let id = partition(broker, &topic, index)?;
            heal::discard(broker, id, first_offset..last_offset + 1).await
        }
        Command::MoveReplica { topic, partition, path } => {
            move_replica(broker, &topic, partition, &path).await
        }
        Command::CancelMove { topic, partition: index } => {
            moves::cancel(broker, partition(broker, &topic, index)?).await
        }
        Command::Elect { topic, partition: index, leader, unclean } => {
            elect(broker, &topic, index, leader.unwrap_or(broker.node()), unclean).await
        }
        other => {
            Err(Rejection::new(ErrorCode::INVALID_REQUEST, format!("{other:?} is not served")))
        }
    }
}

async fn elect(
    broker: &Broker,
    topic: &str,
    index: PartitionIndex,
    leader: NodeId,
    unclean: bool,
) -> Result<(), Rejection> {
    let id = partition(broker, topic, index)?;
    // The broker knows of its own disk's failure before the metadata does.
    if leader == broker.node()
        && !unclean
        && broker.image().partition(id).is_some_and(|it| replica::is_lost(broker, id, it))
    {
        let why = format!("the replica on broker {} is offline", broker.node());
        return Err(Rejection::new(ErrorCode::KAFKA_STORAGE_ERROR, why));
    }
    let election = if unclean { Election::Unclean(Some(leader)) } else { Election::Of(leader) };
    let elect = ElectLeaders { partitions: vec![(id, election)] };
    broker.propose(elect).await?.into_iter().collect::<Result<(), _>>()?;
    if unclean {
        tracing::warn!("{topic}:{index} has a leader by an unclean election");
    }
    let settled = replica::settled(broker, |name| name == topic);
    let _in_time_or_not = tokio::time::timeout(CONTROLLER_PATIENCE, settled).await;
    Ok(())
}

fn list(broker: &Broker) -> Vec<Dir> {
    let (image, dirs) = (broker.image(), broker.dirs.described(broker));
    let mut replicas = placed(broker, &image);
    replicas.extend(former_copies(broker, &image));
    let path_of = |dir: &DirStatus| dir.path.to_string_lossy().into_owned();
    let paths: HashMap<_, _> =
        dirs.iter().filter_map(|dir| Some((dir.id?, path_of(dir)))).collect();
    let rebuilding_to = |id: PartitionId, from: DirId| {
        let (new, rebuild) = image.partition(id)?.rebuild_from(broker.node())?;
        match new.node == broker.node() {
            true => paths.get(&rebuild.into).filter(|_| rebuild.into != from).cloned(),
            false => Some(format!("broker {}", new.node)),
        }
    };
    let replica = |it: &Placed<'_>| {
        message!(DirReplica {
            topic: it.topic.name.clone(),
            partition: it.id.index,
            bytes: it.bytes,
            move_failure: broker.moves.failure(it.id),
            rebuilding_to: rebuilding_to(it.id, it.dir),
            moving_to: it.moving.and_then(|(pending, _)| paths.get(&pending.target).cloned()),
            moved_bytes: it
                .moving
                .and_then(|(_, progress)| progress)
                .map_or(0, |it| it.copied_bytes),
        })
    };
    let describe = |dir: &DirStatus| {
        let here = || replicas.iter().filter(|it| Some(it.dir) == dir.id);
        message!(Dir {
            broker: broker.node(),
            path: path_of(dir),
            state: dir.state.name().to_owned(),
            reason: dir.reason.clone(),
            recovering: dir.opening || dir.run.is_some() && here().any(|it| it.recovering),
            total_bytes: dir.space().map(|space| space.total_bytes),
            free_bytes: dir.space().map(|space| space.free_bytes),
            replicas: here().map(replica).collect(),
            damage: dir.damage(broker),
            // In this order, a repair shows in at least one of the three.
            repairing: dir.run.as_deref().is_some_and(heal::is_repairing),
            repaired_bytes: broker.metrics.repaired_bytes(&dir.path).get(),
            scrub: dir.scrub(),
        })
    };
    dirs.iter().map(describe).collect()
}
