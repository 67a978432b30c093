//! `larch-admin group` and Kafka's `kafka-consumer-groups`.

use larch_protocol::now_ms;
use larch_tests::{Output, Run, Transport, java_tool, tools, wait_until};
use serde_json::{Value, json};

use crate::consumer::read;
use crate::member::Client::{self, FranzGo, Kcat};
use crate::member::Member;
use crate::member::Protocol::Consumer;
use crate::site::{Site, lines, on_three_nodes};

on_both!(
    a_classic_group_is_shown_and_is_safe_while_it_has_members,
    a_group_under_kip_848_is_shown_and_is_safe_while_it_has_members,
    a_seek_decides_what_is_read_next,
    what_is_not_there_is_an_error,
);

fn admin(site: &Site, args: &str) -> Output {
    site.program("larch-admin", &format!("group {args}")).run()
}

#[track_caller]
fn admin_json(site: &Site, args: &str) -> Value {
    tools::json(&admin(site, &format!("{args} --json")).success())
}

fn listed(site: &Site) -> Option<Value> {
    let all = admin_json(site, "list");
    all.as_array().unwrap().iter().find(|group| group["name"] == site.group).cloned()
}

/// A member that has read and committed three records of each partition.
fn caught_up(site: &Site, client: Client) -> Member {
    site.write(0..3);
    let mut member = Member::start(client, site, "reader");
    member.reads(&lines(0..4, 0..3));
    site.wait_committed(3);
    site.wait_settled(1);
    member
}

fn a_classic_group_is_shown_and_is_safe_while_it_has_members(site: &Site) {
    shown_and_safe(site, Kcat, "range");
}

fn a_group_under_kip_848_is_shown_and_is_safe_while_it_has_members(site: &Site) {
    shown_and_safe(site, FranzGo(Consumer), "uniform");
}

fn shown_and_safe(site: &Site, client: Client, assignor: &str) {
    let member = caught_up(site, client);
    let summary = listed(site).unwrap();
    assert_eq!([&summary["state"], &summary["protocol"]], ["Stable", client.protocol()]);
    let group = admin_json(site, "describe GROUP");
    let id = &group["members"][0]["id"];
    let partitions = (0..4).map(|partition| {
        json!({
            "topic": site.topic, "partition": partition,
            "committed": 3, "end_offset": 3, "lag": 0, "member": id,
        })
    });
    let expected = json!({
        "name": site.group, "state": "Stable", "protocol": client.protocol(),
        "assignor": assignor, "coordinator": 1, "lag": 0,
        "members": [{
            "id": id, "instance_id": null, "client_id": "reader", "host": "127.0.0.1",
            "assignment": {&site.topic: [0, 1, 2, 3]},
        }],
        "partitions": Value::from_iter(partitions),
    });
    assert_eq!(group, expected);
    for refused in ["seek GROUP --to start", "delete GROUP --yes"] {
        admin(site, refused).exited(1).complains(&["has members"]);
    }
    let deleted = site.run(site.client.admin().delete_group(&site.group));
    assert!(matches!(deleted, Err(larch_client::Error::GroupInUse { .. })), "{deleted:?}");

    member.stop();
    site.wait_settled(0);
    site.write(3..5);
    let group = admin_json(site, "describe GROUP");
    assert_eq!(json!([group["state"], group["members"], group["lag"]]), json!(["Empty", [], 8]));
    assert_row(site, &admin(site, "describe GROUP").success(), "TOPIC:2 3 5 2 -");
    admin(site, "seek GROUP --to 1").success();
    assert_eq!(site.committed(), [1; 4]);

    admin(site, "delete GROUP").exited(2).complains(&["4 partitions", "--yes"]);
    admin(site, "delete GROUP --yes").success();
    assert_eq!((listed(site), site.committed()), (None, vec![]));
}

fn a_seek_decides_what_is_read_next(site: &Site) {
    site.write(0..3);
    let between = now_ms() + 1;
    wait_until("the clock to move", || now_ms() > between);
    site.write(3..5);
    // A group that does not exist yet can be given its start.
    let moved = admin_json(site, "seek GROUP --to 4 -t TOPIC:2");
    assert_eq!(moved, json!([{"topic": site.topic, "partition": 2, "from": null, "to": 4}]));
    assert_eq!(site.committed(), [4]);
    for (to, first) in [("end", 5), ("start", 0), ("2", 2), ("-1", 4), (&format!("@{between}"), 3)]
    {
        admin(site, &format!("seek GROUP --to {to}")).success();
        assert_eq!(read(site, "-e"), lines(0..4, first..5), "{to}");
    }
    assert_row(site, &admin(site, "seek GROUP --to start --dry-run").success(), "TOPIC:3 5 0");
    admin(site, "seek GROUP --to 6").exited(1).complains(&["offset 6 is out of range"]);
    assert_eq!(site.committed(), [5; 4]);
}

fn what_is_not_there_is_an_error(site: &Site) {
    for args in ["describe GROUP", "seek GROUP --to end", "delete GROUP --yes"] {
        admin(site, args).exited(1).complains(&["no group", &site.group]);
    }
    admin(site, "seek GROUP --to end -t absent").exited(1).complains(&["no topic"]);
    admin(site, "seek GROUP --to end -t TOPIC:4").exited(1).complains(&["no partition 4"]);
    admin(site, "seek GROUP --to sideways").exited(2);
    assert_eq!(listed(site), None);
}

#[test]
fn kafka_consumer_groups_lists_describes_and_resets_a_classic_group() {
    on_three_nodes(|site| kafka_s_tool(site, Kcat, "Classic"));
}

#[test]
fn kafka_consumer_groups_lists_describes_and_resets_a_group_under_kip_848() {
    on_three_nodes(|site| kafka_s_tool(site, FranzGo(Consumer), "Consumer"));
}

fn kafka_s_tool(site: &Site, client: Client, kind: &str) {
    let tool = |args: &str| {
        let mut tool = java_tool("org.apache.kafka.tools.consumer.group.ConsumerGroupCommand");
        tool.args(["--bootstrap-server", &site.broker.bootstrap(Transport::Plain)]);
        tool.args(["--timeout", "60000"]).args(site.named(args).split(' ')).run().success()
    };
    let member = caught_up(site, client);
    let id = &site.wait_settled(1).members[0].id;
    assert_row(site, &tool("--list --type --state"), &format!("GROUP {kind} Stable"));
    let row = format!("GROUP TOPIC 1 3 3 0 {id} /127.0.0.1 reader");
    assert_row(site, &tool("--describe --group GROUP"), &row);

    member.stop();
    site.wait_settled(0);
    let reset = tool("--reset-offsets --group GROUP --all-topics --shift-by -2 --execute");
    assert_row(site, &reset, "GROUP TOPIC 3 1");
    assert_eq!(read(site, "-e"), lines(0..4, 1..3));
}

/// Asserts that a table has a row of these words.
#[track_caller]
pub fn assert_row(site: &Site, output: &Output, words: &str) {
    let (table, words) = (output.text(), site.named(words));
    let found = table.lines().any(|row| row.split_whitespace().eq(words.split(' ')));
    assert!(found, "no row {words:?} in:\n{table}\n{}", output.stderr);
}
