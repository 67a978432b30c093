//! The state machine's rules.

use larch_protocol::ProducerId;

use crate::*;

impl Cluster {
    /// A topic of one partition, with a replica in every broker's first directory.
    fn placed(&mut self, name: &str) -> PartitionId {
        self.placed_on(name, &Vec::from_iter(1..=self.brokers.len() as i32), &[])
    }

    /// The leader and its epoch.
    fn lead(&self, id: PartitionId) -> (Option<u32>, u32) {
        let partition = self.image.partition(id).unwrap();
        (partition.leader.map(|node| node.0), partition.leader_epoch.0)
    }

    fn replica(&self, id: PartitionId) -> Replica {
        self.image.partition(id).unwrap().replicas[0]
    }

    fn dirs(&self) -> Vec<u8> {
        self.image.broker(NodeId(1)).unwrap().dirs.iter().map(|dir| dir.id.0[0]).collect()
    }
}

fn offline() -> DirState {
    DirState::Offline { reason: "EIO".into() }
}

#[test]
fn registering_again_raises_the_epochs_and_fences_the_old_process() {
    let mut cluster = Cluster::of(2);
    let (id, old) = (cluster.placed("t"), cluster.brokers[0]);
    cluster.apply(registration(2, &[20])).unwrap();
    assert_eq!(cluster.lead(id), (Some(1), 0));
    let new = cluster.apply(registration(1, &[10])).unwrap();
    assert_eq!(cluster.lead(id), (Some(1), 1));

    let updates = || vec![(id, LeaderEpoch(1), Update::Reopened)];
    let raise = |sender| UpdatePartitions { sender, updates: updates() };
    assert_eq!(code(&cluster.apply(raise(old))), ErrorCode::STALE_BROKER_EPOCH);
    let stranger = Sender { node: NodeId(9), ..new };
    assert_eq!(code(&cluster.apply(raise(stranger))), ErrorCode::BROKER_ID_NOT_REGISTERED);
    assert_eq!(cluster.apply(raise(new)), Ok(vec![Ok(())]));
    assert_eq!(cluster.lead(id), (Some(1), 2));
}

#[test]
fn a_broker_that_does_not_fit_the_cluster_is_refused() {
    let mut cluster = Cluster::of(1);
    let other = ClusterId([8; 16]);
    let relative = vec![DirReport { path: "data".into(), ..report(20) }];
    for (proposal, expected) in [
        (
            RegisterBroker { cluster: other, ..registration(2, &[]) },
            ErrorCode::INCONSISTENT_CLUSTER_ID,
        ),
        (RegisterBroker { formats: 2..=3, ..registration(2, &[]) }, ErrorCode::UNSUPPORTED_VERSION),
        (RegisterBroker { dirs: relative, ..registration(2, &[]) }, ErrorCode::INVALID_REQUEST),
        (registration(2, &[20, 20]), ErrorCode::INVALID_REQUEST),
        (registration(2, &[10]), ErrorCode::INVALID_REQUEST),
    ] {
        assert_eq!(code(&cluster.apply(proposal)), expected);
    }
    let again = cluster.apply(FormCluster { cluster: other, format_version: 1 });
    assert_eq!(code(&again), ErrorCode::INCONSISTENT_CLUSTER_ID);
}

#[test]
fn a_sole_replica_leads_only_while_its_directory_is_in_service() {
    let mut cluster = Cluster::of(1);
    let id = cluster.placed("t");
    cluster.set_state(10, DirState::Full);
    assert_eq!(cluster.lead(id), (Some(1), 0));
    cluster.set_state(10, offline());
    assert_eq!(cluster.lead(id), (None, 1));
    cluster.set_state(10, DirState::Online);
    assert_eq!(cluster.lead(id), (Some(1), 2));

    let flags = |sender, held_offline, draining| SetDirFlags {
        sender,
        dir: dir(10),
        held_offline,
        draining,
    };
    cluster.apply(flags(cluster.brokers[0], Some(true), Some(true))).unwrap();
    let sender = cluster.apply(registration(1, &[10])).unwrap();
    assert_eq!(cluster.lead(id), (None, 3));
    cluster.apply(flags(sender, Some(false), None)).unwrap();
    assert_eq!(cluster.lead(id), (Some(1), 4));
    assert!(cluster.image.broker(NodeId(1)).unwrap().dirs[0].draining);
}

