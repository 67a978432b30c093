//! What an acknowledgement promises under each durability, and what a restart finds.

use std::fs::{self, OpenOptions};
use std::io::Write;

use larch_protocol::ErrorCode;
use larch_tests::raw::{batch, request};
use larch_tests::{Broker, Larch, LarchBuilder};

use crate::support::*;

const WRITES: usize = 100;
const PAGE_CACHE: &str = r#"storage.durability = "page-cache""#;

/// Writes batches one after another with `acks=all`. Going by the system calls, returns how many
/// were answered before as many had been synced, in the segment or in the journal.
fn answered_before_their_sync(setup: LarchBuilder, configs: &[(&str, &str)]) -> usize {
    let [mut socket, mut segment, mut journal] = [(); 3].map(|()| String::new());
    let calls = trace(setup, "/write|send|sync", |larch| {
        with_topic(larch, "t", configs);
        let mut producer = larch.connect();
        for _ in 0..WRITES {
            producer.produce("t", 0, batch(["a"])).unwrap();
        }
        socket = traced_socket(&producer);
        segment = larch.segments("t", 0)[0].display().to_string();
        journal = larch.log_dirs()[0].join("journal/0").display().to_string();
    });

    let (mut dirty, mut synced, mut answered, mut early) = (false, 0, 0, 0);
    let mut copied = false;
    for call in &calls {
        if call.contains(&socket) {
            answered += 1;
            early += usize::from(answered > synced);
        } else if call.contains(&segment) && !call.contains("sync(") {
            dirty = true;
        } else if call.contains(&journal) && !call.contains("sync(") {
            copied = dirty;
        } else if call.contains(&segment) || call.contains(&journal) && copied {
            synced += usize::from(dirty);
            (dirty, copied) = (false, false);
        }
    }
    assert_eq!(answered, WRITES);
    early
}

#[test]
fn by_default_an_answer_waits_for_its_sync() {
    assert_eq!(answered_before_their_sync(Larch::builder(), &[]), 0);
}

#[test]
fn under_page_cache_an_answer_does_not_wait_for_a_sync() {
    assert!(answered_before_their_sync(Larch::builder().toml(PAGE_CACHE), &[]) > WRITES / 2);
}

#[test]
fn a_topic_can_choose_the_other_durability() {
    let relaxed = [("larch.durability", "page-cache")];
    assert!(answered_before_their_sync(Larch::builder(), &relaxed) > WRITES / 2);
    let strict = [("larch.durability", "fsync")];
    assert_eq!(answered_before_their_sync(Larch::builder().toml(PAGE_CACHE), &strict), 0);
}

#[test]
fn a_topic_keeps_the_durability_that_it_was_created_with() {
    let mut larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[]);
    let reply = connection.call(&alter_config("t", "larch.durability", SET, Some("page-cache")), 1);
    assert_eq!(ErrorCode(reply.responses[0].error_code), ErrorCode::INVALID_CONFIG);

    larch.reconfigure(|setup| setup.toml(PAGE_CACHE));
    larch.restart();
    let mut connection = with_topic(&larch, "later", &[]);
    assert_eq!(config(&mut connection, "t", "larch.durability").0, "fsync");
    assert_eq!(config(&mut connection, "later", "larch.durability").0, "page-cache");
}

#[test]
fn a_stop_or_a_kill_loses_nothing_acknowledged_under_either_durability() {
    let mut larch = Larch::start();
    let topics = ["fsync", "page-cache"];
    for topic in topics {
        with_topic(&larch, topic, &[("larch.durability", topic), ("segment.bytes", "1024")]);
    }
    let mut values = Vec::new();
    for end in [Larch::kill, Larch::stop, Larch::kill, Larch::kill, Larch::stop] {
        let mut connection = larch.connect();
        for acks in [-1, 1].repeat(10) {
            values.push(values.len().to_string());
            for topic in topics {
                let mut request = request::produce(topic, [(0, batch(values.last()))]);
                request.acks = acks;
                assert_eq!(produced(&connection.call(&request, 11)).0, ErrorCode::NONE);
            }
        }
        end(&mut larch);
        larch.restart();
        for topic in topics {
            assert_eq!(larch.connect().read_values(topic, 0), values, "{topic}");
        }
    }
}

#[test]
fn a_torn_tail_is_cut_and_the_log_goes_on() {
    let mut larch = Larch::start();
    with_topic(&larch, "t", &[]).produce("t", 0, batch(["a", "b"])).unwrap();
    larch.kill();
    let mut segment = OpenOptions::new().append(true).open(&larch.segments("t", 0)[0]).unwrap();
    segment.write_all(&batch([[b'x'; 500]])[..200]).unwrap();

    larch.restart();
    assert_eq!(larch.connect().produce("t", 0, batch(["c"])), Ok(2));
    larch.restart();
    assert_eq!(larch.connect().read_values("t", 0), ["a", "b", "c"]);
}

#[test]
fn no_one_small_file_stops_a_start_or_loses_a_record() {
    let mut larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[("segment.bytes", "1024")]);
    let values = ["a", "b", "c"].map(|letter| letter.repeat(600));
    for value in &values {
        connection.produce("t", 0, batch([value])).unwrap();
    }
    larch.stop();

    let mut files =
        [larch.metadata_dir(), larch.log_dirs().remove(0)].map(|dir| files_under(&dir)).concat();
    files.retain(|file| !larch.segments("t", 0).contains(file));
    assert!(files.len() > 4, "{files:?}");
    for file in files {
        println!("emptying {file:?}");
        fs::write(file, []).unwrap();
        larch.restart();
        assert_eq!(larch.connect().read_values("t", 0), values);
        larch.stop();
    }
}
