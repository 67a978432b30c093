//! The image, as openraft's state machine. It lives in memory; a start replays the log onto the
//! last snapshot.
//!
//! Invariant: a command's image is published before its proposer is answered.

use std::io;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::EntryPayload;
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use tokio::sync::watch;

use super::Types;
use super::convert::{snapshot_meta, stored_snapshot};
use crate::store::Store;
use crate::store::format::Snapshot;
use crate::{Image, Outcome};

type RaftSnapshot = SnapshotOf<Types, Arc<Image>>;

/// A clone is frozen at the same entry, and serves as the builder of its snapshot.
#[derive(Clone)]
pub struct Machine {
    store: Store,
    state: Snapshot,
    images: watch::Sender<Arc<Image>>,
}

impl Machine {
    pub fn new(store: Store) -> Machine {
        let state = store.snapshot().unwrap_or_default();
        Machine { images: watch::Sender::new(state.image.clone()), store, state }
    }

    pub fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.images.subscribe()
    }

    fn publish(&mut self, image: Arc<Image>) {
        self.state.image = image.clone();
        self.images.send_replace(image);
    }
}

pub fn raft_snapshot(snapshot: &Snapshot) -> io::Result<RaftSnapshot> {
    Ok(RaftSnapshot { meta: snapshot_meta(snapshot)?, snapshot: snapshot.image.clone() })
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Arc<Image>;
    type SnapshotBuilder = Machine;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        snapshot_meta(&self.state).map(|meta| (meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.state.last = Some(entry.log_id.into());
            let result = match entry.payload {
                EntryPayload::Blank => Ok(Outcome::Done),
                EntryPayload::Membership(membership) => {
                    self.state.members_since = self.state.last;
                    self.state.members = (&membership).into();
                    Ok(Outcome::Done)
                }
                EntryPayload::Normal(command) => {
                    command.apply_to(&self.state.image).map(|(image, outcome)| {
                        self.publish(Arc::new(image));
                        outcome
                    })
                }
            };
            if let Some(responder) = responder {
                responder.send(result);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Machine {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        image: Arc<Image>,
    ) -> io::Result<()> {
        let snapshot = stored_snapshot(meta, image.clone());
        self.store.write_snapshot(&snapshot).await?;
        self.state = snapshot;
        self.publish(image);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<RaftSnapshot>> {
        self.store.snapshot().as_ref().map(raft_snapshot).transpose()
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = Arc<Image>;

    async fn build_snapshot(&mut self) -> io::Result<RaftSnapshot> {
        self.store.write_snapshot(&self.state).await?;
        raft_snapshot(&self.state)
    }
}
