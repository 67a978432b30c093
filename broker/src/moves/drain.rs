//! Empties the directories that an operator is draining.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use larch_protocol::DirId;
use larch_storage::health::State;

use crate::broker::Broker;
use crate::dirs::DirStatus;
use crate::replica::place;
use crate::watching;

const LOOK_EVERY: Duration = Duration::from_millis(500);

pub(super) async fn run(broker: &Broker) {
    let any_drains = |all: &Arc<[DirStatus]>| all.iter().any(|dir| dir.state == State::Draining);
    while watching::until(broker.dirs.subscribe(), any_drains).await.is_some() {
        begin_moves(broker).await;
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// A replica for which no directory has room stays, and is looked at again.
async fn begin_moves(broker: &Broker) {
    let (image, dirs, node) = (broker.image(), broker.dirs.all(), broker.node());
    let is_draining = |id: DirId| {
        broker.image().broker(node).and_then(|it| it.dir(id)).is_some_and(|dir| dir.draining)
    };
    let mut targets = place::candidates(&image, node, &dirs);
    targets.retain(|target| target.state == State::Online);

    let (mut leaving, mut promised) = (Vec::new(), HashMap::<_, (u64, usize)>::new());
    for (id, partition) in image.topics().flat_map(|topic| topic.partitions_with_ids()) {
        let Some((placed, replica)) = partition.replica(node).zip(broker.replicas.get(id)) else {
            continue;
        };
        let bytes = replica.log.size_bytes();
        match (placed.moving, placed.dir) {
            (Some(pending), _) => {
                let copied = broker.moves.progress(id, pending).map_or(0, |it| it.copied_bytes);
                let (room, count) = promised.entry(pending.target).or_default();
                (*room, *count) = (*room + bytes.saturating_sub(copied), *count + 1);
            }
            (None, Some(source)) if is_draining(source) => leaving.push((id, source, bytes)),
            _ => {}
        }
    }
    for target in &mut targets {
        let (room, count) = promised.get(&target.id).copied().unwrap_or_default();
        target.spare_bytes = target.spare_bytes.saturating_sub(room);
        target.replicas += count;
    }

    for (id, source, bytes) in leaving {
        let roomy = targets.iter_mut().filter(|target| target.spare_bytes > bytes);
        let Some(target) = place::best(roomy).filter(|_| is_draining(source)) else { continue };
        let Some(to) = dirs.iter().find(|dir| dir.id == Some(target.id)) else { continue };
        if super::begin(broker, id, to).await.is_ok() {
            target.spare_bytes -= bytes;
            target.replicas += 1;
        }
    }
}
