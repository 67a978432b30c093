//! When a pass runs, what it spares, and how its result is read and followed.

use larch_protocol::batch::{self, HEADER_BYTES};
use larch_protocol::compression::Codec;
use larch_protocol::{LeaderEpoch, Offset};
use larch_storage::log::{
    CompactionConfig, LogConfig, Patience, ReadError, ReadLimits, RewriteError,
};

use super::rig::{EAGER, ROOMY, Rig, TOMBSTONE_MS, records_of};
use crate::model::{NO_LIMITS, read};

/// A log with a batch, and so a segment, for each key. The last one stays open.
fn holding(keys: &[i32], config: CompactionConfig) -> Rig {
    let mut rig = Rig::new(0, 1, config);
    keys.iter().for_each(|&key| rig.put(&[key]));
    rig.commit(0);
    rig
}

#[test]
fn a_tombstone_goes_only_after_its_retention_and_once_every_replica_has_compacted_past_it() {
    let mut rig = holding(&[1, 2, -1, 9], EAGER);
    rig.now_ms += 10 * TOMBSTONE_MS;
    assert!(rig.pass(ROOMY).unwrap());
    assert_eq!(rig.keys(), [2, -1, 9], "its time runs from the pass, however old it is");

    rig.now_ms += TOMBSTONE_MS;
    rig.log.note_compacted_everywhere(Offset(2));
    assert!(!rig.pass(ROOMY).unwrap(), "a replica has not come past it");
    rig.others_keep_up();
    rig.now_ms -= 1;
    assert!(!rig.pass(ROOMY).unwrap());
    rig.now_ms += 1;
    assert!(rig.pass(ROOMY).unwrap());
    assert_eq!(rig.keys(), [2, 9]);
    assert!(!rig.pass(ROOMY).unwrap());
}

#[test]
fn young_and_uncommitted_records_neither_go_nor_replace_others() {
    let mut rig = holding(&[1, 1], CompactionConfig { lag_min_ms: 500, ..EAGER });
    rig.now_ms += 500;
    [1, 1, 9].into_iter().for_each(|key| rig.put(&[key]));
    rig.commit(2);
    rig.pass(ROOMY).unwrap();
    assert_eq!(records_of(&rig.log).into_keys().collect::<Vec<_>>(), [1, 2, 3, 4]);
    rig.now_ms += 500;
    rig.pass(ROOMY).unwrap();
    assert_eq!(records_of(&rig.log).into_keys().collect::<Vec<_>>(), [2, 3, 4]);
}

#[test]
fn a_few_new_records_wait_for_the_ratio_or_for_the_longest_lag() {
    let config = CompactionConfig { dirty_per_mille: 500, lag_max_ms: 5000, ..EAGER };
    let mut rig = holding(&[1, 2, 3, 4, 1], config);
    assert!(rig.pass(ROOMY).unwrap());
    rig.put(&[2]);
    rig.commit(0);
    rig.now_ms += 4999;
    rig.log.roll_for_compaction(rig.now_ms).unwrap();
    assert!(!rig.pass(ROOMY).unwrap());

    rig.now_ms += 1;
    rig.log.roll_for_compaction(rig.now_ms).unwrap();
    assert!(rig.pass(ROOMY).unwrap());
    assert_eq!(rig.keys(), [3, 4, 1, 2], "the open segment was rolled for it");
}

#[test]
fn a_reply_that_is_under_way_keeps_its_bytes_when_its_segment_is_replaced() {
    let mut rig = Rig::new(0, 400, EAGER);
    (0..20).for_each(|_| rig.put(&[1, 2]));
    rig.commit(0);
    let expected = read(&rig.log, 2).unwrap();
    let region = rig.log.read(Offset(2), NO_LIMITS, Patience::Wait).unwrap().region.unwrap();
    rig.pass(ROOMY).unwrap();
    assert_ne!(read(&rig.log, 2).unwrap(), expected);
    assert_eq!(region.read_all().unwrap(), expected);
}

