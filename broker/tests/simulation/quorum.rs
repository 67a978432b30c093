//! The metadata quorum, as one log of images that grows while a majority of voters is together.
//!
//! Each broker applies the log after its own delay. Proposals and answers can be slow or lost.

use std::rc::Rc;

use larch_controller::{
    FORMAT_VERSION, FormCluster, Image, Partition, Proposal, Rejection, Sender, SetFenced,
};

use crate::schedule::{Hold, Scope};
use crate::world::{CLUSTER, SESSION_MS, World, node_id, partition_id};

/// `None` if the proposer cannot know whether it has taken effect, or yet will.
pub type Outcome<P> = Option<Result<<P as Proposal>::Output, Rejection>>;

pub struct Quorum {
    voters: Vec<usize>,
    leader: Option<usize>,
    log: Vec<Rc<Image>>,
}

impl Quorum {
    pub fn new(voters: Vec<usize>) -> Quorum {
        let form = FormCluster { cluster: CLUSTER, format_version: FORMAT_VERSION };
        Quorum { voters, leader: None, log: vec![Image::default().after(form).unwrap().0.into()] }
    }
}

impl World {
    /// The newest image.
    pub fn image(&self) -> Rc<Image> {
        self.quorum.log[self.quorum.log.len() - 1].clone()
    }

    /// The image that a broker has.
    pub fn image_at(&self, n: usize) -> Rc<Image> {
        self.quorum.log[self.nodes[n].applied].clone()
    }

    /// A partition in the newest image.
    pub fn partition(&self, p: usize) -> &Partition {
        self.quorum.log[self.quorum.log.len() - 1].partition(partition_id(p)).unwrap()
    }

    /// Has a broker propose what `make` gives when the proposal reaches the controller.
    pub fn propose<P: Proposal>(
        &mut self,
        n: usize,
        make: impl FnOnce(&World) -> P + 'static,
        then: impl FnOnce(&mut World, Outcome<P>) + 'static,
    ) {
        let scope = self.process_scope(n).unwrap();
        let luck = if self.random.u32(..500) < self.roughness { self.random.u8(..3) } else { 3 };
        if !self.reaches_quorum(n) || luck == 0 {
            self.count("lost proposal");
            return self.after(SESSION_MS, scope, "time out", |world| then(world, None));
        }
        if luck == 1 {
            self.count("late proposal");
            let delay_ms = self.random.u64(..4 * SESSION_MS);
            self.after(delay_ms, Scope::World, "commit", |world| drop(world.commit(make(world))));
            return self.after(SESSION_MS, scope, "time out", |world| then(world, None));
        }
        self.soon(Scope::World, "commit", move |world| {
            let (outcome, index) = (world.commit(make(world)), world.quorum.log.len() - 1);
            if outcome.is_none() || luck == 2 || !world.reaches_quorum(n) {
                world.count("lost answer");
                return world.after(SESSION_MS, scope, "time out", |world| then(world, None));
            }
            world.soon(scope, "outcome", move |world| {
                world.apply(n, index);
                then(world, outcome);
            });
        });
    }

    pub fn commit<P: Proposal>(&mut self, proposal: P) -> Outcome<P> {
        self.quorum.leader?;
        let before = self.image();
        let (after, output) = match before.after(proposal) {
            Ok(accepted) => accepted,
            Err(rejection) => return Some(Err(rejection)),
        };
        if self.drops_the_last_good_copy(&before, &after) {
            return None;
        }
        self.note(format_args!("commit {}", std::any::type_name::<P>()));
        self.quorum.log.push(after.into());
        for p in 0..self.topics.len() {
            if let Some(old) = before.partition(partition_id(p))
                && old.partition_epoch != self.partition(p).partition_epoch
            {
                self.count_change(p, old);
                self.check_partition(p);
            }
        }
        self.spread();
        Some(Ok(output))
    }

