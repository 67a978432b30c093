//! `larch-admin txn`, and what the other programs make of an open transaction.

use larch_client::{CommitError, Error, Isolation};
use larch_protocol::now_ms;
use larch_tests::{Output, Run, tools};
use serde_json::{Value, json};

use crate::admin::assert_row;
use crate::site::Site;
use crate::transactions::{id, producer, values, wait_ended, write};

on_both!(
    an_open_transaction_is_shown_and_aborted_by_its_id,
    a_transaction_is_aborted_in_one_partition,
    a_seek_to_the_end_stops_before_an_open_transaction,
);

/// In `args`, `ID` stands for the transactional id.
fn txn(site: &Site, args: &str) -> Output {
    site.program("larch-admin", &format!("txn {}", args.replace("ID", &id(site)))).run()
}

#[track_caller]
fn txn_json(site: &Site, args: &str) -> Value {
    tools::json(&txn(site, &format!("{args} --json")).success())
}

fn listed(site: &Site, flags: &str) -> Option<Value> {
    let all = txn_json(site, &format!("list {flags}"));
    all.as_array().unwrap().iter().find(|it| it["id"] == id(site)).cloned()
}

fn printed(site: &Site, args: &str) -> String {
    site.program("larch-consumer", &format!("-t TOPIC -e -f %s {args}")).run().success().text()
}

fn an_open_transaction_is_shown_and_aborted_by_its_id(site: &Site) {
    for args in ["describe ID", "abort ID --yes"] {
        txn(site, args).exited(1).complains(&["no transactional id", "txn list"]);
    }
    assert_eq!(listed(site, ""), None);
    let mut producer = producer(site);
    site.run(write(site, &mut producer, [1], "a").commit()).unwrap();
    wait_ended(site);
    txn(site, "abort ID --yes").exited(1).complains(&["no transaction", "CompleteCommit"]);
    assert_eq!(listed(site, "--open"), None);

    let before = now_ms();
    let open = write(site, &mut producer, [1, 3], "X");
    let described = txn_json(site, "describe ID");
    let (number, started) = (&described["producer_id"], &described["started_ms"]);
    assert!((before..=now_ms()).contains(&started.as_i64().unwrap()), "{described}");
    let expected = json!({
        "id": id(site), "state": "Ongoing", "producer_id": number, "coordinator": 1,
        "producer_epoch": 0, "timeout_ms": 600_000, "started_ms": started,
        "partitions": {&site.topic: [1, 3]},
    });
    assert_eq!(described, expected);
    assert_eq!(&listed(site, "--open").unwrap()["producer_id"], number);
    assert_row(site, &txn(site, "list").success(), &format!("{} Ongoing {number} 1", id(site)));
    assert_row(site, &txn(site, "describe ID").success(), "TOPIC 1,3");
    assert_eq!([printed(site, "-p 1"), printed(site, "-p 1 --read-uncommitted")], ["a", "aX"]);

    txn(site, "abort ID").exited(2).complains(&["2 partitions", "--yes"]);
    assert_eq!(txn_json(site, "abort ID --yes"), json!({"id": id(site), "fenced": true}));
    let late = site.run(open.commit());
    assert!(matches!(late, Err(CommitError::Failed(Error::Fenced { .. }))), "{late:?}");
    wait_ended(site);
    assert_eq!(printed(site, ""), "a");
    let described = txn_json(site, "describe ID");
    assert_eq!(json!([described["started_ms"], described["partitions"]]), json!([null, {}]));
}

fn a_transaction_is_aborted_in_one_partition(site: &Site) {
    assert_eq!(txn_json(site, "producers TOPIC:0"), json!([]));
    txn(site, "producers TOPIC:4").exited(1).complains(&["no partition 4"]);
    let mut producer = producer(site);
    site.run(write(site, &mut producer, [0], "a").commit()).unwrap();
    let _open = write(site, &mut producer, [0, 0, 1], "X");
    let producers = txn_json(site, "producers TOPIC:0");
    let number = &txn_json(site, "describe ID")["producer_id"];
    let expected = json!([{
        "producer_id": number, "producer_epoch": 0, "last_sequence": 2, "start_offset": 2,
        "last_timestamp": producers[0]["last_timestamp"].as_i64().unwrap(),
    }]);
    assert_eq!(producers, expected);
    site.write_lines(vec![(0, 0, "b".into()), (1, 0, "b".into())]);

    let abort =
        |flags: &str| txn(site, &format!("abort --partition TOPIC:0 --start-offset {flags}"));
    abort("3 --yes").exited(1).complains(&["no open transaction", "txn producers"]);
    abort("2 --yes").exited(1).complains(&["does not hang", &id(site), "--force"]);
    abort("2 --force").exited(2).complains(&["discards", "--yes"]);
    assert_eq!(values(site, Isolation::ReadCommitted), ["a", "", "", ""]);
    abort("2 --force --yes").success();
    assert_eq!(values(site, Isolation::ReadCommitted), ["ab", "", "", ""]);
    let producers = txn_json(site, "producers TOPIC:0");
    assert!(producers.as_array().unwrap().iter().all(|it| it["start_offset"].is_null()));
}

fn a_seek_to_the_end_stops_before_an_open_transaction(site: &Site) {
    site.write(0..1);
    let mut producer = producer(site);
    let open = write(site, &mut producer, [2], "a");
    site.program("larch-admin", "group seek GROUP --to end -t TOPIC").run().success();
    assert_eq!(printed(site, "-G GROUP"), "");
    site.run(open.commit()).unwrap();
    wait_ended(site);
    assert_eq!(printed(site, "-G GROUP"), "a");
}
