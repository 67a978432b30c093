//! One round of the classic protocol: JoinGroup, the leader's assignment, and SyncGroup.

use std::collections::{BTreeMap, BTreeSet};

use larch_protocol::wire::join_group_request::JoinGroupRequestProtocol;
use larch_protocol::wire::sync_group_request::SyncGroupRequestAssignment;
use larch_protocol::wire::{JoinGroupRequest, JoinGroupResponse, SyncGroupRequest};
use larch_protocol::{ErrorCode, message};

use super::Membership;
use super::assignor::{self, Assignment, CONSUMER, RANGE};
use super::member::{Member, ends_generation};
use crate::client::missing_is_final;
use crate::metadata::check_name;
use crate::retry::wire_ms;
use crate::{Connection, Error, Result};

/// What a round gave this member.
pub(super) struct Joined {
    pub membership: Membership,
    pub assignment: Assignment,
    /// How many partitions of each topic it shared out, if it leads.
    pub shared_out: BTreeMap<String, usize>,
}

impl Member {
    /// Takes part in rounds until one ends with an assignment.
    pub(super) async fn join(&self) -> Result<Joined> {
        loop {
            let round = || self.coordinator.once(|connection| self.round(connection));
            let error = match self.patiently(round).await {
                Err(error) => error,
                joined => return joined,
            };
            match error.code() {
                Some(ErrorCode::MEMBER_ID_REQUIRED) => continue,
                Some(ErrorCode::UNKNOWN_MEMBER_ID) => self.id.lock().clear(),
                _ if ends_generation(&error) => {}
                _ => return Err(error),
            }
            tracing::debug!("joining again: {error}");
            tokio::time::sleep(crate::retry::backoff(0)).await;
        }
    }

    async fn round(&self, connection: Connection) -> Result<Joined> {
        let metadata = assignor::encode_subscription(&self.config.topics)?;
        let member_id = self.id.lock().as_str().into();
        let request = message!(JoinGroupRequest {
            group_id: self.config.group.as_str().into(),
            session_timeout_ms: wire_ms(self.config.session_timeout),
            rebalance_timeout_ms: wire_ms(self.config.rebalance_timeout),
            member_id,
            protocol_type: CONSUMER.into(),
            protocols: vec![message!(JoinGroupRequestProtocol { name: RANGE.into(), metadata })],
        });
        let joined = connection.send(&request).await?;
        if matches!(ErrorCode(joined.error_code), ErrorCode::NONE | ErrorCode::MEMBER_ID_REQUIRED) {
            *self.id.lock() = joined.member_id.to_string();
        }
        self.coordinator.check(&connection, joined.error_code)?;

        let (assignments, shared_out) = self.share_out(&joined).await?;
        let request = message!(SyncGroupRequest {
            group_id: request.group_id,
            generation_id: joined.generation_id,
            member_id: joined.member_id.clone(),
            protocol_type: Some(CONSUMER.into()),
            protocol_name: Some(RANGE.into()),
            assignments,
        });
        let synced = connection.send(&request).await?;
        self.coordinator.check(&connection, synced.error_code)?;
        let assignment = assignor::decode_assignment(synced.assignment).map_err(|cause| {
            let cause = format!("the group's leader sent a malformed assignment: {cause}");
            Error::Protocol { address: connection.address().to_owned(), cause }
        })?;
        let (member_id, generation) = (joined.member_id.to_string(), joined.generation_id);
        Ok(Joined { membership: Membership { member_id, generation }, assignment, shared_out })
    }

    /// The leader's work. No other member is told of any members, so it has none.
    async fn share_out(
        &self,
        joined: &JoinGroupResponse,
    ) -> Result<(Vec<SyncGroupRequestAssignment>, BTreeMap<String, usize>)> {
        let mut subscriptions = BTreeMap::new();
        for member in &joined.members {
            let (id, topics) = (&member.member_id, member.metadata.clone());
            let topics = assignor::decode_subscription(topics).inspect_err(|cause| {
                tracing::warn!(
                    "member {id:?} gets nothing, since its topics are malformed: {cause}"
                )
            });
            subscriptions.insert(id.as_str(), topics.unwrap_or_default());
        }
        let topics = subscriptions.values().flatten().filter(|name| check_name(name).is_ok());
        let counts = self.partition_counts(BTreeSet::from_iter(topics)).await?;
        let mut assignments = Vec::new();
        for (id, share) in assignor::range(&subscriptions, &counts) {
            let assignment = assignor::encode_assignment(&share)?;
            assignments
                .push(message!(SyncGroupRequestAssignment { member_id: id.into(), assignment }));
        }
        Ok((assignments, counts))
    }

    /// Other members may subscribe to a topic that is not there yet, which counts 0.
    pub(super) async fn partition_counts(
        &self,
        topics: impl IntoIterator<Item = &String>,
    ) -> Result<BTreeMap<String, usize>> {
        let (names, mut counts) = (Vec::from_iter(topics.into_iter().cloned()), BTreeMap::new());
        if names.is_empty() {
            return Ok(counts);
        }
        for (name, topic) in self.client.metadata(Some(&names), false).await?.topics {
            let count = match topic {
                Ok(topic) => topic.partitions.len(),
                Err(error) if self.config.topics.contains(&name) => {
                    return Err(missing_is_final(error, &name));
                }
                Err(_) => 0,
            };
            counts.insert(name, count);
        }
        Ok(counts)
    }
}
