//! What an operator sees of directories and does to them, through `larch-admin` and Kafka's tool.

use std::fs;
use std::path::Path;
use std::time::Duration;

use larch_client::{Client, ClientConfig, NodeId};
use larch_protocol::wire::IncrementalAlterConfigsRequest;
use larch_protocol::wire::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use larch_protocol::{ErrorCode, message};
use larch_tests::{Broker, Kafka, Larch, Process, Run, Transport, java_tool, wait_for, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::faultfs::{Fault, Op};
use crate::mounts::{Volume, bind, contents_of};
use crate::moves::support::*;
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{EIO, Rig, SEGMENTS, SICK, WELL, patient_broker};

/// A directory's entry in `dir list`.
#[track_caller]
fn listed(broker: &dyn Broker, dir: &Path) -> Value {
    let mut all = listing(broker);
    all.retain(|it| it["path"] == json!(dir));
    assert_eq!(all.len(), 1, "{dir:?} in {all:?}");
    all.remove(0)
}

fn replica_count(larch: &Larch, dir: &Path) -> usize {
    listed(larch, dir)["replicas"].as_array().unwrap().len()
}

/// Takes the sick directory offline by a read that fails once, and returns the reason.
fn fail_a_read(rig: &Rig) -> String {
    rig.disk.inject(Fault::eio(Op::READS, SEGMENTS).times(1));
    fetch(&rig.larch, Transport::Tls, SICK, 0).unwrap_err();
    rig.wait_offline("read")
}

#[test]
fn dir_list_shows_states_reasons_space_and_replicas() {
    let volume = Volume::of_mib(32);
    let mut rig = Rig::setup().filled();
    let (sick, well, small) = (rig.sick_dir(), rig.well_dir(), volume.path().join("logs"));
    rig.larch.reconfigure(|setup| setup.log_dirs([&sick, &well, &small]));
    rig.larch.restart();
    let bytes = rig.disk.backing(rig.segment(0)).metadata().unwrap().len();
    let entry = listed(&rig.larch, &sick);
    let replicas = json!([{
        "topic": SICK, "partition": 0, "bytes": bytes,
        "moving_to": null, "moved_bytes": 0, "move_failure": null, "rebuilding_to": null,
    }]);
    let expected = json!({
        "broker": 1, "path": sick, "state": "online", "reason": null, "recovering": false,
        "total_bytes": entry["total_bytes"], "free_bytes": entry["free_bytes"], "replicas": replicas,
        "scrub": entry["scrub"],
    });
    assert_eq!(entry, expected);

    let reason = fail_a_read(&rig);
    volume.fill();
    rig.larch.wait_dir_state(&small, "full");
    let [offline, online, full] = [&sick, &well, &small].map(|dir| listed(&rig.larch, dir));
    assert_eq!(
        [&offline["state"], &online["state"], &full["state"]],
        ["offline", "online", "full"]
    );
    assert!(reason.contains(EIO) && offline["reason"] == reason, "{offline}");
    assert!(
        offline["total_bytes"].is_null() && offline["replicas"][0]["topic"] == SICK,
        "{offline}"
    );
    assert!(full["reason"].is_string() && full["total_bytes"] == 32 << 20, "{full}");
    assert!(full["free_bytes"].as_u64().unwrap() < 2 << 20, "{full}");

    let table = admin(&rig.larch, "dir list --broker 1", None).run().success().text();
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["BROKER", "PATH", "STATE", "SIZE", "FREE", "REPLICAS", "HELD", "REASON"]);
    assert_eq!(rows[1][..7], ["1", sick.to_str().unwrap(), "offline", "-", "-", "1", "-"]);
    assert_eq!(rows[3][2..5], ["full", "32.0", "MiB"]);
    assert!(rows.len() == 4 && table.contains(&reason), "{table}");
    admin(&rig.larch, "dir damage", None).run().success().complains(&["offline, and is left out"]);
}

