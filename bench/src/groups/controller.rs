//! The controller's state machine alone, with no Raft, disk or network: one broker is fenced.
//!
//! Invariant: a time counts only if the broker led partitions, and all of them got another leader.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use larch_controller::{
    CreateTopics, DirReport, DirState, FORMAT_VERSION, FormCluster, Image, NewTopic, Partition,
    Placement, Proposal, RecordReplicaDirs, RegisterBroker, Sender, SetFenced,
};
use larch_protocol::{ClusterId, DirId, NodeId, TopicId};

use crate::contender::Side;
use crate::plan::Plan;
use crate::report::Row;
use crate::samples::Samples;

const BROKERS: i32 = 100;
/// Every topic has a leader on every broker, so a failure changes them all.
const PARTITIONS_PER_TOPIC: i32 = BROKERS;
const MS_MAX: f64 = 1000.0;
const FENCE: &str = "fence";

pub fn run(plan: &Plan, samples: &mut Samples) -> Result<()> {
    eprintln!("building the metadata");
    let (image, brokers) = cluster(topics(plan))?;
    for &sender in brokers.iter().take(plan.rounds as usize) {
        let began = Instant::now();
        let (after, ()) = image.after(SetFenced { sender, fenced: true })?;
        let took = began.elapsed();
        check(&image, &after, sender.node)?;
        samples.note(FENCE, Side::Larch, took.as_secs_f64() * 1e3);
    }
    Ok(())
}

pub fn rows(plan: &Plan, samples: &Samples) -> Vec<Row> {
    let partitions = topics(plan) * PARTITIONS_PER_TOPIC;
    let name = format!("Fence one of {BROKERS} brokers, {partitions} partitions of three replicas");
    let row = |figure| Row::alone(&name, "ms", figure).limited_to(MS_MAX);
    samples.noted(FENCE, Side::Larch).map(row).into_iter().collect()
}

fn topics(plan: &Plan) -> i32 {
    20 * plan.partitions / PARTITIONS_PER_TOPIC
}

/// A cluster in which every replica has been created and is in sync.
fn cluster(topics: i32) -> Result<(Image, Vec<Sender>)> {
    let (mut image, cluster) = (Image::default(), ClusterId::random());
    apply(&mut image, FormCluster { cluster, format_version: FORMAT_VERSION })?;
    let mut brokers = Vec::new();
    for id in 1..=BROKERS {
        let dir = DirReport { id: DirId::random(), path: "/logs".into(), state: DirState::Online };
        let broker = RegisterBroker {
            cluster,
            node: NodeId::from_wire(id).expect("the id is positive"),
            rack: None,
            listeners: Vec::new(),
            peer_address: None,
            formats: FORMAT_VERSION..=FORMAT_VERSION,
            dirs: vec![dir.clone()],
        };
        brokers.push((apply(&mut image, broker)?, dir.id));
    }

    let topics = (0..topics).map(topic).collect();
    for created in apply(&mut image, CreateTopics { topics, defaults: Default::default() })? {
        created?;
    }
    let mut held: BTreeMap<NodeId, Vec<_>> = BTreeMap::new();
    for (id, partition) in image.topics().flat_map(|topic| topic.partitions_with_ids()) {
        partition.nodes().for_each(|node| held.entry(node).or_default().push(id));
    }
    for &(sender, dir) in &brokers {
        let replicas = held[&sender.node].iter().map(|&id| (id, dir)).collect();
        for recorded in apply(&mut image, RecordReplicaDirs { sender, replicas })? {
            recorded?;
        }
    }
    Ok((image, brokers.into_iter().map(|(sender, _)| sender).collect()))
}

/// A leader's followers differ from topic to topic.
fn topic(number: i32) -> NewTopic {
    let step = 1 + number % (BROKERS / 3);
    let place = |index| (index, (0..3).map(|nth| (index + nth * step) % BROKERS + 1).collect());
    NewTopic {
        id: TopicId::random(),
        name: format!("topic-{number}"),
        placement: Placement::Assigned((0..PARTITIONS_PER_TOPIC).map(place).collect()),
        configs: Vec::new(),
    }
}

fn apply<P: Proposal>(image: &mut Image, proposal: P) -> Result<P::Output> {
    let output;
    (*image, output) = image.after(proposal)?;
    Ok(output)
}

fn check(before: &Image, after: &Image, failed: NodeId) -> Result<()> {
    let count = |image: &Image, test: &dyn Fn(&Partition) -> bool| {
        image.topics().flat_map(|topic| &topic.partitions).filter(|it| test(it)).count()
    };
    ensure!(count(before, &|it| it.leader == Some(failed)) > 0, "broker {failed} led nothing");
    let left = count(after, &|it| it.leader.is_none() || it.isr.contains(&failed));
    ensure!(left == 0, "{left} partitions have no leader, or still count on broker {failed}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_that_changed_nothing_fails_the_run() {
        let (image, brokers) = cluster(2).unwrap();
        let sender = brokers[0];
        let (after, ()) = image.after(SetFenced { sender, fenced: true }).unwrap();
        check(&image, &after, sender.node).unwrap();
        let cause = check(&image, &image, sender.node).unwrap_err().to_string();
        assert!(cause.starts_with("6 partitions"), "{cause}");
    }
}
