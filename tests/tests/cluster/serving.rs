//! A healthy cluster, as its clients and operators see it.

use larch_protocol::wire::create_partitions_request::CreatePartitionsTopic;
use larch_protocol::wire::{CreatePartitionsRequest, DeleteTopicsRequest};
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::{batch, request};
use larch_tests::{Broker, Cluster, Output, Run, Transport, wait_until};
use serde_json::json;

use crate::support::*;

#[test]
fn every_broker_takes_admin_requests_and_all_learn_of_them() {
    let cluster = Cluster::start(3);
    let everywhere = |name: &str, partitions: usize| {
        for id in cluster.ids() {
            wait_until(&format!("node {id} to show {partitions} partitions of {name}"), || {
                let reply = cluster[id].connect().call(&request::metadata(&[name], false), 12);
                reply.topics[0].partitions.len() == partitions
            });
        }
    };
    for id in cluster.ids() {
        let (via, name) = (&cluster[id], &*format!("via-{id}"));
        create(via, &request::create_topic(name, 2, &[]));
        everywhere(name, 2);

        let topic =
            message!(CreatePartitionsTopic { name: name.into(), count: 5, assignments: None });
        let timeout_ms = request::TIMEOUT_MS;
        let widen = message!(CreatePartitionsRequest { topics: vec![topic], timeout_ms });
        change(via, (&widen, 3), ErrorCode::INVALID_PARTITIONS, |it| it.results[0].error_code);
        everywhere(name, 5);

        let delete = message!(DeleteTopicsRequest { topic_names: vec![name.into()], timeout_ms });
        let gone = ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
        change(via, (&delete, 5), gone, |it| it.responses[0].error_code);
        everywhere(name, 0);

        assert_eq!(voters(&cluster.wait_status(id, "a status", |_| true)), [1, 2, 3]);
    }
    let refused = |flags| admin(&cluster[1], &format!("topic create copies {flags}")).exited(1);
    refused("-r 4").complains(&["INVALID_REPLICATION_FACTOR", "4", "3"]);
    for flags in ["--assign 1,2,4", "--assign 1,2,2"] {
        refused(flags).complains(&["INVALID_REPLICA_ASSIGNMENT"]);
    }
}

#[test]
fn partitions_spread_and_records_round_trip_with_three_replicas_by_default() {
    spread_and_round_trip("", 3);
}

#[test]
fn partitions_spread_and_records_round_trip_with_one_replica_each() {
    spread_and_round_trip("-r 1", 1);
}

fn spread_and_round_trip(flags: &str, copies: usize) {
    // A node that is fenced by a slow moment would get no partitions.
    let cluster = Cluster::builder(3).each(|node| node.toml(UNHURRIED)).start();
    admin(&cluster[1], &format!("topic create orders -p 6 {flags}")).success();
    let described = json(&admin(&cluster[2], "topic describe orders -J").success());
    let homes = described["partitions"].as_array().unwrap().iter().map(|it| {
        assert_eq!((&it["replicas"][0], &it["isr"]), (&it["leader"], &it["replicas"]));
        serde_json::from_value::<Vec<i32>>(it["replicas"].clone()).unwrap()
    });
    let homes = Vec::from_iter(homes);
    for id in cluster.ids() {
        assert_eq!(homes.iter().filter(|home| home[0] == id).count(), 2, "{homes:?}");
        assert_eq!(homes.iter().filter(|home| home.contains(&id)).count(), 2 * copies, "{homes:?}");
    }

    let lines = |tag: &str| String::from_iter((0..300).map(|n| format!("{tag}{n}:{n}\n")));
    let ours = |name, args| {
        let mut command = client(name, &cluster.bootstrap(Transport::Tls), args);
        command.arg("--ca").arg(cluster.ca());
        command
    };
    let kcat = |args| kcat(&cluster[3], Transport::Plain, &format!("-t orders -K : {args}"));
    ours("larch-producer", "-t orders -K :").run_with(lines("ours")).success();
    kcat("-P -X enable.idempotence=true").run_with(lines("kcat")).success();
    let sorted = |text: String| {
        let mut lines = Vec::from_iter(text.lines().map(String::from));
        lines.sort();
        lines
    };
    let printed = |output: Output| sorted(output.success().text());
    let expected = sorted(lines("ours") + &lines("kcat"));
    assert_eq!(printed(ours("larch-consumer", "-t orders -K : -e").run()), expected);
    assert_eq!(printed(kcat("-C -e").run()), expected);

    let dirs = json(&admin(&cluster[1], "dir list -J").success());
    assert_eq!(dirs.as_array().unwrap().len(), 3);
    for (id, dir) in (1..).zip(dirs.as_array().unwrap()) {
        assert_eq!(dir["broker"], id);
        assert_eq!(dir["path"], json!(cluster[id].log_dirs()[0]));
        let listed = dir["replicas"].as_array().unwrap();
        for (partition, home) in (0..).zip(&homes) {
            let holds = listed.iter().any(|it| it["partition"] == partition && it["bytes"] != 0);
            assert_eq!(holds, home.contains(&id), "{dir}");
            assert_eq!(!cluster[id].segments("orders", partition).is_empty(), home.contains(&id));
        }
    }
    admin(&cluster[1], "dir drain logs").exited(2).complains(&["--broker", "1,2,3"]);

    let misdirected =
        cluster[cluster.others(homes[0][0])[0]].connect().produce("orders", 0, batch(["x"]));
    assert_eq!(misdirected, Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));

    let table = admin(&cluster[1], "cluster status --wait").success().text();
    let rows = Vec::from_iter(table.lines().map(|row| Vec::from_iter(row.split_whitespace())));
    assert_eq!(rows[0], ["NODE", "ADDRESS", "ROLE", "BROKER", "METADATA", "REPLICAS", "LEADS"]);
    assert_eq!(rows[2][..2], ["2", &cluster[2].peer_address()]);
    assert_eq!(table.matches("controller").count(), 1, "{table}");
    assert_eq!(rows.last().unwrap()[2..], ["6", "0", "0"]);
}

#[test]
fn a_node_without_a_cluster_table_is_a_healthy_cluster_of_one() {
    let larch = larch_tests::Larch::start();
    let status = json(&admin(&larch, "cluster status -J").success());
    let node = json!({
        "id": 1, "address": "", "voter": true, "fenced": false, "caught_up": true,
        "metadata_full": false, "draining": false, "replicas": 0, "leads": 0,
    });
    assert_eq!((&status["controller"], &status["nodes"]), (&json!(1), &json!([node])));
    admin(&larch, "cluster voter remove 1").exited(1).complains(&["voter"]);
}
