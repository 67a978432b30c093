//! A broker, with a topic and a group that no other test uses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use larch_client::{
    Client, ClientConfig, GroupDescription, PartitionIndex, ProducerConfig, Record,
};
use larch_tests::{Broker, Cluster, Kafka, PATIENCE, Transport, UNHURRIED, tools, wait_for_ok};
use tokio::runtime::{Builder, Runtime};

pub const PARTITIONS: u32 = 4;

/// Under KIP-848 the broker sets this, and each step of a rebalance waits for a heartbeat.
pub const BRISK: &str = "groups.heartbeat_interval = '500ms'";

/// A record as a member prints it: partition, offset and value.
pub type Line = (u32, u64, String);

pub struct Site<'a> {
    pub broker: &'a dyn Broker,
    pub client: Client,
    pub topic: String,
    pub group: String,
    runtime: Runtime,
}

/// Runs `test` on three Larch nodes. `PEERS_ON_KAFKA=1` puts Apache Kafka in their place, which
/// shows whether a failure is the broker's or the client's.
pub fn on_three_nodes(test: impl FnOnce(&Site)) {
    match std::env::var_os("PEERS_ON_KAFKA") {
        Some(_) => test(&Site::new(Kafka::shared())),
        None => {
            let nodes = Cluster::builder(3).toml(UNHURRIED).toml(BRISK);
            test(&Site::new(&nodes.start()));
        }
    }
}

/// What [`Site::write`] puts at these offsets of these partitions, in order.
pub fn lines(partitions: impl IntoIterator<Item = u32>, offsets: Range<u64>) -> Vec<Line> {
    let of =
        |partition| offsets.clone().map(move |at| (partition, at, format!("{partition}.{at}")));
    partitions.into_iter().flat_map(of).collect()
}

impl<'a> Site<'a> {
    pub fn new(broker: &'a dyn Broker) -> Site<'a> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let (topic, group) = (format!("topic-{number}"), format!("group-{number}"));
        broker.create_topic(&topic, PARTITIONS as i32, &[]);
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let config = ClientConfig::new(&broker.bootstrap(Transport::Plain));
        let connecting = Client::connect(config.timeout(PATIENCE).connect_timeout(PATIENCE));
        Site { broker, client: runtime.block_on(connecting).unwrap(), topic, group, runtime }
    }

    #[track_caller]
    pub fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let limited = async { tokio::time::timeout(2 * PATIENCE, work).await };
        self.runtime.block_on(limited).expect("gave up waiting")
    }

    /// Appends these offsets to each of the first partitions.
    #[track_caller]
    pub fn write(&self, offsets: Range<u64>) {
        self.write_lines(lines(0..PARTITIONS, offsets));
    }

    #[track_caller]
    pub fn write_lines(&self, lines: Vec<Line>) {
        self.run(async {
            let producer = self.client.producer(ProducerConfig::new()).await.unwrap();
            for (partition, _, value) in lines {
                let record = Record::to(&self.topic).partition(PartitionIndex(partition));
                drop(producer.send(record.value(&value)).await.unwrap());
            }
            producer.close().await.unwrap();
        });
    }

    /// One of our programs. In `args`, `GROUP` and `TOPIC` stand for the names.
    pub fn program(&self, name: &str, args: &str) -> Command {
        tools::client(name, &self.broker.bootstrap(Transport::Plain), &self.named(args))
    }

    pub fn named(&self, text: &str) -> String {
        text.replace("GROUP", &self.group).replace("TOPIC", &self.topic)
    }

    /// The group's offset in each partition of the topic that has one.
    #[track_caller]
    pub fn committed(&self) -> Vec<u64> {
        let offsets = self.run(self.client.admin().group_offsets(&self.group)).unwrap();
        offsets.values().map(|offset| offset.0).collect()
    }

    #[track_caller]
    pub fn wait_committed(&self, offset: u64) {
        wait_for_ok(&format!("every partition to be committed at {offset}"), || {
            let committed = self.committed();
            let done = committed == [offset; PARTITIONS as usize];
            if done { Ok(()) } else { Err(format!("{committed:?}")) }
        });
    }

    /// Waits until `count` members share every partition, and each has some.
    #[track_caller]
    pub fn wait_settled(&self, count: usize) -> GroupDescription {
        wait_for_ok(&format!("the group to settle with {count} members"), || {
            let described = self.run(self.client.admin().describe_group(&self.group));
            let described = described.map_err(|error| error.to_string())?;
            let shares = shares(&described);
            let mut all = Vec::from_iter(shares.values().flatten().copied());
            all.sort();
            let settled = described.members.len() == count
                && described.group.state == if count == 0 { "Empty" } else { "Stable" }
                && shares.values().all(|share| !share.is_empty())
                && (count == 0 || all.into_iter().eq(0..PARTITIONS));
            if settled { Ok(described) } else { Err(format!("{described:?}")) }
        })
    }
}

/// The partitions of each member, by its client's id.
pub fn shares(group: &GroupDescription) -> BTreeMap<String, Vec<u32>> {
    let mut shares = BTreeMap::<_, Vec<_>>::new();
    for member in &group.members {
        let partitions = member.assignment.values().flatten().map(|index| index.0);
        shares.entry(member.client_id.clone()).or_default().extend(partitions);
    }
    shares
}
