//! Proposals and fencing, while nodes and the network fail.

use super::*;

#[tokio::test]
async fn every_node_proposes_and_racing_plans_lose_nothing() {
    let nodes = cluster().await;
    nodes[1].create("t", 1).await;
    let configs = ["retention.ms", "retention.bytes", "segment.ms"];
    let set = |(node, name): (usize, &str)| {
        let edit =
            ConfigEdit { name: name.into(), op: ConfigOp::Set, value: Some("600000".into()) };
        let topics = vec![("t".into(), ConfigChange::Edit(vec![edit]))];
        nodes[node].insist(AlterConfigs { topics, defaults: TopicDefaults::default() })
    };
    for mut altered in join_all(configs.into_iter().enumerate().map(set)).await {
        altered.remove(0).unwrap();
    }
    let racing = join_all(nodes.iter().map(|node| node.insist(creation([topic("u", 1, 1)])))).await;
    let winners: Vec<_> = racing.iter().filter_map(|each| each[0].as_ref().ok()).collect();
    assert!(winners.len() <= 1);
    for node in &nodes {
        let image = node.controller.image();
        assert_eq!(image.topic_named("t").unwrap().configs.len(), 3);
        let created = image.topic_named("u").unwrap();
        assert!(winners.iter().all(|winner| winner.id == created.id));
        until(|| node.controller.voters_online() == 3).await;
    }
    let stale = Sender { epoch: Default::default(), ..nodes[1].sender };
    let refused = nodes[1].controller.propose(ForgetDir { sender: stale, dir: dir(1) }, PATIENCE);
    assert_eq!(code(&refused.await), ErrorCode::STALE_BROKER_EPOCH);
}

#[tokio::test]
async fn a_cut_off_leader_is_fenced_changes_nothing_and_returns_by_a_snapshot() {
    let [old, a, b] = cluster().await;
    let node = old.machine.node;
    let partition = a.create("t", node).await;
    let led = |by: &Running| by.controller.image().partition(partition).unwrap().clone();
    let before = led(&a);
    old.machine.cut_off(true);
    let refused = old.controller.propose(creation([topic("lost", 1, 1)]), SESSION / 2).await;
    assert!(refused.unwrap_err().message.starts_with("there is no quorum"));
    assert!(old.controller.quorum(SESSION / 10).await.is_err());

    until(|| a.sees_fenced(node)).await;
    assert_eq!(led(&a).leader, None);
    until(|| a.controller.voters_online() == 2 && old.controller.voters_online() == 1).await;
    b.insist(creation([topic("spread", 6, 1)])).await;
    let spread = b.controller.image().topic_named("spread").unwrap().clone();
    assert!(spread.partitions.iter().all(|it| it.replica(NodeId(node)).is_none()));
    let waiting = a.create("waiting", node).await;
    assert_eq!(a.controller.image().partition(waiting).unwrap().leader, None);
    for n in 0..45 {
        a.create(&format!("t{n}"), node).await;
    }

    old.machine.cut_off(false);
    until(|| old.has("t44") && led(&old).leader == Some(NodeId(node))).await;
    assert!(led(&old).leader_epoch > before.leader_epoch);
    assert!(!old.has("lost"));
}

#[tokio::test]
async fn a_node_that_was_cut_off_does_not_depose_the_leader() {
    let [_, _, away] = &cluster().await;
    let term = || {
        let bytes = away.machine.disk.contents("/meta/raft-log.0").unwrap();
        let log = dump(&bytes).unwrap().unwrap();
        let records = log["records"].as_array().unwrap().iter();
        let changes = records.flat_map(|record| record["changes"].as_array().unwrap());
        changes.filter_map(|change| change["Vote"]["term"].as_u64()).max().unwrap()
    };
    away.machine.cut_off(true);
    until(|| away.controller.voters_online() == 1).await;
    let before = term();
    assert!(away.controller.quorum(SESSION).await.is_err());
    assert_eq!(term(), before);
}

#[tokio::test]
async fn a_power_cut_of_all_loses_nothing_though_one_never_returns() {
    let nodes = cluster().await;
    for n in 0..25 {
        nodes[n % 3].create(&format!("t{n}"), 1).await;
    }
    let cluster = nodes[0].controller.identity().cluster;
    let mut machines = join_all(nodes.map(Running::power_cut)).await;
    let gone = machines.remove(0).node;
    let [a, b] = start_all([machines.remove(0), machines.remove(0)]).await;
    assert_eq!(
        (a.controller.image().topics().len(), b.controller.image().topics().len()),
        (25, 25)
    );
    assert_eq!(a.controller.image().cluster_id(), cluster);
    b.create("after", 1).await;
    until(|| a.sees_fenced(gone)).await;
}

#[tokio::test]
async fn a_retiring_leader_is_fenced_and_hands_over() {
    let [mut leader, a, _b] = cluster().await;
    leader.heartbeats.abort();
    leader.controller.retire(leader.sender, PATIENCE).await;
    // It still runs, so only a handover takes the lead from it.
    assert_ne!(a.status().await.leader, leader.sender.node);
    until(|| a.sees_fenced(leader.machine.node)).await;

    leader.heartbeats = beat(&leader.controller, leader.sender);
    until(|| !a.sees_fenced(leader.machine.node)).await;
    let cluster = a.controller.identity().cluster;
    a.insist(RegisterBroker { cluster, ..registration(leader.machine.node, &[]) }).await;
    let ended = timeout(PATIENCE, leader.heartbeats).await.unwrap().unwrap();
    assert_eq!(ended.code, ErrorCode::STALE_BROKER_EPOCH);
}

#[tokio::test]
async fn an_idle_cluster_leaves_its_disks_alone() {
    let nodes = cluster().await;
    let operations = || nodes.each_ref().map(|node| node.machine.disk.operations());
    // The start's last writes, or an election on a loaded machine, spoil a round.
    let quiet = async {
        loop {
            let before = operations();
            sleep(SESSION * 3 / 2).await;
            if operations() == before {
                break;
            }
        }
    };
    timeout(PATIENCE, quiet).await.unwrap();
    assert!((1..=3).all(|node| !nodes[0].sees_fenced(node)));
}

#[tokio::test]
async fn a_malformed_message_is_refused_and_the_node_carries_on() {
    let [a, b, _c] = cluster().await;
    let (service, samples) = {
        let network = a.machine.network.lock();
        (network.services[&b.machine.address].clone(), network.samples.clone())
    };
    let refusal = |bytes: Vec<u8>| service.handle(bytes.into()).map(Result::unwrap_err);
    for sample in samples.values() {
        for length in 0..sample.len() {
            assert!(refusal(sample[..length].to_vec()).await.contains("malformed"));
        }
        assert!(refusal([sample, &b"x"[..]].concat()).await.contains("malformed"));
        assert!(refusal([&[0, 2], &sample[2..]].concat()).await.contains("version 2"));
        assert!(PeerService::default().handle(sample.clone()).await.is_ok());
    }
    assert!(refusal(vec![0; PEER_MESSAGE_BYTES_MAX + 1]).await.contains("at most"));
    b.create("t", 1).await;
}

#[tokio::test]
async fn entries_too_long_for_one_message_reach_every_node() {
    let [a, b, c] = cluster().await;
    let long = ConfirmDeleted { sender: b.sender, topics: vec![TopicId([1; 16]); 40_000] };
    join_all((0..4).map(|_| a.insist(long.clone()))).await;
    b.create("t", 1).await;
    until(|| c.has("t")).await;
}
