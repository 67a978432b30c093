//! Paces the filling of new replicas. Both ends pay from the budget that moves use, and from the
//! throttle that an operator has set. The follower holds the records back until both have paid.

use std::time::Duration;

use larch_controller::{Image, Throttle};
use larch_protocol::{NodeId, PartitionId};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::broker::Broker;
use crate::pace::Pace;
use crate::watching;

/// A fetch takes no more than this share of a second's bytes, so progress is even.
const FETCHES_A_SECOND: u64 = 8;

/// What this broker owes under an operator's throttles.
#[derive(Default)]
pub struct Debts {
    leader: Mutex<Option<Pace>>,
    follower: Mutex<Option<Pace>>,
}

/// The throttles of the two ends.
fn limits(image: &Image, leader: NodeId, follower: NodeId) -> [Option<u64>; 2] {
    let of = |node| image.broker(node).map_or(Throttle::default(), |broker| broker.throttle);
    [of(leader).leader, of(follower).follower]
}

/// A new limit starts without the debts of the old one.
fn book(broker: &Broker, debt: &Mutex<Option<Pace>>, limit: Option<u64>, bytes: usize) -> Instant {
    let (paid, mut pace) = (broker.moves.pace.book(bytes), debt.lock());
    if pace.as_ref().map(|pace| pace.bytes_per_second) != limit {
        *pace = limit.map(Pace::new);
    }
    pace.as_ref().map_or(paid, |pace| paid.max(pace.book(bytes)))
}

/// How many bytes this leader puts into one fetch.
pub(super) fn fetch_bytes_max(broker: &Broker, image: &Image, follower: NodeId) -> usize {
    let set = limits(image, broker.node(), follower).into_iter().flatten();
    let rate = set.fold(broker.moves.pace.bytes_per_second, u64::min);
    usize::try_from(rate / FETCHES_A_SECOND).unwrap_or(usize::MAX)
}

/// Books bytes that this leader sends, and gives the milliseconds until they are paid for.
pub(super) fn send(broker: &Broker, image: &Image, follower: NodeId, bytes: usize) -> u32 {
    let [limit, _] = limits(image, broker.node(), follower);
    let paid = book(broker, &broker.replicas.hub.debts.leader, limit, bytes);
    u32::try_from(paid.saturating_duration_since(Instant::now()).as_millis()).unwrap_or(u32::MAX)
}

/// Books bytes that this follower has received. Resolves when both ends have paid, or as soon as
/// either's throttle changes or the replica is in sync.
pub(super) fn receive(
    broker: &Broker,
    id: PartitionId,
    leader: NodeId,
    bytes: usize,
    leaders_ms: u32,
) -> impl Future<Output = ()> + use<> {
    let (images, node) = (broker.controller.subscribe(), broker.node());
    let then = limits(&images.borrow(), leader, node);
    let paid = book(broker, &broker.replicas.hub.debts.follower, then[1], bytes);
    let paid = paid.max(Instant::now() + Duration::from_millis(leaders_ms.into()));
    async move {
        let changed = watching::until(images, |image| {
            let placed = image.partition(id).and_then(|it| it.replica(node));
            limits(image, leader, node) != then || placed.is_none_or(|it| !it.filling)
        });
        let _either = tokio::time::timeout_at(paid, changed).await.is_ok();
    }
}
