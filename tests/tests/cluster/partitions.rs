//! `larch-admin partition`, and Kafka's requests beneath it.

use larch_protocol::wire::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use larch_protocol::wire::{AlterPartitionReassignmentsRequest, ElectLeadersRequest};
use larch_protocol::{ErrorCode, message};
use larch_tests::{Broker, Cluster, Kafka, Process, Run, Transport, wait_for_ok, wait_until};
use serde_json::{Value, json};

use crate::steady::{steady, stop};
use crate::support::*;

fn first_partition(cluster: &Cluster, via: i32) -> Value {
    json(&admin(&cluster[via], "topic describe t -J").success())["partitions"][0].take()
}

#[test]
fn an_election_goes_to_the_named_or_the_preferred_replica_if_that_is_in_sync() {
    let mut cluster = steady(1);
    cluster.create_on("t", &[1, 2, 3], &[]);
    cluster.append("t", 0..200);
    let epoch = cluster.wait_all_in_sync("t").leader_epoch + 1;
    let named = json(&admin(&cluster[4], "partition elect t:0 --leader 3 -J").success());
    assert_eq!(named, json!({"topic": "t", "partition": 0, "leader": 3, "leader_epoch": epoch}));
    cluster.append("t", 200..400);
    admin(&cluster[2], "partition elect t:0").success().complains(&["broker 1 leads t:0"]);
    let needless = json(&admin(&cluster[2], "partition elect t:0 --unclean -J").success());
    assert_eq!(json!([needless["leader"], needless["leader_epoch"]]), json!([1, epoch + 1]));

    stop(&mut cluster, 1);
    for flags in ["", "--leader 1 --unclean --yes"] {
        let refused = admin(&cluster[2], &format!("partition elect t:0 {flags}"));
        refused.exited(1).complains(&["the replica on broker 1 is offline"]);
    }
    admin(&cluster[2], "partition elect t:0 --leader 4").exited(1).complains(&["one of 1,2,3"]);
    assert_eq!(cluster.read("t"), 0..400);
}

#[test]
fn an_unclean_election_says_what_it_may_lose_and_needs_consent() {
    let mut cluster = steady(2);
    cluster.create_on("t", &[4, 5], &[]);
    cluster.append("t", 0..200);
    stop(&mut cluster, 5);
    cluster.append("t", 200..400);
    stop(&mut cluster, 4);
    admin(&cluster[1], "partition elect t:0 --unclean -y").exited(1).complains(&["is online"]);
    cluster[5].restart();

    let shown = first_partition(&cluster, 1);
    assert_eq!(json!([shown["leader"], shown["isr"], shown["eligible"]]), json!([null, [], [4]]));
    let table = admin(&cluster[2], "topic describe t").success().text();
    assert!(
        table.contains("no leader: it waits for a replica that has every record: 4"),
        "{table}"
    );
    admin(&cluster[2], "cluster status").exited(1).complains(&["1 partition has no leader"]);
    admin(&cluster[2], "partition elect t:0 --leader 5").exited(1).complains(&["not in sync"]);
    let stuck = admin_until(1, &cluster[2], "partition move t:0 --to 5,1 --wait --timeout 5s");
    stuck.complains(&["t:0 has no leader to copy from"]);
    admin(&cluster[2], "partition cancel").success();
    let unasked = admin(&cluster[2], "partition elect t:0 --unclean");
    unasked.exited(2).complains(&["destroys every record of t:0", "one of 4 returns", "--yes"]);

    let forced = admin(&cluster[3], "partition elect t:0 --unclean --yes -J").success();
    assert_eq!(json(&forced)["leader"], 5);
    cluster[4].restart();
    cluster.assert_replicas_hold("t", 0..200);
}