#[test]
fn kafka_log_dirs_shows_the_directories_and_which_is_offline() {
    let rig = Rig::setup().filled();
    append(&rig.larch, WELL, 0..BATCH);
    fail_a_read(&rig);
    let mut tool = java_tool("org.apache.kafka.tools.LogDirsCommand");
    tool.args(["--describe", "--bootstrap-server", &rig.larch.address(Transport::Plain)]);
    let text = tool.run().success().text();
    let answer: Value = serde_json::from_str(text.lines().last().unwrap()).unwrap();
    let dirs = answer["brokers"][0]["logDirs"].as_array().unwrap();
    let [sick, well] = [rig.sick_dir(), rig.well_dir()]
        .map(|path| dirs.iter().find(|it| it["logDir"] == json!(path)).expect(&text));

    assert!(sick["error"].as_str().unwrap().contains("KafkaStorageException"), "{sick}");
    let size = rig.larch.segments(WELL, 0)[0].metadata().unwrap().len();
    let replica = json!({"partition": "well-0", "size": size, "offsetLag": 0, "isFuture": false});
    assert_eq!((&well["error"], &well["partitions"]), (&Value::Null, &json!([replica])));
}

#[test]
fn offline_syncs_first_and_outlasts_restarts_and_revive_after_until_online() {
    let setup = Rig::setup().config(("larch.durability", "page-cache"));
    let mut rig = setup.revive_after(Duration::from_millis(100)).filled();
    let (sick, well) = (rig.sick_dir(), rig.well_dir());
    // The other directory fails and comes back unaided, which shows that the wait has run out.
    let outlast_a_revival = |rig: &Rig| {
        let hidden = well.with_extension("hidden");
        fs::rename(&well, &hidden).unwrap();
        rig.larch.wait_dir_state(&well, "offline");
        fs::rename(&hidden, &well).unwrap();
        rig.larch.wait_dir_state(&well, "online");
        let entry = listed(&rig.larch, &sick);
        assert!(entry["state"] == "offline" && entry["recovering"] == false, "{entry}");
        assert!(entry["reason"].as_str().unwrap().contains("operator"), "{entry}");
        let refusal = fetch(&rig.larch, Transport::Plain, SICK, 0);
        assert!(matches!(refusal, Err(Refused::Code(code)) if code.is_retriable()), "{refusal:?}");
    };

    assert_eq!(json_of(&mut admin(&rig.larch, "dir offline --wait", &*sick))["state"], "offline");
    rig.disk.cut_power();
    rig.disk.clear_all();
    outlast_a_revival(&rig);
    rig.larch.kill();
    rig.larch.restart();
    outlast_a_revival(&rig);
    assert_eq!(rig.metric("failures_total"), 0);

    assert_eq!(json_of(&mut admin(&rig.larch, "dir online", &*sick))["state"], "online");
    assert_serves(&rig.larch, SICK, 0..RECORDS);
    rig.larch.restart();
    assert_eq!(rig.state(), "online");
}

#[test]
fn online_fails_with_the_reason_while_the_disk_is_bad_and_waits_while_it_recovers() {
    let rig = Rig::setup().filled();
    let (larch, sick) = (&rig.larch, rig.sick_dir());
    fail_a_read(&rig);
    let bad = rig.disk.inject(Fault::eio(&[Op::Write], "*"));
    for words in ["dir online", "dir online --wait"] {
        admin(larch, words, &*sick).run().exited(1).complains(&["is offline", EIO]);
    }
    rig.disk.clear(bad);

    let slow = rig.disk.inject(Fault::hang(&[Op::Write], "*"));
    let mut waiting = Process::spawn(&mut admin(larch, "dir online --wait", &*sick));
    rig.disk.wait_hit(slow);
    admin(larch, "dir online", &*sick).run().success().complains(&["still recovering"]);
    assert_eq!(waiting.status(), None);
    rig.disk.clear(slow);
    waiting.wait().success().complains(&["is online"]);
    assert!(fetch(larch, Transport::Plain, SICK, 0).is_ok());
}

