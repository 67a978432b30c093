//! Forming a cluster, and changing who is in it.

use std::sync::atomic::{AtomicU64, Ordering};

use super::*;

#[tokio::test]
async fn no_cluster_forms_until_every_listed_voter_answers() {
    let machines = Machine::three();
    assert_waiting(&[&machines[0], &machines[1]]).await;
    assert!(matches!(
        recover_quorum(machines[0].options()).await,
        Err(ControllerError::NothingToRecover(_))
    ));
    start_all(machines).await[2].await_members(&[1, 2, 3], &[]).await;
}

#[tokio::test]
async fn a_power_cut_at_any_point_of_forming_is_recovered() {
    let form = |(victim, syncs): (usize, u64)| async move {
        let machines = Machine::three();
        let disk = machines[victim].disk.clone();
        let seen = AtomicU64::new(0);
        disk.fail_when(move |op, _, _| {
            let now = u64::from(op == larch_storage::Op::Sync);
            (seen.fetch_add(now, Ordering::SeqCst) + now > syncs).then_some(libc::EIO)
        });
        let handles = machines.each_ref().map(|it| Arc::new(it.disk.clone()));
        let start = |at: usize| Controller::start(machines[at].options_on(handles[at].clone()));
        let starts = [0, 1, 2].map(|at| tokio::spawn(start(at)));
        until(|| disk.faults_fired() > 0 || starts[victim].is_finished()).await;
        let struck = disk.faults_fired() > 0;
        starts.iter().for_each(JoinHandle::abort);
        for started in join_all(starts).await.into_iter().flatten().flatten() {
            started.shutdown().await;
        }
        for disk in handles {
            // No thread of the old process, even one that has yet to begin, may outlive the cut.
            until(|| Arc::strong_count(&disk) == 1).await;
            disk.power_cut();
        }
        let nodes = start_all(machines).await;
        nodes[0].await_members(&[1, 2, 3], &[]).await;
        join_all(nodes.map(Running::power_cut)).await;
        struck
    };
    // Up to the first sync that comes after the start.
    for first in (0..).step_by(12) {
        let points = (first..first + 12).flat_map(|syncs| [(0, syncs), (1, syncs)]);
        if join_all(points.map(form)).await.ends_with(&[false, false]) {
            assert!(first > 0);
            break;
        }
    }
}

#[tokio::test]
async fn an_unlisted_node_is_a_learner_until_it_is_promoted() {
    let [leader, a, b] = cluster().await;
    for n in 0..25 {
        a.create(&format!("t{n}"), 1).await;
    }
    let new = Machine::new(&a.machine.network, 4).start().await;
    assert!(new.has("t24"));
    new.await_members(&[1, 2, 3], &[4]).await;
    let unknown = new.controller.set_voter(NodeId(9), true, PATIENCE).await;
    assert_eq!(code(&unknown), ErrorCode::BROKER_ID_NOT_REGISTERED);

    new.controller.set_voter(NodeId(4), true, PATIENCE).await.unwrap();
    new.controller.set_voter(leader.sender.node, false, PATIENCE).await.unwrap();
    let demoted = leader.machine.node;
    new.await_members(&[a.machine.node, b.machine.node, 4], &[demoted]).await;
    leader.power_cut().await;
    b.power_cut().await;
    until(|| new.sees_fenced(demoted)).await;
    let refused = new.controller.set_voter(NodeId(demoted), true, PATIENCE).await.unwrap_err();
    assert!(refused.message.contains("has not caught up"), "{refused}");
    let refused = new.controller.set_voter(a.sender.node, false, PATIENCE).await.unwrap_err();
    assert!(refused.message.contains("would leave no quorum"), "{refused}");
}

