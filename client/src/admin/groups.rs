//! Consumer groups of both protocols: listing, describing and deleting them, and their offsets.

use std::fmt;

use larch_protocol::wire::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest, ListGroupsRequest,
};
use larch_protocol::{ErrorCode, NodeId, message};

use super::Admin;
use crate::coordinator::Coordinator;
use crate::error::check;
use crate::group::{CONSUMER, Membership, assignment_of, decode_assignment};
use crate::{Assignment, Connection, Error, Offsets, Result};

/// How a group's members agree on who reads what.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupProtocol {
    /// One of the members assigns, between JoinGroup and SyncGroup.
    Classic,
    /// The coordinator assigns (KIP-848).
    Consumer,
    /// A kind of group that only Apache Kafka has, such as `share`.
    Other(String),
}

/// A group as a list shows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Group {
    /// Its name.
    pub name: String,
    /// Its state in Kafka's words, such as `Stable` or `Empty`.
    pub state: String,
    /// Its protocol.
    pub protocol: GroupProtocol,
    /// The broker that coordinates it.
    pub coordinator: Option<NodeId>,
}

/// A group with its members.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupDescription {
    /// The group.
    pub group: Group,
    /// The name of its assignor, once it has one.
    pub assignor: Option<String>,
    /// Its members, by id.
    pub members: Vec<GroupMember>,
}

/// One member of a group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupMember {
    /// Its member id.
    pub id: String,
    /// The name under which a static member returns.
    pub instance_id: Option<String>,
    /// The id that its client gives.
    pub client_id: String,
    /// Where it connects from.
    pub host: String,
    /// Its partitions. A member that is no consumer, such as a Connect worker, has none.
    pub assignment: Assignment,
}

impl Admin {
    /// Every group, by name. Each live broker must answer.
    pub async fn groups(&self) -> Result<Vec<Group>> {
        self.gather(|id| self.groups_on(id), |group| group.name.clone()).await
    }

    /// A group's state and members.
    pub async fn describe_group(&self, name: &str) -> Result<GroupDescription> {
        let coordinator = &Coordinator::of_group(&self.client, name)?;
        let describe = |connection: Connection| async move {
            match describe_consumer_group(coordinator, &connection).await {
                Err(error) if is_not_served(&error) => {
                    describe_classic_group(coordinator, &connection).await
                }
                described => described,
            }
        };
        let mut described = coordinator.ask(describe).await.map_err(|it| in_words(it, name))?;
        described.members.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(described)
    }

    /// Deletes a group that has no members, and its offsets.
    pub async fn delete_group(&self, name: &str) -> Result<()> {
        let coordinator = &Coordinator::of_group(&self.client, name)?;
        let request = &message!(DeleteGroupsRequest { groups_names: vec![name.into()] });
        let delete = |connection: Connection| async move {
            let reply = connection.send(request).await?;
            let result = coordinator.only(&connection, &reply.results)?;
            coordinator.check(&connection, result.error_code)
        };
        coordinator.ask(delete).await.map_err(|error| in_words(error, name))
    }

    /// The offsets that a group has committed. One that does not exist has none.
    pub async fn group_offsets(&self, name: &str) -> Result<Offsets> {
        Coordinator::of_group(&self.client, name)?.committed().await
    }

    /// Sets offsets of a group that has no members, and creates it if need be.
    pub async fn set_group_offsets(&self, name: &str, offsets: &Offsets) -> Result<()> {
        let coordinator = Coordinator::of_group(&self.client, name)?;
        coordinator.commit(&Membership::NONE, offsets).await.map_err(|error| in_words(error, name))
    }

    async fn groups_on(&self, id: NodeId) -> Result<Vec<Group>> {
        let connection = self.client.broker(id).await?;
        let reply = connection.send(&ListGroupsRequest::default()).await?;
        check(connection.address(), "its groups", reply.error_code, None)?;
        let groups = reply.groups.iter().map(|it| Group {
            name: it.group_id.to_string(),
            state: it.group_state.to_string(),
            protocol: match it.group_type.to_lowercase().as_str() {
                "" | "classic" => GroupProtocol::Classic,
                "consumer" => GroupProtocol::Consumer,
                other => GroupProtocol::Other(other.to_owned()),
            },
            coordinator: Some(id),
        });
        Ok(groups.collect())
    }
}

