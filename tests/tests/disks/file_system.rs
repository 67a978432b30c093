//! The file system does what the other tests rely on.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::process::Command;

use larch_tests::{Process, Run, wait_until};
use nix::errno::Errno;

use crate::faultfs::{Count, Fault, FaultFs, Op};

const PAGE: usize = 4096;

fn file_of(disk: &FaultFs, name: &str, bytes: &[u8]) -> File {
    let file = File::create_new(disk.path().join(name)).unwrap();
    file.write_all_at(bytes, 0).and_then(|()| file.sync_data()).unwrap();
    file
}

fn send(file: &File, mut position: i64, bytes: usize) -> Result<Vec<u8>, Errno> {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let mut sent = vec![0; nix::sys::sendfile::sendfile(&ours, file, Some(&mut position), bytes)?];
    theirs.read_exact(&mut sent).unwrap();
    Ok(sent)
}

fn errno<T: std::fmt::Debug>(result: io::Result<T>) -> Errno {
    Errno::from_raw(result.unwrap_err().raw_os_error().unwrap())
}

#[test]
fn a_power_cut_can_keep_the_first_part_of_an_unsynced_tail() {
    let disk = FaultFs::mount();
    file_of(&disk, "a", b"synced").write_all_at(b"12345678", 6).unwrap();
    assert_eq!(disk.cut_power_keeping(0.25), 6);
    assert_eq!(fs::read(disk.backing("a")).unwrap(), b"synced12");
}

#[test]
fn a_bad_range_stops_pread_and_sendfile_even_where_it_was_cached() {
    let disk = FaultFs::mount();
    let file = file_of(&disk, "a.log", &[7; 4 * PAGE]);
    assert_eq!(send(&file, 0, 4 * PAGE).unwrap(), [7; 4 * PAGE]);
    assert_eq!(disk.count(&[Op::Send], "*.log").bytes, 4 * PAGE as u64);

    let bad = disk.inject(Fault::eio(Op::READS, "*.log").range(8200..8300));
    assert_eq!(file.read_at(&mut [0; 4 * PAGE], 0).unwrap(), 8200);
    assert_eq!(errno(file.read_at(&mut [0; 10], 8200)), Errno::EIO);
    assert_eq!(file.read_at(&mut [0; 10], 8300).unwrap(), 10);
    assert_eq!(send(&file, 0, 4 * PAGE).unwrap().len(), 2 * PAGE);
    assert_eq!(send(&file, 8192, PAGE), Err(Errno::EIO));

    disk.clear(bad);
    disk.inject(Fault::eio(&[Op::Send], "*.log").times(2));
    assert_eq!(send(&file, 0, PAGE), Err(Errno::EIO));
    file.write_all_at(&[8; 10], 4 * PAGE as u64).unwrap();
    assert_eq!(send(&file, 0, 5 * PAGE).unwrap(), [&[7; 4 * PAGE][..], &[8; 10]].concat());
}

#[test]
fn a_fault_keeps_to_its_calls_paths_and_times_through_a_rename() {
    let disk = FaultFs::mount();
    fs::create_dir(disk.path().join("old")).unwrap();
    let file = file_of(&disk, "old/a", b"abc");
    let rule = disk.inject(Fault::fail(&[Op::Stat], "new/*", Errno::ENOMEM).times(1));
    file.metadata().unwrap();
    fs::rename(disk.path().join("old"), disk.path().join("new")).unwrap();
    disk.reset_counts();
    assert_eq!(file.read_at(&mut [0; 9], 0).unwrap(), 3);
    assert_eq!(errno(file.metadata()), Errno::ENOMEM);
    assert_eq!(disk.hits(rule), 1);
    assert_eq!(disk.count(&[Op::Read], "new/a"), Count { calls: 1, bytes: 3 });
    assert_eq!(disk.count(Op::ANY, "old*").calls, 0);

    fs::remove_dir_all(disk.path().join("new")).unwrap();
    assert_eq!(file.metadata().unwrap().len(), 3);
}

