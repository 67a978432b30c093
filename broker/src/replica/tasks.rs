//! The tasks that follow the metadata. Each open directory has its own, so that a slow disk holds
//! up only its own replicas.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use larch_controller::{ConfirmDeleted, Image, Topic};
use larch_protocol::{PartitionId, TopicId};
use larch_storage::log::Log;
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use super::machine::Input;
use super::reconcile::Reconciler;
use crate::broker::Broker;
use crate::dirs::DirRun;
use crate::heal;

/// How often marks, checkpoints and retention are looked at, and a failed step is tried again.
const UPKEEP_EVERY: Duration = Duration::from_millis(500);

pub async fn follow_metadata(broker: Arc<Broker>) {
    let mut dirs = broker.dirs.subscribe();
    let (mut tasks, mut started) = (JoinSet::new(), Vec::<Arc<DirRun>>::new());
    tasks.spawn(confirm_deletions(broker.clone()));
    tasks.spawn(assign(broker.clone()));
    if let Some(after) = broker.config.cluster.as_ref().and_then(|it| it.preferred_leader_after.0) {
        let broker = broker.clone();
        tasks.spawn(async move { super::preferred::take_back(&broker, after).await });
    }
    loop {
        started.retain(|run| !run.threads.is_stopped());
        let runs: Vec<_> =
            dirs.borrow_and_update().iter().filter_map(|it| it.run.clone()).collect();
        // A run that has stopped is still listed for a moment, and must get no second task.
        for run in runs.into_iter().filter(|run| !run.threads.is_stopped()) {
            if !started.iter().any(|known| Arc::ptr_eq(known, &run)) {
                started.push(run.clone());
                tasks.spawn(follow(broker.clone(), run));
            }
        }
        tokio::select! {
            Ok(()) = dirs.changed() => {}
            Some(_) = tasks.join_next() => {}
            else => return,
        }
    }
}

async fn follow(broker: Arc<Broker>, run: Arc<DirRun>) {
    tokio::select! {
        () = reconcile(&broker, &run) => {}
        _offline = super::cleaner::run(&broker, &run) => {}
        _offline = heal::repair_damage(&broker, &run) => {}
        _offline = heal::scrub(&broker, &run) => {}
        () = keep_up(&broker, &run) => {}
        () = run.threads.stopped() => {}
    }
}

async fn reconcile(broker: &Broker, run: &Arc<DirRun>) {
    let (mut images, mut dirs) = (broker.controller.subscribe(), broker.dirs.subscribe());
    let mut reconciler = Reconciler::new(broker, run);
    loop {
        images.mark_unchanged();
        if dirs.borrow_and_update().has_changed() {
            reconciler.look_again();
        }
        let finished = reconciler.pass().await;
        broker.replicas.hub.progress.send_replace(());
        tokio::select! {
            Ok(()) = images.changed() => {}
            Ok(()) = dirs.changed() => reconciler.look_again(),
            () = run.attention.notified() => reconciler.look_again(),
            () = tokio::time::sleep(UPKEEP_EVERY), if !finished => reconciler.look_again(),
        }
    }
}

async fn keep_up(broker: &Arc<Broker>, run: &DirRun) {
    let mut ticks = tokio::time::interval(UPKEEP_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let broker = broker.clone();
        run.threads.workers.tick(&run.dir, move |log: &Log| {
            let replica = broker.replicas.get(log.name().id)?;
            // A follower trims only to its leader's start.
            (std::ptr::eq(&*replica.log, log) && replica.epoch().is_some())
                .then(|| replica.high_watermark())
        });
    }
}

/// Tells the replicas of each change to their partitions. It waits for no disk, so a leader steps
/// down whatever its directory is busy with.
async fn assign(broker: Arc<Broker>) {
    let (mut images, mut before) = (broker.controller.subscribe(), broker.image());
    // Replicas opened before this task began have seen an image that may be older than `before`.
    let mut everything = true;
    loop {
        let image = images.borrow_and_update().clone();
        everything |= !image.has_same_brokers(&before);
        let is_same = |id: TopicId| {
            image.topic(id).zip(before.topic(id)).is_some_and(|(now, then)| Arc::ptr_eq(now, then))
        };
        let changed = |topic: &&Arc<Topic>| everything || !is_same(topic.id);
        let gone = before.topics().filter(|topic| image.topic(topic.id).is_none());
        let ids =
            image.topics().filter(changed).chain(gone).flat_map(|it| it.partitions_with_ids());
        for (id, _) in ids {
            let Some(replica) = broker.replicas.get(id) else { continue };
            replica.seat.refresh(&broker);
            if !is_placed(&broker, &image, id) {
                unseat(&broker, id);
            }
            tokio::task::coop::consume_budget().await;
        }
        (before, everything) = (image, false);
        broker.replicas.hub.progress.send_replace(());
        if images.changed().await.is_err() {
            return;
        }
    }
}

fn is_placed(broker: &Broker, image: &Image, id: PartitionId) -> bool {
    image.partition(id).and_then(|it| it.replica(broker.node())).is_some_and(|it| it.dir.is_some())
}

/// Forgets a replica that the metadata no longer places here.
pub(super) fn unseat(broker: &Broker, id: PartitionId) {
    // Read under the lock, so that the image is no older than any replica that is served.
    let mut served = broker.replicas.served.write();
    if !is_placed(broker, &broker.image(), id) {
        served.remove(&id).inspect(|replica| replica.seat.handle(Input::Assigned(None)));
    }
}

/// Lets the controller drop a deleted topic's tombstone once no directory can hold any of it.
async fn confirm_deletions(broker: Arc<Broker>) {
    let mut progress = broker.replicas.hub.progress.subscribe();
    loop {
        let image = broker.image();
        let mut topics: Vec<_> = image
            .deleted_topics()
            .filter(|topic| topic.awaiting.contains(&broker.node()))
            .map(|topic| topic.id)
            .collect();
        for dir in image.broker(broker.node()).iter().flat_map(|known| &known.dirs) {
            match broker.dirs.run(dir.id).filter(|_| !topics.is_empty()) {
                Some(run) => {
                    // In this order, since a promotion turns an arrival into a replica.
                    let arriving = run.dir.arrivals().into_iter().map(|(it, _)| it.id.topic);
                    let held = run.dir.topics().into_iter().map(|(id, _)| id);
                    let present: HashSet<_> = arriving.chain(held).collect();
                    topics.retain(|topic| !present.contains(topic));
                }
                None => topics.clear(),
            }
        }
        if !topics.is_empty() {
            let _tried_again =
                broker.propose(ConfirmDeleted { sender: broker.sender, topics }).await;
        }
        if progress.changed().await.is_err() {
            return;
        }
    }
}
