//! Several controllers in one process, on a network in memory and simulated disks.

mod changes;
mod damage;
mod members;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use larch_storage::disk::sim::SimDisk;
use larch_storage::files::Identity;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::*;

const SESSION: Duration = Duration::from_millis(1500);

#[derive(Debug, Default)]
struct Network {
    services: BTreeMap<String, PeerService>,
    /// Nothing reaches these addresses or leaves them, and no error says so.
    cut_off: BTreeSet<String>,
    /// One request of each length that was sent.
    samples: BTreeMap<usize, Bytes>,
}

#[derive(Debug)]
struct Wire {
    network: Arc<Mutex<Network>>,
    from: String,
}

impl Transport for Wire {
    fn call(&self, address: &str, request: Bytes) -> BoxFuture<'static, io::Result<Bytes>> {
        let (network, ends) = (self.network.clone(), [self.from.clone(), address.to_owned()]);
        network.lock().samples.insert(request.len(), request.clone());
        let service = network.lock().services.get(address).cloned();
        let travel = move || {
            let lost = ends.iter().any(|end| network.lock().cut_off.contains(end));
            async move {
                if lost {
                    std::future::pending().await
                }
            }
        };
        Box::pin(async move {
            travel().await;
            let service = service.ok_or(io::ErrorKind::ConnectionRefused)?;
            let response = tokio::spawn(async move { service.handle(request).await }).await?;
            travel().await;
            Ok(response.expect("a controller sent a malformed request"))
        })
    }
}

/// A machine, whether or not it is running.
#[derive(Clone)]
struct Machine {
    node: u32,
    address: String,
    disk: SimDisk,
    voters: Vec<u32>,
    /// What its log directory holds.
    log_dir: Option<Identity>,
    network: Arc<Mutex<Network>>,
}

impl Machine {
    fn new(network: &Arc<Mutex<Network>>, node: u32) -> Machine {
        let (address, disk) = (format!("host{node}"), SimDisk::new(node.into()));
        Machine {
            node,
            address,
            disk,
            voters: vec![1, 2, 3],
            log_dir: None,
            network: network.clone(),
        }
    }

    fn three() -> [Machine; 3] {
        let network = Arc::default();
        [1, 2, 3].map(|node| Machine::new(&network, node))
    }

    fn options(&self) -> Options {
        self.options_on(Arc::new(self.disk.clone()))
    }

    fn options_on(&self, disk: Arc<SimDisk>) -> Options {
        let (network, service) = (self.network.clone(), PeerService::default());
        network.lock().services.insert(self.address.clone(), service.clone());
        let peers = Peers {
            advertise: self.address.clone(),
            voters: self.voters.iter().map(|&n| (NodeId(n), format!("host{n}"))).collect(),
            session_timeout: SESSION,
            transport: Arc::new(Wire { network, from: self.address.clone() }),
            service,
        };
        Options::new(disk, "/meta", NodeId(self.node))
            .log_dirs(self.log_dir.map(|found| (PathBuf::from("/log"), found)))
            .snapshot_entries(20)
            .peers(peers)
    }

    /// Starts it as a broker does.
    async fn start(mut self) -> Running {
        let controller =
            timeout(PATIENCE, Controller::start(self.options())).await.unwrap().unwrap();
        let Identity { cluster, node, .. } = controller.identity();
        self.log_dir = Some(Identity { cluster, node, dir: dir(self.node as u8) });
        let registration = RegisterBroker { cluster, ..registration(self.node, &[]) };
        let sender = controller.propose(registration, PATIENCE).await.unwrap();
        let heartbeats = beat(&controller, sender);
        Running { machine: self, controller, sender, heartbeats }
    }

    async fn refusal(&self) -> String {
        let started = timeout(PATIENCE, Controller::start(self.options())).await.unwrap();
        started.unwrap_err().to_string()
    }

    fn wiped(self) -> Machine {
        Machine { disk: SimDisk::new(99), ..self }
    }

    fn cut_off(&self, cut: bool) {
        let cut_off = &mut self.network.lock().cut_off;
        cut_off.retain(|address| *address != self.address);
        cut_off.extend(cut.then(|| self.address.clone()));
    }
}

fn beat(controller: &Controller, sender: Sender) -> JoinHandle<Rejection> {
    let controller = controller.clone();
    tokio::spawn(async move { controller.heartbeats(sender).await })
}

struct Running {
    machine: Machine,
    controller: Controller,
    sender: Sender,
    heartbeats: JoinHandle<Rejection>,
}

impl Running {
    async fn power_cut(self) -> Machine {
        self.heartbeats.abort();
        self.machine.network.lock().services.remove(&self.machine.address);
        self.machine.disk.power_cut();
        self.controller.shutdown().await;
        // What its last moments opened is gone too.
        self.machine.disk.power_cut();
        self.machine
    }

    /// Proposes again while the outcome is in doubt, as a client does when the leader changes.
    async fn insist<P: Proposal>(&self, proposal: P) -> P::Output {
        loop {
            match self.controller.propose(proposal.clone(), PATIENCE).await {
                Err(doubt) if doubt.code == ErrorCode::NOT_CONTROLLER => sleep(SESSION / 10).await,
                done => return done.unwrap(),
            }
        }
    }

    /// Creates a topic with one replica, on a given broker.
    async fn create(&self, name: &str, broker: u32) -> PartitionId {
        let placement = Placement::Assigned(vec![(0, vec![broker as i32])]);
        self.insist(creation([NewTopic { placement, ..topic(name, 1, 1) }])).await;
        first_partition(self.controller.image().topic_named(name).unwrap())
    }

    fn sees_fenced(&self, node: u32) -> bool {
        self.controller.image().broker(NodeId(node)).is_some_and(|broker| broker.fenced)
    }

    fn has(&self, topic: &str) -> bool {
        self.controller.image().topic_named(topic).is_some()
    }

    async fn status(&self) -> QuorumStatus {
        self.controller.quorum(PATIENCE).await.unwrap()
    }

    /// Waits until just these are the members, and all have caught up.
    async fn await_members(&self, voters: &[u32], learners: &[u32]) {
        let expected = voters.iter().map(|&n| (n, true, true));
        let mut expected: Vec<_> =
            expected.chain(learners.iter().map(|&n| (n, false, true))).collect();
        expected.sort();
        let brief = |it: &Member| (it.node.0, it.voter, it.caught_up);
        let reached = async {
            while self.status().await.members.iter().map(brief).ne(expected.iter().copied()) {
                sleep(Duration::from_millis(20)).await;
            }
        };
        assert!(timeout(PATIENCE, reached).await.is_ok(), "{:?}", self.status().await);
    }
}

async fn start_all<const N: usize>(machines: [Machine; N]) -> [Running; N] {
    join_all(machines.map(Machine::start)).await.try_into().ok().unwrap()
}

/// Three running voters, the leader first.
async fn cluster() -> [Running; 3] {
    let mut nodes = start_all(Machine::three()).await;
    let leader = nodes[0].status().await.leader;
    nodes.sort_by_key(|node| node.sender.node != leader);
    nodes
}

/// Checks that machines neither start nor fail for a session, and then gives their starts up.
async fn assert_waiting(machines: &[&Machine]) {
    let starts = machines.iter().map(|it| timeout(SESSION, Controller::start(it.options())));
    for started in join_all(starts).await {
        assert!(started.is_err(), "{started:?}");
    }
    machines.iter().for_each(|machine| machine.disk.kill());
}
