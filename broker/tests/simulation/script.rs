//! Plays a script on one partition, with regular time and every invariant checked.
//!
//! Brokers are `a`, `b` and `c`, and `a` leads at first; the only voter is a fourth. A word is a
//! batch, with a record for each letter. A line is a command, and after `=>` what it must give.
//! At the end all faults stop, and the partition must become whole.

use std::collections::BTreeMap;

use larch_controller::topic_config::Durability;
use larch_controller::{ElectLeaders, Election};
use larch_protocol::{NodeId, Offset};

use crate::schedule::{Hold, Scope};
use crate::stored::segments;
use crate::world::{Setup, Topic, World, node_id, node_index, partition_id};

/// After each command: enough for a round of replication, and far less than any timeout.
const SETTLE_MS: u64 = 30;

struct Play {
    world: World,
    /// Each batch's word, by its id.
    words: BTreeMap<i64, String>,
}

/// The first line is `start`, with the replicas, and perhaps `min=2`, `page-cache`,
/// `no-journal` and `rebuilds`.
pub fn scenario(script: &str) {
    let mut lines = script.lines().map(str::trim).filter(|line| !line.is_empty());
    let mut play = Play::start(lines.next().unwrap());
    for line in lines {
        let (command, expected) = line.split_once("=>").unwrap_or((line, ""));
        let given = play.obey(&command.split_whitespace().collect::<Vec<_>>());
        assert_eq!(given, expected.trim(), "at `{line}`");
    }
    play.world.recover();
}

fn broker(name: &str) -> usize {
    ["a", "b", "c"].iter().position(|it| *it == name).expect("brokers are a, b and c")
}

fn names(nodes: impl IntoIterator<Item = NodeId>) -> String {
    let mut names: Vec<_> = nodes.into_iter().map(|it| ["a", "b", "c"][node_index(it)]).collect();
    names.sort();
    if names.is_empty() { "none".into() } else { names.join(" ") }
}

fn millis(span: &str) -> u64 {
    humantime::parse_duration(span).unwrap().as_millis() as u64
}

impl Play {
    fn start(line: &str) -> Play {
        let (brokers, durability) = (Vec::new(), Durability::Fsync);
        let mut topic = Topic { brokers, min_in_sync: 1, durability, segment_bytes: 1 << 20 };
        let (mut journals, mut rebuild_after_ms) = (true, None);
        for word in line.strip_prefix("start ").unwrap().split(' ') {
            match word.strip_prefix("min=") {
                Some(minimum) => topic.min_in_sync = minimum.parse().unwrap(),
                None if word == "page-cache" => topic.durability = Durability::PageCache,
                None if word == "no-journal" => journals = false,
                None if word == "rebuilds" => rebuild_after_ms = Some(100),
                None => topic.brokers.push(broker(word)),
            }
        }
        let (voters, topics) = (vec![3], vec![topic]);
        let setup =
            Setup { seed: 0, brokers: 4, voters, topics, journals, rebuild_after_ms, traced: true };
        let mut world = World::new(setup);
        world.boot();
        world.run_for(SETTLE_MS);
        Play { world, words: BTreeMap::new() }
    }

    fn obey(&mut self, command: &[&str]) -> String {
        self.world.note(format_args!("> {}", command.join(" ")));
        if let Some(answer) = self.ask(command) {
            return answer;
        }
        self.act(command);
        self.world.run_for(SETTLE_MS);
        if let ["produce", _, word, ..] = command { self.outcome(word) } else { String::new() }
    }

