//! The plaintext send path: regions go from the page cache to the socket by `sendfile`.
//!
//! `sendfile` waits for a cold page even on a non-blocking socket, so it runs here only for a range
//! that is known to be cached, and otherwise on one of the directory's reader threads.
//! With `verify_reads`, that thread first checks what has gone cold or stale since the lookup.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use larch_storage::disk::File;
use larch_storage::health::SendFailure;
use larch_storage::log::Region;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, MsgFlags, Shutdown};
use prometheus_client::metrics::counter::Counter;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;

use super::budget::Budget;
use super::transport::{SendError, Transport, give_way, is_in_the_way, open_cold};
use crate::dirs::DirRun;

/// Replies up to this size are gathered into one write.
const GATHER_BYTES: usize = 16 << 10;
/// One call's worth: enough to fill a socket's buffer, and little to ask the cache about.
const STEP_BYTES: usize = 2 << 20;
const SHORT_STEP_BYTES: usize = 128 << 10;

pub struct Plain {
    /// Shared with a reader thread, so that its descriptor cannot be reused under that thread.
    half: Arc<OwnedWriteHalf>,
    gathered: Vec<u8>,
    budget: Arc<Budget>,
    sent_bytes: Counter,
}

impl Plain {
    pub fn new(half: OwnedWriteHalf, budget: Arc<Budget>, sent_bytes: Counter) -> Plain {
        Plain { half: Arc::new(half), gathered: Vec::new(), budget, sent_bytes }
    }

    fn stream(&self) -> &TcpStream {
        (*self.half).as_ref()
    }

    async fn write_now(&self, mut bytes: &[u8], flags: MsgFlags) -> io::Result<()> {
        let stream = self.stream();
        while !bytes.is_empty() {
            let send =
                || Ok(socket::send(stream.as_raw_fd(), bytes, flags | MsgFlags::MSG_NOSIGNAL)?);
            bytes = &bytes
                [self.budget.unless_stalled(stream.async_io(Interest::WRITABLE, send)).await?..];
        }
        Ok(())
    }

    async fn write_gathered(&mut self, flags: MsgFlags) -> io::Result<()> {
        self.write_now(&self.gathered, flags).await?;
        self.gathered.clear();
        Ok(())
    }

    /// Waits until the socket has room. It asks the socket itself, because the runtime does not
    /// learn of it when a reader thread fills the buffer.
    async fn room(&self) -> io::Result<()> {
        let stream = self.stream();
        let ask = || {
            let mut socket = [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)];
            match poll(&mut socket, PollTimeout::ZERO)? {
                0 => Err(io::ErrorKind::WouldBlock.into()),
                _ => Ok(()),
            }
        };
        self.budget.unless_stalled(stream.async_io(Interest::WRITABLE, ask)).await
    }

    /// Sends from a reader thread. `file` is `None` until one has opened it for this region.
    async fn send_cold(
        &self,
        region: &Region,
        bytes: usize,
        file: Option<Arc<dyn File>>,
        dir: &DirRun,
    ) -> Result<(Arc<dyn File>, io::Result<usize>), SendError> {
        self.room().await.map_err(SendError::Socket)?;
        let (half, region, verifies) = (self.half.clone(), region.clone(), dir.verifies_reads);
        let send = move || {
            let file = open_cold(&region, bytes, file, verifies)?;
            let sent = file.send_to((*half).as_ref().as_fd(), region.position(), bytes);
            Ok((file, sent))
        };
        dir.read(send).await?
    }
}

impl Transport for Plain {
    /// One call reads the file and writes the socket, and its error may be either's.
    const TELLS_SIDES_APART: bool = false;

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.gathered.len() + bytes.len() > GATHER_BYTES {
            self.write_gathered(MsgFlags::empty()).await?;
        }
        if bytes.len() > GATHER_BYTES {
            return self.write_now(bytes, MsgFlags::empty()).await;
        }
        self.gathered.extend_from_slice(bytes);
        Ok(())
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.write_gathered(MsgFlags::empty()).await?;
        // An idle connection holds no buffer.
        self.gathered = Vec::new();
        Ok(())
    }

    async fn send(&mut self, region: &mut Region, dir: &DirRun) -> Result<(), SendError> {
        let more = MsgFlags::from_bits_retain(nix::libc::MSG_MORE);
        self.write_gathered(more).await.map_err(SendError::Socket)?;
        let (stream, mut opened) = (self.stream(), None);
        let gives_way = is_in_the_way(region, dir);
        let step_bytes = if gives_way { SHORT_STEP_BYTES } else { STEP_BYTES };
        while !region.is_empty() {
            let (position, bytes) = (region.position(), region.len().min(step_bytes));
            self.budget.unless_stalled(stream.writable()).await.map_err(SendError::Socket)?;
            let file = opened.clone().or_else(|| region.open_now());
            let file = file.filter(|_| dir.trusts(region, bytes));
            let sent = match file.filter(|file| file.is_cached(position, bytes as u64)) {
                Some(file) => {
                    let send = || file.send_to(stream.as_fd(), position, bytes);
                    let sent = stream.try_io(Interest::WRITABLE, send);
                    opened = Some(file);
                    sent
                }
                None => {
                    let (file, sent) = self.send_cold(region, bytes, opened, dir).await?;
                    opened = Some(file);
                    sent
                }
            };
            let count = match sent {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => continue,
                sent => sent,
            };
            let count = count.map_err(|cause| SendError::Failed(SendFailure::Send(cause)))?;
            region.advance(count);
            self.sent_bytes.inc_by(count as u64);
            if gives_way && !region.is_empty() {
                give_way().await;
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }
}

impl Drop for Plain {
    /// A reader thread that hangs still holds the socket, and the client should not wait for it.
    fn drop(&mut self) {
        let _already_closed = socket::shutdown(self.stream().as_raw_fd(), Shutdown::Both);
    }
}