#[test]
fn a_move_shows_its_progress_and_can_be_cancelled_or_awaited() {
    let mut cluster = steady(1);
    cluster.create_on("t", &[1, 2], &[]);
    cluster.append("t", 0..400);
    let bytes = cluster.stored(1, "t").len();
    stop(&mut cluster, 4);
    let begun = admin(&cluster[3], "partition move t:0 --to 3,4 -J").success();
    assert_eq!(json(&begun), json!({"topic": "t", "partition": 0, "to": [3, 4], "done": false}));
    let half = json!([{
        "topic": "t", "partition": 0, "to": [3, 4], "adding": [3, 4], "removing": [1, 2],
        "copied_bytes": bytes, "total_bytes": 2 * bytes, "away": [4],
    }]);
    wait_for_ok("one of two replicas to be filled", || {
        let moves = json(&admin(&cluster[2], "partition moves -J").success());
        if moves == half { Ok(()) } else { Err(moves.to_string()) }
    });
    assert_eq!(first_partition(&cluster, 1)["moving_to"], json!([3, 4]));
    assert!(admin(&cluster[1], "topic describe t").text().contains("moving to 3,4"));
    admin(&cluster[1], "cluster status").exited(1).complains(&["out of sync"]);

    let awaited = |cluster: &Cluster| {
        let mut waiting =
            client("larch-admin", &plain(&cluster[1]), "partition move t:0 --to 3,4 --wait");
        let waiting = Process::spawn(&mut waiting);
        wait_until("the wait", || waiting.stderr().contains("waiting for broker 4"));
        waiting
    };
    let mut waiting = awaited(&cluster);
    admin(&cluster[2], "partition cancel t:0").success().complains(&["cancelled 1 move"]);
    waiting.wait().exited(1).complains(&["cancelled or replaced", "t:0 is on 1,2"]);
    admin(&cluster[2], "partition cancel").success().complains(&["cancelled 0 moves"]);

    let mut waiting = awaited(&cluster);
    cluster.append("t", 400..600);
    cluster[4].restart();
    waiting.wait().success().complains(&["t:0 is on 3,4"]);
    cluster.assert_replicas_hold("t", 0..600);
    wait_until("the old replicas to go", || {
        [1, 2].iter().all(|&id| cluster[id].segments("t", 0).is_empty())
    });
}

#[test]
fn bad_moves_and_elections_are_refused_with_the_reason() {
    let cluster = steady(0);
    cluster.create_on("t", &[1, 2], &[]);
    for (words, code, phrase) in [
        ("move t:0 --to 1,9", 1, "no broker has the id 9"),
        ("move t:0 --to 2,2", 1, "two replicas on broker 2"),
        ("move t:1 --to 1", 1, "has no partition 1"),
        ("move u:0 --to 1", 1, "has no topic"),
        ("move t:0 --to 1,,2", 2, "like 1,2,3"),
        ("move t --to 1", 2, "TOPIC:PARTITION"),
        ("move t:0", 2, "--to"),
        ("cancel t:1", 1, "has no partition 1"),
    ] {
        admin(&cluster[3], &format!("partition {words}")).exited(code).complains(&[phrase]);
    }

    let mut connection = cluster[3].connect();
    let unknown_kind = connection.call(&message!(ElectLeadersRequest { election_type: 7 }), 2);
    assert_eq!(ErrorCode(unknown_kind.error_code), ErrorCode::INVALID_REQUEST);
    let mut grow = |count, allow_replication_factor_change| {
        let partitions =
            vec![message!(ReassignablePartition { replicas: Some(vec![1, 2, 3]) }); count];
        let topics = vec![message!(ReassignableTopic { name: "t".into(), partitions })];
        let request = message!(AlterPartitionReassignmentsRequest {
            topics,
            allow_replication_factor_change
        });
        let reply = connection.call(&request, 1);
        ErrorCode(
            reply.responses.first().map_or(reply.error_code, |it| it.partitions[0].error_code),
        )
    };
    assert_eq!(grow(200_001, true), ErrorCode::INVALID_REQUEST);
    assert_eq!(grow(1, false), ErrorCode::INVALID_REPLICATION_FACTOR);
    assert_eq!(first_partition(&cluster, 3)["replicas"], json!([1, 2]));
    assert_eq!(grow(1, true), ErrorCode::NONE);
    cluster.wait_in_sync("t", &[1, 2, 3]);
}

#[test]
fn without_a_quorum_changes_fail_with_the_reason_and_topics_are_still_described() {
    let mut cluster = Cluster::start(3);
    cluster.create_on("t", &[1], &[]);
    cluster.kill_nodes(&[2, 3]);
    let refused = admin(&cluster[1], "partition move t:0 --to 2 --timeout 10s");
    refused.exited(3).complains(&["there is no quorum"]);
    assert_eq!(first_partition(&cluster, 1)["replicas"], json!([1]));
}

#[test]
fn the_partition_commands_work_against_apache_kafka() {
    let kafka = Kafka::builder().start();
    kafka.connect().create_topic("t", 1, &[]);
    let admin = |args: &str| client("larch-admin", &kafka.address(Transport::Plain), args).run();
    admin("partition elect t:0").success().complains(&["broker 1 leads t:0"]);
    admin("partition move t:0 --to 1 --wait").success().complains(&["t:0 is on 1"]);
    admin("partition move t:0 --to 1,9").exited(1).complains(&["INVALID_REPLICA_ASSIGNMENT"]);
    assert_eq!(json(&admin("partition moves -J").success()), json!([]));
    admin("partition cancel t:0").success().complains(&["cancelled 0 moves"]);
    for words in ["remove 1", "rebalance", "upgrade"] {
        admin(&format!("cluster {words}")).exited(1).complains(&["not Larch"]);
    }
}
