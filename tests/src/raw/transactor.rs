//! A transactional producer whose every request a test can see, keep and send late. It repeats
//! only what fails with a retriable error.

use std::collections::{BTreeSet, HashMap};

use larch_protocol::batch::{BatchBuilder, Marker, ProducerStamp, batches};
use larch_protocol::compression::Codec;
use larch_protocol::wire::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, ProducerEpoch, ProducerId, message, now_ms};

use super::{Connection, records_in, request};
use crate::{Broker, wait_for_ok, wait_until};

/// FindCoordinator's kinds of key.
pub const GROUP_KEY: i8 = 0;
#[allow(missing_docs)]
pub const TRANSACTION_KEY: i8 = 1;

/// Which half of KIP-890 a producer meets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// It adds its partitions itself, and keeps its epoch.
    Old,
    /// `transaction.version` 2.
    New,
}

impl Style {
    #[allow(missing_docs)]
    pub const BOTH: [Style; 2] = [Style::Old, Style::New];

    fn version(self, old: i16, new: i16) -> i16 {
        if self == Style::Old { old } else { new }
    }
}

/// One instance of a producer. A clone stays behind in its epoch.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Transactor {
    pub id: StrBytes,
    pub style: Style,
    pub producer_id: i64,
    pub producer_epoch: i16,
    sequences: HashMap<(String, i32), i32>,
}

/// Requests, for a test to send as they are or to change first.
#[allow(missing_docs)]
impl Transactor {
    pub fn add_request(&self, topic: &str, partitions: &[i32]) -> AddPartitionsToTxnRequest {
        use add_partitions_to_txn_request::AddPartitionsToTxnTopic;
        let (name, partitions) = (topic.into(), partitions.into());
        message!(AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: self.id.clone(),
            v3_and_below_producer_id: self.producer_id,
            v3_and_below_producer_epoch: self.producer_epoch,
            v3_and_below_topics: vec![message!(AddPartitionsToTxnTopic { name, partitions })],
        })
    }

    /// A value with `=` in it has a key before that.
    pub fn produce_request(&self, topic: &str, partition: i32, values: &[&str]) -> ProduceRequest {
        let mut builder = BatchBuilder::new();
        for value in values {
            let key = value.split_once('=').map(|(key, _)| key.as_bytes());
            builder.push(now_ms(), key, Some(value.as_bytes()), &[]);
        }
        let stamp = ProducerStamp {
            id: ProducerId(self.producer_id as u64),
            epoch: ProducerEpoch(self.producer_epoch as u16),
            base_sequence: self.sequences.get(&(topic.into(), partition)).copied().unwrap_or(0),
        };
        let batch = builder.build_transactional(Codec::None, stamp);
        let mut request = request::produce(topic, [(partition, batch)]);
        request.transactional_id = Some(self.id.clone());
        request
    }

    pub fn add_offsets_request(&self, group: &str) -> AddOffsetsToTxnRequest {
        let Transactor { id: transactional_id, producer_id, producer_epoch, .. } = self.clone();
        let group_id = group.into();
        message!(AddOffsetsToTxnRequest { transactional_id, producer_id, producer_epoch, group_id })
    }

    /// For partition 0 of `topic`, from no member.
    pub fn commit_request(&self, group: &str, topic: &str, offset: i64) -> TxnOffsetCommitRequest {
        let Transactor { id: transactional_id, producer_id, producer_epoch, .. } = self.clone();
        let partitions =
            vec![message!(TxnOffsetCommitRequestPartition { committed_offset: offset })];
        message!(TxnOffsetCommitRequest {
            transactional_id,
            producer_id,
            producer_epoch,
            group_id: group.into(),
            topics: vec![message!(TxnOffsetCommitRequestTopic { name: topic.into(), partitions })],
        })
    }

    pub fn end_request(&self, committed: bool) -> EndTxnRequest {
        let Transactor { id: transactional_id, producer_id, producer_epoch, .. } = self.clone();
        message!(EndTxnRequest { transactional_id, producer_id, producer_epoch, committed })
    }

    pub fn init_request(id: &str, transaction_timeout_ms: i32) -> InitProducerIdRequest {
        message!(InitProducerIdRequest {
            transactional_id: Some(id.into()),
            transaction_timeout_ms
        })
    }

    /// An operator's abort in partition 0 of `topic`.
    pub fn abort_request(&self, topic: &str, coordinator_epoch: i32) -> WriteTxnMarkersRequest {
        use write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
        let Transactor { producer_id, producer_epoch, .. } = *self;
        let (name, partition_indexes) = (topic.into(), vec![0]);
        let topics = vec![message!(WritableTxnMarkerTopic { name, partition_indexes })];
        let marker =
            message!(WritableTxnMarker { producer_id, producer_epoch, topics, coordinator_epoch });
        message!(WriteTxnMarkersRequest { markers: vec![marker] })
    }
}

impl Transactor {
    /// Takes over an id, with a timeout that no test reaches.
    #[track_caller]
    pub fn start(broker: &dyn Broker, id: &str, style: Style) -> Transactor {
        Transactor::init(broker, &Transactor::init_request(id, 600_000), style, 4).unwrap()
    }

