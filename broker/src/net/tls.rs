//! The TLS send path: regions are read, encrypted and written in bounded chunks.
//!
//! The read and the write are separate calls, so a failed read is a typed `FileReadError`.

use std::io;
use std::sync::Arc;

use larch_storage::disk::File;
use larch_storage::health::SendFailure;
use larch_storage::log::Region;
use prometheus_client::metrics::counter::Counter;
use tokio::io::{AsyncWriteExt, WriteHalf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::budget::{Budget, Charge};
use super::transport::{SendError, Transport, give_way, is_in_the_way, open_cold};
use crate::dirs::DirRun;

/// Small enough to stay in a core's cache from the read to the write.
pub const CHUNK_BYTES: usize = 256 << 10;
/// One TLS record. A connection may always have this much, however little of the budget is left.
const RECORD_BYTES: usize = 16 << 10;

pub struct Tls {
    half: WriteHalf<TlsStream<TcpStream>>,
    budget: Arc<Budget>,
    /// Plaintext on its way out. It is given back at each flush, so an idle connection holds none.
    chunk: Chunk,
    sent_bytes: Counter,
}

#[derive(Default)]
struct Chunk {
    bytes: Vec<u8>,
    filled: usize,
    /// Covers a large chunk and its encrypted copy.
    charge: Option<Charge>,
}

impl Tls {
    pub fn new(half: WriteHalf<TlsStream<TcpStream>>, budget: Arc<Budget>, sent: Counter) -> Tls {
        Tls { half, budget, chunk: Chunk::default(), sent_bytes: sent }
    }

    /// Makes room for some of `wanted` more bytes, and returns for how many.
    async fn room_for(&mut self, wanted: usize) -> io::Result<usize> {
        let needed = self.chunk.filled + wanted;
        if needed > RECORD_BYTES && self.chunk.charge.is_none() {
            self.chunk.charge = self.budget.take_spare(2 * CHUNK_BYTES);
        }
        let capacity = if self.chunk.charge.is_some() { CHUNK_BYTES } else { RECORD_BYTES };
        if self.chunk.filled == capacity {
            self.write_chunk().await?;
        }
        let end = capacity.min(self.chunk.filled + wanted);
        if self.chunk.bytes.len() < end {
            self.chunk.bytes.resize(end, 0);
        }
        Ok(end - self.chunk.filled)
    }

    /// Flushing each time keeps at most one encrypted chunk in memory.
    async fn write_chunk(&mut self) -> io::Result<()> {
        let filled = std::mem::take(&mut self.chunk.filled);
        let write = async {
            self.half.write_all(&self.chunk.bytes[..filled]).await?;
            self.half.flush().await
        };
        self.budget.unless_stalled(write).await
    }

    /// Fills the chunk's next `count` bytes on a reader thread, which opens the file if need be.
    async fn read_cold(
        &mut self,
        region: &Region,
        count: usize,
        file: Option<Arc<dyn File>>,
        dir: &DirRun,
    ) -> Result<Arc<dyn File>, SendError> {
        let (mut chunk, region) = (std::mem::take(&mut self.chunk), region.clone());
        let verifies = dir.verifies_reads;
        let read = move || {
            let file = open_cold(&region, count, file, verifies)?;
            region.read(&*file, &mut chunk.bytes[chunk.filled..][..count])?;
            Ok::<_, SendError>((file, chunk))
        };
        let (file, chunk) = dir.read(read).await??;
        self.chunk = chunk;
        Ok(file)
    }
}

impl Transport for Tls {
    const TELLS_SIDES_APART: bool = true;

    async fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(self.room_for(bytes.len()).await?);
            self.chunk.bytes[self.chunk.filled..][..now.len()].copy_from_slice(now);
            self.chunk.filled += now.len();
            bytes = later;
        }
        Ok(())
    }

    async fn flush(&mut self) -> io::Result<()> {
        if self.chunk.filled > 0 {
            self.write_chunk().await?;
        }
        self.chunk = Chunk::default();
        Ok(())
    }

    async fn send(&mut self, region: &mut Region, dir: &DirRun) -> Result<(), SendError> {
        let mut opened: Option<Arc<dyn File>> = None;
        while !region.is_empty() {
            let room = self.room_for(region.len()).await;
            let room = room.map_err(|cause| SendError::Failed(SendFailure::Send(cause)))?;
            let into = &mut self.chunk.bytes[self.chunk.filled..][..room];
            let file = opened.clone().or_else(|| region.open_now());
            let file = file.filter(|_| dir.trusts(region, room));
            let cached =
                file.as_ref().and_then(|file| file.read_cached_at(into, region.position()));
            opened = match cached {
                Some(_) => file,
                None => Some(self.read_cold(region, room, opened, dir).await?),
            };
            let count = cached.unwrap_or(room);
            self.chunk.filled += count;
            region.advance(count);
            self.sent_bytes.inc_by(count as u64);
            if !region.is_empty() && is_in_the_way(region, dir) {
                give_way().await;
            }
        }
        Ok(())
    }
}
