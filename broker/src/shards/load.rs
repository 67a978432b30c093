//! Replays a shard's log.
//!
//! Invariant: a load that skips anything fails. Going on would hand out old offsets as current.

use anyhow::{Context, anyhow, ensure};
use larch_protocol::batch::{self, Batch};
use larch_protocol::{ErrorCode, Offset};
use larch_storage::log::{ReadError, ReadLimits, Region};

use super::Machine;
use super::serve::FILLER_KEY;
use super::topic::Term;
use crate::replica::Replica;

const CHUNK_BYTES: usize = 1 << 20;
/// The shard writes no compressed batches, so this only bounds what it was never meant to read.
const BODY_BYTES_MAX: usize = 64 << 20;

/// Reads the log to its end, and returns once that end is committed. What an earlier leader left
/// above the watermark will be committed in this term, so it is part of the state.
pub(super) async fn load<M: Machine>(term: Term<'_>) -> anyhow::Result<M::Store> {
    let replica = || term.replica().map_err(|code| anyhow!(code));
    let standing = replica()?.log.standing();
    let (mut store, mut next) = (M::Store::default(), standing.start);
    while next < standing.end {
        let bytes = read(&*replica()?, next, standing.end).await.map_err(|code| anyhow!(code));
        let from = next;
        for batch in batch::batches(&bytes.with_context(|| format!("at offset {next}"))?) {
            let replayed =
                batch.map_err(Into::into).and_then(|it| replay::<M>(it, next, &mut store));
            next = replayed.with_context(|| format!("at offset {next}"))?;
        }
        ensure!(
            next > from,
            "no batch follows offset {from}, and the log ends at {}",
            standing.end
        );
    }
    loop {
        let changed = replica()?.changed();
        if replica()?.high_watermark() >= standing.end {
            return Ok(store);
        }
        changed.await;
    }
}

async fn read(replica: &Replica, from: Offset, end: Offset) -> Result<Vec<u8>, ErrorCode> {
    // No socket is involved, so a failed read is known to be the disk's.
    const TELLS_SIDES_APART: bool = true;
    let limits = ReadLimits { end, bytes_max: CHUNK_BYTES, at_least_one: true };
    match replica.read(from, limits, TELLS_SIDES_APART).await?.region {
        Some(region) => replica.look_up(TELLS_SIDES_APART, |_| read_all(region)).await,
        None => Ok(Vec::new()),
    }
}

fn read_all(region: Region) -> Result<Vec<u8>, ReadError> {
    region.read_all().map_err(|error| region.explain(error))
}

/// Applies the records of a batch from `from` on, and gives the offset after it. Compaction may
/// have left it any number of them.
fn replay<M: Machine>(batch: Batch, from: Offset, store: &mut M::Store) -> anyhow::Result<Offset> {
    batch.verify_crc()?;
    for record in batch.header.records(&batch.body(BODY_BYTES_MAX)?) {
        let record = record?;
        if record.offset >= from && record.key != Some(FILLER_KEY) {
            M::replay(store, record.key.unwrap_or_default(), record.value)?;
        }
    }
    Ok(batch.header.end_offset().max(from))
}
