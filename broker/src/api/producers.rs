//! Producers as a partition sees them: DescribeProducers, and an operator's WriteTxnMarkers.

use std::collections::HashSet;
use std::sync::Arc;

use larch_protocol::wire::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use larch_protocol::wire::write_txn_markers_request::WritableTxnMarker;
use larch_protocol::wire::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, Offset, TxnSerial, message};
use tokio::time::{Instant, timeout_at};

use super::Client;
use super::transactions::producer;
use crate::broker::{Broker, CONTROLLER_PATIENCE};
use crate::replica::{self, Refusal};
use crate::transactions::abort_open;

/// One reply names no more producers than this, beyond the partition that reaches it.
const PRODUCERS_MAX: usize = 200_000;

/// A partition that is named again is left out.
pub async fn describe(
    client: Arc<Client>,
    request: DescribeProducersRequest,
    _version: i16,
) -> DescribeProducersResponse {
    let (mut topics, mut seen, mut named) = (Vec::new(), HashSet::new(), 0);
    for asked in request.topics {
        let mut partitions = Vec::new();
        for &index in &asked.partition_indexes {
            if !seen.insert((asked.name.clone(), index)) {
                continue;
            }
            let found = match named < PRODUCERS_MAX {
                true => producers(&client.broker, &asked.name, index).await,
                false => Err(Refusal::new(ErrorCode::INVALID_REQUEST, "ask for fewer partitions")),
            };
            named += found.as_ref().map_or(0, Vec::len);
            partitions.push(described(index, found));
        }
        topics.push(message!(TopicResponse { name: asked.name, partitions }));
    }
    message!(DescribeProducersResponse { topics })
}

pub(super) fn described(
    partition_index: i32,
    found: Result<Vec<ProducerState>, Refusal>,
) -> PartitionResponse {
    match found {
        Ok(active_producers) => {
            message!(PartitionResponse { partition_index, active_producers, error_message: None })
        }
        Err(Refusal { code, message, .. }) => {
            let (error_code, error_message) = (code.0, message.map(Into::into));
            message!(PartitionResponse { partition_index, error_code, error_message })
        }
    }
}

/// Any replica that is in sync answers, so that an operator can compare them.
async fn producers(
    broker: &Broker,
    topic: &str,
    index: i32,
) -> Result<Vec<ProducerState>, Refusal> {
    let replica = replica::in_sync(broker, &broker.image(), topic, index, None)?;
    let log = replica.log.clone();
    let states = replica.dir.read(move || log.producers()).await?.into_iter().map(|it| {
        message!(ProducerState {
            producer_id: it.id.to_wire(),
            producer_epoch: it.epoch.to_wire().into(),
            last_sequence: it.last_sequence,
            last_timestamp: it.last_timestamp,
            coordinator_epoch: TxnSerial::option_to_wire(it.last_serial),
            current_txn_start_offset: Offset::option_to_wire(it.open_since),
        })
    });
    Ok(states.collect())
}

/// Coordinators do not use this request, so it serves only to abort by hand.
pub async fn write_markers(
    client: Arc<Client>,
    request: WriteTxnMarkersRequest,
    _version: i16,
) -> WriteTxnMarkersResponse {
    let (mut response, deadline) =
        (marked(&request, ErrorCode::NONE), Instant::now() + CONTROLLER_PATIENCE);
    for (marker, result) in request.markers.iter().zip(&mut response.markers) {
        for topic in &mut result.topics {
            for it in &mut topic.partitions {
                let aborted = abort(&client.broker, marker, &topic.name, it.partition_index);
                let aborted = timeout_at(deadline, aborted).await;
                if let Err(code) = aborted.unwrap_or(Err(ErrorCode::REQUEST_TIMED_OUT)) {
                    it.error_code = code.0;
                }
            }
        }
    }
    response
}

/// Answers every partition with `code`.
pub(super) fn marked(request: &WriteTxnMarkersRequest, code: ErrorCode) -> WriteTxnMarkersResponse {
    let markers = request.markers.iter().map(|marker| {
        let topics = marker.topics.iter().map(|topic| {
            let each = topic.partition_indexes.iter().map(|&partition_index| {
                message!(WritableTxnMarkerPartitionResult { partition_index, error_code: code.0 })
            });
            let (name, partitions) = (topic.name.clone(), each.collect());
            message!(WritableTxnMarkerTopicResult { name, partitions })
        });
        let (producer_id, topics) = (marker.producer_id, topics.collect());
        message!(WritableTxnMarkerResult { producer_id, topics })
    });
    message!(WriteTxnMarkersResponse { markers: markers.collect() })
}

async fn abort(
    broker: &Broker,
    marker: &WritableTxnMarker,
    topic: &str,
    index: i32,
) -> Result<(), ErrorCode> {
    let replica = replica::leading(broker, &broker.image(), topic, index, None)?;
    let sender = producer((marker.producer_id, marker.producer_epoch))?;
    match replica.log.open_transaction(sender.id) {
        _ if marker.transaction_result => Err(ErrorCode::INVALID_REQUEST),
        None => Ok(()),
        Some(open) if sender.epoch < open.epoch => Err(ErrorCode::INVALID_PRODUCER_EPOCH),
        Some(open) => abort_open(broker, replica, open).await.map_err(|it| it.code),
    }
}
