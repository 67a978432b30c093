//! Every `larch-admin topic` command.

use larch_tests::{Output, Run};
use serde_json::{Value, json};

use crate::site::{Site, fresh_name, numbered, on_terminal};

on_both!(
    a_created_topic_is_listed_and_described,
    a_topic_can_be_placed_by_hand,
    a_topic_that_cannot_be_created_is_explained,
    configs_are_set_with_units_and_unset,
    partitions_are_added_and_never_removed,
    trimming_needs_consent_and_moves_the_start,
    deleting_needs_consent,
    a_missing_topic_is_named_by_every_command,
);

/// A table's lines, with one space between cells.
fn rows(output: Output) -> Vec<String> {
    output.text().lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

fn entry(list: Value, name: &str) -> Option<Value> {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).cloned()
}

fn a_created_topic_is_listed_and_described(site: &Site) {
    let topic = fresh_name();
    let summary =
        json!({"name": topic, "partitions": 2, "replication_factor": 1, "internal": false});
    assert_eq!(site.admin_json(&format!("create {topic} -p 2 -r 1")), summary);
    assert_eq!(entry(site.admin_json("list"), &topic), Some(summary));
    assert!(rows(site.admin("list").run().success()).contains(&format!("{topic} 2 1")));

    site.producer(&topic, "-p 1").run_with("a\nb\nc\n").success();
    let described = site.admin_json(&format!("describe {topic}"));
    let epoch = described["partitions"][1]["leader_epoch"].as_u64().unwrap();
    let partition = |index: u32, end: u32| {
        json!({
            "partition": index, "leader": 1, "leader_epoch": epoch, "replicas": [1], "isr": [1],
            "start_offset": 0, "end_offset": end, "eligible": [], "last_members": [],
            "moving_to": null,
        })
    };
    assert_eq!(described["name"], topic);
    assert_eq!(described["partitions"], json!([partition(0, 0), partition(1, 3)]));
    let table = rows(site.admin(&format!("describe {topic}")).run().success());
    assert_eq!(table[0], "PARTITION LEADER EPOCH REPLICAS IN SYNC START END");
    assert_eq!(table[2], format!("1 1 {epoch} 1 1 0 3"));
}

fn a_topic_can_be_placed_by_hand(site: &Site) {
    let create = |flags| site.admin(&format!("create {} {flags}", fresh_name())).run();
    let output = create("--assign 1 --assign 1 --assign 1").success();
    assert_eq!(output.complains(&["3 partitions, 1 replica of each"]).text(), "");
    assert_eq!(create("--assign 1 -q").success().stderr, "");
    create("--assign 1,9").exited(1).complains(&["INVALID_REPLICA_ASSIGNMENT"]);
    create("--assign 1 -p 2").exited(2).complains(&["disagrees"]);
}

fn a_topic_that_cannot_be_created_is_explained(site: &Site) {
    let (taken, free) = (site.topic(""), fresh_name());
    site.admin(&format!("create {taken}")).run().exited(1).complains(&[&taken, "exists already"]);
    for (flags, cause) in [
        ("-r 2", "INVALID_REPLICATION_FACTOR"),
        ("-c no.such.config=1", "no.such.config"),
        ("-c unclean.leader.election.enable=true", "is refused"),
    ] {
        site.admin(&format!("create {free} {flags}")).run().exited(1).complains(&[cause]);
    }
    assert_eq!(entry(site.admin_json("list"), &free), None);
}

fn configs_are_set_with_units_and_unset(site: &Site) {
    let topic = site.topic("-c retention.ms=2d");
    let config = |args| site.admin(&format!("config {topic} {args}")).run();
    let current = |name| entry(site.admin_json(&format!("config {topic}")), name).unwrap();
    let two_days = json!({"name": "retention.ms", "value": "172800000", "source": "topic"});
    assert_eq!(current("retention.ms"), two_days);

    let changed = rows(config("retention.bytes=1GiB").success());
    assert_eq!(changed, ["NAME VALUE SOURCE", "retention.bytes 1073741824 (1GiB) topic"]);
    config("retention.ms=1d cleanup.policy=sometimes").exited(1).complains(&["cleanup.policy"]);
    config("unclean.leader.election.enable=TRUE").exited(1).complains(&["is refused"]);
    assert_eq!(current("retention.ms"), two_days);

    config("--unset retention.bytes").success();
    assert_eq!(
        current("retention.bytes"),
        json!({"name": "retention.bytes", "value": "-1", "source": "default"})
    );
}

fn partitions_are_added_and_never_removed(site: &Site) {
    let topic = site.topic("-p 2");
    site.admin(&format!("add-partitions {topic} --to 4")).run().success();
    site.admin(&format!("add-partitions {topic} --to 3"))
        .run()
        .exited(1)
        .complains(&["INVALID_PARTITIONS"]);
    assert_eq!(entry(site.admin_json("list"), &topic).unwrap()["partitions"], 4);
}

fn trimming_needs_consent_and_moves_the_start(site: &Site) {
    let topic = site.topic_with(&numbered(0..5));
    let trim = |args| site.admin(&format!("trim {topic}:{args}")).run();
    trim("0 --before 3").exited(2).complains(&["3 records, offsets 0 to 2", "--yes"]);
    trim("0 --before 6 --yes").exited(1).complains(&["out of range", "0 to 5"]);
    trim("1 --before 1 --yes").exited(1).complains(&["no partition 1"]);
    assert_eq!(site.read(&topic, ""), numbered(0..5));

    assert_eq!(site.admin_json(&format!("trim {topic}:0 --before 3 --yes"))["start_offset"], 3);
    assert_eq!(site.read(&topic, ""), numbered(3..5));
    site.consumer(&topic, "-o 2").run().exited(1).complains(&["out of range", "3 to 5"]);
    trim("0 --before 1").success().complains(&["starts at offset 3"]);
}

fn deleting_needs_consent(site: &Site) {
    let [asked, told] = [(); 2].map(|()| site.topic_with("a\nb\n"));
    let mut delete = site.admin(&format!("delete {asked}"));
    delete.run_with("yes\n").exited(2).complains(&["2 records in 1 partition", "--yes"]);
    assert!(on_terminal(&delete).run_with("n\n").exited(1).text().contains("nothing has changed"));
    assert_eq!(site.read(&asked, ""), "a\nb\n");

    assert!(on_terminal(&delete).run_with("y\n").success().text().contains("Go ahead?"));
    assert_eq!(site.admin_json(&format!("delete {told} --yes"))["deleted"], true);
    assert_eq!([asked, told].map(|topic| entry(site.admin_json("list"), &topic)), [None, None]);
}

fn a_missing_topic_is_named_by_every_command(site: &Site) {
    let topic = fresh_name();
    for command in [
        "describe @",
        "config @",
        "config @ retention.ms=1",
        "delete @ -y",
        "add-partitions @ --to 2",
        "trim @:0 --before 1 -y",
    ] {
        site.admin(&command.replace('@', &topic)).run().exited(1).complains(&["no topic", &topic]);
    }
    assert_eq!(entry(site.admin_json("list"), &topic), None);
}
