//! Who may lead a replicated partition, and how its brokers change.

mod leaders;
mod reassignment;
mod rebuild;
mod rebuild_plans;

use crate::*;

/// A cluster with one partition, whose replicas speak in its current epochs.
struct Scene {
    cluster: Cluster,
    id: PartitionId,
}

impl Scene {
    /// Five brokers, and a replica on each of `nodes`.
    fn on(nodes: &[i32], configs: &[(&str, &str)]) -> Scene {
        let mut cluster = Cluster::of(5);
        let id = cluster.placed_on("t", nodes, configs);
        Scene { cluster, id }
    }

    /// Three replicas, of which two must be in sync.
    fn three() -> Scene {
        Scene::on(&[1, 2, 3], &[])
    }

    fn partition(&self) -> &Partition {
        self.cluster.image.partition(self.id).unwrap()
    }

    fn epoch(&self) -> u32 {
        self.partition().leader_epoch.0
    }

    /// The leader and each set that is not empty, as in `1 leads; isr 1 2?; eligible 3`. A question
    /// mark is a doubt.
    fn sets(&self) -> String {
        let it = self.partition();
        let mut text = it.leader.map_or("nobody leads".into(), |node| format!("{node} leads"));
        for (name, set) in
            [("isr", &it.isr), ("eligible", &it.eligible), ("last", &it.last_members)]
        {
            let mut members = Vec::from_iter(set.iter().map(|&node| {
                format!("{node}{}", if it.replica(node).unwrap().doubted { "?" } else { "" })
            }));
            members.sort();
            if !members.is_empty() {
                text += &format!("; {name} {}", members.join(" "));
            }
        }
        text
    }

    fn replica(&self, node: u32) -> Replica {
        *self.partition().replica(NodeId(node)).unwrap()
    }

    fn sender(&self, node: u32) -> Sender {
        self.cluster.brokers[node as usize - 1]
    }

    fn fence(&mut self, node: u32) {
        self.cluster.fence(node);
    }

    fn restart(&mut self, node: u32) {
        let dirs = [10 * node as u8, 10 * node as u8 + 1];
        self.cluster.brokers[node as usize - 1] =
            self.cluster.apply(registration(node, &dirs)).unwrap();
    }

    fn try_in(&mut self, epoch: u32, node: u32, update: Update) -> ErrorCode {
        let updates = vec![(self.id, LeaderEpoch(epoch), update)];
        let proposal = UpdatePartitions { sender: self.sender(node), updates };
        code(&self.cluster.apply(proposal).unwrap()[0])
    }

    #[track_caller]
    fn say(&mut self, node: u32, update: Update) {
        assert_eq!(self.try_in(self.epoch(), node, update), ErrorCode::NONE);
    }

    fn in_sync(&self, lagging: &[u32], caught_up: &[u32]) -> Update {
        Update::InSync {
            seen: self.partition().partition_epoch,
            lagging: lagging.iter().copied().map(NodeId).collect(),
            caught_up: caught_up.iter().map(|&node| self.sender(node)).collect(),
        }
    }

    #[track_caller]
    fn lag(&mut self, node: u32) {
        self.say(self.partition().leader.unwrap().0, self.in_sync(&[node], &[]));
    }

    #[track_caller]
    fn catch_up(&mut self, node: u32) {
        self.say(self.partition().leader.unwrap().0, self.in_sync(&[], &[node]));
    }

    #[track_caller]
    fn wipe(&mut self, node: u32) {
        self.say(node, Update::Wiped(dir(10 * node as u8)));
    }

    #[track_caller]
    fn report(&mut self, node: u32, (epoch, end): (u32, u64), waited_enough: bool) {
        let tip = LogTip { epoch: Some(LeaderEpoch(epoch)), end: larch_protocol::Offset(end) };
        self.say(node, Update::Report { tip, waited_enough });
    }

    fn elect(&mut self, how: Election) -> ErrorCode {
        code(&self.cluster.apply(ElectLeaders { partitions: vec![(self.id, how)] }).unwrap()[0])
    }
}
