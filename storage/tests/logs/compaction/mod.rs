//! Compaction keeps the last value of each key at its offset, whatever else happens to the log.

pub mod rig;
mod rules;

use larch_protocol::Offset;
use larch_protocol::compression::Codec;
use larch_storage::log::Compaction;

use crate::rig::Case;
use rig::{EAGER, ROOMY, Rig, TOMBSTONE_MS};

/// Room for seven keys, so that most passes end in the middle of a segment or a batch.
const CRAMPED: usize = 1;

fn put_any(rig: &mut Rig, random: &mut fastrand::Rng) {
    let key =
        |random: &mut fastrand::Rng| random.i32(1..12) * if random.u8(..6) == 0 { -1 } else { 1 };
    let keys: Vec<_> = (0..random.usize(1..5)).map(|_| key(random)).collect();
    let producer = Some(random.u64(..4)).filter(|&id| id < 2);
    rig.put_as(&keys, random.choice(Codec::ALL).unwrap(), producer);
}

/// Runs random steps, and returns how many records are gone at the end.
fn wander(seed: u64) -> usize {
    let random = &mut fastrand::Rng::with_seed(seed);
    let mut rig = Rig::new(seed, random.u32(150..900), EAGER);
    let (mut pass, mut has_cut): (Option<Compaction>, _) = (None, false);
    for _ in 0..150 {
        match random.u8(..40) {
            0..14 => put_any(&mut rig, random),
            14..18 => rig.commit(random.usize(..4)),
            18..30 => {
                pass = pass.or_else(|| rig.plan(random.choice([CRAMPED, ROOMY]).unwrap()));
                for _ in 0..random.usize(1..8) {
                    let Some(mut running) = pass.take() else { break };
                    match running.step(rig.now_ms) {
                        Ok(more) => pass = more.map(|_| running),
                        Err(_) => running.abandon().unwrap(),
                    }
                }
            }
            30..33 => {
                rig.now_ms += random.i64(0..TOMBSTONE_MS);
                rig.others_keep_up();
            }
            33 => rig.new_epoch(),
            34 | 35 => {
                rig.truncate();
                has_cut = true;
            }
            36 => drop(rig.log.trim(Offset(random.u64(..=rig.committed / 3)), rig.now_ms).unwrap()),
            37 => {
                pass.take().into_iter().for_each(|running| running.abandon().unwrap());
                rig.move_on(random.usize(..6));
            }
            _ => {
                pass = None;
                if random.bool() {
                    rig.disk.power_cut()
                } else {
                    rig.disk.kill()
                }
                let end = rig.end();
                rig.recover();
                has_cut |= rig.end() < end;
            }
        }
        rig.check();
        // After a cut, the batches that are then the newest may be long compacted away.
        rig.check_retries(if has_cut { 0 } else { 5 });
    }
    let live = rig.end() - rig.log.positions().start.0;
    live as usize - rig.keys().len()
}

#[test]
fn the_last_value_of_each_key_survives_passes_crashes_moves_trims_and_truncations() {
    let gone: usize = (0..100)
        .map(|seed| {
            let _case = Case(format!("seed {seed}"));
            wander(seed)
        })
        .sum();
    assert!(gone > 2000, "only {gone} records were ever compacted away");
}

/// A log with one pass behind it, whose next pass joins segments, thins others and drops tombstones.
fn ripe(seed: u64) -> Rig {
    let (mut rig, random) = (Rig::new(seed, 400, EAGER), &mut fastrand::Rng::with_seed(3));
    for round in 0..2 {
        (0..12).for_each(|_| put_any(&mut rig, random));
        rig.new_epoch();
        rig.commit(1);
        if round == 0 {
            rig.pass(ROOMY).unwrap();
        }
    }
    rig.now_ms += TOMBSTONE_MS;
    rig.others_keep_up();
    rig.dir.save_marks().unwrap();
    rig
}

#[test]
fn a_crash_or_a_failure_at_any_operation_of_a_pass_loses_nothing_and_leaves_no_draft() {
    let whole = ripe(0);
    let keys_before = whole.keys().len();
    let first = whole.disk.operations();
    assert!(whole.pass(ROOMY).unwrap());
    let (count, keys_after) = (whole.disk.operations() - first, whole.keys());
    assert!(count > 60 && keys_after.len() < keys_before, "{count} operations");

    for operation in 0..count {
        for harm in ["a kill", "a power cut", "EIO", "ENOSPC"] {
            let _case = Case(format!("{harm} at operation {operation}"));
            let mut rig = ripe(operation);
            rig.keys();
            let at = rig.disk.operations() + operation;
            match harm {
                "EIO" => rig.disk.fail_operation(at, libc::EIO),
                "ENOSPC" => rig.disk.fail_operation(at, libc::ENOSPC),
                _ => rig.disk.fail_from(at, libc::EIO),
            }
            let _cut_short = rig.pass(ROOMY);
            assert!(rig.disk.faults_fired() > 0);
            if harm.starts_with('E') {
                // Readers go on meanwhile.
                rig.disk.clear_faults();
                rig.check();
            }
            if harm == "a kill" {
                rig.disk.kill()
            } else {
                rig.disk.power_cut()
            }
            rig.recover();
            rig.check();
            rig.check_retries(5);
            let files = rig.disk.files("/");
            assert!(
                files.iter().all(|it| it.extension().is_none_or(|it| it != "new")),
                "{files:?}"
            );
        }
    }
}

#[test]
fn ten_times_the_keys_take_more_passes_and_no_more_memory() {
    const BUDGET_BYTES: usize = 32 << 10;
    let passes_for = |keys: i32| {
        let mut rig = Rig::new(0, 16 << 10, EAGER);
        let all: Vec<_> = (1..=keys).collect();
        (0..2).for_each(|_| all.chunks(100).for_each(|some| rig.put(some)));
        (0..20).for_each(|_| rig.put(&[0; 100]));
        rig.commit(0);
        let mut passes = 0;
        while let Some(mut pass) = rig.plan(BUDGET_BYTES) {
            while pass.step(rig.now_ms).unwrap().is_some() {
                assert!(pass.key_memory_bytes() <= BUDGET_BYTES, "{}", pass.key_memory_bytes());
            }
            passes += 1;
        }
        rig.check();
        assert_eq!(rig.keys().into_iter().filter(|&key| key != 0).collect::<Vec<_>>(), all);
        passes
    };
    assert_eq!(passes_for(800), 1);
    assert!(passes_for(8000) > 10);
}

#[test]
fn the_journal_replays_nothing_into_a_segment_that_has_been_compacted() {
    let mut rig = Rig::new(0, 400, EAGER);
    [1, 1, 1, 2, 1, 3, 4].into_iter().for_each(|key| rig.put(&[key]));
    rig.commit(0);
    assert!(rig.pass(ROOMY).unwrap());
    let keys = rig.keys();
    assert_eq!(keys, [2, 1, 3, 4]);

    rig.disk.power_cut();
    let dumped = |name: &str| {
        let bytes = rig.disk.contents(format!("/dir-0/journal/{name}")).unwrap();
        larch_storage::inspect::decode(&bytes).unwrap().unwrap()["contents"].take()
    };
    let first = dumped("0")["groups"][0].take();
    assert_eq!(first["entries"][0]["first"], 0);
    assert_eq!(first["number"], dumped("mark.0")["value"]["floor"], "it is still to be replayed");
    rig.recover();
    assert_eq!(rig.keys(), keys);
    rig.check();
}
