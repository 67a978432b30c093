//! Encodes a Fetch reply as memory parts and file regions, so that records are never copied into it.
//!
//! Invariant: the parts, end to end, equal the stock encoder's frame at every version we serve.

use bytes::{Bytes, BytesMut};
use kafka_wire_core::{BufferTarget, Encoder};

use crate::frame::LENGTH_BYTES;
use crate::wire::{EncodeError, StrBytes};
use crate::{ErrorCode, NodeId, Offset, PartitionIndex, ProducerId};

/// Records that stay where they are until they are sent.
pub trait Region {
    /// How many bytes they take.
    fn size_bytes(&self) -> usize;
}

/// A piece of a reply.
#[derive(Debug)]
pub enum Part<R> {
    /// Bytes in memory.
    Memory(Bytes),
    /// Bytes in a file.
    File(R),
}

/// One topic's share of a reply.
#[derive(Debug)]
pub struct TopicReply<R> {
    /// The topic.
    pub name: StrBytes,
    /// Every partition that was asked for.
    pub partitions: Vec<PartitionReply<R>>,
}

/// A read-committed client drops this producer's records from `first` up to its next abort marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct AbortedTransaction {
    pub first: Offset,
    pub producer: ProducerId,
}

/// One partition's share of a reply.
#[derive(Debug)]
pub struct PartitionReply<R> {
    /// The partition.
    pub index: PartitionIndex,
    /// Why there are no records, if that is an error.
    pub error: ErrorCode,
    /// The end of what consumers may read.
    pub high_watermark: Option<Offset>,
    /// The end of what read-committed consumers may read.
    pub last_stable_offset: Option<Offset>,
    /// The first offset in the log.
    pub log_start_offset: Option<Offset>,
    /// The aborted transactions among the records, in order.
    pub aborted: Vec<AbortedTransaction>,
    /// The replica that the client is to read from instead. Versions before 11 cannot say.
    pub preferred_replica: Option<NodeId>,
    /// `None` goes out as zero bytes, never as null, which some clients cannot read.
    pub records: Option<R>,
}

impl<R> PartitionReply<R> {
    /// One that says nothing yet.
    pub fn new(index: PartitionIndex) -> Self {
        PartitionReply {
            index,
            error: ErrorCode::NONE,
            high_watermark: None,
            last_stable_offset: None,
            log_start_offset: None,
            aborted: Vec::new(),
            preferred_replica: None,
            records: None,
        }
    }
}

/// Encodes a whole frame, for versions 4 to 12. A `session_id` of zero names no session.
pub fn encode<R: Region>(
    correlation_id: i32,
    version: i16,
    throttle_time_ms: i32,
    error: ErrorCode,
    session_id: i32,
    topics: Vec<TopicReply<R>>,
) -> Result<Vec<Part<R>>, EncodeError> {
    let flexible = version >= 12;
    let mut memory = BytesMut::new();
    let mut out = Layout { to: Encoder::new(&mut memory), flexible };
    let mut regions = Vec::new();

    out.to.write_i32(0)?; // The length, filled in below.
    out.to.write_i32(correlation_id)?;
    out.no_tags()?;
    out.to.write_i32(throttle_time_ms)?;
    if version >= 7 {
        out.to.write_i16(error.0)?;
        out.to.write_i32(session_id)?;
    }
    out.length(topics.len())?;
    for topic in topics {
        out.string(&topic.name)?;
        out.length(topic.partitions.len())?;
        for partition in topic.partitions {
            out.partition(&partition, version)?;
            regions.extend(partition.records.map(|records| (out.to.len(), records)));
            out.no_tags()?;
        }
        out.no_tags()?;
    }
    out.no_tags()?;

    let in_files: usize = regions.iter().map(|(_, region)| region.size_bytes()).sum();
    let length = (memory.len() - LENGTH_BYTES + in_files) as u32;
    memory[..LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
    Ok(interleave(memory.freeze(), regions))
}

/// Cuts `memory` at each region's position.
fn interleave<R>(memory: Bytes, regions: Vec<(usize, R)>) -> Vec<Part<R>> {
    let mut parts = Vec::with_capacity(2 * regions.len() + 1);
    let mut start = 0;
    for (position, region) in regions {
        parts.push(Part::Memory(memory.slice(start..position)));
        parts.push(Part::File(region));
        start = position;
    }
    if start < memory.len() {
        parts.push(Part::Memory(memory.slice(start..)));
    }
    parts
}

struct Layout<'a> {
    to: Encoder<BufferTarget<'a>>,
    flexible: bool,
}

impl Layout<'_> {
    /// Everything before the records' own bytes.
    fn partition<R: Region>(
        &mut self,
        reply: &PartitionReply<R>,
        version: i16,
    ) -> Result<(), EncodeError> {
        self.to.write_i32(reply.index.0 as i32)?;
        self.to.write_i16(reply.error.0)?;
        self.to.write_i64(Offset::option_to_wire(reply.high_watermark))?;
        self.to.write_i64(Offset::option_to_wire(reply.last_stable_offset))?;
        if version >= 5 {
            self.to.write_i64(Offset::option_to_wire(reply.log_start_offset))?;
        }
        self.length(reply.aborted.len())?;
        for aborted in &reply.aborted {
            self.to.write_i64(aborted.producer.to_wire())?;
            self.to.write_i64(aborted.first.to_wire())?;
            self.no_tags()?;
        }
        if version >= 11 {
            self.to.write_i32(NodeId::option_to_wire(reply.preferred_replica))?;
        }
        self.length(reply.records.as_ref().map_or(0, R::size_bytes))
    }

    /// Arrays and byte strings state their length alike.
    fn length(&mut self, length: usize) -> Result<(), EncodeError> {
        if self.flexible {
            self.to.write_compact_array_len(length)
        } else {
            self.to.write_array_len(length)
        }
    }

    fn string(&mut self, text: &StrBytes) -> Result<(), EncodeError> {
        if self.flexible { self.to.write_compact_string(text) } else { self.to.write_string(text) }
    }

    fn no_tags(&mut self) -> Result<(), EncodeError> {
        if self.flexible { self.to.write_unsigned_varint(0) } else { Ok(()) }
    }
}
