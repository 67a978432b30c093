//! Beginning, ending, cancelling and redirecting a reassignment.

use super::*;

impl Scene {
    pub(super) fn reassign(&mut self, target: Option<&[i32]>) -> ErrorCode {
        let partitions = vec![(self.id, target.map(Vec::from))];
        code(&self.cluster.apply(Reassign { partitions }).unwrap()[0])
    }

    #[track_caller]
    pub(super) fn move_to(&mut self, target: &[i32]) {
        assert_eq!(self.reassign(Some(target)), ErrorCode::NONE);
    }

    /// Its brokers, and whether they are changing.
    pub(super) fn nodes(&self) -> (Vec<u32>, bool) {
        let partition = self.partition();
        (partition.nodes().map(|node| node.0).collect(), partition.reassignment.is_some())
    }
}

#[test]
fn old_replicas_go_only_when_every_new_one_is_in_sync() {
    let mut scene = Scene::three();
    scene.move_to(&[4, 5, 3]);
    assert!(scene.replica(4).filling && !scene.replica(3).filling);
    scene.catch_up(4);
    assert_eq!(scene.nodes(), (vec![4, 5, 3, 1, 2], true));
    assert_eq!((&*scene.sets(), scene.epoch()), ("1 leads; isr 1 2 3 4", 0));
    scene.catch_up(5);
    assert_eq!(scene.nodes(), (vec![4, 5, 3], false));
    assert_eq!((&*scene.sets(), scene.epoch()), ("4 leads; isr 3 4 5", 1));
}

#[test]
fn a_replica_goes_only_when_those_that_stay_could_take_writes() {
    let mut scene = Scene::three();
    scene.say(2, Update::Doubt(1));
    scene.move_to(&[1, 2]);
    assert_eq!(scene.nodes(), (vec![1, 2, 3], true));
    scene.catch_up(2);
    assert_eq!((scene.nodes(), &*scene.sets()), ((vec![1, 2], false), "1 leads; isr 1 2"));
}

#[test]
fn the_only_good_copy_is_never_dropped() {
    let mut scene = Scene::on(&[1], &[]);
    scene.fence(1);
    scene.move_to(&[2]);
    assert_eq!((scene.nodes(), &*scene.sets()), ((vec![2, 1], true), "nobody leads; eligible 1"));
}

#[test]
fn a_new_order_takes_effect_at_once_and_leaves_the_leader() {
    let mut scene = Scene::three();
    scene.fence(2);
    scene.move_to(&[3, 2, 1]);
    assert_eq!((scene.nodes(), &*scene.sets()), ((vec![3, 2, 1], false), "1 leads; isr 1 3"));
}

#[test]
fn a_cancel_returns_to_the_first_brokers_however_often_the_target_has_changed() {
    let mut scene = Scene::three();
    scene.move_to(&[4, 5, 1]);
    scene.catch_up(4);
    assert_eq!(scene.elect(Election::Preferred), ErrorCode::NONE);
    scene.move_to(&[5, 2, 3]);
    assert_eq!(scene.nodes(), (vec![5, 2, 3, 4, 1], true));
    assert_eq!(scene.reassign(None), ErrorCode::NONE);
    assert_eq!((scene.nodes(), &*scene.sets()), ((vec![1, 2, 3], false), "1 leads; isr 1 2 3"));
    assert_eq!(scene.reassign(None), ErrorCode::NO_REASSIGNMENT_IN_PROGRESS);
}

#[test]
fn a_new_target_ends_without_the_replicas_of_the_old_one() {
    let mut scene = Scene::three();
    scene.move_to(&[1, 2, 4]);
    scene.move_to(&[1, 2, 5]);
    scene.catch_up(5);
    assert_eq!(scene.nodes(), (vec![1, 2, 5], false));
}

#[test]
fn a_cancel_is_refused_while_only_a_new_replica_has_every_record() {
    let mut scene = Scene::on(&[1], &[]);
    scene.move_to(&[2, 3]);
    scene.catch_up(2);
    scene.fence(1);
    assert_eq!(scene.sets(), "2 leads; isr 2");
    assert_eq!(scene.reassign(None), ErrorCode::INVALID_REPLICA_ASSIGNMENT);
    scene.restart(1);
    scene.catch_up(1);
    assert_eq!(scene.reassign(None), ErrorCode::NONE);
    assert_eq!(scene.sets(), "1 leads; isr 1");
}

#[test]
fn a_draining_broker_may_keep_its_replica_and_gets_no_new_one() {
    let mut scene = Scene::three();
    for node in [NodeId(3), NodeId(4)] {
        scene.cluster.apply(SetDraining { node, draining: true }).unwrap();
    }
    scene.restart(4);
    for bad in [&[1, 2, 4][..], &[], &[1, 1], &[9], &[-1]] {
        assert_eq!(scene.reassign(Some(bad)), ErrorCode::INVALID_REPLICA_ASSIGNMENT, "{bad:?}");
    }
    scene.move_to(&[1, 5, 3]);
}