#[tokio::test]
async fn a_single_node_grows_into_a_cluster() {
    let [first, second, _] = Machine::three().map(|it| Machine { voters: vec![1], ..it });
    let alone = Options::new(Arc::new(first.disk.clone()), "/meta", NodeId(1));
    Controller::start(alone.clone()).await.unwrap().shutdown().await;
    let [first, second] = start_all([first, second]).await;
    let refused = second.controller.set_voter(NodeId(1), false, PATIENCE).await.unwrap_err();
    assert!(refused.message.contains("only voter"), "{refused}");
    second.controller.set_voter(NodeId(2), true, PATIENCE).await.unwrap();
    first.await_members(&[1, 2], &[]).await;
    first.power_cut().await;
    let error = Controller::start(alone).await.unwrap_err().to_string();
    assert!(error.contains("other voters"), "{error}");
}

#[tokio::test]
async fn a_wiped_voter_gets_its_vote_back_only_from_a_quorum() {
    let [a, b, c] = cluster().await;
    a.create("t", 1).await;
    let wiped = a.power_cut().await.wiped();
    c.machine.cut_off(true);
    assert_waiting(&[&wiped]).await;
    assert!(b.controller.quorum(SESSION / 2).await.is_err());

    c.machine.cut_off(false);
    let a = wiped.start().await;
    assert!(a.has("t"));
    a.await_members(&[1, 2, 3], &[]).await;
    b.power_cut().await;
    a.create("u", 1).await;
}

#[tokio::test]
async fn two_wiped_voters_form_no_second_cluster_and_the_third_recovers_the_first() {
    let [a, b, c] = start_all(Machine::three()).await;
    let partition = c.create("t", 3).await;
    // The survivor hears of none of this.
    c.machine.cut_off(true);
    let lost_ids = a.insist(AllocateProducerIds { sender: a.sender, count: 1000 }).await;
    let b = b.power_cut().await.start().await;
    until(|| a.sees_fenced(3)).await;
    let (lost, lost_epoch) = (a.controller.image(), b.sender.epoch);
    let (a, b, c) = (a.power_cut().await, b.power_cut().await, c.power_cut().await);
    c.cut_off(false);
    let blank = |it: &Machine| Machine { log_dir: None, ..it.clone().wiped() };
    assert_waiting(&[&blank(&a), &blank(&b), &c]).await;
    assert_waiting(&[&blank(&a), &blank(&b), &c.clone().wiped()]).await;

    recover_quorum(c.options()).await.unwrap();
    c.disk.power_cut();
    let c = c.start().await;
    c.await_members(&[3], &[]).await;
    assert!(c.sees_fenced(1) && c.sees_fenced(2) && c.sender.epoch > lost_epoch);
    let epoch = |image: &Image| image.partition(partition).unwrap().leader_epoch;
    assert!(epoch(&c.controller.image()) > epoch(&lost));
    assert!(
        c.insist(AllocateProducerIds { sender: c.sender, count: 1 }).await.start >= lost_ids.end
    );

    for refusal in join_all([a.refusal(), b.refusal()]).await {
        assert!(refusal.contains("quorum was recovered"), "{refusal}");
    }
    let a = a.wiped().start().await;
    assert!(a.has("t"));
    a.await_members(&[3], &[1]).await;
}

#[tokio::test]
async fn a_node_of_another_cluster_or_with_a_live_nodes_id_is_refused() {
    let [a, b, _c] = start_all(Machine::three()).await;
    let network = &a.machine.network;
    let other = Machine { voters: vec![4], ..Machine::new(network, 4) }.start().await;
    let other = Machine { voters: vec![1, 2, 3], ..other.power_cut().await };
    for machine in [other.clone(), other.wiped()] {
        let refusal = machine.refusal().await;
        assert!(refusal.contains("host1 belongs to another cluster"), "{refusal}");
    }

    let _learner = Machine::new(network, 5).start().await;
    let twin = |node| Machine { address: "twin".into(), ..Machine::new(network, node) };
    let copy = twin(2);
    b.machine.disk.files("/meta").iter().for_each(|path| {
        copy.disk.overwrite(path, &b.machine.disk.contents(path).unwrap());
    });
    let mistaken = twin(5);
    for machine in [&twin(2), &copy, &mistaken] {
        let (node, refusal) = (machine.node, machine.refusal().await);
        assert!(
            refusal.contains(&format!("{node} is in use by the live node at host{node}")),
            "{refusal}"
        );
    }
    Machine { node: 6, ..mistaken }.start().await.await_members(&[1, 2, 3], &[5, 6]).await;
}

