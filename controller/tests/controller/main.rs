//! The controller through its public API.

mod configs;
mod lifecycle;
mod operator;
mod placement;
mod quorum;
mod replication;
mod rules;
mod security;

use std::sync::Arc;
use std::time::Duration;

use larch_controller::topic_config::TopicDefaults;
use larch_controller::*;
use larch_protocol::{
    ClusterId, DirId, ErrorCode, LeaderEpoch, NodeId, PartitionId, PartitionIndex, TopicId,
};

const CLUSTER: ClusterId = ClusterId([7; 16]);

const PATIENCE: Duration = Duration::from_secs(30);

async fn until(condition: impl Fn() -> bool) {
    let met = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENCE, met).await.expect("the condition was never met");
}

fn dir(n: u8) -> DirId {
    DirId([n; 16])
}

fn report(n: u8) -> DirReport {
    DirReport { id: dir(n), path: format!("/data/{n}"), state: DirState::Online }
}

fn registration(node: u32, dirs: &[u8]) -> RegisterBroker {
    RegisterBroker {
        cluster: CLUSTER,
        node: NodeId(node),
        rack: None,
        listeners: vec![Listener { name: "plain".into(), host: "localhost".into(), port: 9092 }],
        peer_address: None,
        formats: 1..=FORMAT_VERSION,
        dirs: dirs.iter().copied().map(report).collect(),
    }
}

fn pairs(configs: &[(&str, &str)]) -> Vec<(String, Option<String>)> {
    configs.iter().map(|&(name, value)| (name.into(), Some(value.into()))).collect()
}

fn topic(name: &str, partitions: i32, replication_factor: i16) -> NewTopic {
    let placement = Placement::Counts { partitions, replication_factor };
    NewTopic { id: TopicId::random(), name: name.into(), placement, configs: Vec::new() }
}

fn creation(topics: impl IntoIterator<Item = NewTopic>) -> CreateTopics {
    CreateTopics { topics: topics.into_iter().collect(), defaults: TopicDefaults::default() }
}

fn deletion(name: &str) -> DeleteTopics {
    DeleteTopics { topics: vec![TopicRef::Name(name.into())] }
}

fn first_partition(topic: &Topic) -> PartitionId {
    PartitionId { topic: topic.id, index: PartitionIndex(0) }
}

fn code<T>(result: &Result<T, Rejection>) -> ErrorCode {
    result.as_ref().err().map_or(ErrorCode::NONE, |rejection| rejection.code)
}

/// The state machine with no Raft around it.
struct Cluster {
    image: Image,
    /// Broker `n` is at `n - 1`, and has the directories `10 * n` and `10 * n + 1`.
    brokers: Vec<Sender>,
}

impl Cluster {
    fn of(brokers: u8) -> Cluster {
        let mut cluster = Cluster { image: Image::default(), brokers: Vec::new() };
        cluster.apply(FormCluster { cluster: CLUSTER, format_version: FORMAT_VERSION }).unwrap();
        for n in 1..=brokers {
            let sender = cluster.apply(registration(n.into(), &[10 * n, 10 * n + 1])).unwrap();
            cluster.brokers.push(sender);
        }
        cluster
    }

    fn apply<P: Proposal>(&mut self, proposal: P) -> Result<P::Output, Rejection> {
        let (image, output) = self.image.after(proposal)?;
        self.image = image;
        Ok(output)
    }

    fn create(&mut self, topic: NewTopic) -> Result<Arc<Topic>, Rejection> {
        self.apply(creation([topic]))?.remove(0)
    }

    /// A topic of one partition, with a replica in the first directory of each of `nodes`.
    fn placed_on(&mut self, name: &str, nodes: &[i32], configs: &[(&str, &str)]) -> PartitionId {
        let (placement, configs) = (Placement::Assigned(vec![(0, nodes.to_vec())]), pairs(configs));
        let created = self.create(NewTopic { placement, configs, ..topic(name, 0, 0) });
        let id = first_partition(&created.unwrap());
        for &node in nodes {
            let sender = self.brokers[node as usize - 1];
            let replicas = vec![(id, dir(10 * node as u8))];
            assert_eq!(self.apply(RecordReplicaDirs { sender, replicas }), Ok(vec![Ok(())]));
        }
        id
    }

    fn set_state(&mut self, n: u8, state: DirState) {
        let sender = self.brokers[usize::from(n / 10 - 1)];
        self.apply(SetDirState { sender, dir: dir(n), state }).unwrap();
    }

    fn fence(&mut self, node: u32) {
        self.apply(SetFenced { sender: self.brokers[node as usize - 1], fenced: true }).unwrap();
    }
}
