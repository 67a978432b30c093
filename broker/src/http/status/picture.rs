//! The metadata and the brokers' reports, joined into lists with the worst first.
//!
//! Invariant: no [`List`] has more than [`ROWS_MAX`] rows, and no number in a report can overflow a
//! sum. What a broker did not report is `None`, never zero.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use larch_controller::{Image, Partition, QuorumStatus, Topic};
use larch_protocol::{DirId, NodeId, PartitionId, PartitionIndex};
use larch_storage::health::State;

use super::events::recorded;
use super::report::{Damage, Dir, Extent, Group};
use super::{Event, Rates, Report, SAMPLES, Tone};
use crate::broker::Broker;
use crate::metrics::Trouble;

pub const ROWS_MAX: usize = 500;

type Reports = BTreeMap<NodeId, Arc<Report>>;
type Extents = HashMap<PartitionId, Extent>;

pub struct Picture {
    pub at: SystemTime,
    /// Who took it.
    pub node: NodeId,
    pub image: Arc<Image>,
    /// `None` if no controller answered.
    pub quorum: Option<QuorumStatus>,
    pub brokers: Vec<BrokerRow>,
    /// The sum over the brokers that answered, the newest first.
    pub rates: Vec<Rates>,
    pub dirs: Vec<DirRow>,
    pub damage: List<DamageRow>,
    pub moves: List<MoveRow>,
    pub topics: List<TopicRow>,
    pub partitions: List<PartitionRow>,
    /// How many partitions have each of [`Trouble::ALL`] as their worst.
    pub troubles: [u64; 3],
    pub groups: List<GroupRow>,
    /// Whether some groups are missing, since nobody answered for them.
    pub lacks_groups: bool,
    pub events: Vec<Event>,
}

/// The first rows of `total`.
pub struct List<T> {
    pub rows: Vec<T>,
    pub total: usize,
}

pub struct BrokerRow {
    pub broker: Arc<larch_controller::Broker>,
    pub report: Option<Arc<Report>>,
    pub replicas: u64,
    pub leaders: u64,
}

pub struct DirRow {
    pub node: NodeId,
    pub dir: Dir,
    /// If not, the state is the last that the controller heard.
    pub is_reported: bool,
    pub replicas: u64,
}

pub struct DamageRow {
    pub node: NodeId,
    pub path: String,
    pub range: Damage,
}

pub struct MoveRow {
    pub name: String,
    pub from: String,
    pub to: String,
    pub progress: Progress,
}

pub enum Progress {
    /// Between directories: the bytes copied and the bytes to copy, if its broker has said.
    Bytes(Option<(u64, u64)>),
    /// Between brokers: how many of the new set of replicas are in sync, and how many it has.
    InSync(usize, usize),
}

pub struct TopicRow {
    pub topic: Arc<Topic>,
    pub troubles: [u64; 3],
    /// Of one replica of each partition.
    pub bytes: Option<u64>,
}

pub struct PartitionRow {
    pub name: String,
    pub partition: Partition,
    pub trouble: Option<Trouble>,
    pub extent: Option<Extent>,
}

pub struct GroupRow {
    pub coordinator: NodeId,
    pub id: String,
    pub state: String,
    pub members: u32,
    pub clients: Vec<String>,
    pub lag: Option<u64>,
}

impl Picture {
    pub fn new(broker: &Broker, reports: Reports, quorum: Option<QuorumStatus>) -> Picture {
        let image = broker.image();
        let extents = extents(&image, &reports);
        let (topics, partitions, troubles) = topics(broker, &image, &extents);
        let (brokers, dirs) = brokers(&image, &reports);
        let shards: usize = reports.values().map(|report| report.shards.len()).sum();
        let has_groups = image.topic_named(larch_protocol::topic_name::OFFSETS).is_some();
        Picture {
            at: SystemTime::now(),
            node: broker.node(),
            rates: rates(&reports),
            damage: damage(&dirs),
            moves: moves(&image, &reports),
            groups: groups(&image, &reports, &extents),
            lacks_groups: has_groups && shards < crate::shards::PARTITIONS as usize,
            events: broker.status.events.lock().recent.iter().cloned().collect(),
            image,
            quorum,
            brokers,
            dirs,
            topics,
            partitions,
            troubles,
        }
    }
}

impl<T> List<T> {
    fn first(rows: impl IntoIterator<Item = T>, total: usize) -> List<T> {
        List { rows: rows.into_iter().take(ROWS_MAX).collect(), total }
    }
}

