//! The two brokers, with every setting that the benchmark gives them.
//!
//! Invariant: a durability means the same promise on both sides. `docs/performance.md` lists
//! these settings.

use std::path::PathBuf;

use clap::ValueEnum;
use larch_protocol::message;
use larch_protocol::wire::DescribeQuorumRequest;
use larch_protocol::wire::describe_quorum_request::{PartitionData, TopicData};
use larch_tests::raw::request;
use larch_tests::{Broker, Cluster, Kafka, KafkaBuilder, Larch, Transport, wait_for, wait_until};
use serde::Serialize;

pub const CLUSTER_NODES: i32 = 3;

/// What `kafka-server-start.sh` and `kafka-run-class.sh` pass by default, less JMX and logging, and
/// what Kafka's manual adds. Its heap of 6 GiB would only flatter Larch's memory.
const JVM_OPTIONS: [&str; 13] = [
    "-Xms1G",
    "-Xmx1G",
    "-server",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
    "-Djava.awt.headless=true",
    "-XX:G1HeapRegionSize=16M",
    "-XX:MetaspaceSize=96m",
    "-XX:MinMetaspaceFreeRatio=50",
    "-XX:MaxMetaspaceFreeRatio=80",
];

const KAFKA_PROPERTIES: [(&str, &str); 6] = [
    // Each fetcher syncs its partitions one after another.
    ("num.replica.fetchers", "4"),
    // The default pins these at 100 KiB or less. This lets the kernel grow them, as it does for Larch.
    ("socket.send.buffer.bytes", "-1"),
    ("socket.receive.buffer.bytes", "-1"),
    ("replica.socket.receive.buffer.bytes", "-1"),
    // By default a deleted topic's files stay for a minute, and the next turn waits for them.
    ("log.segment.delete.delay.ms", "500"),
    ("log.initial.task.delay.ms", "500"),
];

/// One side of the comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Side {
    Larch,
    Kafka,
    /// The bare loops
    Bare,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Side::Larch => "Larch",
            Side::Kafka => "Kafka",
            Side::Bare => "Bare loop",
        }
    }

    pub fn default_durability(self) -> Durability {
        if self == Side::Larch { Durability::Fsync } else { Durability::PageCache }
    }

    /// The topic configs that give this broker the durability.
    pub fn topic_configs(self, durability: Durability) -> Vec<(&'static str, &'static str)> {
        match (self, durability) {
            (Side::Larch, _) => vec![("larch.durability", durability.name())],
            (_, Durability::PageCache) => vec![],
            (_, Durability::Fsync) => vec![("flush.messages", "1")],
        }
    }
}

/// Where a record is when the broker acknowledges it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Durability {
    PageCache,
    Fsync,
}

impl Durability {
    pub fn name(self) -> &'static str {
        match self {
            Durability::PageCache => "page-cache",
            Durability::Fsync => "fsync",
        }
    }
}

/// One side's nodes, with ids from 1. Dropping it kills them and removes their folders.
pub enum Contender {
    Larch(Box<Larch>),
    LarchCluster(Box<Cluster>),
    Kafka(Vec<Kafka>),
}

impl Contender {
    /// Writes a single broker's files, and starts nothing.
    pub fn prepare(side: Side) -> Contender {
        match side {
            Side::Larch => Contender::Larch(Larch::builder().prepare().into()),
            Side::Kafka => Contender::Kafka(vec![kafka().prepare()]),
            Side::Bare => unreachable!("a bare loop is no broker"),
        }
    }

    /// Starts a single broker, and waits until it serves.
    pub fn single(side: Side) -> Contender {
        Contender::prepare(side).started()
    }

    /// Starts a single Larch that may have no more than this many descriptors.
    pub fn larch_within(descriptors: u32) -> Contender {
        let larch = Larch::builder().wrapper(["prlimit", &format!("--nofile={descriptors}")]);
        Contender::Larch(larch.prepare().into()).started()
    }

    /// Starts a cluster whose nodes are each broker and voter, and waits until it is whole.
    pub fn cluster(side: Side) -> Contender {
        let cluster = match side {
            Side::Larch => {
                Contender::LarchCluster(Cluster::builder(CLUSTER_NODES).prepare().into())
            }
            Side::Kafka => Contender::Kafka(kafka().prepare_cluster(CLUSTER_NODES as usize)),
            Side::Bare => unreachable!("a bare loop is no broker"),
        };
        cluster.started()
    }

    fn started(mut self) -> Contender {
        (1..=self.nodes()).for_each(|id| self.launch(id));
        self.wait_whole();
        self
    }

