//! Kafka's requests, a file for each family. This one decodes, checks, dispatches and encodes.

mod acls;
mod admin;
mod admission;
mod bounds;
mod cluster;
mod configs;
mod fetch;
mod group_admin;
mod group_offsets;
mod groups;
mod log_dirs;
mod metadata;
mod offsets;
mod partitions;
mod placed;
mod produce;
mod producers;
mod quorum;
mod quotas;
mod rights;
mod sasl;
mod throttle;
mod topic_partitions;
mod topics;
mod transaction_admin;
mod transactions;
mod users;
mod vouching;

use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use larch_coordinator::groups::Groups;
use larch_protocol::ErrorCode;
use larch_protocol::fetch_reply::{self, Part};
use larch_protocol::frame::{self, RequestHead};
use larch_protocol::versions::Api;
use larch_protocol::wire::{DecodeError, KafkaResponse, StrBytes};
use larch_storage::log::Region;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use cluster::versions_reply;
pub use produce::entry_bytes;
pub use rights::may_describe_cluster;

use crate::broker::Broker;
use crate::dirs::DirRun;
use crate::login::Caller;
use crate::net::Frame;
use bounds::Bounded;
use rights::{Guarded, Unchecked};

/// What a connection's requests share.
pub struct Client {
    pub broker: Arc<Broker>,
    pub caller: Caller,
    /// Whether ACLs apply to it.
    is_restricted: bool,
    /// What its transport says of itself.
    tells_sides_apart: bool,
    fetches: Mutex<fetch::Fetches>,
    sequences: Mutex<admission::Sequences>,
    /// Ends the wait of a fetch that holds up later requests.
    pub hurry: Notify,
}

impl Client {
    pub fn new(broker: Arc<Broker>, caller: Caller, tells_sides_apart: bool) -> Client {
        Client {
            is_restricted: rights::is_restricted(&broker, &caller),
            broker,
            caller,
            tells_sides_apart,
            fetches: Mutex::default(),
            sequences: Mutex::default(),
            hurry: Notify::new(),
        }
    }
}

/// Finishes a request.
pub type Answer = Pin<Box<dyn Future<Output = Reply> + Send>>;

pub enum Reply {
    /// The client expects none.
    Nothing,
    /// The only way to tell this client of an error is to hang up.
    Close(String),
    Frame(Bytes),
    Parts(Vec<Part<Records>>),
}

impl Reply {
    /// What it holds until it has been sent.
    pub fn memory_bytes(&self) -> usize {
        let of_part = |part: &Part<Records>| match part {
            Part::Memory(bytes) => size_of_val(part) + bytes.len(),
            Part::File(_) => size_of_val(part),
        };
        match self {
            Reply::Nothing | Reply::Close(_) => 0,
            Reply::Frame(frame) => frame.len(),
            Reply::Parts(parts) => parts.iter().map(of_part).sum(),
        }
    }
}

/// Whether a small request can have a large reply, which another task has a hand in.
pub fn lists_much(api: Api) -> bool {
    use Api::*;
    matches!(api, DescribeGroups | ConsumerGroupDescribe | ListGroups | OffsetFetch)
        || matches!(api, DescribeAcls | DescribeClientQuotas | DescribeUserScramCredentials)
        || matches!(api, DescribeLogDirs | ListPartitionReassignments)
        || matches!(api, DescribeProducers | DescribeTransactions | ListTransactions)
}

/// Records in a reply, still in their file.
pub struct Records {
    pub region: Region,
    pub dir: Arc<DirRun>,
}

impl fetch_reply::Region for Records {
    fn size_bytes(&self) -> usize {
        self.region.len()
    }
}

/// Decodes a request. A Produce starts now, and any other when its answer is first polled. An error
/// says why the connection must close.
pub async fn handle(client: &Arc<Client>, frame: Frame) -> Result<Answer, String> {
    client.broker.metrics.count_request(frame.api.name());
    match frame.api == Api::Produce && frame.api.serves(frame.head.version) {
        true => produce::produce(client, frame).await,
        false => prepare(client.clone(), frame),
    }
}

