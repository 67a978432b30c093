//! Apache Kafka's admin tools, on several nodes.

use std::fs;
use std::process::Command;
use std::time::Instant;

use larch_protocol::wire::describe_configs_request::DescribeConfigsResource;
use larch_protocol::wire::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use larch_protocol::wire::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};
use larch_protocol::{ErrorCode, message};
use larch_tests::{Broker, Larch, PATIENCE, Process, Run, java_tool};
use larch_tests::{wait_for_ok, wait_until, wait_within};
use serde_json::json;

use crate::steady::{steady, stop};
use crate::support::*;

const BROKER: i8 = 4;
const LEADER_RATE: &str = "leader.replication.throttled.rate";
const FOLLOWER_RATE: &str = "follower.replication.throttled.rate";

fn tool(class: &str, via: &Larch, arguments: &str) -> Command {
    let mut tool = java_tool(&format!("org.apache.kafka.tools.{class}"));
    tool.args(["--bootstrap-server", &plain(via)]).args(arguments.split(' '));
    tool
}

#[track_caller]
fn assert_prints(mut tool: Command, phrases: &[&str]) {
    let output = tool.run().success().text();
    assert!(phrases.iter().all(|it| output.contains(it)), "not all of {phrases:?} in:\n{output}");
}

/// `kafka-reassign-partitions`, with a plan for the first partition of `t`.
fn reassign(via: &Larch, replicas: &[i32], arguments: &str) -> Command {
    let (file, class) = (via.dir().join("plan.json"), "reassign.ReassignPartitionsCommand");
    let partitions = [json!({"topic": "t", "partition": 0, "replicas": replicas})];
    fs::write(&file, json!({"version": 1, "partitions": partitions}).to_string()).unwrap();
    let mut tool = tool(class, via, arguments);
    tool.arg("--reassignment-json-file").arg(file);
    tool
}

/// Waits until node `via` shows these as the rates that are set on broker `of`, the leader's first.
#[track_caller]
fn wait_rates(via: &Larch, of: i32, expected: [Option<&str>; 2]) {
    const SET_AT_RUN_TIME: i8 = 2;
    let resource = message!(DescribeConfigsResource {
        resource_type: BROKER,
        resource_name: of.to_string().into(),
        configuration_keys: None,
    });
    let request = message!(DescribeConfigsRequest { resources: vec![resource] });
    wait_for_ok(&format!("broker {of} to have the rates {expected:?}"), || {
        let configs = via.connect().call(&request, 4).results.remove(0).configs;
        let rates = [LEADER_RATE, FOLLOWER_RATE].map(|name| {
            let entry = configs.iter().find(|it| &*it.name == name).unwrap();
            entry.value.as_deref().filter(|_| entry.config_source == SET_AT_RUN_TIME)
        });
        if rates == expected { Ok(()) } else { Err(format!("{rates:?}")) }
    });
}

#[test]
fn kafka_topics_and_kafka_leader_election_work_on_replicated_topics() {
    let mut cluster = steady(2);
    let create = "--create --topic t --replica-assignment 4:5:1 --config min.insync.replicas=3";
    assert_prints(tool("TopicCommand", &cluster[2], create), &["Created topic t"]);
    cluster.create_on("pair", &[4, 5], &[]);
    cluster.append("pair", 0..200);
    stop(&mut cluster, 5);
    stop(&mut cluster, 4);
    let short = tool("TopicCommand", &cluster[3], "--describe --under-min-isr-partitions");
    assert_prints(short, &["Leader: 1\tReplicas: 4,5,1\tIsr: 1\tElr: 5,4", "Leader: none"]);

    cluster[5].restart();
    let elect = |via: &Larch, arguments| tool("LeaderElectionCommand", via, arguments);
    let unclean = elect(&cluster[2], "--election-type unclean --topic pair --partition 0");
    assert_prints(unclean, &["Successfully completed leader election (UNCLEAN)"]);
    cluster.wait_in_sync("pair", &[5]);

    cluster[4].restart();
    cluster.wait_whole();
    let preferred = elect(&cluster[3], "--election-type preferred --all-topic-partitions");
    assert_prints(preferred, &["Successfully completed", "t-0", "pair-0"]);
    for topic in ["t", "pair"] {
        cluster.wait_partition(topic, "its preferred leader", |it| it.leader == Some(4));
    }
    assert_eq!(cluster.read("pair"), 0..200);
}

