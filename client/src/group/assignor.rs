//! What the members of a classic group tell each other, and how their leader shares partitions
//! out. No I/O.
//!
//! Invariant: each partition of a topic that has a subscriber goes to exactly one of them.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Bytes, BytesMut};
use larch_protocol::message;
use larch_protocol::wire::consumer_protocol_assignment::TopicPartition;
use larch_protocol::wire::{
    self, ApiVersion, ConsumerProtocolAssignment, ConsumerProtocolSubscription, DecodeError,
    DecodeLimits, Decoder, EncodeError, KafkaDecode,
};

use crate::{Error, PartitionIndex, Result};

/// The protocol type of every Kafka consumer.
pub(crate) const CONSUMER: &str = "consumer";
/// The assignor's name.
pub(super) const RANGE: &str = "range";

/// Later versions of both messages only add fields at the end, which an eager member does not use.
const VERSION: ApiVersion = ApiVersion::new(0);

/// Partitions, by the name of their topic.
pub type Assignment = BTreeMap<String, Vec<PartitionIndex>>;

/// Gives each subscriber of a topic a run of its partitions, and the first ones one more.
pub(super) fn range<'a>(
    subscriptions: &BTreeMap<&'a str, BTreeSet<String>>,
    partition_counts: &BTreeMap<String, usize>,
) -> BTreeMap<&'a str, Assignment> {
    let mut shares = BTreeMap::from_iter(subscriptions.keys().map(|&id| (id, Assignment::new())));
    for (topic, &count) in partition_counts {
        let takers = shares.iter_mut().filter(|(id, _)| subscriptions[*id].contains(topic));
        let takers = Vec::from_iter(takers.map(|(_, share)| share));
        let (among, mut partitions) = (takers.len(), (0..).map(PartitionIndex));
        for (nth, share) in takers.into_iter().enumerate().take(count) {
            let size = count / among + usize::from(nth < count % among);
            share.insert(topic.clone(), partitions.by_ref().take(size).collect());
        }
    }
    shares
}

pub(super) fn encode_subscription(topics: &BTreeSet<String>) -> Result<Bytes> {
    let topics = topics.iter().map(|topic| topic.as_str().into()).collect();
    let subscription = message!(ConsumerProtocolSubscription { topics });
    encoded(|out| wire::encode_consumer_protocol_subscription(out, &subscription, VERSION))
}

pub(super) fn decode_subscription(bytes: Bytes) -> Result<BTreeSet<String>, DecodeError> {
    let subscription: ConsumerProtocolSubscription = decoded(bytes)?;
    Ok(subscription.topics.iter().map(ToString::to_string).collect())
}

pub(super) fn encode_assignment(assignment: &Assignment) -> Result<Bytes> {
    let topics = assignment.iter().map(|(topic, partitions)| {
        let partitions = partitions.iter().map(|index| index.to_wire()).collect();
        message!(TopicPartition { topic: topic.as_str().into(), partitions })
    });
    let assignment = message!(ConsumerProtocolAssignment { assigned_partitions: topics.collect() });
    encoded(|out| wire::encode_consumer_protocol_assignment(out, &assignment, VERSION))
}

pub(crate) fn decode_assignment(bytes: Bytes) -> Result<Assignment, DecodeError> {
    // The coordinator's word for a member that the leader left out.
    if bytes.is_empty() {
        return Ok(Assignment::new());
    }
    let topics = decoded::<ConsumerProtocolAssignment>(bytes)?.assigned_partitions;
    Ok(assignment_of(topics.iter().map(|it| (it.topic.as_str(), &it.partitions[..]))))
}

/// Sorts what a reply lists, and drops repeats and what cannot be a partition.
pub(crate) fn assignment_of<'a>(topics: impl Iterator<Item = (&'a str, &'a [i32])>) -> Assignment {
    let mut sets = BTreeMap::<&str, BTreeSet<_>>::new();
    for (topic, partitions) in topics {
        let partitions = partitions.iter().copied().filter_map(PartitionIndex::from_wire);
        sets.entry(topic).or_default().extend(partitions);
    }
    sets.retain(|_, partitions| !partitions.is_empty());
    sets.into_iter().map(|(topic, set)| (topic.to_owned(), Vec::from_iter(set))).collect()
}

fn encoded(encode: impl FnOnce(&mut BytesMut) -> Result<usize, EncodeError>) -> Result<Bytes> {
    let mut out = BytesMut::new();
    encode(&mut out).map_err(|cause| Error::Invalid(format!("cannot encode topics: {cause}")))?;
    Ok(out.freeze())
}

fn decoded<M: KafkaDecode>(bytes: Bytes) -> Result<M, DecodeError> {
    let mut decoder = Decoder::new(bytes, DecodeLimits::default())?;
    let _version = decoder.read_i16()?;
    M::decode(&mut decoder, VERSION)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(words: &str) -> BTreeSet<String> {
        words.split_whitespace().map(str::to_owned).collect()
    }

    #[test]
    fn each_topic_is_split_in_runs_among_its_own_subscribers() {
        let members = [("c", "x y"), ("a", "x y gone"), ("b", "x"), ("d", "")];
        let counts = [("x", 7), ("y", 1), ("unread", 2)];
        let shares = range(
            &members.map(|(id, topics)| (id, names(topics))).into(),
            &counts.map(|(topic, count)| (topic.to_owned(), count)).into(),
        );
        let of = |topics: &[(&'static str, &'static [i32])]| assignment_of(topics.iter().copied());
        assert_eq!(shares["a"], of(&[("x", &[0, 1, 2]), ("y", &[0])]));
        assert_eq!(shares["b"], of(&[("x", &[3, 4])]));
        assert_eq!(shares["c"], of(&[("x", &[5, 6])]));
        assert_eq!(shares["d"], of(&[]));
    }

    #[test]
    fn a_subscription_of_a_future_version_is_read_and_a_cut_one_is_not() {
        let ours = encode_subscription(&names("x y")).unwrap();
        let newer = [&[0, 99], &ours[2..], b"fields that we do not know"].concat();
        assert_eq!(decode_subscription(newer.into()).unwrap(), names("x y"));
        assert!((0..ours.len()).all(|cut| decode_subscription(ours.slice(..cut)).is_err()));
    }
}
