//! A throwaway copy of this machine: its files under an overlay, and a network with only loopback.
//!
//! Invariant: the mounts and the network belong to one thread and to what it starts, and go with
//! them. It needs root.

use std::path::{Path, PathBuf};
use std::process::Command;

use larch_tests::{Output, Run};
use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

const SET_UP: &str = r#"
    mount --make-rprivate /
    mount -t tmpfs tmpfs "$0"
    cd "$0"
    mkdir changes work root
    mount -t overlay overlay -o lowerdir=/,upperdir=changes,workdir=work root
    mount --rbind /dev root/dev
    mount -t proc proc root/proc
    mount -t tmpfs -o mode=755 tmpfs root/run
    mount -t tmpfs tmpfs root/tmp
    ip link set lo up"#;

pub struct Sandbox {
    pub root: PathBuf,
}

impl Sandbox {
    /// Runs `test` on a thread of its own, inside.
    pub fn enter(test: impl FnOnce(&Sandbox) + Send) {
        let folder = TempDir::with_prefix("larch-sandbox-").unwrap();
        let inside = || {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET).expect("this needs root");
            Command::new("sh").args(["-ec", SET_UP]).arg(folder.path()).run().success();
            test(&Sandbox { root: folder.path().join("root") });
        };
        std::thread::scope(|threads| drop(threads.spawn(inside)));
    }

    /// Where a path of the copy is, as seen from outside it.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap())
    }

    /// The words that run a command in the copy, as `user:group`.
    pub fn chroot(&self, user: &str) -> [String; 3] {
        ["chroot".into(), format!("--userspec={user}"), self.root.to_str().unwrap().into()]
    }

    /// Runs a script in the copy, as root.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Output {
        clean(self.chroot("0:0")).args(["sh", "-ec", script]).run()
    }
}

/// A command that has nothing of the tests' environment.
pub fn clean(words: impl IntoIterator<Item = String>) -> Command {
    let mut words = words.into_iter();
    let mut command = Command::new(words.next().unwrap());
    let path = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    command.args(words).env_clear().env("PATH", path);
    command
}

/// The user id that a process runs as.
pub fn user_of(pid: u32) -> u32 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let ids = status.lines().find_map(|line| line.strip_prefix("Uid:")).unwrap();
    ids.split_whitespace().nth(1).unwrap().parse().unwrap()
}
