//! Brokers and their log directories.

use std::ops::RangeInclusive;

use larch_protocol::{BrokerEpoch, DirId, NodeId};
use serde::{Deserialize, Serialize};

/// A registered broker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Broker {
    /// Its node id.
    pub id: NodeId,
    /// The epoch of its latest registration.
    pub epoch: BrokerEpoch,
    /// It has stopped or gone silent, so its replicas count as offline.
    pub fenced: bool,
    /// Its rack, if it has one.
    pub rack: Option<String>,
    /// Where clients reach it.
    pub listeners: Vec<Listener>,
    /// Where its followers reach it, unless it has no cluster listener.
    pub peer_address: Option<String>,
    /// What an operator has set for it. Outlasts registration.
    pub throttle: Throttle,
    /// An operator wants it emptied, so it gets no new replica. Outlasts registration.
    pub draining: bool,
    /// The cluster format versions that it supports.
    pub formats: RangeInclusive<u16>,
    /// Its log directories. Those that it no longer lists come last.
    pub dirs: Vec<LogDir>,
}

impl Broker {
    /// The listener with this name.
    pub fn listener(&self, name: &str) -> Option<&Listener> {
        self.listeners.iter().find(|listener| listener.name == name)
    }

    /// Whether it has directories, and could create a replica in none of them.
    pub fn has_only_offline_dirs(&self) -> bool {
        !self.dirs.is_empty() && self.dirs.iter().all(LogDir::is_offline)
    }

    /// How well it could keep one more replica.
    pub(crate) fn fitness(&self) -> Fitness {
        let has_room =
            |it: &LogDir| it.state == DirState::Online && !it.is_offline() && !it.draining;
        if self.fenced || self.has_only_offline_dirs() {
            Fitness::OutOfService
        } else if self.dirs.is_empty() || self.dirs.iter().any(has_room) {
            Fitness::Fit
        } else {
            Fitness::NoRoom
        }
    }

    /// The log directory with this id.
    pub fn dir(&self, id: DirId) -> Option<&LogDir> {
        self.dirs.iter().find(|dir| dir.id == id)
    }

    /// The log directory at this path. Where a disk was replaced, that is the new one.
    pub fn dir_at(&self, path: &str) -> Option<&LogDir> {
        self.dirs.iter().find(|dir| dir.path == path)
    }
}

/// The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fitness {
    Fit,
    NoRoom,
    OutOfService,
}

/// Limits on the bytes a second with which new replicas are filled, below the broker's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Throttle {
    /// Kafka's `leader.replication.throttled.rate`: what it sends.
    pub leader: Option<u64>,
    /// Kafka's `follower.replication.throttled.rate`: what it receives.
    pub follower: Option<u64>,
}

/// An address that a broker advertises.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listener {
    /// The name that the same listener has on every broker.
    pub name: String,
    /// A host name or an IP address.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

/// A broker's log directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LogDir {
    /// The id in its identity file.
    pub id: DirId,
    /// Its absolute path.
    pub path: String,
    /// What its broker last reported.
    pub state: DirState,
    /// An operator has taken it offline, whatever its state. Outlasts registration.
    pub held_offline: bool,
    /// An operator wants it emptied. Outlasts registration.
    pub draining: bool,
    /// Whether its broker still lists it. If not, it is kept only while replicas name it.
    pub listed: bool,
}

impl LogDir {
    /// Whether it is out of service, by its state or by an operator's word.
    pub fn is_offline(&self) -> bool {
        self.held_offline || matches!(self.state, DirState::Offline { .. })
    }

    /// Whether it is out of service, and not by an operator's word.
    pub(crate) fn is_dead(&self) -> bool {
        self.is_offline() && !self.held_offline
    }
}

/// A log directory's health.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DirState {
    /// It serves reads and writes.
    Online,
    /// It serves reads, and its replicas may lead.
    Full,
    /// Its replicas cannot lead.
    Offline {
        /// Why, for people.
        reason: String,
    },
}
