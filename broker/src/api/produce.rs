//! Produce.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use larch_protocol::frame::RequestHead;
use larch_protocol::versions::Api;
use larch_protocol::wire::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use larch_protocol::wire::{ProduceRequest, ProduceResponse, StrBytes};
use larch_protocol::{ErrorCode, frame, message};
use tokio::time::{Instant, timeout_at};

use super::admission::admit;
use super::vouching::{Batch, vouch};
use super::{Answer, Client, Reply, decode, encode, malformed};
use crate::net::Frame;
use crate::replica::{Refusal, Written};
use crate::waiting::at_once;

/// How many partitions one request may name, and what each costs until it has been answered.
const ENTRIES_MAX: usize = 65_536;
const ENTRY_BYTES: usize = 512;
/// How many bad records one reply names.
const NAMED_MAX: usize = 1000;
const ACKS_NONE: i16 = 0;
const ACKS_ALL: i16 = -1;
/// Kafka never times a local write out, so a client may send a timeout that no sync could meet.
const TIMEOUT_MIN: Duration = Duration::from_secs(1);

/// What the entries of a Produce cost besides its frame; nothing for any other request. An error
/// says why the connection must close.
pub fn entry_bytes(frame: &Frame) -> Result<usize, String> {
    if frame.api != Api::Produce || !frame.api.serves(frame.head.version) {
        return Ok(0);
    }
    match frame::count_produce_entries(frame.bytes.clone(), frame.head.version) {
        Ok(entries @ ..=ENTRIES_MAX) => Ok(entries * ENTRY_BYTES),
        Ok(_) => Err(format!("a Produce names more than {ENTRIES_MAX} partitions")),
        Err(cause) => Err(malformed(frame, cause)),
    }
}

/// Checks and queues every batch before it returns, so that batches reach each log in the order
/// they were sent. An error says why the connection must close.
pub async fn produce(client: &Client, frame: Frame) -> Result<Answer, String> {
    let (broker, head, version) = (&client.broker, frame.head, frame.head.version);
    let throttle_time_ms = frame.meter.charge(frame.bytes.len());
    let request = decode::<ProduceRequest>(frame)?;
    let acks = request.acks();
    let finish = move |response: ProduceResponse| reply(head, acks, throttle_time_ms, response);
    let (request, amendment) = match request.check(client) {
        Ok(allowed) => allowed,
        Err(refusal) => return Ok(Box::pin(async move { finish(refusal) })),
    };

    let image = broker.image();
    let timeout = Duration::from_millis(request.timeout_ms.max(0) as u64).max(TIMEOUT_MIN);
    let deadline = Instant::now() + timeout;
    let queue = |batch: Batch| batch.map(|(replica, batch)| replica.append(batch));
    let (mut responses, mut queued) = (Vec::with_capacity(request.topic_data.len()), Vec::new());
    // The first transactional batch waits for its coordinator's word, and so do all after it.
    let (mut held, mut receipts) = (Vec::new(), Vec::new());
    for topic in request.topic_data {
        let mut partition_responses = Vec::with_capacity(topic.partition_data.len());
        for data in topic.partition_data {
            let index = data.index;
            partition_responses.push(message!(PartitionProduceResponse { index }));
            let batch = match acks {
                -1..=1 => admit(client, &image, &topic.name, data, version, acks == ACKS_ALL).await,
                _ => Err(ErrorCode::INVALID_REQUIRED_ACKS.into()),
            };
            let transactional = batch.as_ref().ok().map(|it| it.1.header());
            let transactional = transactional.filter(|header| header.is_transactional());
            if let Some(header) = transactional {
                let receipt = client.sequences.lock().receipt(&topic.name, index, header);
                receipts.extend(receipt.map(|it| (queued.len() + held.len(), it)));
            }
            match transactional.is_some() || !held.is_empty() {
                true => held.push(batch),
                false => queued.push(queue(batch)),
            }
        }
        // A copy, since the decoded name would keep the whole frame in memory until the reply.
        let name = StrBytes::from(topic.name.as_str());
        responses.push(message!(TopicProduceResponse { name, partition_responses }));
    }
    if !held.is_empty() {
        // Boxed, so that every other Produce has a small future.
        let id = request.transactional_id.as_deref();
        Box::pin(vouch(broker, id, version, deadline, &mut held)).await;
        queued.extend(held.into_iter().map(queue));
    }

    Ok(Box::pin(async move {
        // Older versions cannot name records.
        let mut named = if version < 8 { NAMED_MAX } else { 0 };
        let (mut queued, mut receipts) =
            (queued.into_iter().enumerate(), receipts.into_iter().peekable());
        for topic in &mut responses {
            for (response, (at, written)) in topic.partition_responses.iter_mut().zip(&mut queued) {
                let outcome = acknowledged(written, acks, deadline).await;
                if let Some((_, receipt)) = receipts.next_if(|&(of, _)| of == at) {
                    receipt.store(outcome.is_ok(), SeqCst);
                }
                *response = respond(response.index, outcome, version, &mut named);
            }
        }
        finish(amendment.apply(message!(ProduceResponse { responses })))
    }))
}

fn reply(head: RequestHead, acks: i16, throttle_ms: i32, mut response: ProduceResponse) -> Reply {
    if acks != ACKS_NONE {
        response.throttle_time_ms = throttle_ms;
        return encode(head, &response);
    }
    let partitions = response.responses.iter().flat_map(|topic| &topic.partition_responses);
    match partitions.map(|it| ErrorCode(it.error_code)).find(|code| code.is_error()) {
        Some(code) => Reply::Close(format!("a Produce with acks=0 failed: {code}")),
        None => Reply::Nothing,
    }
}

async fn acknowledged(
    written: Result<impl Future<Output = Result<Written, Refusal>>, Refusal>,
    acks: i16,
    deadline: Instant,
) -> Result<Written, Refusal> {
    let mut wait = pin!(async {
        let written = written?.await?;
        if acks == ACKS_ALL {
            written.committed().await?;
        }
        Ok(written)
    });
    match at_once(&mut wait).await {
        Some(outcome) => outcome,
        None => timeout_at(deadline, wait).await.map_err(|_| ErrorCode::REQUEST_TIMED_OUT)?,
    }
}

fn respond(
    index: i32,
    outcome: Result<Written, Refusal>,
    version: i16,
    named: &mut usize,
) -> PartitionProduceResponse {
    match outcome {
        Ok(Written { replica, appended, .. }) => message!(PartitionProduceResponse {
            index,
            base_offset: appended.base.to_wire(),
            log_append_time_ms: appended.append_time_ms.unwrap_or(-1),
            log_start_offset: replica.log.positions().start.to_wire(),
        }),
        Err(Refusal { code, message, records }) => message!(PartitionProduceResponse {
            index,
            error_code: match code {
                // Clients this old do not know the code, and would not retry.
                ErrorCode::KAFKA_STORAGE_ERROR if version < 4 =>
                    ErrorCode::NOT_LEADER_OR_FOLLOWER.0,
                code => code.0,
            },
            base_offset: -1,
            record_errors: name_records(records, message.as_deref(), named),
            error_message: message.map(Into::into),
        }),
    }
}

fn name_records(
    mut records: Vec<u32>,
    why: Option<&str>,
    named: &mut usize,
) -> Vec<BatchIndexAndErrorMessage> {
    records.truncate(NAMED_MAX - *named);
    *named += records.len();
    let name = |index: u32| {
        message!(BatchIndexAndErrorMessage {
            batch_index: index as i32,
            batch_index_error_message: why.map(Into::into)
        })
    };
    records.into_iter().map(name).collect()
}