#[test]
fn kafka_reassign_partitions_moves_no_faster_than_its_throttle_and_then_lifts_it() {
    const RATE: &str = "250000";
    let cluster = steady(1);
    cluster.create_on("t", &[1, 2, 3], &[]);
    cluster.append("t", 0..4000);
    let seconds_at_rate = cluster.stored(1, "t").len() as f64 / RATE.parse::<f64>().unwrap();

    let mut last_seen_empty = Instant::now();
    let arguments = format!("--execute --throttle {RATE}");
    let mut execute = Process::spawn(&mut reassign(&cluster[2], &[4, 2, 3], &arguments));
    let mut has_begun = || {
        let (before, empty) = (Instant::now(), cluster.stored(4, "t").is_empty());
        last_seen_empty = if empty { before } else { last_seen_empty };
        !empty
    };
    // The move may begin long before the tool ends, or only after it.
    wait_within(2 * PATIENCE, || (has_begun() || execute.status().is_some()).then_some(()));
    execute.wait().success();
    wait_until("the new replica to get records", has_begun);
    cluster.wait_partition("t", "its new brokers", |it| it.replicas == [4, 2, 3]);
    let seconds = last_seen_empty.elapsed().as_secs_f64();
    assert!(seconds > seconds_at_rate * 0.7, "{seconds} s, for {seconds_at_rate} s at the rate");
    cluster.assert_replicas_hold("t", 0..4000);

    (1..=4).for_each(|of| wait_rates(&cluster[3], of, [Some(RATE); 2]));
    assert_prints(reassign(&cluster[1], &[4, 2, 3], "--verify"), &["t-0 is completed", "Clearing"]);
    (1..=4).for_each(|of| wait_rates(&cluster[3], of, [None; 2]));
}

#[test]
fn kafka_reassign_partitions_lists_and_cancels_and_kafka_configs_sets_a_rate() {
    let mut cluster = steady(1);
    cluster.create_on("t", &[1, 2], &[]);
    stop(&mut cluster, 4);
    admin(&cluster[1], "partition move t:0 --to 1,4").success();
    let list = tool("reassign.ReassignPartitionsCommand", &cluster[3], "--list");
    assert_prints(list, &["t-0: replicas: 1,4,2. adding: 4. removing: 2."]);
    let cancel = reassign(&cluster[2], &[1, 4], "--cancel --preserve-throttles");
    assert_prints(cancel, &["Successfully cancelled partition reassignment for: t-0"]);
    cluster.wait_partition("t", "its old brokers", |it| it.replicas == [1, 2]);

    let set = format!("--broker 2 --alter --add-config {FOLLOWER_RATE}=4096");
    assert_prints(tool("ConfigCommand", &cluster[1], &set), &["Completed updating"]);
    wait_rates(&cluster[2], 2, [None, Some("4096")]);
    let shown = format!("DYNAMIC_BROKER_CONFIG:{FOLLOWER_RATE}=4096");
    assert_prints(tool("ConfigCommand", &cluster[3], "--broker 2 --describe"), &[&shown]);
}

#[test]
fn any_broker_sets_anothers_rates_and_refuses_what_would_have_no_effect() {
    const DIR_RATE: &str = "replica.alter.log.dirs.io.max.bytes.per.second";
    let (cluster, [set, delete, append]) = (steady(0), [0, 1, 2]);
    let alter = |broker: &str, name: &str, config_operation, value: &str, validate_only| {
        let (name, value) = (name.into(), Some(value.into()));
        let resource = message!(AlterConfigsResource {
            resource_type: BROKER,
            resource_name: broker.into(),
            configs: vec![message!(AlterableConfig { name, config_operation, value })],
        });
        let request =
            message!(IncrementalAlterConfigsRequest { resources: vec![resource], validate_only });
        ErrorCode(cluster[1].connect().call(&request, 1).responses[0].error_code)
    };
    assert_eq!(alter("2", LEADER_RATE, set, "1000", false), ErrorCode::NONE);
    assert_eq!(alter("2", LEADER_RATE, set, "5", true), ErrorCode::NONE);
    for (broker, name, op, value, expected) in [
        ("2", LEADER_RATE, set, "0", ErrorCode::INVALID_CONFIG),
        ("2", LEADER_RATE, set, "-1", ErrorCode::INVALID_CONFIG),
        ("2", LEADER_RATE, set, "fast", ErrorCode::INVALID_CONFIG),
        ("2", LEADER_RATE, append, "5", ErrorCode::INVALID_CONFIG),
        ("2", DIR_RATE, set, "5", ErrorCode::INVALID_CONFIG),
        ("2", DIR_RATE, delete, "", ErrorCode::NONE),
        ("2", "num.partitions", set, "5", ErrorCode::INVALID_REQUEST),
        ("", LEADER_RATE, set, "5", ErrorCode::INVALID_REQUEST),
        ("9", LEADER_RATE, set, "5", ErrorCode::BROKER_ID_NOT_REGISTERED),
    ] {
        assert_eq!(alter(broker, name, op, value, false), expected, "{broker} {name} {value}");
    }
    (1..=3).for_each(|via| wait_rates(&cluster[via], 2, [Some("1000"), None]));
    wait_rates(&cluster[1], 1, [None; 2]);
}
