//! A FUSE file system that passes calls to a backing folder, and fails or holds them on command.
//!
//! Invariants: a fault is in force when the method that adds it returns, for `pread` and `sendfile`
//! alike; a held call occupies no thread here, so it delays only what the kernel queues behind it
//! (writes behind a write or sync of the same file, changes to the same folder).
//!
//! Every `pread` arrives here. `sendfile` goes through the page cache, one page at a time, so its
//! faults grow to whole pages, and a page that it has sent is not asked for again until
//! [`FaultFs::drop_cache`]. Creating, renaming and removing are durable at once.

mod calls;
mod device;
mod fault;
mod state;
mod tree;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use fuser::{BackgroundSession, Config};
use nix::errno::Errno;
use tempfile::TempDir;

pub use fault::{Fault, Op};
pub use state::{Count, RuleId};

use crate::{Unmounter, wait_until};
use state::State;

/// A mounted file system. Dropping it fails the calls that it holds, and unmounts it.
pub struct FaultFs {
    state: Arc<Mutex<State>>,
    session: BackgroundSession,
    _unmounter: Unmounter,
    folder: TempDir,
}

impl FaultFs {
    /// Mounts an empty file system.
    pub fn mount() -> FaultFs {
        let folder = TempDir::with_prefix("larch-faultfs-").unwrap();
        let [backing, mount] = ["backing", "mount"].map(|name| folder.path().join(name));
        fs::create_dir(&backing).and_then(|()| fs::create_dir(&mount)).unwrap();
        let state = Arc::new(Mutex::new(State::new(backing)));
        let _unmounter = Unmounter::of(&mount);
        let session = fuser::spawn_mount(calls::Calls(state.clone()), &mount, &Config::default())
            .unwrap_or_else(|cause| panic!("cannot mount: {cause}; this needs root and /dev/fuse"));
        FaultFs { state, session, _unmounter, folder }
    }

    /// The mount point. Patterns are matched against paths below it.
    pub fn path(&self) -> PathBuf {
        self.folder.path().join("mount")
    }

    /// Where `path`, absolute or relative to the mount point, is really kept. No fault applies
    /// there, and nothing is counted. Call [`FaultFs::drop_cache`] after an edit.
    pub fn backing(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.folder.path().join("backing").join(path.strip_prefix(self.path()).unwrap_or(path))
    }

    /// Adds a fault. Where several apply to a call, the oldest does.
    pub fn inject(&self, fault: Fault) -> RuleId {
        // Once before as well, since pages cannot be dropped under a fault that holds their reads.
        self.drop_cache();
        let rule = self.state().add(fault);
        self.drop_cache();
        rule
    }

    /// Removes a fault. The calls that it holds go on, and meet the other faults.
    pub fn clear(&self, rule: RuleId) {
        self.state().remove(|id| id == rule);
    }

    /// Removes every fault, and restores the power.
    pub fn clear_all(&self) {
        self.state().remove(|_| true);
    }

    /// How many calls a fault has applied to.
    pub fn hits(&self, rule: RuleId) -> u64 {
        self.state().hits(rule)
    }

    /// Waits until a fault has applied to a call.
    #[track_caller]
    pub fn wait_hit(&self, rule: RuleId) {
        wait_until("a call to meet the fault", || self.hits(rule) > 0);
    }

    /// How many calls a fault holds now.
    pub fn held(&self, rule: RuleId) -> usize {
        self.state().held(rule)
    }

    /// Drops what no sync has made durable, and fails every call until [`FaultFs::clear_all`].
    pub fn cut_power(&self) {
        self.cut_power_keeping(0.0);
    }

    /// As [`FaultFs::cut_power`], but the first `share` of each file's unsynced tail stays, which
    /// tears it. Returns how many appended bytes are lost.
    pub fn cut_power_keeping(&self, share: f64) -> u64 {
        self.state().fail_everything();
        self.lose_cache(share)
    }

    /// As [`FaultFs::cut_power_keeping`], for a disk that no process is using. Its faults stay as
    /// they are.
    pub fn lose_cache(&self, share: f64) -> u64 {
        let dropped_bytes = self.state().tree.cut_power(share).unwrap();
        self.drop_cache();
        dropped_bytes
    }

    /// Changes bytes on the device, beneath a cache that keeps the old ones: only `O_DIRECT` shows
    /// them until a power cut. `path` is relative to the mount point.
    pub fn rot_beneath_cache(&self, path: &str, position: u64, bytes: Vec<u8>) -> io::Result<()> {
        self.state().tree.device_of(path)?.rot(position, bytes);
        Ok(())
    }

    /// A file as `O_DIRECT` reads it, whatever the faults. `path` is relative to the mount point.
    pub fn on_device(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut state = self.state();
        let mut bytes = fs::read(self.backing(path))?;
        state.tree.device_of(path)?.show_losses(&mut bytes, 0);
        Ok(bytes)
    }

    /// Leaves only so many bytes free, or with `None` all that the backing folder has. Files take
    /// of them as they grow, and give back when they shrink or go.
    pub fn set_room(&self, bytes: Option<u64>) {
        self.state().tree.room_bytes = bytes;
    }

    /// The calls of these kinds on matching paths, failed ones too, and the bytes that they moved.
    pub fn count(&self, ops: &[Op], pattern: &str) -> Count {
        self.state().count(ops, pattern)
    }

    /// Starts the counts again.
    pub fn reset_counts(&self) {
        self.state().reset_counts();
    }

    /// Makes `sendfile` ask for its pages again.
    pub fn drop_cache(&self) {
        // The kernel waits for reads in flight, so the state must not be locked meanwhile.
        let files = self.state().files_whose_pages_can_go();
        for file in files {
            if let Err(cause) = self.session.notifier().inval_inode(file, 0, 0) {
                assert_eq!(cause.raw_os_error(), Some(Errno::ENOENT as i32), "{cause}");
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        state::lock(&self.state)
    }
}

impl Drop for FaultFs {
    fn drop(&mut self) {
        self.state().fail_everything();
    }
}
