//! DescribeLogDirs, AlterReplicaLogDirs, and Larch's own admin request.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use larch_controller::{Image, Move, RaiseLeaderEpochs, Rejection, Topic, TopicRef};
use larch_protocol::admin::{
    Command, DamagedRange, Dir, DirReplica, LarchAdminRequest, LarchAdminResponse, Outcome,
};
use larch_protocol::wire::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use larch_protocol::wire::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use larch_protocol::wire::{
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, DescribeLogDirsRequest,
    DescribeLogDirsResponse,
};
use larch_protocol::{DirId, ErrorCode, Offset, PartitionId, PartitionIndex, message};
use larch_storage::health::State;
use larch_storage::log::Progress;

use super::Client;
use crate::broker::{Broker, CONTROLLER_PATIENCE};
use crate::dirs::{DirStatus, operator};
use crate::{moves, replica};

/// A replica that the metadata places on this broker.
struct Placed<'a> {
    id: PartitionId,
    topic: &'a Topic,
    dir: DirId,
    bytes: u64,
    /// Whether it is neither served nor lost.
    recovering: bool,
    moving: Option<(Move, Option<Progress>)>,
}

/// By topic name and partition.
fn placed<'a>(broker: &Broker, image: &'a Image) -> Vec<Placed<'a>> {
    let mut all = Vec::new();
    for topic in image.topics() {
        for (id, partition) in topic.partitions_with_ids() {
            let Some(here) = partition.replica(broker.node()) else { continue };
            let Some(dir) = here.dir else { continue };
            let open = broker.replicas.get(id);
            let served = open.as_ref().is_some_and(|it| it.leads(partition) && it.dir.id() == dir);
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

pub async fn describe(
    client: Arc<Client>,
    request: DescribeLogDirsRequest,
    _version: i16,
) -> DescribeLogDirsResponse {
    let (broker, image) = (&client.broker, client.broker.image());
    let mut replicas = placed(broker, &image);
    if let Some(topics) = &request.topics {
        let pairs =
            topics.iter().flat_map(|it| it.partitions.iter().map(|&n| (it.topic.as_str(), n)));
        let wanted: HashSet<_> = pairs.collect();
        replicas.retain(|it| wanted.contains(&(it.topic.name.as_str(), it.id.index.to_wire())));
    }
    let result = |dir: &DirStatus| {
        let log_dir = (*dir.path.to_string_lossy()).into();
        let mut result = message!(DescribeLogDirsResult { log_dir });
        if dir.state == State::Offline {
            result.error_code = ErrorCode::KAFKA_STORAGE_ERROR.0;
            return result;
        }
        let mut topics = BTreeMap::<&str, Vec<_>>::new();
        for it in &replicas {
            // Kafka calls the copy that a move is making a future replica.
            let (bytes, offset_lag, is_future_key) = match it.moving {
                _ if dir.id == Some(it.dir) => (it.bytes, 0, false),
                Some((pending, progress)) if dir.id == Some(pending.target) => {
                    let whole =
                        || broker.replicas.get(it.id).map_or(0, |it| it.log.positions().end.0);
                    let copied = progress.map_or(0, |progress| progress.copied_bytes);
                    (copied, progress.map_or_else(whole, |progress| progress.offset_lag), true)
                }
                _ => continue,
            };
            topics.entry(&it.topic.name).or_default().push(message!(DescribeLogDirsPartition {
                partition_index: it.id.index.to_wire(),
                partition_size: bytes as i64,
                offset_lag: offset_lag as i64,
                is_future_key,
            }));
        }
        let topic = |(name, partitions): (&str, _)| {
            message!(DescribeLogDirsTopic { name: name.into(), partitions })
        };
        result.topics = topics.into_iter().map(topic).collect();
        if let Some(space) = dir.space() {
            (result.total_bytes, result.usable_bytes) =
                (space.total_bytes as i64, space.free_bytes as i64);
        }
        result
    };
    // Kafka's tools key the results by path, so a replaced disk is left out.
    let mut paths = HashSet::new();
    let dirs = broker.dirs.described(broker);
    let results = dirs.iter().filter(|dir| paths.insert(&dir.path)).map(result).collect();
    message!(DescribeLogDirsResponse { results })
}

fn partition(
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

async fn move_replica(
    broker: &Broker,
    topic: &str,
    index: PartitionIndex,
    path: &str,
) -> Result<(), Rejection> {
    let to = operator::find(broker, path)?;
    moves::begin(broker, partition(broker, topic, index)?, &to).await
}

pub async fn alter(
    client: Arc<Client>,
    request: AlterReplicaLogDirsRequest,
    _version: i16,
) -> AlterReplicaLogDirsResponse {
    let mut results = Vec::new();
    for dir in &request.dirs {
        for topic in &dir.topics {
            let mut partitions = Vec::new();
            for &partition_index in &topic.partitions {
                let index = PartitionIndex(partition_index as u32);
                let code = match move_replica(&client.broker, &topic.name, index, &dir.path).await {
                    Ok(()) => ErrorCode::NONE,
                    Err(it) if it.code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => {
                        ErrorCode::REPLICA_NOT_AVAILABLE
                    }
                    Err(rejection) => rejection.code,
                };
                partitions.push(message!(AlterReplicaLogDirPartitionResult {
                    partition_index,
                    error_code: code.0
                }));
            }
            results.push(message!(AlterReplicaLogDirTopicResult {
                topic_name: topic.name.clone(),
                partitions
            }));
        }
    }
    message!(AlterReplicaLogDirsResponse { results })
}

pub async fn admin(
    client: Arc<Client>,
    request: LarchAdminRequest,
    _version: i16,
) -> LarchAdminResponse {
    let broker = &client.broker;
    let refusal = match request.content() {
        Ok(command) => obey(broker, command).await.err(),
        Err(why) => {
            Some(Rejection::new(ErrorCode::INVALID_REQUEST, format!("unknown command: {why:.200}")))
        }
    };
    let error = refusal.as_ref().map_or(ErrorCode::NONE, |it| it.code);
    LarchAdminResponse::new(&Outcome {
        error,
        message: refusal.map(|it| it.message),
        dirs: list(broker),
    })
}

async fn obey(broker: &Broker, command: Command) -> Result<(), Rejection> {
    match command {
        Command::ListDirs => Ok(()),
        Command::OnlineDir { path, new: false } => operator::online(broker, &path).await,
        Command::OnlineDir { path, new: true } => operator::replace(broker, &path).await,
        Command::OfflineDir { path } => operator::offline(broker, &path).await,
        Command::DrainDir { path } => operator::drain(broker, &path).await,
        Command::ForgetDir { path } => operator::forget(broker, &path).await,
        Command::MoveReplica { topic, partition, path } => {
            move_replica(broker, &topic, partition, &path).await
        }
        Command::CancelMove { topic, partition: index } => {
            moves::cancel(broker, partition(broker, &topic, index)?).await
        }
        Command::Elect { topic, partition: index } => elect(broker, &topic, index).await,
        other => {
            Err(Rejection::new(ErrorCode::INVALID_REQUEST, format!("{other:?} is not served")))
        }
    }
}

async fn elect(broker: &Broker, topic: &str, index: PartitionIndex) -> Result<(), Rejection> {
    let id = partition(broker, topic, index)?;
    if broker.image().partition(id).is_some_and(|it| replica::is_lost(broker, id, it)) {
        let why = format!("the replica on broker {} is offline", broker.node());
        return Err(Rejection::new(ErrorCode::KAFKA_STORAGE_ERROR, why));
    }
    let raise = RaiseLeaderEpochs { sender: broker.sender, partitions: vec![id] };
    broker.propose(raise).await?.into_iter().collect::<Result<(), _>>()?;
    let settled = replica::settled(broker, |name| name == topic);
    let _in_time_or_not = tokio::time::timeout(CONTROLLER_PATIENCE, settled).await;
    Ok(())
}

fn list(broker: &Broker) -> Vec<Dir> {
    let (image, dirs) = (broker.image(), broker.dirs.described(broker));
    let replicas = placed(broker, &image);
    let path_of = |dir: &DirStatus| dir.path.to_string_lossy().into_owned();
    let paths: HashMap<_, _> =
        dirs.iter().filter_map(|dir| Some((dir.id?, path_of(dir)))).collect();
    let replica = |it: &Placed<'_>| {
        message!(DirReplica {
            topic: it.topic.name.clone(),
            partition: it.id.index,
            bytes: it.bytes,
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
            damage: damage_in(broker, dir),
        })
    };
    dirs.iter().map(describe).collect()
}

fn damage_in(broker: &Broker, dir: &DirStatus) -> Vec<DamagedRange> {
    let mut ranges = Vec::new();
    for log in dir.logs() {
        ranges.extend(log.damage().into_iter().map(|damage| {
            message!(DamagedRange {
                broker: broker.node(),
                topic: log.name().topic.clone(),
                partition: log.name().id.index,
                first_offset: damage.offsets.start,
                last_offset: Offset(damage.offsets.end.0.saturating_sub(1)),
                cause: damage.cause.to_string(),
            })
        }));
    }
    ranges
}
