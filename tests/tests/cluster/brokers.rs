//! Draining and removing brokers, rebalancing, and raising the format version.

use larch_protocol::admin::Cluster as Status;
use larch_tests::{Cluster, Larch};
use serde_json::json;

use crate::steady::{steady, stop};
use crate::support::*;

fn status(cluster: &Cluster, via: i32) -> Status {
    cluster.wait_status(via, "a status", |_| true)
}

/// Each node's id and its number of replicas.
fn loads(status: &Status) -> Vec<(i32, u64)> {
    status.nodes.iter().map(|node| (node.id.to_wire(), node.replicas)).collect()
}

#[test]
fn a_drained_broker_is_emptied_and_stays_empty_until_it_is_undrained() {
    let mut cluster = steady(0);
    cluster.create_on("t", &[1, 2, 3], &[]);
    cluster.append("t", 0..400);
    admin(&cluster[2], "cluster drain 1").exited(1).complains(&["too few brokers", "t:0"]);
    assert!(!status(&cluster, 2).nodes[0].draining);

    cluster.add_node();
    let drained = json(&admin(&cluster[2], "cluster drain 1 --wait -J").success());
    let moves = json!([{"topic": "t", "partition": 0, "from": [1, 2, 3], "to": [4, 2, 3]}]);
    assert_eq!(drained, json!({"id": 1, "draining": true, "moves": moves, "done": true}));
    cluster.assert_replicas_hold("t", 0..400);

    cluster[1].stop();
    cluster[1].restart();
    cluster.wait_whole();
    admin(&cluster[1], "topic create u -p 3 -r 3").success();
    assert_eq!(loads(&status(&cluster, 3)), [(1, 0), (2, 4), (3, 4), (4, 4)]);
    for words in ["topic create v -r 4", "topic create v --assign 1", "partition move t:0 --to 1"] {
        admin(&cluster[3], words).exited(1).complains(&["draining"]);
    }
    assert!(admin(&cluster[3], "cluster status --wait").success().text().contains("live,draining"));

    admin(&cluster[4], "cluster undrain 1").success();
    admin(&cluster[3], "topic create v --assign 1").success();
}

#[test]
fn dead_brokers_are_removed_once_their_replicas_are_elsewhere() {
    let mut cluster = steady(2);
    cluster.create_on("t", &[3, 2, 1], &[]);
    cluster.append("t", 0..400);
    cluster.create_on("lonely", &[5], &[]);
    stop(&mut cluster, 5);
    let refused = admin(&cluster[1], "cluster remove 5");
    refused.exited(1).complains(&["the only good copy of lonely:0"]);
    admin(&cluster[1], "topic delete lonely --yes").success();
    admin(&cluster[1], "cluster remove 5").success();

    cluster[3].kill();
    let removed = json(&admin_until(0, &cluster[4], "cluster remove 3 -J"));
    assert_eq!((&removed["id"], &removed["removed"]), (&json!(3), &json!(true)));
    let status = status(&cluster, 1);
    assert_eq!((loads(&status), voters(&status)), (vec![(1, 1), (2, 1), (4, 1)], vec![1, 2]));
    cluster.assert_replicas_hold("t", 0..400);
    admin(&cluster[2], "cluster status --wait").success();
    admin(&cluster[2], "cluster remove 3").exited(1).complains(&["no node with the id 3"]);
}

#[test]
fn a_running_controller_is_removed_and_stops() {
    let mut cluster = steady(0);
    let gone = status(&cluster, 1).controller.to_wire();
    let rest = cluster.others(gone);
    cluster.create_on("t", &[gone], &[]);
    cluster.append("t", 0..400);
    admin(&cluster[gone], &format!("cluster remove {gone}")).success();
    cluster[gone].wait().success();
    assert!(cluster[gone].log().contains("an operator has removed broker"));
    let status = status(&cluster, rest[0]);
    assert_eq!((status.nodes.len(), voters(&status)), (2, rest));
    assert_eq!(cluster.read("t"), 0..400);
}

#[test]
fn a_rebalance_gives_a_new_broker_its_share_and_keeps_racks_apart() {
    let mut cluster = Cluster::builder(3).learners(1).toml(UNHURRIED).prepare();
    for (id, rack) in [(1, "a"), (2, "b"), (3, "a"), (4, "b")] {
        cluster[id].reconfigure(|node| node.toml(&format!("rack = '{rack}'")));
    }
    let cluster = cluster.started();
    let topics = [("t", [1, 3]), ("u", [1, 2]), ("v", [1, 2]), ("w", [1, 2])];
    for (topic, replicas) in topics {
        cluster.create_on(topic, &replicas, &[]);
        cluster.append(topic, 0..200);
    }
    let plan = json(&admin(&cluster[2], "cluster rebalance --dry-run -J").success());
    assert_eq!(loads(&status(&cluster, 2)), [(1, 4), (2, 3), (3, 1), (4, 0)]);
    assert_eq!(json(&admin(&cluster[4], "cluster rebalance --wait -J").success()), plan);
    assert_eq!(loads(&status(&cluster, 2)), [(1, 2), (2, 2), (3, 2), (4, 2)]);

    let mut preferred = Vec::new();
    for (topic, _) in topics {
        cluster.assert_replicas_hold(topic, 0..200);
        let replicas = cluster.wait_all_in_sync(topic).replicas;
        assert_ne!(replicas[0] % 2, replicas[1] % 2, "{topic} is in one rack");
        preferred.push(replicas[0]);
    }
    preferred.sort();
    assert_eq!(preferred, [1, 2, 3, 4]);
    admin(&cluster[1], "cluster rebalance").success().complains(&["no move would"]);
}

#[test]
fn what_cannot_be_done_to_a_cluster_is_refused_with_the_reason() {
    let larch = Larch::start();
    assert_eq!(json(&admin(&larch, "cluster upgrade -J").success()), json!({"format_version": 1}));
    for (words, code, phrase) in [
        ("upgrade --to 2", 1, "broker 1 supports format versions 1 to 1, not 2"),
        ("upgrade --to 0", 1, "can only rise"),
        ("drain 9", 1, "no broker has the id 9"),
        ("undrain 9", 1, "no broker has the id 9"),
        ("remove 9", 1, "no node with the id 9"),
        ("remove 1", 1, "node 1 is the only voter"),
        ("drain one", 2, "not a broker's id"),
        ("rebalance --dry-run --wait", 2, "cannot be used with"),
    ] {
        admin(&larch, &format!("cluster {words}")).exited(code).complains(&[phrase]);
    }
    admin(&larch, "topic create t").success();
}
