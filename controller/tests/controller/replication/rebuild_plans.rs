//! Which replicas are rebuilt when, and where.

use super::rebuild::dead;
use crate::*;

const GIB: u64 = 1 << 30;

impl Cluster {
    /// Whatever is out of service is overdue, each partition has 1 GiB, and each directory 100.
    fn findings(&self) -> Findings {
        let dirs = self.image.brokers().flat_map(|broker| &broker.dirs);
        let partitions = self.image.topics().flat_map(|topic| topic.partitions_with_ids());
        Findings {
            overdue: self.image.dirs_out_of_service(),
            room: dirs.map(|dir| (dir.id, 100 * GIB)).collect(),
            bytes: partitions.map(|(id, _)| (id, GIB)).collect(),
        }
    }

    /// Carries out broker 1's plan. Gives each order as in `t to 11`, and then each reason.
    fn rebuild(&mut self, findings: &Findings) -> Vec<String> {
        let RebuildPlan { orders, stuck } = self.image.plan_rebuilds(NodeId(1), findings);
        let name = |id: PartitionId| &self.image.topic(id.topic).unwrap().name;
        let mut told = Vec::from_iter(orders.iter().map(|order| match order.target {
            Some((_, into)) => format!("{} to {}", name(order.partition), into.0[0]),
            None => format!("{} stays", name(order.partition)),
        }));
        told.extend(stuck.iter().map(|(id, why)| format!("{}: {why}", name(*id))));
        let outcomes = self.apply(RebuildReplicas { sender: self.brokers[0], orders }).unwrap();
        assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
        told
    }

    fn rebuild_now(&mut self) -> Vec<String> {
        self.rebuild(&self.findings())
    }

    fn kill_dirs(&mut self, dirs: &[u8]) {
        dirs.iter().for_each(|&n| self.set_state(n, dead()));
    }
}

#[test]
fn a_replica_is_rebuilt_once_its_directory_is_overdue_and_on_its_own_broker_if_it_can_be() {
    let mut cluster = Cluster::of(4);
    cluster.placed_on("t", &[1, 2, 3], &[]);
    cluster.kill_dirs(&[10]);
    let early = Findings { overdue: Default::default(), ..cluster.findings() };
    assert!(!cluster.image.has_replicas_to_rebuild(NodeId(1), &early.overdue));
    assert_eq!(cluster.rebuild(&early), [""; 0]);
    assert!(cluster.image.has_replicas_to_rebuild(NodeId(1), &cluster.findings().overdue));
    assert_eq!(cluster.rebuild_now(), ["t to 11"]);
    assert_eq!(cluster.rebuild_now(), [""; 0]);
}

#[test]
fn the_replicas_of_an_absent_broker_or_of_a_directory_held_offline_are_left_alone() {
    let mut cluster = Cluster::of(4);
    cluster.placed_on("t", &[1, 2, 3], &[]);
    cluster.fence(1);
    assert_eq!(cluster.rebuild_now(), [""; 0]);
    let sender = cluster.brokers[0];
    cluster.apply(SetFenced { sender, fenced: false }).unwrap();
    let hold = SetDirFlags { sender, dir: dir(10), held_offline: Some(true), draining: None };
    cluster.apply(hold.clone()).unwrap();
    cluster.kill_dirs(&[10]);
    assert_eq!(cluster.rebuild_now(), [""; 0]);

    // The time that it was held does not count, or `dir online` would rebuild what it brings back.
    let while_held = cluster.findings();
    cluster.apply(SetDirFlags { held_offline: Some(false), ..hold }).unwrap();
    assert_eq!(cluster.rebuild(&while_held), [""; 0]);
    assert_eq!(cluster.rebuild_now(), ["t to 11"]);
}

