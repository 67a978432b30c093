//! Where a consumer stands in one partition, and whether it can go on.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::lineage::Lineage;
use crate::retry::backoff;
use crate::{Error, LeaderEpoch, NodeId, Offset, TopicId};

#[derive(Debug)]
pub(super) struct Cursor {
    /// The offsets that have not been fetched yet.
    pub wanted: Range<Offset>,
    pub topic_id: Option<TopicId>,
    pub leader: Option<NodeId>,
    pub leader_epoch: Option<LeaderEpoch>,
    pub lineage: Lineage,
    /// The request that is under way. The reply to any other is out of date.
    pub request: Option<u64>,
    /// The time spent waiting since the last good answer. A slow caller adds nothing to it.
    pub waited: Duration,
    /// The last error since the last good answer.
    pub trouble: Option<Error>,
    /// How many look-ups in a row have not found the topic.
    pub missing: u32,
    failures: u32,
    pause_until: Option<Instant>,
}

impl Cursor {
    pub fn new(wanted: Range<Offset>, topic_id: Option<TopicId>) -> Cursor {
        Cursor {
            wanted,
            topic_id,
            leader: None,
            leader_epoch: None,
            lineage: Lineage::default(),
            request: None,
            waited: Duration::ZERO,
            trouble: None,
            missing: 0,
            failures: 0,
            pause_until: None,
        }
    }

    /// The broker to ask, if a request is due.
    pub fn due(&self, now: Instant) -> Option<NodeId> {
        self.leader
            .filter(|_| self.request.is_none() && self.pause_until.is_none_or(|at| at <= now))
    }

    pub fn on_answer(&mut self) {
        (self.waited, self.trouble, self.failures) = (Duration::ZERO, None, 0);
    }

    pub fn on_trouble(&mut self, now: Instant, error: Error) {
        tracing::debug!("{error}");
        self.pause_until = Some(now + backoff(self.failures));
        self.failures += 1;
        self.trouble = Some(error);
    }

    /// Takes a leader from the metadata, unless a newer one is known.
    pub fn on_leader(&mut self, leader: Option<NodeId>, epoch: Option<LeaderEpoch>) {
        if epoch < self.leader_epoch && epoch.is_some() {
            return;
        }
        if (leader, epoch) != (self.leader, self.leader_epoch) {
            // The old leader may have hung, so its reply is not waited for.
            (self.request, self.pause_until, self.failures) = (None, None, 0);
        }
        if epoch > self.leader_epoch {
            self.lineage.on_new_leader(epoch);
        }
        (self.leader, self.leader_epoch) = (leader, epoch);
    }
}
