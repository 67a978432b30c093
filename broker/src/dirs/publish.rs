//! Keeps the metadata in step with what the health manager has decided.
//!
//! It compares and proposes until the two agree, so a proposal that is lost is simply made again.

use std::sync::Arc;
use std::time::Duration;

use larch_controller::{AddDir, Rejection, SetDirState};

use crate::broker::Broker;

const RETRY_AFTER: Duration = Duration::from_millis(500);

pub async fn publish(broker: Arc<Broker>) {
    let (mut statuses, mut images) = (broker.dirs.subscribe(), broker.controller.subscribe());
    loop {
        statuses.mark_unchanged();
        images.mark_unchanged();
        if let Err(rejection) = catch_up(&broker).await {
            tracing::warn!("cannot tell the controller about a log directory: {rejection}");
            tokio::time::sleep(RETRY_AFTER).await;
            continue;
        }
        tokio::select! {
            Ok(()) = statuses.changed() => {}
            Ok(()) = images.changed() => {}
            else => return,
        }
    }
}

async fn catch_up(broker: &Broker) -> Result<(), Rejection> {
    let sender = broker.sender;
    for dir in broker.dirs.all().iter().filter_map(|status| status.report()) {
        let image = broker.image();
        match image.broker(sender.node).and_then(|known| known.dir(dir.id)) {
            Some(known) if known.path == dir.path && known.state == dir.state => {}
            Some(known) if known.path == dir.path => {
                broker.propose(SetDirState { sender, dir: dir.id, state: dir.state }).await?;
            }
            // One that is offline and unknown has been forgotten.
            _ if matches!(dir.state, larch_controller::DirState::Offline { .. }) => {}
            _ => broker.propose(AddDir { sender, dir }).await?,
        }
    }
    Ok(())
}
