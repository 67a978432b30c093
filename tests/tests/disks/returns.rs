//! One bad file, or one step that must wait, keeps nothing else of a directory from serving; and a
//! disk that returns in an odd way loses no record.

use std::fs;
use std::process::Command;
use std::time::Duration;

use larch_protocol::ErrorCode;
use larch_tests::Transport::{Plain, Tls};
use larch_tests::raw::request;
use larch_tests::{Broker, Run, program, wait_until};
use nix::errno::Errno;
use nix::sys::signal::Signal;

use crate::faultfs::{Fault, Op};
use crate::moves::support::{admin, listing, moving};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{Rig, SICK, WELL, patient_broker};

#[test]
fn a_disk_that_returns_under_another_path_is_served_and_its_old_path_is_gone() {
    let mut larch = patient_broker().log_dirs(["old"]).start();
    let [old, new] = ["old", "new"].map(|name| larch.dir().join(name));
    larch.connect().create_topic(SICK, 1, &[]);
    append(&larch, SICK, 0..RECORDS);
    fs::rename(&old, &new).unwrap();
    larch.wait_dir_state(&old, "offline");

    larch.reconfigure(|setup| setup.log_dirs([&new]));
    larch.signal(Signal::SIGHUP);
    wait_until("only the new path", || {
        listing(&larch).iter().all(|it| it["path"] != old.to_str().unwrap())
    });
    admin(&larch, "dir forget --yes", &*old).run().exited(1);
    append_when_possible(&larch, SICK, RECORDS..RECORDS + BATCH);
    assert_serves(&larch, SICK, 0..RECORDS + BATCH);
}

#[test]
fn an_unreadable_copy_of_the_identity_is_replaced_when_the_directory_returns() {
    let mut rig = Rig::setup().filled();
    rig.larch.stop();
    // It fails at the start and again at the revival; the file that takes its place reads well.
    let sector = rig.disk.inject(Fault::eio(Op::READS, "identity.0").times(2));
    rig.larch.restart();
    assert_eq!(rig.state(), "offline");
    rig.bring_online();
    assert_eq!(rig.disk.hits(sector), 2);
    assert_serves(&rig.larch, SICK, 0..RECORDS);
}

#[test]
fn a_segment_that_cannot_be_opened_is_damage_once_the_directory_returns_and_heals_later() {
    for (op, base) in [(Op::Open, 4000), (Op::Stat, 4000), (Op::Open, 16_000)] {
        let mut rig = Rig::setup().config(SMALL_SEGMENTS).filled();
        rig.larch.stop();
        let inode = rig.disk.inject(Fault::eio(&[op], &format!("sick-0/{base:020}.log")));
        rig.larch.restart();
        rig.wait_state("offline");
        rig.bring_online();
        append(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
        let lost = holes(&rig.larch, Tls, SICK, 0..RECORDS + BATCH);
        assert_eq!((lost.len(), lost.first()), (1, Some(&(base..base + 4000))), "{op:?}");

        rig.disk.clear(inode);
        rig.larch.restart();
        assert_serves(&rig.larch, SICK, 0..RECORDS + BATCH);
    }
}

#[test]
fn a_topic_made_again_waits_for_its_old_folder_and_offlines_nothing() {
    let rig = Rig::setup().filled();
    admin(&rig.larch, "dir offline", &*rig.well_dir()).run().success();
    let short = rig.disk.inject(Fault::fail(&[Op::Rename], "sick-0", Errno::ENOMEM));
    let mut connection = rig.larch.connect();
    let (mut delete, mut create) = (deletion_of(SICK), request::create_topic(SICK, 1, &[]));
    (delete.timeout_ms, create.timeout_ms) = (2000, 2000);
    assert_eq!(connection.call(&delete, 5).responses[0].error_code, 0);
    assert_eq!(connection.call(&create, 7).topics[0].error_code, 0);
    let tries = rig.disk.hits(short);
    wait_until("two more tries", || rig.disk.hits(short) >= tries + 2);

    rig.disk.clear(short);
    append_when_possible(&rig.larch, SICK, 0..BATCH);
    rig.larch.assert_no_errors();
}

#[test]
fn deleting_a_topic_whose_folder_has_vanished_offlines_nothing() {
    let larch = patient_broker().start();
    let logs = larch.log_dirs().remove(0);
    [SICK, WELL].into_iter().for_each(|topic| larch.connect().create_topic(topic, 1, &[]));
    let epochs = logs.join("sick-0/epochs");
    wait_until("the replica's upkeep to be done", || epochs.exists());
    // Upkeep takes one log at a time, so a later topic's shows that this one's sync has returned.
    larch.connect().create_topic("later", 1, &[]);
    wait_until("a later upkeep", || logs.join("later-0/epochs").exists());
    fs::remove_dir_all(logs.join("sick-0")).unwrap();
    delete_topic(&larch, SICK);
    append(&larch, WELL, 0..BATCH);
    larch.assert_no_errors();
}

#[test]
fn forgetting_a_disk_does_not_bring_back_the_copy_that_a_move_left_behind() {
    let rig = Rig::setup().filled();
    let well = rig.well_dir();
    let stuck = rig.disk.inject(Fault::eio(&[Op::Rename], "sick-0"));
    moving(&rig.larch, SICK, &well).run();
    rig.wait_state("offline");
    append(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
    admin(&rig.larch, "dir offline", &*well).run().success();
    rig.disk.clear(stuck);
    rig.bring_online();

    admin(&rig.larch, "dir forget --yes --wait", &*well).run().success();
    append_when_possible(&rig.larch, SICK, 0..BATCH);
    assert_serves(&rig.larch, SICK, 0..BATCH);
    assert!(rig.disk.backing("sick-0.1.aside").is_dir());
}

#[test]
fn a_recovery_that_may_create_no_file_still_serves_reads() {
    let mut rig = Rig::setup().filled();
    rig.larch.stop();
    let segment = rig.disk.backing(format!("sick-0/{:020}.log", 0));
    fs::write(&segment, [fs::read(&segment).unwrap(), b"a torn tail".to_vec()].concat()).unwrap();
    let quota = rig.disk.inject(Fault::fail(&[Op::Create], "sick-0/*", Errno::EDQUOT));
    rig.larch.restart();
    assert_serves(&rig.larch, SICK, 0..RECORDS);
    let refused = rig.larch.connect().produce(SICK, 0, batch_for(RECORDS..RECORDS + BATCH));
    assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));

    rig.disk.clear(quota);
    append_when_possible(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
    assert!(rig.segment(RECORDS).exists(), "the log went on in the file that was torn");
    assert_serves(&rig.larch, SICK, 0..RECORDS + BATCH);
}

#[test]
fn a_hung_directory_ends_the_wait_for_it_and_can_be_forgotten() {
    let mut rig = Rig::setup().start();
    rig.set_io_timeout(Duration::from_secs(2));
    rig.disk.inject(Fault::hang(Op::ANY, "*"));
    rig.wait_state("offline");
    let sick = rig.sick_dir();
    let mut online = Command::new(program("larch-admin"));
    online
        .args(["dir", "online", "--wait", "--timeout", "5s", "-b", &rig.larch.address(Plain)])
        .arg(&sick);
    online.run().exited(3).complains(&["hung", "has returned"]);
    admin(&rig.larch, "dir forget --yes", &*sick).run().success();
    append_when_possible(&rig.larch, SICK, 0..BATCH);
}
