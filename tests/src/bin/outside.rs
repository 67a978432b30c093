//! Runs other projects' own tests on three nodes of Larch or of Apache Kafka.

use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

use larch_tests::librdkafka::{self, PARTITIONS};
use larch_tests::locate::{checkout, peer};
use larch_tests::{Broker, Cluster, Kafka, Output, Process, Transport, UNHURRIED, wait_within};
use nix::sys::signal::Signal;

const USAGE: &str = "usage: tests/outside [--kafka] [--acls] [--kip-848] [--jobs N] [NAME...]

  --kafka    run on Apache Kafka, not on Larch
  --acls     turn ACLs on, with every client a super user
  --kip-848  have librdkafka's consumers speak the consumer protocol, not the classic one
  --jobs N   run this many at once (default: 6)
  NAME       only the tests whose names begin so: 0030, 0081/List, TestGroupETL

Each test's output is kept in target/outside.";

const TIME_LIMIT: Duration = Duration::from_secs(20 * 60);
/// Apache Kafka's default. Some tests expect two members to share a group's first generation.
const REBALANCE_DELAY_MS: u32 = 3000;
const ANYONE: &str = "User:ANONYMOUS";
const FRANZ_GO: [&str; 2] = ["TestGroupETL", "TestTxnEtl"];
/// A tenth of their own default, since the brokers are a debug build.
const FRANZ_GO_RECORDS: &str = "50000";

#[derive(Clone, Copy)]
enum Test {
    Librdkafka(librdkafka::Test),
    FranzGo(&'static str),
}

struct Options {
    kafka: bool,
    acls: bool,
    kip_848: bool,
    jobs: usize,
    tests: Vec<Test>,
}

fn main() -> ExitCode {
    let options = match Options::parse(std::env::args().skip(1)) {
        Ok(options) => options,
        Err(complaint) => {
            eprintln!("{complaint}");
            return ExitCode::from(2);
        }
    };
    let logs =
        checkout().join("target/outside").join(if options.kafka { "kafka" } else { "larch" });
    fs::create_dir_all(&logs).unwrap();
    let failed = if options.kafka {
        let nodes = three_kafka_nodes(options.acls);
        let addresses = Vec::from_iter(nodes.iter().map(|node| node.address(Transport::Plain)));
        options.run_all(&addresses.join(","), &logs)
    } else {
        let partitions = format!("topics.partitions = {PARTITIONS}");
        let delay = format!("groups.initial_rebalance_delay = '{REBALANCE_DELAY_MS}ms'");
        let acls = format!("security = {{ acls = {}, super_users = ['{ANYONE}'] }}", options.acls);
        let cluster =
            Cluster::builder(3).toml(UNHURRIED).toml(&partitions).toml(&delay).toml(&acls).start();
        let failed = options.run_all(&cluster.bootstrap(Transport::Plain), &logs);
        for id in cluster.ids() {
            fs::write(logs.join(format!("node-{id}.log")), cluster[id].log()).unwrap();
        }
        failed
    };
    if !failed.is_empty() {
        println!("\nfailed: {}\ntheir output is in {}", failed.join(" "), logs.display());
    }
    println!("{} passed, {} failed", options.tests.len() - failed.len(), failed.len());
    ExitCode::from(u8::from(!failed.is_empty()))
}

fn three_kafka_nodes(acls: bool) -> Vec<Kafka> {
    let authorizer =
        if acls { "org.apache.kafka.metadata.authorizer.StandardAuthorizer" } else { "" };
    let mut nodes = Kafka::builder()
        .property("authorizer.class.name", authorizer)
        .property("super.users", ANYONE)
        .property("num.partitions", &PARTITIONS.to_string())
        .property("default.replication.factor", "3")
        .property("offsets.topic.replication.factor", "3")
        .property("transaction.state.log.replication.factor", "3")
        .property("transaction.state.log.min.isr", "2")
        .property("group.initial.rebalance.delay.ms", &REBALANCE_DELAY_MS.to_string())
        .prepare_cluster(3);
    nodes.iter_mut().for_each(Kafka::launch);
    nodes.iter_mut().for_each(Kafka::wait_ready);
    nodes
}

impl Options {
    fn parse(mut args: impl Iterator<Item = String>) -> Result<Options, String> {
        let librdkafka = librdkafka::Test::all().into_iter().map(Test::Librdkafka);
        let all = Vec::from_iter(librdkafka.chain(FRANZ_GO.map(Test::FranzGo)));
        let mut options =
            Options { kafka: false, acls: false, kip_848: false, jobs: 6, tests: Vec::new() };
        let mut names = Vec::new();
        while let Some(arg) = args.next() {
            match arg.as_str() {
                "--kafka" => options.kafka = true,
                "--acls" => options.acls = true,
                "--kip-848" => options.kip_848 = true,
                "--jobs" => {
                    let jobs = args.next().and_then(|count| count.parse().ok());
                    options.jobs = jobs.filter(|&jobs| jobs > 0).ok_or(USAGE)?;
                }
                flag if flag.starts_with('-') => return Err(USAGE.into()),
                name if all.iter().any(|test| test.name().starts_with(name)) => names.push(arg),
                name => return Err(format!("{name} is not among the tests that may run")),
            }
        }
        let named = |test: &Test| names.iter().any(|name| test.name().starts_with(name));
        options.tests = all.into_iter().filter(|test| names.is_empty() || named(test)).collect();
        let classic_only = |test: &mut Test| {
            options.kip_848 && matches!(test, Test::Librdkafka(it) if it.is_classic_only())
        };
        for test in options.tests.extract_if(.., classic_only) {
            println!("left out {}, which is only for the classic protocol", test.name());
        }
        Ok(options)
    }