#[test]
fn drain_empties_a_directory_under_load_and_keeps_new_replicas_away_across_a_restart() {
    let mut rig = Rig::setup().topic("second").topic("third").filled();
    let (sick, well) = (rig.sick_dir(), rig.well_dir());
    append(&rig.larch, "second", 0..RECORDS);
    let end = Writer::new(&rig.larch, SICK, false).during(&rig.larch, SICK, || {
        let entry = json_of(&mut admin(&rig.larch, "dir drain --wait", &*sick));
        assert_eq!((&entry["state"], &entry["replicas"]), (&json!("draining"), &json!([])));
    });
    for (topic, end) in [(SICK, end), ("second", RECORDS), ("third", 0)] {
        wait_only_in(&rig.larch, topic, &well);
        assert_serves(&rig.larch, topic, 0..end);
    }
    rig.larch.assert_no_errors();

    for topic in ["before", "after"] {
        rig.larch.connect().create_topic(topic, 4, &[]);
        assert_eq!(rig.disk.count(&[Op::Create], &format!("{topic}*")).calls, 0);
        assert_eq!((rig.state(), replica_count(&rig.larch, &sick)), ("draining", 0));
        moving(&rig.larch, SICK, &sick).run().exited(1).complains(&["is draining"]);
        rig.larch.restart();
    }
    rig.bring_online();
    rig.larch.connect().create_topic("later", 4, &[]);
    assert!(rig.disk.count(&[Op::Create], "later*").calls > 0);
}

#[test]
fn a_drain_without_room_fails_its_wait_and_goes_on_once_there_is_some() {
    let (volume, own) = (Volume::of_mib(32), Volume::of_mib(64));
    let (source, target) = (own.path().join("logs"), volume.path().join("logs"));
    let filler = volume.path().join("filler");
    fs::write(&filler, vec![0; 24 << 20]).unwrap();
    let larch = patient_broker().log_dirs([&source, &target]).start();
    larch.connect().create_topic(SICK, 1, &[]);
    append(&larch, SICK, 0..RECORDS);

    let stalled = admin(&larch, "dir drain --wait", &*source).run();
    stalled.exited(1).complains(&["stopped with 1 replica left", "has room"]);
    fs::remove_file(filler).unwrap();
    wait_only_in(&larch, SICK, &target);
    assert_serves(&larch, SICK, 0..RECORDS);
}

#[test]
fn online_or_a_failure_ends_a_drain_and_fails_its_wait() {
    let rig = Rig::setup().filled();
    let (larch, sick) = (&rig.larch, rig.sick_dir());
    let hold = hold_source(&rig);
    let mut drain = Process::spawn(&mut admin(larch, "dir drain --wait", &*sick));
    rig.disk.wait_hit(hold);
    rig.bring_online();
    drain.wait().exited(1).complains(&["the drain has stopped", "is online"]);
    rig.disk.clear(hold);
    wait_only_in(larch, SICK, &sick);

    rig.disk.inject(Fault::eio(&[Op::Read], SEGMENTS));
    admin(larch, "dir drain --wait", &*sick).run().exited(1).complains(&["is offline", EIO]);
}

#[test]
fn forget_shows_the_loss_asks_first_and_starts_the_replicas_again_elsewhere() {
    let mut rig = Rig::setup().topic("second").filled();
    let (sick, well) = (rig.sick_dir(), rig.well_dir());
    append(&rig.larch, WELL, 0..BATCH);
    fail_a_read(&rig);
    let before = contents_of(&rig.disk.backing(""));

    let mut forget = admin(&rig.larch, "dir forget --wait", &*sick);
    forget.run().exited(2).complains(&["2 replicas: second:0, sick:0", "--yes"]);
    assert!(run_on_terminal(&forget, "n\n").exited(1).text().contains("nothing has changed"));
    assert_eq!(replica_count(&rig.larch, &sick), 2);
    let said = run_on_terminal(&forget, "y\n").success().text();
    assert!(said.contains("Go ahead?") && said.contains("out of log_dirs"), "{said}");

    assert_eq!((listing(&rig.larch).len(), replica_count(&rig.larch, &well)), (1, 3));
    append(&rig.larch, SICK, 0..BATCH);
    assert!(contents_of(&rig.disk.backing("")) == before, "the forgotten disk was written to");
    rig.larch.reconfigure(|setup| setup.log_dirs([&well]));
    rig.larch.restart();
    assert_eq!(listing(&rig.larch).len(), 1);
    assert_serves(&rig.larch, SICK, 0..BATCH);
    assert_serves(&rig.larch, WELL, 0..BATCH);
}

