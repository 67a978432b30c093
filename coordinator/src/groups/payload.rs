//! What consumers put into the classic protocol's opaque bytes: subscriptions and assignments.

use bytes::{Bytes, BytesMut};
use larch_protocol::wire::consumer_protocol_assignment::TopicPartition;
use larch_protocol::wire::{
    ApiVersion, ConsumerProtocolAssignment, ConsumerProtocolSubscription, DecodeLimits, Decoder,
    KafkaDecode, encode_consumer_protocol_assignment,
};
use larch_protocol::{PartitionId, message};

use super::catalog::{Catalog, by_topic};
use super::record::{Offer, Partitions};

/// The protocol type whose bytes these are.
pub(super) const CONSUMER: &str = "consumer";
const VERSION_MAX: i16 = 3;

impl Offer {
    pub fn metadata(&self, protocol: &str) -> Option<&[u8]> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, bytes)| &bytes[..])
    }

    /// The protocol that it likes best, and its metadata.
    pub fn first(&self) -> (&str, &[u8]) {
        self.protocols.first().map_or(("", &[]), |(name, bytes)| (name, bytes))
    }

    pub fn subscription(&self) -> Option<ConsumerProtocolSubscription> {
        decode(self.first().1)
    }

    /// An assignment, in the version that this member subscribed in.
    pub fn encode_assignment<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a PartitionId>,
        catalog: &Catalog,
    ) -> Vec<u8> {
        let named = by_topic(partitions).into_iter().filter_map(|(topic, partitions)| {
            Some(message!(TopicPartition { topic: (**catalog.name(topic)?).into(), partitions }))
        });
        let assignment =
            message!(ConsumerProtocolAssignment { assigned_partitions: named.collect() });
        let (mut bytes, version) = (BytesMut::new(), version_of(self.first().1).unwrap_or(0));
        encode_consumer_protocol_assignment(&mut bytes, &assignment, ApiVersion::new(version))
            .expect("every version can carry topics' names and partitions");
        bytes.into()
    }
}

/// The partitions that a subscription says its member owns.
pub(super) fn owned(subscription: &ConsumerProtocolSubscription, catalog: &Catalog) -> Partitions {
    resolve(subscription.owned_partitions.iter().map(|it| (&*it.topic, &it.partitions)), catalog)
}

/// The partitions of an assignment. `None` if it is malformed, or carries an assignor's own data,
/// which no assignor of ours could keep up.
pub(super) fn assigned(bytes: &[u8], catalog: &Catalog) -> Option<Partitions> {
    if bytes.is_empty() {
        return Some(Partitions::new());
    }
    let assignment: ConsumerProtocolAssignment = decode(bytes)?;
    let topics = assignment.assigned_partitions.iter().map(|it| (&*it.topic, &it.partitions));
    assignment.user_data.as_ref().is_none_or(Bytes::is_empty).then(|| resolve(topics, catalog))
}

fn resolve<'a>(
    topics: impl Iterator<Item = (&'a str, &'a Vec<i32>)>,
    catalog: &Catalog,
) -> Partitions {
    let each = topics.flat_map(|(topic, indexes)| indexes.iter().map(move |&it| (topic, it)));
    each.filter_map(|(topic, index)| catalog.partition(topic, index)).collect()
}

/// A later version only adds fields at the end, so it is read as the last that we know.
fn version_of(bytes: &[u8]) -> Option<i16> {
    Some(i16::from_be_bytes(*bytes.first_chunk()?).min(VERSION_MAX)).filter(|&it| it >= 0)
}

fn decode<T: KafkaDecode>(bytes: &[u8]) -> Option<T> {
    let version = ApiVersion::new(version_of(bytes)?);
    let body = Bytes::copy_from_slice(&bytes[2..]);
    T::decode(&mut Decoder::new(body, DecodeLimits::default()).ok()?, version).ok()
}