#[test]
fn a_partial_write_stores_its_first_bytes() {
    let disk = FaultFs::mount();
    let file = file_of(&disk, "a", b"");
    disk.inject(Fault::partial_write("a", 2, Errno::EIO));
    assert_eq!(errno(file.write_at(b"abcd", 0)), Errno::EIO);
    assert_eq!(fs::read(disk.backing("a")).unwrap(), b"ab");
}

#[test]
fn a_failed_sync_leaves_its_bytes_in_the_cache_alone() {
    let disk = FaultFs::mount();
    let (file, path) = (file_of(&disk, "a", b"abcd"), disk.path().join("a"));
    file.write_all_at(b"XYZ", 3).unwrap();
    disk.inject(Fault::eio(&[Op::Sync], "a").times(1));
    assert_eq!(errno(file.sync_data()), Errno::EIO);
    file.write_all_at(b"ef", 5).and_then(|()| file.sync_data()).unwrap();
    file.write_all_at(b"unsynced", 6).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"abcXYeunsynced");

    let direct = OpenOptions::new().read(true).custom_flags(nix::libc::O_DIRECT).open(&path);
    let mut bytes = [0; 6];
    direct.unwrap().read_exact_at(&mut bytes, 0).unwrap();
    assert_eq!(&bytes, b"abcd\0e");

    disk.cut_power();
    assert_eq!(errno(fs::read(&path)), Errno::EIO);
    disk.clear_all();
    assert_eq!(fs::read(&path).unwrap(), b"abcd\0ef");
}

#[test]
fn rot_beneath_the_cache_shows_in_direct_reads_and_once_the_cache_is_lost() {
    let disk = FaultFs::mount();
    let (_file, path) = (file_of(&disk, "a", b"abcd"), disk.path().join("a"));
    disk.rot_beneath_cache("a", 1, b"XY".into()).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"abcd");
    assert_eq!(disk.on_device("a").unwrap(), b"aXYd");
    disk.lose_cache(0.0);
    assert_eq!(fs::read(&path).unwrap(), b"aXYd");
}

#[test]
fn without_room_a_file_grows_only_by_what_another_gives_back() {
    let disk = FaultFs::mount();
    let (file, _) = (file_of(&disk, "a", b"abcd"), file_of(&disk, "b", b"12"));
    disk.set_room(Some(0));
    assert_eq!(nix::sys::statvfs::statvfs(&disk.path()).unwrap().blocks_available(), 0);
    file.write_all_at(b"ABCD", 0).unwrap();
    assert_eq!(errno(file.write_at(b"ef", 4)), Errno::ENOSPC);
    fs::remove_file(disk.path().join("b")).unwrap();
    file.write_all_at(b"ef", 4).unwrap();
    assert_eq!(errno(file.write_at(b"g", 6)), Errno::ENOSPC);
    disk.set_room(None);
    file.write_all_at(b"g", 6).unwrap();
}

#[test]
fn a_held_call_blocks_no_other_and_its_process_can_be_killed() {
    let disk = FaultFs::mount();
    drop([file_of(&disk, "slow", b"late"), file_of(&disk, "quick", b"now")]);
    let hang = disk.inject(Fault::hang(Op::READS, "slow"));
    let read = || Process::spawn(Command::new("head").arg(disk.path().join("slow")));
    let (mut patient, killed) = (read(), read());
    wait_until("both reads to be held", || disk.held(hang) == 2);
    assert_eq!(Command::new("cat").arg(disk.path().join("quick")).run().text(), "now");

    drop(killed);
    assert_eq!(disk.held(hang), 1);
    disk.clear(hang);
    assert_eq!(patient.wait().success().text(), "late");
}

#[test]
fn dropping_it_fails_held_calls_and_unmounts() {
    let disk = FaultFs::mount();
    let path = disk.path();
    let hang = disk.inject(Fault::hang(&[Op::List], ""));
    let mut ls = Process::spawn(Command::new("ls").arg(&path));
    disk.wait_hit(hang);
    drop(disk);
    assert!(!ls.wait().status.success());
    assert!(!fs::read_to_string("/proc/mounts").unwrap().contains(path.to_str().unwrap()));
    assert!(!path.exists());
}
