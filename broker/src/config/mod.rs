//! The broker's configuration: a TOML file, with the environment laid over it.
//!
//! Invariant: a [`Config`] has been checked, and its paths are absolute. No key is ignored.

mod check;
mod cluster;
mod groups;
mod http;
mod limits;
mod load;
mod security;
mod transactions;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use larch_protocol::NodeId;
use larch_protocol::sasl::Mechanism;
use serde::Deserialize;

pub use cluster::{Cluster, PeerTls, timing};
pub use groups::Groups;
pub use http::*;
pub use limits::Limits;
pub use load::{Loaded, load};
pub use security::{BootstrapUser, Security, Tls};
pub use transactions::Transactions;
pub use values::{Address, Delay, Patience, Size, Span, TopicDefaults};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    pub node_id: NodeId,
    pub rack: Option<String>,
    pub metadata_dir: PathBuf,
    pub log_dirs: Vec<PathBuf>,
    pub log_format: LogFormat,
    pub listeners: Vec<Listener>,
    /// `None` is a cluster of this one node.
    pub cluster: Option<Cluster>,
    pub http: Option<Http>,
    pub topics: Topics,
    pub groups: Groups,
    pub transactions: Transactions,
    pub storage: Storage,
    pub health: Health,
    pub security: Security,
    pub limits: Limits,
}

impl Default for Config {
    fn default() -> Self {
        let bind = Address { host: "127.0.0.1".into(), port: 9092 };
        let plain = Listener { name: "plain".into(), bind, advertise: None, tls: None, sasl: None };
        Config {
            node_id: NodeId(1),
            rack: None,
            metadata_dir: "larch-data/meta".into(),
            log_dirs: vec!["larch-data/logs".into()],
            log_format: LogFormat::Text,
            listeners: vec![plain],
            cluster: None,
            http: None,
            topics: Topics::default(),
            groups: Groups::default(),
            transactions: Transactions::default(),
            storage: Storage::default(),
            health: Health::default(),
            security: Security::default(),
            limits: Limits::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listener {
    pub name: String,
    pub bind: Address,
    pub advertise: Option<Address>,
    pub tls: Option<Tls>,
    sasl: Option<Vec<security::Sasl>>,
}

impl Listener {
    /// What a client may log in by. With none, it does not log in.
    pub fn mechanisms(&self) -> Vec<Mechanism> {
        self.sasl.iter().flatten().map(|it| it.0).collect()
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Topics {
    pub auto_create: bool,
    pub partitions: u32,
    pub replication_factor: Option<u16>,
    pub defaults: TopicDefaults,
}

impl Default for Topics {
    fn default() -> Self {
        let defaults = TopicDefaults::default();
        Topics { auto_create: true, partitions: 1, replication_factor: None, defaults }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Storage {
    pub durability: Option<Durability>,
    pub reserve: Option<Size>,
    pub verify_reads: bool,
}

impl Default for Storage {
    fn default() -> Self {
        Storage { durability: None, reserve: None, verify_reads: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Durability {
    Fsync,
    PageCache,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Health {
    pub io_timeout: Span,
    pub revive_after: Patience,
    pub rebuild_after: Patience,
    pub scrub_interval: Patience,
    /// Per second and directory. Above zero.
    pub scrub_rate: Size,
}

impl Default for Health {
    fn default() -> Self {
        Health {
            io_timeout: Span(Duration::from_secs(10)),
            revive_after: Patience(Some(Duration::from_secs(30))),
            rebuild_after: Patience(Some(Duration::from_mins(2))),
            scrub_interval: Patience(Some(Duration::from_hours(7 * 24))),
            scrub_rate: Size(32 << 20),
        }
    }
}
