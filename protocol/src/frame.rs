//! Requests and responses as frames: a four-byte length, a header and a body.

use bytes::{BufMut, Bytes, BytesMut};

use crate::message;
use crate::wire::{
    self, ApiVersion, DecodeError, DecodeLimits, Decoder, EncodeError, KafkaDecode, KafkaEncode,
    KafkaMessage, KafkaRequest, KafkaResponse, OutboundFrameLimits, RequestHeader,
    RequestResponsePair, ResponseHeader, StrBytes,
};

/// The bytes of the length that precedes every frame.
pub const LENGTH_BYTES: usize = 4;
/// More than a cluster has partitions. An element of one byte can decode to a hundred.
const REQUEST_ARRAY_MAX: usize = 1 << 18;

/// The fields that every request starts with, whatever its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestHead {
    /// Which request this is.
    pub api_key: i16,
    /// Its version.
    pub version: i16,
    /// The number that the response repeats.
    pub correlation_id: i32,
}

impl RequestHead {
    /// The bytes that [`RequestHead::parse`] reads.
    pub const BYTES: usize = 8;

    /// Reads the start of a frame, after its length.
    pub fn parse(bytes: &[u8; Self::BYTES]) -> RequestHead {
        let [k0, k1, v0, v1, correlation @ ..] = *bytes;
        RequestHead {
            api_key: i16::from_be_bytes([k0, k1]),
            version: i16::from_be_bytes([v0, v1]),
            correlation_id: i32::from_be_bytes(correlation),
        }
    }
}

/// What the client calls itself in a request's header, or nothing.
pub fn client_id(frame: &[u8]) -> &str {
    let read = || {
        let (length, rest) = frame.get(RequestHead::BYTES..)?.split_first_chunk()?;
        str::from_utf8(rest.get(..usize::try_from(i16::from_be_bytes(*length)).ok()?)?).ok()
    };
    read().unwrap_or_default()
}

/// Decodes a request from a frame without its length. Strings and records in the result keep
/// the frame alive, so copy what you keep.
pub fn decode_request<R: KafkaRequest>(frame: Bytes, version: i16) -> Result<R, DecodeError> {
    let version = ApiVersion::new(version);
    // Kafka ignores bytes after the body, and some librdkafka releases send them.
    R::decode(&mut past_header::<R>(frame, version)?, version)
}

/// Counts the topics and partitions of a Produce, without the memory that decoding them takes:
/// an entry of a few bytes becomes a few hundred, and this frame alone may be large. One that
/// it counts may still be malformed.
pub fn count_produce_entries(frame: Bytes, version: i16) -> Result<usize, DecodeError> {
    let version = ApiVersion::new(version);
    let flexible = wire::ProduceRequest::is_flexible(version);
    if flexible && names_one_partition(&frame).is_some() {
        return Ok(1);
    }
    let from = &mut past_header::<wire::ProduceRequest>(frame, version)?;
    let string = if flexible {
        Decoder::read_compact_nullable_string
    } else {
        Decoder::read_nullable_string
    };
    let array = if flexible { Decoder::read_compact_array_len } else { Decoder::read_array_len };
    string(from)?; // The transactional id.
    from.take_bytes(size_of::<i16>() + size_of::<i32>())?; // Acks and timeout.
    let mut entries = 0;
    for _ in 0..array(from)?.get() {
        string(from)?;
        let partitions = array(from)?.get();
        for _ in 0..partitions {
            wire::produce_request::PartitionProduceData::decode(from, version)?;
        }
        if flexible {
            from.read_tagged_fields()?;
        }
        entries += partitions.max(1);
    }
    Ok(entries)
}

/// Knows the usual small Produce of a flexible version by its start, which spares decoding it twice.
fn names_one_partition(frame: &[u8]) -> Option<()> {
    /// A compact length is one more than it means, and takes one byte below 0x80.
    const ONE: u8 = 2;
    let (client_id_bytes, rest) = frame.get(RequestHead::BYTES..)?.split_first_chunk()?;
    let rest = rest.get(i16::from_be_bytes(*client_id_bytes).max(0) as usize..)?;
    // No tagged field, no transactional id, acks and timeout, one topic, and its name.
    let &[0, 0, _, _, _, _, _, _, ONE, name @ 1..0x80, ref rest @ ..] = rest else { return None };
    (rest.get(usize::from(name) - 1) == Some(&ONE)).then_some(())
}

fn past_header<R: KafkaRequest>(frame: Bytes, version: ApiVersion) -> Result<Decoder, DecodeError> {
    let header_version = wire::request_header_version(R::is_flexible(version));
    let mut decoder = decoder(frame, REQUEST_ARRAY_MAX)?;
    RequestHeader::decode(&mut decoder, ApiVersion::new(header_version))?;
    Ok(decoder)
}

/// Appends a request to `out` as a whole frame.
pub fn encode_request<R: KafkaRequest>(
    out: &mut BytesMut,
    correlation_id: i32,
    client_id: &StrBytes,
    request: &R,
    version: i16,
) -> Result<(), EncodeError> {
    let limits = OutboundFrameLimits::new(i32::MAX as usize);
    let version = ApiVersion::new(version);
    wire::encode_request(out, correlation_id, Some(client_id.clone()), request, version, limits)
        .map(drop)
}

/// Decodes the response to `R` from a frame without its length, with its correlation id.
pub fn decode_response<R: RequestResponsePair>(
    frame: Bytes,
    version: i16,
) -> Result<(i32, R::Response), DecodeError> {
    let version = ApiVersion::new(version);
    let mut decoder = decoder(frame, DecodeLimits::default().max_array_elements)?;
    let header = ResponseHeader::decode(&mut decoder, header_version::<R::Response>(version))?;
    let response = R::Response::decode(&mut decoder, version)?;
    decoder.finish()?;
    Ok((header.correlation_id, response))
}

/// Encodes a response as a whole frame.
pub fn encode_response<R: KafkaResponse>(
    correlation_id: i32,
    response: &R,
    version: i16,
) -> Result<Bytes, EncodeError> {
    let version = ApiVersion::new(version);
    let mut out = BytesMut::with_capacity(128);
    out.put_u32(0);
    message!(ResponseHeader { correlation_id })
        .encode_into(&mut out, header_version::<R>(version))?;
    response.encode_into(&mut out, version)?;
    let length = (out.len() - LENGTH_BYTES) as u32;
    out[..LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
    Ok(out.freeze())
}

fn header_version<R: KafkaResponse>(version: ApiVersion) -> ApiVersion {
    let flexible = <R as KafkaMessage>::is_flexible(version);
    ApiVersion::new(wire::response_header_version(R::API_KEY, version, flexible))
}

/// The caller has bounded the frame, and nothing inside it can be longer.
fn decoder(frame: Bytes, array_max: usize) -> Result<Decoder, DecodeError> {
    let mut limits = DecodeLimits::default();
    limits.max_frame_bytes = frame.len();
    limits.max_bytes_bytes = frame.len();
    limits.max_string_bytes = i16::MAX as usize;
    limits.max_array_elements = array_max;
    limits.max_tagged_fields = 64;
    Decoder::new(frame, limits)
}
