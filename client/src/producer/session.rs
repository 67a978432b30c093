//! One epoch of a transactional id: what its coordinators are asked, and what they know.
//!
//! Invariant: a session that has failed stays failed, and a request that got no reply is
//! remembered. Either way the next transaction needs a new epoch, which no late request can join.
//!
//! Partitions and groups are added explicitly, on every broker. From Produce 12, EndTxn 5 and
//! TxnOffsetCommit 5 on, the version itself would ask for implicit adding and an epoch for each
//! transaction (KIP-890), so each request here has a ceiling.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use larch_protocol::wire::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use larch_protocol::wire::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use larch_protocol::wire::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, EndTxnRequest,
    InitProducerIdRequest, RequestResponsePair, TxnOffsetCommitRequest,
};
use larch_protocol::{ErrorCode, ProducerEpoch, ProducerId, message};
use parking_lot::Mutex;

use super::accumulator::Key;
use super::request::identity_in;
use super::sequencer::Identity;
use crate::coordinator::Coordinator;
use crate::error::{check, left_out};
use crate::group::{Membership, by_topic, ends_generation};
use crate::retry::wire_ms;
use crate::{Connection, Error, Offsets, Result};

pub(super) const PRODUCE_MAX: i16 = 11;
const INIT_PRODUCER_ID_MAX: i16 = 4;
/// For AddPartitionsToTxn, AddOffsetsToTxn, TxnOffsetCommit and EndTxn.
const TXN_REQUEST_MAX: i16 = 3;

#[derive(Debug)]
pub(super) struct Session {
    pub coordinator: Arc<Coordinator>,
    pub identity: Identity,
    failure: OnceLock<Error>,
    /// The partitions that the coordinator has in the open transaction.
    partitions: Mutex<BTreeSet<Key>>,
    /// Whether the coordinator may have a transaction open.
    begun: AtomicBool,
    /// How many requests to commit the open transaction may have been carried out.
    commits: AtomicUsize,
    unanswered: AtomicUsize,
}

/// Asks for the next epoch: after `current`, or else after whoever has the id, who is fenced.
pub(crate) async fn take_over(
    coordinator: &Coordinator,
    timeout: Duration,
    current: Option<Identity>,
) -> Result<Identity> {
    let request = &message!(InitProducerIdRequest {
        transactional_id: Some(coordinator.key.as_str().into()),
        transaction_timeout_ms: wire_ms(timeout),
        producer_id: ProducerId::option_to_wire(current.map(|it| it.0)),
        producer_epoch: ProducerEpoch::option_to_wire(current.map(|it| it.1)),
    });
    let asking = |connection: Connection| async move {
        let reply = connection.send_up_to(request, INIT_PRODUCER_ID_MAX).await?;
        coordinator.check(&connection, reply.error_code)?;
        identity_in(connection.address(), &reply)
    };
    coordinator.ask(asking).await.map_err(|error| in_words(error, &coordinator.key))
}

impl Session {
    pub fn new(coordinator: Arc<Coordinator>, identity: Identity) -> Session {
        let (failure, partitions, begun, commits, unanswered) = Default::default();
        Session { coordinator, identity, failure, partitions, begun, commits, unanswered }
    }

    /// The transactional id.
    pub fn id(&self) -> &str {
        &self.coordinator.key
    }

    /// Why the open transaction can only abort.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Dooms the open transaction, and returns the first cause of that.
    pub fn fail(&self, cause: Error) -> Error {
        self.failure.get_or_init(|| in_words(cause, self.id())).clone()
    }

    /// Whether batches may go to this partition.
    pub fn admits(&self, key: &Key) -> bool {
        self.failure().is_none() && self.partitions.lock().contains(key)
    }

    /// Whether a transaction can begin under this epoch.
    pub fn is_clean(&self) -> bool {
        self.failure().is_none()
            && !self.begun.load(Ordering::SeqCst)
            && self.unanswered.load(Ordering::SeqCst) == 0
    }

    pub fn may_have_committed(&self) -> bool {
        self.commits.load(Ordering::SeqCst) > 0
    }

