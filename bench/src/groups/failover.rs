//! How long a producer goes unanswered when its partition's leader is killed.
//!
//! Invariant: a time counts only if every record, before and after the kill, was acknowledged at the
//! next offset, and the new leader's log ends with the last of them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use larch_client::{
    Client, ClientConfig, Delivery, Isolation, Offset, OffsetQuery, PartitionIndex, Producer,
    ProducerConfig, Record,
};
use larch_tests::PATIENCE;
use tokio::runtime::Runtime;

use crate::contender::{CLUSTER_NODES, Contender};
use crate::plan::Plan;
use crate::report::Row;
use crate::samples::Samples;
use crate::topic::Topic;

/// Larch's default `session_timeout` of 3 s, and two more.
const SECONDS_MAX: f64 = 5.0;
const VALUE: [u8; 1024] = [b'x'; 1024];
/// How many records are sent just before the kill, without waiting for them.
const IN_FLIGHT: usize = 5;
/// How long the producer runs before the kill. It varies by Kafka's heartbeat interval, the longer
/// of the two, so that kills fall anywhere between two heartbeats.
const LEAD_IN_MS: std::ops::Range<u64> = 500..2500;

/// What the killed node is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Victim {
    Leader,
    LeaderAndController,
}

impl Victim {
    const BOTH: [Victim; 2] = [Victim::Leader, Victim::LeaderAndController];

    fn name(self) -> &'static str {
        match self {
            Victim::Leader => "Failover, partition's leader killed",
            Victim::LeaderAndController => "Failover, partition's and controller's leader killed",
        }
    }
}

/// Kills each kind of victim once a round, in one cluster of each side.
pub fn run(plan: &Plan, samples: &mut Samples) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    for side in plan.brokers() {
        let mut cluster = Contender::cluster(side);
        for round in 1..=plan.slow_rounds {
            eprintln!("failover of {}, round {round} of {}", side.name(), plan.slow_rounds);
            for victim in Victim::BOTH {
                let name = format!("failover-{round}-{victim:?}");
                let took = turn(&runtime, &mut cluster, victim, name)
                    .with_context(|| format!("{}: {}", side.name(), victim.name()))?;
                samples.note(victim.name(), side, took.as_secs_f64());
            }
        }
    }
    Ok(())
}

pub fn rows(samples: &Samples) -> Vec<Row> {
    let row = |victim: Victim| {
        let row = Row::compare(victim.name(), "s", None, |side| samples.noted(victim.name(), side));
        Some(row?.limited_to(SECONDS_MAX))
    };
    Victim::BOTH.into_iter().filter_map(row).collect()
}

/// Leaves the cluster whole again.
fn turn(
    runtime: &Runtime,
    cluster: &mut Contender,
    victim: Victim,
    name: String,
) -> Result<Duration> {
    let controller = cluster.controller();
    let node = match victim {
        Victim::Leader => controller % CLUSTER_NODES + 1,
        Victim::LeaderAndController => controller,
    };
    let mut topic =
        Topic::create(cluster, name.clone(), vec![node], cluster.side().default_durability())?;
    nix::unistd::sync();
    let took = runtime.block_on(async {
        let client = Client::connect(ClientConfig::new(&cluster.bootstrap())).await?;
        let mut writer = Writer::start(&client, &name).await?;
        let due = Instant::now() + Duration::from_millis(fastrand::u64(LEAD_IN_MS));
        while Instant::now() < due {
            writer.send().await?;
            writer.settle().await?;
        }
        topic.ends = vec![writer.acknowledged as i64];
        topic.check(cluster)?;
        ensure!(cluster.controller() == controller, "the controller moved before the kill");
        for _ in 0..IN_FLIGHT {
            writer.send().await?;
        }

        let killed = Instant::now();
        cluster.kill(node);
        // The victim is gone, so only its successor can acknowledge this one.
        writer.send().await?;
        writer.settle().await?;
        let took = killed.elapsed();

        let query = OffsetQuery::End(Isolation::ReadUncommitted);
        let ends = client.offsets(&topic.name, &[PartitionIndex(0)], query).await?;
        let count = writer.acknowledged;
        ensure!(
            ends == [Some(Offset(count))],
            "{count} records were acknowledged, but the log ends at {ends:?}"
        );
        Ok(took)
    })?;
    cluster.revive(node);
    topic.delete(cluster)?;
    Ok(took)
}

/// An idempotent producer that sends a batch for each record, and checks where each is stored.
struct Writer<'a> {
    producer: Producer,
    topic: &'a str,
    awaited: Vec<Delivery>,
    acknowledged: u64,
}

impl<'a> Writer<'a> {
    async fn start(client: &Client, topic: &'a str) -> Result<Self> {
        let config = ProducerConfig::new().batch_bytes(1).linger(Duration::ZERO);
        let producer = client.producer(config.delivery_timeout(PATIENCE)).await?;
        Ok(Writer { producer, topic, awaited: Vec::new(), acknowledged: 0 })
    }

    async fn send(&mut self) -> Result<()> {
        self.awaited.push(self.producer.send(Record::to(self.topic).value(&VALUE)).await?);
        Ok(())
    }

    /// Waits for every record that was sent.
    async fn settle(&mut self) -> Result<()> {
        for delivery in self.awaited.drain(..) {
            let (due, offset) = (self.acknowledged, delivery.await?.offset);
            ensure!(offset == Some(Offset(due)), "record {due} was acknowledged at {offset:?}");
            self.acknowledged += 1;
        }
        Ok(())
    }
}
