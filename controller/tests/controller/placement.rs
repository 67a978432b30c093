//! Where new partitions go, and the plans that move old ones.

use std::collections::{BTreeMap, BTreeSet};

use crate::*;

impl Cluster {
    /// A broker for each letter, which names its rack.
    fn in_racks(racks: &str) -> Cluster {
        let mut cluster = Cluster::of(0);
        cluster.grow(racks);
        cluster
    }

    fn grow(&mut self, racks: &str) {
        for rack in racks.chars() {
            let n = self.brokers.len() as u8 + 1;
            let broker =
                RegisterBroker { rack: Some(rack.into()), ..registration(n.into(), &[10 * n]) };
            let sender = self.apply(broker).unwrap();
            self.brokers.push(sender);
        }
    }

    /// The brokers that each partition has, or is moving to.
    fn targets(&self) -> Vec<Vec<u32>> {
        let partitions = self.image.topics().flat_map(|topic| &topic.partitions);
        partitions.map(|it| it.target().iter().map(|node| node.0).collect()).collect()
    }

    /// For each broker, how many partitions have it among their first `places`.
    fn loads(&self, places: usize) -> Vec<usize> {
        let targets = self.targets();
        let load =
            |node| targets.iter().filter(|it| it.iter().take(places).any(|&n| n == node)).count();
        (1..=self.brokers.len() as u32).map(load).collect()
    }

    /// The fewest racks that any partition is in.
    fn racks_min(&self) -> usize {
        let rack = |&node: &u32| &self.image.broker(NodeId(node)).unwrap().rack;
        self.targets()
            .iter()
            .map(|it| BTreeSet::from_iter(it.iter().map(rack)).len())
            .min()
            .unwrap()
    }

    fn drain(&mut self, node: u32) {
        self.apply(SetDraining { node: NodeId(node), draining: true }).unwrap();
    }

    /// Begins a plan's moves, and gives how many replicas they copy.
    fn begin(&mut self, plan: &[PlannedMove]) -> usize {
        self.apply(Reassign::from(plan)).unwrap().into_iter().for_each(Result::unwrap);
        plan.iter().map(|it| it.to.iter().filter(|node| !it.from.contains(node)).count()).sum()
    }

    /// Has every leader report all of its followers as caught up.
    fn finish(&mut self) {
        let image = self.image.clone();
        for (id, it) in image.topics().flat_map(|topic| topic.partitions_with_ids()) {
            let (seen, caught_up) = (it.partition_epoch, self.brokers.clone());
            let updates =
                vec![(id, it.leader_epoch, Update::InSync { seen, lagging: vec![], caught_up })];
            let sender = self.brokers[it.leader.unwrap().0 as usize - 1];
            assert_eq!(self.apply(UpdatePartitions { sender, updates }), Ok(vec![Ok(())]));
        }
    }
}

const ALL: usize = usize::MAX;

fn gap(loads: &[usize]) -> usize {
    loads.iter().max().unwrap() - loads.iter().min().unwrap()
}

#[test]
fn every_partition_is_in_as_many_racks_as_it_can_be_and_leaders_are_even() {
    for racks in ["a", "aaa", "abc", "aabb", "aaab", "aaaabc", "abbccc", "aaaaabbcd"] {
        let distinct = BTreeSet::from_iter(racks.chars()).len();
        for replicas in 1..=racks.len().min(5) {
            let mut cluster = Cluster::in_racks(racks);
            cluster.create(topic("t", 61, replicas as i16)).unwrap();
            assert_eq!(cluster.racks_min(), distinct.min(replicas), "{racks} {replicas}");
            assert!(gap(&cluster.loads(1)) <= 1, "{racks} {replicas}");
            assert!(cluster.targets().iter().all(|it| BTreeSet::from_iter(it).len() == replicas));
        }
    }
}

#[test]
fn in_even_racks_topics_of_one_partition_give_every_broker_the_same_load() {
    for racks in ["aaaaaa", "aaabbb", "aabbcc"] {
        let mut cluster = Cluster::in_racks(racks);
        for n in 0..24 {
            cluster.create(topic(&format!("t{n}"), 1, 3)).unwrap();
        }
        assert_eq!((cluster.loads(1), cluster.loads(ALL)), (vec![4; 6], vec![12; 6]), "{racks}");
    }
}

