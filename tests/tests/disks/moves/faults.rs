//! Moves that meet damage, failing disks, full volumes and crashes.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use larch_tests::{Run, Transport, wait_until};
use serde_json::json;

use super::support::*;
use crate::faultfs::{Fault, FaultFs, Op};
use crate::mounts::Volume;
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{EIO, Rig, SEGMENTS, SICK, WELL};

/// Restarts the broker with a third directory on `volume`, and returns that.
fn add_dir(rig: &mut Rig, volume: &Path) -> PathBuf {
    let dirs = [rig.sick_dir(), rig.well_dir(), volume.join("logs")];
    rig.larch.reconfigure(|setup| setup.log_dirs(dirs));
    rig.larch.restart();
    volume.join("logs")
}

#[test]
fn damaged_ranges_move_as_damaged_and_the_move_finds_a_flipped_bit() {
    let mut rig = Rig::setup().config(SMALL_SEGMENTS).filled();
    rig.larch.stop();
    fs::remove_file(rig.disk.backing(rig.segment(4000))).unwrap();
    rig.larch.restart();
    let position = rig.bytes_of_batch(12_000, 13_000).start + 5000;
    let path = rig.disk.backing(rig.segment(12_000));
    let flipped = fs::read(&path).unwrap()[position as usize] ^ 1;
    OpenOptions::new().write(true).open(path).unwrap().write_all_at(&[flipped], position).unwrap();
    let range = |first: i64, last: i64, cause: &str| {
        json!({
            "broker": 1, "topic": SICK, "partition": 0,
            "first_offset": first, "last_offset": last, "cause": cause, "outlook": "lost",
        })
    };
    assert_eq!(rig.larch.admin_json(&["dir", "damage"]), [range(4000, 7999, "missing")]);
    // The copy has a file for what was missing, with zeros in it.
    let both = [range(4000, 7999, "checksum"), range(13_000, 13_199, "checksum")];

    moving(&rig.larch, SICK, &rig.well_dir()).run().success();
    wait_only_in(&rig.larch, SICK, &rig.well_dir());
    assert_eq!(rig.larch.admin_json(&["dir", "damage"]), both);
    let table = rig.larch.admin(&["dir", "damage", "--broker", "1"]).success().text();
    let last: Vec<_> = table.lines().last().unwrap().split_whitespace().collect();
    assert_eq!(last, ["1", "sick:0", "13000", "13199", "checksum", "lost"]);
    assert_eq!([rig.state(), rig.larch.dir_state(&rig.well_dir())], ["online"; 2]);

    rig.larch.kill();
    rig.larch.restart();
    assert_eq!(rig.larch.admin_json(&["dir", "damage"]), both);
    assert_eq!(holes(&rig.larch, Transport::Plain, SICK, 0..RECORDS), [4000..8000, 13_000..13_200]);
}

#[test]
fn a_failed_read_of_the_source_offlines_it_with_no_reread_and_it_is_whole_afterwards() {
    let rig = Rig::setup().filled();
    let once = rig.disk.inject(Fault::eio(&[Op::Read], SEGMENTS).range(MIDWAY).times(1));
    let outcome = move_until(&rig, once, SICK, &rig.well_dir()).wait();
    outcome.exited(1).complains(&["given up", "is offline", EIO]);
    let reason = rig.wait_offline("read");
    assert!(reason.contains(rig.segment(0).to_str().unwrap()), "{reason}");
    assert_nothing_was_reread(&rig.larch);

    wait_only_in(&rig.larch, SICK, &rig.sick_dir());
    rig.bring_online();
    assert_serves(&rig.larch, SICK, 0..RECORDS);
}

#[test]
fn a_failed_write_or_sync_of_the_target_offlines_it_and_the_source_serves_throughout() {
    let faults = [
        ("write", Fault::eio(&[Op::Write], STAGED).range(MIDWAY)),
        ("sync", Fault::eio(&[Op::Sync], STAGED)),
        // By now appends are paused, and must go on in the source.
        ("write", Fault::eio(&[Op::Write], "*.staging/manifest*")),
    ];
    for (cause, fault) in faults {
        let rig = Rig::setup().start();
        let larch = &rig.larch;
        append(larch, WELL, 0..RECORDS);
        let end = Writer::new(larch, WELL, false).during(larch, WELL, || {
            let fault = rig.disk.inject(fault);
            let outcome = move_until(&rig, fault, WELL, &rig.sick_dir()).wait();
            outcome.exited(1).complains(&["given up", "is offline", EIO]);
        });
        assert!(rig.wait_offline(cause).contains(".staging"));

        rig.disk.clear_all();
        rig.bring_online();
        wait_only_in(larch, WELL, &rig.well_dir());
        assert_serves(larch, WELL, 0..end);
    }
}