#[test]
fn a_replica_that_left_the_in_sync_set_does_not_lead() {
    let mut cluster = Cluster::of(2);
    let id = cluster.placed("t");
    cluster.set_state(10, offline());
    assert_eq!(cluster.lead(id), (Some(2), 1));
    cluster.set_state(20, offline());
    cluster.set_state(10, DirState::Online);
    assert_eq!(cluster.lead(id), (None, 2));
    assert_eq!(cluster.image.partition(id).unwrap().eligible, [NodeId(2)]);
}

#[test]
fn a_directory_that_is_no_longer_listed_stays_while_replicas_name_it() {
    let mut cluster = Cluster::of(1);
    let id = cluster.placed("t");
    let sender = cluster.apply(registration(1, &[12])).unwrap();
    assert_eq!((cluster.dirs(), cluster.lead(id)), (vec![12, 10], (None, 1)));
    cluster.apply(AddDir { sender, dir: report(10) }).unwrap();
    assert_eq!(cluster.lead(id), (Some(1), 2));

    let new_disk = DirReport { id: dir(13), ..report(10) };
    cluster.apply(AddDir { sender, dir: new_disk }).unwrap();
    assert_eq!((cluster.dirs(), cluster.lead(id)), (vec![12, 13, 10], (None, 3)));
    assert_eq!(cluster.image.broker(NodeId(1)).unwrap().dir_at("/data/10").unwrap().id, dir(13));
    cluster.apply(deletion("t")).unwrap();
    assert_eq!(cluster.dirs(), [12, 13]);
}

#[test]
fn forgetting_a_directory_has_its_replicas_created_anew() {
    let mut cluster = Cluster::of(1);
    let (id, sender) = (cluster.placed("t"), cluster.brokers[0]);
    let record = || RecordReplicaDirs { sender, replicas: vec![(id, dir(11)), (id, dir(99))] };
    let codes = |results: Each| results.iter().map(code).collect::<Vec<_>>();
    let refused = [ErrorCode::INVALID_UPDATE_VERSION, ErrorCode::LOG_DIR_NOT_FOUND];
    assert_eq!(codes(cluster.apply(record()).unwrap()), refused);

    let forget = || ForgetDir { sender, dir: dir(10) };
    assert_eq!(code(&cluster.apply(forget())), ErrorCode::INVALID_REQUEST);
    cluster.set_state(10, offline());
    cluster.apply(forget()).unwrap();
    assert_eq!((cluster.dirs(), cluster.lead(id)), (vec![11], (Some(1), 2)));
    assert_eq!(cluster.replica(id).dir, None);
    cluster.apply(record()).unwrap();
    assert_eq!(cluster.replica(id).dir, Some(dir(11)));
}

