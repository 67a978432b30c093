//! Makes one directory hold and serve what the metadata says that it should.
//!
//! Each pass compares the two from scratch, so a step that fails, or a crash between two steps,
//! needs no undoing. It passes over only those topics that were at rest and have not changed since.
//! A replica takes no append until the metadata has recorded its directory.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::future::join_all;
use larch_controller::topic_config::TopicSettings;
use larch_controller::{Image, MoveId, Partition, RecordReplicaDirs, Topic, Update};
use larch_protocol::{NodeId, PartitionId, TopicId, now_ms};
use larch_storage::health::Failure;
use larch_storage::log::{Log, LogConfig, ReplicaName};
use larch_storage::workers::Lane;
use larch_storage::{Arrival, LogDir, StorageError, Trouble};

use super::open::log_config;
use super::{Replica, Seat, place, tasks};
use crate::broker::Broker;
use crate::dirs::DirRun;

pub(super) struct Reconciler<'a> {
    broker: &'a Broker,
    run: &'a Arc<DirRun>,
    /// What has been opened or created in this run of the directory.
    open: HashMap<PartitionId, Opened>,
    /// Replicas that the metadata places here and the disk lacks. Each is reported once.
    missing: HashSet<PartitionId>,
    /// Replicas whose removal failed, perhaps after the directory had let go of them.
    half_removed: Vec<PartitionId>,
    /// The topics with which the last pass left nothing to do, as they were then.
    at_rest: HashMap<TopicId, Arc<Topic>>,
    /// Whether all that this pass set out to do is done.
    finished: bool,
}

struct Opened {
    log: Arc<Log>,
    /// `None` until the metadata has recorded it, and it is served.
    replica: Option<Arc<Replica>>,
    /// Whether it was still being filled by a rebuild when it was last served.
    is_partial: bool,
    /// Whether the root was synced for it. Only then may the metadata be asked to record it.
    is_named: bool,
}

/// A partition with a replica on this broker.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    id: PartitionId,
    topic: &'a Topic,
    partition: &'a Partition,
    settings: TopicSettings,
}

/// What becomes of a replica that does not belong here.
#[derive(Clone, Copy)]
enum Fate {
    Delete,
    /// Deleted if it is empty, and otherwise set aside.
    Clear,
    SetAside,
}

impl<'a> Reconciler<'a> {
    pub(super) fn new(broker: &'a Broker, run: &'a Arc<DirRun>) -> Self {
        let (open, missing, half_removed, at_rest) = Default::default();
        Reconciler { broker, run, open, missing, half_removed, at_rest, finished: true }
    }

    /// Has the next pass look at every topic, after a change that the metadata does not show.
    pub(super) fn look_again(&mut self) {
        self.at_rest.clear();
    }

    /// Returns whether it is done, or should be run again shortly.
    pub(super) async fn pass(&mut self) -> bool {
        self.finished = true;
        // Listed first, so that the image knows of every move that made one of them.
        let earlier = self.run.dir.arrivals();
        let (image, node) = (self.broker.image(), self.broker.node());
        let (mut here, mut unplaced, mut former) = (Vec::new(), Vec::new(), Vec::new());
        self.at_rest.retain(|&id, then| image.topic(id).is_some_and(|now| Arc::ptr_eq(now, then)));
        let changed =
            Vec::from_iter(image.topics().filter(|it| !self.at_rest.contains_key(&it.id)));
        for &topic in &changed {
            let settings = TopicSettings::resolve(topic, &self.broker.topic_defaults);
            for (id, partition) in topic.partitions_with_ids() {
                let wanted = Wanted { id, topic, partition, settings };
                let Some(replica) = partition.replica(node) else { continue };
                match (replica.dir, replica.wiped) {
                    (None, false) => unplaced.push(wanted),
                    (Some(dir), _) if dir == self.run.id() => here.push(wanted),
                    _ => {}
                }
                former.extend(self.is_former(replica).then_some(wanted));
            }
        }
        // Removing comes first: it frees room, and the name of a topic that was made again.
        self.remove(&image).await;
        let arriving = self.receive(&image, &earlier).await;
        here.retain(|it| !arriving.contains(&it.id));
        self.open(&here).await;
        self.serve(&here);
        // An old copy is not served. It is open for the ranges that the new one may lack.
        former.retain(|it| !arriving.contains(&it.id) && self.run.dir.holds(it.id));
        self.open(&former).await;
        self.create(&image, &unplaced).await;
        if self.finished {
            let rested = changed.into_iter().filter(|topic| is_at_rest(topic, node));
            self.at_rest.extend(rested.map(|topic| (topic.id, topic.clone())));
        }
        self.finished
    }

