//! Two brokers that share one partition, `t:0`, and make the faults that a test asks for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use larch_client::{Client, ClientConfig};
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
use larch_protocol::wire::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use larch_protocol::wire::{
    FetchRequest, FetchResponse, InitProducerIdResponse, ListOffsetsRequest, ListOffsetsResponse,
    MetadataResponse, ProduceRequest, ProduceResponse,
};
use larch_protocol::{ErrorCode, message};
use parking_lot::{Mutex, MutexGuard};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::log::Log;
use crate::socket::{Request, listen, versions};

/// What befalls the next Produce or Fetch that reaches the leader.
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

#[derive(Default)]
pub struct State {
    pub log: Log,
    pub faults: VecDeque<Fault>,
    pub aborted: Vec<AbortedTransaction>,
    /// A broker that answers nothing.
    pub hung: Option<i32>,
    pub first_epoch: i16,
    pub producer_ids: i64,
    /// How many Produce requests have come.
    pub produced: usize,
    leader_epoch: i32,
    ports: Vec<i32>,
}

#[derive(Clone, Default)]
pub struct Cluster(Arc<Mutex<State>>);

impl Cluster {
    /// The brokers live as long as the test's runtime.
    pub async fn start() -> (Cluster, Client) {
        let (cluster, mut address) = (Cluster::default(), String::new());
        for node in 0..2 {
            let shared = cluster.clone();
            address = listen(move |stream| shared.clone().serve(node, stream)).await;
            cluster.state().ports.push(address.rsplit(':').next().unwrap().parse().unwrap());
        }
        // Longer than any test, so that none passes by a request's timing out.
        let config = ClientConfig::new(&address).request_timeout(Duration::from_secs(600));
        (cluster, Client::connect(config).await.unwrap())
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    async fn serve(self, node: i32, mut stream: TcpStream) {
        let mut silent = false;
        while let Some(request) = Request::read(&mut stream).await {
            if self.state().hung == Some(node) {
                continue;
            }
            let (reply, fault) = self.state().answer(node, &request);
            silent |= matches!(fault, Fault::StoreAndFallSilent);
            if request.head.api_key == Api::Fetch.key() {
                // Stands in for the long poll.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            if matches!(fault, Fault::HangUp | Fault::StoreAndHangUp)
                || (!silent && stream.write_all(&reply).await.is_err())
            {
                return;
            }
        }
    }
}

impl State {
    pub fn leader(&self) -> i32 {
        self.leader_epoch % 2
    }

    pub fn hand_over(&mut self) {
        self.leader_epoch += 1;
    }

    fn answer(&mut self, node: i32, request: &Request) -> (Bytes, Fault) {
        let api = Api::from_key(request.head.api_key).unwrap();
        let fault = match api {
            Api::Produce | Api::Fetch if node != self.leader() => {
                Fault::Refuse(ErrorCode::NOT_LEADER_OR_FOLLOWER)
            }
            Api::Produce | Api::Fetch => self.faults.pop_front().unwrap_or(Fault::None),
            _ => Fault::None,
        };
        let code = match fault {
            Fault::Refuse(code) | Fault::StoreAndAnswer(code) => Some(code),
            Fault::StoreAndHandOver => {
                self.hand_over();
                Some(ErrorCode::NOT_LEADER_OR_FOLLOWER)
            }
            _ => None,
        };
        let reply = match api {
            Api::ApiVersions => request.reply(&versions(99)),
            Api::Metadata => request.reply(&self.metadata()),
            Api::InitProducerId => {
                self.producer_ids += 1;
                let (producer_id, producer_epoch) = (self.producer_ids, self.first_epoch);
                request.reply(&message!(InitProducerIdResponse { producer_id, producer_epoch }))
            }
            Api::Produce => {
                let stores = !matches!(fault, Fault::Refuse(_) | Fault::HangUp);
                request.reply(&self.produce(request.decode(), stores, code))
            }
            Api::Fetch => request.reply(&self.fetch(request.decode(), code)),
            Api::ListOffsets => request.reply(&self.offsets(request.decode())),
            other => panic!("the mock does not serve {other:?}"),
        };
        (reply, fault)
    }

    fn metadata(&self) -> MetadataResponse {
        let broker = |(node_id, &port)| {
            message!(MetadataResponseBroker { node_id, host: "127.0.0.1".into(), port })
        };
        let (leader_id, leader_epoch) = (self.leader(), self.leader_epoch);
        let partitions = vec![message!(MetadataResponsePartition { leader_id, leader_epoch })];
        message!(MetadataResponse {
            brokers: (0..).zip(&self.ports).map(broker).collect(),
            topics: vec![message!(MetadataResponseTopic { name: Some("t".into()), partitions })],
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
        let stored = if stores { self.log.append(batch) } else { Ok(0) };
        let result = stored.and_then(|base| code.map_or(Ok(base), Err));
        let partition_responses = vec![message!(PartitionProduceResponse {
            error_code: result.err().map_or(0, |code| code.0),
            base_offset: result.map_or(-1, |base| base as i64),
        })];
        let topic = message!(TopicProduceResponse { name: "t".into(), partition_responses });
        message!(ProduceResponse { responses: vec![topic] })
    }

    fn fetch(&self, request: FetchRequest, code: Option<ErrorCode>) -> FetchResponse {
        let asked = &request.topics[0].partitions[0];
        let records = self.log.read(asked.fetch_offset as u64, asked.partition_max_bytes as usize);
        let partitions = vec![message!(PartitionData {
            error_code: code.map_or(0, |code| code.0),
            high_watermark: self.log.end as i64,
            aborted_transactions: Some(self.aborted.clone()),
            records: Some(if code.is_some() { Bytes::new() } else { records }),
        })];
        let topic = message!(FetchableTopicResponse { topic: "t".into(), partitions });
        message!(FetchResponse { responses: vec![topic] })
    }

    fn offsets(&self, request: ListOffsetsRequest) -> ListOffsetsResponse {
        let offset =
            if request.topics[0].partitions[0].timestamp == -2 { 0 } else { self.log.end as i64 };
        let partitions = vec![message!(ListOffsetsPartitionResponse { offset })];
        let topic = message!(ListOffsetsTopicResponse { name: "t".into(), partitions });
        message!(ListOffsetsResponse { topics: vec![topic] })
    }
}
