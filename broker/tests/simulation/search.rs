//! Runs many seeds, without transactions and with.
//! `LARCH_SEED=7` runs one and prints its trace; `LARCH_SEEDS=0..20000` a range.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::chaos::{self, FAULTS};
use crate::world::{Counts, World};

/// The two searches run side by side, and the second is the shorter.
const SEEDS: Range<u64> = 0..600;
const TRANSACTION_SEEDS: Range<u64> = 0..100;

/// What must happen in those seeds, besides each kind of fault.
const EXERCISED: &[&str] = &[
    "acknowledged batch",
    "broken connection",
    "append synced in the journal",
    "crash within an operation",
    "directory revived",
    "disk error",
    "disk replaced",
    "doubt recorded",
    "election from the eligible set",
    "election from the in-sync set",
    "election of a doubted replica",
    "election of a last member",
    "election without an absent member",
    "fencing",
    "five batches in flight",
    "in-sync set grew",
    "in-sync set shrank",
    "journal checkpoint",
    "hole recorded",
    "late proposal",
    "log reopened in place",
    "long delay",
    "lost answer",
    "lost proposal",
    "missing replica reported",
    "missing segment",
    "move handed over",
    "move set back",
    "power cut within an operation",
    "read by a consumer",
    "read refused at damage",
    "reassignment cancelled",
    "reassignment finished",
    "rebuild in another directory",
    "rebuild on another broker",
    "rebuild redirected or called off",
    "repair",
    "repair from a former copy",
    "repair without a copy",
    "replica folder lost",
    "restart at the leader's start",
    "retry of a stored batch",
    "return to a former copy",
    "rot in a base offset",
    "rot in a leader epoch",
    "rot in a length",
    "rot in a running replica",
    "rot in a stopped replica",
    "rot in committed records",
    "rot under a CRC",
    "scrub that found damage",
    "short segment",
    "stale region",
    "stranded leader",
    "trim",
    "trim by a follower",
    "truncation",
    "write with acks=1",
    "write without room",
    "zeroed block",
];

const EXERCISED_BY_TRANSACTIONS: &[&str] = &[
    "abort in the same epoch",
    "abort with a new epoch",
    "aborted batch hidden",
    "batch refused after its transaction's marker",
    "commit in the same epoch",
    "commit with a new epoch",
    "committed batch read",
    "coordinator loaded again after a failed write",
    "EndTxn refused within a later transaction",
    "marker repeated within a later transaction",
    "move handed over",
    "new coordinator with markers under way",
    "producer fenced by a new instance",
    "repair",
    "transaction timed out",
    "trim",
    "truncation",
];

/// The world as the run left it, and whether all went well.
fn run(seed: u64, transacts: bool, traced: bool) -> (World, bool) {
    let mut world = World::new(chaos::setup(seed, transacts, traced));
    let passed = catch_unwind(AssertUnwindSafe(|| world.suffer())).is_ok();
    (world, passed)
}

fn chosen_seeds() -> Option<Range<u64>> {
    let number = |text: &str| text.parse::<u64>().expect("a seed is a number");
    if let Ok(seed) = std::env::var("LARCH_SEED") {
        return Some(number(&seed)..number(&seed) + 1);
    }
    let range = std::env::var("LARCH_SEEDS").ok()?;
    let (first, end) = range.split_once("..").expect("LARCH_SEEDS is a range, as in 0..20000");
    Some(number(first)..number(end))
}

#[test]
fn random_faults_break_no_invariant() {
    search(false, SEEDS, EXERCISED);
}

#[test]
fn random_faults_break_no_transaction() {
    search(true, TRANSACTION_SEEDS, EXERCISED_BY_TRANSACTIONS);
}

fn search(transacts: bool, usual: Range<u64>, exercised: &[&str]) {
    let (seeds, mut counts) = (chosen_seeds().unwrap_or(usual.clone()), Counts::new());
    let test = if transacts { "no_transaction" } else { "no_invariant" };
    assert!(!seeds.is_empty(), "{seeds:?} holds no seed");
    for seed in seeds.clone() {
        let (world, passed) = run(seed, transacts, seeds.end - seeds.start == 1);
        if let Some(trace) = &world.trace {
            println!("{:?}\n{}", world.topics, trace.join("\n"));
        }
        assert!(
            passed,
            "seed {seed} failed at {} ms; replay it with\n\
             LARCH_SEED={seed} cargo test --workspace --test simulation {test} -- --nocapture",
            world.schedule.now_ms
        );
        world.counts.iter().for_each(|(what, count)| *counts.entry(what).or_default() += count);
    }
    println!("seeds {seeds:?} exercised {counts:#?}");
    if seeds.start == usual.start && seeds.end >= usual.end {
        let wanted = exercised.iter().copied().chain(FAULTS.map(|(name, _)| name));
        let missed: Vec<_> = wanted.filter(|what| !counts.contains_key(what)).collect();
        assert!(missed.is_empty(), "no seed exercised {missed:?}");
    }
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    let trace = |seed| run(seed, seed >= 10, true).0.trace.unwrap();
    for seed in 0..13 {
        assert!(trace(seed) == trace(seed), "seed {seed} ran in two ways");
    }
    assert!(trace(0) != trace(1));
}
