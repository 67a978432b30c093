//! Three brokers whose replicas make up for a disk that fails, fills, hangs or loses power.

mod commits;
mod dirs;
mod power;
mod reads;
mod rebuild;

use std::path::PathBuf;

use larch_tests::{Cluster, ClusterBuilder, UNHURRIED};
use nix::sys::signal::Signal;

use crate::faultfs::FaultFs;
use crate::observe::Observe;
use crate::rig::{SICK, WELL};

/// Three voters, whose directories and leaders come back only when a test says so.
fn three() -> ClusterBuilder {
    let builder = Cluster::builder(3).toml("cluster.preferred_leader_after = 'never'");
    builder.toml("health.revive_after = 'never'\nhealth.io_timeout = '10m'")
}

/// Three brokers that all hold [`SICK`] and [`WELL`]. Node 1 leads both, and has the first on a
/// [`FaultFs`] and the second in another directory. No node is fenced by a slow moment, so a
/// leader that moves does so because of the disk.
struct Trio {
    cluster: Cluster,
    disk: FaultFs,
}

impl Trio {
    fn start(builder: ClusterBuilder) -> Trio {
        let (disk, mut cluster) = (FaultFs::mount(), builder.toml(UNHURRIED).prepare());
        cluster[1].reconfigure(|node| node.log_dirs([disk.path()]));
        let mut trio = Trio { cluster: cluster.started(), disk };
        trio.cluster.create_on(SICK, &[1, 2, 3], &[]);
        trio.cluster.append(SICK, 0..1);

        let both = [trio.disk.path(), trio.well_dir()];
        trio.cluster[1].reconfigure(|node| node.log_dirs(both));
        trio.cluster[1].signal(Signal::SIGHUP);
        trio.cluster[1].wait_dir_state(&trio.well_dir(), "online");
        trio.cluster.create_on(WELL, &[1, 2, 3], &[]);
        trio.cluster.append(WELL, 0..1);
        assert!(trio.well_dir().join("well-0").is_dir(), "the emptier directory takes the topic");
        trio
    }

    fn well_dir(&self) -> PathBuf {
        self.cluster[1].dir().join("healthy")
    }

    /// The sick directory's `larch_log_dir_<name>`.
    fn metric(&self, name: &str) -> u64 {
        self.cluster[1].dir_metric(&self.disk.path(), name)
    }

    /// Waits until the sick directory is offline for `cause` and has left the in-sync set, and
    /// asserts that the broker still leads from its other directory.
    #[track_caller]
    fn wait_given_up(&self, cause: &str) {
        let (node, dir) = (&self.cluster[1], self.disk.path());
        node.wait_dir_state(&dir, "offline");
        let labels = [("dir", dir.to_str().unwrap()), ("cause", cause)];
        assert_eq!(node.metric("larch_log_dir_failures_total", &labels), Some(1.0));
        self.cluster.wait_partition(SICK, "another leader, and node 1 out of sync", |it| {
            it.leader.is_some() && !it.in_sync.contains(&1)
        });
        self.cluster.append(WELL, 1..2);
        assert_eq!(self.cluster.partition(1, WELL).unwrap().leader, Some(1));
        assert_eq!(node.dir_state(&self.well_dir()), "online");
    }
}
