//! What careless clients send.

use std::io::Write;

use bytes::Bytes;
use larch_protocol::batch::HEADER_BYTES;
use larch_protocol::compression::Codec;
use larch_protocol::versions::Api;
use larch_tests::raw::{Connection, Record, batch_of, reseal};
use larch_tests::{Broker, Larch, PATIENCE, Transport};

pub const MIB: usize = 1 << 20;
/// The default of `limits.request_bytes`.
pub const REQUEST_BYTES: usize = 100 * MIB;
/// What a batch may decompress to by default.
pub const DECOMPRESSED_BYTES: usize = 64 * MIB;

/// Alternates between the transports, and has the patience to wait behind all the others.
pub fn connect(larch: &Larch, n: usize) -> Connection {
    let connection = larch.connect_over(Transport::BOTH[n % 2]);
    connection.socket().set_read_timeout(Some(4 * PATIENCE)).unwrap();
    connection.socket().set_write_timeout(Some(4 * PATIENCE)).unwrap();
    connection
}

/// Sends the length and head of a frame, and then `body_bytes` zeros.
pub fn begin_frame(connection: &mut Connection, api: Api, length: usize, body_bytes: usize) {
    let head = [api.key(), *api.versions().end(), 0, 1].map(i16::to_be_bytes).concat();
    connection.write_all(&[&(length as u32).to_be_bytes(), &head[..]].concat()).unwrap();
    connection.write_all(&vec![0; body_bytes]).unwrap();
    connection.flush().unwrap();
}

/// A batch that decompresses to just over [`DECOMPRESSED_BYTES`].
pub fn bomb(codec: Codec) -> Bytes {
    const SNAPPY_HEAD_BYTES: usize = 16;
    let packed = |bytes| {
        let mut packed = Vec::new();
        codec.compress(&vec![0; bytes], None, &mut packed);
        packed
    };
    let times = DECOMPRESSED_BYTES / MIB + 1;
    let body = match codec {
        Codec::None => unreachable!("it does not expand"),
        Codec::Gzip => packed(MIB).repeat(times),
        Codec::Lz4 => packed(times * MIB),
        Codec::Snappy => {
            let (one, head) = (packed(MIB), SNAPPY_HEAD_BYTES);
            [&one[..head], &one[head..].repeat(times)].concat()
        }
        Codec::Zstd => {
            // No size, a window of 128 MiB, and blocks that each repeat a zero 128 Ki times.
            let mut frame = vec![0x28, 0xb5, 0x2f, 0xfd, 0, 17 << 3];
            frame.extend([0b010, 0, 0x10, 0].repeat(8 * times));
            frame.extend([0b011, 0, 0x10, 0]);
            frame
        }
    };
    let mut batch = batch_of(&[Record::new("")], codec, None)[..HEADER_BYTES].to_vec();
    batch.extend(body);
    let length = batch.len() as u32 - 12;
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    reseal(batch)
}
