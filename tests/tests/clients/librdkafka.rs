//! librdkafka's own integration tests, against Larch.
//!
//! Invariant: only the numbers listed here run. Others in that suite dial hosts that are not ours,
//! so read a test before adding it.

use std::fs;
use std::path::Path;
use std::process::Command;

use larch_tests::locate::peer;
use larch_tests::{Broker, Larch, Run, Transport};

use crate::support::three_nodes;

/// What the tests assume of a topic that they create by using it. 0054 writes records dated 1970,
/// which retention would remove under it.
const TOPICS: &str = "topics.partitions = 4\ntopics.defaults = { 'retention.ms' = -1 }";

/// Each has one row in the runner's summary.
const PRODUCE_AND_FETCH: &[&str] = &[
    "0001", "0002", "0003", "0005", "0007", "0008", "0012", "0013", "0021", "0035", "0054", "0057",
    "0063", "0065", "0110", "0123",
];

#[test]
fn the_produce_and_fetch_tests_pass() {
    produce_and_fetch(&Larch::builder().toml(TOPICS).start());
}

#[test]
fn the_produce_and_fetch_tests_pass_on_three_nodes() {
    produce_and_fetch(&three_nodes().toml(TOPICS).start());
}

fn produce_and_fetch(larch: &dyn Broker) {
    let dir = tempfile::tempdir().unwrap();
    let config = dir.path().join("test.conf");
    // The runner's own time limits assume a machine that does nothing else.
    let address = larch.bootstrap(Transport::Plain);
    fs::write(&config, format!("bootstrap.servers={address}\ntest.timeout.multiplier=3\n"))
        .unwrap();

    // They spend most of their time waiting, so they run side by side.
    let failed: Vec<_> = std::thread::scope(|scope| {
        let config = &config;
        let runs = PRODUCE_AND_FETCH
            .iter()
            .map(|number| (number, scope.spawn(move || run(number, config))));
        Vec::from_iter(runs)
            .into_iter()
            .filter_map(|(number, run)| run.join().is_err().then_some(number))
            .collect()
    });
    assert!(failed.is_empty(), "failed: {failed:?}");
}

fn run(number: &str, config: &Path) {
    let libraries = [peer("librdkafka/src"), peer("librdkafka/src-cpp")];
    let output = Command::new(peer("librdkafka/tests/test-runner"))
        // One test at a time, in quick mode, leaving out those that need no broker or a proxy.
        .args(["-p1", "-Q", "-L", "-E"])
        .current_dir(config.parent().unwrap())
        .env_clear()
        .env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap())
        .env("RDKAFKA_TEST_CONF", config)
        .env("TEST_KAFKA_VERSION", "3.9.0")
        .env("TESTS", number)
        // 0001 wants a client's whole life to take under a second. This makes that a warning.
        .envs((number == "0001").then_some(("CI", "1")))
        .run()
        .success();
    // The runner also exits with 0 when it has run nothing.
    let summary = output.text();
    let passed = summary
        .lines()
        .filter(|row| row.contains(&format!(" {number}_")) && row.contains("PASSED"));
    assert_eq!(passed.inspect(|row| println!("{row}")).count(), 1, "{summary}");
}
