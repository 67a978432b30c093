//! The scrubber finds what no client reads, when it is due and when it is told to.

use std::fs;
use std::slice::from_ref;

use larch_tests::{Output, wait_until};
use serde_json::{Value, json};

use super::harm::Harm;
use super::written::*;
use super::*;
use crate::support::{A, B, T};

const FINISHED: &str = "larch_scrub_finished_timestamp_seconds";

fn scrub(node: &Larch, flags: &str) -> Output {
    admin(node, &format!("dir scrub {} --broker {} {flags}", dir_of(node), node.node_id()))
}

fn progress(node: &Larch) -> Value {
    json(&admin(node, "dir list --json").success())[0]["scrub"].take()
}

fn scrubbed_bytes(node: &Larch) -> u64 {
    metric(node, "larch_scrubbed_bytes_total")
}

#[test]
fn the_scrubber_finds_every_kind_of_damage_in_a_running_broker_that_no_client_reads() {
    let cluster = Cluster::builder(1).toml(EAGER_SCRUBBING).start();
    Written::new(&cluster, T, &[1], 10 * SEGMENT + 6 * BATCH);
    let places = [0, 1, 2, 3, 4, 5, 6, 8, 10].map(|n| n * SEGMENT + 3 * BATCH);
    // The last one strikes the open segment.
    let harms = Harm::ALL.into_iter().chain([Harm::Record]).zip(places);
    let ranges = Vec::from_iter(harms.map(|(it, at)| it.inflict(&cluster[1], T, at).offsets));
    wait_listed(&cluster[1], "lost", &ranges);
    assert_eq!(metric(&cluster[1], "larch_log_dir_online"), 1);
}

#[test]
fn dir_scrub_says_what_it_found_and_what_was_repaired() {
    let cluster = brokers(2, NO_SCRUBBING).start();
    let written = Written::new(&cluster, T, &[A, B], RECORDS);
    assert_eq!([scrubbed_bytes(&cluster[B]), metric(&cluster[B], FINISHED)], [0, 0]);
    scrub(&cluster[B], "--wait").success().complains(&["no damage"]);
    assert_eq!(scrubbed_bytes(&cluster[B]), written.bytes.len() as u64);
    assert!(metric(&cluster[B], FINISHED) > 0);

    let harmed = Harm::BaseOffset.inflict(&cluster[B], T, SEGMENT);
    let told = json(&scrub(&cluster[B], "--wait --json").success());
    assert_eq!(json!([told["repaired_bytes"], told["damage"]]), json!([harmed.bytes, []]));
    written.wait_whole(&cluster, &[B]);

    Harm::Record.inflict(&cluster[B], T, 2 * SEGMENT);
    for id in [A, B] {
        Harm::Record.inflict(&cluster[id], T, 50);
    }
    let phrases = ["repaired from other replicas", "1 damaged range", "t:0 --offsets 50-59"];
    let table = scrub(&cluster[B], "--wait").success().complains(&phrases).text();
    let row = Vec::from_iter(table.lines().last().unwrap().split_whitespace());
    assert_eq!(row, ["3", "t:0", "50", "59", "checksum", "lost"]);

    admin(&cluster[B], &format!("dir offline {} --broker {B}", dir_of(&cluster[B]))).success();
    scrub(&cluster[B], "").exited(1).complains(&["is offline"]);
}

#[test]
fn a_pass_keeps_to_its_rate_and_goes_on_where_it_was_after_a_restart() {
    const RATE: &str = "LARCH_HEALTH__SCRUB_RATE";
    let builder = Cluster::builder(1).toml(NO_SCRUBBING);
    // At this rate a pass takes longer than any wait, and it saves its place after each segment.
    let mut cluster = builder.each(|node| node.env(RATE, "25KiB")).start();
    let written = Written::new(&cluster, T, &[1], 20 * SEGMENT);
    let (node, total_bytes) = (&mut cluster[1], written.bytes.len() as u64);
    let done_bytes = total_bytes / 10;

    scrub(node, "").success();
    wait_until("two segments to be read", || scrubbed_bytes(node) >= done_bytes);
    let shown = progress(node);
    let expected = json!([true, total_bytes, null]);
    assert_eq!(json!([shown["running"], shown["total_bytes"], shown["finished_ms"]]), expected);
    assert!(admin(node, "dir list").success().text().contains("SCRUBBING"));

    node.kill();
    let [passed, ahead] =
        [0, written.end - SEGMENT - 1].map(|at| Harm::Record.inflict(node, T, at));
    node.reconfigure(|it| it.env(RATE, "1GiB"));
    node.restart();
    wait_until("the pass to end", || metric(node, FINISHED) > 0);
    assert!(scrubbed_bytes(node) <= total_bytes - done_bytes);
    wait_listed(node, "lost", from_ref(&ahead.offsets));

    let finished = progress(node)["finished_ms"].clone();
    node.restart();
    wait_until("its end to be remembered", || progress(node)["finished_ms"] == finished);

    // A note that cannot be read stops no later pass.
    node.stop();
    for name in ["scrub.0", "scrub.1"] {
        fs::write(node.log_dirs()[0].join(name), "garbage").unwrap();
    }
    node.reconfigure(|it| it.env("LARCH_HEALTH__SCRUB_INTERVAL", "500ms"));
    node.restart();
    wait_listed(node, "lost", &[passed.offsets, ahead.offsets]);
}
