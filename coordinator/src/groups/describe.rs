//! Groups as operators and metrics see them.

use bytes::Bytes;
use larch_protocol::wire::consumer_group_describe_response as modern;
use larch_protocol::wire::describe_groups_response as classic;
use larch_protocol::{ErrorCode, PartitionId, message};

use super::Groups;
use super::catalog::by_topic;
use super::payload::CONSUMER;
use super::record::{Head, Phase};
use super::store::Group;
use super::turn::check_name;

/// One group in a few words, which are Kafka's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// Its name.
    pub id: String,
    /// `classic` or `consumer`.
    pub kind: &'static str,
    /// What its members say that they are.
    pub protocol_type: String,
    /// Such as `Stable`.
    pub state: &'static str,
    /// How many members it has.
    pub members: usize,
}

impl Group {
    fn state(&self) -> &'static str {
        match (self.consumer_head(), self.phase()) {
            _ if self.is_empty() => "Empty",
            (Some(head), _) if head.assignment_epoch < head.epoch => "Assigning",
            (Some(head), _) if !self.consumers.values().all(|it| it.has_reached(head.epoch)) => {
                "Reconciling"
            }
            (None, Phase::Preparing) => "PreparingRebalance",
            (None, Phase::Completing) => "CompletingRebalance",
            _ => "Stable",
        }
    }

    fn protocol_type(&self) -> &str {
        match &self.head {
            Some(Head::Classic(head)) => &head.protocol_type,
            Some(Head::Consumer(_)) => CONSUMER,
            None => "",
        }
    }
}

impl Groups {
    /// Every group, by name.
    pub fn list(&self) -> Vec<Summary> {
        let summaries = self.store.groups().map(|(id, group)| Summary {
            id: id.to_string(),
            kind: if group.consumer_head().is_some() { "consumer" } else { "classic" },
            protocol_type: group.protocol_type().to_owned(),
            state: group.state(),
            members: group.member_count(),
        });
        summaries.collect()
    }

    /// A group's committed offsets.
    pub fn offsets(&self, id: &str) -> impl Iterator<Item = (PartitionId, i64)> {
        let offsets = self.store.group(id).offsets.iter();
        offsets.map(|(&(_, index), it)| (PartitionId { topic: it.topic, index }, it.offset))
    }

    /// Describes a classic group. Metadata and assignments are shown only while it is stable.
    pub fn describe_classic(&self, id: &str) -> Result<classic::DescribedGroup, ErrorCode> {
        let group = self.store.group(id);
        if !group.exists() || group.consumer_head().is_some() {
            return Err(ErrorCode::GROUP_ID_NOT_FOUND);
        }
        let stable = group.classic_head().filter(|head| head.phase == Phase::Stable);
        let protocol = stable.and_then(|head| head.protocol.as_deref());
        let shown = |bytes: Option<&[u8]>| Bytes::copy_from_slice(bytes.unwrap_or_default());
        let members = group.classics.iter().map(|(id, member)| {
            message!(classic::DescribedGroupMember {
                member_id: (**id).into(),
                group_instance_id: member.identity.instance.as_deref().map(Into::into),
                client_id: member.identity.client_id.as_str().into(),
                client_host: member.identity.host.as_str().into(),
                member_metadata: shown(protocol.and_then(|it| member.offer.metadata(it))),
                member_assignment: shown(protocol.map(|_| &member.assignment[..])),
            })
        });
        Ok(message!(classic::DescribedGroup {
            group_id: id.into(),
            group_state: group.state().into(),
            protocol_type: group.protocol_type().into(),
            protocol_data: protocol.unwrap_or_default().into(),
            members: members.collect(),
        }))
    }

    /// Describes a group of the consumer protocol.
    pub fn describe_consumer(&self, id: &str) -> Result<modern::DescribedGroup, ErrorCode> {
        check_name(id)?;
        let group = self.store.group(id);
        let head = group.consumer_head().ok_or(ErrorCode::GROUP_ID_NOT_FOUND)?;
        let members = group.consumers.iter().map(|(id, member)| {
            message!(modern::Member {
                member_id: (**id).into(),
                instance_id: member.identity.instance.as_deref().map(Into::into),
                rack_id: member.rack.as_deref().map(Into::into),
                member_epoch: member.epoch,
                client_id: member.identity.client_id.as_str().into(),
                client_host: member.identity.host.as_str().into(),
                subscribed_topic_names: member.topics.iter().map(|it| it.as_str().into()).collect(),
                subscribed_topic_regex: member.pattern.as_deref().map(Into::into),
                assignment: self.named(member.assigned.keys()),
                target_assignment: self.named(&member.target),
                member_type: member.offer.is_none().into(),
            })
        });
        Ok(message!(modern::DescribedGroup {
            group_id: id.into(),
            group_state: group.state().into(),
            group_epoch: head.epoch,
            assignment_epoch: head.assignment_epoch,
            assignor_name: group.assignor().name().into(),
            members: members.collect(),
        }))
    }

    fn named<'a>(&self, all: impl IntoIterator<Item = &'a PartitionId>) -> modern::Assignment {
        let topics = by_topic(all).into_iter().filter_map(|(id, partitions)| {
            let (topic_id, topic_name) = (id.to_wire(), (**self.catalog.name(id)?).into());
            Some(message!(modern::TopicPartitions { topic_id, topic_name, partitions }))
        });
        message!(modern::Assignment { topic_partitions: topics.collect() })
    }
}
