//! Damage of which another replica has a good copy is repaired, and no client sees it.

use std::collections::BTreeMap;

use larch_protocol::ErrorCode;
use larch_tests::raw::keyed;
use larch_tests::tools::{admin, admin_until, client};
use larch_tests::{Broker, Cluster, Larch, Run, Transport, UNHURRIED, wait_for_ok, wait_until};

use super::harm::{Harm, base_of};
use super::written::*;
use super::*;
use crate::support::{A, B, C, T, three};

/// In the middle of a segment in the middle.
const MIDDLE: i64 = 2 * SEGMENT + 5 * BATCH;

/// Asserts that a node which has just started has fetched what was damaged, and no more.
#[track_caller]
fn assert_fetched(node: &Larch, damaged_bytes: u64, harm: &str) {
    // The counter follows the swap.
    wait_until("the repair to be counted", || repaired_bytes(node) >= damaged_bytes);
    assert_eq!(repaired_bytes(node), damaged_bytes, "after {harm}");
}

#[test]
fn a_replica_that_leads_after_any_kind_of_damage_serves_no_wrong_byte_and_fetches_only_that() {
    let mut cluster = brokers(3, NO_SCRUBBING).start();
    // Each send path gets a topic whose damage it is the first to meet.
    let topics = Transport::BOTH.map(|it| Written::new(&cluster, it.name(), &[A, B, C], RECORDS));
    for harm in Harm::ALL {
        let harmed = while_stopped(&mut cluster, &[A], |cluster| {
            topics.each_ref().map(|it| harm.inflict(&cluster[A], it.topic, MIDDLE).bytes)
        });
        for (written, transport) in topics.iter().zip(Transport::BOTH) {
            cluster.elect(written.topic, A);
            let lost = written.refused(&cluster[A], transport, ErrorCode::CORRUPT_MESSAGE);
            assert_eq!(lost, [], "after {harm:?}");
        }
        topics.iter().for_each(|written| written.wait_whole(&cluster, &[A, B, C]));
        assert_fetched(&cluster[A], harmed.iter().sum(), &format!("{harm:?}"));
    }
    assert_eq!([B, C].map(|id| repaired_bytes(&cluster[id])), [0, 0]);
}

#[test]
fn a_follower_repairs_any_kind_of_damage_though_nobody_reads_it() {
    let mut cluster = brokers(2, EAGER_SCRUBBING).start();
    let written = Written::new(&cluster, T, &[A, B], RECORDS);
    for harm in Harm::ALL {
        let harmed = while_stopped(&mut cluster, &[B], |it| harm.inflict(&it[B], T, MIDDLE));
        written.wait_whole(&cluster, &[B]);
        assert_fetched(&cluster[B], harmed.bytes, &format!("{harm:?}"));
        assert_eq!(cluster.wait_all_in_sync(T).leader, Some(A));
    }
    cluster.elect(T, B);
    written.assert_served(&cluster[B]);
}

#[test]
fn a_leader_with_every_kind_of_damage_serves_the_rest_until_the_good_copy_returns() {
    let mut cluster = brokers(2, NO_SCRUBBING).start();
    let written = Written::new(&cluster, T, &[A, B], 10 * SEGMENT + BATCH);
    cluster[B].stop();
    // The deleted segment does not touch the end of the one that is cut short.
    let places = [0, 1, 2, 3, 4, 5, 6, 8].map(|n| n * SEGMENT + 5 * BATCH);
    let harmed = while_stopped(&mut cluster, &[A], |cluster| {
        let each = Harm::ALL.into_iter().zip(places);
        Vec::from_iter(each.map(|(harm, offset)| harm.inflict(&cluster[A], T, offset)))
    });
    let ranges = Vec::from_iter(harmed.iter().map(|it| it.offsets.clone()));
    for transport in Transport::BOTH {
        assert_eq!(written.refused(&cluster[A], transport, ErrorCode::KAFKA_STORAGE_ERROR), ranges);
    }
    wait_listed(&cluster[A], "waiting", &ranges);
    assert_eq!(metric(&cluster[A], "larch_lost_ranges"), 0);
    admin(&cluster[A], "dir damage --broker 2").success().complains(&["waiting", "is away"]);
    let discard = format!("partition discard t:0 --offsets 0-{}", SEGMENT - 1);
    admin(&cluster[A], &discard).exited(2).complains(&["may have a good copy", "--yes"]);

    cluster[B].restart();
    written.wait_whole(&cluster, &[A, B]);
    written.assert_served(&cluster[A]);
    assert_fetched(&cluster[A], harmed.iter().map(|it| it.bytes).sum(), "them all");
}

