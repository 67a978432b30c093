//! librdkafka's own integration tests, against Larch.
//!
//! Invariant: only the numbers listed here run. Others in that suite dial hosts that are not ours,
//! so read a test before adding it.

use std::fs;
use std::path::Path;
use std::process::Command;

use larch_tests::locate::peer;
use larch_tests::{Broker, Larch, Run, Transport};

/// Each has one row in the runner's summary.
const PRODUCE_AND_FETCH: &[&str] = &[
    "0001", "0002", "0003", "0005", "0007", "0008", "0012", "0013", "0021", "0035", "0054", "0057",
    "0063", "0065", "0110", "0123",
];

#[test]
fn the_produce_and_fetch_tests_pass() {
    let larch = Larch::builder().toml("topics.partitions = 4").start();
    let config = larch.dir().join("test.conf");
    // The runner's own time limits assume a machine that does nothing else.
    let address = larch.address(Transport::Plain);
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
        .run()
        .success();
    // The runner also exits with 0 when it has run nothing.
    let summary = output.text();
    let passed = summary
        .lines()
        .filter(|row| row.contains(&format!(" {number}_")) && row.contains("PASSED"));
    assert_eq!(passed.inspect(|row| println!("{row}")).count(), 1, "{summary}");
}