    /// Sends an InitProducerId.
    #[track_caller]
    pub fn init(
        broker: &dyn Broker,
        request: &InitProducerIdRequest,
        style: Style,
        version: i16,
    ) -> Result<Transactor, ErrorCode> {
        let id = request.transactional_id.clone().expect("the request has a transactional id");
        let reply =
            coordinated(broker, TRANSACTION_KEY, &id, request, version, |it| it.error_code)?;
        let InitProducerIdResponse { producer_id, producer_epoch, .. } = reply;
        Ok(Transactor { id, style, producer_id, producer_epoch, sequences: HashMap::new() })
    }

    /// Sends a request to its id's coordinator.
    #[track_caller]
    pub fn call<R: RequestResponsePair>(
        &self,
        broker: &dyn Broker,
        request: &R,
        version: i16,
        code: fn(&R::Response) -> i16,
    ) -> Result<R::Response, ErrorCode> {
        coordinated(broker, TRANSACTION_KEY, &self.id, request, version, code)
    }

    /// Adds a partition to its transaction.
    #[track_caller]
    pub fn add(
        &self,
        broker: &dyn Broker,
        topic: &str,
        index: i32,
        version: i16,
    ) -> Result<(), ErrorCode> {
        let request = self.add_request(topic, &[index]);
        self.call(broker, &request, version, |it| added(it)[0].0).map(drop)
    }

    /// Writes a batch in its transaction, and gives its first offset.
    #[track_caller]
    pub fn write(
        &mut self,
        broker: &dyn Broker,
        topic: &str,
        partition: i32,
        values: &[&str],
    ) -> Result<i64, ErrorCode> {
        if self.style == Style::Old {
            self.add(broker, topic, partition, 3)?;
        }
        let first = self.send(broker, &self.produce_request(topic, partition, values))?;
        *self.sequences.entry((topic.into(), partition)).or_default() += values.len() as i32;
        Ok(first)
    }

    /// Sends a Produce for one partition to its leader.
    #[track_caller]
    pub fn send(&self, broker: &dyn Broker, request: &ProduceRequest) -> Result<i64, ErrorCode> {
        let topic = &request.topic_data[0];
        let leader = || Ok(broker.connect_to_leader(&topic.name, topic.partition_data[0].index));
        let code = |it: &ProduceResponse| it.responses[0].partition_responses[0].error_code;
        let reply = insist(leader, request, self.style.version(9, 12), code)?;
        Ok(reply.responses[0].partition_responses[0].base_offset)
    }

    /// Commits a group's offset for partition 0 of `topic`, in its transaction.
    #[track_caller]
    pub fn commit_offset(
        &self,
        broker: &dyn Broker,
        group: &str,
        topic: &str,
        offset: i64,
    ) -> Result<(), ErrorCode> {
        if self.style == Style::Old {
            self.call(broker, &self.add_offsets_request(group), 3, |it| it.error_code)?;
        }
        send_offsets(broker, &self.commit_request(group, topic, offset), self.style.version(3, 5))
    }

    /// Commits or aborts.
    #[track_caller]
    pub fn end(&mut self, broker: &dyn Broker, commits: bool) -> Result<(), ErrorCode> {
        let (request, version) = (self.end_request(commits), self.style.version(3, 5));
        let reply = self.call(broker, &request, version, |it| it.error_code)?;
        if self.style == Style::New {
            (self.producer_id, self.producer_epoch) = (reply.producer_id, reply.producer_epoch);
            self.sequences.clear();
        }
        Ok(())
    }

    /// What its coordinator says of its id.
    #[track_caller]
    pub fn describe(
        &self,
        broker: &dyn Broker,
    ) -> describe_transactions_response::TransactionState {
        let request =
            message!(DescribeTransactionsRequest { transactional_ids: vec![self.id.clone()] });
        let reply = self.call(broker, &request, 0, |it| it.transaction_states[0].error_code);
        reply.unwrap().transaction_states.remove(0)
    }

    /// Waits until its id is in a state, by Kafka's name.
    #[track_caller]
    pub fn wait_state(&self, broker: &dyn Broker, state: &str) {
        let what = format!("{} to be in {state}", self.id);
        wait_until(&what, || &*self.describe(broker).transaction_state == state);
    }

    /// Ends its transaction, and waits until every partition has the marker.
    #[track_caller]
    pub fn finish(&mut self, broker: &dyn Broker, commits: bool) {
        self.end(broker, commits).unwrap();
        self.wait_state(broker, if commits { "CompleteCommit" } else { "CompleteAbort" });
    }
}

/// The codes in the reply to an AddPartitionsToTxn for one topic, by partition.
pub fn added(reply: &AddPartitionsToTxnResponse) -> Vec<ErrorCode> {
    let mut results = reply.results_by_topic_v3_and_below[0].results_by_partition.clone();
    results.sort_by_key(|it| it.partition_index);
    results.iter().map(|it| ErrorCode(it.partition_error_code)).collect()
}

