//! Decides each call's fate, keeps those that are held, and counts.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fuser::{INodeNo, RequestId};
use nix::errno::Errno;

use super::fault::{Action, Fault, Op, matches};
use super::tree::Tree;

/// Names a fault that was injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleId(usize);

/// A number of calls, and the bytes that they read or wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Count {
    pub calls: u64,
    pub bytes: u64,
}

pub(super) struct Call {
    pub request: RequestId,
    pub op: Op,
    /// Two for a rename, else one.
    pub paths: Vec<String>,
    pub bytes: Option<Range<u64>>,
    pub may_stop_short: bool,
}

/// What becomes of a call: it moves up to `limit` bytes, and then fails if there is an `error`.
#[derive(Clone, Copy)]
pub(super) struct Fate {
    pub limit: usize,
    pub error: Option<Errno>,
}

impl Fate {
    fn failure(errno: Errno) -> Fate {
        Fate { limit: 0, error: Some(errno) }
    }

    pub fn check(self) -> std::io::Result<()> {
        self.error.map_or(Ok(()), |errno| Err(errno.into()))
    }
}

/// Carries a call out, answers it, and returns how many bytes it moved.
pub(super) type Finish = Box<dyn FnOnce(&mut Tree, Fate) -> usize + Send>;

struct Rule {
    fault: Fault,
    hits: u64,
    cleared: bool,
}

impl Rule {
    fn covers(&self, op: Op, path: &str) -> bool {
        !self.cleared && self.hits < self.fault.times && self.fault.covers(op, path)
    }
}

pub(super) struct State {
    pub tree: Tree,
    rules: Vec<Rule>,
    held: Vec<(RuleId, Call, Finish)>,
    counts: HashMap<(Op, String), Count>,
}

/// A test that fails with the lock held must still release its calls.
pub(super) fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    pub fn new(backing: PathBuf) -> State {
        let tree = Tree::new(backing);
        State { tree, rules: Vec::new(), held: Vec::new(), counts: HashMap::new() }
    }

    pub fn arrive(&mut self, call: Call, finish: Finish) {
        for path in &call.paths {
            self.counts.entry((call.op, path.clone())).or_default().calls += 1;
        }
        self.decide(call, finish);
    }

    fn decide(&mut self, call: Call, finish: Finish) {
        let mut fate = Fate { limit: usize::MAX, error: None };
        for (index, rule) in self.rules.iter_mut().enumerate() {
            if !call.paths.iter().any(|path| rule.covers(call.op, path)) {
                continue;
            }
            if let Some(bad) = &rule.fault.range {
                let touches = |asked: &&Range<u64>| asked.start < bad.end && bad.start < asked.end;
                let Some(asked) = call.bytes.as_ref().filter(touches) else { continue };
                if call.may_stop_short && asked.start < bad.start {
                    fate.limit = fate.limit.min((bad.start - asked.start) as usize);
                    continue;
                }
            }
            rule.hits += 1;
            fate = match rule.fault.action {
                Action::Fail(errno) => Fate::failure(errno),
                Action::StoreThenFail(limit, errno) => Fate { limit, error: Some(errno) },
                Action::Hang => return self.held.push((RuleId(index), call, finish)),
            };
            break;
        }
        let moved = finish(&mut self.tree, fate) as u64;
        self.counts.entry((call.op, call.paths[0].clone())).or_default().bytes += moved;
    }

    /// The kernel lets no process die while one of its calls is unanswered.
    pub fn interrupt(&mut self, request: RequestId) {
        for (_, _, finish) in self.held.extract_if(.., |(_, call, _)| call.request == request) {
            finish(&mut self.tree, Fate::failure(Errno::EINTR));
        }
    }

    pub fn add(&mut self, fault: Fault) -> RuleId {
        self.rules.push(Rule { fault, hits: 0, cleared: false });
        RuleId(self.rules.len() - 1)
    }

    pub fn remove(&mut self, wanted: impl Fn(RuleId) -> bool) {
        for (index, rule) in self.rules.iter_mut().enumerate() {
            rule.cleared |= wanted(RuleId(index));
        }
        let released: Vec<_> = self.held.extract_if(.., |(rule, ..)| wanted(*rule)).collect();
        for (_, call, finish) in released {
            self.decide(call, finish);
        }
    }

    pub fn fail_everything(&mut self) {
        let dead = self.add(Fault::eio(Op::ANY, "*"));
        self.remove(|rule| rule != dead);
    }

    pub fn hits(&self, rule: RuleId) -> u64 {
        self.rules[rule.0].hits
    }

    pub fn held(&self, rule: RuleId) -> usize {
        self.held.iter().filter(|(by, ..)| *by == rule).count()
    }

    pub fn count(&self, ops: &[Op], pattern: &str) -> Count {
        let wanted =
            self.counts.iter().filter(|((op, p), _)| ops.contains(op) && matches(pattern, p));
        wanted.fold(Count::default(), |sum, (_, count)| Count {
            calls: sum.calls + count.calls,
            bytes: sum.bytes + count.bytes,
        })
    }

    pub fn reset_counts(&mut self) {
        self.counts.clear();
    }

    /// Leaves out files where a read for `sendfile` may be held, since it keeps its page locked.
    pub fn files_whose_pages_can_go(&self) -> Vec<INodeNo> {
        let hangs = |rule: &&Rule| !rule.cleared && rule.fault.action == Action::Hang;
        let may_be_held =
            |path: &str| self.rules.iter().filter(hangs).any(|r| r.fault.covers(Op::Send, path));
        self.tree.sent_files().filter(|(_, path)| !may_be_held(path)).map(|(id, _)| id).collect()
    }
}
