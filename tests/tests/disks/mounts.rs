//! Mounts that are unmounted however the test ends.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use larch_tests::Unmounter;
use nix::mount::{MsFlags, mount};
use tempfile::TempDir;

/// Shows the folder `disk` at `mount_point`, until the result is dropped.
pub fn bind(disk: &Path, mount_point: &Path) -> Unmounter {
    let unmounter = Unmounter::of(mount_point);
    mount(Some(disk), mount_point, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    unmounter
}

/// A tmpfs of a fixed size.
pub struct Volume {
    _unmounter: Unmounter,
    folder: TempDir,
}

impl Volume {
    pub fn of_mib(mib: u64) -> Volume {
        let folder = TempDir::with_prefix("larch-volume-").unwrap();
        let (_unmounter, size) = (Unmounter::of(folder.path()), format!("size={mib}m"));
        mount(Some("tmpfs"), folder.path(), Some("tmpfs"), MsFlags::empty(), Some(&*size))
            .unwrap_or_else(|cause| panic!("cannot mount a tmpfs: {cause}; this needs root"));
        Volume { _unmounter, folder }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn free_bytes(&self) -> u64 {
        let volume = nix::sys::statvfs::statvfs(self.path()).unwrap();
        volume.blocks_available() * volume.fragment_size()
    }

    /// Takes the last free byte, as another program might, and returns the file that holds it.
    pub fn fill(&self) -> PathBuf {
        let path = self.path().join("filler");
        let mut file = File::create_new(&path).unwrap();
        let refusal = std::iter::repeat_with(|| file.write(&[0; 1 << 16])).find_map(Result::err);
        assert_eq!(refusal.unwrap().kind(), ErrorKind::StorageFull);
        path
    }
}

/// Every file below `folder` with its contents, in order.
pub fn contents_of(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let mut files = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        match path.is_dir() {
            true => files.extend(contents_of(&path)),
            false => files.push((path.clone(), fs::read(path).unwrap())),
        }
    }
    files.sort();
    files
}
