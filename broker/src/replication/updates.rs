//! Takes replicas' updates to the controller, as many at once as have gathered.
//!
//! Nothing is tried again here: a machine proposes for as long as the metadata does not show what
//! it wants.

use std::collections::BTreeMap;

use larch_controller::{Sender, Update, UpdatePartitions};
use larch_protocol::{LeaderEpoch, NodeId, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::broker::Broker;
use crate::replica::Replica;

#[derive(Default)]
pub struct Updates {
    waiting: Mutex<BTreeMap<PartitionId, (LeaderEpoch, Update)>>,
    any: Notify,
}

impl Updates {
    pub fn put(&self, id: PartitionId, epoch: LeaderEpoch, update: Update) {
        self.waiting.lock().insert(id, (epoch, update));
        self.any.notify_one();
    }
}

pub(super) async fn propose(broker: &Broker) {
    let hub = &broker.replicas.hub;
    loop {
        hub.updates.any.notified().await;
        let (waiting, image) = (std::mem::take(&mut *hub.updates.waiting.lock()), broker.image());
        let updates: Vec<_> = waiting
            .into_iter()
            .filter(|(id, (epoch, _))| {
                image.partition(*id).is_some_and(|it| it.leader_epoch == *epoch)
            })
            .map(|(id, (epoch, update))| (id, epoch, update))
            .collect();
        if updates.is_empty() {
            continue;
        }
        let proposal = UpdatePartitions { sender: broker.sender, updates: updates.clone() };
        let outcomes = broker.propose(proposal).await.unwrap_or_else(|rejection| {
            tracing::debug!("cannot tell the controller about replicas: {rejection}");
            Vec::new()
        });
        for ((id, _, update), _) in updates.into_iter().zip(outcomes).filter(|it| it.1.is_ok()) {
            broker.replicas.get(id).inspect(|replica| announce(replica, &update));
        }
    }
}

fn announce(replica: &Replica, update: &Update) {
    let replica = replica.log.name();
    match update {
        Update::InSync { lagging, caught_up, .. } => {
            for NodeId(broker) in lagging {
                tracing::info!(%replica, broker, "a follower has fallen out of sync");
            }
            for Sender { node: NodeId(broker), .. } in caught_up {
                tracing::info!(%replica, broker, "a follower has caught up");
            }
        }
        Update::Doubt(_) => {
            tracing::info!(%replica, "the controller knows that the log may have lost its tail");
        }
        Update::Rebuilt => tracing::info!(%replica, "rebuilt here; the old copy is given up"),
        _ => {}
    }
}
