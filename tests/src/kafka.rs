//! Apache Kafka as KRaft nodes on loopback, and its Java tools.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::OnceLock;

use larch_protocol::wire::MetadataRequest;
use larch_protocol::{ClusterId, message};
use tempfile::TempDir;

use crate::locate::{checkout, peer};
use crate::process::{on_our_exit, tail};
use crate::raw::Connection;
use crate::{Broker, PATIENCE, Pki, Port, Process, Run, Transport, wait_within};

/// Trades peak speed for a short start.
const QUICK_START: [&str; 4] =
    ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx1g"];

/// One of Kafka's Java programs, such as `org.apache.kafka.tools.TopicCommand`.
pub fn java_tool(class: &str) -> Command {
    java(&QUICK_START.map(String::from), kafka_classes(), class)
}

/// As [`java_tool`], from a peer that has jars of its own: `streams` or `connect`.
pub fn java_peer(name: &str, class: &str) -> Command {
    let classes = [peer(name).join("libs/*"), peer(name)];
    java(&QUICK_START.map(String::from), classes, class)
}

/// The properties that a Java client needs to reach a listener, one a line.
pub fn java_client_properties(broker: &dyn Broker, transport: Transport) -> String {
    match transport {
        Transport::Plain => String::new(),
        Transport::Tls => format!(
            "security.protocol=SSL\nssl.truststore.type=PEM\nssl.truststore.location={}\n",
            broker.ca().display()
        ),
    }
}

fn kafka_classes() -> [PathBuf; 2] {
    [peer("kafka/libs").join("*"), checkout().join("target/peers/java")]
}

fn java(options: &[String], classes: [PathBuf; 2], class: &str) -> Command {
    let mut java = Command::new("java");
    java.args(options)
        .args(["-Dfile.encoding=UTF-8", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]);
    java.arg("-cp").arg(std::env::join_paths(classes).unwrap()).arg(class);
    java
}

/// How a [`Kafka`] is started.
#[derive(Clone, Debug)]
pub struct KafkaBuilder {
    parent: PathBuf,
    properties: String,
    jvm_options: Vec<String>,
}

impl KafkaBuilder {
    /// Makes the broker's folder inside `parent`, in place of the system's temporary folder.
    pub fn inside(mut self, parent: impl Into<PathBuf>) -> Self {
        self.parent = parent.into();
        self
    }

    /// Sets a broker property, overriding the harness's own.
    pub fn property(mut self, name: &str, value: &str) -> Self {
        self.properties += &format!("{name}={value}\n");
        self
    }

    /// Replaces the JVM's options, which by default favour a short start over speed.
    pub fn jvm_options(mut self, options: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.jvm_options = options.into_iter().map(Into::into).collect();
        self
    }

    /// Starts the broker and waits until it serves.
    pub fn start(self) -> Kafka {
        let mut kafka = self.prepare();
        kafka.restart();
        kafka
    }

    /// Writes and formats the broker's folder, and starts nothing.
    pub fn prepare(self) -> Kafka {
        self.prepare_cluster(1).remove(0)
    }

    /// As [`KafkaBuilder::prepare`], for nodes with ids from 1 that are each broker and voter.
    pub fn prepare_cluster(self, nodes: usize) -> Vec<Kafka> {
        let reserve = |_| std::array::from_fn(|_| Port::reserve());
        let ports: Vec<[Port; 3]> = (0..nodes).map(reserve).collect();
        let voter =
            |(id, [.., controller]): (i32, &[Port; 3])| format!("{id}@{}", controller.address());
        let voters = Vec::from_iter((1..).zip(&ports).map(voter)).join(",");
        let cluster = ClusterId::random().to_string();
        (1..)
            .zip(ports)
            .map(|(id, ports)| self.prepare_node(&cluster, &voters, id, ports))
            .collect()
    }

