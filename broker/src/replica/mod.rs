//! The replicas that this broker serves, kept in step with the metadata.
//!
//! Invariant: a replica is served only from the directory that the metadata names, and only under
//! the leader epoch that the metadata gives.

mod cleaner;
mod lookup;
pub mod machine;
mod open;
pub mod place;
mod preferred;
mod reconcile;
mod route;
mod seat;
mod tasks;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::future::join_all;
use larch_controller::topic_config::TopicSettings;
use larch_controller::{Image, Partition};
use larch_protocol::{ErrorCode, LeaderEpoch, PartitionId, PartitionIndex};
use larch_storage::log::LogError;
use larch_storage::workers::Lane;
use parking_lot::{Mutex, RwLock};

pub use open::{Refusal, Replica};
pub use route::Written;
pub use seat::Seat;
pub use tasks::follow_metadata;

use crate::broker::Broker;
use crate::config::{self, Config};
use crate::dirs::DirRun;
use crate::pace::Pace;
use crate::replication::Hub;

pub struct Replicas {
    /// The last copy that was opened of each. It stays after its log has closed.
    served: RwLock<HashMap<PartitionId, Arc<Replica>>>,
    homes: Mutex<place::Homes>,
    /// Set once the broker is about to hand its partitions over.
    winding_down: AtomicBool,
    compaction: Pace,
    pub hub: Arc<Hub>,
}

impl Replicas {
    pub fn new(config: &Config) -> Replicas {
        let (served, homes, winding_down) = Default::default();
        Replicas {
            served,
            homes,
            winding_down,
            compaction: Pace::new(config.limits.compaction_rate.0),
            hub: Hub::new(config::timing(config.cluster.as_ref())),
        }
    }

    pub fn is_winding_down(&self) -> bool {
        self.winding_down.load(SeqCst)
    }

    /// Takes no more records, and waits until the followers have those that it took. So a handover
    /// costs nothing even to a producer that did not wait for them.
    pub async fn wind_down(&self) {
        self.winding_down.store(true, SeqCst);
        let all = self.all();
        let mut dirs: Vec<_> = all.iter().map(|replica| &replica.dir).collect();
        dirs.sort_by_key(|dir| Arc::as_ptr(dir));
        dirs.dedup_by_key(|dir| Arc::as_ptr(dir));
        join_all(dirs.into_iter().map(|dir| dir.on(Lane::Write, || ()))).await;
        for replica in &all {
            loop {
                let (changed, standing) = (replica.changed(), replica.log.standing());
                if standing.committed == standing.end
                    || replica.epoch().is_none()
                    || replica.is_short()
                {
                    break;
                }
                changed.await;
            }
        }
    }

    pub fn all(&self) -> Vec<Arc<Replica>> {
        self.served.read().values().cloned().collect()
    }

    pub fn get(&self, id: PartitionId) -> Option<Arc<Replica>> {
        self.served.read().get(&id).cloned()
    }
}

/// The replica that leads a partition here, or the code that sends the client elsewhere.
/// `believed` is the leader epoch that the client knows, if it says.
pub fn leading(
    broker: &Broker,
    image: &Image,
    topic: &str,
    index: i32,
    believed: Option<LeaderEpoch>,
) -> Result<Arc<Replica>, ErrorCode> {
    serving(broker, image, topic, index, believed, Replica::leads)
}

/// As [`leading`], for a consumer that may read from a follower too.
pub fn in_sync(
    broker: &Broker,
    image: &Image,
    topic: &str,
    index: i32,
    believed: Option<LeaderEpoch>,
) -> Result<Arc<Replica>, ErrorCode> {
    serving(broker, image, topic, index, believed, |replica, partition| {
        let follows = || replica.seat.ask(|it, _| it.following()) == Some(partition.leader_epoch);
        replica.leads(partition)
            || (partition.trusted().any(|node| node == broker.node()) && follows())
    })
}

fn serving(
    broker: &Broker,
    image: &Image,
    topic: &str,
    index: i32,
    believed: Option<LeaderEpoch>,
    serves: impl Fn(&Replica, &Partition) -> bool,
) -> Result<Arc<Replica>, ErrorCode> {
    let find = || {
        let (topic, index) = (image.topic_named(topic)?, PartitionIndex::from_wire(index)?);
        Some((PartitionId { topic: topic.id, index }, topic.partition(index)?))
    };
    let (id, partition) = find().ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
    match broker.replicas.get(id).filter(|replica| serves(replica, partition)) {
        None if is_lost(broker, id, partition) => Err(ErrorCode::KAFKA_STORAGE_ERROR),
        None => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
        Some(replica) => match believed.map(|epoch| epoch.cmp(&partition.leader_epoch)) {
            Some(std::cmp::Ordering::Less) => Err(ErrorCode::FENCED_LEADER_EPOCH),
            Some(std::cmp::Ordering::Greater) => Err(ErrorCode::UNKNOWN_LEADER_EPOCH),
            _ => Ok(replica),
        },
    }
}

