//! The simulated cluster. Brokers, their directories and partitions are known by their indexes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use larch_broker::machine::Timing;
use larch_controller::topic_config::{DURABILITY, Durability, TopicDefaults};
use larch_controller::{CreateTopics, NewTopic, Placement};
use larch_protocol::{ClusterId, NodeId, PartitionId, PartitionIndex, TopicId};
use larch_storage::log::LogConfig;

use crate::check::History;
use crate::clients::Clients;
use crate::harm::Harm;
use crate::isolation::Outcomes;
use crate::process::Node;
use crate::quorum::Quorum;
use crate::replication::Connection;
use crate::schedule::Schedule;
use crate::transact::Producers;

pub const CLUSTER: ClusterId = ClusterId([1; 16]);
pub const SESSION_MS: u64 = 300;
pub const TIMING: Timing = Timing {
    lag_max: Duration::from_millis(400),
    session_timeout: Duration::from_millis(SESSION_MS),
};
pub const MIN_IN_SYNC: &str = "min.insync.replicas";

/// How often each thing of note has happened.
pub type Counts = BTreeMap<&'static str, u64>;

pub struct Setup {
    pub seed: u64,
    pub brokers: usize,
    pub voters: Vec<usize>,
    pub topics: Vec<Topic>,
    /// Whether there are transactions. The last topic then holds their coordinator's records.
    pub transacts: bool,
    /// Whether small appends are synced in the journal. Its replay undoes rot in a log's tail.
    pub journals: bool,
    /// `None` is never.
    pub rebuild_after_ms: Option<u64>,
    pub traced: bool,
}

/// A topic of one partition.
#[derive(Clone, Debug)]
pub struct Topic {
    pub brokers: Vec<usize>,
    pub min_in_sync: usize,
    pub durability: Durability,
    pub segment_bytes: u32,
}

pub struct World {
    pub random: Rng,
    pub schedule: Schedule,
    pub topics: Vec<Topic>,
    pub journals: bool,
    pub rebuild_after_ms: Option<u64>,
    pub nodes: Vec<Node>,
    pub quorum: Quorum,
    /// Each carries nothing from its first broker to its second.
    pub cuts: BTreeSet<(usize, usize)>,
    pub connections: Vec<Connection>,
    pub clients: Clients,
    /// The partition of the transaction coordinator, if there is one. The others come before it.
    pub coordinated: Option<usize>,
    pub producers: Producers,
    pub outcomes: Outcomes,
    pub histories: Vec<History>,
    /// By partition and broker.
    pub harms: BTreeMap<(usize, usize), Harm>,
    /// Of a thousand steps, how many are slow. At zero, time is regular and nothing is lost.
    pub roughness: u32,
    pub counts: Counts,
    pub trace: Option<Vec<String>>,
}

pub fn node_id(n: usize) -> NodeId {
    NodeId(n as u32 + 1)
}

pub fn node_index(node: NodeId) -> usize {
    node.0 as usize - 1
}

pub fn partition_id(p: usize) -> PartitionId {
    PartitionId { topic: TopicId([p as u8 + 1; 16]), index: PartitionIndex(0) }
}

pub fn partition_index(id: PartitionId) -> usize {
    usize::from(id.topic.0[0]) - 1
}

pub fn topic_name(p: usize) -> String {
    format!("p{p}")
}

pub fn wire_ids(brokers: &[usize]) -> Vec<i32> {
    brokers.iter().map(|&n| node_id(n).to_wire()).collect()
}

impl World {
    pub fn new(setup: Setup) -> World {
        let Setup { seed, brokers, voters, topics, transacts, journals, rebuild_after_ms, traced } =
            setup;
        let mut random = Rng::with_seed(seed);
        World {
            schedule: Schedule::new(),
            nodes: (0..brokers).map(|_| Node::new(&mut random)).collect(),
            quorum: Quorum::new(voters),
            cuts: BTreeSet::new(),
            connections: Vec::new(),
            clients: Clients::new(topics.len()),
            coordinated: transacts.then(|| topics.len() - 1),
            producers: Producers::default(),
            outcomes: Outcomes::default(),
            histories: topics.iter().map(|_| History::default()).collect(),
            harms: BTreeMap::new(),
            roughness: 0,
            counts: Counts::new(),
            trace: traced.then(Vec::new),
            random,
            topics,
            journals,
            rebuild_after_ms,
        }
    }

    /// Starts the brokers and has the controller create the topics.
    pub fn boot(&mut self) {
        (0..self.nodes.len()).for_each(|n| self.start(n));
        while (0..self.nodes.len()).any(|n| self.sender(n).is_none()) {
            self.run_for(10);
        }
        let new = |(p, topic): (usize, &Topic)| NewTopic {
            id: partition_id(p).topic,
            name: topic_name(p),
            placement: Placement::Assigned(vec![(0, wire_ids(&topic.brokers))]),
            configs: vec![
                (DURABILITY.into(), Some(topic.durability.name().into())),
                (MIN_IN_SYNC.into(), Some(topic.min_in_sync.to_string())),
            ],
        };
        let topics = self.topics.iter().enumerate().map(new).collect();
        let created = self.commit(CreateTopics { topics, defaults: TopicDefaults::default() });
        created.unwrap().unwrap().into_iter().for_each(|topic| drop(topic.unwrap()));
    }

    pub fn log_config(&self, p: usize) -> LogConfig {
        let Topic { durability, segment_bytes, .. } = self.topics[p];
        let sync_appends = durability == Durability::Fsync;
        LogConfig { segment_bytes, sync_appends, ..LogConfig::default() }
    }

    /// Whether `from` can send to `to`.
    pub fn carries(&self, from: usize, to: usize) -> bool {
        !self.cuts.contains(&(from, to))
    }

    pub fn set_cut(&mut self, links: &[(usize, usize)], cut: bool) {
        self.note(format_args!("links {links:?} cut: {cut}"));
        for link in links {
            if cut {
                self.cuts.insert(*link)
            } else {
                self.cuts.remove(link)
            };
        }
        self.watch_brokers();
    }

    /// Both directions of every link of a broker.
    pub fn links_of(&self, n: usize) -> Vec<(usize, usize)> {
        let others = (0..self.nodes.len()).filter(|&other| other != n);
        others.flat_map(|other| [(n, other), (other, n)]).collect()
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    pub fn count(&mut self, what: &'static str) {
        self.note(format_args!("* {what}"));
        *self.counts.entry(what).or_default() += 1;
    }

    pub fn note(&mut self, line: fmt::Arguments<'_>) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>6} {line}", self.schedule.now_ms));
        }
    }
}
