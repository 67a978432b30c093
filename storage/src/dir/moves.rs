//! The staging folders of a directory: copies of replicas that are moving in.
//!
//! Invariant: a staging folder is renamed or removed only while nobody writes to it, and becomes a
//! replica only once the metadata has committed its move.

use std::sync::{Arc, Weak};

use larch_protocol::PartitionId;

use super::folders::{NO_MANIFEST, clear_away};
use super::{Held, LogDir, names};
use crate::files::{Slots, remove_tree, sync_folder};
use crate::log::location::Location;
use crate::log::{Manifest, Staging};
use crate::{Op, StorageError};

/// Names one attempt to move a replica here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrival {
    /// The replica's partition.
    pub id: PartitionId,
    /// The move's id in the metadata.
    pub move_id: u64,
}

impl LogDir {
    /// Makes an empty staging folder, in place of what an earlier try of the same move left.
    /// `None` means that that one is still being written or removed.
    pub fn stage(&self, arrival: Arrival) -> Result<Option<Staging>, StorageError> {
        self.check_mounted()?;
        let Some(location) = self.claim(arrival) else { return Ok(None) };
        let folder = location.folder();
        remove_tree(&*self.disk, folder)?;
        self.disk.create_folder(folder).map_err(Op::Create.on(folder))?;
        sync_folder(&*self.disk, &self.root)?;
        Ok(Some(Staging::new(location)))
    }

    /// Takes a staging folder for as long as the result lives, unless somebody has it.
    fn claim(&self, arrival: Arrival) -> Option<Arc<Location>> {
        let mut arrivals = self.arrivals.lock();
        let holder = arrivals.entry(arrival).or_default();
        (holder.strong_count() == 0).then(|| {
            let location = self.location(&self.root.join(names::staging(arrival)));
            *holder = Arc::downgrade(&location);
            location
        })
    }

    /// The staging folders, each with whether it is being written. Never waits for the disk.
    pub fn arrivals(&self) -> Vec<(Arrival, bool)> {
        let busy = |(&arrival, writer): (_, &Weak<_>)| (arrival, writer.strong_count() > 0);
        self.arrivals.lock().iter().map(busy).collect()
    }

    /// Whether it has this replica, or a copy of it that may be about to be promoted. Never waits
    /// for the disk.
    pub fn expects(&self, id: PartitionId) -> bool {
        // In this order, since a promotion adds the replica before it drops the arrival.
        let arriving = self.arrivals.lock().keys().any(|arrival| arrival.id == id);
        arriving || self.holds(id)
    }

    /// Removes the staging folder of a move that will never be committed. `false` means that it is
    /// still being written, and stays.
    pub fn discard(&self, arrival: Arrival) -> Result<bool, StorageError> {
        let Some(location) = self.claim(arrival) else { return Ok(false) };
        remove_tree(&*self.disk, location.folder())?;
        self.arrivals.lock().remove(&arrival);
        Ok(true)
    }

    /// Makes the copy of a committed move the replica, in place of any that an earlier move away
    /// left here. It is then opened like any other.
    pub fn promote(&self, arrival: Arrival) -> Result<(), StorageError> {
        let (disk, staged) = (&*self.disk, self.root.join(names::staging(arrival)));
        let name = match Slots::<Manifest>::load(disk, &staged, Manifest::NAME)?.1 {
            Some(manifest) => manifest.replica,
            None => {
                let problem = "its move is committed, but its manifest cannot be read".into();
                return Err(StorageError::Damaged { path: staged, problem });
            }
        };
        self.delete_log(arrival.id)?;
        let folder = self.root.join(name.to_string());
        if names::list(disk, &self.root)?.iter().any(|(path, _)| *path == folder) {
            self.check_name_is_free(&folder, Op::Rename)?;
            clear_away(disk, &self.root, &folder, NO_MANIFEST)?;
        }
        disk.rename(&staged, &folder).map_err(Op::Rename.on(&staged))?;
        self.replicas.lock().insert(arrival.id, Held { name, folder, log: None });
        self.arrivals.lock().remove(&arrival);
        // Should this fail, a crash brings the staging folder back whole, to be promoted again.
        Ok(sync_folder(disk, &self.root)?)
    }
}
