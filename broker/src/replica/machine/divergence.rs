//! Whether a follower's log is a prefix of its leader's, and where to cut it if not.
//!
//! Two logs that hold a record of the same epoch at the same offset agree up to it, since an epoch
//! has one leader, which only appends. So the last record tells, and never the high watermark,
//! which a follower knows late (KIP-101).

use larch_protocol::{LeaderEpoch, Offset};
use larch_storage::log::Log;

use super::{Position, Verdict};

/// What the follower must do before it can fetch, if anything. A `member` may be needed to lead,
/// so it is never told to give up a committed record that the leader still has.
pub(super) fn judge(log: &Log, epoch: LeaderEpoch, of: &Position, member: bool) -> Option<Verdict> {
    let own = log.standing();
    if of.end < own.start {
        return Some(Verdict::Restart);
    }
    let Some(last) = of.last_epoch else {
        // With a record to compare, a later start is only an earlier leader's trim of this same log.
        // Without one it may be from before an unclean election.
        let lacks_the_start = of.start > own.start && !member;
        return (of.end > own.end || lacks_the_start).then_some(Verdict::Restart);
    };
    if of.end == own.start {
        // No record is left to compare, and the follower is to drop them all anyway.
        let known_to_agree = log.epoch_at(own.start) == Some(last);
        return (!known_to_agree).then_some(Verdict::Restart);
    }
    let (epoch, end) = log.end_of_epoch(last).unwrap_or((epoch, own.end));
    (epoch != last || end < of.end).then_some(Verdict::Diverged { epoch, end })
}

/// Where a follower cuts its log, given where an epoch ends in the leader's. What is left may
/// have diverged too, which the next fetch finds.
pub(super) fn cut_point(log: &Log, epoch: LeaderEpoch, leaders_end: Offset) -> Offset {
    log.end_of_epoch(epoch).map_or(leaders_end, |(_, own_end)| own_end.min(leaders_end))
}
