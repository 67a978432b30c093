//! The checks of the requests that write, read and trim partitions.

use larch_protocol::acl::Operation::{ClusterAction, Delete, Describe, Read, Write};
use larch_protocol::acl::ResourceType::{Topic, TransactionalId};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};

use super::{Rights, Ruling};

const DENIED: ErrorCode = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
const ID_DENIED: ErrorCode = ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED;

pub fn produce(rights: &Rights, request: &mut ProduceRequest, _: i16) -> Ruling<ProduceResponse> {
    use produce_response::{PartitionProduceResponse, TopicProduceResponse};
    let refuse = |topic: produce_request::TopicProduceData, code: ErrorCode| {
        let each = topic.partition_data.iter().map(|it| {
            let (index, error_code) = (it.index, code.0);
            message!(PartitionProduceResponse { index, error_code, base_offset: -1 })
        });
        // A copy, since the decoded name would keep the whole frame in memory until the reply.
        let name = topic.name.as_str().into();
        message!(TopicProduceResponse { name, partition_responses: each.collect() })
    };
    let id = request.transactional_id.as_deref();
    if id.is_some_and(|id| !rights.require(Write, TransactionalId, id)) {
        let responses = request.topic_data.drain(..).map(|it| refuse(it, ID_DENIED)).collect();
        return Ruling::Refuse(message!(ProduceResponse { responses }));
    }
    let denied = rights.withhold(Write, Topic, &mut request.topic_data, |it| &it.name);
    Ruling::adding(denied.map(|it| refuse(it, DENIED)), |it| &mut it.responses)
}

/// A session reads partitions that its request does not name, and a fetch outlasts changes to the
/// ACLs. So each look at a partition asks [`Rights::to_fetch`].
pub fn fetch(_: &Rights, _: &mut FetchRequest, _: i16) -> Ruling<FetchResponse> {
    Ruling::Allow
}

impl Rights {
    pub fn to_fetch(&self, topic: &str) -> Result<(), ErrorCode> {
        self.require(Read, Topic, topic).then_some(()).ok_or(DENIED)
    }
}

pub fn list_offsets(
    rights: &Rights,
    request: &mut ListOffsetsRequest,
    _version: i16,
) -> Ruling<ListOffsetsResponse> {
    use list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
    let denied = rights.withhold(Describe, Topic, &mut request.topics, |it| &it.name);
    let answers = denied.map(|topic| {
        let each = topic.partitions.iter().map(|it| {
            let partition_index = it.partition_index;
            message!(ListOffsetsPartitionResponse { partition_index, error_code: DENIED.0 })
        });
        message!(ListOffsetsTopicResponse { partitions: each.collect(), name: topic.name })
    });
    Ruling::adding(answers, |it| &mut it.topics)
}

pub fn offset_for_leader_epoch(
    rights: &Rights,
    request: &mut OffsetForLeaderEpochRequest,
    _version: i16,
) -> Ruling<OffsetForLeaderEpochResponse> {
    use offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
    if rights.has_on_cluster(ClusterAction) {
        return Ruling::Allow;
    }
    let denied = rights.withhold(Describe, Topic, &mut request.topics, |it| &it.topic);
    let answers = denied.map(|asked| {
        let each = asked.partitions.iter().map(|it| it.partition);
        let each =
            each.map(|partition| message!(EpochEndOffset { partition, error_code: DENIED.0 }));
        message!(OffsetForLeaderTopicResult { partitions: each.collect(), topic: asked.topic })
    });
    Ruling::adding(answers, |it| &mut it.topics)
}

pub fn delete(
    rights: &Rights,
    request: &mut DeleteRecordsRequest,
    _version: i16,
) -> Ruling<DeleteRecordsResponse> {
    use delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
    let denied = rights.withhold(Delete, Topic, &mut request.topics, |it| &it.name);
    let answers = denied.map(|topic| {
        let each = topic.partitions.iter().map(|it| {
            message!(DeleteRecordsPartitionResult {
                partition_index: it.partition_index,
                low_watermark: -1,
                error_code: DENIED.0,
            })
        });
        message!(DeleteRecordsTopicResult { partitions: each.collect(), name: topic.name })
    });
    Ruling::adding(answers, |it| &mut it.topics)
}