impl fmt::Display for GroupProtocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            GroupProtocol::Classic => "classic",
            GroupProtocol::Consumer => "consumer",
            GroupProtocol::Other(name) => name,
        })
    }
}

async fn describe_consumer_group(
    coordinator: &Coordinator,
    connection: &Connection,
) -> Result<GroupDescription> {
    let group_ids = vec![coordinator.key.as_str().into()];
    let reply = connection.send(&message!(ConsumerGroupDescribeRequest { group_ids })).await?;
    let group = coordinator.only(connection, &reply.groups)?;
    coordinator.check(connection, group.error_code)?;
    let members = group.members.iter().map(|it| {
        let topics = it.assignment.topic_partitions.iter();
        GroupMember {
            id: it.member_id.to_string(),
            instance_id: it.instance_id.as_ref().map(ToString::to_string),
            client_id: it.client_id.to_string(),
            host: host(&it.client_host),
            assignment: assignment_of(topics.map(|t| (t.topic_name.as_str(), &t.partitions[..]))),
        }
    });
    let (state, assignor) = (&group.group_state, &group.assignor_name);
    Ok(description(coordinator, GroupProtocol::Consumer, state, assignor, members.collect()))
}

async fn describe_classic_group(
    coordinator: &Coordinator,
    connection: &Connection,
) -> Result<GroupDescription> {
    let groups = vec![coordinator.key.as_str().into()];
    let reply = connection.send(&message!(DescribeGroupsRequest { groups })).await?;
    let group = coordinator.only(connection, &reply.groups)?;
    coordinator.check(connection, group.error_code)?;
    // Before version 6, that is how a missing group is told (KIP-1043).
    if group.group_state.as_str() == "Dead" {
        coordinator.check(connection, ErrorCode::GROUP_ID_NOT_FOUND.0)?;
    }
    let members = group.members.iter().map(|it| GroupMember {
        id: it.member_id.to_string(),
        instance_id: it.group_instance_id.as_ref().map(ToString::to_string),
        client_id: it.client_id.to_string(),
        host: host(&it.client_host),
        assignment: match group.protocol_type.as_str() {
            CONSUMER => decode_assignment(it.member_assignment.clone()).unwrap_or_default(),
            _ => Assignment::new(),
        },
    });
    let (state, assignor) = (&group.group_state, &group.protocol_data);
    Ok(description(coordinator, GroupProtocol::Classic, state, assignor, members.collect()))
}

fn description(
    coordinator: &Coordinator,
    protocol: GroupProtocol,
    state: &str,
    assignor: &str,
    members: Vec<GroupMember>,
) -> GroupDescription {
    let (name, state) = (coordinator.key.clone(), state.to_owned());
    GroupDescription {
        group: Group { name, state, protocol, coordinator: coordinator.id() },
        assignor: (!assignor.is_empty()).then(|| assignor.to_owned()),
        members,
    }
}

/// Java prints an address with a slash before it.
fn host(client_host: &str) -> String {
    client_host.trim_start_matches('/').to_owned()
}

/// Whether ConsumerGroupDescribe was the wrong request for this group or this broker.
fn is_not_served(error: &Error) -> bool {
    matches!(error, Error::Unsupported { .. })
        || matches!(
            error.code(),
            Some(ErrorCode::GROUP_ID_NOT_FOUND | ErrorCode::UNSUPPORTED_VERSION)
        )
}

/// Says what the coordinator's codes mean to someone who is no member.
fn in_words(error: Error, group: &str) -> Error {
    let group = group.to_owned();
    match error {
        Error::Broker { address, code: ErrorCode::GROUP_ID_NOT_FOUND, .. } => {
            Error::NoSuchGroup { address, group }
        }
        Error::Broker {
            code:
                ErrorCode::NON_EMPTY_GROUP
                | ErrorCode::UNKNOWN_MEMBER_ID
                | ErrorCode::REBALANCE_IN_PROGRESS,
            ..
        } => Error::GroupInUse { group },
        other => other,
    }
}
