//! Reads frames into one buffer, so that neither end of a load allocates for them.

use std::io::{self, Read};

use bytes::{Bytes, BytesMut};
use larch_protocol::frame::LENGTH_BYTES;

/// Twice the largest reply that the load asks for.
const FRAME_BYTES_MAX: usize = 2 << 20;

pub struct Frames {
    buffer: Bytes,
}

impl Frames {
    pub fn new() -> Frames {
        Frames { buffer: BytesMut::zeroed(FRAME_BYTES_MAX).freeze() }
    }

    /// The next frame, without its length. It shares the buffer: drop it before the next call.
    pub fn read(&mut self, stream: &mut dyn Read) -> io::Result<Bytes> {
        let mut length = [0; LENGTH_BYTES];
        stream.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        if length > FRAME_BYTES_MAX {
            let why = format!("a frame of {length} bytes is more than the load asks for");
            return Err(io::Error::other(why));
        }
        let buffer = std::mem::take(&mut self.buffer).try_into_mut();
        let mut buffer = buffer.expect("the last frame was dropped");
        let read = stream.read_exact(&mut buffer[..length]);
        self.buffer = buffer.freeze();
        read.map(|()| self.buffer.slice(..length))
    }
}