/// Sends a TxnOffsetCommit for one partition to its group's coordinator.
#[track_caller]
pub fn send_offsets(
    broker: &dyn Broker,
    request: &TxnOffsetCommitRequest,
    version: i16,
) -> Result<(), ErrorCode> {
    let code = |it: &TxnOffsetCommitResponse| it.topics[0].partitions[0].error_code;
    coordinated(broker, GROUP_KEY, &request.group_id, request, version, code).map(drop)
}

/// Asks for a group's offset for partition 0 of `topic`, in versions before 8.
pub fn offset_request(group: &str, topic: &str, require_stable: bool) -> OffsetFetchRequest {
    use offset_fetch_request::OffsetFetchRequestTopic;
    let topic =
        message!(OffsetFetchRequestTopic { name: topic.into(), partition_indexes: vec![0] });
    let (group_id, topics) = (group.into(), Some(vec![topic]));
    message!(OffsetFetchRequest { group_id, topics, require_stable })
}

/// A group's offset for partition 0 of `topic`, or -1. UNSTABLE_OFFSET_COMMIT is not retried.
#[track_caller]
pub fn offset_of(
    broker: &dyn Broker,
    group: &str,
    topic: &str,
    require_stable: bool,
) -> Result<i64, ErrorCode> {
    let request = offset_request(group, topic, require_stable);
    let reply = coordinated(broker, GROUP_KEY, group, &request, 7, |it| it.error_code)?;
    let found = &reply.topics[0].partitions[0];
    if found.error_code == 0 {
        Ok(found.committed_offset)
    } else {
        Err(ErrorCode(found.error_code))
    }
}

/// The values that a read-committed consumer gets from a partition, and its last stable offset.
#[track_caller]
pub fn read_committed(broker: &dyn Broker, topic: &str, partition: i32) -> (Vec<String>, i64) {
    let leader = || Ok(broker.connect_to_leader(topic, partition));
    let mut next = broker.connect_to_leader(topic, partition).offsets(topic, partition).start;
    let mut values = Vec::new();
    loop {
        let mut request = request::fetch(topic, [(partition, next)]);
        request.isolation_level = 1;
        let reply = insist(leader, &request, 12, |it| it.responses[0].partitions[0].error_code);
        let reply = reply.unwrap().responses.remove(0).partitions.remove(0);
        let (records, mut ahead) =
            (reply.records.unwrap(), reply.aborted_transactions.unwrap_or_default());
        let mut aborting = BTreeSet::new();
        for batch in batches(&records).map_while(Result::ok) {
            let producer = ProducerId::option_to_wire(batch.header.producer.map(|it| it.id));
            next = batch.header.end_offset().to_wire();
            assert!(next <= reply.last_stable_offset, "a batch lies past the stable offset");
            aborting
                .extend(ahead.extract_if(.., |it| it.first_offset < next).map(|it| it.producer_id));
            if batch.header.is_control() {
                Marker::of(&batch).inspect(|_| _ = aborting.remove(&producer));
            } else if !(batch.header.is_transactional() && aborting.contains(&producer)) {
                let text =
                    |(_, it): (_, super::Record)| String::from_utf8(it.value.unwrap()).unwrap();
                values.extend(records_in(batch.bytes()).into_iter().map(text));
            }
        }
        if next >= reply.last_stable_offset {
            return (values, reply.last_stable_offset);
        }
        assert!(!records.is_empty(), "nothing follows offset {next}, below the stable offset");
    }
}

/// The node that coordinates a key, once there is one, and its address.
#[track_caller]
pub fn coordinator(broker: &dyn Broker, key_type: i8, key: &str) -> (i32, String) {
    let request = message!(FindCoordinatorRequest { key: key.into(), key_type });
    let found = insist(|| Ok(broker.connect()), &request, 3, |it| it.error_code).unwrap();
    (found.node_id, format!("{}:{}", found.host, found.port))
}

#[track_caller]
fn coordinated<R: RequestResponsePair>(
    broker: &dyn Broker,
    key_type: i8,
    key: &str,
    request: &R,
    version: i16,
    code: fn(&R::Response) -> i16,
) -> Result<R::Response, ErrorCode> {
    insist(|| Connection::open(&coordinator(broker, key_type, key).1, None), request, version, code)
}

#[track_caller]
fn insist<R: RequestResponsePair>(
    connect: impl Fn() -> std::io::Result<Connection>,
    request: &R,
    version: i16,
    code: fn(&R::Response) -> i16,
) -> Result<R::Response, ErrorCode> {
    wait_for_ok(&format!("an answer to {}", R::NAME), || {
        let reply = connect().and_then(|mut it| it.try_call(request, version));
        let reply = reply.map_err(|cause| cause.to_string())?;
        match ErrorCode(code(&reply)) {
            ErrorCode::NONE => Ok(Ok(reply)),
            code if code.is_retriable() => Err(code.to_string()),
            code => Ok(Err(code)),
        }
    })
}