#[test]
fn a_move_never_fills_its_target() {
    let volume = Volume::of_mib(32);
    let mut rig = Rig::setup().env("LARCH_STORAGE__RESERVE", "4MiB").filled();
    let target = add_dir(&mut rig, volume.path());
    let filler = volume.path().join("filler");
    let leave_mib = |mib: u64| {
        fs::write(&filler, vec![0; (volume.free_bytes() - (mib << 20)) as usize]).unwrap()
    };

    // Another program takes the room that the second half needs.
    let hold = hold_source(&rig);
    let mut command = move_until(&rig, hold, SICK, &target);
    leave_mib(6);
    rig.disk.clear(hold);
    command.wait().exited(1).complains(&["sick:0 was not moved", "would fill its target"]);
    wait_only_in(&rig.larch, SICK, &rig.sick_dir());

    // What is free now would hold the replica, but not above the reserve.
    fs::remove_file(&filler).unwrap();
    leave_mib(12);
    wait_until("the broker to see the room", || {
        rig.larch.dir_metric(&target, "free_bytes") == volume.free_bytes()
    });
    moving(&rig.larch, SICK, &target).run().exited(1).complains(&["no room", "reserve"]);

    let warnings = rig.larch.logged("WARN");
    assert!(warnings.iter().all(|it| !it.contains("is full")), "{warnings:?}");
    assert_eq!(rig.larch.dir_state(&target), "online");
    rig.assert_stays_online();
    assert_serves(&rig.larch, SICK, 0..RECORDS);
}

#[test]
fn a_move_goes_on_after_a_kill_in_mid_copy_or_around_its_renames() {
    let rows = [
        (WELL, Fault::hang(&[Op::Write], STAGED).range(MIDWAY)),
        // Committed, and the copy does not have its name yet.
        (WELL, Fault::hang(&[Op::Rename], "*.staging")),
        // The copy has its name, and the source still has too.
        (SICK, Fault::hang(&[Op::Rename], "sick-0")),
    ];
    for (topic, fault) in rows {
        let mut rig = Rig::setup().start();
        let target = if topic == WELL { rig.sick_dir() } else { rig.well_dir() };
        append(&rig.larch, topic, 0..RECORDS);
        let hold = rig.disk.inject(fault);
        begin_move(&rig.larch, topic, &target);
        rig.disk.wait_hit(hold);
        rig.larch.kill();
        rig.disk.clear(hold);

        rig.larch.restart();
        wait_only_in(&rig.larch, topic, &target);
        append_when_possible(&rig.larch, topic, RECORDS..RECORDS + BATCH);
        assert_serves(&rig.larch, topic, 0..RECORDS + BATCH);
        rig.assert_stays_online();
    }
}

#[test]
fn a_queued_sync_that_meets_a_moved_file_offlines_nothing_and_its_records_are_durable() {
    let target_disk = FaultFs::mount();
    let mut rig = Rig::setup().crowded().filled();
    let target = add_dir(&mut rig, &target_disk.path());
    let (hold, mut ahead) = rig.hold_every_sync(SICK);
    rig.disk.reset_counts();
    let mut behind = rig.write(SICK, RECORDS);
    assert_eq!(rig.disk.count(&[Op::Sync], SEGMENTS).calls, 0);

    begin_move(&rig.larch, SICK, &target);
    wait_only_in(&rig.larch, SICK, &target);
    assert_eq!(acknowledgement(&mut behind), Ok(RECORDS));
    rig.disk.clear(hold);
    assert_eq!(acknowledgement(&mut ahead[0]), Ok(0));
    // This is synced no earlier than the one that was queued.
    append(&rig.larch, "b0", BATCH..2 * BATCH);
    rig.assert_stays_online();

    target_disk.cut_power();
    rig.larch.kill();
    target_disk.clear_all();
    rig.larch.restart();
    assert_serves(&rig.larch, SICK, 0..RECORDS + BATCH);
}
