//! librdkafka's own integration tests.
//!
//! Invariant: only the numbers listed here run. Others in that suite dial hosts that are not ours,
//! so read a test before adding it.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::{fmt, fs};

use crate::Output;
use crate::locate::peer;

/// What the tests assume of a topic that they create by using it.
pub const PARTITIONS: u32 = 4;

const PRODUCE_AND_FETCH: &[u16] = &[1, 2, 3, 5, 7, 8, 12, 13, 21, 35, 54, 57, 63, 65, 110, 123];
const GROUPS_AND_OFFSETS: &[u16] = &[
    14, 15, 17, 18, 20, 22, 26, 29, 30, 31, 33, 34, 36, 38, 40, 41, 42, 48, 50, 51, 53, 56, 59, 60,
    67, 70, 73, 82, 83, 84, 85, 86, 89, 91, 93, 99, 102, 113, 114, 118, 122, 125, 127, 130, 132,
    140,
];
const ADMIN_AND_IDEMPOTENCE: &[u16] = &[11, 44, 69, 112, 90];
const TRANSACTIONS: &[u16] = &[55, 61, 103, 129, 137];

/// This test has a part for each admin call, and stops at the first that fails.
const ADMIN_CALLS: u16 = 81;
const ADMIN_PARTS: &[&str] = &[
    "unclean_destroy",
    "CreateTopics",
    "DeleteTopics",
    "CreatePartitions",
    "CreateAcls",
    "DescribeAcls",
    "DeleteAcls",
    "AlterConfigs",
    "IncrementalAlterConfigs",
    "DescribeConfigs",
    "DescribeConfigs_groups",
    "DeleteRecords",
    "ListConsumerGroups",
    "DescribeConsumerGroups",
    "DescribeTopics",
    "DescribeCluster",
    "DeleteGroups",
    "DeleteConsumerGroupOffsets",
    "ListOffsets",
    "AlterConsumerGroupOffsets",
    "ListConsumerGroupOffsets",
    "UserScramCredentials",
];

/// Quick mode would skip all or part of these, and still count most of them as passed.
const NEVER_QUICK: &[u16] = &[18, 22, 26, 50, 55, 61, 82, 89, 102, 103, 113, 122, 127, 132, 137];

/// A test that may run, or one part of it. It shows as `0012` or `0081/ListOffsets`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    number: u16,
    part: Option<&'static str>,
}

impl Test {
    /// The tests that need no group.
    pub fn produce_and_fetch() -> Vec<Test> {
        PRODUCE_AND_FETCH.iter().map(|&number| Test { number, part: None }).collect()
    }

    /// Every test that may run, the long ones first.
    pub fn all() -> Vec<Test> {
        let whole =
            [PRODUCE_AND_FETCH, GROUPS_AND_OFFSETS, ADMIN_AND_IDEMPOTENCE, TRANSACTIONS].concat();
        let parts = ADMIN_PARTS.iter().map(|&part| Test { number: ADMIN_CALLS, part: Some(part) });
        let whole = whole.into_iter().map(|number| Test { number, part: None });
        let mut all = Vec::from_iter(whole.chain(parts));
        all.sort_by_key(|test| test.is_quick());
        all
    }

    /// The runner's command line, for the brokers at `bootstrap`. It gets the empty folder `dir`.
    pub fn command(self, bootstrap: &str, dir: &Path) -> Command {
        let config = dir.join("test.conf");
        // The runner's own time limits assume a machine that does nothing else.
        fs::write(&config, format!("bootstrap.servers={bootstrap}\ntest.timeout.multiplier=3\n"))
            .unwrap();
        // The test of statistics reads their schema from `../src`.
        symlink(peer("librdkafka/src"), dir.join("src")).unwrap();
        fs::create_dir(dir.join("tests")).unwrap();
        let libraries = [peer("librdkafka/src"), peer("librdkafka/src-cpp")];
        let mut runner = Command::new(peer("librdkafka/tests/test-runner"));
        runner
            // One test at a time, leaving out those that need no broker or a proxy.
            .args(["-p1", "-L", "-E"])
            .args(self.is_quick().then_some("-Q"))
            .current_dir(dir.join("tests"))
            .env_clear()
            .env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap())
            .env("RDKAFKA_TEST_CONF", config)
            .env("TEST_KAFKA_VERSION", "3.9.0")
            .env("TESTS", format!("{:04}", self.number))
            // 0001 wants a client's whole life to take under a second. This makes that a warning.
            .envs((self.number == 1).then_some(("CI", "1")))
            .envs(self.function().map(|name| ("SUBTESTS", name)));
        runner
    }

    /// Whether it ran and passed. The runner also exits with 0 when it has run nothing.
    pub fn passed(self, output: &Output) -> bool {
        let (summary, name) = (output.text(), format!(" {:04}_", self.number));
        let part_passed = |function: String| {
            output.stderr.lines().any(|it| it.contains(&function) && it.contains(": PASS"))
        };
        output.status.success()
            && summary.lines().any(|row| row.contains(&name) && row.contains("PASSED"))
            && self.function().is_none_or(part_passed)
    }

    /// Whether the runner skips it when its consumers speak the consumer protocol (KIP-848).
    pub fn is_classic_only(self) -> bool {
        matches!(self.number, 84 | 132) || self.part == Some("DescribeConsumerGroups")
    }

    /// Whether it measures milliseconds, so that nothing may run beside it.
    pub fn measures_latency(self) -> bool {
        self.number == 55
    }

    fn is_quick(self) -> bool {
        !NEVER_QUICK.contains(&self.number)
    }

    fn function(self) -> Option<String> {
        self.part.map(|part| format!("do_test_{part}:"))
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04}", self.number)?;
        self.part.map_or(Ok(()), |part| write!(f, "/{part}"))
    }
}
