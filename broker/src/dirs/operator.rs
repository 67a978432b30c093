//! What an operator can do to a directory.
//!
//! What must outlast a restart goes into the metadata first, and to the health manager second.

use std::path::Path;

use larch_controller::{ForgetDir, Rejection, SetDirFlags};
use larch_protocol::{DirId, ErrorCode};
use larch_storage::health::State;

use super::DirStatus;
use super::manager::Order;
use crate::broker::{Broker, CONTROLLER_PATIENCE};
use crate::watching;

fn invalid<T>(why: String) -> Result<T, Rejection> {
    Err(Rejection::new(ErrorCode::INVALID_REQUEST, why))
}

fn find_in<'a>(
    broker: &Broker,
    mut all: impl Iterator<Item = &'a DirStatus>,
    path: &str,
) -> Result<DirStatus, Rejection> {
    all.find(|dir| dir.path == Path::new(path)).cloned().ok_or_else(|| {
        let paths: Vec<_> =
            broker.dirs.all().iter().map(|it| it.path.display().to_string()).collect();
        let (node, paths) = (broker.node(), paths.join(", "));
        let why = format!("broker {node} has no log directory {path}; it has {paths}");
        Rejection::new(ErrorCode::LOG_DIR_NOT_FOUND, why)
    })
}

/// The configured directory at this path.
pub fn find(broker: &Broker, path: &str) -> Result<DirStatus, Rejection> {
    find_in(broker, broker.dirs.all().iter(), path)
}

/// Its id, if the metadata knows it.
fn recorded(broker: &Broker, dir: &DirStatus) -> Option<DirId> {
    Some(broker.image().broker(broker.node())?.dir(dir.id?)?.id)
}

async fn set_flags(
    broker: &Broker,
    dir: &DirStatus,
    held_offline: Option<bool>,
    draining: Option<bool>,
) -> Result<(), Rejection> {
    let Some(dir) = recorded(broker, dir) else { return Ok(()) };
    broker.propose(SetDirFlags { sender: broker.sender, dir, held_offline, draining }).await
}

/// Brings a directory back, and ends its drain. The attempt goes on after this returns.
pub async fn online(broker: &Broker, path: &str) -> Result<(), Rejection> {
    let dir = find(broker, path)?;
    set_flags(broker, &dir, Some(false), Some(false)).await?;
    broker.dirs.order(&dir.path, Order::Online { new: false }).await;
    if let Some(run) = dir.run.filter(|_| dir.state == State::Draining) {
        for replica in run.dir.replicas() {
            let _or_it_was_committed = crate::moves::cancel(broker, replica.id).await;
        }
    }
    Ok(())
}

/// Takes in an empty disk at the path of an offline directory, and gives up the old one's data.
pub async fn replace(broker: &Broker, path: &str) -> Result<(), Rejection> {
    let old = find(broker, path)?;
    if old.state != State::Offline {
        return invalid(format!("{path} is {}; only an offline one is replaced", old.state.name()));
    }
    broker.dirs.order(&old.path, Order::Online { new: true }).await;
    let taken_in = async {
        let ended = |all: &std::sync::Arc<[DirStatus]>| {
            all.iter().all(|it| it.path != old.path || !it.opening)
        };
        watching::until(broker.dirs.subscribe(), ended).await;
        let new = find(broker, path)?;
        if new.state == State::Offline {
            let why = format!("{path} cannot be taken in: {}", new.reason.unwrap_or_default());
            return Err(Rejection::new(ErrorCode::KAFKA_STORAGE_ERROR, why));
        }
        if new.id == old.id {
            return invalid(format!(
                "{path} holds its old disk, which is back online with its data"
            ));
        }
        watching::until(broker.controller.subscribe(), |_| recorded(broker, &new).is_some()).await;
        Ok(())
    };
    let slow = || {
        let why = format!(
            "{path} could not be opened in time, as when calls to the old disk still hang; \
             `dir forget` it, then send SIGHUP to take the path in anew"
        );
        Err(Rejection::new(ErrorCode::REQUEST_TIMED_OUT, why))
    };
    let outcome =
        tokio::time::timeout(CONTROLLER_PATIENCE, taken_in).await.unwrap_or_else(|_| slow());
    if outcome.is_err() && find(broker, path).is_ok_and(|it| it.id == old.id && it.run.is_some()) {
        set_flags(broker, &old, Some(false), Some(false)).await?;
    }
    if outcome.as_ref().is_err_and(|it| it.code == ErrorCode::REQUEST_TIMED_OUT) {
        // The word that the disk is new must not outlast this request.
        broker.dirs.order(&old.path, Order::Online { new: false }).await;
    }
    outcome?;
    give_up(broker, &old).await
}

/// Syncs a directory if it can, and takes it offline until [`online`].
pub async fn offline(broker: &Broker, path: &str) -> Result<(), Rejection> {
    let dir = find(broker, path)?;
    set_flags(broker, &dir, Some(true), None).await?;
    if let Some(run) = &dir.run {
        run.finish().await;
    }
    broker.dirs.order(&dir.path, Order::Offline).await;
    Ok(())
}

pub async fn drain(broker: &Broker, path: &str) -> Result<(), Rejection> {
    let dir = find(broker, path)?;
    if dir.state == State::Offline {
        return invalid(format!("{path} is offline, so nothing can be read from it"));
    }
    if !broker.dirs.all().iter().any(|other| other.path != dir.path && other.state == State::Online)
    {
        return invalid(format!("broker {} has no other directory that is online", broker.node()));
    }
    set_flags(broker, &dir, None, Some(true)).await?;
    broker.dirs.order(&dir.path, Order::Drain).await;
    Ok(())
}

/// Begins a new pass of a directory's scrubber.
pub fn scrub(broker: &Broker, path: &str) -> Result<(), Rejection> {
    let Some(run) = find(broker, path)?.run else {
        return invalid(format!("{path} is offline, so nothing can be read from it"));
    };
    crate::heal::scrub_now(&run);
    Ok(())
}

/// Drops an offline directory. Where a path has had two disks, that is the one no longer in use.
pub async fn forget(broker: &Broker, path: &str) -> Result<(), Rejection> {
    let dir = find_in(broker, broker.dirs.described(broker).iter().rev(), path)?;
    if dir.state != State::Offline {
        return invalid(format!("{path} is in use; drain it, and take it offline first"));
    }
    // Held from here on, so that it cannot come back between the two steps.
    set_flags(broker, &dir, Some(true), None).await?;
    if broker.dirs.all().iter().any(|it| it.path == dir.path && it.id == dir.id) {
        broker.dirs.order(&dir.path, Order::Forget).await;
    }
    give_up(broker, &dir).await
}

async fn give_up(broker: &Broker, dir: &DirStatus) -> Result<(), Rejection> {
    let Some(id) = recorded(broker, dir) else { return Ok(()) };
    broker.propose(ForgetDir { sender: broker.sender, dir: id }).await?;
    let dir = dir.path.display();
    tracing::warn!(%dir, "an operator gave up the disk; its replicas start again empty");
    let made_again = crate::replica::settled(broker, |_| true);
    let _in_time_or_not = tokio::time::timeout(CONTROLLER_PATIENCE, made_again).await;
    Ok(())
}
