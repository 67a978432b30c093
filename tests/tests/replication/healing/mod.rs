//! Replicas whose files rot: what is repaired, what is lost, and what an operator is told.

mod harm;
mod loss;
mod repair;
mod scrub;
mod written;

use std::ops::Range;

use larch_tests::tools::{admin, json};
use larch_tests::{Cluster, ClusterBuilder, Larch, UNHURRIED, wait_for_ok};

use crate::support::STAY;

/// Only readers and recovery find damage.
const NO_SCRUBBING: &str = "health.scrub_interval = 'never'";
const EAGER_SCRUBBING: &str = "health.scrub_interval = '500ms'";

/// A controller, and brokers that no slow moment fences.
fn brokers(count: i32, scrubbing: &str) -> ClusterBuilder {
    Cluster::builder(1).learners(count).toml(STAY).toml(UNHURRIED).toml(scrubbing)
}

/// Stops these nodes in turn, does `work`, and starts them again.
#[track_caller]
fn while_stopped<T>(cluster: &mut Cluster, ids: &[i32], work: impl FnOnce(&Cluster) -> T) -> T {
    ids.iter().for_each(|&id| cluster[id].stop());
    let outcome = work(cluster);
    cluster.start_nodes(ids);
    outcome
}

fn dir_of(node: &Larch) -> String {
    node.log_dirs()[0].display().to_string()
}

fn metric(node: &Larch, name: &str) -> u64 {
    node.metric(name, &[]).unwrap_or_else(|| panic!("there is no {name}")) as u64
}

fn repaired_bytes(node: &Larch) -> u64 {
    metric(node, "larch_repaired_bytes_total")
}

/// Waits until `dir damage` lists just these ranges for a node, all with this outlook.
#[track_caller]
fn wait_listed(node: &Larch, outlook: &str, ranges: &[Range<i64>]) {
    let id = node.node_id();
    wait_for_ok(&format!("node {id} to list {ranges:?} as {outlook}"), || {
        let output = admin(node, &format!("dir damage --broker {id} --json"));
        let listed = output.status.success().then(|| json(&output)).ok_or(&*output.stderr)?;
        let range = |it: &serde_json::Value| {
            let [first, last] =
                ["first_offset", "last_offset"].map(|key| it[key].as_i64().unwrap());
            (it["outlook"] == outlook).then_some(first..last + 1)
        };
        let found: Option<Vec<_>> = listed.as_array().unwrap().iter().map(range).collect();
        (found.as_deref() == Some(ranges)).then_some(()).ok_or(listed.to_string())
    });
}
