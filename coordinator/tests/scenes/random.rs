//! Members of both protocols come, go, crash, change their minds and lose answers, while topics
//! grow and coordinators fail. No partition is ever used by two, and in the end each is used by one.
//!
//! `LARCH_SEED=7` runs one seed, and `LARCH_SEEDS=10000` runs more of them.

use fastrand::Rng;
use larch_coordinator::Waiter;
use larch_protocol::ErrorCode;
use larch_protocol::wire::*;

use crate::scene::*;

const TOPICS: [&str; 3] = ["t", "u", "v"];
const STEPS: usize = 250;

struct Member {
    topics: Vec<StrBytes>,
    /// What it reads from.
    using: Places,
    protocol: Protocol,
}

enum Protocol {
    /// Its next heartbeat.
    Consumer(ConsumerGroupHeartbeatRequest),
    /// A cooperative member, and its last answer to a JoinGroup.
    Classic(Stage, JoinGroupResponse),
}

#[derive(Clone, Copy)]
enum Stage {
    MustJoin,
    Joining(Waiter),
    MustSync,
    Syncing(Waiter),
    Settled,
}

struct World {
    scene: Scene,
    random: Rng,
    members: Vec<Member>,
    members_made: usize,
}

#[test]
fn no_partition_is_ever_used_twice_and_the_group_settles() {
    let number = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    let seeds =
        number("LARCH_SEED").map_or(0..number("LARCH_SEEDS").unwrap_or(120), |it| it..it + 1);
    for seed in seeds {
        println!("LARCH_SEED={seed}");
        let (scene, random) = (Scene::new(), Rng::with_seed(seed));
        let mut world = World { scene, random, members: Vec::new(), members_made: 0 };
        // From none of the members to most of them.
        let classic_share = (seed % 4) as u8;
        (0..STEPS).for_each(|_| world.upset(classic_share));
        world.settle();
    }
}

impl World {
    fn upset(&mut self, classic_share: u8) {
        let count = self.members.len();
        let at = self.random.usize(..count.max(1));
        match self.random.u8(..100) {
            roll if count == 0 || (roll < 6 && count < 6) => self.add(classic_share),
            6..9 => {
                let mut member = self.members.remove(at);
                member.leave(&mut self.scene);
            }
            9 => drop(self.members.remove(at)),
            10..13 => {
                self.members[at].topics = self.some_topics();
                self.members[at].interrupt(|stage| matches!(stage, Stage::Settled));
            }
            13..16 => {
                let topic = TOPICS[self.random.usize(..TOPICS.len())];
                let partitions = self.scene.topics.get(topic).map_or(0, |it| it.1);
                self.scene.set_topic(topic, partitions + self.random.u32(1..3));
            }
            16..18 => {
                self.scene.fail_over();
                let waits = |stage| matches!(stage, Stage::Joining(_) | Stage::Syncing(_));
                self.members.iter_mut().for_each(|it| it.interrupt(waits));
            }
            18..20 => self.let_time_pass(),
            roll => self.act(at, roll < 30),
        }
    }

    fn add(&mut self, classic_share: u8) {
        self.members_made += 1;
        let mut request = consumer(&format!("m{}", self.members_made));
        request.rebalance_timeout_ms = i32::MAX;
        request.server_assignor = (self.random.u8(..4) == 0).then(|| "range".into());
        let protocol = match self.random.u8(..4) < classic_share {
            true => Protocol::Classic(Stage::MustJoin, JoinGroupResponse::default()),
            false => Protocol::Consumer(request),
        };
        let topics = self.some_topics();
        self.members.push(Member { topics, using: Places::new(), protocol });
    }

    fn some_topics(&mut self) -> Vec<StrBytes> {
        TOPICS.into_iter().filter(|_| self.random.u8(..4) > 0).map(Into::into).collect()
    }

    fn act(&mut self, at: usize, loses_the_answer: bool) {
        self.members[at].act(&mut self.scene, loses_the_answer);
        let used: Vec<_> = self.members.iter().flat_map(|it| &it.using).collect();
        assert_eq!(used.len(), used.iter().copied().cloned().collect::<Places>().len(), "{used:?}");
    }

    /// Those that live keep their sessions, so only those that have crashed are removed.
    fn let_time_pass(&mut self) {
        for _ in 0..3 {
            for _ in 0..2 {
                (0..self.members.len()).for_each(|at| self.act(at, false));
            }
            self.scene.pass(SESSION_SECONDS / 3);
        }
    }

    fn settle(&mut self) {
        // A classic leader would see that topics have grown.
        (0..3).for_each(|_| self.let_time_pass());
        self.members.iter_mut().for_each(|it| it.interrupt(|it| matches!(it, Stage::Settled)));
        (0..5).for_each(|_| self.let_time_pass());

        let mut wanted = Places::new();
        for member in &self.members {
            assert!(member.using.iter().all(|it| member.topics.contains(&it.0.as_str().into())));
            wanted.extend(partitions_of(&member.topics, &self.scene));
        }
        assert_eq!(self.members.iter().flat_map(|it| it.using.clone()).collect::<Places>(), wanted);
        assert_eq!(self.scene.members(), self.members.len());
        assert!(self.members.is_empty() || self.scene.state() == "Stable");
        let written = self.scene.records_written;
        (0..self.members.len()).for_each(|at| self.act(at, false));
        assert_eq!(self.scene.records_written, written);
    }
}