#[tokio::test]
async fn a_new_address_is_taken_up_even_if_the_quorum_depends_on_it() {
    let [a, b, c] = start_all(Machine::three()).await;
    a.power_cut().await;
    let moved = Machine { address: "elsewhere".into(), ..b.power_cut().await }.start().await;
    assert_eq!(c.status().await.members[1].address, "elsewhere");
    moved.create("t", 2).await;
}

#[tokio::test]
async fn a_wiped_founder_that_lists_only_itself_rejoins_the_cluster_that_it_grew() {
    let [first, second, third] = Machine::three();
    let founder = Machine { voters: vec![1], ..first }.start().await;
    let others = start_all([second, third]).await;
    for node in [2, 3] {
        founder.controller.set_voter(NodeId(node), true, PATIENCE).await.unwrap();
    }
    others[0].create("kept", 2).await;
    others[0].await_members(&[1, 2, 3], &[]).await;

    let back = Machine { log_dir: None, ..founder.power_cut().await.wiped() }.start().await;
    assert!(back.has("kept"));
    back.await_members(&[1, 2, 3], &[]).await;
}

#[tokio::test]
async fn a_leader_whose_volume_is_full_hands_over() {
    let [leader, other, _third] = cluster().await;
    leader.machine.disk.set_capacity(0);
    other.insist(AllocateProducerIds { sender: other.sender, count: 1 }).await;
    other.create("first", other.machine.node).await;
    other.create("second", other.machine.node).await;
    assert_ne!(other.status().await.leader, leader.sender.node);
    let shown = |it: Member| it.metadata_full == (it.node == leader.sender.node);
    let told = async {
        while !other.status().await.members.into_iter().all(shown) {
            sleep(SESSION / 10).await;
        }
    };
    timeout(PATIENCE, told).await.expect("the status never showed which volume is full");

    leader.machine.disk.set_capacity(1 << 40);
    leader.create("third", leader.machine.node).await;
    assert!(leader.has("second"));
}

#[tokio::test]
async fn a_dead_voter_is_removed_once_it_has_no_replica() {
    let [leader, other, dead] = cluster().await;
    let node = dead.sender.node;
    leader.create("t", node.0).await;
    dead.power_cut().await;
    let remove = || other.controller.remove_node(node, PATIENCE);
    assert!(remove().await.unwrap_err().message.contains("still has a replica of t:0"));
    other.insist(deletion("t")).await;
    remove().await.unwrap();
    other.await_members(&[leader.machine.node, other.machine.node], &[]).await;
    assert!(other.controller.image().broker(node).is_none());
    assert_eq!(code(&remove().await), ErrorCode::BROKER_ID_NOT_REGISTERED);
}

#[tokio::test]
async fn a_removed_leader_hands_over_is_told_and_returns_as_a_learner() {
    let [mut leader, other, third] = cluster().await;
    let (node, rest) = (leader.sender.node, [other.machine.node, third.machine.node]);
    other.controller.remove_node(node, PATIENCE).await.unwrap();
    let why = timeout(PATIENCE, &mut leader.heartbeats).await.unwrap().unwrap();
    assert_eq!(why.code, ErrorCode::BROKER_ID_NOT_REGISTERED);
    other.await_members(&rest, &[]).await;
    let _returned = leader.power_cut().await.start().await;
    other.await_members(&rest, &[node.0]).await;
}