#[test]
fn a_consumer_is_given_the_next_record_rather_than_the_empty_batches_before_it() {
    let rig = holding(&[1, 1, 1, 1, 9], EAGER);
    rig.pass(ROOMY).unwrap();
    let first_batch = |end| {
        let limits = ReadLimits { end: Offset(end), ..NO_LIMITS };
        let slice = rig.log.read_records(Offset(1), limits, Patience::Wait).unwrap();
        let header = batch::Header::parse(&slice.region.unwrap().read_all().unwrap()).unwrap();
        (header.base_offset.0, header.record_count)
    };
    assert_eq!(first_batch(5), (3, 1));
    assert_eq!(first_batch(3), (1, 0), "with no record to give, they take it to the end");
}

#[test]
fn a_follower_whose_log_ends_inside_a_run_that_is_gone_goes_on_from_there() {
    let mut leader = Rig::new(0, 1000, EAGER);
    (0..3).for_each(|_| leader.put(&[1]));
    let follower = Rig::new(1, 1000, EAGER);
    follower.log.follow().unwrap();
    let catch_up = |leader: &Rig| {
        while follower.log.positions().end < leader.log.positions().end {
            let bytes = read(&leader.log, follower.log.positions().end.0).unwrap();
            follower.log.append_copies(&bytes, LeaderEpoch(9), 0).unwrap();
        }
    };
    catch_up(&leader);
    (0..3).for_each(|_| leader.put(&[1]));
    leader.new_epoch();
    leader.put_as(&[1, 1], Codec::Lz4, Some(0));
    (0..30).for_each(|_| leader.put(&[1]));
    leader.commit(0);
    leader.pass(ROOMY).unwrap();
    catch_up(&leader);

    assert_eq!(follower.log.epochs(), leader.log.epochs());
    let (all, theirs) = (records_of(&follower.log), records_of(&leader.log));
    assert!(all.range(3..).eq(theirs.iter()) && all.len() == theirs.len() + 3);
    follower.log.begin_epoch(leader.epoch).unwrap();
    let retry = follower.log.append(&leader.sent[6].batch, leader.epoch, 0).unwrap();
    assert_eq!(retry.base, Offset(6), "it knows the producer from an empty batch");
}

#[test]
fn rot_stops_a_pass_where_it_lies_and_is_never_copied_under_a_new_checksum() {
    let mut rig = Rig::new(0, 1, EAGER);
    [[1, 2], [1, 1], [3, 1], [-3, 1], [9, 9]].iter().for_each(|keys| rig.put(keys));
    rig.commit(0);
    let path =
        rig.disk.files("/").into_iter().find(|it| it.ends_with(format!("{:020}.log", 4))).unwrap();
    let mut bytes = rig.disk.contents(&path).unwrap();
    bytes[HEADER_BYTES + 12] ^= 1;
    rig.disk.overwrite(&path, &bytes);

    assert!(matches!(rig.pass(ROOMY), Err(RewriteError::Read(ReadError::Damaged(_)))));
    assert!(rig.pass(ROOMY).unwrap());
    assert_eq!(rig.log.compacted_end(), Offset(4));
    assert_eq!(rig.log.damage()[0].offsets, Offset(4)..Offset(6));
    assert_eq!(rig.disk.contents(&path).unwrap(), bytes);
}

#[test]
fn joining_segments_does_not_keep_old_records_from_retention_for_ever() {
    let mut rig = Rig::new(0, 1 << 20, EAGER);
    rig.log.configure(LogConfig { segment_ms: 1000, retention_ms: Some(6000), ..rig.log.config() });
    for key in 1..=20 {
        rig.now_ms += 1000;
        rig.put(&[key]);
        rig.commit(0);
        rig.pass(ROOMY).unwrap();
        rig.log.apply_retention(Offset(rig.committed), rig.now_ms).unwrap();
    }
    assert_eq!(rig.keys(), Vec::from_iter(13..=20), "its retention, and one segment.ms more");
}
