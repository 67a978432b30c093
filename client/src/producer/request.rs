//! The requests that a producer makes, and what their replies say about each batch.

use std::collections::HashMap;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use larch_protocol::wire::produce_request::{PartitionProduceData, TopicProduceData};
use larch_protocol::wire::{
    ApiVersionsRequest, InitProducerIdRequest, InitProducerIdResponse, ProduceRequest,
    ProduceResponse,
};
use larch_protocol::{ErrorCode, Offset, ProducerEpoch, ProducerId, message};

use super::Acks;
use super::accumulator::Key;
use super::sequencer::Identity;
use super::session::PRODUCE_MAX;
use crate::error::{check, left_out};
use crate::{Client, Connection, Error, Result};

/// A batch's partition and ticket, and its base offset or its error.
pub(super) type Reply = (Key, u64, Result<Option<Offset>>);

pub(super) async fn new_identity(client: &Client) -> Result<Identity> {
    let request = message!(InitProducerIdRequest {
        transactional_id: None,
        transaction_timeout_ms: i32::MAX
    });
    let asking = || async {
        let (from, reply) = client.ask_any(&request).await?;
        let is_denied = reply.error_code == ErrorCode::CLUSTER_AUTHORIZATION_FAILED.0;
        let hint = is_denied.then_some("it comes with the right to write to a topic");
        check(&from, "a producer id", reply.error_code, hint)?;
        identity_in(&from, &reply)
    };
    client.retry(asking).await
}

pub(super) fn identity_in(from: &str, reply: &InitProducerIdResponse) -> Result<Identity> {
    let id = ProducerId::from_wire(reply.producer_id);
    let identity = id.zip(ProducerEpoch::from_wire(reply.producer_epoch));
    identity.ok_or_else(|| left_out(from, "the producer id"))
}

/// Queues one request for `batches`, which are sorted by topic, one for each partition.
pub(super) fn produce(
    connection: &Connection,
    acks: Acks,
    transactional_id: Option<&str>,
    timeout_ms: i32,
    batches: Vec<(Key, u64, Bytes)>,
) -> BoxFuture<'static, Vec<Reply>> {
    let data = |((_, index), _, bytes): &(Key, u64, Bytes)| {
        message!(PartitionProduceData { index: index.to_wire(), records: Some(bytes.clone()) })
    };
    let topic_data = batches.chunk_by(|a, b| a.0.0 == b.0.0).map(|same| {
        let name = (*same[0].0.0).into();
        message!(TopicProduceData { name, partition_data: same.iter().map(data).collect() })
    });
    let topic_data = topic_data.collect();
    let (acks_wire, transactional_id) = (acks as i16, transactional_id.map(Into::into));
    let request =
        message!(ProduceRequest { transactional_id, acks: acks_wire, timeout_ms, topic_data });
    let sent: Vec<_> = batches.into_iter().map(|(key, ticket, _)| (key, ticket)).collect();
    if acks == Acks::None {
        let written = connection.send_without_reply(&request);
        return written.map(|written| alike(sent, written.map(|()| None))).boxed();
    }
    let from = connection.clone();
    let reading = move |reply: Result<ProduceResponse>| match reply {
        Ok(reply) => {
            from.throttle(reply.throttle_time_ms);
            read(from.address(), sent, &reply)
        }
        Err(error) => alike(sent, Err(error)),
    };
    connection.send_up_to(&request, PRODUCE_MAX).map(reading).boxed()
}

/// A broker answers in order, so any reply shows that it has read every record sent before.
pub(super) fn confirm(connection: &Connection) -> BoxFuture<'static, Result<()>> {
    let (reply, address) =
        (connection.send_at(&ApiVersionsRequest::default(), 0), connection.address().to_owned());
    let cause = "with acks=0, records sent before that may be lost".into();
    let explained = |error| match error {
        Error::Disconnected { .. } => Error::Disconnected { address, cause },
        other => other,
    };
    reply.map(|reply| reply.map(drop).map_err(explained)).boxed()
}

fn alike(sent: Vec<(Key, u64)>, result: Result<Option<Offset>>) -> Vec<Reply> {
    sent.into_iter().map(|(key, ticket)| (key, ticket, result.clone())).collect()
}

fn read(from: &str, sent: Vec<(Key, u64)>, reply: &ProduceResponse) -> Vec<Reply> {
    let mut listed = HashMap::new();
    for topic in &reply.responses {
        listed
            .extend(topic.partition_responses.iter().map(|p| ((topic.name.as_str(), p.index), p)));
    }
    let result = |(topic, index): &Key| {
        let subject = format_args!("{topic}:{index}");
        let found = listed.get(&(&**topic, index.to_wire()));
        let found = found.ok_or_else(|| left_out(from, subject))?;
        let of_record =
            found.record_errors.iter().find_map(|e| e.batch_index_error_message.as_deref());
        check(from, subject, found.error_code, of_record.or(found.error_message.as_deref()))?;
        Ok(Offset::from_wire(found.base_offset))
    };
    sent.iter().map(|(key, ticket)| (key.clone(), *ticket, result(key))).collect()
}
