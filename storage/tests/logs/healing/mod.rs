//! Rot is found by whoever reads it, and repaired from a replica that rolls in other places.

mod compacted;
mod repair;
mod verify;

use std::sync::Arc;

use larch_protocol::Offset;
use larch_storage::log::{Gift, Log, Need, Repair, RewriteError};

use crate::rig::Step::*;
use crate::rig::{IDEMPOTENT, PLAIN, Rig, SMALL_BYTES, segment};

/// Eight batches of two records, in three epochs, all committed and checkpointed.
fn replica(batches_to_a_segment: usize) -> Rig {
    let mut rig = Rig::after(batches_to_a_segment, &[PLAIN, IDEMPOTENT, PLAIN, NewEpoch]);
    rig.run(&[IDEMPOTENT, PLAIN, NewEpoch, PLAIN, IDEMPOTENT, PLAIN, Checkpoint]);
    rig.log.commit(Offset(16));
    rig.run(&[SaveMarks]);
    rig
}

/// Flips a bit of a batch, wherever it lies.
fn flip(rig: &Rig, batch: usize, byte: usize, bit: u8) {
    let base = rig.bases().into_iter().rfind(|&base| base <= 2 * batch as u64).unwrap();
    rig.edit(&segment(base), |bytes| {
        bytes[(batch - base as usize / 2) * SMALL_BYTES + byte] ^= bit
    });
}

/// Flips a bit in a record of each batch, and has that found.
fn rot(rig: &Rig, batches: &[usize]) {
    batches.iter().for_each(|&batch| flip(rig, batch, 100, 1));
    scrub(rig);
}

/// Runs a pass, and returns how many bytes it read.
pub fn scrub(rig: &Rig) -> u64 {
    scrub_dir(&rig.dir, rig.now_ms)
}

pub fn scrub_dir(dir: &larch_storage::LogDir, now_ms: i64) -> u64 {
    let (mut scrubber, mut bytes) = (larch_storage::Scrubber::open(dir).unwrap(), 0);
    scrubber.begin();
    while scrubber.read_bytes().is_some() {
        bytes += scrubber.step(dir, now_ms).unwrap();
    }
    bytes
}

/// The damaged offsets.
fn lost(log: &Log) -> Vec<u64> {
    log.damage().iter().flat_map(|it| it.offsets.start.0..it.offsets.end.0).collect()
}

/// Repairs each damaged segment from one donor, and returns how many bytes that gave.
pub fn repair(
    log: &Arc<Log>,
    donor: &Log,
    gives_up: bool,
    now_ms: i64,
) -> Result<usize, RewriteError> {
    let mut given_bytes = 0;
    for damage in log.damage() {
        let mut repair = Repair::begin(log, damage.offsets.start, now_ms)?;
        loop {
            let stepped = repair.step().and_then(|need| {
                let Need::Batches(wanted) = &need else { return Ok(need) };
                match donor.donate(wanted.clone()).unwrap() {
                    Gift::Batches(bytes) => {
                        given_bytes += bytes.len();
                        repair.fill(&log.check_patch(wanted.clone(), &bytes).unwrap())?;
                    }
                    _ if gives_up => repair.give_up(wanted.end)?,
                    _ => repair.leave(wanted.end)?,
                }
                Ok(need)
            });
            match stepped {
                Ok(Need::Finish) => break,
                Ok(_) => {}
                Err(error) => {
                    let _may_fail_too = repair.abandon();
                    return Err(error);
                }
            }
        }
        repair.finish(now_ms)?;
    }
    Ok(given_bytes)
}
