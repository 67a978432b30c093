//! Compacts one directory's logs, one at a time and at the broker's rate.
//!
//! Every replica compacts its own log. A directory has a task of its own, so that a failed or hung
//! disk stops no other's cleaning.

use std::sync::Arc;
use std::time::Duration;

use larch_protocol::now_ms;
use larch_storage::health::Telling;
use larch_storage::log::{Compaction, Log, RewriteError};
use larch_storage::workers::Lane;
use tokio::time::{sleep, sleep_until};

use crate::broker::Broker;
use crate::dirs::{DirRun, Offline};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// After a pass has failed, so that a full volume is not tried in a loop.
const BACK_OFF: Duration = Duration::from_secs(10);
/// The table of keys. It holds 917,504, and a log with more takes more passes.
const KEY_MEMORY_BYTES: usize = 32 << 20;

/// Ends when the directory goes offline.
pub(super) async fn run(broker: &Broker, run: &Arc<DirRun>) -> Result<(), Offline> {
    let (mut progress, mut compacted) = (broker.replicas.hub.progress.subscribe(), Vec::new());
    progress.mark_changed();
    loop {
        // Logs are opened, closed and configured only in a round that ends by saying so.
        if progress.borrow_and_update().has_changed() {
            compacted = run.dir.logs();
            compacted.retain(|log| log.config().compaction.is_some());
        }
        let mut pause = LOOK_EVERY;
        for log in compacted.iter().filter(|log| log.check_open().is_ok()) {
            if may_clean(broker, log) && !clean(broker, run, log.clone()).await? {
                pause = BACK_OFF;
            }
        }
        sleep(pause).await;
    }
}

/// A move would have to copy again what is swapped in.
fn may_clean(broker: &Broker, log: &Log) -> bool {
    let image = broker.image();
    let placed = image.partition(log.name().id).and_then(|it| it.replica(broker.node()));
    placed.is_some_and(|replica| replica.moving.is_none()) && !broker.replicas.is_winding_down()
}

/// Runs a pass if one is due. Returns false if that failed for a reason that may last.
async fn clean(broker: &Broker, run: &Arc<DirRun>, log: Arc<Log>) -> Result<bool, Offline> {
    let (dir, planned) = (run.clone(), log.clone());
    let plan = move || {
        let _told = dir.witness().heard(planned.roll_for_compaction(now_ms()));
        Compaction::plan(&planned, KEY_MEMORY_BYTES, now_ms())
    };
    let Some(mut pass) = run.on(Lane::Admin, plan).await? else { return Ok(true) };
    let (replica, bytes_before) = (log.name(), log.size_bytes());
    let failure = loop {
        let stepped;
        (stepped, pass) = run.on(Lane::Admin, move || (pass.step(now_ms()), pass)).await?;
        match stepped {
            Ok(Some(_)) if !may_clean(broker, &log) => break None,
            Ok(Some(bytes)) => sleep_until(broker.replicas.compaction.book(bytes)).await,
            Ok(None) => {
                let (end, bytes) = (log.compacted_end(), log.size_bytes());
                tracing::info!(%replica, bytes_before, bytes, "compacted up to offset {end}");
                return Ok(true);
            }
            Err(error) => break Some(error),
        }
    };

    let about_the_disk = failure.as_ref().and_then(Telling::about_the_disk);
    let no_room = matches!(failure, Some(RewriteError::NoRoom));
    if no_room {
        tracing::warn!(%replica, "cannot compact: {}", RewriteError::NoRoom);
    }
    let (dir, passes) = (run.clone(), !no_room && about_the_disk.is_none());
    let give_up = move || {
        let _told = dir.witness().heard(about_the_disk.map_or(Ok(()), Err));
        let _told = dir.witness().heard(pass.abandon());
    };
    run.on(Lane::Admin, give_up).await.map(|()| passes)
}
