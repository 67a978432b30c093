//! A rebuild's course, and what becomes of the old copy meanwhile.

use super::*;

pub fn dead() -> DirState {
    DirState::Offline { reason: "EIO".into() }
}

impl Scene {
    /// Two replicas that must both be in sync. Broker 2's is dead, and so eligible.
    fn short_of_one() -> Scene {
        let mut scene = Scene::on(&[1, 2], &[("min.insync.replicas", "2")]);
        scene.cluster.set_state(20, dead());
        scene
    }

    fn order(&mut self, node: u32, into: Option<u8>) -> ErrorCode {
        let (partition, seen) = (self.id, self.partition().partition_epoch);
        let target = into.map(|into| (NodeId((into / 10).into()), dir(into)));
        let orders = vec![RebuildOrder { partition, seen, target }];
        code(&self.cluster.apply(RebuildReplicas { sender: self.sender(node), orders }).unwrap()[0])
    }

    fn record(&mut self, into: u8) -> ErrorCode {
        let (sender, replicas) = (self.sender((into / 10).into()), vec![(self.id, dir(into))]);
        code(&self.cluster.apply(RecordReplicaDirs { sender, replicas }).unwrap()[0])
    }

    /// Begins a rebuild, and has the new copy created.
    #[track_caller]
    fn rebuild(&mut self, node: u32, into: u8) {
        let epoch = self.epoch();
        assert_eq!([self.order(node, Some(into)), self.record(into)], [ErrorCode::NONE; 2]);
        assert!(self.epoch() > epoch);
    }

    /// The directories of a broker's replica, and of the former copy that it keeps.
    fn dirs(&self, node: u32) -> (Option<DirId>, Option<DirId>) {
        (self.replica(node).dir, self.replica(node).former().map(|former| former.dir))
    }
}

#[test]
fn the_old_copy_on_the_same_broker_goes_only_when_the_new_one_is_in_sync_and_says_it_is_whole() {
    let mut scene = Scene::three();
    scene.cluster.set_state(20, dead());
    assert_eq!(scene.order(2, Some(21)), ErrorCode::NONE);
    scene.cluster.set_state(20, DirState::Online);
    assert_eq!(scene.record(20), ErrorCode::INVALID_UPDATE_VERSION);
    assert_eq!(scene.record(21), ErrorCode::NONE);
    let (sender, partition) = (scene.sender(2), scene.id);
    let onto_the_old = BeginMove { sender, partition, id: MoveId(1), target: dir(20) };
    assert_eq!(code(&scene.cluster.apply(onto_the_old)), ErrorCode::REPLICA_NOT_AVAILABLE);
    assert_eq!(scene.try_in(scene.epoch(), 2, Update::Rebuilt), ErrorCode::INVALID_UPDATE_VERSION);
    scene.catch_up(2);
    assert_eq!(scene.dirs(2), (Some(dir(21)), Some(dir(20))));
    scene.say(2, Update::Rebuilt);
    assert_eq!((scene.dirs(2), &*scene.sets()), ((Some(dir(21)), None), "1 leads; isr 1 2 3"));
}

#[test]
fn so_does_the_old_copy_on_another_broker() {
    let mut scene = Scene::three();
    scene.cluster.set_state(20, dead());
    scene.rebuild(2, 41);
    assert!(scene.replica(4).filling);
    scene.catch_up(4);
    assert_eq!((scene.nodes(), &*scene.sets()), ((vec![1, 4, 3, 2], true), "1 leads; isr 1 3 4"));
    scene.say(4, Update::Rebuilt);
    assert_eq!((scene.nodes(), scene.replica(4).rebuild), ((vec![1, 4, 3], false), None));
}

#[test]
fn an_old_copy_that_is_back_stays_while_it_makes_up_the_minimum() {
    let mut scene = Scene::three();
    scene.cluster.set_state(20, dead());
    scene.rebuild(2, 40);
    scene.cluster.set_state(20, DirState::Online);
    [2, 4].into_iter().for_each(|node| scene.catch_up(node));
    [1, 3].into_iter().for_each(|node| scene.fence(node));
    assert_eq!(scene.try_in(scene.epoch(), 4, Update::Rebuilt), ErrorCode::INVALID_UPDATE_VERSION);
    scene.restart(1);
    scene.catch_up(1);
    scene.say(4, Update::Rebuilt);
    assert_eq!(scene.nodes(), (vec![1, 4, 3], false));
}

