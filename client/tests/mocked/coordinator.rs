//! The mock cluster's transaction and group coordinator, which follows the partition's leader.

use std::collections::VecDeque;

use bytes::Bytes;
use larch_protocol::wire::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use larch_protocol::wire::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use larch_protocol::wire::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse, InitProducerIdRequest,
    InitProducerIdResponse, KafkaRequest, TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};
use larch_protocol::{ErrorCode, message};

use crate::cluster::Fault;
use crate::socket::Request;

/// What a request asks of the coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Init,
    AddPartition,
    AddGroup,
    Offsets,
    Commit,
    Abort,
}

#[derive(Default)]
pub struct Coordinator {
    /// Each befalls the next request of its kind, once those before it have.
    pub faults: VecDeque<(Step, Fault)>,
    pub epoch: i16,
    /// What has been carried out, with the epoch that it left. A repeat is not listed again.
    pub done: Vec<(Step, i16)>,
}

impl Step {
    /// What `request` asks for and under which epoch, if it is about a transaction.
    pub fn of(request: &Request) -> Option<(Step, i16)> {
        fn read<R: KafkaRequest>(request: &Request, newest: i16) -> Option<R> {
            (request.head.api_key == R::API_KEY.value()).then(|| {
                assert!(request.head.version <= newest, "{} asks for KIP-890", R::NAME);
                request.decode()
            })
        }
        if let Some(it) = read::<InitProducerIdRequest>(request, 5) {
            it.transactional_id.map(|_| (Step::Init, it.producer_epoch))
        } else if let Some(it) = read::<AddPartitionsToTxnRequest>(request, 3) {
            Some((Step::AddPartition, it.v3_and_below_producer_epoch))
        } else if let Some(it) = read::<AddOffsetsToTxnRequest>(request, 4) {
            Some((Step::AddGroup, it.producer_epoch))
        } else if let Some(it) = read::<TxnOffsetCommitRequest>(request, 4) {
            Some((Step::Offsets, it.producer_epoch))
        } else {
            let it = read::<EndTxnRequest>(request, 4)?;
            Some((if it.committed { Step::Commit } else { Step::Abort }, it.producer_epoch))
        }
    }

    pub fn reply(self, request: &Request, code: ErrorCode, producer_epoch: i16) -> Bytes {
        let (error_code, name) = (code.0, "t".into());
        match self {
            Step::Init => request.reply(&message!(InitProducerIdResponse {
                error_code,
                producer_id: 7,
                producer_epoch
            })),
            Step::AddPartition => {
                let result = message!(AddPartitionsToTxnPartitionResult {
                    partition_error_code: error_code
                });
                let results_by_partition = vec![result];
                let topic = message!(AddPartitionsToTxnTopicResult { name, results_by_partition });
                let results_by_topic_v3_and_below = vec![topic];
                request
                    .reply(&message!(AddPartitionsToTxnResponse { results_by_topic_v3_and_below }))
            }
            Step::AddGroup => request.reply(&message!(AddOffsetsToTxnResponse { error_code })),
            Step::Offsets => {
                let partitions = vec![message!(TxnOffsetCommitResponsePartition { error_code })];
                let topics = vec![message!(TxnOffsetCommitResponseTopic { name, partitions })];
                request.reply(&message!(TxnOffsetCommitResponse { topics }))
            }
            Step::Commit | Step::Abort => request.reply(&message!(EndTxnResponse { error_code })),
        }
    }
}

impl Coordinator {
    pub fn fault(&mut self, step: Step) -> Fault {
        self.faults.pop_front_if(|it| it.0 == step).map_or(Fault::None, |it| it.1)
    }

    /// Whether the partition is in an open transaction of this epoch.
    pub fn admits(&self, epoch: i16) -> bool {
        self.open().any(|it| *it == (Step::AddPartition, epoch))
    }

    pub fn carry_out(&mut self, step: Step, epoch: i16) -> ErrorCode {
        let last = self.done.last().copied();
        match step {
            Step::Init if epoch >= 0 && last == Some((Step::Init, epoch + 1)) => {
                return ErrorCode::NONE;
            }
            Step::Init if epoch < 0 || epoch == self.epoch => self.epoch += 1,
            _ if epoch != self.epoch => return ErrorCode::PRODUCER_FENCED,
            _ if last == Some((step, epoch)) => return ErrorCode::NONE,
            Step::Commit | Step::Abort | Step::Offsets if self.open().next().is_none() => {
                return ErrorCode::INVALID_TXN_STATE;
            }
            _ => {}
        }
        self.done.push((step, self.epoch));
        ErrorCode::NONE
    }

    fn open(&self) -> impl Iterator<Item = &(Step, i16)> {
        let ends = |step| matches!(step, Step::Init | Step::Commit | Step::Abort);
        self.done.iter().rev().take_while(move |it| !ends(it.0))
    }
}
