//! The old copy that a rebuild keeps beside the new one.

use larch_storage::log::Log;

/// Tells an old copy how much of it is committed, so that it gives that for repairs. It follows no
/// leader, and the watermark that it had saved may be a second old. Two logs agree as far as both
/// go in the last epoch that they share.
pub fn vouch_for_former(former: &Log, live: &Log) {
    let agreed = former.epochs().starts().iter().rev().find_map(|&(epoch, _)| {
        let end = |log: &Log| log.end_of_epoch(epoch).filter(|it| it.0 == epoch).map(|it| it.1);
        let is_shared = live.epochs().starts().iter().any(|&(known, _)| known == epoch);
        Some(end(former)?.min(end(live)?)).filter(|_| is_shared)
    });
    if let Some(agreed) = agreed {
        former.commit(agreed.min(live.committed()));
    }
}
