//! What only one broker knows, as it tells the others.
//!
//! Invariant: these types are a wire format. Within a version none is altered or reordered. A
//! report holds no part of any record.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use larch_coordinator::groups::{Groups, Summary};
use larch_protocol::admin::{DamagedRange, Outlook};
use larch_protocol::{DirId, Offset, PartitionId};
use larch_storage::health::State;
use serde::{Deserialize, Serialize};

use super::{DEADLINE, ROWS_MAX, Rates};
use crate::broker::Broker;
use crate::dirs::DirStatus;
use crate::groups;

/// Of one shard. Further groups are only counted, and further offsets leave a lag unknown.
const GROUPS_MAX: usize = 500;
const OFFSETS_MAX: usize = 20_000;
/// Of one group.
const CLIENTS_MAX: usize = 3;
const NAME_CHARS_MAX: usize = 200;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub version: String,
    pub uptime: Duration,
    pub connections: u64,
    /// The newest first.
    pub rates: Vec<Rates>,
    pub dirs: Vec<Dir>,
    /// The bytes copied and the bytes to copy, of each move that has begun to copy.
    pub moves: Vec<(PartitionId, u64, u64)>,
    pub led: Vec<(PartitionId, Extent)>,
    /// One for each partition of the offsets topic that it serves.
    pub shards: Vec<Shard>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dir {
    pub id: Option<DirId>,
    pub path: String,
    #[serde(with = "WireState")]
    pub state: State,
    pub reason: Option<String>,
    /// The free bytes of its volume, and all of them.
    pub space: Option<(u64, u64)>,
    /// How many bytes of new replicas it can take.
    pub fill_bytes: Option<u64>,
    pub latency: Option<Latency>,
    pub damaged_ranges: u64,
    /// The worst [`ROWS_MAX`] of them.
    pub damage: Vec<Damage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Damage {
    /// As `TOPIC:P`.
    pub partition: String,
    pub first: Offset,
    pub last: Offset,
    pub cause: String,
    pub outlook: Outlook,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "State")]
enum WireState {
    Online,
    Full,
    Draining,
    Offline,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Latency {
    /// Of reads, writes and syncs, where there were any.
    pub means: [Option<Duration>; 3],
    /// How long the oldest call that has not returned has been running.
    pub waiting: Option<Duration>,
}

/// What a partition's leader holds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub high_watermark: Offset,
    pub bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Shard {
    pub group_count: u32,
    pub groups: Vec<Group>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Group {
    pub id: String,
    pub state: String,
    pub members: u32,
    /// Some of its members' client ids.
    pub clients: Vec<String>,
    /// `None` if they were left out.
    pub offsets: Option<Vec<(PartitionId, i64)>>,
}

pub async fn make(broker: Arc<Broker>) -> Report {
    let shards = groups::metrics::read_each(&broker, DEADLINE / 2, shard).await;
    super::off_runtime(move || {
        let (image, mut moves, mut led) = (broker.image(), Vec::new(), Vec::new());
        for (id, partition) in image.topics().flat_map(|topic| topic.partitions_with_ids()) {
            let Some(here) = partition.replica(broker.node()) else { continue };
            let progress = here.moving.and_then(|pending| broker.moves.progress(id, pending));
            moves.extend(progress.map(|it| (id, it.copied_bytes, it.total_bytes)));
            let leader = broker.replicas.get(id).filter(|replica| replica.leads(partition));
            led.extend(leader.map(|it| {
                (id, Extent { high_watermark: it.high_watermark(), bytes: it.log.size_bytes() })
            }));
        }
        let dirs = broker.dirs.described(&broker).iter().map(|it| dir(&broker, it)).collect();
        let history = broker.status.history.lock();
        Report {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime: history.uptime(),
            connections: broker.metrics.connections.get() as u64,
            rates: history.rates(),
            dirs,
            moves,
            led,
            shards,
        }
    })
    .await
}

fn dir(broker: &Broker, status: &DirStatus) -> Dir {
    let mut ranges = status.damage(broker);
    ranges.sort_by_key(|it| it.outlook);
    let damage = |it: DamagedRange| Damage {
        partition: format!("{}:{}", it.topic, it.partition),
        first: it.first_offset,
        last: it.last_offset,
        cause: it.cause,
        outlook: it.outlook,
    };
    Dir {
        id: status.id,
        path: status.path.to_string_lossy().into_owned(),
        state: status.state,
        reason: status.reason.clone(),
        space: status.space().map(|space| (space.free_bytes, space.total_bytes)),
        fill_bytes: status.run.as_ref().map(|run| run.threads.workers.room().fill_bytes()),
        latency: status.run.as_ref().map(|run| broker.status.history.lock().latency(run)),
        damaged_ranges: ranges.len() as u64,
        damage: ranges.into_iter().take(ROWS_MAX).map(damage).collect(),
    }
}

fn shard(groups: &Groups) -> Shard {
    let (mut all, mut room) = (groups.list(), OFFSETS_MAX);
    all.sort_by_key(|group| group.members == 0);
    let group = |it: &Summary| {
        let offsets: Vec<_> = groups.offsets(&it.id).take(room + 1).collect();
        let offsets = room.checked_sub(offsets.len()).inspect(|left| room = *left).map(|_| offsets);
        let (id, state, clients) = (clip(&it.id), it.state.into(), clients(groups, &it.id));
        Group { id, state, members: it.members as u32, clients, offsets }
    };
    Shard {
        group_count: all.len() as u32,
        groups: all.iter().take(GROUPS_MAX).map(group).collect(),
    }
}

fn clients(groups: &Groups, id: &str) -> Vec<String> {
    let classic = groups.describe_classic(id).into_iter().flat_map(|group| group.members);
    let modern = groups.describe_consumer(id).into_iter().flat_map(|group| group.members);
    let ids = classic.map(|it| it.client_id).chain(modern.map(|it| it.client_id));
    BTreeSet::from_iter(ids.map(|id| clip(&id))).into_iter().take(CLIENTS_MAX).collect()
}

fn clip(name: &str) -> String {
    match name.char_indices().nth(NAME_CHARS_MAX) {
        Some((end, _)) => format!("{}…", &name[..end]),
        None => name.to_owned(),
    }
}