#[test]
fn the_least_protected_go_first_and_only_so_many_at_a_time() {
    let mut cluster = Cluster::of(3);
    let safe = Vec::from_iter(
        (0..REBUILDS_AT_ONCE).map(|n| cluster.placed_on(&format!("safe{n}"), &[1, 2, 3], &[])),
    );
    cluster.placed_on("short", &[1, 2, 3], &[("min.insync.replicas", "3")]);
    let last = cluster.placed_on("last", &[1, 2], &[]);
    cluster.kill_dirs(&[10]);
    let begun = cluster.rebuild_now();
    assert_eq!(begun[..2], ["last to 11", "short to 11"]);
    assert_eq!((begun.len(), cluster.rebuild_now().len()), (REBUILDS_AT_ONCE, 0));

    let partition = cluster.image.partition(last).unwrap();
    let (seen, caught_up) = (partition.partition_epoch, vec![cluster.brokers[0]]);
    let join = Update::InSync { seen, lagging: Vec::new(), caught_up };
    let updates = vec![(last, partition.leader_epoch, join)];
    cluster.apply(UpdatePartitions { sender: cluster.brokers[1], updates }).unwrap();
    assert_eq!(cluster.rebuild_now().len(), 1);
    let waits =
        |id: &&PartitionId| cluster.image.partition(**id).unwrap().replicas[0].dir.is_some();
    assert_eq!(safe.iter().filter(waits).count(), 1);
}

#[test]
fn another_broker_is_chosen_by_rack_and_then_by_load_and_must_be_in_service() {
    let mut cluster = Cluster::of(7);
    for (n, rack) in (1..).zip(["a", "b", "b", "a", "a", "c", "c"]) {
        let racked =
            RegisterBroker { rack: Some(rack.into()), ..registration(n.into(), &[10 * n]) };
        cluster.brokers[usize::from(n) - 1] = cluster.apply(racked).unwrap();
    }
    cluster.placed_on("t", &[1, 2], &[]);
    for (name, nodes) in [("u", &[4, 5][..]), ("v", &[4])] {
        cluster.placed_on(name, nodes, &[]);
    }
    cluster.fence(6);
    cluster.apply(SetDraining { node: NodeId(7), draining: true }).unwrap();
    cluster.kill_dirs(&[10]);
    assert_eq!(cluster.rebuild_now(), ["t to 50"]);
}

#[test]
fn a_directory_gets_no_more_than_it_has_room_for() {
    let mut cluster = Cluster::of(3);
    for name in ["a", "b", "c"] {
        cluster.placed_on(name, &[1, 2], &[]);
    }
    cluster.kill_dirs(&[10]);
    let mut findings = cluster.findings();
    findings.room.extend([(dir(11), GIB * 3 / 2), (dir(30), GIB), (dir(31), GIB * 3 / 2)]);
    let told = cluster.rebuild(&findings);
    assert_eq!([&told[0][1..], &told[1][1..]], [" to 11", " to 31"]);
    assert!(told[2].contains("no directory has room"), "{told:?}");
    assert_eq!(cluster.rebuild(&findings), told[2..]);
}

#[test]
fn a_partition_without_a_leader_is_named_and_left_as_it_is() {
    let mut cluster = Cluster::of(2);
    cluster.placed_on("sole", &[1], &[]);
    cluster.kill_dirs(&[10]);
    let told = cluster.rebuild_now();
    assert!(told.len() == 1 && told[0].starts_with("sole: it has no leader"), "{told:?}");
}

#[test]
fn a_rebuild_whose_target_dies_or_fills_goes_elsewhere_or_back() {
    let mut cluster = Cluster::of(4);
    cluster.placed_on("t", &[1, 2], &[]);
    cluster.kill_dirs(&[10, 31, 41]);
    assert_eq!(cluster.rebuild_now(), ["t to 11"]);
    let before = cluster.findings();
    cluster.kill_dirs(&[11]);
    assert_eq!(cluster.rebuild(&before), [""; 0]);
    assert_eq!(cluster.rebuild_now(), ["t to 30"]);
    let mut cramped = cluster.findings();
    cramped.room.insert(dir(30), 1 << 20);
    assert_eq!(cluster.rebuild(&cramped), ["t to 40"]);

    cluster.set_state(10, DirState::Online);
    assert_eq!(cluster.rebuild_now(), [""; 0]);
    cluster.fence(4);
    assert_eq!(cluster.rebuild_now(), ["t stays"]);
    assert!(!cluster.image.has_replicas_to_rebuild(NodeId(1), &cluster.findings().overdue));
}

#[test]
fn a_replica_that_its_broker_has_nowhere_to_create_goes_to_another() {
    let mut cluster = Cluster::of(3);
    cluster.kill_dirs(&[10, 11, 31]);
    let placement = Placement::Assigned(vec![(0, vec![2, 1])]);
    cluster.create(NewTopic { placement, ..topic("t", 0, 0) }).unwrap();
    assert_eq!(cluster.rebuild_now(), ["t to 30"]);
}
