//! Plays a script on one partition, with regular time and every invariant checked.
//!
//! Brokers are `a`, `b` and `c`, and `a` leads at first; the only voter is a fourth. A word is a
//! batch, with a record for each letter. A line is a command, and after `=>` what it must give.
//! At the end all faults stop, and the partition must become whole. With `transactions`, their
//! coordinator has a partition on the same brokers, and the last of those leads it at first.

use std::collections::BTreeMap;

use larch_controller::topic_config::Durability;
use larch_controller::{ElectLeaders, Election};
use larch_coordinator::transactions::Ending;
use larch_protocol::batch::Outcome;
use larch_protocol::{NodeId, Offset};

use crate::clients::batch_id;
use crate::exchange::{Answer, Call};
use crate::schedule::{Hold, Scope};
use crate::shard::Question;
use crate::stored::segments;
use crate::transact::{NEW_EPOCH, Task};
use crate::world::{Setup, Topic, World, node_id, node_index, partition_id};

/// After each command: enough for a round of replication, and far less than any timeout.
const SETTLE_MS: u64 = 30;
const TRANSACTION_TIMEOUT_MS: i32 = 5000;

struct Play {
    world: World,
    /// Each batch's word, by its id.
    words: BTreeMap<i64, String>,
}

/// The first line is `start`, with the replicas, and perhaps `min=2`, `page-cache`,
/// `no-journal`, `rebuilds` and `transactions`.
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

fn describe(answer: Option<Answer>) -> String {
    answer
        .map_or("pending".into(), |it| it.map_or_else(|code| format!("{code:?}"), |_| "ok".into()))
}

fn millis(span: &str) -> u64 {
    humantime::parse_duration(span).unwrap().as_millis() as u64
}

impl Play {
    fn start(line: &str) -> Play {
        let (brokers, durability) = (Vec::new(), Durability::Fsync);
        let mut topic = Topic { brokers, min_in_sync: 1, durability, segment_bytes: 1 << 20 };
        let (mut journals, mut rebuild_after_ms, mut transacts) = (true, None, false);
        for word in line.strip_prefix("start ").unwrap().split(' ') {
            match word.strip_prefix("min=") {
                Some(minimum) => topic.min_in_sync = minimum.parse().unwrap(),
                None if word == "page-cache" => topic.durability = Durability::PageCache,
                None if word == "no-journal" => journals = false,
                None if word == "rebuilds" => rebuild_after_ms = Some(100),
                None if word == "transactions" => transacts = true,
                None => topic.brokers.push(broker(word)),
            }
        }
        let brokers = topic.brokers.iter().rev().copied().collect();
        let coordinated = transacts.then_some(Topic { brokers, ..topic });
        let (voters, topics) = (vec![3], [topic].into_iter().chain(coordinated).collect());
        let (seed, brokers, traced) = (0, 4, true);
        let setup =
            Setup { seed, brokers, voters, topics, transacts, journals, rebuild_after_ms, traced };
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
        if let Some(answer) = self.transact(command) {
            return answer;
        }
        self.act(command);
        self.world.run_for(SETTLE_MS);
        if let ["produce", _, word, ..] = command { self.outcome(word) } else { String::new() }
    }

    /// Has the latest instance of the transactional producer make a call, and gives the answer.
    fn transact(&mut self, command: &[&str]) -> Option<String> {
        let world = &mut self.world;
        let latest = world.producers.instances.len().checked_sub(1);
        let (i, tasks) = match *command {
            ["init", ending] => {
                let ending = if ending == "same-epoch" { Ending::SameEpoch } else { NEW_EPOCH };
                (world.new_instance(0, ending, TRANSACTION_TIMEOUT_MS), vec![Task::Begin])
            }
            ["write", word] => {
                (latest?, world.producers.instances[latest?].write(0, word.len(), 100))
            }
            ["begin"] => (latest?, vec![Task::Begin]),
            ["commit"] => (latest?, vec![Task::End(Outcome::Commit), Task::Begin]),
            ["abort"] => (latest?, vec![Task::End(Outcome::Abort), Task::Begin]),
            ["repeat", "commit"] => return Some(self.repeat_commit(latest?)),
            _ => return None,
        };
        world.assign(i, tasks);
        world.run_for(2 * SETTLE_MS);
        let instance = &world.producers.instances[i];
        let written = instance.calls.iter().rev().find_map(|call| match call {
            Call::Produce(_, batch, _) => Some(batch_id(batch)),
            Call::Ask(_) => None,
        });
        if let ["write", word] = *command {
            self.words.entry(written?).or_insert(word.into());
        }
        Some(describe(instance.answer.filter(|_| !instance.is_busy())))
    }

    fn repeat_commit(&mut self, i: usize) -> String {
        let mut calls = self.world.producers.instances[i].calls.iter().rev();
        let call = calls.find(|it| matches!(it, Call::Ask(Question::End { .. }))).unwrap().clone();
        self.world.call(call, move |world, it| world.producers.instances[i].answer = Some(it));
        self.world.run_for(SETTLE_MS);
        describe(self.world.producers.instances[i].answer)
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
            ["stable", n] => {
                let log = &self.world.seat(broker(n), 0).unwrap().log;
                log.last_stable(log.committed()).to_string()
            }
            ["committed", n] => {
                let log = self.world.seat(broker(n), 0).unwrap().log.clone();
                let (mut next, mut words) = (log.positions().start, Vec::new());
                while let Some((end, ids)) =
                    self.world.read_committed((broker(n), 0), &log, next, 1)
                {
                    next = end;
                    words.extend(ids.iter().map(|id| self.words[id].clone()));
                }
                words.join(" ")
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
