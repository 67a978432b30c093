//! Several [`Larch`] processes whose config files make them one cluster.

use std::ops::{Index, IndexMut};
use std::path::Path;

use larch_protocol::ErrorCode;
use larch_protocol::admin::{Cluster as Status, Command, LarchAdminRequest};
use tempfile::TempDir;

use crate::{Broker, Larch, LarchBuilder, Pki, Transport, wait_for_ok};

/// How a [`Cluster`] is started.
#[derive(Clone, Debug)]
pub struct ClusterBuilder {
    voters: i32,
    tls: bool,
    node: LarchBuilder,
}

impl ClusterBuilder {
    /// Puts mutual TLS on the cluster listeners, with an authority of their own.
    pub fn tls(self) -> Self {
        Self { tls: true, ..self }
    }

    /// Changes every node's settings.
    pub fn each(self, change: impl FnOnce(LarchBuilder) -> LarchBuilder) -> Self {
        Self { node: change(self.node), ..self }
    }

    /// Starts every node, and waits until the cluster is whole.
    #[track_caller]
    pub fn start(self) -> Cluster {
        let mut cluster = self.prepare();
        cluster.start_nodes(&cluster.ids());
        cluster.wait_whole();
        cluster
    }

    /// Writes the nodes' files and starts nothing.
    pub fn prepare(self) -> Cluster {
        let dir = TempDir::with_prefix("larch-cluster-").unwrap();
        let mut node = self.node.pki(&Pki::create(&dir.path().join("clients")));
        let peer_pki = self.tls.then(|| Pki::create(&dir.path().join("peers")));
        if let Some(pki) = &peer_pki {
            node = node.peer_pki(pki);
        }
        let mut nodes: Vec<_> =
            (1..=self.voters).map(|id| node.clone().node_id(id).prepare()).collect();
        let voters: Vec<_> = nodes.iter().map(Larch::as_voter).collect();
        nodes.iter_mut().for_each(|node| node.reconfigure(|it| it.voters(&voters)));
        Cluster { nodes, template: node.voters(&voters), peer_pki, _dir: dir }
    }
}

/// Nodes with ids from 1, by which they are indexed. One authority is behind all of their TLS
/// listeners for clients. As a [`Broker`], a cluster is its node 1.
#[derive(Debug)]
pub struct Cluster {
    nodes: Vec<Larch>,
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
        ClusterBuilder { voters, tls: false, node: Larch::builder() }
    }

    /// Every node's id, whether it runs or not.
    pub fn ids(&self) -> Vec<i32> {
        self.nodes.iter().map(Larch::node_id).collect()
    }

    /// The ids of all nodes but one.
    pub fn others(&self, id: i32) -> Vec<i32> {
        self.ids().into_iter().filter(|&other| other != id).collect()
    }

    /// Every node's address for clients, with commas between them.
    pub fn bootstrap(&self, transport: Transport) -> String {
        Vec::from_iter(self.nodes.iter().map(|node| node.address(transport))).join(",")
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

    /// Waits until every node is unfenced and has caught up, and every partition has a leader.
    #[track_caller]
    pub fn wait_whole(&self) -> Status {
        self.wait_status(1, "the cluster to be whole", |status| {
            let well = status.nodes.iter().filter(|node| node.caught_up && !node.fenced);
            status.leaderless == 0 && well.map(|node| node.id.to_wire()).eq(self.ids())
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

    fn ca(&self) -> &Path {
        self[1].ca()
    }

    fn pid(&self) -> u32 {
        self[1].pid()
    }
}