#[test]
fn a_bit_that_flips_in_a_minority_never_spreads_when_leadership_moves_there() {
    let mut cluster = brokers(3, NO_SCRUBBING).start();
    let mut written = Written::new(&cluster, T, &[A, B, C], BATCH);
    cluster[C].stop();
    written.append(&cluster, A, RECORDS);
    // A follower's own check of the CRC would not see the second.
    while_stopped(&mut cluster, &[B], |cluster| {
        Harm::Record.inflict(&cluster[B], T, MIDDLE);
        Harm::LeaderEpoch.inflict(&cluster[B], T, MIDDLE + SEGMENT);
    });
    cluster.elect(T, B);

    cluster[C].restart();
    written.wait_whole(&cluster, &[A, B, C]);
    assert_eq!([A, C].map(|id| repaired_bytes(&cluster[id])), [0, 0]);
    cluster.elect(T, C);
    written.assert_served(&cluster[C]);
}

#[test]
fn the_open_segment_is_repaired_after_a_clean_stop_and_after_a_kill() {
    let mut cluster = brokers(3, NO_SCRUBBING).start();
    cluster.create_on(T, &[A, B, C], &[]);
    let mut written = Written::empty(T);
    for end in [Larch::stop, Larch::kill] {
        for (harm, from_the_end) in [(Harm::Record, 1), (Harm::Length, 3 * BATCH)] {
            written.append(&cluster, A, 5 * BATCH);
            written.wait_whole(&cluster, &[A, B, C]);
            end(&mut cluster[A]);
            harm.inflict(&cluster[A], T, written.end - from_the_end);
            cluster[A].restart();
            cluster.elect(T, A);
            written.assert_served(&cluster[A]);
            written.wait_whole(&cluster, &[A]);
        }
    }
    written.append(&cluster, A, BATCH);
    written.wait_whole(&cluster, &[A, B, C]);
}

#[test]
fn three_replicas_that_are_each_damaged_in_another_place_all_end_whole() {
    let mut cluster = brokers(3, EAGER_SCRUBBING).start();
    let written = Written::new(&cluster, T, &[A, B, C], RECORDS);
    while_stopped(&mut cluster, &[C, B, A], |cluster| {
        for (n, id) in (0..).zip([A, B, C]) {
            // Under one entry of the index, each lacks two batches of three and has the third.
            for batch in (0..3).filter(|&batch| batch != n) {
                Harm::Record.inflict(&cluster[id], T, (4 + batch) * BATCH);
            }
            Harm::DeletedSegment.inflict(&cluster[id], T, (1 + n) * SEGMENT);
        }
        // Neither of the others has all of the segment that the first has lost.
        Harm::CutShort.inflict(&cluster[B], T, SEGMENT + 15 * BATCH);
        Harm::ZeroedBlock.inflict(&cluster[C], T, SEGMENT + 5 * BATCH);
    });
    let leader = cluster.wait_all_in_sync(T).leader.unwrap();
    written.assert_served(&cluster[leader]);
    written.wait_whole(&cluster, &[A, B, C]);
}

#[test]
fn replicas_that_rolled_at_different_places_repair_each_other() {
    let mut cluster = brokers(2, EAGER_SCRUBBING).start();
    let mut written = Written::new(&cluster, T, &[A, B], BATCH);
    cluster[B].stop();
    written.append(&cluster, A, RECORDS);
    admin(&cluster[A], "topic config t segment.bytes=40000").success();
    cluster[B].restart();
    written.wait_whole(&cluster, &[B]);
    let bases = |id| Vec::from_iter(cluster[id].segments(T, 0).iter().map(|it| base_of(it)));
    assert!(bases(A).contains(&SEGMENT) && !bases(B).contains(&SEGMENT), "{:?}", bases(B));

    // The first loses several segments of the second, and the second one that lies across two.
    for (id, offset) in [(A, MIDDLE), (B, SEGMENT)] {
        let harmed = while_stopped(&mut cluster, &[id], |it| {
            Harm::DeletedSegment.inflict(&it[id], T, offset)
        });
        written.wait_whole(&cluster, &[A, B]);
        assert_fetched(&cluster[id], harmed.bytes, &format!("the loss on node {id}"));
        cluster.elect(T, id);
        written.assert_served(&cluster[id]);
    }
}

