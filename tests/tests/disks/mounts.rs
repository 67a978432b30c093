//! Mount points that are unmounted however the test ends.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// Unmounts a path when it is dropped, or when this process dies without dropping it.
pub struct Unmounter(Child);

impl Unmounter {
    pub fn of(path: &Path) -> Unmounter {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"read _; umount --lazy --no-canonicalize "$0""#]).arg(path);
        // In a group of its own, so that Ctrl-C ends the tests and not their cleaning up.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Unmounter(shell.spawn().expect("sh starts"))
    }
}

impl Drop for Unmounter {
    fn drop(&mut self) {
        // Waiting closes the shell's input first.
        let _ = self.0.wait();
    }
}