impl Member {
    /// Has a classic member join again, if it is at such a stage.
    fn interrupt(&mut self, applies: impl Fn(Stage) -> bool) {
        if let Protocol::Classic(stage, _) = &mut self.protocol
            && applies(*stage)
        {
            *stage = Stage::MustJoin;
        }
    }

    fn leave(&mut self, scene: &mut Scene) {
        match &mut self.protocol {
            Protocol::Classic(_, joined) => drop(scene.leave(&joined.member_id)),
            Protocol::Consumer(request) => {
                request.member_epoch = -1;
                scene.beat(request);
            }
        }
    }

    fn act(&mut self, scene: &mut Scene, loses_the_answer: bool) {
        let Member { topics, using, protocol } = self;
        let (stage, joined) = match protocol {
            Protocol::Classic(stage, joined) => (stage, joined),
            Protocol::Consumer(request) => {
                request.subscribed_topic_names = Some(topics.clone());
                let mut next = request.clone();
                match scene.beat(&mut next) {
                    NONE if loses_the_answer => {}
                    NONE => *request = next,
                    // It has lost two epochs' answers in a row.
                    ErrorCode::FENCED_MEMBER_EPOCH => {
                        (request.member_epoch, request.topic_partitions) = (0, Some(Vec::new()));
                    }
                    code => panic!("a live member got {code}"),
                }
                *using = scene.owned(request);
                return;
            }
        };
        let mut after = |code| match code {
            NONE => Stage::Settled,
            ErrorCode::REBALANCE_IN_PROGRESS => Stage::MustJoin,
            ErrorCode::ILLEGAL_GENERATION => {
                using.clear();
                Stage::MustJoin
            }
            code => panic!("a live member got {code}"),
        };
        *stage = match *stage {
            Stage::Settled => after(scene.heartbeat(joined)),
            Stage::MustJoin => {
                let mut request =
                    offering(&joined.member_id, &["coop"], subscription(topics, using));
                request.rebalance_timeout_ms = i32::MAX;
                Stage::Joining(scene.join(&request))
            }
            Stage::Joining(waiter) => match scene.joined(waiter) {
                None => *stage,
                Some(answer) if answer.error_code != 0 => after(ErrorCode(answer.error_code)),
                Some(answer) => {
                    *joined = answer;
                    Stage::MustSync
                }
            },
            Stage::MustSync => Stage::Syncing(scene.sync(joined, &assign(joined, scene))),
            Stage::Syncing(waiter) => match scene.synced(waiter) {
                None => *stage,
                Some(Err(code)) => after(code),
                Some(Ok(share)) => {
                    let had = std::mem::replace(using, places_in(share));
                    if had.is_subset(using) { Stage::Settled } else { Stage::MustJoin }
                }
            },
        };
    }
}

fn partitions_of(topics: &[StrBytes], scene: &Scene) -> Places {
    let count = |topic: &str| scene.topics.get(topic).map_or(0, |it| it.1 as i32);
    topics.iter().flat_map(|it| (0..count(it)).map(|index| (it.to_string(), index))).collect()
}

/// A cooperative leader: a partition that changes hands goes to nobody in this generation.
fn assign(joined: &JoinGroupResponse, scene: &Scene) -> Vec<(StrBytes, bytes::Bytes)> {
    let decode = |bytes| decode_consumer_protocol_subscription(bytes, DecodeLimits::default());
    let said: Vec<_> =
        joined.members.iter().map(|it| decode(it.metadata.clone()).unwrap().1).collect();
    let mut shares = vec![Places::new(); said.len()];
    for (topic, index) in partitions_of(&TOPICS.map(Into::into), scene) {
        let owns = |at: &usize| {
            said[*at]
                .owned_partitions
                .iter()
                .any(|it| *it.topic == topic && it.partitions == [index])
        };
        let takers = (0..said.len()).filter(|&at| said[at].topics.contains(&topic.as_str().into()));
        let taker = takers.cycle().nth(index as usize);
        if let Some(at) = taker.filter(|&at| (0..said.len()).find(owns).is_none_or(|it| it == at)) {
            shares[at].insert((topic, index));
        }
    }
    let ids = joined.members.iter().map(|it| it.member_id.clone());
    ids.zip(shares.iter().map(|share| assignment(share, None))).collect()
}

fn places_in(share: bytes::Bytes) -> Places {
    let (_, it) = decode_consumer_protocol_assignment(share, DecodeLimits::default()).unwrap();
    let each = it.assigned_partitions.iter();
    each.flat_map(|it| it.partitions.iter().map(|&index| (it.topic.to_string(), index))).collect()
}
