//! A directory's damage and its scrubber, as an operator is shown them.

use larch_protocol::admin::{DamagedRange, Outlook, Scrub};
use larch_protocol::{Offset, message};

use super::DirStatus;
use crate::broker::Broker;
use crate::heal;

impl DirStatus {
    /// By topic, partition and offset.
    pub fn damage(&self, broker: &Broker) -> Vec<DamagedRange> {
        let mut ranges = Vec::new();
        for log in self.logs() {
            ranges.extend(log.damage().into_iter().map(|damage| {
                message!(DamagedRange {
                    broker: broker.node(),
                    topic: log.name().topic.clone(),
                    partition: log.name().id.index,
                    first_offset: damage.offsets.start,
                    last_offset: Offset(damage.offsets.end.0.saturating_sub(1)),
                    cause: damage.cause.to_string(),
                    outlook: match heal::outlook(broker, log.name().id, damage.offsets.start) {
                        heal::Outlook::Repairing => Outlook::Repairing,
                        heal::Outlook::Waiting => Outlook::Waiting,
                        heal::Outlook::Lost => Outlook::Lost,
                    },
                })
            }));
        }
        ranges.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        ranges
    }

    pub fn scrub(&self) -> Option<Scrub> {
        self.run.as_deref().map(heal::scrub_status)
    }
}