/// Its stack frame has room for every kind of request, which a Produce should not pay for.
#[inline(never)]
fn prepare(client: Arc<Client>, frame: Frame) -> Result<Answer, String> {
    let (api, head) = (frame.api, frame.head);
    let (name, version) = (api.name(), head.version);
    let unserved = || format!("{name} v{version} is not a version that Larch serves");
    match api {
        Api::ApiVersions if !api.serves(version) => {
            Ok(Box::pin(async move { versions_reply(head) }))
        }
        Api::Produce if api.versions().contains(&version) => {
            Err(format!("{name} v{version} carries an old record format; use a newer client"))
        }
        Api::Produce => Err(unserved()),
        _ if !api.serves(version) => Err(unserved()),
        Api::Fetch => fetch::fetch(client, frame),
        Api::ListOffsets => answer(client, frame, offsets::list),
        Api::Metadata => answer(client, frame, metadata::metadata),
        Api::OffsetCommit => groups::to_group(client, frame, Groups::commit),
        Api::OffsetFetch => answer(client, frame, group_offsets::fetch),
        Api::FindCoordinator => answer(client, frame, groups::find_coordinator),
        Api::JoinGroup => groups::to_rebalance(client, frame, Groups::join),
        Api::Heartbeat => groups::to_group(client, frame, Groups::heartbeat),
        Api::LeaveGroup => groups::to_group(client, frame, Groups::leave),
        Api::SyncGroup => groups::to_rebalance(client, frame, Groups::sync),
        Api::DescribeGroups => answer(client, frame, group_admin::describe_classic),
        Api::ListGroups => answer(client, frame, group_admin::list),
        Api::DeleteGroups => answer(client, frame, group_admin::delete),
        Api::OffsetDelete => groups::to_group(client, frame, Groups::delete_offsets),
        Api::ConsumerGroupHeartbeat => groups::to_group(client, frame, Groups::consumer_heartbeat),
        Api::ConsumerGroupDescribe => answer(client, frame, group_admin::describe_consumer),
        Api::ApiVersions => answer(client, frame, cluster::api_versions),
        Api::CreateTopics => answer(client, frame, topics::create),
        Api::DeleteTopics => answer(client, frame, topics::delete),
        Api::DeleteRecords => answer(client, frame, offsets::delete_records),
        Api::InitProducerId => answer(client, frame, transactions::init_producer_id),
        Api::AddPartitionsToTxn => answer(client, frame, transactions::add_partitions),
        Api::AddOffsetsToTxn => answer(client, frame, transactions::add_offsets),
        Api::EndTxn => answer(client, frame, transactions::end),
        Api::TxnOffsetCommit => answer(client, frame, vouching::commit_offsets),
        Api::WriteTxnMarkers => answer(client, frame, producers::write_markers),
        Api::DescribeProducers => answer(client, frame, producers::describe),
        Api::DescribeTransactions => answer(client, frame, transaction_admin::describe),
        Api::ListTransactions => answer(client, frame, transaction_admin::list),
        Api::OffsetForLeaderEpoch => answer(client, frame, offsets::for_leader_epoch),
        Api::DescribeConfigs => answer(client, frame, configs::describe),
        Api::AlterConfigs => answer(client, frame, configs::replace),
        Api::AlterReplicaLogDirs => answer(client, frame, log_dirs::alter),
        Api::DescribeLogDirs => answer(client, frame, log_dirs::describe),
        Api::CreatePartitions => answer(client, frame, topics::create_partitions),
        Api::ElectLeaders => answer(client, frame, partitions::elect),
        Api::IncrementalAlterConfigs => answer(client, frame, configs::edit),
        Api::AlterPartitionReassignments => answer(client, frame, partitions::reassign),
        Api::ListPartitionReassignments => answer(client, frame, partitions::list_reassignments),
        Api::DescribeCluster => answer(client, frame, cluster::describe),
        Api::DescribeTopicPartitions => answer(client, frame, topic_partitions::describe),
        Api::SaslHandshake => answer(client, frame, sasl::handshake),
        Api::SaslAuthenticate => answer(client, frame, sasl::authenticate),
        Api::DescribeAcls => answer(client, frame, acls::describe),
        Api::CreateAcls => answer(client, frame, acls::create),
        Api::DeleteAcls => answer(client, frame, acls::delete),
        Api::DescribeClientQuotas => answer(client, frame, quotas::describe),
        Api::AlterClientQuotas => answer(client, frame, quotas::alter),
        Api::DescribeUserScramCredentials => answer(client, frame, users::describe),
        Api::AlterUserScramCredentials => answer(client, frame, users::alter),
        Api::LarchAdmin => answer(client, frame, admin::admin),
    }
}

/// The one way from a frame to a request. It takes a bound and a check for each kind.
fn decode<R: Bounded + Guarded>(frame: Frame) -> Result<Unchecked<R>, String> {
    let (name, version) = (frame.api.name(), frame.head.version);
    let request: R = frame::decode_request(frame.bytes.clone(), version)
        .map_err(|cause| malformed(&frame, cause))?;
    match request.items() {
        Some((items, most)) if items > most => {
            Err(format!("a {name} request names {items} items, and may name at most {most}"))
        }
        _ => Ok(Unchecked::new(request, version)),
    }
}

fn malformed(frame: &Frame, cause: DecodeError) -> String {
    format!("a {} v{} request is malformed: {cause}", frame.api.name(), frame.head.version)
}

/// For a handler that takes the client, the request and its version, and gives the response.
fn answer<R, F>(
    client: Arc<Client>,
    frame: Frame,
    handler: impl FnOnce(Arc<Client>, R, i16) -> F + Send + 'static,
) -> Result<Answer, String>
where
    R: Bounded + Guarded<Response: Send> + Send + 'static,
    F: Future<Output = R::Response> + Send + 'static,
{
    let (head, request) = (frame.head, decode::<R>(frame)?);
    // Checked when its turn comes, by the ACLs that the requests ahead of it have left.
    Ok(Box::pin(async move {
        let (request, amendment) = match request.check(&client) {
            Ok(allowed) => allowed,
            Err(refusal) => return encode(head, &refusal),
        };
        encode(head, &amendment.apply(handler(client, request, head.version).await))
    }))
}

fn encode(head: RequestHead, response: &impl KafkaResponse) -> Reply {
    match frame::encode_response(head.correlation_id, response, head.version) {
        Ok(frame) => Reply::Frame(frame),
        Err(cause) => Reply::Close(format!("cannot encode the reply: {cause}")),
    }
}

/// The code and message of an outcome, as most responses carry them.
fn verdict<T>(outcome: &Result<T, larch_controller::Rejection>) -> (i16, Option<StrBytes>) {
    match outcome {
        Ok(_) => (ErrorCode::NONE.0, None),
        // A message may quote the request, and must still fit a string.
        Err(rejection) => (rejection.code.0, Some(format!("{:.2000}", rejection.message).into())),
    }
}
