//! Two brokers that share one partition, `t:0`, and make the faults that a test asks for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use larch_client::{Client, ClientConfig};
use larch_protocol::batch::Batch;
use larch_protocol::versions::Api;
use larch_protocol::wire::fetch_response::{
    AbortedTransaction, FetchableTopicResponse, PartitionData,
};
use larch_protocol::wire::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use larch_protocol::wire::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use larch_protocol::wire::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use larch_protocol::wire::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use larch_protocol::wire::{
    FetchRequest, FetchResponse, FindCoordinatorResponse, InitProducerIdResponse,
    ListOffsetsRequest, ListOffsetsResponse, MetadataResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse, ProduceRequest, ProduceResponse,
};
use larch_protocol::{ErrorCode, TopicId, message};
use parking_lot::{Mutex, MutexGuard};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::coordinator::{Coordinator, Step};
use crate::log::Log;
use crate::socket::{Request, listen, versions};

/// What befalls the next Produce or Fetch that reaches the leader, or a request to the coordinator.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    None,
    Refuse(ErrorCode),
    StoreAndAnswer(ErrorCode),
    HangUp,
    StoreAndHangUp,
    /// This request and all later ones on its connection are carried out and never answered.
    StoreAndFallSilent,
    /// The other broker becomes the leader, after the request was carried out.
    StoreAndHandOver,
}

impl Fault {
    fn stores(self) -> bool {
        !matches!(self, Fault::Refuse(_) | Fault::HangUp)
    }
}

#[derive(Default)]
pub struct State {
    pub log: Log,
    pub coordinator: Coordinator,
    pub faults: VecDeque<Fault>,
    pub aborted: Vec<AbortedTransaction>,
    /// A broker that answers nothing.
    pub hung: Option<i32>,
    /// A broker that has heard nothing since this leader epoch, and has no records to give.
    pub cut_off: Option<(i32, i32)>,
    /// The errors for the next ListOffsets and OffsetForLeaderEpoch requests to the leader.
    pub refusals: VecDeque<ErrorCode>,
    /// Each Fetch, ListOffsets and OffsetForLeaderEpoch, with the leader epoch that it named.
    pub asked: Vec<(Api, i32)>,
    /// How many requests the hung broker has swallowed, look-ups and greetings apart.
    pub swallowed: usize,
    pub topic_id: Option<TopicId>,
    pub first_epoch: i16,
    pub producer_ids: i64,
    /// How many Produce requests have come.
    pub produced: usize,
    /// The pause that each reply to a Produce or a Fetch asks for.
    pub throttle_time_ms: i32,
    /// How many connections were closed as idle, after they had confirmed records with `acks=0`.
    pub closed_idle: usize,
    pub ports: Vec<i32>,
}

#[derive(Clone, Default)]
pub struct Cluster(Arc<Mutex<State>>);