#[test]
fn a_dead_brokers_leaderships_fall_to_several_successors() {
    for (racks, most) in [("aaa", 6), ("abc", 6), ("aaaaa", 4), ("aabbcc", 4), ("aaab", 6)] {
        let mut cluster = Cluster::in_racks(racks);
        let before = cluster.create(topic("t", 12 * racks.len() as i32, 3)).unwrap();
        cluster.fence(1);
        let mut gains = BTreeMap::new();
        for (id, _) in before.partitions_with_ids().filter(|(_, it)| it.leader == Some(NodeId(1))) {
            *gains.entry(cluster.image.partition(id).unwrap().leader).or_insert(0) += 1;
        }
        assert_eq!(gains.values().sum::<i32>(), 12);
        assert!(gains.values().all(|&gain| gain <= most), "{racks}: {gains:?}");
    }
}

#[test]
fn unfit_brokers_get_replicas_last_and_draining_ones_never() {
    let mut cluster = Cluster::in_racks("abcdef");
    cluster.drain(1);
    cluster.fence(2);
    cluster.set_state(30, DirState::Offline { reason: "EIO".into() });
    cluster.set_state(40, DirState::Full);
    cluster.create(topic("two", 4, 2)).unwrap();
    assert_eq!(cluster.loads(ALL), [0, 0, 0, 0, 4, 4]);
    cluster.create(topic("three", 2, 3)).unwrap();
    assert_eq!(cluster.loads(ALL), [0, 0, 0, 2, 6, 6]);
    cluster.create(topic("five", 2, 5)).unwrap();
    assert_eq!(
        (cluster.loads(ALL), cluster.loads(1)),
        (vec![0, 2, 2, 4, 8, 8], vec![0, 0, 0, 0, 4, 4])
    );

    let too_wide = cluster.create(topic("six", 1, 6)).unwrap_err();
    assert_eq!(too_wide.code, ErrorCode::INVALID_REPLICATION_FACTOR);
    assert!(too_wide.message.contains("not draining, 5"), "{too_wide}");
    let placement = Placement::Assigned(vec![(0, vec![1])]);
    let named = cluster.create(NewTopic { placement, ..topic("named", 0, 0) });
    assert_eq!(code(&named), ErrorCode::INVALID_REPLICA_ASSIGNMENT);
}

#[test]
fn a_drain_moves_only_that_brokers_replicas_and_keeps_racks_apart() {
    let mut cluster = Cluster::in_racks("aaabbc");
    cluster.create(topic("t", 36, 3)).unwrap();
    let held = cluster.loads(ALL)[0];
    let plan = cluster.image.plan_drain(NodeId(1)).unwrap();
    assert_eq!((plan.len(), cluster.begin(&plan)), (held, held));
    assert_eq!((&cluster.loads(ALL)[..3], cluster.racks_min()), (&[0, 18, 18][..], 3));
    assert!(gap(&cluster.loads(1)[1..]) <= 2, "{:?}", cluster.loads(1));
    assert_eq!(cluster.image.plan_drain(NodeId(1)), Ok(vec![]));

    // A second drain redirects the moves that the first sent its way.
    cluster.drain(1);
    cluster.begin(&cluster.image.plan_drain(NodeId(2)).unwrap());
    assert_eq!((&cluster.loads(ALL)[..3], cluster.racks_min()), (&[0, 0, 36][..], 3));
}

#[test]
fn a_drain_is_refused_when_too_few_brokers_would_remain() {
    let mut cluster = Cluster::in_racks("aaaaa");
    cluster.placed_on("t", &[1, 2, 3], &[]);
    cluster.drain(4);
    cluster.fence(5);
    let refusal = cluster.image.plan_drain(NodeId(1)).unwrap_err();
    assert!(refusal.message.contains("too few brokers") && refusal.message.contains("t:0"));
    assert_eq!(code(&cluster.image.plan_drain(NodeId(9))), ErrorCode::BROKER_ID_NOT_REGISTERED);
}