    async fn remove(&mut self, image: &Image) {
        let retried = self.half_removed.iter().filter(|&&id| !self.run.dir.holds(id));
        let mut doomed: Vec<_> = retried.map(|&id| (id, Fate::Delete)).collect();
        let topics = self.run.dir.topics().into_iter().map(|(topic, _)| topic);
        let changed = topics.filter(|topic| !self.at_rest.contains_key(topic));
        for id in changed.flat_map(|topic| self.run.dir.replicas_of(topic)) {
            let partition = image.partition(id);
            let fate = match partition.and_then(|it| it.replica(self.broker.node())) {
                Some(replica) if replica.dir == Some(self.run.id()) => continue,
                Some(replica) if self.is_former(replica) => continue,
                Some(replica) if replica.dir.is_none() && self.is_new(id) => continue,
                // An earlier try at the same rebuild, which has a leader to start again from.
                Some(replica) if replica.dir.is_none() && self.was_never_in_sync(id, replica) => {
                    Fate::Delete
                }
                // Left by a crash before it was recorded, or by a move to a disk since given up.
                Some(replica) if replica.dir.is_none() => Fate::Clear,
                // The copy here stays until the one that the metadata names is seen to work.
                Some(replica) => {
                    let live =
                        self.broker.replicas.get(id).filter(|it| it.log.check_open().is_ok());
                    if live.map(|it| it.dir.id()) != replica.dir {
                        self.finished = false;
                        continue;
                    }
                    Fate::Delete
                }
                None if partition.is_some() || image.is_deleted(id.topic) => Fate::Delete,
                None if self.open.contains_key(&id) => Fate::Delete,
                None => Fate::SetAside,
            };
            doomed.push((id, fate));
        }
        if doomed.is_empty() && self.half_removed.is_empty() {
            return;
        }
        let steps = doomed.into_iter().map(|(id, fate)| {
            tasks::unseat(self.broker, id);
            let removed = self.step(move |dir| match fate {
                Fate::Delete => dir.delete_log(id),
                Fate::Clear => dir.clear_log(id, "it is an old copy, and the replica starts again"),
                Fate::SetAside => dir.set_aside(id, "the metadata has never heard of it"),
            });
            async move { removed.await.is_none().then_some(id) }
        });
        self.half_removed = join_all(steps).await.into_iter().flatten().collect();
        self.finished &= self.half_removed.is_empty();
        self.open.retain(|&id, _| self.run.dir.holds(id));
    }

    /// Promotes the copies whose moves were committed, and discards those whose moves never will
    /// be. Returns the partitions whose copy could not be promoted yet.
    async fn receive(
        &mut self,
        image: &Image,
        earlier: &[(Arrival, bool)],
    ) -> HashSet<PartitionId> {
        let mut waiting = HashSet::new();
        // Listed again, so that no commit in the image lacks its copy.
        for (arrival @ Arrival { id, move_id }, busy) in self.run.dir.arrivals() {
            let replica = image.partition(id).and_then(|it| it.replica(self.broker.node()));
            let committed = replica.and_then(|it| it.last_move()) == Some(MoveId(move_id));
            let pending = replica.and_then(|it| it.moving).is_some_and(|it| it.id.0 == move_id);
            let given_up = !pending && earlier.iter().any(|&(known, _)| known == arrival);
            let settle = move |dir: &LogDir| match committed {
                true => dir.promote(arrival).map(|()| true),
                false => dir.discard(arrival),
            };
            if committed {
                self.open.remove(&id);
            }
            if (committed || given_up) && (busy || self.step(settle).await != Some(true)) {
                self.finished = false;
                waiting.extend(committed.then_some(id));
            }
        }
        waiting
    }

