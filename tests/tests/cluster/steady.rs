//! A cluster for operators' commands, in which nothing changes unasked.

use larch_protocol::admin::Node;
use larch_tests::{Cluster, UNHURRIED};

/// Three voters and some learners, none of which is fenced by a slow moment.
pub fn steady(learners: i32) -> Cluster {
    let builder = Cluster::builder(3).learners(learners).toml(UNHURRIED);
    builder.toml("cluster.preferred_leader_after = 'never'").start()
}

/// Stops a node, and waits until the others count it as gone.
pub fn stop(cluster: &mut Cluster, id: i32) {
    cluster[id].stop();
    let fenced = |node: &Node| node.fenced && node.id.to_wire() == id;
    for via in cluster.others(id) {
        if cluster[via].is_running() {
            cluster.wait_status(via, "the node to be fenced", |it| it.nodes.iter().any(fenced));
        }
    }
}
