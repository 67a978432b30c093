//! Several [`Larch`] processes whose config files make them one cluster.

mod faults;
mod partitions;

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::path::Path;

use larch_protocol::ErrorCode;
use larch_protocol::admin::{Cluster as Status, Command, LarchAdminRequest};
use tempfile::TempDir;

pub use self::partitions::Partition;
use crate::proxy::Proxy;
use crate::{Broker, Larch, LarchBuilder, Pki, Transport, wait_for_ok};

/// A session that no slow moment outlasts. Elections take longer with it too.
pub const UNHURRIED: &str = "cluster.session_timeout = '12s'";

/// How a [`Cluster`] is started.
#[derive(Clone, Debug)]
pub struct ClusterBuilder {
    voters: i32,
    learners: i32,
    tls: bool,
    proxied: bool,
    node: LarchBuilder,
}

impl ClusterBuilder {
    /// Puts mutual TLS on the cluster listeners, with an authority of their own.
    pub fn tls(self) -> Self {
        Self { tls: true, ..self }
    }

    /// Adds nodes that do not vote, with the ids after the voters'.
    pub fn learners(self, learners: i32) -> Self {
        Self { learners, ..self }
    }

    /// Has the nodes reach each other through relays, so that [`Cluster::cut`] can part them.
    pub fn proxied(self) -> Self {
        Self { proxied: true, ..self }
    }

    /// Adds to every node's config file.
    pub fn toml(self, lines: &str) -> Self {
        self.each(|node| node.toml(lines))
    }

    /// Changes every node's settings.
    pub fn each(self, change: impl FnOnce(LarchBuilder) -> LarchBuilder) -> Self {
        Self { node: change(self.node), ..self }
    }

    /// Starts every node, and waits until the cluster is whole.
    #[track_caller]
    pub fn start(self) -> Cluster {
        self.prepare().started()
    }

    /// Writes the nodes' files and starts nothing.
    pub fn prepare(self) -> Cluster {
        let dir = TempDir::with_prefix("larch-cluster-").unwrap();
        let mut node = self.node.pki(&Pki::create(&dir.path().join("clients")));
        let peer_pki = self.tls.then(|| Pki::create(&dir.path().join("peers")));
        if let Some(pki) = &peer_pki {
            node = node.peer_pki(pki);
        }
        let ids = 1..=self.voters + self.learners;
        let mut nodes: Vec<_> = ids.map(|id| node.clone().node_id(id).prepare()).collect();
        let mut proxies = Vec::new();
        for node in nodes.iter_mut().filter(|_| self.proxied) {
            let proxy = Proxy::to(node.peer_address());
            node.reconfigure(|it| it.peers_call(proxy.address()));
            proxies.push(proxy);
        }
        let voters: Vec<_> = nodes[..self.voters as usize].iter().map(Larch::as_voter).collect();
        nodes.iter_mut().for_each(|node| node.reconfigure(|it| it.voters(&voters)));
        let (template, away) = (node.voters(&voters), BTreeSet::new());
        Cluster { nodes, proxies, away, template, peer_pki, _dir: dir }
    }
}

/// Nodes with ids from 1, by which they are indexed. One authority is behind all of their TLS
/// listeners for clients. As a [`Broker`], a cluster is its node 1, but clients start from all.
#[derive(Debug)]
pub struct Cluster {
    nodes: Vec<Larch>,
    /// One before each node's cluster listener, or none.
    proxies: Vec<Proxy>,
    /// The nodes that are paused or isolated.
    away: BTreeSet<i32>,
    template: LarchBuilder,
    peer_pki: Option<Pki>,
    _dir: TempDir,
}

impl Cluster {
    /// Starts a cluster of this many voters, with default settings.
    #[track_caller]
    pub fn start(voters: i32) -> Cluster {
        Cluster::builder(voters).start()
    }

    /// Default settings for this many voters, to be changed.
    pub fn builder(voters: i32) -> ClusterBuilder {
        ClusterBuilder { voters, learners: 0, tls: false, proxied: false, node: Larch::builder() }
    }

    /// Starts every node of a prepared cluster, and waits until it is whole.
    #[track_caller]
    pub fn started(mut self) -> Cluster {
        self.start_nodes(&self.ids());
        self.wait_whole();
        self
    }

    /// Every node's id, whether it runs or not.
    pub fn ids(&self) -> Vec<i32> {
        self.nodes.iter().map(Larch::node_id).collect()
    }

    /// The ids of all nodes but one.
    pub fn others(&self, id: i32) -> Vec<i32> {
        self.ids().into_iter().filter(|&other| other != id).collect()
    }

    /// The PEM file of the authority behind the cluster listeners.
    #[track_caller]
    pub fn peer_ca(&self) -> &Path {
        &self.peer_pki.as_ref().expect("the cluster has TLS").ca
    }

    /// The settings of a node that knows this cluster's voters, and still needs an id.
    pub fn newcomer(&self) -> LarchBuilder {
        self.template.clone()
    }

    /// Starts a node that is no listed voter, waits until it is ready, and returns its id.
    #[track_caller]
    pub fn add_node(&mut self) -> i32 {
        let id = self.nodes.len() as i32 + 1;
        self.nodes.push(self.newcomer().node_id(id).start());
        id
    }

    /// Starts these nodes together, as a quorum needs, and waits until each is ready.
    #[track_caller]
    pub fn start_nodes(&mut self, ids: &[i32]) {
        ids.iter().for_each(|&id| self[id].launch());
        ids.iter().for_each(|&id| self[id].wait_ready());
    }

    /// Waits until node `via` describes the cluster in a way that satisfies `condition`.
    #[track_caller]
    pub fn wait_status(&self, via: i32, what: &str, condition: impl Fn(&Status) -> bool) -> Status {
        let request = LarchAdminRequest::new(&Command::DescribeCluster);
        wait_for_ok(what, || {
            let outcome = self[via].connect().call(&request, 0).content()?;
            match (outcome.error, outcome.cluster) {
                (ErrorCode::NONE, Some(status)) if condition(&status) => Ok(status),
                (code, status) => Err(format!("{code:?} {:?} {status:?}", outcome.message)),
            }
        })
    }

    /// Waits until every node is unfenced and has caught up, and every partition has a leader and
    /// all of its replicas in sync.
    #[track_caller]
    pub fn wait_whole(&self) -> Status {
        self.wait_status(1, "the cluster to be whole", |status| {
            let well = status.nodes.iter().filter(|node| node.caught_up && !node.fenced);
            (status.leaderless, status.under_replicated) == (0, 0)
                && well.map(|node| node.id.to_wire()).eq(self.ids())
        })
    }
}

impl Index<i32> for Cluster {
    type Output = Larch;

    fn index(&self, id: i32) -> &Larch {
        &self.nodes[id as usize - 1]
    }
}

impl IndexMut<i32> for Cluster {
    fn index_mut(&mut self, id: i32) -> &mut Larch {
        &mut self.nodes[id as usize - 1]
    }
}

impl Broker for Cluster {
    fn address(&self, transport: Transport) -> String {
        self[1].address(transport)
    }

    fn bootstrap(&self, transport: Transport) -> String {
        Vec::from_iter(self.nodes.iter().map(|node| node.address(transport))).join(",")
    }

    fn ca(&self) -> &Path {
        self[1].ca()
    }

    fn pid(&self) -> u32 {
        self[1].pid()
    }
}