impl BrokerRow {
    pub fn state(&self) -> (Tone, &'static str) {
        match &self.report {
            _ if self.broker.fenced => (Tone::Bad, "fenced"),
            None => (Tone::Unknown, "not answering"),
            _ if self.broker.draining => (Tone::Warning, "draining"),
            _ => (Tone::Good, "up"),
        }
    }
}

impl DirRow {
    pub fn state(&self) -> (Tone, &'static str) {
        match self.dir.state {
            state if self.is_reported || state == State::Offline => (state.into(), state.name()),
            _ => (Tone::Unknown, "unknown"),
        }
    }
}

/// Only the word of the leader that the metadata names counts.
fn extents(image: &Image, reports: &Reports) -> Extents {
    let led = reports.iter().flat_map(|(node, report)| report.led.iter().map(move |it| (node, it)));
    let leads = |node, id| image.partition(id).is_some_and(|it| it.leader == Some(node));
    led.filter(|(node, (id, _))| leads(**node, *id)).map(|(_, it)| *it).collect()
}

fn rates(reports: &Reports) -> Vec<Rates> {
    let count = reports.values().map(|report| report.rates.len()).max().unwrap_or(0);
    let sum = |age: usize| {
        let each = || reports.values().filter_map(|report| report.rates.get(age));
        Rates(std::array::from_fn(|n| each().map(|rates| rates.0[n].max(0.0)).sum()))
    };
    (0..count.min(SAMPLES)).map(sum).collect()
}

fn brokers(image: &Image, reports: &Reports) -> (Vec<BrokerRow>, Vec<DirRow>) {
    let mut on_brokers = HashMap::<NodeId, (u64, u64)>::new();
    let mut in_dirs = HashMap::<DirId, u64>::new();
    for partition in image.topics().flat_map(|topic| &topic.partitions) {
        for replica in &partition.replicas {
            let (replicas, leaders) = on_brokers.entry(replica.node).or_default();
            *replicas += 1;
            *leaders += u64::from(partition.leader == Some(replica.node));
            replica.dir.inspect(|dir| *in_dirs.entry(*dir).or_default() += 1);
        }
    }
    let (mut brokers, mut dirs) = (Vec::new(), Vec::new());
    for broker in image.brokers() {
        let report = reports.get(&broker.id).cloned();
        let known = match &report {
            Some(report) => report.dirs.clone(),
            None => broker.dirs.iter().map(unreported).collect(),
        };
        dirs.extend(known.into_iter().map(|dir| DirRow {
            node: broker.id,
            is_reported: report.is_some(),
            replicas: dir.id.and_then(|id| in_dirs.get(&id).copied()).unwrap_or(0),
            dir,
        }));
        let (replicas, leaders) = on_brokers.get(&broker.id).copied().unwrap_or_default();
        brokers.push(BrokerRow { broker: broker.clone(), report, replicas, leaders });
    }
    brokers.sort_by_key(|row| row.state().0);
    dirs.sort_by_key(|row| (row.state().0, row.dir.damaged_ranges == 0));
    (brokers, dirs)
}

fn unreported(dir: &larch_controller::LogDir) -> Dir {
    let (state, reason) = recorded(dir);
    let (id, path, reason) = (Some(dir.id), dir.path.clone(), reason.map(str::to_owned));
    Dir {
        id,
        path,
        state,
        reason,
        space: None,
        fill_bytes: None,
        latency: None,
        damaged_ranges: 0,
        damage: Vec::new(),
    }
}

fn damage(dirs: &[DirRow]) -> List<DamageRow> {
    let each = dirs.iter().flat_map(|row| row.dir.damage.iter().map(move |range| (row, range)));
    let mut all = Vec::from_iter(each);
    all.sort_by_key(|&(_, range)| (range.outlook, &range.partition, range.first));
    let total = dirs.iter().map(|it| it.dir.damaged_ranges as usize).fold(0, usize::saturating_add);
    let row = |(row, range): (&DirRow, &Damage)| DamageRow {
        node: row.node,
        path: row.dir.path.clone(),
        range: range.clone(),
    };
    List::first(all.into_iter().map(row), total)
}