#[test]
fn only_the_pending_move_commits_and_it_commits_once() {
    let mut cluster = Cluster::of(1);
    let (partition, sender) = (cluster.placed("t"), cluster.brokers[0]);
    let begin = |id, to| BeginMove { sender, partition, id: MoveId(id), target: dir(to) };
    let cancel = |id| CancelMove { sender, partition, id: MoveId(id) };
    let commit = |id| CommitMove { sender, partition, id: MoveId(id) };

    cluster.apply(begin(1, 11)).unwrap();
    cluster.apply(cancel(1)).unwrap();
    assert_eq!(code(&cluster.apply(commit(1))), ErrorCode::INVALID_UPDATE_VERSION);
    cluster.apply(begin(2, 11)).unwrap();
    cluster.apply(begin(3, 11)).unwrap();
    cluster.apply(cancel(2)).unwrap();
    assert_eq!(code(&cluster.apply(commit(2))), ErrorCode::INVALID_UPDATE_VERSION);
    assert_eq!(cluster.replica(partition).moving, Some(Move { id: MoveId(3), target: dir(11) }));

    cluster.set_state(11, offline());
    assert_eq!(code(&cluster.apply(commit(3))), ErrorCode::KAFKA_STORAGE_ERROR);
    assert_eq!(cluster.replica(partition).dir, Some(dir(10)));
    cluster.set_state(11, DirState::Online);
    cluster.apply(commit(3)).unwrap();
    let committed = cluster.image.clone();
    cluster.apply(commit(3)).unwrap();
    assert_eq!(code(&cluster.apply(cancel(3))), ErrorCode::INVALID_UPDATE_VERSION);
    assert_eq!(cluster.image, committed);
    assert_eq!(cluster.replica(partition).dir, Some(dir(11)));

    cluster.apply(begin(4, 10)).unwrap();
    cluster.apply(begin(5, 11)).unwrap();
    assert_eq!(cluster.replica(partition).moving, None);
}

