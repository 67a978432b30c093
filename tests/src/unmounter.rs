//! Unmounting, however a test ends.

use std::path::Path;
use std::process::Child;

use crate::process::on_our_exit;

/// Unmounts a path when it is dropped, or when this process dies without dropping it.
pub struct Unmounter(Child);

impl Unmounter {
    /// Takes charge of what is mounted at `path`, now or later.
    pub fn of(path: &Path) -> Unmounter {
        Unmounter(on_our_exit(r#"umount --lazy --no-canonicalize "$0""#, path.as_os_str()))
    }
}

impl Drop for Unmounter {
    fn drop(&mut self) {
        // Waiting closes the shell's input first.
        let _ = self.0.wait();
    }
}
