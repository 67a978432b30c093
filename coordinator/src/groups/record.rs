//! The records of the offsets topic: one key for each group, member, offset and waiting offset.
//!
//! Invariant: a value is all there is to know under its key, so compaction may drop every earlier
//! one. These types are a stored format.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use larch_protocol::{PartitionId, PartitionIndex, ProducerId, TopicId, TxnSerial};
use serde::{Deserialize, Serialize};

use crate::codec::{BadRecord, Encoded, pack, unpack};

/// Names a group, a member or an instance.
pub(super) type Id = Arc<str>;
pub(super) type Partitions = BTreeSet<PartitionId>;
/// A topic's name and one of its partitions.
pub(super) type Place = (Arc<str>, PartitionIndex);

/// One record of the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub(super) group: Id,
    pub(super) change: Change,
}

/// `None` is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Change {
    Head(Option<Head>),
    Member(Id, Option<Member>),
    Offset(Place, Option<Committed>),
    Pending(Place, ProducerId, Option<Pending>),
}

#[derive(Serialize, Deserialize)]
enum Subject {
    Head,
    Member(Id),
    Offset(Place),
    Pending(Place, ProducerId),
}

/// What a group is, apart from its members and offsets. One that only keeps offsets has none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Head {
    Classic(ClassicHead),
    Consumer(ConsumerHead),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ClassicHead {
    pub generation: i32,
    pub phase: Phase,
    pub protocol_type: String,
    pub protocol: Option<String>,
    pub leader: Option<Id>,
    /// When it last lost its last member.
    pub emptied_ms: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Phase {
    #[default]
    Empty,
    /// It waits for its members to join again.
    Preparing,
    /// It waits for its leader's assignment.
    Completing,
    Stable,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ConsumerHead {
    /// Rises when its members, their subscriptions or those topics change.
    pub epoch: i32,
    /// The epoch for which the members' targets were worked out.
    pub assignment_epoch: i32,
    /// The topics that its members subscribe to, each with its number of partitions.
    pub topics: BTreeMap<TopicId, u32>,
    /// When it last lost its last member.
    pub emptied_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Member {
    Classic(ClassicMember),
    Consumer(Consumer),
}

/// What every kind of member says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Identity {
    /// Present if it is static (KIP-345).
    pub instance: Option<Id>,
    pub client_id: String,
    pub host: String,
    pub rebalance_timeout_ms: u32,
}

/// What a member that speaks the classic protocol joins with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Offer {
    pub session_timeout_ms: u32,
    /// Names and metadata, best first.
    pub protocols: Vec<(String, Vec<u8>)>,
}

/// A member of a classic group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ClassicMember {
    pub identity: Identity,
    pub offer: Offer,
    pub assignment: Vec<u8>,
}

/// A member of a consumer group (KIP-848).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Consumer {
    pub identity: Identity,
    /// Present if it speaks the classic protocol.
    pub offer: Option<Offer>,
    pub rack: Option<String>,
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    /// What the pattern matches, but the member may not describe.
    pub hidden: BTreeSet<TopicId>,
    pub assignor: Option<Assignor>,
    pub epoch: i32,
    pub previous_epoch: i32,
    /// What it is to have at the group's assignment epoch.
    pub target: Partitions,
    /// What it may use, each with the epoch in which it got it.
    pub assigned: BTreeMap<PartitionId, i32>,
    /// What it has been told to give up, and still owns.
    pub revoking: BTreeMap<PartitionId, i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Assignor {
    Uniform,
    Range,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Committed {
    /// The topic that had the name at the time.
    pub topic: TopicId,
    /// As the client gave them, which need not make sense.
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    pub committed_ms: i64,
    /// Old clients may choose when it expires.
    pub expires_ms: Option<i64>,
}

/// An offset that was committed inside a transaction which has yet to end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Pending {
    pub serial: TxnSerial,
    /// Orders it among other producers' for the same partition.
    pub rank: u64,
    pub committed: Committed,
}

impl Record {
    /// Its key, and its value unless it is a tombstone.
    pub fn encode(&self) -> Encoded {
        let (subject, value) = match &self.change {
            Change::Head(head) => (Subject::Head, head.as_ref().map(pack)),
            Change::Member(id, member) => (Subject::Member(id.clone()), member.as_ref().map(pack)),
            Change::Offset(place, it) => (Subject::Offset(place.clone()), it.as_ref().map(pack)),
            Change::Pending(place, producer, it) => {
                (Subject::Pending(place.clone(), *producer), it.as_ref().map(pack))
            }
        };
        (pack(&(&self.group, subject)), value)
    }

    /// Reads what [`Record::encode`] gave.
    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Record, BadRecord> {
        let (group, subject) = unpack(key)?;
        let change = match subject {
            Subject::Head => Change::Head(value.map(unpack).transpose()?),
            Subject::Member(id) => Change::Member(id, value.map(unpack).transpose()?),
            Subject::Offset(place) => Change::Offset(place, value.map(unpack).transpose()?),
            Subject::Pending(place, producer) => {
                Change::Pending(place, producer, value.map(unpack).transpose()?)
            }
        };
        Ok(Record { group, change })
    }
}

/// How many bytes a value takes in a record.
pub(super) fn weight(value: &impl Serialize) -> usize {
    let size = postcard::ser_flavors::Size::default();
    postcard::serialize_with_flavor(value, size).expect("these types always serialize")
}
