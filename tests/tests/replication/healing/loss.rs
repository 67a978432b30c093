//! Damage of which no replica has a good copy: it is named, it costs only its own offsets, and
//! only `partition discard` gives it up.

use std::fs;
use std::slice::from_ref;

use larch_protocol::admin::{Command, LarchAdminRequest};
use larch_protocol::{ErrorCode, Offset, PartitionIndex};
use larch_tests::raw::numbered;
use larch_tests::tools::{client, kcat};
use larch_tests::{Broker, Output, Run, Transport, wait_until};
use serde_json::json;

use super::harm::Harm;
use super::written::*;
use super::*;
use crate::support::{A, B, C, CONTROLLER, T};

const LOST: Range<i64> = 2 * SEGMENT + 5 * BATCH..2 * SEGMENT + 6 * BATCH;

/// As `--offsets` takes them.
fn span(offsets: &Range<i64>) -> String {
    format!("{}-{}", offsets.start, offsets.end - 1)
}

fn consume(node: &Larch, args: &str) -> Output {
    client("larch-consumer", &node.address(Transport::Plain), &format!("-t t -e {args}")).run()
}

/// What a consumer prints of these offsets.
fn lines(offsets: impl Iterator<Item = i64>) -> String {
    offsets.map(|offset| numbered::value(offset) + "\n").collect()
}

#[track_caller]
fn assert_only_loss(written: &Written, leader: &Larch, lost: &[Range<i64>]) {
    for transport in Transport::BOTH {
        assert_eq!(written.refused(leader, transport, ErrorCode::CORRUPT_MESSAGE), lost);
    }
    wait_listed(leader, "lost", lost);
}

/// Asserts that our consumer and kcat read all but `gone` without help.
#[track_caller]
fn assert_passed_over(node: &Larch, end: i64, gone: &[Range<i64>]) {
    let expected = lines((0..end).filter(|offset| !gone.iter().any(|it| it.contains(offset))));
    assert!(consume(node, "").success().text() == expected, "larch-consumer differs");
    let printed = kcat(node, Transport::Tls, "-C -t t -e -q").run().success().text();
    assert!(printed == expected, "kcat differs");
}

#[test]
fn damage_in_the_same_place_on_every_replica_costs_only_that_range_and_is_named() {
    let mut cluster = brokers(3, NO_SCRUBBING).start();
    let written = Written::new(&cluster, T, &[A, B, C], RECORDS);
    // The first loses more than the others, and gets that back.
    let harms = [(A, Harm::DeletedSegment), (B, Harm::Record), (C, Harm::Crc)];
    while_stopped(&mut cluster, &[C, B, A], |cluster| {
        harms.map(|(id, harm)| harm.inflict(&cluster[id], T, LOST.start))
    });
    for id in [A, B, C] {
        cluster.elect(T, id);
        assert_only_loss(&written, &cluster[id], &[LOST]);
        let partition = [("topic", T), ("partition", "0")];
        assert_eq!(cluster[id].metric("larch_damaged_offsets", &partition), Some(BATCH as f64));
        let counts = ["larch_damaged_ranges", "larch_lost_ranges"];
        assert_eq!(counts.map(|name| metric(&cluster[id], name)), [1, 1]);
    }
    let discard = format!("partition discard t:0 --offsets {}", span(&LOST));
    admin(&cluster[A], "dir damage").success().complains(&["no replica has a good", &discard]);
    let section = |node: &Larch| {
        let (_, page) = node.http_get("/");
        page.split_once("id=\"damage\"").unwrap().1.split_once("</section>").unwrap().0.to_owned()
    };
    wait_until("a node without a replica to show all three", || {
        let phrases = ["t:0", &span(&LOST), ">lost<"];
        let section = section(&cluster[CONTROLLER]);
        phrases.iter().all(|it| section.matches(it).count() == 3)
    });

    let next = format!("-p 0 -o {}", LOST.end);
    let range = format!("offsets {} to {} of t:0", LOST.start, LOST.end - 1);
    let before = consume(&cluster[A], "").exited(1).complains(&[&range, &next, &discard]);
    assert!(before.text() == lines(0..LOST.start));
    assert!(consume(&cluster[A], &next).success().text() == lines(LOST.end..RECORDS));
    cluster.append(T, RECORDS..RECORDS + BATCH);

    // It finds the leader by itself.
    admin(&cluster[CONTROLLER], &format!("{discard} --yes")).success().complains(&["10 offsets"]);
    wait_until("every replica to give it up", || {
        [A, B, C].into_iter().all(|id| {
            metric(&cluster[id], "larch_damaged_ranges") == 0
                && cluster.stored(id, T) == cluster.stored(C, T)
        })
    });
    wait_until("the page to show none", || !section(&cluster[CONTROLLER]).contains("t:0"));
    while_stopped(&mut cluster, &[A, B, C], |_| ());
    cluster.elect(T, A);
    assert_passed_over(&cluster[A], RECORDS + BATCH, &[LOST]);
}

