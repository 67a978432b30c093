//! The `[cluster]` table, and its rules.

use std::path::{Path, PathBuf};
use std::time::Duration;

use larch_protocol::NodeId;
use serde::Deserialize;

use super::check::{Mistake, check_advertised, require, resolve};
use super::{Address, Patience, Span};
use crate::machine::Timing;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    pub bind: Address,
    advertise: Option<Address>,
    /// Who forms the cluster. Once it is formed, only whom to ask first.
    pub voters: Vec<Voter>,
    pub tls: Option<PeerTls>,
    #[serde(default)]
    insecure: bool,
    #[serde(default = "default_session_timeout")]
    pub session_timeout: Span,
    #[serde(default = "default_replica_lag_max")]
    pub replica_lag_max: Span,
    #[serde(default = "default_preferred_leader_after")]
    pub preferred_leader_after: Patience,
}

/// How replicas keep time, in a cluster or on a node by itself.
pub fn timing(cluster: Option<&Cluster>) -> Timing {
    Timing {
        lag_max: cluster.map_or(default_replica_lag_max(), |it| it.replica_lag_max).0,
        session_timeout: cluster.map_or(default_session_timeout(), |it| it.session_timeout).0,
    }
}

fn default_replica_lag_max() -> Span {
    Span(Duration::from_secs(10))
}

fn default_preferred_leader_after() -> Patience {
    Patience(Some(Duration::from_secs(60)))
}

fn default_session_timeout() -> Span {
    Span(Duration::from_secs(3))
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PeerTls {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// Whoever has a certificate from this authority is a peer.
    pub ca: PathBuf,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Voter {
    pub node: NodeId,
    pub address: Address,
}

impl TryFrom<String> for Voter {
    type Error = String;

    fn try_from(text: String) -> Result<Voter, String> {
        let parse = || {
            let (node, address) = text.split_once('@')?;
            let address = address.to_owned().try_into().ok().filter(Address::is_reachable)?;
            Some(Voter { node: NodeId::from_wire(node.parse().ok()?)?, address })
        };
        parse().ok_or_else(|| {
            format!("{text:?} is not a node id and address, such as \"1@larch-1:9094\"")
        })
    }
}

impl Cluster {
    /// Where peers are told to reach this node.
    pub fn advertised(&self) -> &Address {
        self.advertise.as_ref().unwrap_or(&self.bind)
    }

    pub(super) fn check(&mut self, base: &Path) -> Result<(), Mistake> {
        require(self.bind.port != 0, "cluster.bind", "peers must know its port; give one")?;
        check_advertised(&self.bind, self.advertise.as_ref(), "cluster")?;
        require(!self.voters.is_empty(), "cluster.voters", "it needs at least one voter")?;
        for (at, this) in self.voters.iter().enumerate() {
            let apart = |other: &Voter| other.node != this.node && other.address != this.address;
            let key = format!("cluster.voters[{at}]");
            require(self.voters[..at].iter().all(apart), key, "its id or address is listed twice")?;
        }
        let sound = Duration::from_millis(500)..=Duration::from_secs(24 * 60 * 60);
        for (key, span) in
            [("session_timeout", self.session_timeout), ("replica_lag_max", self.replica_lag_max)]
        {
            let problem = "it must be at least 500ms, and at most a day";
            require(sound.contains(&span.0), format!("cluster.{key}"), problem)?;
        }

        let Some(tls) = &mut self.tls else {
            let problem =
                "off loopback, anyone could pass for a node; set cluster.tls, or insecure = true";
            return require(self.insecure || self.bind.is_loopback(), "cluster.bind", problem);
        };
        require(!self.insecure, "cluster.insecure", "cluster.tls is set too; keep one of them")?;
        resolve(&mut tls.cert, base, "cluster.tls.cert")?;
        resolve(&mut tls.key, base, "cluster.tls.key")?;
        resolve(&mut tls.ca, base, "cluster.tls.ca")
    }
}