    fn act(&mut self, command: &[&str]) {
        let world = &mut self.world;
        match *command {
            ["wait", span] => world.run_for(millis(span)),
            ["produce", n, word] | ["produce", n, word, "acks=1"] => {
                let id = world.produce(broker(n), 0, word.len(), command.len() == 3);
                self.words.insert(id, word.into());
            }
            ["send", ref words @ ..] => {
                self.words
                    .extend(words.iter().map(|&word| (world.send(0, word.len()), word.into())));
            }
            ["load", n, span] => {
                let n = broker(n);
                for delay_ms in (0..millis(span)).step_by(2) {
                    world.after(delay_ms, Scope::World, "load", move |it| {
                        _ = it.produce(n, 0, 1, true)
                    });
                }
            }
            ["trim", n, start] => world.trim(broker(n), 0, Offset(start.parse().unwrap())),
            ["elect", n] => {
                let partitions = vec![(partition_id(0), Election::Of(node_id(broker(n))))];
                assert_eq!(world.commit(ElectLeaders { partitions }), Some(Ok(vec![Ok(())])));
            }
            ["move", n] => world.begin_move(broker(n), 0),
            ["save-epochs", n] => {
                let now_ms = world.schedule.wall_ms();
                world.seat(broker(n), 0).unwrap().log.checkpoint_if_due(now_ms).unwrap();
            }
            ["crash", n] => world.kill(broker(n)),
            ["power-cut", n] => world.cut_power(broker(n)),
            ["stop", n] => world.stop(broker(n), |_| ()),
            ["restart", n] => world.start(broker(n)),
            ["offline", n] => {
                let d = world.seat(broker(n), 0).unwrap().d;
                world.take_offline(broker(n), d);
            }
            ["online", n] => (0..2).for_each(|d| world.open_dir(broker(n), d)),
            ["checkpoint", n] => {
                let now_ms = world.schedule.wall_ms();
                world.seat(broker(n), 0).unwrap().log.checkpoint(now_ms).unwrap();
            }
            ["rot", n, offset] => world.rot_batch(broker(n), 0, Offset(offset.parse().unwrap())),
            ["wipe", n] => world.lose_folder(broker(n), 0),
            ["rot", n] => world.rot(broker(n), 0),
            ["tear", n] => {
                for disk in world.nodes[broker(n)].dirs.iter().map(|dir| &dir.disk) {
                    let Some((_, last)) = segments(disk, 0).pop() else { continue };
                    disk.overwrite(&last, &[disk.contents(&last).unwrap(), vec![7; 20]].concat());
                }
            }
            ["isolate", n] => world.set_cut(&world.links_of(broker(n)), true),
            ["cut", from, "to", to] => world.set_cut(&[(broker(from), broker(to))], true),
            ["heal"] => world.set_cut(&Vec::from_iter(world.cuts.clone()), false),
            ["pause", n] => world.hold(broker(n), Hold::Process),
            ["hang", n] => world.hold(broker(n), Hold::Disks),
            ["hold", n, step] => world.hold(broker(n), Hold::Step(step.into())),
            ["resume", n] => world.release(broker(n)),
            _ => panic!("{command:?} is no command"),
        }
    }

    fn ask(&mut self, question: &[&str]) -> Option<String> {
        let partition = self.world.partition(0).clone();
        Some(match *question {
            ["leader"] => names(partition.leader),
            ["in-sync"] => names(partition.isr),
            ["eligible"] => names(partition.eligible),
            ["doubted"] => {
                names(partition.replicas.iter().filter(|it| it.doubted).map(|it| it.node))
            }
            ["rebuilding"] => {
                names(partition.replicas.iter().filter(|it| it.rebuild.is_some()).map(|it| it.node))
            }
            ["damaged"] => {
                let mut log = |node| Some(self.world.seat(node_index(node), 0)?.log.clone());
                names(
                    partition
                        .nodes()
                        .filter(|&it| log(it).is_some_and(|it| !it.damage().is_empty())),
                )
            }
            ["outcome", ref words @ ..] => {
                words.iter().map(|word| self.outcome(word)).collect::<Vec<_>>().join(", ")
            }
            ["count", ref what @ ..] => {
                self.world.counts.get(&*what.join(" ")).unwrap_or(&0).to_string()
            }
            ["watermark", n] => {
                let seat = self.world.seat(broker(n), 0).unwrap();
                let known = seat.machine.knows_the_watermark(&seat.log);
                if known { seat.log.committed().to_string() } else { "unknown".into() }
            }
            ["log", n] => {
                let seat = self.world.seat(broker(n), 0).unwrap();
                let start = seat.log.positions().start;
                let words = seat.stored.from(start).iter().map(|batch| {
                    &self.words[&batch.base_timestamp]
                        [start.0.saturating_sub(batch.base_offset.0) as usize..]
                });
                words.collect::<Vec<_>>().join(" ")
            }
            _ => return None,
        })
    }

    fn outcome(&self, word: &str) -> String {
        let (id, _) = self.words.iter().find(|(_, known)| *known == word).unwrap();
        match self.world.clients.outcomes.get(id) {
            None => "pending".into(),
            Some(Ok(offset)) => format!("offset {offset}"),
            Some(Err(refusal)) => format!("{refusal:?}"),
        }
    }
}

impl Drop for Play {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.world.trace.iter().flatten().for_each(|line| println!("{line}"));
        }
    }
}
