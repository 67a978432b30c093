//! Four brokers, each with two log disks and one for its metadata, and the switches on them.

use std::collections::BTreeSet;
use std::fmt;
use std::fs;
use std::time::Duration;

use larch_protocol::admin::{Command, Dir, LarchAdminRequest};
use larch_tests::raw::Connection;
use larch_tests::tools::client;
use larch_tests::{Broker, Cluster, Process, Transport};

use super::{PARTITIONS, topic};
use crate::faultfs::FaultFs;

pub const NODES: [i32; 4] = [1, 2, 3, 4];
pub const REPLICAS: usize = 3;

/// Every limit is short, so that a fault of a few seconds outlasts it. The wait for a revival grows
/// to 64 times its first length, which is still less than the wait for a rebuild.
const CONFIG: &str = "
cluster.session_timeout = '2s'
cluster.replica_lag_max = '2s'
cluster.preferred_leader_after = 'never'
health.io_timeout = '2s'
health.revive_after = '40ms'
health.rebuild_after = '4s'
health.scrub_rate = '1GiB'
topics.auto_create = false";

/// A question must not hold the nemesis up for long. Whoever needs the answer asks again.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

/// One of a node's two log disks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disk {
    pub node: i32,
    index: usize,
}

impl Disk {
    pub fn both_of(node: i32) -> [Disk; 2] {
        [0, 1].map(|index| Disk { node, index })
    }

    pub fn sibling(self) -> Disk {
        Disk { index: 1 - self.index, ..self }
    }
}

impl fmt::Display for Disk {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(to, "disk {}{}", self.node, ["a", "b"][self.index])
    }
}

/// A broker's copy of one of the workload's partitions.
#[derive(Clone, Copy, Debug)]
pub struct Replica {
    pub disk: Disk,
    pub partition: usize,
}

impl Replica {
    /// Those that a broker lists in a directory.
    pub fn listed(disk: Disk, dir: &Dir) -> impl Iterator<Item = Replica> {
        let is_here =
            |&partition: &usize| dir.replicas.iter().any(|it| it.topic == topic(partition));
        (0..PARTITIONS).filter(is_here).map(move |partition| Replica { disk, partition })
    }

    /// Its folder, below its disk's mount point.
    pub fn folder(self) -> String {
        format!("{}-0", topic(self.partition))
    }
}

pub struct Machines {
    pub cluster: Cluster,
    /// By node. The last holds the metadata.
    disks: [[FaultFs; 3]; NODES.len()],
    down: BTreeSet<i32>,
    paused: BTreeSet<i32>,
    /// From whom to whom nothing is delivered.
    cuts: Vec<(i32, i32)>,
}

impl Machines {
    /// Starts three voters and a learner, and creates the topics.
    pub fn start(segment_bytes: u64) -> Machines {
        let disks = NODES.map(|_| [(); 3].map(|()| FaultFs::mount()));
        let mut cluster = Cluster::builder(3).learners(1).proxied().toml(CONFIG).prepare();
        for (node, [a, b, metadata]) in NODES.into_iter().zip(&disks) {
            let (logs, metadata) = ([a.path(), b.path()], metadata.path().join("meta"));
            println!("node {node} has its disks a and b at {logs:?}");
            cluster[node].reconfigure(|it| it.log_dirs(logs).metadata_dir(metadata));
        }
        let cluster = cluster.started();
        for partition in 0..PARTITIONS {
            let replicas = NODES.into_iter().cycle().skip(partition).take(REPLICAS);
            let configs = [&format!("segment.bytes={segment_bytes}"), "retention.ms=-1"];
            cluster.create_on(&topic(partition), &Vec::from_iter(replicas), &configs);
        }
        let (down, paused, cuts) = Default::default();
        Machines { cluster, disks, down, paused, cuts }
    }

    pub fn disk(&self, disk: Disk) -> &FaultFs {
        &self.disks_of(disk.node)[disk.index]
    }

