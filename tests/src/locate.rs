//! Finds the checkout, Larch's built programs and the installed peers.

use std::path::{Path, PathBuf};
use std::process::Command;

/// The root of the checkout.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is in the workspace")
}

/// One of Larch's programs, from the same profile as the running executable.
pub fn program(name: &str) -> PathBuf {
    let running = std::env::current_exe().expect("the running executable has a path");
    // Cargo puts tests one folder below the programs.
    let beside = running.ancestors().skip(1).take(2).map(|dir| dir.join(name));
    beside.into_iter().find(|path| path.is_file()).unwrap_or_else(|| {
        panic!("{name} is not built beside {running:?}; use tests/run, or `cargo build` first")
    })
}

/// A path under `target/peers`.
pub fn peer(relative: &str) -> PathBuf {
    let path = checkout().join("target/peers").join(relative);
    assert!(path.exists(), "{path:?} is missing; run tests/peers/install");
    path
}

/// The Python that has confluent-kafka and kafka-python.
pub fn python() -> Command {
    let mut python = Command::new(peer("venv/bin/python"));
    python.env("PYTHONDONTWRITEBYTECODE", "1").env("PYTHONUTF8", "1");
    python
}
