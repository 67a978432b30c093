use std::collections::BTreeSet;
use std::io::IoSlice;

use super::*;
use crate::files::{read_whole, write_all_at};

fn path(text: &str) -> &Path {
    Path::new(text)
}

fn write(file: &dyn File, bytes: &[u8], position: u64) -> Option<i32> {
    let written = write_all_at(file, path("/"), &mut [IoSlice::new(bytes)], position);
    written.err().and_then(|error| error.cause.raw_os_error())
}

/// A disk that durably holds `/a/f`, and that file.
fn disk_with_file(seed: u64) -> (SimDisk, Box<dyn File>) {
    let disk = SimDisk::new(seed);
    disk.overwrite("/a/f", b"old");
    let file = disk.open(path("/a/f"), Open::Write).unwrap();
    (disk, file)
}

#[test]
fn a_power_cut_keeps_what_was_synced_and_tears_the_rest() {
    let cut = |seed| {
        let (disk, file) = disk_with_file(seed);
        write(&*file, &[1; 5000], 3);
        disk.power_cut();
        assert_eq!(write(&*file, b"x", 0), Some(libc::EBADF));
        disk.contents("/a/f").unwrap()
    };
    let outcomes: Vec<_> = (0..100).map(cut).collect();
    assert_eq!(outcomes, (0..100).map(cut).collect::<Vec<_>>());
    assert!(outcomes.iter().all(|bytes| bytes.starts_with(b"old")));
    assert!(outcomes.iter().any(|bytes| bytes.len() == 3));
    assert!(outcomes.iter().any(|bytes| bytes[3..] == [1; 5000]));
    assert!(outcomes.iter().any(|bytes| bytes.windows(2).any(|pair| pair == [0, 1])));
}

#[test]
fn a_rename_is_atomic_and_durable_once_a_folder_is_synced() {
    let outcomes = |sync: bool| -> BTreeSet<Vec<PathBuf>> {
        let cut = |seed| {
            let (disk, _) = disk_with_file(seed);
            disk.create_folder(path("/b")).unwrap();
            disk.rename(path("/a/f"), path("/b/g")).unwrap();
            disk.remove_folder(path("/a")).unwrap();
            if sync {
                disk.sync_folder(path("/b")).unwrap();
            }
            disk.power_cut();
            disk.files("/")
        };
        (0..50).map(cut).collect()
    };
    assert_eq!(outcomes(false), [vec!["/a/f".into()], vec!["/b/g".into()]].into());
    assert_eq!(outcomes(true), [vec!["/b/g".into()]].into());
}

#[test]
fn bytes_of_a_failed_sync_stay_in_the_cache_and_never_reach_the_device() {
    let (disk, file) = disk_with_file(1);
    write(&*file, b"lost", 3);
    disk.fail_operation(disk.operations(), libc::EIO);
    assert_eq!(file.sync().unwrap_err().raw_os_error(), Some(libc::EIO));
    file.sync().unwrap();
    write(&*file, b"!", 7);
    disk.kill();
    let read = |mode| read_whole(&disk, path("/a/f"), mode, 99).unwrap();
    assert_eq!(read(Open::Read), b"oldlost!");
    assert_eq!(read(Open::ReadUncached), b"old\0\0\0\0!");
    disk.power_cut();
    assert!(read(Open::Read).starts_with(b"old\0\0\0\0"));
    assert_eq!(disk.faults_fired(), 1);
}

#[test]
fn rules_follow_a_rename_and_a_dead_machine_writes_nothing() {
    let (disk, file) = disk_with_file(2);
    disk.fail_when(|op, at, range| {
        (op == Op::Read && at == path("/b/f") && range?.contains(&2)).then_some(libc::EIO)
    });
    file.read_at(&mut [0; 3], 0).unwrap();
    disk.rename(path("/a"), path("/b")).unwrap();
    file.read_at(&mut [0; 2], 0).unwrap();
    file.read_at(&mut [0; 3], 0).unwrap_err();
    disk.fail_from(disk.operations(), libc::EROFS);
    file.size().unwrap_err();
    assert_eq!(write(&*file, &[7; 1000], 0), Some(libc::EROFS));
    assert_eq!(disk.contents("/b/f").unwrap(), b"old");
}

#[test]
fn room_returns_when_a_file_has_neither_name_nor_handle() {
    let (disk, file) = disk_with_file(3);
    file.allocate(1 << 39).unwrap();
    file.set_size(0).unwrap();
    disk.set_capacity(1000);
    disk.set_short_io(true);
    assert_eq!(write(&*file, &[1; 1001], 0), Some(libc::ENOSPC));
    assert_eq!(read_whole(&disk, path("/a/f"), Open::Read, 2000).unwrap(), [1; 1000]);
    disk.remove_file(path("/a/f")).unwrap();
    assert_eq!(disk.space(path("/")).unwrap().free_bytes, 0);
    drop(file);
    assert_eq!(disk.space(path("/")).unwrap().free_bytes, 1000);
}

#[test]
fn a_lock_ends_with_its_handle_or_its_process() {
    let (disk, first) = disk_with_file(4);
    let open = || disk.open(path("/a/f"), Open::Read).unwrap();
    let second = open();
    assert!(first.try_lock().unwrap() && !second.try_lock().unwrap());
    drop(first);
    assert!(second.try_lock().unwrap());
    disk.kill();
    assert!(open().try_lock().unwrap());
}