    /// Returns the names of those that failed.
    fn run_all(&self, bootstrap: &str, logs: &Path) -> Vec<String> {
        let (alone, together): (Vec<Test>, _) = self.tests.iter().partition(|it| it.runs_alone());
        let failed = Mutex::new(Vec::new());
        for (tests, jobs) in [(together, self.jobs), (alone, 1)] {
            let queue = Mutex::new(tests.into_iter());
            let take = || queue.lock().unwrap().next();
            thread::scope(|scope| {
                for _ in 0..jobs {
                    scope.spawn(|| {
                        while let Some(test) = take() {
                            if !self.run(test, bootstrap, logs) {
                                failed.lock().unwrap().push(test.name());
                            }
                        }
                    });
                }
            });
        }
        failed.into_inner().unwrap()
    }

    fn run(&self, test: Test, bootstrap: &str, logs: &Path) -> bool {
        let (dir, started) = (tempfile::tempdir().unwrap(), Instant::now());
        let mut process = Process::spawn(&mut self.command(test, bootstrap, dir.path()));
        if wait_within(TIME_LIMIT, || process.status()).is_none() {
            process.signal(Signal::SIGKILL);
        }
        let (output, name) = (process.wait(), test.name());
        let log = logs.join(name.replace('/', "-") + ".log");
        fs::write(log, [output.stderr.as_bytes(), &output.stdout].concat()).unwrap();
        let passed = test.passed(&output);
        let verdict = if passed { "passed" } else { "FAILED" };
        println!("{verdict} {name} ({} s)", started.elapsed().as_secs());
        passed
    }

    fn command(&self, test: Test, bootstrap: &str, dir: &Path) -> Command {
        match test {
            Test::Librdkafka(test) => {
                let mut runner = test.command(bootstrap, dir);
                runner.envs(self.kip_848.then_some(("TEST_CONSUMER_GROUP_PROTOCOL", "consumer")));
                // Some expect a refusal of whatever is newer than the version that they are told.
                runner.envs(self.kafka.then_some(("TEST_KAFKA_VERSION", "4.4.0")));
                runner
            }
            Test::FranzGo(name) => {
                let mut runner = Command::new(peer("franz-go/kgo.test"));
                runner.args(["-test.v", "-test.run", &format!("^{name}$")]).current_dir(dir);
                runner.env_clear().env("KGO_SEEDS", bootstrap).env("KGO_TEST_RF", "3");
                runner.env("KGO_TEST_RECORDS", FRANZ_GO_RECORDS);
                runner
            }
        }
    }
}

impl Test {
    fn name(self) -> String {
        match self {
            Test::Librdkafka(test) => test.to_string(),
            Test::FranzGo(name) => name.into(),
        }
    }

    /// librdkafka's mostly wait, and some assert how long. franz-go's take every core.
    fn runs_alone(self) -> bool {
        match self {
            Test::Librdkafka(test) => test.measures_latency(),
            Test::FranzGo(_) => true,
        }
    }

    fn passed(self, output: &Output) -> bool {
        match self {
            Test::Librdkafka(test) => test.passed(output),
            // They skip their cases for KIP-848 where the brokers lack that, and their last checks
            // after a commit that was refused as stale.
            Test::FranzGo(name) => {
                let report = output.text();
                output.status.success()
                    && report.contains(&format!("--- PASS: {name} "))
                    && !report.contains("--- SKIP")
                    && !report.contains("skipping validation")
            }
        }
    }
}
