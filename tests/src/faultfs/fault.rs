//! What a fault applies to, and what it does.

use std::ops::Range;

use nix::errno::Errno;

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Op {
    /// `read` or `pread`, with `O_DIRECT` or without.
    Read,
    /// The read of one page for `sendfile`.
    Send,
    /// Also `fallocate`.
    Write,
    /// Of a file or a folder.
    Sync,
    Open,
    /// Of a file or a folder.
    Create,
    /// Either name may match.
    Rename,
    /// Of a file or a folder.
    Remove,
    Stat,
    Truncate,
    List,
    /// One step of resolving a path.
    Lookup,
    /// `statvfs`.
    Space,
}

impl Op {
    /// What a bad sector fails.
    pub const READS: &[Op] = &[Op::Read, Op::Send];
    /// Every kind.
    pub const ANY: &[Op] = {
        use Op::*;
        &[
            Read, Send, Write, Sync, Open, Create, Rename, Remove, Stat, Truncate, List, Lookup,
            Space,
        ]
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Fail(Errno),
    StoreThenFail(usize, Errno),
    Hang,
}

/// A fault. In its pattern `*` stands for any text, slashes included, and `|` parts
/// alternatives; the root's path is empty.
#[derive(Clone, Debug)]
pub struct Fault {
    ops: Vec<Op>,
    pattern: String,
    pub(super) action: Action,
    pub(super) range: Option<Range<u64>>,
    pub(super) times: u64,
}

impl Fault {
    /// Fails calls with `errno`.
    ///
    /// A failed sync acts as on ext4. What it should have written stays readable through the cache,
    /// but not with `O_DIRECT` or after a power cut, and the next sync succeeds without writing it.
    pub fn fail(ops: &[Op], pattern: &str, errno: Errno) -> Fault {
        Fault::new(ops, pattern, Action::Fail(errno))
    }

    /// Fails calls with EIO.
    pub fn eio(ops: &[Op], pattern: &str) -> Fault {
        Fault::fail(ops, pattern, Errno::EIO)
    }

    /// One write stores its first `bytes` and fails with `errno`.
    pub fn partial_write(pattern: &str, bytes: usize, errno: Errno) -> Fault {
        Fault::new(&[Op::Write], pattern, Action::StoreThenFail(bytes, errno)).times(1)
    }

    /// Holds calls until the fault is cleared, or their thread gets a signal.
    pub fn hang(ops: &[Op], pattern: &str) -> Fault {
        Fault::new(ops, pattern, Action::Hang)
    }

    /// Only for reads and writes that touch these bytes. As on a disk, a read through the cache
    /// that begins before them stops short, and the next one meets the fault.
    pub fn range(self, bytes: Range<u64>) -> Fault {
        Fault { range: Some(bytes), ..self }
    }

    /// Only for so many calls. The kernel tries a page twice for `sendfile`, and one that has made
    /// progress hides the failure and comes back short.
    pub fn times(self, times: u64) -> Fault {
        Fault { times, ..self }
    }

    fn new(ops: &[Op], pattern: &str, action: Action) -> Fault {
        Fault { ops: ops.into(), pattern: pattern.into(), action, range: None, times: u64::MAX }
    }

    pub(super) fn covers(&self, op: Op, path: &str) -> bool {
        self.ops.contains(&op) && matches(&self.pattern, path)
    }
}

pub(super) fn matches(pattern: &str, path: &str) -> bool {
    if pattern.contains('|') {
        return pattern.split('|').any(|alternative| matches(alternative, path));
    }
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == path };
    path.strip_prefix(head).is_some_and(|rest| {
        (0..=rest.len()).any(|skip| rest.get(skip..).is_some_and(|rest| matches(tail, rest)))
    })
}
