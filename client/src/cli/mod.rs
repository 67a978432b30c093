//! What the three programs share. This is no part of the library's API.
//!
//! Invariant: data goes to stdout and all else to stderr, and a program ends through [`run`], so
//! its exit code follows one rule.

pub mod json;
mod options;
pub mod output;
pub mod parse;
pub mod password;
mod signals;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{fmt, fs, io};

use clap::Parser;
use clap_complete::Shell;

pub use self::options::Common;
pub use self::signals::Interrupt;
use crate::Error;

/// Why a program ends early.
#[derive(Debug)]
pub enum Failure {
    /// The reader of stdout has gone, which is its right: exit 0.
    ClosedPipe,
    /// Exit 1.
    Failed(String),
    /// Exit 2.
    Usage(String),
    /// Exit 3.
    Unreachable(String),
}

impl Failure {
    /// A failure of the same kind as `cause`, in other words.
    pub fn caused_by(cause: &Error, message: impl fmt::Display) -> Failure {
        let kind = match cause {
            Error::Invalid(_) => Failure::Usage,
            cause if cause.is_retriable() => Failure::Unreachable,
            _ => Failure::Failed,
        };
        kind(message.to_string())
    }

    /// The failure of a write to stdout.
    pub fn of_stdout(cause: io::Error) -> Failure {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Failure::ClosedPipe,
            _ => Failure::Failed(format!("cannot write to stdout: {cause}; check where it leads")),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::caused_by(&error, &error)
    }
}

/// Parses the command line, runs `main`, and turns its result into a message and an exit code.
pub fn run<A: Parser>(main: impl AsyncFnOnce(A) -> Result<(), Failure>) -> ExitCode {
    let name = A::command().get_name().to_owned();
    let result = document::<A>().unwrap_or_else(|| on_runtime(main(A::parse())));
    let (code, message) = match result {
        Ok(()) | Err(Failure::ClosedPipe) => return ExitCode::SUCCESS,
        Err(Failure::Failed(message)) => (1, message),
        Err(Failure::Usage(message)) => (2, message),
        Err(Failure::Unreachable(message)) => (3, message),
    };
    output::say(format_args!("{name}: {message}"));
    ExitCode::from(code)
}

/// Serves `--completions` and `--man`, which need none of the arguments that are otherwise required.
fn document<A: Parser>() -> Option<Result<(), Failure>> {
    let matches = A::command().ignore_errors(true).try_get_matches().ok()?;
    if let Some(dir) = matches.get_one::<PathBuf>("man") {
        let written =
            fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(A::command(), dir));
        return Some(written.map_err(|cause| {
            Failure::Failed(format!("cannot write man pages into {}: {cause}", dir.display()))
        }));
    }
    let shell = *matches.get_one::<Shell>("completions")?;
    let (mut command, mut script) = (A::command(), Vec::new());
    let name = command.get_name().to_owned();
    clap_complete::generate(shell, &mut command, name, &mut script);
    Some(output::print(&script))
}

/// `main` runs on this thread and may block on stdout; the connections have a thread of their own.
fn on_runtime(main: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.map_err(|cause| Failure::Failed(format!("cannot start: {cause}")))?;
    let result = runtime.block_on(main);
    // A name look-up that hangs must not keep the program alive.
    runtime.shutdown_background();
    result
}
