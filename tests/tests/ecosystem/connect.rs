//! Two Kafka Connect workers carry a file's lines through a topic into another file.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use larch_tests::tools::kcat;
use larch_tests::{Broker, Cluster, Port, Run, Transport, http, java_peer};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::jvm::Jvm;

#[test]
fn a_source_and_a_sink_go_on_when_their_worker_stops() {
    carry_lines("disabled", Signal::SIGTERM);
}

#[test]
fn an_exactly_once_source_repeats_nothing_when_its_worker_is_killed() {
    carry_lines("enabled", Signal::SIGKILL);
}

/// The source's worker gets `signal` while it has lines to carry, and the other one takes over
/// with the configs and offsets that it finds in Larch.
fn carry_lines(exactly_once: &str, signal: Signal) {
    let (cluster, dir) = (Cluster::start(3), TempDir::new().unwrap());
    let [from, to] = ["from", "to"].map(|name| dir.path().join(name));
    let mut input = File::create(&from).unwrap();
    let mut write = |numbers| input.write_all(lines(numbers).as_bytes()).unwrap();
    let mut workers =
        Vec::from([(); 2].map(|()| Worker::start(&cluster, dir.path(), exactly_once)));
    workers.iter_mut().for_each(Worker::wait_healthy);

    let source = json!({
        "connector.class": "FileStreamSource",
        "file": from,
        "topic": "lines",
        "topic.creation.default.partitions": 1,
        "topic.creation.default.replication.factor": 3,
        "exactly.once.support": if exactly_once == "enabled" { "required" } else { "requested" },
    });
    workers[0].create("source", &source);
    write(0..1000);
    cluster.connect_to_leader("lines", 0);
    let sink = json!({ "connector.class": "FileStreamSink", "file": to, "topics": "lines" });
    workers[1].create("sink", &sink);
    workers[0].wait_carried(&to, 0..1000);

    let busy = workers[0].wait_running("source");
    let position = workers.iter().position(|it| it.port.address() == busy).expect(&busy);
    write(1000..20_000);
    workers[0].jvm.wait_for("more lines in the topic", || {
        let end = cluster.connect_to_leader("lines", 0).offsets("lines", 0).end;
        (end > 2000).then_some(()).ok_or(format!("it ends at {end}"))
    });
    workers.remove(position).jvm.end(signal);
    write(20_000..21_000);

    let survivor = &mut workers[0];
    survivor.wait_carried(&to, 0..21_000);
    for connector in ["source", "sink"] {
        assert_eq!(survivor.wait_running(connector), survivor.port.address());
    }
    let mut read = kcat(&cluster, Transport::Plain, "-C -t lines -e -q");
    let stored = read.args(["-X", "isolation.level=read_committed"]).run().success().text();
    assert!(stored == lines(0..21_000), "the topic has {} lines", stored.lines().count());
}

fn lines(numbers: Range<u32>) -> String {
    numbers.map(|number| format!("line {number}\n")).collect()
}

struct Worker {
    jvm: Jvm,
    port: Port,
}

impl Worker {
    fn start(cluster: &Cluster, dir: &Path, exactly_once: &str) -> Worker {
        let port = Port::reserve();
        let (brokers, address) = (cluster.bootstrap(Transport::Plain), port.address());
        let properties = format!(
            "bootstrap.servers={brokers}
listeners=http://{address}
group.id=connect
config.storage.topic=connect-configs
offset.storage.topic=connect-offsets
status.storage.topic=connect-status
key.converter=org.apache.kafka.connect.storage.StringConverter
value.converter=org.apache.kafka.connect.storage.StringConverter
exactly.once.source.support={exactly_once}
plugin.discovery=service_load
scheduled.rebalance.max.delay.ms=0
consumer.isolation.level=read_committed
consumer.session.timeout.ms=10000"
        );
        let file = dir.join(format!("{}.properties", port.number()));
        fs::write(&file, properties).unwrap();
        let mut java = java_peer("connect", "org.apache.kafka.connect.cli.ConnectDistributed");
        Worker { jvm: Jvm::start(&format!("the worker at {address}"), java.arg(file)), port }
    }

    fn wait_healthy(&mut self) {
        self.jvm.wait_for("a worker to start", || call(&self.port, "GET /health", None));
    }

    fn create(&mut self, connector: &str, config: &Value) {
        let request = format!("PUT /connectors/{connector}/config");
        self.jvm.wait_for(&request, || call(&self.port, &request, Some(config)));
    }

    /// Waits until a connector's task runs, and returns the address of its worker.
    fn wait_running(&mut self, connector: &str) -> String {
        let request = format!("GET /connectors/{connector}/tasks/0/status");
        self.jvm.wait_for(&format!("the {connector} to run"), || {
            let task = call(&self.port, &request, None)?;
            let worker = task["worker_id"].as_str().filter(|_| task["state"] == "RUNNING");
            worker.map(String::from).ok_or(task.to_string())
        })
    }

    /// Waits until the sink has written these lines in order. A sink may repeat some.
    fn wait_carried(&mut self, file: &Path, numbers: Range<u32>) {
        let expected = lines(numbers);
        self.jvm.wait_for("the sink to write every line", || {
            let (text, mut seen) = (fs::read_to_string(file).unwrap_or_default(), BTreeSet::new());
            let firsts =
                String::from_iter(text.split_inclusive('\n').filter(|it| seen.insert(*it)));
            (firsts == expected).then_some(()).ok_or(format!("{} different lines", seen.len()))
        });
    }
}

fn call(worker: &Port, request: &str, body: Option<&Value>) -> Result<Value, String> {
    match http::call(&worker.address(), request, body).map_err(|cause| cause.to_string())? {
        (200 | 201, reply) => Ok(serde_json::from_str(&reply).expect(&reply)),
        (status, reply) => Err(format!("{status} {reply}")),
    }
}
