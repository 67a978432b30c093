//! Child processes with captured output and a limit on every wait.
//!
//! Invariant: a child and all that it starts die with the [`Process`], or with this process.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use crate::{PATIENCE, wait_within};

/// Runs a [`Command`] to its end, or fails the test after twice [`PATIENCE`].
pub trait Run {
    /// Runs it with these bytes on its standard input.
    fn run_with(&mut self, stdin: impl AsRef<[u8]>) -> Output;

    /// Runs it with an empty standard input.
    #[track_caller]
    fn run(&mut self) -> Output {
        self.run_with([])
    }
}

impl Run for Command {
    #[track_caller]
    fn run_with(&mut self, stdin: impl AsRef<[u8]>) -> Output {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(stdin.as_ref()).and_then(|()| file.rewind()).unwrap();
        Process::spawn_with(self, file.into()).wait_within(2 * PATIENCE)
    }
}

/// What a finished command left.
#[derive(Clone, Debug)]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: String,
    command: String,
}

impl Output {
    /// Standard output as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Asserts that the command exited with 0.
    #[track_caller]
    pub fn success(self) -> Output {
        self.exited(0)
    }

    /// Asserts that the command exited with `code`.
    #[track_caller]
    pub fn exited(self, code: i32) -> Output {
        let Output { status, command, stderr, .. } = &self;
        assert!(
            status.code() == Some(code),
            "expected exit {code}, got {status}: {command}\n--- stdout\n{}\n--- stderr\n{}",
            tail(&self.text()),
            tail(stderr),
        );
        self
    }

    /// Asserts that standard error holds each of `phrases`.
    #[track_caller]
    pub fn complains(self, phrases: &[&str]) -> Output {
        for phrase in phrases {
            let Output { command, stderr, .. } = &self;
            assert!(stderr.contains(phrase), "no {phrase:?} from {command}:\n{}", tail(stderr));
        }
        self
    }
}

/// A running command. Dropping it kills it.
#[derive(Debug)]
pub struct Process {
    child: Child,
    reaped: bool,
    /// Leads the child's process group, and kills it when our end of its input closes.
    guard: Child,
    stdout: File,
    stderr: File,
    command: String,
}

impl Process {
    /// Starts `command` with an empty standard input.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Process {
        Process::spawn_with(command, Stdio::null())
    }

    /// Starts `command` with this standard input.
    #[track_caller]
    pub fn spawn_with(command: &mut Command, stdin: Stdio) -> Process {
        let guard = on_our_exit("kill -KILL 0", "guard".as_ref());
        let (stdout, stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        let child = command
            .process_group(guard.id() as i32)
            .stdin(stdin)
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap())
            .spawn();
        let command = format!("{command:?}");
        let child = child.unwrap_or_else(|cause| {
            panic!("cannot start {command}: {cause}; tests/peers/install installs the peers")
        });
        Process { child, reaped: false, guard, stdout, stderr, command }
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Takes the pipe to its standard input, if it was started with [`Stdio::piped`].
    pub fn take_stdin(&mut self) -> std::process::ChildStdin {
        self.child.stdin.take().expect("standard input is a pipe, and is taken once")
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        signal::kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap().inspect(|_| self.reaped = true)
    }

    /// Whether it runs, or has ended without anyone having looked.
    pub(crate) fn is_unreaped(&self) -> bool {
        !self.reaped
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> Vec<u8> {
        self.stdout_from(0)
    }

    /// Its standard output so far, but for the first `position` bytes.
    pub fn stdout_from(&self, position: u64) -> Vec<u8> {
        contents(&self.stdout, position)
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&contents(&self.stderr, 0)).into_owned()
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        self.wait_within(PATIENCE)
    }

    /// Waits up to `limit` for its end.
    #[track_caller]
    pub fn wait_within(&mut self, limit: Duration) -> Output {
        let status = wait_within(limit, || self.status());
        let (stdout, stderr, command) = (self.stdout(), self.stderr(), self.command.clone());
        let Some(status) = status else {
            let stdout = String::from_utf8_lossy(&stdout);
            panic!("still running after {limit:?}: {command}\n{}\n{}", tail(&stdout), tail(&stderr))
        };
        Output { status, stdout, stderr, command }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The guard is not yet reaped, so its id still names our group.
        let _ = signal::killpg(Pid::from_raw(self.guard.id() as i32), Signal::SIGKILL);
        let _ = self.child.wait();
        let _ = self.guard.wait();
    }
}

/// Starts a shell, in a process group of its own, that runs `script` with `$0` set to `argument`
/// once the returned child's input closes: at the latest when this process ends, however it ends.
pub(crate) fn on_our_exit(script: &str, argument: &std::ffi::OsStr) -> Child {
    Command::new("sh")
        .args(["-c".as_ref(), format!("read _; {script}").as_ref(), argument])
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .expect("sh starts")
}

/// Reads without moving the position, which the child shares.
fn contents(file: &File, from: u64) -> Vec<u8> {
    let mut bytes = vec![0; (file.metadata().unwrap().len() - from) as usize];
    file.read_exact_at(&mut bytes, from).unwrap();
    bytes
}

/// As much of the end of `text` as is worth printing.
pub(crate) fn tail(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(12_000))..]
}