#[test]
fn online_new_takes_in_an_empty_mount_point_and_refuses_the_old_disk() {
    let mut larch = patient_broker().log_dirs(["point"]).prepare();
    let [point, disk] = ["point", "disk"].map(|name| larch.dir().join(name));
    [&point, &disk].into_iter().try_for_each(fs::create_dir).unwrap();
    let mounted = bind(&disk, &point);
    larch.restart();
    larch.connect().create_topic(SICK, 1, &[]);
    append(&larch, SICK, 0..RECORDS);

    admin(&larch, "dir offline", &*point).run().success();
    admin(&larch, "dir online --new --yes", &*point).run().exited(1).complains(&["its old disk"]);
    assert_serves(&larch, SICK, 0..RECORDS);

    admin(&larch, "dir offline", &*point).run().success();
    drop(mounted);
    admin(&larch, "dir online", &*point).run().exited(1).complains(&["identity", "--new"]);
    admin(&larch, "dir online --new", &*point).run().exited(2).complains(&["sick:0", "--yes"]);
    assert_eq!(fs::read_dir(&point).unwrap().count(), 0);

    let taken_in = admin(&larch, "dir online --new --yes --wait", &*point).run();
    taken_in.success().complains(&["1 replica: sick:0", "is online"]);
    append(&larch, SICK, 0..BATCH);
    larch.restart();
    assert_eq!(listed(&larch, &point)["state"], "online");
    assert_serves(&larch, SICK, 0..BATCH);
}

#[test]
fn sighup_adds_a_directory_that_takes_moves_and_new_replicas() {
    let mut larch = patient_broker().log_dirs(["a"]).start();
    let added = larch.dir().join("b");
    larch.connect().create_topic(SICK, 1, &[]);
    append(&larch, SICK, 0..RECORDS);
    larch.reconfigure(|setup| setup.log_dirs(["a", "b"]));
    larch.signal(Signal::SIGHUP);
    larch.wait_dir_state(&added, "online");

    // A relative path is the user's, however it is spelled.
    moving(&larch, SICK, "../b/".as_ref()).current_dir(larch.metadata_dir()).run().success();
    wait_only_in(&larch, SICK, &added);
    larch.connect().create_topic("spread", 4, &[]);
    assert!(replica_count(&larch, &added) > 1);
    larch.restart();
    assert_serves(&larch, SICK, 0..RECORDS);
}

#[test]
fn each_refusal_names_its_cause_has_its_exit_code_and_changes_nothing() {
    let mut larch = patient_broker().log_dirs(["a", "b"]).start();
    larch.connect().create_topic("t", 1, &[]);
    append(&larch, "t", 0..RECORDS);
    let check = |larch: &Larch, rows: &[(&str, i32, &str)]| {
        for &(words, code, phrase) in rows {
            let output = admin(larch, words, None).current_dir(larch.dir()).run();
            assert_eq!(output.exited(code).complains(&[phrase]).text(), "");
        }
    };
    check(
        &larch,
        &[
            ("dir move t:0 --to a --wait", 0, "t:0 is in"),
            ("dir move t --to b", 2, "TOPIC:PARTITION"),
            ("dir move t:0", 2, "--to"),
            ("dir move t:1 --to b", 1, "has no partition 1"),
            ("dir move u:0 --to b", 1, "has no topic"),
            ("dir move t:0 --to c", 1, "has no log directory"),
            ("dir move t:0 --to b --broker 2", 1, "no live broker 2; name one of 1"),
            ("dir cancel u:0", 1, "has no topic"),
            ("dir list --broker 2", 1, "no live broker 2"),
            ("dir damage --broker one", 2, "not a broker's id"),
            ("dir offline", 2, "<DIR>"),
            ("dir offline c", 1, "has no log directory"),
            ("dir online c", 1, "has no log directory"),
            ("dir drain c", 1, "has no log directory"),
            ("dir scrub c", 1, "has no log directory"),
            ("dir forget c --yes", 1, "has no log directory"),
            ("dir online a --yes", 2, "--new"),
            ("dir online a --new --yes", 1, "only an offline directory"),
            ("dir forget a --yes", 1, "only an offline directory"),
            ("partition elect t:1", 1, "has no partition 1"),
            ("partition elect u:0", 1, "has no topic"),
            ("partition elect t:0 --leader 2", 1, "broker 2 has no replica"),
            ("partition elect t:0 --leader 1", 0, "broker 1 leads t:0"),
            ("dir offline b", 0, "is offline"),
            ("dir move t:0 --to b", 1, "b is offline"),
            ("dir drain b", 1, "nothing can be read"),
            ("dir drain a", 1, "no other directory that is online"),
            ("dir online b --wait", 0, "is online"),
            ("dir offline a", 0, "is offline"),
            ("dir move t:0 --to b", 1, "the replica is offline"),
            ("partition elect t:0", 1, "is offline"),
            ("dir online a --wait", 0, "is online"),
        ],
    );

    // The program checks these two itself, before it asks. The broker must too.
    let home = larch.dir().join("a");
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let config = ClientConfig::new(&larch.address(Transport::Plain));
        let (admin, path) =
            (Client::connect(config).await.unwrap().admin(), home.to_str().unwrap());
        let broker = NodeId(1);
        for outcome in [admin.forget_dir(broker, path).await, admin.replace_dir(broker, path).await]
        {
            assert_eq!(outcome.unwrap_err().code(), Some(ErrorCode::INVALID_REQUEST));
        }
    });
    wait_only_in(&larch, "t", &home);
    assert_serves(&larch, "t", 0..RECORDS);

    larch.stop();
    larch.admin(&["dir", "list", "--timeout", "200ms"]).exited(3).complains(&["cannot connect"]);
}

