//! No one file that holds no records can stop a start or lose a record.

use std::path::{Path, PathBuf};

use larch_storage::log::ReadError;
use larch_storage::{Op, StorageError};

use crate::model::read;
use crate::rig::Step::*;
use crate::rig::{Case, IDEMPOTENT, PLAIN, ROOT, Rig, file, is_segment, segment};
use crate::warnings;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    Emptied,
    Cut,
    Garbage,
    Older,
    Deleted,
}

fn small_files(rig: &Rig) -> Vec<PathBuf> {
    rig.disk.files(ROOT).into_iter().filter(|path| !is_segment(path)).collect()
}

/// A log that was killed past its last checkpoint, and what `path` held long before that.
fn crashed(path: &Path) -> (Rig, Option<Vec<u8>>) {
    let mut rig = Rig::after(3, &[]);
    rig.disk.set_capacity(1 << 20);
    rig.dir.set_ballast(true).unwrap();
    let mut older = None;
    for round in 0..4 {
        rig.run(&[IDEMPOTENT, Checkpoint, SaveMarks]);
        older = older.or_else(|| rig.disk.contents(path));
        rig.run(&[NewEpoch, PLAIN, IDEMPOTENT, Sync, SaveMarks]);
        if round == 2 {
            rig.run(&[Trim(9)]);
        }
    }
    rig.disk.kill();
    (rig, older)
}

#[test]
fn harm_to_any_one_file_costs_one_warning_and_no_record() {
    let paths = small_files(&crashed(Path::new(ROOT)).0);
    assert_eq!(paths.len(), 13, "{paths:?}");
    for path in paths {
        for harm in [Harm::Emptied, Harm::Cut, Harm::Garbage, Harm::Older, Harm::Deleted] {
            let _case = Case(format!("{path:?} {harm:?}"));
            let (mut rig, older) = crashed(&path);
            let before = rig.disk.contents(&path);
            match harm {
                Harm::Emptied => rig.edit(&path, Vec::clear),
                Harm::Cut => rig.edit(&path, |bytes| bytes.truncate(23)),
                Harm::Garbage => rig.edit(&path, |bytes| fastrand::Rng::with_seed(1).fill(bytes)),
                Harm::Older => rig.disk.overwrite(&path, &older.unwrap()),
                Harm::Deleted => rig.disk.erase(&path),
            }
            let is_read = !path.ends_with("lock") && !path.ends_with("ballast");
            let matters = is_read && rig.disk.contents(&path) != before;
            let heard = warnings::during(|| rig.recover());
            assert_eq!(heard.len(), usize::from(matters), "{heard:?}");
            assert!(heard.iter().all(|line| line.contains(path.to_str().unwrap())), "{heard:?}");
            assert_eq!((rig.model.start.clone(), rig.model.end()), (9..=9, 24));

            rig.run(&[Checkpoint]);
            assert_eq!(warnings::during(|| rig.assert_goes_on()), [""; 0], "it was not mended");
        }
    }
}

#[test]
fn a_file_of_a_newer_version_is_refused_by_name_and_left_as_it_is() {
    for path in small_files(&crashed(Path::new(ROOT)).0) {
        let _case = Case(format!("{path:?}"));
        let mut rig = crashed(&path).0;
        rig.edit(&path, |bytes| {
            bytes[9] += 1;
            let checksum = crc32c::crc32c(&bytes[..18]);
            bytes[18..22].copy_from_slice(&checksum.to_be_bytes());
        });
        let before = rig.disk.contents(&path);
        // A sealed segment's index is read when it is first needed.
        let error = rig.start().err().unwrap_or_else(|| {
            rig.run(&[Checkpoint]);
            match (9..24).find_map(|offset| read(&rig.log, offset).err()) {
                Some(ReadError::Unusable(error)) => error,
                other => panic!("{other:?}"),
            }
        });
        assert!(matches!(error, StorageError::TooNew { found: 2, .. }), "{error}");
        assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
        assert_eq!(rig.disk.contents(&path), before);
    }
}

#[test]
fn a_segment_that_an_older_manifest_lists_stays_trimmed_even_if_its_file_is_back() {
    let mut rig = Rig::after(1, &[PLAIN, PLAIN, Checkpoint]);
    let paths = [segment(0), file("manifest.1")];
    let older = paths.clone().map(|path| rig.disk.contents(path).unwrap());
    rig.run(&[Trim(2)]);
    rig.disk.kill();
    paths.iter().zip(older).for_each(|(path, bytes)| rig.disk.overwrite(path, &bytes));
    rig.recover();
    assert_eq!(rig.bases(), [2]);
}

#[test]
fn the_draft_of_an_index_goes_with_its_segment() {
    let mut rig = Rig::after(1, &[PLAIN, PLAIN]);
    rig.disk.fail_when(|op, _, _| (op == Op::Rename).then_some(libc::ENOSPC));
    rig.step(Checkpoint).unwrap_err();
    rig.disk.clear_faults();
    let draft = segment(0).with_extension("idx.tmp");
    assert!(rig.disk.contents(&draft).is_some());
    rig.run(&[Truncate(0), PLAIN]);
    assert_eq!(rig.disk.contents(&draft), None);

    rig.run(&[PLAIN, Checkpoint]);
    rig.disk.overwrite(&draft, b"left by a crash");
    rig.run(&[Trim(2)]);
    assert_eq!(rig.disk.contents(&draft), None);
}