    /// A node's disks, that of its metadata too.
    pub fn disks_of(&self, node: i32) -> &[FaultFs] {
        &self.disks[node as usize - 1]
    }

    pub fn kill(&mut self, nodes: &[i32]) {
        self.cluster.kill_nodes(nodes);
        self.down.extend(nodes);
    }

    /// Starts a node without waiting for it, which may take a quorum.
    pub fn launch(&mut self, node: i32) {
        self.cluster[node].launch();
        self.down.remove(&node);
        // A cut is between processes.
        self.cut(self.cuts.clone());
    }

    pub fn pause(&mut self, node: i32) {
        self.cluster.pause(node);
        self.paused.insert(node);
    }

    pub fn resume(&mut self, node: i32) {
        self.cluster.resume(node);
        self.paused.remove(&node);
    }

    /// Holds back what the first of each pair sends to the second.
    pub fn cut(&mut self, links: Vec<(i32, i32)>) {
        links.iter().for_each(|&(from, to)| self.cluster.cut_one_way(from, to));
        self.cuts = links;
    }

    pub fn mend(&mut self) {
        self.cuts.clear();
        self.cluster.mend_all();
    }

    /// Asserts that no broker has ended by itself.
    pub fn watch(&mut self) {
        for node in NODES.into_iter().filter(|node| !self.down.contains(node)) {
            assert!(self.cluster[node].is_running(), "node {node} has ended by itself");
        }
    }

    pub fn assert_no_panics(&self) {
        for node in NODES {
            let log = self.cluster[node].log();
            let panic = log.find("panicked at").map(|at| &log[at..]);
            assert!(panic.is_none(), "node {node} {:.1000}", panic.unwrap_or_default());
        }
    }

    /// What a broker says of its two directories.
    pub fn dirs(&self, node: i32) -> Result<Vec<(Disk, Dir)>, String> {
        if self.down.contains(&node) || self.paused.contains(&node) {
            return Err(format!("node {node} is away"));
        }
        let ask = || {
            let mut broker = Connection::open(&self.cluster[node].address(Transport::Plain), None)?;
            broker.socket().set_read_timeout(Some(ANSWER_WITHIN))?;
            broker.try_call(&LarchAdminRequest::new(&Command::ListDirs), 0)
        };
        let dirs = ask().map_err(|cause| format!("node {node}: {cause}"))?.content()?.dirs;
        let find = |disk| {
            // A disk that was dead at the start is listed twice: by its path, and by its id.
            let listed = dirs.iter().filter(|dir| self.disk(disk).path() == dir.path);
            let dir = listed.max_by_key(|dir| dir.replicas.len());
            dir.map(|dir| (disk, dir.clone())).ok_or(format!("{disk} is not among {dirs:?}"))
        };
        Disk::both_of(node).into_iter().map(find).collect()
    }

    /// What its broker says of a directory, if it answers.
    pub fn dir(&self, disk: Disk) -> Option<Dir> {
        Some(self.dirs(disk.node).ok()?.swap_remove(disk.index).1)
    }

    /// A replica's segments, oldest first: the base offset, and the path below the mount point.
    pub fn segments(&self, replica: Replica) -> Vec<(i64, String)> {
        let entries = fs::read_dir(self.disk(replica.disk).backing(replica.folder()));
        let mut segments = Vec::from_iter(entries.into_iter().flatten().filter_map(|entry| {
            let name = entry.ok()?.file_name().into_string().ok()?;
            Some((name.strip_suffix(".log")?.parse().ok()?, format!("{}/{name}", replica.folder())))
        }));
        segments.sort();
        segments
    }

    /// Starts `larch-admin`.
    pub fn admin(&self, words: &str) -> Process {
        Process::spawn(&mut client("larch-admin", &self.cluster.bootstrap(Transport::Plain), words))
    }

    /// How `larch-admin` is told of a directory.
    pub fn name(&self, disk: Disk) -> String {
        format!("{} --broker {}", self.disk(disk).path().display(), disk.node)
    }
}
