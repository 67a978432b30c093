//! Each fuzz target on its seeds, on mutations that are the same every time, and on its finds.

use std::fs;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use larch_fuzz::*;

/// The small, the negative and the huge, as fixed-width numbers and as varints.
const EDGES: &[&[u8]] = &[
    &[0],
    &[1],
    &[0x7f],
    &[0xff; 4],
    &[0x7f, 0xff, 0xff, 0xff],
    &[0xfe, 0xff, 0xff, 0xff, 0x0f],
    &[0xff, 0xff, 0xff, 0xff, 0x0f],
    &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
];

fn mutate(input: &mut Vec<u8>, random: &mut Rng) {
    let (at, edge) = (random.usize(..input.len()), *random.choice(EDGES).unwrap());
    match random.u8(..8) {
        0 => input.truncate(at + 1),
        1 | 2 => input[at] ^= 1 << random.u8(..8),
        3 | 4 => input[at..].iter_mut().zip(edge).for_each(|(old, new)| *old = *new),
        _ => drop(input.splice(at..=at, edge.iter().copied())),
    }
}

/// `LARCH_MUTATIONS` asks for another number of them.
fn survives(target: Target, mutations: u64) {
    let mutations = std::env::var("LARCH_MUTATIONS").map_or(mutations, |it| it.parse().unwrap());
    let seeds = (target.seeds)();
    assert!(seeds == (target.seeds)(), "the seeds differ from run to run");
    for seed in &seeds {
        assert!((target.run)(seed).is_some(), "a seed is refused: {}", seed.escape_ascii());
    }
    let (mut accepted, mut failed) = (0, Vec::new());
    for number in 0..mutations {
        let mut random = Rng::with_seed(number);
        let mut input = random.choice(&seeds).unwrap().clone();
        (0..random.u8(1..3)).for_each(|_| mutate(&mut input, &mut random));
        match catch_unwind(|| (target.run)(&input)) {
            Ok(verdict) => accepted += u64::from(verdict.is_some()),
            Err(_) => failed.push(input.escape_ascii().to_string()),
        }
    }
    assert!(failed.is_empty(), "these inputs panic:\n{}", failed.join("\n"));
    // Otherwise a checksum hides the parsers, or nothing is being parsed.
    assert!((mutations / 20..mutations).contains(&accepted), "{accepted} were accepted");
}

#[test]
fn no_find_panics_any_more() {
    let list = |folder: PathBuf| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    for folder in list(Path::new(env!("CARGO_MANIFEST_DIR")).join("finds")) {
        let target = match folder.file_name().unwrap().to_str().unwrap() {
            "frames" => FRAMES,
            "batches" => BATCHES,
            "peers" => PEERS,
            "log_files" => LOG_FILES,
            "metadata_files" => METADATA_FILES,
            other => panic!("no target is called {other}"),
        };
        for find in list(folder) {
            println!("{}", find.display());
            (target.run)(&fs::read(find).unwrap());
        }
    }
}

#[test]
fn frames_survive_mutation() {
    survives(FRAMES, 5000);
}

#[test]
fn batches_survive_mutation() {
    survives(BATCHES, 3000);
}

#[test]
fn peer_messages_survive_mutation() {
    survives(PEERS, 3000);
}

#[test]
fn log_files_survive_mutation() {
    survives(LOG_FILES, 300);
}

#[test]
fn metadata_files_survive_mutation() {
    survives(METADATA_FILES, 600);
}