fn topics(
    broker: &Broker,
    image: &Image,
    extents: &Extents,
) -> (List<TopicRow>, List<PartitionRow>, [u64; 3]) {
    let mut by_name = Vec::from_iter(image.topics());
    by_name.sort_unstable_by_key(|topic| (topic.is_internal(), &topic.name));
    // One for each trouble, and the last for the healthy.
    let mut partitions: [Vec<PartitionRow>; 4] = Default::default();
    let (mut topics, mut all_troubles) = (Vec::new(), [0; 3]);
    for topic in by_name {
        let mut row = TopicRow { topic: topic.clone(), troubles: [0; 3], bytes: Some(0) };
        for (id, partition) in topic.partitions_with_ids() {
            let trouble = Trouble::of(broker, topic, id, partition);
            let extent = extents.get(&id).copied();
            row.bytes = row.bytes.zip(extent).map(|(sum, it)| sum.saturating_add(it.bytes));
            if let Some(trouble) = trouble {
                row.troubles[trouble as usize] += 1;
                all_troubles[trouble as usize] += 1;
            }
            let alike = &mut partitions[trouble.map_or(3, |it| it as usize)];
            if alike.len() < ROWS_MAX {
                let (name, partition) = (name(topic, id.index), partition.clone());
                alike.push(PartitionRow { name, partition, trouble, extent });
            }
        }
        topics.push(row);
    }
    topics.sort_by_key(|row| Reverse(row.troubles));
    let partitions = List::first(partitions.into_iter().flatten(), image.partition_count());
    (List::first(topics, image.topics().len()), partitions, all_troubles)
}

fn moves(image: &Image, reports: &Reports) -> List<MoveRow> {
    let mut list = List { rows: Vec::new(), total: 0 };
    let mut add = |row: &dyn Fn() -> MoveRow| {
        list.rows.extend((list.total < ROWS_MAX).then(row));
        list.total += 1;
    };
    for topic in image.topics() {
        for (id, partition) in topic.partitions_with_ids() {
            if let Some(change) = &partition.reassignment {
                let brokers = |nodes: &[NodeId]| {
                    let ids = Vec::from_iter(nodes.iter().map(NodeId::to_string)).join(", ");
                    format!("broker{} {ids}", if nodes.len() == 1 { "" } else { "s" })
                };
                let in_sync = change.target.iter().filter(|it| partition.isr.contains(it)).count();
                add(&|| MoveRow {
                    name: name(topic, id.index),
                    from: brokers(&change.original),
                    to: brokers(&change.target),
                    progress: Progress::InSync(in_sync, change.target.len()),
                });
            }
            for replica in &partition.replicas {
                let Some(pending) = replica.moving else { continue };
                let place = |dir: Option<DirId>| {
                    let dir = image.broker(replica.node).zip(dir).and_then(|(it, id)| it.dir(id));
                    format!("{} on broker {}", dir.map_or("?", |it| &it.path), replica.node)
                };
                let copied = || reports.get(&replica.node)?.moves.iter().find(|it| it.0 == id);
                add(&|| MoveRow {
                    name: name(topic, id.index),
                    from: place(replica.dir),
                    to: place(Some(pending.target)),
                    progress: Progress::Bytes(copied().map(|&(_, done, all)| (done, all))),
                });
            }
        }
    }
    list
}

fn groups(image: &Image, reports: &Reports, extents: &Extents) -> List<GroupRow> {
    let lag = |group: &Group| {
        let offsets = group.offsets.as_ref()?.iter();
        let mut live =
            offsets.filter(|(id, offset)| *offset >= 0 && image.partition(*id).is_some());
        live.try_fold(0_u64, |sum, (id, offset)| {
            let end = extents.get(id)?.high_watermark.0;
            Some(sum.saturating_add(end.saturating_sub(*offset as u64)))
        })
    };
    let (mut all, mut total) = (Vec::new(), 0);
    for (&node, report) in reports {
        for shard in &report.shards {
            total += shard.groups.len().max(shard.group_count as usize);
            all.extend(shard.groups.iter().map(|group| (node, group, lag(group))));
        }
    }
    all.sort_by_key(|&(_, group, lag)| (lag.map(Reverse), &group.id));
    let row = |(coordinator, group, lag): (NodeId, &Group, _)| {
        let (id, state, clients) = (group.id.clone(), group.state.clone(), group.clients.clone());
        GroupRow { coordinator, id, state, members: group.members, clients, lag }
    };
    List::first(all.into_iter().map(row), total)
}

fn name(topic: &Topic, index: PartitionIndex) -> String {
    format!("{}:{index}", topic.name)
}
