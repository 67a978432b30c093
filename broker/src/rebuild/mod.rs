//! Has the replicas of this broker's dead directories made again.
//!
//! The metadata holds each rebuild, the usual following fills it, and the new copy's own state
//! machine ends it. This task only begins them, and redirects those that have stalled. While no
//! directory is dead it has no timer.

mod findings;
mod news;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use larch_controller::{RebuildOrder, RebuildPlan, RebuildReplicas};
use tokio::time::{Instant, sleep, sleep_until};

use crate::broker::Broker;
use crate::replica::machine::vouch_for_former;
use findings::{Outages, Survey};
use news::News;

/// It looks at the metadata no more often than this.
const REST: Duration = Duration::from_millis(100);
/// While there is a replica to rebuild. Room and damage change without the metadata.
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub async fn run(broker: Arc<Broker>) {
    let (mut images, node) = (broker.controller.subscribe(), broker.node());
    let mut outages = Outages::new(broker.config.health.rebuild_after.0);
    let (mut survey, mut news) = (Survey::default(), News::default());
    loop {
        let image = images.borrow_and_update().clone();
        let (overdue, next_due) = outages.note(&image, Instant::now());
        let (has_work, mut plan) = (image.has_replicas_to_rebuild(node, &overdue), None);
        if has_work {
            let findings = survey.findings(&broker, &image, overdue).await;
            // The survey may have taken a while.
            let newest = broker.image();
            if newest.has_same_brokers(&image) {
                let planning = move || newest.plan_rebuilds(node, &findings);
                plan = tokio::task::spawn_blocking(planning).await.ok();
            }
        }
        if let Some(RebuildPlan { orders, stuck }) = plan.or((!has_work).then(Default::default)) {
            news.tell_stuck(&image, stuck);
            if !orders.is_empty() {
                survey.hasten();
                give(&broker, orders).await;
            }
        }
        let is_receiving = tend_new_copies(&broker, &mut news);
        let again = (has_work || is_receiving).then(|| Instant::now() + LOOK_EVERY);
        let next = again.into_iter().chain(next_due).min();
        sleep(REST).await;
        tokio::select! {
            Ok(()) = images.changed() => {}
            () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
            else => return,
        }
    }
}

/// Returns whether this broker has any.
fn tend_new_copies(broker: &Broker, news: &mut News) -> bool {
    let (image, mut waiting, mut any) = (broker.image(), BTreeSet::new(), false);
    for (id, partition) in image.topics().flat_map(|topic| topic.partitions_with_ids()) {
        let own = partition.replica(broker.node()).filter(|own| own.rebuild.is_some());
        any |= own.is_some();
        let Some((own, live)) = own.and_then(|own| Some((own, broker.replicas.get(id)?))) else {
            continue;
        };
        if let Some(former) = own.former().and_then(|it| broker.dirs.run(it.dir)?.dir.log(id)) {
            vouch_for_former(&former, &live.log);
        }
        waiting.extend((!own.filling && !live.log.damage().is_empty()).then_some(id));
    }
    news.tell_waiting(&image, waiting);
    any
}

/// What is refused is planned again.
async fn give(broker: &Broker, orders: Vec<RebuildOrder>) {
    let proposal = RebuildReplicas { sender: broker.sender, orders: orders.clone() };
    let outcomes = broker.propose(proposal).await;
    let outcomes = outcomes.unwrap_or_else(|rejection| vec![Err(rejection); orders.len()]);
    let image = broker.image();
    for (order, outcome) in orders.iter().zip(&outcomes) {
        news::tell_order(&image, order, outcome);
    }
    if outcomes.iter().all(Result::is_err) {
        sleep(LOOK_EVERY).await;
    }
}
