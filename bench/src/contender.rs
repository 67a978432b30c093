//! The two brokers, with every setting that the benchmark gives them.
//!
//! Invariant: a durability means the same promise on both sides. `docs/performance.md` lists
//! these settings.

use std::path::PathBuf;

use larch_tests::{Broker, Kafka, Larch};
use serde::Serialize;

/// What `kafka-server-start.sh` and `kafka-run-class.sh` pass by default, less JMX and logging.
const JVM_OPTIONS: [&str; 9] = [
    "-Xms1G",
    "-Xmx1G",
    "-server",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
    "-Djava.awt.headless=true",
];

const KAFKA_PROPERTIES: [(&str, &str); 4] = [
    // The default pins both at 100 KiB. This lets the kernel grow them, as it does for Larch.
    ("socket.send.buffer.bytes", "-1"),
    ("socket.receive.buffer.bytes", "-1"),
    // By default a deleted topic's files stay for a minute, and the next turn waits for them.
    ("log.segment.delete.delay.ms", "500"),
    ("log.initial.task.delay.ms", "500"),
];

/// One side of the comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Larch,
    Kafka,
}

impl Side {
    pub const BOTH: [Side; 2] = [Side::Larch, Side::Kafka];

    pub fn name(self) -> &'static str {
        match self {
            Side::Larch => "Larch",
            Side::Kafka => "Kafka",
        }
    }

    /// The topic configs that give this broker the durability.
    pub fn topic_configs(self, durability: Durability) -> Vec<(&'static str, &'static str)> {
        match (self, durability) {
            (Side::Larch, _) => vec![("larch.durability", durability.name())],
            (Side::Kafka, Durability::PageCache) => vec![],
            (Side::Kafka, Durability::Fsync) => vec![("flush.messages", "1")],
        }
    }
}

/// Where a record is when the broker acknowledges it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Durability {
    PageCache,
    Fsync,
}

impl Durability {
    pub const BOTH: [Durability; 2] = [Durability::PageCache, Durability::Fsync];

    pub fn name(self) -> &'static str {
        match self {
            Durability::PageCache => "page-cache",
            Durability::Fsync => "fsync",
        }
    }
}

/// A broker with a folder of its own. Dropping it kills it and removes the folder.
pub enum Contender {
    Larch(Box<Larch>),
    Kafka(Box<Kafka>),
}

impl Contender {
    /// Writes the broker's files, and starts nothing.
    pub fn prepare(side: Side) -> Contender {
        match side {
            Side::Larch => Contender::Larch(Larch::builder().prepare().into()),
            Side::Kafka => {
                let mut kafka = Kafka::builder().jvm_options(JVM_OPTIONS);
                for (name, value) in KAFKA_PROPERTIES {
                    kafka = kafka.property(name, value);
                }
                Contender::Kafka(kafka.prepare().into())
            }
        }
    }

    /// Spawns the broker, and does not wait for it.
    pub fn launch(&mut self) {
        match self {
            Contender::Larch(larch) => larch.launch(),
            Contender::Kafka(kafka) => kafka.launch(),
        }
    }

    pub fn side(&self) -> Side {
        match self {
            Contender::Larch(_) => Side::Larch,
            Contender::Kafka(_) => Side::Kafka,
        }
    }

    pub fn broker(&self) -> &dyn Broker {
        match self {
            Contender::Larch(larch) => &**larch,
            Contender::Kafka(kafka) => &**kafka,
        }
    }

    /// The directory that holds a folder for each partition.
    pub fn log_dir(&self) -> PathBuf {
        match self {
            Contender::Larch(larch) => larch.log_dirs().remove(0),
            Contender::Kafka(kafka) => kafka.dir().join("logs"),
        }
    }
}