    fn prepare_node(&self, cluster: &str, voters: &str, id: i32, ports: [Port; 3]) -> Kafka {
        let dir = TempDir::with_prefix_in("kafka-", &self.parent).unwrap();
        let pki = Pki::create(dir.path());
        let keystore = [&pki.key, &pki.cert].map(|path| fs::read(path).unwrap()).concat();
        fs::write(dir.path().join("keystore.pem"), keystore).unwrap();
        let [plain, tls, controller] = ports.each_ref().map(Port::address);
        let (root, extra) = (dir.path().display(), &self.properties);
        let properties = format!(
            "process.roles=broker,controller
node.id={id}
controller.quorum.voters={voters}
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://{plain},SSL://{tls},CONTROLLER://{controller}
advertised.listeners=PLAINTEXT://{plain},SSL://{tls}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SSL:SSL,CONTROLLER:PLAINTEXT
ssl.keystore.type=PEM
ssl.keystore.location={root}/keystore.pem
log.dirs={root}/logs
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
{extra}"
        );
        let kafka = Kafka { process: None, jvm_options: self.jvm_options.clone(), dir, pki, ports };
        fs::write(kafka.config_file(), properties).unwrap();
        java_tool("kafka.tools.StorageTool")
            .args(["format", "--cluster-id", cluster, "--config"])
            .arg(kafka.config_file())
            .run()
            .success();
        kafka
    }
}

/// Apache Kafka. Dropping it kills it and removes its folder.
#[derive(Debug)]
pub struct Kafka {
    process: Option<Process>,
    jvm_options: Vec<String>,
    dir: TempDir,
    pki: Pki,
    /// Plaintext, TLS and the controller's.
    ports: [Port; 3],
}

impl Kafka {
    /// Default settings, to be changed.
    pub fn builder() -> KafkaBuilder {
        KafkaBuilder {
            parent: std::env::temp_dir(),
            properties: String::new(),
            jvm_options: QUICK_START.map(String::from).into(),
        }
    }

    /// One broker with default settings for all the tests of this process, which must keep to
    /// topics of their own. It starts on first use, and ends with the process.
    pub fn shared() -> &'static Kafka {
        static SHARED: OnceLock<(Kafka, Child)> = OnceLock::new();
        let (kafka, _janitor) = SHARED.get_or_init(|| {
            let kafka = Kafka::builder().start();
            // A static is never dropped. The first try can race with the broker's last write.
            let janitor = on_our_exit(r#"rm -rf "$0" || rm -rf "$0""#, kafka.dir().as_os_str());
            (kafka, janitor)
        });
        kafka
    }

    /// Starts the broker and waits until it serves. If it is running, it is killed first.
    pub fn restart(&mut self) {
        self.launch();
        self.wait_ready();
    }

    /// Waits until the launched broker serves. In a cluster, that needs a quorum.
    pub fn wait_ready(&mut self) {
        let address = self.address(Transport::Plain);
        let process = self.process.as_mut().expect("the broker was launched");
        let serving = wait_within(3 * PATIENCE, || {
            assert!(process.status().is_none(), "Apache Kafka ended before it was ready");
            let mut connection = Connection::open(&address, None).ok()?;
            let request = message!(MetadataRequest { topics: Some(Vec::new()) });
            (!connection.try_call(&request, 12).ok()?.brokers.is_empty()).then_some(())
        });
        assert!(serving.is_some(), "gave up waiting for Apache Kafka to start");
    }

    /// Starts the broker without waiting for it. If it is running, it is killed first.
    pub fn launch(&mut self) {
        self.kill();
        let mut command = java(&self.jvm_options, kafka_classes(), "kafka.Kafka");
        self.process = Some(Process::spawn(command.arg(self.config_file())));
    }

    /// Ends the broker with SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// The broker's folder; its data is in `logs`.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn config_file(&self) -> PathBuf {
        self.dir().join("server.properties")
    }
}

impl Broker for Kafka {
    fn address(&self, transport: Transport) -> String {
        self.ports[transport as usize].address()
    }

    fn ca(&self) -> &Path {
        &self.pki.ca
    }

    fn pid(&self) -> u32 {
        self.process.as_ref().expect("the broker was started").pid()
    }
}

impl Drop for Kafka {
    fn drop(&mut self) {
        if let Some(process) = self.process.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("--- log of Apache Kafka\n{}", tail(&process.stderr()));
        }
    }
}
