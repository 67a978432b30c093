//! Runs a case once for each call at which its trap can spring.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use parking_lot::Mutex;

/// Cases mostly wait for timers.
const AT_ONCE: usize = 12;
/// Threads make some runs a few calls longer than others.
const MISSES: usize = 3;

/// Runs `case` for 0, 1, 2 and so on, until several runs in a row end before their trap springs.
/// Returns where the traps sprang.
pub fn sweep(case: impl Fn(usize) -> Option<PathBuf> + Sync) -> Vec<PathBuf> {
    let (next, failed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let outcomes = Mutex::new(BTreeMap::<usize, Option<PathBuf>>::new());
    let is_over = || {
        let outcomes = outcomes.lock();
        outcomes.values().rev().take_while(|it| it.is_none()).count() >= MISSES
    };
    let work = || {
        while !failed.load(SeqCst) && !is_over() {
            let n = next.fetch_add(1, SeqCst);
            let named = thread::Builder::new().name(format!("case {n}"));
            match thread::scope(|it| named.spawn_scoped(it, || case(n)).unwrap().join()) {
                Ok(sprung) => _ = outcomes.lock().insert(n, sprung),
                Err(_) => failed.store(true, SeqCst),
            }
        }
    };
    thread::scope(|scope| (0..AT_ONCE).for_each(|_| _ = scope.spawn(work)));
    assert!(!failed.into_inner(), "a case failed");
    outcomes.into_inner().into_values().flatten().collect()
}

/// Checks that a sweep reached each of these parts of a move.
pub fn assert_reached(sprung: &[PathBuf], parts: &[&str]) {
    println!("{} traps sprang", sprung.len());
    assert!(!sprung.is_empty(), "no trap sprang");
    for part in parts {
        let reached = sprung.iter().any(|path| path.to_string_lossy().contains(part));
        assert!(reached, "no trap sprang in {part}: {sprung:?}");
    }
}
