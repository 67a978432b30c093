//! The checks of the requests of transactions, and about them.

use larch_coordinator::groups::Refusable;
use larch_protocol::acl::Operation::{
    Alter, ClusterAction, Describe, IdempotentWrite, Read, Write,
};
use larch_protocol::acl::ResourceType::{Group, Topic, TransactionalId};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};

use super::{Rights, Ruling};
use crate::api::producers::{described, marked};
use crate::api::transactions::{added, no_producer_id};
use crate::api::vouching::{as_plain, as_transactional};

const DENIED: ErrorCode = ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED;
const TOPIC_DENIED: ErrorCode = ErrorCode::TOPIC_AUTHORIZATION_FAILED;

pub fn init_producer_id(
    rights: &Rights,
    request: &mut InitProducerIdRequest,
    _version: i16,
) -> Ruling<InitProducerIdResponse> {
    if let Some(id) = &request.transactional_id {
        let is_allowed = rights.require(Write, TransactionalId, id);
        return Ruling::allow_if(is_allowed, || no_producer_id(DENIED));
    }
    // Clients are idempotent by default, so whoever may write needs no more than that (KIP-679).
    let (principal, address) = (rights.caller.principal.as_str(), rights.caller.address);
    let is_allowed = rights.image.security().allows_any(principal, address, Write, Topic)
        || rights.require_on_cluster(IdempotentWrite);
    Ruling::allow_if(is_allowed, || no_producer_id(ErrorCode::CLUSTER_AUTHORIZATION_FAILED))
}

pub fn add_partitions(
    rights: &Rights,
    request: &mut AddPartitionsToTxnRequest,
    _version: i16,
) -> Ruling<AddPartitionsToTxnResponse> {
    if !rights.require(Write, TransactionalId, &request.v3_and_below_transactional_id) {
        return Ruling::Refuse(added(request, |_, _| DENIED));
    }
    let mut topics = request.v3_and_below_topics.iter();
    Ruling::allow_if(topics.all(|it| rights.require(Write, Topic, &it.name)), || {
        added(request, |name, _| match rights.has(Write, Topic, name) {
            true => ErrorCode::OPERATION_NOT_ATTEMPTED,
            false => TOPIC_DENIED,
        })
    })
}

/// Why offsets may not be part of a transaction, if they may not.
fn offsets_denial(rights: &Rights, id: &str, group: &str) -> Option<ErrorCode> {
    if !rights.require(Write, TransactionalId, id) {
        return Some(DENIED);
    }
    (!rights.require(Read, Group, group)).then_some(ErrorCode::GROUP_AUTHORIZATION_FAILED)
}

pub fn add_offsets(
    rights: &Rights,
    request: &mut AddOffsetsToTxnRequest,
    _version: i16,
) -> Ruling<AddOffsetsToTxnResponse> {
    let refuse =
        |it: ErrorCode| Ruling::Refuse(message!(AddOffsetsToTxnResponse { error_code: it.0 }));
    offsets_denial(rights, &request.transactional_id, &request.group_id)
        .map_or(Ruling::Allow, refuse)
}

pub fn commit_offsets(
    rights: &Rights,
    request: &mut TxnOffsetCommitRequest,
    _version: i16,
) -> Ruling<TxnOffsetCommitResponse> {
    let refuse = |request: &_, code| as_transactional(as_plain(request).refusal(code));
    if let Some(code) = offsets_denial(rights, &request.transactional_id, &request.group_id) {
        return Ruling::Refuse(refuse(request, code));
    }
    let topics = rights.withhold(Read, Topic, &mut request.topics, |it| &it.name).collect();
    let refused = refuse(&message!(TxnOffsetCommitRequest { topics }), TOPIC_DENIED);
    Ruling::adding(refused.topics, |it| &mut it.topics)
}

pub fn end(rights: &Rights, request: &mut EndTxnRequest, _: i16) -> Ruling<EndTxnResponse> {
    let is_allowed = rights.require(Write, TransactionalId, &request.transactional_id);
    Ruling::allow_if(is_allowed, || message!(EndTxnResponse { error_code: DENIED.0 }))
}

pub fn write_markers(
    rights: &Rights,
    request: &mut WriteTxnMarkersRequest,
    _version: i16,
) -> Ruling<WriteTxnMarkersResponse> {
    let is_allowed = rights.has_on_cluster(ClusterAction) || rights.require_on_cluster(Alter);
    Ruling::allow_if(is_allowed, || marked(request, ErrorCode::CLUSTER_AUTHORIZATION_FAILED))
}

pub fn describe_producers(
    rights: &Rights,
    request: &mut DescribeProducersRequest,
    _version: i16,
) -> Ruling<DescribeProducersResponse> {
    use describe_producers_response::TopicResponse;
    let answers = rights.withhold(Read, Topic, &mut request.topics, |it| &it.name).map(|topic| {
        let each =
            topic.partition_indexes.iter().map(|&it| described(it, Err(TOPIC_DENIED.into())));
        message!(TopicResponse { partitions: each.collect(), name: topic.name })
    });
    Ruling::adding(answers, |it| &mut it.topics)
}

pub fn describe(
    rights: &Rights,
    request: &mut DescribeTransactionsRequest,
    _version: i16,
) -> Ruling<DescribeTransactionsResponse> {
    use describe_transactions_response::TransactionState;
    let denied =
        rights.withhold(Describe, TransactionalId, &mut request.transactional_ids, |id| id);
    Ruling::amend(|rights, response: &mut DescribeTransactionsResponse| {
        for state in &mut response.transaction_states {
            state.topics.retain(|it| rights.may_describe(&it.topic));
        }
        let refuse = |transactional_id| {
            message!(TransactionState { transactional_id, error_code: DENIED.0 })
        };
        response.transaction_states.extend(denied.map(refuse));
    })
}

pub fn list(
    _: &Rights,
    _: &mut ListTransactionsRequest,
    _: i16,
) -> Ruling<ListTransactionsResponse> {
    Ruling::amend(|rights, response: &mut ListTransactionsResponse| {
        let states = &mut response.transaction_states;
        states.retain(|it| rights.has(Describe, TransactionalId, &it.transactional_id));
    })
}