    /// Opens what is not open, and recovers what has failed closed.
    async fn open(&mut self, wanted: &[Wanted<'_>]) {
        let mut steps = Vec::new();
        for &it in wanted {
            self.close_if_unseated(it.id);
            match self.open.get(&it.id) {
                Some(Opened { log, .. }) if log.check_open().is_ok() => {}
                // The image is out of date, and the next pass will remove it.
                Some(Opened { replica: Some(replica), .. }) if replica.has_moved() => {
                    self.finished = false
                }
                // Even from an earlier run of this directory: its commit may yet take effect.
                _ if self.is_leaving(it.id) => self.finished = false,
                _ if self.run.dir.holds(it.id) => {
                    let (run, id, config) = (self.run.clone(), it.id, log_config(&it.settings));
                    steps.push((it, self.step(move |_| recover(&run, id, config))));
                }
                _ if self.run.dir.expects(it.id) => self.finished = false,
                _ => self.report_missing(it),
            }
        }
        self.take_logs(steps).await;
    }

    /// Whether this run has the replica open, empty and never served, as when it has just created it.
    fn is_new(&self, id: PartitionId) -> bool {
        self.open.get(&id).is_some_and(|it| it.replica.is_none() && it.log.positions().end.0 == 0)
    }

    /// Whether this directory has the old copy of a replica that is being rebuilt in another.
    fn is_former(&self, replica: &larch_controller::Replica) -> bool {
        replica.former().is_some_and(|former| former.dir == self.run.id())
    }

    fn was_never_in_sync(&self, id: PartitionId, replica: &larch_controller::Replica) -> bool {
        replica.former().is_some() && self.open.get(&id).is_some_and(|it| it.is_partial)
    }

    /// A log takes a seat only once, so one that a rebuild has put out of it must be opened anew.
    fn close_if_unseated(&self, id: PartitionId) {
        if let Some(Opened { log, replica: Some(replica), .. }) = self.open.get(&id)
            && log.check_open().is_ok()
            && self.broker.replicas.get(id).is_none_or(|seated| !Arc::ptr_eq(&seated, replica))
        {
            log.close();
        }
    }

    fn is_leaving(&self, id: PartitionId) -> bool {
        self.broker
            .replicas
            .get(id)
            .is_some_and(|it| it.is_paused() && it.dir.id() == self.run.id())
    }

    /// The controller has it made again as soon as another replica leads.
    fn report_missing(&mut self, Wanted { id, topic, partition, .. }: Wanted<'_>) {
        if partition.replica(self.broker.node()).is_some_and(|replica| !replica.wiped) {
            let updates = &self.broker.replicas.hub.updates;
            updates.put(id, partition.leader_epoch, Update::Wiped(self.run.id()));
            self.finished = false;
        }
        if self.missing.insert(id) {
            let next = match partition.replicas.len() {
                1 => {
                    "stays offline rather than start empty; \
                     restore its folder, then `dir offline` and `dir online`; or delete the topic"
                }
                _ => "will be filled again from the partition's leader",
            };
            let root = self.run.dir.root().display();
            tracing::error!("{}-{} is missing from {root}, and {next}", topic.name, id.index);
        }
    }

    /// Puts each open log in its partition's seat, or brings its settings up to date.
    fn serve(&mut self, wanted: &[Wanted<'_>]) {
        let (broker, run) = (self.broker, self.run);
        for &Wanted { id, partition, settings, .. } in wanted {
            let Some(Opened { log, replica, is_partial, .. }) = self.open.get_mut(&id) else {
                continue;
            };
            let Some(own) = partition.replica(broker.node()) else { continue };
            *is_partial = own.rebuild.is_some() && own.filling;
            if let Some(replica) = replica {
                replica.configure(settings);
                continue;
            }
            let (mut served, image) = (broker.replicas.served.write(), broker.image());
            // The directory alone would not show a move away and back.
            let copy = |it: &Partition| it.replica(broker.node()).map(|it| (it.dir, it.moved_by));
            if image.partition(id).map(copy) != Some(copy(partition)) {
                self.finished = false;
                continue;
            }
            let before = served.get(&id);
            let new_seat = || Seat::new(&broker.replicas.hub, log, run);
            let seat = before.map_or_else(new_seat, |before| before.seat.clone());
            let opened = replica.insert(Replica::new(log.clone(), run.clone(), seat, settings));
            opened.configure(settings);
            // A move hands its role over with the whole log.
            let has_moved = own.moved_by.is_some();
            match before.filter(|it| has_moved && it.is_paused() && it.dir.id() != run.id()) {
                Some(source) => source.hand_over(opened),
                None => opened.seat.open(broker, log, run),
            }
            served.insert(id, opened.clone());
            self.missing.remove(&id);
        }
    }

    async fn create(&mut self, image: &Image, unplaced: &[Wanted<'_>]) {
        let (broker, here) = (self.broker, self.run.id());
        if unplaced.is_empty() {
            return;
        }
        let ours: HashSet<_> = {
            let mut homes = broker.replicas.homes.lock();
            // Choices are shared, so none may be made from an image that another has outrun.
            if !std::ptr::eq(image, &*broker.image()) {
                return;
            }
            let dirs = broker.dirs.all();
            let runs = || dirs.iter().filter_map(|dir| dir.run.as_ref());
            let holder_of = |id| runs().find(|run| run.dir.holds(id)).map(|run| run.id());
            let chosen = |it: &Wanted<'_>| it.partition.replica(broker.node())?.home();
            let ids: Vec<_> = unplaced.iter().map(|it| (it.id, chosen(it))).collect();
            let candidates = place::candidates(image, broker.node(), &dirs);
            homes.settle(&ids, candidates, holder_of, here).into_iter().collect()
        };
        let mut steps = Vec::new();
        for &it in unplaced.iter().filter(|it| ours.contains(&it.id) && !self.run.dir.holds(it.id))
        {
            let name = ReplicaName { id: it.id, topic: it.topic.name.clone() };
            let config = log_config(&it.settings);
            let create = move |dir: &LogDir| dir.create_log_unsynced(&name, config, now_ms());
            steps.push((it, self.step(create)));
        }
        self.take_logs(steps).await;

        let made = unplaced.iter().filter(|it| ours.contains(&it.id) && self.is_new(it.id));
        let replicas: Vec<_> = made.map(|it| (it.id, here)).collect();
        if replicas.is_empty() {
            return;
        }
        let unnamed = replicas.iter().map(|&(id, _)| id).filter(|id| !self.open[id].is_named);
        let unnamed = Vec::from_iter(unnamed);
        if !unnamed.is_empty() && self.step(LogDir::sync_names).await.is_none() {
            // A failed sync is not tried again: the next pass clears them away and makes them anew.
            unnamed.iter().filter_map(|id| self.open.remove(id)).for_each(|it| it.log.close());
            self.finished = false;
            return;
        }
        for id in unnamed {
            self.open.entry(id).and_modify(|it| it.is_named = true);
        }
        let record = RecordReplicaDirs { sender: broker.sender, replicas };
        self.finished &= broker.propose(record).await.is_ok();
    }

    async fn take_logs(
        &mut self,
        steps: Vec<(Wanted<'_>, impl Future<Output = Option<Arc<Log>>>)>,
    ) {
        let (wanted, steps): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
        for (it, log) in wanted.into_iter().zip(join_all(steps).await) {
            self.finished &= log.is_some();
            let opened = |log| Opened { log, replica: None, is_partial: false, is_named: false };
            self.open.extend(log.map(|log| (it.id, opened(log))));
        }
    }

    /// Runs one step on the directory's threads. `None` means that it failed, and has told of it.
    fn step<T: Send + 'static, F>(&self, step: F) -> impl Future<Output = Option<T>> + use<'a, T, F>
    where
        F: FnOnce(&LogDir) -> Result<T, StorageError> + Send + 'static,
    {
        let (run, held): (&'a DirRun, _) = (self.run, self.run.clone());
        let outcome = run.on(Lane::Admin, move || held.witness().heard(step(&held.dir)).ok());
        async { outcome.await.ok().flatten() }
    }
}

/// Whether each of a topic's replicas on this broker is in a directory, and stays there.
fn is_at_rest(topic: &Topic, node: NodeId) -> bool {
    let mut own = topic.partitions.iter().filter_map(|partition| partition.replica(node));
    own.all(|it| it.dir.is_some() && !it.wiped && it.moving.is_none() && it.rebuild.is_none())
}

/// Opens a log. In a directory that has just passed its probe, a segment that cannot be read is
/// that segment's damage rather than the directory's failure.
fn recover(run: &DirRun, id: PartitionId, config: LogConfig) -> Result<Arc<Log>, StorageError> {
    let mut suspects = run.suspects.clone().unwrap_or_default();
    loop {
        match run.dir.open_log(id, config, &suspects, now_ms()) {
            Err(StorageError::Io(error))
                if run.suspects.is_some()
                    && error.trouble() == Trouble::Disk
                    && Failure::from(&error).unreadable.is_some_and(|it| suspects.insert(it)) => {}
            opened => return opened,
        }
    }
}
