//! Whose directory this is. Nothing else can tell, so it is kept twice.

use std::path::Path;

use larch_protocol::{ClusterId, DirId, NodeId};
use serde::{Deserialize, Serialize};

use super::{Format, Slots};
use crate::StorageError;
use crate::disk::Disk;

/// The identity of a log or metadata directory. Its format version is the directory's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The cluster that it belongs to.
    pub cluster: ClusterId,
    /// The node that it belongs to.
    pub node: NodeId,
    /// Its own id.
    pub dir: DirId,
}

impl Format for Identity {
    const KIND: [u8; 4] = *b"IDEN";
    const VERSION: u16 = 1;
}

impl Identity {
    /// The two files are this name with `.0` and `.1`.
    pub const NAME: &str = "identity";

    /// What to say of a known path that has neither.
    pub const MISSING: &str = "its identity is missing; mount its disk, or take in an empty \
                               replacement with `larch-admin dir online --new`";

    /// Reads a directory's identity and writes nothing. `None` means that no copy can be read.
    pub fn read(disk: &dyn Disk, root: &Path) -> Result<Option<Identity>, StorageError> {
        Ok(Slots::load(disk, root, Self::NAME)?.1)
    }

    /// Makes both copies hold this identity, with one warning if one of them was damaged. The
    /// caller holds the directory's lock.
    pub fn keep(&self, disk: &dyn Disk, root: &Path) -> Result<(), StorageError> {
        let (mut slots, found) = Slots::<Identity>::load(disk, root, Self::NAME)?;
        match found == Some(*self) {
            true => slots.mend(disk, root, self)?,
            false => slots.store_both(disk, root, self)?,
        }
        Ok(())
    }

    /// Refuses a directory of another node, or of another cluster than the one given.
    pub fn expect(
        &self,
        root: &Path,
        cluster: ClusterId,
        node: NodeId,
    ) -> Result<(), StorageError> {
        let (found, expected) = if self.cluster != cluster {
            (format!("another cluster, {}", self.cluster), format!("cluster {cluster}"))
        } else if self.node != node {
            (format!("node {}", self.node), format!("node {node}, which node_id names"))
        } else {
            return Ok(());
        };
        Err(StorageError::Foreign { path: root.to_owned(), found, expected })
    }
}
