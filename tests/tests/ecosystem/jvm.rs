//! A Java service that a test runs beside the brokers.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use larch_tests::locate::checkout;
use larch_tests::{Process, wait_for_ok_within};
use nix::sys::signal::Signal;

/// These services recover in steps, each with a timeout of its own.
const PATIENCE: Duration = Duration::from_secs(180);

/// Dropping it kills it, and adds its log to `target/ecosystem/TEST.log`.
pub struct Jvm {
    process: Process,
    name: String,
}

impl Jvm {
    pub fn start(name: &str, command: &mut Command) -> Jvm {
        Jvm { process: Process::spawn(command), name: name.into() }
    }

    /// Waits until `attempt` succeeds, and fails at once if the service ends.
    #[track_caller]
    pub fn wait_for<T>(&mut self, what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
        wait_for_ok_within(PATIENCE, what, || {
            let (status, name) = (self.process.status(), &self.name);
            assert!(status.is_none(), "{name} ended while we waited for {what}: {status:?}");
            attempt()
        })
    }

    /// Sends it a signal, and waits for its end.
    #[track_caller]
    pub fn end(&mut self, signal: Signal) {
        assert!(self.process.status().is_none(), "{} had ended by itself", self.name);
        self.process.signal(signal);
        self.process.wait_within(PATIENCE);
    }
}

impl Drop for Jvm {
    fn drop(&mut self) {
        let (folder, test) = (checkout().join("target/ecosystem"), std::thread::current());
        let path = folder.join(test.name().unwrap_or_default().replace("::", "-") + ".log");
        let saved = fs::create_dir_all(folder).and_then(|()| {
            let mut log = OpenOptions::new().create(true).append(true).open(&path)?;
            write!(log, "--- {}\n{}", self.name, self.process.stderr())
        });
        if std::thread::panicking() {
            eprintln!("--- log of {}: {:?}", self.name, saved.map(|()| path));
        }
    }
}