/// Sets the bytes per second at which Apache Kafka copies between its directories.
fn throttle(kafka: &Kafka, rate: &str) {
    let name = "replica.alter.log.dirs.io.max.bytes.per.second".into();
    let configs = vec![message!(AlterableConfig { name, value: Some(rate.into()) })];
    let broker =
        message!(AlterConfigsResource { resource_type: 4, resource_name: "1".into(), configs });
    let request = message!(IncrementalAlterConfigsRequest { resources: vec![broker] });
    assert_eq!(kafka.connect().call(&request, 1).responses[0].error_code, 0);
}

#[test]
fn list_move_and_cancel_work_against_apache_kafka_and_the_rest_say_that_it_is_not_larch() {
    let folder = tempfile::tempdir().unwrap();
    let dirs = ["a", "b"].map(|name| folder.path().join(name));
    let log_dirs = format!("{},{}", dirs[0].display(), dirs[1].display());
    let kafka = Kafka::builder().property("log.dirs", &log_dirs).start();
    throttle(&kafka, "1000");
    let mut connection = kafka.connect();
    connection.create_topic("t", 1, &[]);
    for first in (0..RECORDS).step_by(BATCH as usize) {
        assert_eq!(connection.produce("t", 0, batch_for(first..first + BATCH)), Ok(first));
    }
    let (home, entry) = replica(&kafka, "t");
    let away = dirs.iter().find(|dir| **dir != home).unwrap();
    let segment = home.join(format!("t-0/{:020}.log", 0));
    assert_eq!(entry["bytes"], segment.metadata().unwrap().len());
    let entry = listed(&kafka, away);
    assert!(entry["state"] == "online" && entry["free_bytes"].as_u64() > Some(0), "{entry}");

    let mut command = Process::spawn(&mut moving(&kafka, "t", away));
    let entry = wait_for("progress", || {
        Some(replica(&kafka, "t").1).filter(|it| it["moved_bytes"].as_u64() > Some(0))
    });
    assert_eq!(entry["moving_to"], json!(away));
    admin(&kafka, "dir cancel", None).run().success().complains(&["cancelled 1 move"]);
    command.wait().exited(1).complains(&["cancelled"]);
    wait_until("the move to go", || replica(&kafka, "t").1["moving_to"].is_null());
    assert_eq!(replica(&kafka, "t").0, home);

    throttle(&kafka, "1000000000");
    moving(&kafka, "t", away).run().success();
    assert_eq!(&replica(&kafka, "t").0, away);
    assert_eq!(connection.read_values("t", 0), (0..RECORDS).map(value).collect::<Vec<_>>());

    for words in ["online", "online --new --yes", "offline", "drain", "scrub", "forget --yes"] {
        admin(&kafka, &format!("dir {words}"), &*home).run().exited(1).complains(&["not Larch"]);
    }
    for words in ["dir damage", "partition discard t:0 --offsets 0-9 --yes", "cluster drain 1"] {
        admin(&kafka, words, None).run().exited(1).complains(&["not Larch"]);
    }
}