#[test]
fn each_topic_of_a_request_gets_its_own_answer() {
    let mut cluster = Cluster::of(2);
    cluster.create(topic("old", 1, 1)).unwrap();
    let assigned = |name, partitions: &[(i32, &[i32])]| {
        let partitions = partitions.iter().map(|&(index, on)| (index, on.to_vec())).collect();
        NewTopic { placement: Placement::Assigned(partitions), ..topic(name, 0, 0) }
    };
    let (topics, expected): (Vec<_>, Vec<_>) = [
        (topic("a.b", 2, 2), ErrorCode::NONE),
        (topic("a_b", 1, 1), ErrorCode::INVALID_TOPIC_EXCEPTION),
        (topic("..", 1, 1), ErrorCode::INVALID_TOPIC_EXCEPTION),
        (topic("old", 1, 1), ErrorCode::TOPIC_ALREADY_EXISTS),
        (topic("twice", 1, 1), ErrorCode::INVALID_REQUEST),
        (topic("twice", 1, 1), ErrorCode::INVALID_REQUEST),
        (topic("none", -2, 1), ErrorCode::INVALID_PARTITIONS),
        (topic("huge", i32::MAX, 1), ErrorCode::INVALID_PARTITIONS),
        (topic("bare", 1, 0), ErrorCode::INVALID_REPLICATION_FACTOR),
        (topic("wide", 1, 3), ErrorCode::INVALID_REPLICATION_FACTOR),
        (assigned("given", &[(1, &[1]), (0, &[2])]), ErrorCode::NONE),
        (assigned("empty", &[]), ErrorCode::INVALID_PARTITIONS),
        (assigned("gap", &[(1, &[1])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (assigned("same", &[(0, &[1, 1])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (assigned("absent", &[(0, &[3])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (assigned("uneven", &[(0, &[1]), (1, &[1, 2])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
    ]
    .into_iter()
    .unzip();
    let results = cluster.apply(creation(topics)).unwrap();
    assert_eq!(results.iter().map(code).collect::<Vec<_>>(), expected);
    assert_eq!((cluster.image.topics().len(), cluster.image.partition_count()), (3, 5));
    assert!(cluster.image.topic_named("a_b").is_none());
    assert_eq!(cluster.image.topic_named("given").unwrap().partitions[0].leader, Some(NodeId(2)));
}

#[test]
fn leaders_are_spread_over_brokers_and_replicas_over_racks() {
    let mut cluster = Cluster::of(0);
    for (node, rack) in [(1, "a"), (2, "a"), (3, "b"), (4, "b")] {
        cluster
            .apply(RegisterBroker { rack: Some(rack.into()), ..registration(node, &[]) })
            .unwrap();
    }
    let mut place = |name| {
        let created = cluster.create(topic(name, 1, 2)).unwrap();
        created.partitions[0].isr.iter().map(|node| node.0).collect::<Vec<_>>()
    };
    assert_eq!(["a", "b", "c", "d"].map(&mut place), [[1, 3], [3, 2], [2, 4], [4, 1]]);
}

#[test]
fn partitions_can_only_be_added() {
    let mut cluster = Cluster::of(2);
    cluster.create(topic("t", 2, 1)).unwrap();
    let mut grow = |name: &str, count, assignments| {
        let topics = vec![NewPartitions { name: name.into(), count, assignments }];
        cluster.apply(CreatePartitions { topics }).unwrap().remove(0)
    };
    assert_eq!(code(&grow("u", 3, None)), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    for count in [-1, 1, 2, i32::MAX] {
        assert_eq!(code(&grow("t", count, None)), ErrorCode::INVALID_PARTITIONS);
    }
    for given in [vec![], vec![vec![1, 2]], vec![vec![3]]] {
        assert_eq!(code(&grow("t", 3, Some(given))), ErrorCode::INVALID_REPLICA_ASSIGNMENT);
    }
    assert_eq!(grow("t", 3, Some(vec![vec![2]])).unwrap().partitions[2].isr, [NodeId(2)]);
    assert_eq!(grow("t", 5, None).unwrap().partitions.len(), 5);
}

#[test]
fn a_full_cluster_refuses_more_and_shares_what_a_change_leaves_alone() {
    let mut cluster = Cluster::of(1);
    for n in 0..PARTITIONS_PER_CLUSTER_MAX / PARTITIONS_PER_TOPIC_MAX {
        cluster.create(topic(&format!("t{n}"), PARTITIONS_PER_TOPIC_MAX as i32, 1)).unwrap();
    }
    assert_eq!(code(&cluster.create(topic("more", 1, 1))), ErrorCode::POLICY_VIOLATION);

    let before = cluster.image.clone();
    let partitions =
        vec![(first_partition(before.topic_named("t3").unwrap()), Election::Of(NodeId(1)))];
    cluster.apply(ElectLeaders { partitions }).unwrap();
    cluster.set_state(10, offline());
    let changed =
        cluster.image.topics().filter(|it| !Arc::ptr_eq(it, before.topic(it.id).unwrap()));
    assert_eq!(changed.map(|topic| &topic.name).collect::<Vec<_>>(), ["t3"]);
}

#[test]
fn a_tombstone_stays_until_every_broker_has_confirmed() {
    let mut cluster = Cluster::of(2);
    let id = cluster.placed("t").topic;
    let topics =
        vec![TopicRef::Id(id), TopicRef::Id(TopicId::random()), TopicRef::Name("u".into())];
    let codes: Vec<_> = cluster.apply(DeleteTopics { topics }).unwrap().iter().map(code).collect();
    assert_eq!(
        codes,
        [ErrorCode::NONE, ErrorCode::UNKNOWN_TOPIC_ID, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION]
    );
    cluster.create(topic("t", 1, 1)).unwrap();
    for sender in cluster.brokers.clone() {
        assert!(cluster.image.is_deleted(id));
        cluster.apply(ConfirmDeleted { sender, topics: vec![id] }).unwrap();
    }
    assert!(!cluster.image.is_deleted(id));
}

#[test]
fn blocks_of_producer_ids_never_overlap() {
    let mut cluster = Cluster::of(2);
    let mut take = |sender| cluster.apply(AllocateProducerIds { sender, count: 1000 }).unwrap();
    let senders = Cluster::of(2).brokers;
    assert_eq!(take(senders[1]), ProducerId(0)..ProducerId(1000));
    assert_eq!(take(senders[0]), ProducerId(1000)..ProducerId(2000));
}
