//! Making one node the whole quorum, after a majority of the voters is gone for good.
//!
//! Invariant: it is one write, so a crash leaves either the old state or the recovered one.

use larch_protocol::DirId;
use larch_storage::files::Identity;

use crate::peer::Link;
use crate::store::Store;
use crate::store::format::{Member, Members, NO_CLUSTER};
use crate::{Command, ControllerError, Options, RecoverQuorum};

/// Makes this node, which must not be running, the only voter. It keeps all in its own log, and
/// whatever only other nodes held is lost. The other brokers are fenced, and their metadata
/// directories are refused until they are emptied. Broker epochs, leader epochs and producer ids go
/// on from far ahead.
pub async fn recover_quorum(options: Options) -> Result<(), ControllerError> {
    // Opening a directory would make it.
    let (disk, path) = (options.disk.clone(), options.metadata_dir.clone());
    let identity = tokio::task::spawn_blocking(move || Identity::read(&*disk, &path)).await;
    let identity = identity.map_err(|cause| ControllerError::Stopped(cause.to_string()))??;
    if identity.is_none_or(|identity| identity.cluster == NO_CLUSTER) {
        return Err(ControllerError::NothingToRecover(options.metadata_dir));
    }
    // As a node alone, which never gives damaged files up in the hope of others.
    let store = Options { peers: None, ..options.clone() }.open_store().await?;
    let recovered = take_over(&store, &options).await;
    store.close().await;
    recovered
}

async fn take_over(store: &Store, options: &Options) -> Result<(), ControllerError> {
    let mut log = store.log().clone();
    // A crash while a snapshot was being installed leaves a log that does not lead up to it.
    if let Some(last) = store.snapshot().and_then(|snapshot| snapshot.last)
        && log.purged != Some(last)
        && log.entries.get(&last.index).is_none_or(|entry| entry.id != last)
    {
        log.entries.clear();
        log.purged = Some(last);
    }
    // The first entry only names the voters.
    let Some(last) = log.last().filter(|last| last.index > 0) else {
        return Err(ControllerError::NothingToRecover(options.metadata_dir.clone()));
    };
    let own = Link::new(store, options).own.clone();
    let term = log.vote.map_or(0, |vote| vote.term).max(last.term) + 1;
    let members = Members::all_voters([(own.id(), Member::from(&own))].into());
    let recover = Command::RecoverQuorum(RecoverQuorum { survivor: own.node });
    log.decree(term, own.id(), members, recover);
    // The random half tells apart two nodes that were each recovered from the same quorum.
    let [a, b, c, d, ..] = DirId::random().0;
    log.lineage = ((log.lineage >> 32) + 1) << 32 | u64::from(u32::from_be_bytes([a, b, c, d]));
    store.reset(log).await
}