#[test]
fn two_rebuilds_of_one_partition_end_each_by_itself() {
    let mut scene = Scene::on(&[1, 2, 3], &[("min.insync.replicas", "3")]);
    [20, 30].into_iter().for_each(|n| scene.cluster.set_state(n, dead()));
    scene.rebuild(2, 40);
    scene.rebuild(3, 50);
    scene.catch_up(5);
    scene.say(5, Update::Rebuilt);
    assert_eq!(scene.nodes(), (vec![1, 4, 5, 2], true));
    assert_eq!(scene.sets(), "1 leads; isr 1 5; eligible 2");
    scene.catch_up(4);
    scene.say(4, Update::Rebuilt);
    assert_eq!(scene.nodes(), (vec![1, 4, 5], false));
}

#[test]
fn nothing_is_rebuilt_without_a_leader_or_unless_its_directory_has_failed() {
    let mut scene = Scene::on(&[1, 2], &[]);
    assert_eq!(scene.order(2, Some(21)), ErrorCode::INVALID_REQUEST);
    let (sender, held_offline) = (scene.sender(2), Some(true));
    scene
        .cluster
        .apply(SetDirFlags { sender, dir: dir(20), held_offline, draining: None })
        .unwrap();
    scene.cluster.set_state(20, dead());
    assert_eq!(scene.order(2, Some(21)), ErrorCode::INVALID_REQUEST);
    scene.cluster.set_state(10, dead());
    for into in [11, 30] {
        assert_eq!(scene.order(1, Some(into)), ErrorCode::LEADER_NOT_AVAILABLE);
    }
    assert_eq!(scene.sets(), "nobody leads; eligible 1");
}

#[test]
fn a_late_order_or_one_with_a_bad_target_changes_nothing() {
    let mut scene = Scene::three();
    [20, 40].into_iter().for_each(|n| scene.cluster.set_state(n, dead()));
    scene.cluster.apply(SetDraining { node: NodeId(5), draining: true }).unwrap();
    let before = scene.partition().clone();
    for into in [20, 29, 31, 40, 50, 90] {
        assert_ne!(scene.order(2, Some(into)), ErrorCode::NONE, "{into}");
    }
    let (seen, target) = (before.partition_epoch - 1, Some((NodeId(2), dir(21))));
    let orders = vec![RebuildOrder { partition: scene.id, seen, target }];
    let late = scene.cluster.apply(RebuildReplicas { sender: scene.sender(2), orders }).unwrap();
    assert_eq!((code(&late[0]), scene.partition()), (ErrorCode::INVALID_UPDATE_VERSION, &before));
}

#[test]
fn an_eligible_old_copy_leads_if_it_returns_after_the_leader_has_died_and_the_new_one_never() {
    for into in [21, 30] {
        let mut scene = Scene::short_of_one();
        scene.rebuild(2, into);
        scene.fence(1);
        scene.restart(3);
        assert_eq!(scene.partition().leader, None);
        scene.cluster.set_state(20, DirState::Online);
        assert_eq!(scene.sets(), "2 leads; isr 2; eligible 1");
        assert_eq!(scene.dirs(2), (Some(dir(20)), None));
    }
}

#[test]
fn a_leader_that_has_lost_its_page_cache_waits_for_an_eligible_old_copy() {
    let configs = [("min.insync.replicas", "2"), ("larch.durability", "page-cache")];
    let mut scene = Scene::on(&[1, 2], &configs);
    scene.cluster.set_state(20, dead());
    scene.rebuild(2, 21);
    scene.say(1, Update::Doubt(1));
    scene.report(1, (0, 5), true);
    scene.report(2, (0, 9), true);
    assert_eq!(scene.sets(), "nobody leads; last 1");
    scene.cluster.set_state(20, DirState::Online);
    assert_eq!(scene.sets(), "2 leads; isr 2; last 1");
}

#[test]
fn an_old_copy_loses_its_right_to_lead_once_records_can_be_committed_without_it() {
    let mut scene = Scene::three();
    scene.lag(3);
    scene.cluster.set_state(20, dead());
    assert_eq!(scene.sets(), "1 leads; isr 1; eligible 2");
    scene.rebuild(2, 21);
    scene.catch_up(3);
    [1, 3].into_iter().for_each(|node| scene.fence(node));
    scene.cluster.set_state(20, DirState::Online);
    assert_eq!((&*scene.sets(), scene.dirs(2).0), ("nobody leads; eligible 1 3", Some(dir(20))));
}