    fn count_change(&mut self, p: usize, old: &Partition) {
        let new = self.partition(p).clone();
        self.note(format_args!("p{p} is {new:?}"));
        let elected = new.leader.filter(|_| new.leader != old.leader);
        let was_doubted = |node| old.replica(node).is_some_and(|it| it.doubted);
        let unheard =
            || old.replicas.iter().filter(|it| old.is_member(it.node) && it.report.is_none());
        let image = self.image();
        let ended = old.reassignment.as_ref().filter(|_| new.reassignment.is_none());
        let rebuilds = |of: &Partition| {
            Vec::from_iter(of.replicas.iter().filter_map(|it| Some((it.node, it.rebuild?.into))))
        };
        let gone = old.replicas.iter().filter(|it| {
            it.rebuild.is_some_and(|was| !rebuilds(&new).contains(&(it.node, was.into)))
        });
        for was in gone {
            let is_kept = new.replica(was.node).is_some_and(|it| it.dir == was.dir && !it.filling);
            let is_back =
                new.replica(was.node).is_some_and(|it| it.dir == was.former().map(|it| it.dir));
            self.count(match (is_kept, was.former().is_some()) {
                (true, true) => "rebuild in another directory",
                (true, false) => "rebuild on another broker",
                (false, true) if is_back => "return to a former copy",
                (false, _) => "rebuild redirected or called off",
            });
        }
        let changes = [
            ("election from the in-sync set", elected.is_some_and(|it| old.isr.contains(&it))),
            (
                "election from the eligible set",
                elected.is_some_and(|it| old.eligible.contains(&it)),
            ),
            ("election of a last member", elected.is_some_and(|it| old.last_members.contains(&it))),
            ("election of a doubted replica", elected.is_some_and(was_doubted)),
            (
                "election without an absent member",
                elected.is_some_and(was_doubted) && unheard().any(|it| image.is_offline(it)),
            ),
            ("in-sync set shrank", old.isr.iter().any(|it| !new.isr.contains(it))),
            ("in-sync set grew", new.isr.iter().any(|it| !old.isr.contains(it))),
            ("doubt recorded", new.replicas.iter().any(|it| it.doubted && !was_doubted(it.node))),
            ("reassignment finished", ended.is_some_and(|it| new.nodes().eq(it.target.clone()))),
            ("reassignment cancelled", ended.is_some_and(|it| new.nodes().eq(it.original.clone()))),
        ];
        changes.into_iter().filter(|it| it.1).for_each(|(what, _)| self.count(what));
    }

    /// Call it whenever a process or a link comes or goes.
    pub fn watch_brokers(&mut self) {
        let voters = &self.quorum.voters;
        let has_majority = |&leader: &usize| {
            voters.iter().filter(|&&voter| self.talk(leader, voter)).count() * 2 > voters.len()
        };
        let leader = self.quorum.leader.iter().chain(voters).copied().find(has_majority);
        self.quorum.leader = leader;
        for n in 0..self.nodes.len() {
            let is_silent =
                leader.is_some() && !(self.reaches_quorum(n) && self.sender(n).is_some());
            let since = self.nodes[n].silent_since_ms.unwrap_or(self.schedule.now_ms);
            self.nodes[n].silent_since_ms = is_silent.then_some(since);
        }
        self.watch_sessions();
        self.spread();
    }

    fn watch_sessions(&mut self) {
        for n in 0..self.nodes.len() {
            let Some(since_ms) = self.nodes[n].silent_since_ms else { continue };
            let left_ms = (since_ms + SESSION_MS).saturating_sub(self.schedule.now_ms);
            let Some(broker) = self.image().broker(node_id(n)).filter(|it| !it.fenced).cloned()
            else {
                continue;
            };
            let sender = Sender { node: broker.id, epoch: broker.epoch };
            if left_ms == 0 && self.commit(SetFenced { sender, fenced: true }).is_some() {
                self.count("fencing");
                continue;
            }
            let again_ms = if left_ms == 0 { SESSION_MS } else { left_ms };
            self.once(again_ms, Scope::World, ("sessions", n), World::watch_sessions);
        }
    }

    fn spread(&mut self) {
        let index = self.quorum.log.len() - 1;
        for n in 0..self.nodes.len() {
            if self.nodes[n].applied < index && self.reaches_quorum(n) {
                let scope = self.process_scope(n).unwrap();
                self.soon(scope, "metadata", move |world| world.apply(n, index));
            } else if self.nodes[n].silent_since_ms.is_some() {
                // A late proposal may have put it back in service.
                self.once(SESSION_MS, Scope::World, ("sessions", n), World::watch_sessions);
            }
        }
    }

    fn apply(&mut self, n: usize, index: usize) {
        if index > self.nodes[n].applied {
            self.nodes[n].applied = index;
            self.follow_metadata(n);
        }
    }

    fn reaches_quorum(&self, n: usize) -> bool {
        self.quorum.leader.is_some_and(|leader| self.talk(leader, n))
    }

    pub fn talk(&self, a: usize, b: usize) -> bool {
        let runs =
            |n: usize| self.nodes[n].process.is_some() && !self.schedule.has(n, Hold::Process);
        runs(a) && runs(b) && self.carries(a, b) && self.carries(b, a)
    }
}
