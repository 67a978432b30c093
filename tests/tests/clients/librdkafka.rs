//! librdkafka's own produce and fetch tests, against Larch. `tests/outside` runs its others too.

use larch_tests::librdkafka::Test;
use larch_tests::{Broker, Larch, Run, Transport};

use crate::support::three_nodes;

/// What the tests assume of a topic that they create by using it. 0054 writes records dated 1970,
/// which retention would remove under it.
const TOPICS: &str = "topics.partitions = 4\ntopics.defaults = { 'retention.ms' = -1 }";

#[test]
fn the_produce_and_fetch_tests_pass() {
    produce_and_fetch(&Larch::builder().toml(TOPICS).start());
}

#[test]
fn the_produce_and_fetch_tests_pass_on_three_nodes() {
    produce_and_fetch(&three_nodes().toml(TOPICS).start());
}

fn produce_and_fetch(larch: &dyn Broker) {
    let bootstrap = &larch.bootstrap(Transport::Plain);
    // They spend most of their time waiting, so they run side by side.
    std::thread::scope(|scope| {
        for test in Test::produce_and_fetch() {
            scope.spawn(move || {
                let dir = tempfile::tempdir().unwrap();
                let output = test.command(bootstrap, dir.path()).run().success();
                assert!(test.passed(&output), "{test} did not run:\n{}", output.text());
            });
        }
    });
}