#[test]
fn a_directory_that_returns_takes_its_replica_back_only_if_the_partition_cannot_wait() {
    let mut scene = Scene::three();
    scene.cluster.set_state(20, dead());
    scene.rebuild(2, 21);
    scene.cluster.set_state(20, DirState::Online);
    assert_eq!(scene.dirs(2), (Some(dir(21)), Some(dir(20))));
    let epoch = scene.epoch();
    scene.lag(3);
    assert_eq!((scene.dirs(2), scene.epoch()), ((Some(dir(20)), None), epoch + 1));
}

#[test]
fn a_new_copy_that_has_been_in_sync_is_not_dropped_for_the_old_one() {
    for into in [21, 30] {
        let mut scene = Scene::short_of_one();
        scene.rebuild(2, into);
        let new = u32::from(into / 10);
        scene.catch_up(new);
        scene.cluster.set_state(into, dead());
        assert_eq!(scene.order(2, None), ErrorCode::INVALID_REQUEST);
        assert_eq!(scene.order(2, Some(40)), ErrorCode::INVALID_REQUEST);
        scene.fence(1);
        scene.cluster.set_state(20, DirState::Online);
        assert_eq!(scene.sets(), format!("nobody leads; eligible 1 {new}"));
        assert_eq!(scene.replica(new).dir, Some(dir(into)));
    }
}

#[test]
fn a_rebuild_is_redirected_or_called_off_and_the_old_copy_keeps_its_standing() {
    let mut scene = Scene::short_of_one();
    scene.rebuild(2, 21);
    scene.rebuild(2, 30);
    assert_eq!((scene.nodes(), scene.dirs(2)), ((vec![1, 3, 2], true), (Some(dir(20)), None)));
    scene.rebuild(2, 40);
    assert_eq!(scene.nodes(), (vec![1, 4, 2], true));
    scene.rebuild(2, 21);
    assert_eq!(scene.nodes(), (vec![1, 2], false));
    assert_eq!(scene.order(2, None), ErrorCode::NONE);
    assert_eq!((&*scene.sets(), scene.dirs(2).0), ("1 leads; isr 1; eligible 2", Some(dir(20))));
}

#[test]
fn a_new_copy_that_is_wiped_or_forgotten_starts_again_and_the_old_one_is_still_kept() {
    let mut scene = Scene::short_of_one();
    scene.rebuild(2, 21);
    scene.say(2, Update::Wiped(dir(21)));
    assert_eq!(scene.dirs(2), (None, Some(dir(20))));
    assert_eq!(scene.record(21), ErrorCode::NONE);
    scene.cluster.set_state(21, dead());
    scene.cluster.apply(ForgetDir { sender: scene.sender(2), dir: dir(21) }).unwrap();
    assert_eq!(scene.dirs(2), (None, Some(dir(20))));
    scene.cluster.set_state(20, DirState::Online);
    assert_eq!((&*scene.sets(), scene.dirs(2).0), ("1 leads; isr 1; eligible 2", Some(dir(20))));
}

#[test]
fn an_old_directory_stays_on_record_until_the_rebuild_ends_or_an_operator_forgets_it() {
    for is_forgotten in [false, true] {
        let mut scene = Scene::short_of_one();
        scene.cluster.brokers[1] = scene.cluster.apply(registration(2, &[21])).unwrap();
        scene.rebuild(2, 21);
        let is_known =
            |scene: &Scene| scene.cluster.image.broker(NodeId(2)).unwrap().dir(dir(20)).is_some();
        scene.catch_up(2);
        assert!(is_known(&scene));
        match is_forgotten {
            true => {
                scene.cluster.apply(ForgetDir { sender: scene.sender(2), dir: dir(20) }).unwrap()
            }
            false => scene.say(2, Update::Rebuilt),
        }
        assert!(!is_known(&scene) && scene.replica(2).rebuild.is_none());
    }
}

#[test]
fn an_operators_reassignment_comes_before_a_rebuild() {
    let mut scene = Scene::three();
    scene.move_to(&[1, 2, 4]);
    [20, 30].into_iter().for_each(|n| scene.cluster.set_state(n, dead()));
    for (node, into) in [(2, 50), (3, 31)] {
        assert_eq!(scene.order(node, Some(into)), ErrorCode::INVALID_REPLICA_ASSIGNMENT);
    }
    scene.rebuild(2, 21);
    assert_eq!(scene.reassign(None), ErrorCode::NONE);

    scene.rebuild(3, 40);
    scene.move_to(&[5, 2, 4]);
    assert_eq!(scene.replica(4).replaces(), Some(NodeId(3)));
    scene.move_to(&[1, 2, 3, 4]);
    assert_eq!(scene.replica(4).rebuild, None);
}
