//! ApiVersions and DescribeCluster.

use std::sync::Arc;

use larch_controller::{Image, Listener};
use larch_protocol::frame::RequestHead;
use larch_protocol::versions::Api;
use larch_protocol::wire::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use larch_protocol::wire::describe_cluster_response::DescribeClusterBroker;
use larch_protocol::wire::{
    ApiVersionsRequest, ApiVersionsResponse, DescribeClusterRequest, DescribeClusterResponse,
    StrBytes,
};
use larch_protocol::{ErrorCode, message};

use super::{Client, Reply, encode};

/// Every ACL operation that applies to a cluster, as a bit for each: Create, Alter, Describe,
/// ClusterAction, DescribeConfigs, AlterConfigs and IdempotentWrite.
pub(super) const CLUSTER_OPERATIONS: i32 = 0b1_1111_1010_0000;
const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

fn range(api: &Api) -> ApiVersion {
    let (min_version, max_version) = api.versions().into_inner();
    message!(ApiVersion { api_key: api.key(), min_version, max_version })
}

fn advertised(version: i16) -> ApiVersionsResponse {
    let mut response =
        message!(ApiVersionsResponse { api_keys: Api::ALL.iter().map(range).collect() });
    if version >= 3 {
        let (name, level) = (|| "transaction.version".into(), 2);
        response.supported_features = vec![message!(SupportedFeatureKey {
            name: name(),
            min_version: level,
            max_version: level
        })];
        response.finalized_features = vec![message!(FinalizedFeatureKey {
            name: name(),
            min_version_level: level,
            max_version_level: level
        })];
        // Clients take features only from a higher epoch than the last, and start at -1.
        response.finalized_features_epoch = 0;
    }
    response
}

pub async fn api_versions(
    _: Arc<Client>,
    _: ApiVersionsRequest,
    version: i16,
) -> ApiVersionsResponse {
    advertised(version)
}

/// Answers an ApiVersions of any version from its head alone, which takes no login.
pub fn versions_reply(head: RequestHead) -> Reply {
    if Api::ApiVersions.serves(head.version) {
        return encode(head, &advertised(head.version));
    }
    // One that is too new gets the one layout that every client reads (KIP-511).
    let (error_code, api_keys) = (ErrorCode::UNSUPPORTED_VERSION.0, vec![range(&Api::ApiVersions)]);
    encode(
        RequestHead { version: 0, ..head },
        &message!(ApiVersionsResponse { error_code, api_keys }),
    )
}

impl Client {
    /// The brokers that have this client's listener, each with that listener. One that answers is
    /// never fenced to its own clients, whatever the controller thinks.
    pub(super) fn brokers<'a>(&'a self, image: &'a Image) -> impl Iterator<Item = Reachable<'a>> {
        image.brokers().filter_map(|broker| {
            Some(Reachable {
                id: broker.id.to_wire(),
                at: broker.listener(&self.caller.listener)?,
                rack: broker.rack.as_deref().map(Into::into),
                fenced: broker.fenced && broker.id != self.broker.node(),
            })
        })
    }
}

pub(super) struct Reachable<'a> {
    pub id: i32,
    pub at: &'a Listener,
    pub rack: Option<StrBytes>,
    pub fenced: bool,
}

pub async fn describe(
    client: Arc<Client>,
    request: DescribeClusterRequest,
    _version: i16,
) -> DescribeClusterResponse {
    if request.endpoint_type != BROKER_ENDPOINTS {
        let code = match request.endpoint_type {
            CONTROLLER_ENDPOINTS => ErrorCode::MISMATCHED_ENDPOINT_TYPE,
            _ => ErrorCode::UNSUPPORTED_ENDPOINT_TYPE,
        };
        let error_message = Some("this listener describes brokers only".into());
        return message!(DescribeClusterResponse { error_code: code.0, error_message });
    }
    let image = client.broker.image();
    let brokers = client.brokers(&image).filter(|it| !it.fenced || request.include_fenced_brokers);
    let brokers = brokers.map(|Reachable { id: broker_id, at, rack, fenced: is_fenced }| {
        message!(DescribeClusterBroker {
            broker_id,
            host: at.host.as_str().into(),
            port: at.port.into(),
            rack,
            is_fenced
        })
    });
    let mut response = message!(DescribeClusterResponse {
        cluster_id: image.cluster_id().to_string().into(),
        // Any broker takes admin requests.
        controller_id: client.broker.node().to_wire(),
        brokers: brokers.collect(),
    });
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    response
}