    /// Spawns a node, and does not wait for it.
    pub fn launch(&mut self, id: i32) {
        match self {
            Contender::Larch(larch) => larch.launch(),
            Contender::LarchCluster(cluster) => cluster[id].launch(),
            Contender::Kafka(nodes) => nodes[id as usize - 1].launch(),
        }
    }

    /// Sends a node SIGKILL, and waits for its end.
    pub fn kill(&mut self, id: i32) {
        match self {
            Contender::Larch(larch) => larch.kill(),
            Contender::LarchCluster(cluster) => cluster[id].kill(),
            Contender::Kafka(nodes) => nodes[id as usize - 1].kill(),
        }
    }

    /// Starts a killed node, and waits until it is back in every in-sync set.
    pub fn revive(&mut self, id: i32) {
        self.launch(id);
        self.wait_whole();
    }

    fn wait_whole(&mut self) {
        match self {
            Contender::Larch(larch) => larch.wait_ready(),
            Contender::LarchCluster(cluster) => {
                (1..=CLUSTER_NODES).for_each(|id| cluster[id].wait_ready())
            }
            Contender::Kafka(nodes) => nodes.iter_mut().for_each(Kafka::wait_ready),
        }
        let mut everything = request::metadata(&[], false);
        everything.topics = None;
        let nodes = self.nodes() as usize;
        for broker in self.brokers() {
            wait_until("every node to be listed and in sync", || {
                let reply = broker.connect().call(&everything, 12);
                let mut partitions = reply.topics.iter().flat_map(|topic| &topic.partitions);
                reply.brokers.len() == nodes && partitions.all(|it| it.isr_nodes.len() == nodes)
            });
        }
    }

    /// The node that leads the metadata quorum.
    pub fn controller(&self) -> i32 {
        match self {
            Contender::Larch(larch) => larch.node_id(),
            Contender::LarchCluster(cluster) => cluster.wait_whole().controller.to_wire(),
            // Kafka's Metadata names a broker at random.
            Contender::Kafka(nodes) => wait_for("Kafka's quorum to have a leader", || {
                let partitions = vec![message!(PartitionData { partition_index: 0 })];
                let topic =
                    message!(TopicData { topic_name: "__cluster_metadata".into(), partitions });
                let request = message!(DescribeQuorumRequest { topics: vec![topic] });
                let reply = nodes[0].connect().call(&request, 1);
                let quorum = reply.topics.first()?.partitions.first()?;
                (quorum.error_code == 0 && quorum.leader_id > 0).then_some(quorum.leader_id)
            }),
        }
    }

    pub fn side(&self) -> Side {
        match self {
            Contender::Larch(_) | Contender::LarchCluster(_) => Side::Larch,
            Contender::Kafka(_) => Side::Kafka,
        }
    }

    pub fn nodes(&self) -> i32 {
        match self {
            Contender::Larch(_) => 1,
            Contender::LarchCluster(_) => CLUSTER_NODES,
            Contender::Kafka(nodes) => nodes.len() as i32,
        }
    }

    pub fn node(&self, id: i32) -> &dyn Broker {
        match self {
            Contender::Larch(larch) => &**larch,
            Contender::LarchCluster(cluster) => &cluster[id],
            Contender::Kafka(nodes) => &nodes[id as usize - 1],
        }
    }

    pub fn brokers(&self) -> impl Iterator<Item = &dyn Broker> {
        (1..=self.nodes()).map(|id| self.node(id))
    }

    pub fn pids(&self) -> Vec<u32> {
        self.brokers().map(Broker::pid).collect()
    }

    /// Every node's plaintext address, with commas between them.
    pub fn bootstrap(&self) -> String {
        Vec::from_iter(self.brokers().map(|broker| broker.address(Transport::Plain))).join(",")
    }

    /// The directories that hold a folder for each replica.
    pub fn log_dirs(&self) -> Vec<PathBuf> {
        match self {
            Contender::Larch(larch) => larch.log_dirs(),
            Contender::LarchCluster(cluster) => {
                (1..=CLUSTER_NODES).flat_map(|id| cluster[id].log_dirs()).collect()
            }
            Contender::Kafka(nodes) => nodes.iter().map(|node| node.dir().join("logs")).collect(),
        }
    }
}

fn kafka() -> KafkaBuilder {
    let kafka = Kafka::builder().jvm_options(JVM_OPTIONS);
    KAFKA_PROPERTIES.iter().fold(kafka, |kafka, (name, value)| kafka.property(name, value))
}
