//! Reads ahead, so that small frames share a system call.
//!
//! Invariant: it holds no buffer while it waits, so an idle connection costs none.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Poll, ready};

use bytes::{Buf, BufMut, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

const AHEAD_BYTES: usize = 8 << 10;

/// The end of the stream is an error to every call.
pub struct Intake<R> {
    from: R,
    ahead: Bytes,
}

impl<R: AsyncRead + Unpin> Intake<R> {
    pub fn new(from: R) -> Self {
        Intake { from, ahead: Bytes::new() }
    }

    /// Waits until there is something to take, and returns how much.
    pub async fn arrival(&mut self) -> io::Result<usize> {
        if self.ahead.is_empty() {
            self.ahead = Bytes::new();
            let read = poll_fn(|context| {
                let mut room = [MaybeUninit::uninit(); AHEAD_BYTES];
                let mut room = ReadBuf::uninit(&mut room);
                ready!(Pin::new(&mut self.from).poll_read(context, &mut room))?;
                Poll::Ready(io::Result::Ok(Bytes::copy_from_slice(room.filled())))
            });
            self.ahead = read.await?;
        }
        some(self.ahead.len())
    }

    pub async fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let (mut array, mut filled) = ([0; N], 0);
        while filled < N {
            let count = self.arrival().await?.min(N - filled);
            self.ahead.copy_to_slice(&mut array[filled..][..count]);
            filled += count;
        }
        Ok(array)
    }

    /// Adds some bytes to `to`, within its capacity and up to a length of `end`.
    pub async fn append(&mut self, to: &mut Vec<u8>, end: usize) -> io::Result<usize> {
        let room = to.capacity().min(end) - to.len();
        if self.ahead.is_empty() && room >= AHEAD_BYTES {
            self.ahead = Bytes::new();
            return some(self.from.read_buf(&mut to.limit(room)).await?);
        }
        let count = self.arrival().await?.min(room);
        to.extend_from_slice(&self.ahead[..count]);
        self.ahead.advance(count);
        Ok(count)
    }
}

fn some(count: usize) -> io::Result<usize> {
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
}