impl Cluster {
    /// The brokers live as long as the test's runtime.
    pub async fn start() -> (Cluster, Client) {
        let (cluster, mut address) = (Cluster::default(), String::new());
        cluster.state().topic_id = Some(TopicId::random());
        for node in 0..2 {
            let shared = cluster.clone();
            address = listen(move |stream| shared.clone().serve(node, stream)).await;
            cluster.state().ports.push(address.rsplit(':').next().unwrap().parse().unwrap());
        }
        // Longer than any test, so that none passes by a request's timing out.
        let long = Duration::from_secs(600);
        let config = ClientConfig::new(&address).request_timeout(long).timeout(long);
        (cluster, Client::connect(config).await.unwrap())
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    async fn serve(self, node: i32, mut stream: TcpStream) {
        let mut silent = false;
        while let Some(request) = Request::read(&mut stream).await {
            if self.state().hung == Some(node) {
                let look_up = [Api::Metadata.key(), Api::ApiVersions.key()];
                self.state().swallowed += usize::from(!look_up.contains(&request.head.api_key));
                continue;
            }
            let (reply, fault) = self.state().answer(node, &request);
            silent |= matches!(fault, Fault::StoreAndFallSilent);
            if request.head.api_key == Api::Fetch.key() {
                // Stands in for the long poll.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            let wants_reply = request.head.api_key != Api::Produce.key()
                || request.decode::<ProduceRequest>().acks != 0;
            if matches!(fault, Fault::HangUp | Fault::StoreAndHangUp)
                || (!silent && wants_reply && stream.write_all(&reply).await.is_err())
            {
                return;
            }
            if (request.head.api_key, request.head.version) == (Api::ApiVersions.key(), 0) {
                stream.shutdown().await.ok();
                assert!(Request::read(&mut stream).await.is_none());
                self.state().closed_idle += 1;
                return;
            }
        }
    }
}

impl State {
    pub fn leader(&self) -> i32 {
        self.log.epoch % 2
    }

    pub fn hand_over(&mut self) {
        self.log.epoch += 1;
    }

    fn answer(&mut self, node: i32, request: &Request) -> (Bytes, Fault) {
        if let Some((step, epoch)) = Step::of(request) {
            return self.coordinate(node, request, step, epoch);
        }
        let api = Api::from_key(request.head.api_key).unwrap();
        let epoch = self.epoch_at(node);
        let fault = match api {
            Api::Fetch if epoch != self.log.epoch => Fault::None,
            Api::Produce | Api::Fetch if node != self.leader() => {
                Fault::Refuse(ErrorCode::NOT_LEADER_OR_FOLLOWER)
            }
            Api::Produce | Api::Fetch => self.faults.pop_front().unwrap_or(Fault::None),
            _ => Fault::None,
        };
        let code = self.suffer(fault, ErrorCode::NOT_LEADER_OR_FOLLOWER);
        let reply = match api {
            Api::ApiVersions => request.reply(&versions(99)),
            Api::Metadata => request.reply(&self.metadata(epoch)),
            Api::InitProducerId => {
                self.producer_ids += 1;
                let (producer_id, producer_epoch) = (self.producer_ids, self.first_epoch);
                request.reply(&message!(InitProducerIdResponse { producer_id, producer_epoch }))
            }
            Api::FindCoordinator => request.reply(&message!(FindCoordinatorResponse {
                node_id: self.leader(),
                host: "127.0.0.1".into(),
                port: self.ports[self.leader() as usize],
            })),
            Api::Produce => {
                let produce: ProduceRequest = request.decode();
                let asks_for_kip_890 =
                    produce.transactional_id.is_some() && request.head.version > 11;
                assert!(!asks_for_kip_890);
                request.reply(&self.produce(produce, fault.stores(), code))
            }
            Api::Fetch => request.reply(&self.fetch(node, request.decode(), code)),
            Api::ListOffsets => request.reply(&self.offsets(node, request.decode())),
            Api::OffsetForLeaderEpoch => request.reply(&self.epoch_end(node, request.decode())),
            other => panic!("the mock does not serve {other:?}"),
        };
        (reply, fault)
    }

    fn coordinate(
        &mut self,
        node: i32,
        request: &Request,
        step: Step,
        epoch: i16,
    ) -> (Bytes, Fault) {
        let fault = match node == self.leader() {
            true => self.coordinator.fault(step),
            false => Fault::Refuse(ErrorCode::NOT_COORDINATOR),
        };
        let outcome = fault.stores().then(|| self.coordinator.carry_out(step, epoch));
        let code = self.suffer(fault, ErrorCode::NOT_COORDINATOR).or(outcome);
        (step.reply(request, code.unwrap_or(ErrorCode::NONE), self.coordinator.epoch), fault)
    }

    /// The error that `fault` puts into the reply, which is `moved` after a hand-over.
    fn suffer(&mut self, fault: Fault, moved: ErrorCode) -> Option<ErrorCode> {
        match fault {
            Fault::Refuse(code) | Fault::StoreAndAnswer(code) => Some(code),
            Fault::StoreAndHandOver => {
                self.hand_over();
                Some(moved)
            }
            _ => None,
        }
    }

    /// The leader epoch, as far as `node` knows.
    fn epoch_at(&self, node: i32) -> i32 {
        self.cut_off.filter(|it| it.0 == node).map_or(self.log.epoch, |it| it.1)
    }

    /// Why `node` does not serve a request that names the leader epoch `believed`.
    fn fence(&mut self, node: i32, api: Api, believed: i32) -> Option<ErrorCode> {
        self.asked.push((api, believed));
        match self.epoch_at(node) {
            epoch if believed < epoch => Some(ErrorCode::FENCED_LEADER_EPOCH),
            epoch if believed > epoch => Some(ErrorCode::UNKNOWN_LEADER_EPOCH),
            epoch if epoch % 2 != node => Some(ErrorCode::NOT_LEADER_OR_FOLLOWER),
            _ if api == Api::Fetch => None,
            _ => self.refusals.pop_front(),
        }
    }

    fn metadata(&self, leader_epoch: i32) -> MetadataResponse {
        let broker = |(node_id, &port)| {
            message!(MetadataResponseBroker { node_id, host: "127.0.0.1".into(), port })
        };
        let leader_id = leader_epoch % 2;
        let partitions = vec![message!(MetadataResponsePartition { leader_id, leader_epoch })];
        message!(MetadataResponse {
            brokers: (0..).zip(&self.ports).map(broker).collect(),
            topics: vec![message!(MetadataResponseTopic {
                name: Some("t".into()),
                topic_id: self.topic_id.unwrap().to_wire(),
                partitions
            })],
        })
    }

    fn produce(
        &mut self,
        request: ProduceRequest,
        stores: bool,
        code: Option<ErrorCode>,
    ) -> ProduceResponse {
        self.produced += 1;
        let batch = request.topic_data[0].partition_data[0].records.as_ref().unwrap();
        let header = Batch::parse(batch).unwrap().header;
        assert_eq!(header.is_transactional(), request.transactional_id.is_some());
        if let Some(stamp) = header.producer.filter(|_| header.is_transactional()) {
            assert!(
                self.coordinator.admits(stamp.epoch.to_wire()),
                "it is outside its transaction"
            );
        }
        let stored = if stores { self.log.append(batch) } else { Ok(0) };
        let result = stored.and_then(|base| code.map_or(Ok(base), Err));
        let partition_responses = vec![message!(PartitionProduceResponse {
            error_code: result.err().map_or(0, |code| code.0),
            base_offset: result.map_or(-1, |base| base as i64),
        })];
        let topic = message!(TopicProduceResponse { name: "t".into(), partition_responses });
        message!(ProduceResponse {
            responses: vec![topic],
            throttle_time_ms: self.throttle_time_ms
        })
    }

    fn fetch(
        &mut self,
        node: i32,
        request: FetchRequest,
        code: Option<ErrorCode>,
    ) -> FetchResponse {
        let asked = &request.topics[0].partitions[0];
        let beyond = asked.fetch_offset as u64 > self.log.end;
        let code = code.or(self.fence(node, Api::Fetch, asked.current_leader_epoch));
        let code = code.or(beyond.then_some(ErrorCode::OFFSET_OUT_OF_RANGE));
        let gives = code.is_none() && self.epoch_at(node) == self.log.epoch;
        let records = self.log.read(asked.fetch_offset as u64, asked.partition_max_bytes as usize);
        let partitions = vec![message!(PartitionData {
            error_code: code.map_or(0, |code| code.0),
            high_watermark: self.log.end as i64,
            aborted_transactions: Some(self.aborted.clone()),
            records: Some(if gives { records } else { Bytes::new() }),
        })];
        let topic = message!(FetchableTopicResponse { topic: "t".into(), partitions });
        message!(FetchResponse { responses: vec![topic], throttle_time_ms: self.throttle_time_ms })
    }

    fn epoch_end(
        &mut self,
        node: i32,
        request: OffsetForLeaderEpochRequest,
    ) -> OffsetForLeaderEpochResponse {
        let asked = &request.topics[0].partitions[0];
        let code = self.fence(node, Api::OffsetForLeaderEpoch, asked.current_leader_epoch);
        let (leader_epoch, end) = self.log.end_of(asked.leader_epoch);
        let partitions = vec![match code {
            Some(code) => message!(EpochEndOffset { error_code: code.0 }),
            None => message!(EpochEndOffset { leader_epoch, end_offset: end as i64 }),
        }];
        let topic = message!(OffsetForLeaderTopicResult { topic: "t".into(), partitions });
        message!(OffsetForLeaderEpochResponse { topics: vec![topic] })
    }

    fn offsets(&mut self, node: i32, request: ListOffsetsRequest) -> ListOffsetsResponse {
        let asked = &request.topics[0].partitions[0];
        let code = self.fence(node, Api::ListOffsets, asked.current_leader_epoch);
        let offset = if asked.timestamp == -2 { 0 } else { self.log.end as i64 };
        let partitions = vec![match code {
            Some(code) => message!(ListOffsetsPartitionResponse { error_code: code.0 }),
            None => message!(ListOffsetsPartitionResponse { offset }),
        }];
        let topic = message!(ListOffsetsTopicResponse { name: "t".into(), partitions });
        message!(ListOffsetsResponse { topics: vec![topic] })
    }
}