#[test]
fn a_rebalance_fills_new_brokers_with_the_fewest_copies_from_every_topic() {
    for (old, new, copies) in [("aaa", "a", 45), ("abc", "abc", 90), ("aaaa", "aa", 60)] {
        let mut cluster = Cluster::in_racks(old);
        for name in ["t", "u", "v"] {
            cluster
                .create(NewTopic { id: TopicId([name.as_bytes()[0]; 16]), ..topic(name, 20, 3) })
                .unwrap();
        }
        let racks = cluster.racks_min();
        assert_eq!(cluster.image.plan_rebalance(), []);
        cluster.grow(new);
        assert_eq!(cluster.begin(&cluster.image.plan_rebalance()), copies, "{old} {new}");
        assert_eq!((gap(&cluster.loads(ALL)), gap(&cluster.loads(1))), (0, 0), "{old} {new}");
        assert_eq!(cluster.racks_min(), racks);
        cluster.finish();
        assert_eq!(cluster.image.plan_rebalance(), []);

        let newest = cluster.brokers.last().unwrap().node;
        let share = |it: &Arc<Topic>| {
            it.partitions.iter().filter(|it| it.replica(newest).is_some()).count()
        };
        let shares = Vec::from_iter(cluster.image.topics().map(share));
        assert!(shares.iter().all(|&share| share >= 5), "{old} {new}: {shares:?}");
    }
}

#[test]
fn a_rebalance_puts_racks_before_evenness() {
    let mut cluster = Cluster::in_racks("aaa");
    cluster.create(topic("t", 12, 2)).unwrap();
    cluster.grow("b");
    assert_eq!(cluster.begin(&cluster.image.plan_rebalance()), 12);
    assert_eq!((cluster.loads(ALL), cluster.loads(1)), (vec![4, 4, 4, 12], vec![3; 4]));
}

#[test]
fn leaderships_are_passed_along_where_the_busiest_and_the_idlest_share_nothing() {
    let mut cluster = Cluster::in_racks("aaaa");
    for (name, nodes) in [("t", [1, 2]), ("u", [1, 4]), ("v", [2, 3]), ("w", [4, 3])] {
        cluster.placed_on(name, &nodes, &[]);
    }
    assert_eq!(cluster.begin(&cluster.image.plan_rebalance()), 0);
    assert_eq!(cluster.loads(1), [1; 4]);
}

#[test]
fn a_rebalance_empties_draining_brokers_and_leaves_alone_what_is_away_or_moving() {
    let mut cluster = Cluster::in_racks("aaaa");
    let [moving, ..] = [("t", 1), ("u", 1), ("v", 2), ("w", 2)]
        .map(|(name, node)| cluster.placed_on(name, &[node], &[]));
    cluster.apply(Reassign { partitions: vec![(moving, Some(vec![1, 3]))] }).unwrap();
    cluster.drain(1);
    cluster.fence(2);
    let plan = cluster.image.plan_rebalance();
    assert_eq!(
        Vec::from_iter(plan.iter().map(|it| (&*it.topic, &it.to[..]))),
        [("u", &[NodeId(4)][..])]
    );
}

#[test]
fn a_rebalance_of_many_brokers_copies_only_what_the_new_ones_get() {
    let mut cluster = Cluster::of(0);
    let join = |cluster: &mut Cluster, nodes: std::ops::Range<u32>| {
        for node in nodes {
            let rack = Some((node % 3).to_string());
            cluster.apply(RegisterBroker { rack, ..registration(node, &[]) }).unwrap();
        }
    };
    join(&mut cluster, 0..90);
    cluster.create(topic("t", 5000, 3)).unwrap();
    join(&mut cluster, 90..99);
    let copies = cluster.begin(&cluster.image.plan_rebalance());
    let (mut replicas, mut leads) = ([0; 99], [0; 99]);
    for target in cluster.targets() {
        target.iter().for_each(|&node| replicas[node as usize] += 1);
        leads[target[0] as usize] += 1;
    }
    assert_eq!((gap(&replicas), gap(&leads), cluster.racks_min()), (1, 1, 3));
    assert_eq!(copies, replicas[90..].iter().sum::<usize>());
}
