//! Paces the filling of new replicas. Both ends pay from the budget that moves use, and the
//! follower rests until both have paid.

use larch_controller::{Image, Throttle};
use larch_protocol::NodeId;

use crate::broker::Broker;

/// A fetch takes no more than this share of a second's bytes, so progress is even.
const FETCHES_A_SECOND: u64 = 8;

fn throttle_of(image: &Image, node: NodeId) -> Throttle {
    image.broker(node).map(|broker| broker.throttle).unwrap_or_default()
}

/// How many bytes this leader puts into one fetch.
pub(super) fn fetch_bytes_max(broker: &Broker, image: &Image, follower: NodeId) -> usize {
    let set = [throttle_of(image, broker.node()).leader, throttle_of(image, follower).follower];
    let rate = set.into_iter().flatten().fold(broker.config.limits.move_rate.0, u64::min);
    usize::try_from(rate / FETCHES_A_SECOND).unwrap_or(usize::MAX)
}

/// Books bytes under one of this broker's limits, and gives the milliseconds until they are paid.
pub(super) fn pay(broker: &Broker, bytes: usize, limit: fn(Throttle) -> Option<u64>) -> u32 {
    let paid = broker.moves.book_within(bytes, limit(throttle_of(&broker.image(), broker.node())));
    let rest = paid.saturating_duration_since(tokio::time::Instant::now());
    u32::try_from(rest.as_millis()).unwrap_or(u32::MAX)
}