    pub async fn add_partitions(&self, keys: &BTreeSet<Key>) -> Result<()> {
        let listed = Vec::from_iter(keys);
        let topics = listed.chunk_by(|a, b| a.0 == b.0).map(|same| {
            let partitions = same.iter().map(|(_, index)| index.to_wire()).collect();
            message!(AddPartitionsToTxnTopic { name: (*same[0].0).into(), partitions })
        });
        let request = &message!(AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: self.id().into(),
            v3_and_below_producer_id: self.identity.0.to_wire(),
            v3_and_below_producer_epoch: self.identity.1.to_wire(),
            v3_and_below_topics: topics.collect(),
        });
        let adding = |connection: Connection| async move {
            self.begun.store(true, Ordering::SeqCst);
            let reply = self.exchange(&connection, request).await?;
            self.check_added(connection.address(), keys.len(), &reply)
        };
        self.ask(&self.coordinator, adding).await?;
        self.partitions.lock().extend(keys.iter().cloned());
        Ok(())
    }

    /// Makes `offsets` of the group that `group` coordinates a part of the transaction.
    pub async fn add_offsets(
        &self,
        group: &Coordinator,
        by: &Membership,
        offsets: &Offsets,
    ) -> Result<()> {
        let request = &message!(AddOffsetsToTxnRequest {
            transactional_id: self.id().into(),
            producer_id: self.identity.0.to_wire(),
            producer_epoch: self.identity.1.to_wire(),
            group_id: group.key.as_str().into(),
        });
        let adding = |connection: Connection| async move {
            self.begun.store(true, Ordering::SeqCst);
            let code = self.exchange(&connection, request).await?.error_code;
            let subject = format_args!("{} and {}", self.coordinator.subject(), group.subject());
            check(connection.address(), subject, code, None)
        };
        self.ask(&self.coordinator, adding).await?;

        let topics = by_topic(offsets, |partition_index, committed_offset| {
            message!(TxnOffsetCommitRequestPartition { partition_index, committed_offset })
        });
        let topics = topics.map(|(name, partitions)| {
            message!(TxnOffsetCommitRequestTopic { name: name.into(), partitions })
        });
        let request = &message!(TxnOffsetCommitRequest {
            transactional_id: self.id().into(),
            producer_id: request.producer_id,
            producer_epoch: request.producer_epoch,
            group_id: request.group_id.clone(),
            generation_id_or_member_epoch: by.generation,
            member_id: by.member_id.as_str().into(),
            topics: topics.collect(),
        });
        let storing = |connection: Connection| async move {
            let reply = self.exchange(&connection, request).await?;
            let codes = reply.topics.iter().flat_map(|topic| {
                topic.partitions.iter().map(|it| (&*topic.name, it.partition_index, it.error_code))
            });
            group.check_stored(&connection, offsets.len(), codes)
        };
        self.ask(group, storing).await.map_err(|error| match ends_generation(&error) {
            true => Error::PartitionsLost { group: group.key.clone() },
            false => error,
        })
    }

    /// Commits or aborts the open transaction, if there is one.
    pub async fn end(&self, committed: bool) -> Result<()> {
        if !self.begun.load(Ordering::SeqCst) {
            return Ok(());
        }
        let request = &message!(EndTxnRequest {
            transactional_id: self.id().into(),
            producer_id: self.identity.0.to_wire(),
            producer_epoch: self.identity.1.to_wire(),
            committed,
        });
        let ending = |connection: Connection| async move {
            self.commits.fetch_add(committed.into(), Ordering::SeqCst);
            let code = ErrorCode(self.exchange(&connection, request).await?.error_code);
            if is_refusal(code) {
                self.commits.fetch_sub(committed.into(), Ordering::SeqCst);
            }
            match code {
                // No request to add something got through, so there is nothing to abort.
                ErrorCode::INVALID_TXN_STATE if !committed => Ok(()),
                code => self.coordinator.check(&connection, code.0),
            }
        };
        self.ask(&self.coordinator, ending).await?;
        self.partitions.lock().clear();
        self.begun.store(false, Ordering::SeqCst);
        self.commits.store(0, Ordering::SeqCst);
        Ok(())
    }

    async fn ask<F: Future<Output = Result<()>>>(
        &self,
        whom: &Coordinator,
        call: impl Fn(Connection) -> F,
    ) -> Result<()> {
        whom.ask(call).await.map_err(|error| in_words(error, self.id()))
    }

    async fn exchange<R: RequestResponsePair + Sync>(
        &self,
        connection: &Connection,
        request: &R,
    ) -> Result<R::Response> {
        self.unanswered.fetch_add(1, Ordering::SeqCst);
        let reply = connection.send_up_to(request, TXN_REQUEST_MAX).await?;
        self.unanswered.fetch_sub(1, Ordering::SeqCst);
        Ok(reply)
    }

    fn check_added(
        &self,
        from: &str,
        count: usize,
        reply: &AddPartitionsToTxnResponse,
    ) -> Result<()> {
        let mut results = Vec::new();
        for topic in &reply.results_by_topic_v3_and_below {
            let each = topic.results_by_partition.iter();
            results
                .extend(each.map(|it| (&topic.name, it.partition_index, it.partition_error_code)));
        }
        // The partition that is to blame comes first.
        results.sort_by_key(|&(.., code)| code == ErrorCode::OPERATION_NOT_ATTEMPTED.0);
        let whose = self.coordinator.subject();
        for &(name, index, code) in &results {
            check(from, format_args!("{name}:{index} with {whose}"), code, None)?;
        }
        if results.len() < count { Err(left_out(from, "a partition")) } else { Ok(()) }
    }
}

/// Whether an EndTxn with this answer has had no effect. Even "not the coordinator" can follow the
/// write of the decision.
fn is_refusal(code: ErrorCode) -> bool {
    match code {
        ErrorCode::NONE | ErrorCode::UNKNOWN_SERVER_ERROR => false,
        ErrorCode::CONCURRENT_TRANSACTIONS | ErrorCode::COORDINATOR_LOAD_IN_PROGRESS => true,
        code => !code.is_retriable(),
    }
}

/// Leaders and coordinators have three ways to say that the id has gone on to another epoch.
fn in_words(error: Error, id: &str) -> Error {
    match error.code() {
        Some(
            ErrorCode::PRODUCER_FENCED
            | ErrorCode::INVALID_PRODUCER_EPOCH
            | ErrorCode::INVALID_PRODUCER_ID_MAPPING,
        ) => Error::Fenced { id: id.to_owned() },
        _ => error,
    }
}
