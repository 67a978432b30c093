//! Takes back the partitions whose preferred leader this broker is.

use std::collections::HashMap;
use std::time::Duration;

use larch_controller::{ElectLeaders, Election};
use larch_protocol::PartitionId;
use tokio::time::{Instant, sleep, sleep_until};

use crate::broker::Broker;

/// It looks at the metadata no more often than this.
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// A replica must have been able to lead for all of `after`, so one that comes and goes does not
/// drag the leadership along.
pub(super) async fn take_back(broker: &Broker, after: Duration) {
    let (mut images, node) = (broker.controller.subscribe(), broker.node());
    let mut able_since = HashMap::<PartitionId, Instant>::new();
    loop {
        let (image, now) = (images.borrow_and_update().clone(), Instant::now());
        let partitions = image.topics().flat_map(|topic| topic.partitions_with_ids());
        able_since = partitions
            .filter(|(_, it)| it.nodes().next() == Some(node) && it.leader != Some(node))
            .filter(|(_, it)| image.why_it_cannot_lead(it, node).is_none())
            .map(|(id, _)| (id, able_since.get(&id).copied().unwrap_or(now)))
            .collect();
        let due = able_since.iter().filter(|&(_, &since)| now - since >= after);
        let partitions: Vec<_> = due.map(|(&id, _)| (id, Election::Preferred)).collect();
        if !partitions.is_empty()
            && let Ok(outcomes) = broker.propose(ElectLeaders { partitions }).await
        {
            let count = outcomes.iter().flatten().count();
            tracing::info!(partitions = count, "leading again, as the preferred leader");
        }
        sleep(LOOK_EVERY).await;
        let next = able_since.values().min().and_then(|since| since.checked_add(after));
        tokio::select! {
            Ok(()) = images.changed() => {}
            () = sleep_until(next.unwrap_or(now)), if next.is_some() => {}
            else => return,
        }
    }
}
