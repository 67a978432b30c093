//! No one file that holds no records can stop a start, lose a record or bring a trimmed one back.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use larch_protocol::ErrorCode;
use larch_tests::Transport::Plain;
use larch_tests::{Broker, Larch};

use crate::mounts::{Volume, contents_of};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::patient_broker;

const START: i64 = 5000;
/// Nothing is read from these, so there is nothing to warn of.
const WITHOUT_CONTENT: [&str; 2] = ["ballast", "lock"];

type Files = BTreeMap<PathBuf, Vec<u8>>;

/// A broker that was killed past its last checkpoint, and its files as they were long before.
fn crashed(volume: &Path) -> (Larch, Files) {
    let setup = patient_broker().metadata_dir(volume.join("meta"));
    let mut larch = setup.log_dirs([volume.join("logs")]).start();
    larch.connect().create_topic("t", 1, &[SMALL_SEGMENTS]);
    append(&larch, "t", 0..6000);
    larch.stop();
    let older = contents_of(volume).into_iter().collect();
    for first in (6000..18_000).step_by(3000) {
        larch.restart();
        append(&larch, "t", first..first + 3000);
    }
    assert_eq!(larch.connect().delete_records("t", 0, START), Ok(START));
    larch.restart();
    append(&larch, "t", 18_000..RECORDS);
    larch.kill();
    (larch, older)
}

/// Starts the crashed broker once for each small file, with that file changed by `harm`, which
/// gets its contents and its older ones, and gives `None` to delete it. Returns those it changed.
fn harm_each(harm: impl Fn(&[u8], Option<&[u8]>) -> Option<Vec<u8>>) -> Vec<String> {
    let volume = Volume::of_mib(64);
    let (mut larch, older) = crashed(volume.path());
    let (files, logs) = (contents_of(volume.path()), volume.path().join("logs"));
    // A draft is there only if the kill came in the middle of its writing.
    let is_small = |path: &Path| path.extension().is_none_or(|it| it != "log" && it != "tmp");
    let mut harmed = Vec::new();
    for (path, bytes) in files.iter().filter(|(path, _)| path.starts_with(&logs) && is_small(path))
    {
        let changed = harm(bytes, older.get(path).map(Vec::as_slice));
        if changed.as_ref() == Some(bytes) {
            continue;
        }
        for folder in ["logs", "meta"] {
            fs::remove_dir_all(volume.path().join(folder)).unwrap();
        }
        for (path, bytes) in &files {
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, bytes))
                .unwrap();
        }
        changed.map_or_else(|| fs::remove_file(path), |bytes| fs::write(path, bytes)).unwrap();
        let name = path.file_name().unwrap().to_str().unwrap();
        println!("starting with {name} harmed");

        larch.restart();
        assert_serves(&larch, "t", START..RECORDS);
        let trimmed = fetch(&larch, Plain, "t", START - 1);
        assert_eq!(trimmed, Err(Refused::Code(ErrorCode::OFFSET_OUT_OF_RANGE)));
        append(&larch, "t", RECORDS..RECORDS + 1);
        larch.stop();
        larch.assert_no_errors();
        let warnings = larch.logged("WARN");
        assert_eq!(warnings.len(), usize::from(!WITHOUT_CONTENT.contains(&name)), "{warnings:?}");
        assert!(warnings.iter().all(|it| it.contains(path.to_str().unwrap())), "{warnings:?}");
        harmed.push(name.to_owned());
    }
    harmed
}

#[track_caller]
fn assert_covers(harmed: &[String], kinds: &[&str]) {
    let changing =
        ["marks.0", "marks.1", "manifest.0", "manifest.1", "epochs", "producers", ".idx"];
    for kind in changing.iter().chain(kinds) {
        assert!(harmed.iter().any(|name| name.ends_with(kind)), "no {kind} in {harmed:?}");
    }
}

const CONSTANT: [&str; 3] = ["identity.0", "identity.1", "ballast"];

#[test]
fn each_small_file_can_be_emptied() {
    assert_covers(&harm_each(|_, _| Some(Vec::new())), &CONSTANT);
}

#[test]
fn each_small_file_can_be_cut() {
    // A slot may end in the remains of a longer value, so half of it could still be whole.
    let cut = |bytes: &[u8], _: Option<&[u8]>| Some(bytes[..bytes.len().min(60) / 2].into());
    assert_covers(&harm_each(cut), &CONSTANT);
}

#[test]
fn each_small_file_can_be_filled_with_garbage() {
    let garbage = |bytes: &[u8], _: Option<&[u8]>| {
        let mut garbage = vec![0; bytes.len().max(64)];
        fastrand::Rng::with_seed(1).fill(&mut garbage);
        Some(garbage)
    };
    assert_covers(&harm_each(garbage), &CONSTANT);
}

#[test]
fn each_small_file_can_be_replaced_by_an_older_copy() {
    assert_covers(&harm_each(|bytes, older| Some(older.unwrap_or(bytes).into())), &[]);
}

#[test]
fn each_small_file_can_be_deleted() {
    assert_covers(&harm_each(|_, _| None), &CONSTANT);
}
