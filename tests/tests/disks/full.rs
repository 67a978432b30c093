//! Full is not failed: writes are refused, all else goes on, and writes resume unaided.

use std::fs;
use std::path::PathBuf;

use larch_protocol::ErrorCode;
use larch_tests::{Broker, Larch, Transport, wait_until};
use nix::errno::Errno;

use crate::faultfs::{Fault, Op};
use crate::mounts::{Volume, contents_of};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{Rig, SICK, patient_broker};

const RESERVE_BYTES: u64 = 4 << 20;

/// A broker whose metadata and logs share a small volume. `old` is filled, and `new` empty.
struct Small {
    larch: Larch,
    logs: PathBuf,
    volume: Volume,
}

impl Small {
    fn start() -> Small {
        let volume = Volume::of_mib(24);
        let logs = volume.path().join("logs");
        let setup = patient_broker().metadata_dir(volume.path().join("meta")).log_dirs([&logs]);
        let larch = setup.toml(&format!("storage.reserve = \"{RESERVE_BYTES}B\"")).start();
        for topic in ["old", "new"] {
            larch.connect().create_topic(topic, 1, &[SMALL_SEGMENTS]);
        }
        append(&larch, "old", 0..RECORDS);
        Small { larch, logs, volume }
    }

    /// Writes to `new` until that is refused, and returns its end.
    #[track_caller]
    fn write_until_full(&self) -> i64 {
        let mut connection = self.larch.connect();
        let mut end = connection.offsets("new", 0).end;
        let refusal = loop {
            match connection.produce("new", 0, batch_for(end..end + BATCH)) {
                Ok(first) => assert_eq!(first, end),
                Err(code) => break code,
            }
            end += BATCH;
        };
        assert!(refusal.is_retriable(), "{refusal:?}");
        self.larch.wait_dir_state(&self.logs, "full");
        end
    }

    #[track_caller]
    fn assert_resumes(&self, end: i64) {
        append_when_possible(&self.larch, "new", end..end + BATCH);
        assert_serves(&self.larch, "new", 0..end + BATCH);
        assert_eq!(self.larch.dir_state(&self.logs), "online");
        self.larch.assert_no_errors();
    }
}

#[test]
fn free_space_under_the_reserve_is_full_until_a_topic_is_deleted() {
    let small = Small::start();
    let end = small.write_until_full();
    let free_bytes = small.volume.free_bytes();
    assert!(free_bytes.abs_diff(RESERVE_BYTES) < 256 << 10, "{free_bytes} bytes are free");
    assert_eq!(small.larch.dir_metric(&small.logs, "online"), 1);
    assert_eq!(small.larch.admin_json(&["dir", "list"])[0]["state"], "full");
    let refused = small.larch.connect().produce("old", 0, batch_for(0..1));
    assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));
    for transport in Transport::BOTH {
        assert_eq!(holes(&small.larch, transport, "old", 0..RECORDS), []);
    }

    delete_topic(&small.larch, "old");
    small.assert_resumes(end);
}

#[test]
fn enospc_on_the_metadatas_volume_is_full_until_a_topic_is_deleted() {
    let small = Small::start();
    small.volume.fill();
    let end = small.write_until_full();
    assert_serves(&small.larch, "old", 0..RECORDS);
    delete_topic(&small.larch, "old");
    small.assert_resumes(end);
    wait_until("the ballast to be put back", || small.logs.join("ballast").exists());
}

#[test]
fn retention_and_trimming_go_on_when_the_last_byte_is_taken() {
    let small = Small::start();
    small.volume.fill();
    small.larch.wait_dir_state(&small.logs, "full");
    assert_eq!(small.larch.connect().delete_records("old", 0, 4000), Ok(4000));
    small.larch.admin(&["topic", "config", "old", "retention.bytes=1"]).success();
    small.assert_resumes(0);
    assert_serves(&small.larch, "old", 16_000..RECORDS);
}

#[test]
fn a_broker_on_a_full_volume_starts_five_times_without_growing() {
    let mut small = Small::start();
    let end = small.write_until_full();
    let filler = small.volume.fill();
    let mut usages = Vec::new();
    for start in 0..=5 {
        if start % 2 == 0 {
            small.larch.kill()
        } else {
            small.larch.stop()
        }
        let mut files = contents_of(small.volume.path());
        // The ballast comes and goes with the room, and a kill may leave a draft.
        files.retain(|(path, _)| {
            !path.ends_with("ballast") && path.extension().is_none_or(|it| it != "tmp")
        });
        usages.push((files.len(), files.iter().map(|(_, bytes)| bytes.len()).sum::<usize>()));

        small.larch.restart();
        small.larch.wait_dir_state(&small.logs, "full");
        assert_serves(&small.larch, "new", 0..end);
        small.larch.assert_no_errors();
    }
    // The first start finishes what the kill interrupted. Each adds entries to the metadata's log.
    let (files, bytes) = usages[1];
    assert!(usages[2..].iter().all(|it| it.0 <= files && it.1 <= bytes + 4096), "{usages:?}");

    fs::remove_file(filler).unwrap();
    delete_topic(&small.larch, "old");
    small.assert_resumes(end);
}

#[test]
fn enospc_or_edquot_where_statvfs_shows_room_is_full_and_not_offline() {
    for errno in [Errno::ENOSPC, Errno::EDQUOT] {
        let rig = Rig::setup().filled();
        assert!(rig.disk.backing("ballast").exists());
        let quota = rig.disk.inject(Fault::fail(&[Op::Write, Op::Create], "*", errno));
        let refused = rig.larch.connect().produce(SICK, 0, batch_for(0..1));
        assert_eq!(refused, Err(ErrorCode::KAFKA_STORAGE_ERROR));
        rig.wait_state("full");
        wait_until("the ballast to be released", || !rig.disk.backing("ballast").exists());

        // Long enough for the broker to look for room, more than once.
        for _ in 0..2 {
            assert_serves(&rig.larch, SICK, 0..RECORDS);
            rig.wait_upkeep();
            assert_eq!(rig.state(), "full");
        }
        assert!(rig.metric("free_bytes") > 100 << 20);

        rig.disk.clear(quota);
        append_when_possible(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
        assert_serves(&rig.larch, SICK, 0..RECORDS + BATCH);
        rig.assert_stays_online();
    }
}