#[test]
fn a_wiped_follower_and_a_new_one_go_on_past_their_leaders_lost_range() {
    let mut cluster = brokers(3, NO_SCRUBBING).start();
    let written = Written::new(&cluster, T, &[A, B], RECORDS);
    while_stopped(&mut cluster, &[B, A], |cluster| {
        Harm::Record.inflict(&cluster[A], T, LOST.start);
        fs::remove_dir_all(cluster[B].log_dirs()[0].join("t-0")).unwrap();
    });
    wait_listed(&cluster[B], "lost", &[LOST]);
    cluster.wait_in_sync(T, &[A, B]);
    admin(&cluster[A], &format!("partition move t:0 --to {A},{B},{C} --wait")).success();
    cluster.wait_in_sync(T, &[A, B, C]);
    while_stopped(&mut cluster, &[C], |_| ());
    for id in [B, C] {
        cluster.elect(T, id);
        assert_only_loss(&written, &cluster[id], &[LOST]);
    }

    admin(&cluster[A], &format!("partition discard t:0 --offsets {} -y", span(&LOST))).success();
    [A, B, C].into_iter().for_each(|id| wait_listed(&cluster[id], "lost", &[]));
    cluster.elect(T, B);
    assert_passed_over(&cluster[B], RECORDS, &[LOST]);
}

#[test]
fn discard_takes_only_whole_damaged_ranges_and_outlasts_a_kill() {
    let mut cluster = Cluster::builder(1).toml(NO_SCRUBBING).start();
    let written = Written::new(&cluster, T, &[1], RECORDS);
    admin(&cluster[1], "partition discard t:0 --offsets 0-9 -y")
        .exited(1)
        .complains(&["no damage"]);
    // The last one is the end of the log.
    let harms = [(Harm::DeletedSegment, 0), (Harm::Record, LOST.start), (Harm::Crc, RECORDS - 1)];
    let lost = while_stopped(&mut cluster, &[1], |cluster| {
        harms.map(|(harm, offset)| harm.inflict(&cluster[1], T, offset).offsets)
    });
    assert_only_loss(&written, &cluster[1], &lost);

    for (args, code, phrase) in [
        ("t:0 --offsets 430-439", 2, "10 offsets: 430-439; add --yes"),
        ("t:0 --offsets 431-439 -y", 1, "cut the damaged range 430-439"),
        ("t:0 --offsets 0-438 -y", 1, "cut the damaged range 430-439"),
        ("t:0 --offsets 200-429 -y", 1, "has some at 0-189, 430-439, 810-819"),
        ("t:0 --offsets 5000-6000 -y", 1, "no damage"),
        ("t:0 --offsets 439-430 -y", 2, "430-439"),
        ("t:0 --offsets 430- -y", 2, "FIRST-LAST"),
        ("t:0 -y", 2, "--offsets"),
        ("t:1 --offsets 430-439 -y", 1, "has no partition 1"),
        ("u:0 --offsets 430-439 -y", 1, "has no topic"),
    ] {
        admin(&cluster[1], &format!("partition discard {args}")).exited(code).complains(&[phrase]);
    }
    // The broker does not rely on the program's checks.
    for (first, last) in [(431, 439), (0, 438), (200, 429), (439, 430), (u64::MAX, u64::MAX)] {
        let (topic, first_offset, last_offset) = (T.into(), Offset(first), Offset(last));
        let command =
            Command::Discard { topic, partition: PartitionIndex(0), first_offset, last_offset };
        let reply = cluster[1].connect().call(&LarchAdminRequest::new(&command), 0);
        assert_eq!(reply.content().unwrap().error, ErrorCode::INVALID_REQUEST, "{command:?}");
    }
    assert_only_loss(&written, &cluster[1], &lost);

    // The good records between two ranges stay.
    let done = json(&admin(&cluster[1], "partition discard t:0 --offsets 0-500 -y -J").success());
    let firsts = done["ranges"].as_array().unwrap().iter().map(|it| &it["first_offset"]);
    assert_eq!(json!(Vec::from_iter(firsts)), json!([0, LOST.start]));
    cluster[1].kill();
    cluster[1].restart();
    wait_listed(&cluster[1], "lost", from_ref(&lost[2]));
    admin(&cluster[1], &format!("partition discard t:0 --offsets {} -y", span(&lost[2]))).success();
    assert_passed_over(&cluster[1], RECORDS, &lost);

    cluster.append(T, RECORDS..RECORDS + BATCH);
    cluster[1].restart();
    assert_passed_over(&cluster[1], RECORDS + BATCH, &lost);
    wait_listed(&cluster[1], "lost", &[]);
}