/// Whether this broker's replica cannot be served until a disk or an operator does something.
pub fn is_lost(broker: &Broker, id: PartitionId, partition: &Partition) -> bool {
    let replica = partition.replica(broker.node());
    match replica.map(|replica| replica.dir) {
        None => false,
        Some(None) if replica.is_some_and(|replica| replica.wiped) => true,
        Some(None) => match replica.and_then(|replica| replica.home()) {
            Some(chosen) => broker.dirs.run(chosen).is_none(),
            None => broker.dirs.all().iter().all(|dir| dir.run.is_none()),
        },
        Some(Some(dir)) => broker.dirs.run(dir).is_none_or(|run| !run.dir.expects(id)),
    }
}

/// Whether this broker's replica is open where the metadata places it, and plays its part there.
pub fn is_served(broker: &Broker, image: &Image, id: PartitionId, partition: &Partition) -> bool {
    let Some((placed, replica)) = partition.replica(broker.node()).zip(broker.replicas.get(id))
    else {
        return false;
    };
    let plays_its_part = match partition.leader {
        Some(leader) if leader == broker.node() => replica.leads(partition),
        _ => !image.is_offline(placed) && !replica.log.is_doubted(),
    };
    plays_its_part
        && placed.dir == Some(replica.dir.id())
        && !matches!(replica.log.check_open(), Err(LogError::Closed))
}

/// Whether the metadata has this broker lead a partition that it has given up on.
pub fn is_stranded(broker: &Broker, id: PartitionId) -> bool {
    broker.replicas.get(id).is_some_and(|it| it.seat.ask(|machine, _| machine.is_stranded()))
}

/// After a move's commit, waits until `target` has taken over from `source`, or cannot.
pub async fn handed_over(broker: &Broker, source: &Replica, target: &DirRun) {
    let (mut progress, id) = (broker.replicas.hub.progress.subscribe(), source.log.name().id);
    let is_wanted = || {
        let image = broker.image();
        let replica = image.partition(id).and_then(|it| it.replica(broker.node()));
        replica.is_some_and(|it| it.dir == Some(target.id()))
    };
    while source.is_paused() && is_wanted() {
        tokio::select! {
            _ = progress.changed() => {}
            () = target.threads.stopped() => return,
        }
    }
}

/// Waits until each replica here of the topics that are `wanted` is served as the metadata says,
/// or is lost, and until those that were deleted are gone from the disks.
pub async fn settled(broker: &Broker, wanted: impl Fn(&str) -> bool) {
    let (mut progress, mut dirs) =
        (broker.replicas.hub.progress.subscribe(), broker.dirs.subscribe());
    // Each replica tells of its progress, so a look at them all every time would cost their square.
    let mut awaited = Vec::<PartitionId>::new();
    loop {
        let (image, statuses) = (broker.image(), dirs.borrow_and_update().clone());
        let settings = |topic| TopicSettings::resolve(topic, &broker.topic_defaults);
        let has_settled = |id: &mut PartitionId| {
            image.topic(id.topic).is_none_or(|it| is_settled(broker, &image, *id, settings(it)))
        };
        while awaited.pop_if(has_settled).is_some() {}
        if awaited.is_empty() {
            for topic in image.topics().filter(|topic| wanted(&topic.name)) {
                let (ids, settings) = (topic.partitions_with_ids().map(|it| it.0), settings(topic));
                awaited.extend(ids.filter(|&id| !is_settled(broker, &image, id, settings)));
            }
        }
        let mut held = statuses.iter().flat_map(|dir| &dir.run).flat_map(|run| run.dir.topics());
        if awaited.is_empty() && held.all(|(id, name)| !wanted(&name) || image.topic(id).is_some())
        {
            return;
        }
        tokio::select! {
            _ = progress.changed() => {}
            Ok(()) = dirs.changed() => {}
        }
    }
}

fn is_settled(broker: &Broker, image: &Image, id: PartitionId, settings: TopicSettings) -> bool {
    let placed = image.partition(id).filter(|it| it.replica(broker.node()).is_some());
    placed.is_none_or(|partition| {
        let is_current = || broker.replicas.get(id).is_some_and(|it| it.settings() == settings);
        (is_served(broker, image, id, partition) && is_current()) || is_lost(broker, id, partition)
    })
}