/// Makes a node lead, and gives what it serves once all of that can be read.
#[track_caller]
fn keyed_records(cluster: &Cluster, id: i32) -> BTreeMap<i64, String> {
    cluster.elect(T, id);
    let mut connection = cluster[id].connect();
    connection.wait_served(T, 0..1);
    keyed::records(&connection.read_batches(T, 0))
}

#[test]
fn a_compacted_replica_and_one_that_is_not_repair_each_other() {
    let mut cluster = brokers(2, EAGER_SCRUBBING).start();
    cluster.create_on(T, &[A, B], &["segment.bytes=2000"]);
    // Three keys in each batch, of which only the middle one of every fourth is never replaced.
    let key = |n: i64| if n % 12 == 1 { format!("once{n}") } else { format!("again{}", n % 3) };
    let records = Vec::from_iter((0..120).map(|n| format!("{}={n:100}", key(n))));
    for batch in records.chunks(3) {
        cluster[A].connect().produce(T, 0, keyed::batch(batch)).unwrap();
    }
    let all = BTreeMap::from_iter((0..).zip(records));
    let mut last = all.clone();
    last.retain(|&n, _| n % 12 == 1 || n >= 117);

    // Only the first compacts, since the policy has gone again when the second returns.
    cluster[B].stop();
    admin(&cluster[A], "topic config t cleanup.policy=compact max.compaction.lag.ms=200").success();
    wait_until("the compaction", || keyed::records(&cluster.stored(A, T)) == last);
    admin(&cluster[A], "topic config t cleanup.policy=delete").success();
    // One batch that the other has thinned out, and one in a run that it has dropped.
    let thinned = [13, 42].map(|offset| Harm::Record.inflict(&cluster[B], T, offset).offsets);
    let restored = while_stopped(&mut cluster, &[A], |it| Harm::Record.inflict(&it[A], T, 73));
    cluster[B].restart();

    let mut second = all.clone();
    second.retain(|n, _| last.contains_key(n) || !thinned.iter().any(|it| it.contains(n)));
    let mut first = all;
    first.retain(|n, _| last.contains_key(n) || restored.offsets.contains(n));
    for (id, expected) in [(A, first), (B, second)] {
        wait_until("the repair", || repaired_bytes(&cluster[id]) > 0);
        admin(&cluster[id], &format!("dir scrub {} --broker {id} --wait", dir_of(&cluster[id])))
            .success();
        wait_listed(&cluster[id], "repairing", &[]);
        assert_eq!(keyed_records(&cluster, id), expected, "on node {id}");
    }
}

#[test]
fn a_coordinator_repairs_its_part_of_the_offsets_topic_and_the_group_goes_on() {
    const OFFSETS: &str = "__consumer_offsets";
    let mut cluster = three().toml(UNHURRIED).toml(NO_SCRUBBING).start();
    Written::new(&cluster, T, &[1, 2, 3], 2 * BATCH);
    let read_five = |cluster: &Cluster| {
        let brokers = cluster.bootstrap(Transport::Plain);
        client("larch-consumer", &brokers, "-t t -G g -c 5 -f %o,").run().success().text()
    };
    assert_eq!(read_five(&cluster), "0,1,2,3,4,");
    let stored = |node: &Larch, shard| {
        let segments = node.segments(OFFSETS, shard).into_iter();
        Vec::from_iter(segments.filter_map(|path| std::fs::read(path).ok())).concat()
    };
    let shard = wait_for_ok("the third node to have the group's records", || {
        let shard = (0..16).find(|&it| !stored(&cluster[3], it).is_empty()).ok_or("it has none")?;
        let equal =
            [1, 2].iter().all(|&id| stored(&cluster[id], shard) == stored(&cluster[3], shard));
        equal.then_some(shard).ok_or("they differ".to_owned())
    });

    let whole = stored(&cluster[3], shard);
    while_stopped(&mut cluster, &[3], |it| {
        Harm::Record.inflict_among(&it[3].segments(OFFSETS, shard), 0)
    });
    admin_until(0, &cluster[3], &format!("partition elect {OFFSETS}:{shard} --leader 3"));
    assert_eq!(read_five(&cluster), "5,6,7,8,9,");
    wait_until("the repair", || stored(&cluster[3], shard).starts_with(&whole));
}
