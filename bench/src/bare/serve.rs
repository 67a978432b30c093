//! The bare loops themselves: a blocking thread for each connection, and a file for each partition.
//!
//! They speak just enough Produce and Fetch for the generator, and check, index and remember nothing.
//! All batches of a partition are alike, so an offset gives a position.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use larch_protocol::batch::Header;
use larch_protocol::frame::{self, LENGTH_BYTES, RequestHead};
use larch_protocol::wire::fetch_response::{FetchableTopicResponse, PartitionData};
use larch_protocol::wire::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use larch_protocol::wire::{FetchRequest, FetchResponse, ProduceRequest, ProduceResponse};
use larch_protocol::{message, tls};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::sendfile::sendfile;
use nix::sys::socket::{MsgFlags, send};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::frames::Frames;
use crate::load::only;

const PRODUCE_KEY: i16 = 0;
/// Read and encrypted at a time. It stays in a core's cache.
const CHUNK_BYTES: usize = 256 << 10;
/// What follows the records in a Fetch reply: no tagged fields for partition, topic and reply.
const TRAILER: [u8; 3] = [0; 3];

#[derive(clap::Args)]
pub struct Options {
    dir: PathBuf,
    cert: PathBuf,
    key: PathBuf,
    plain_address: String,
    tls_address: String,
    partitions: usize,
    /// Acknowledge only what is synced
    #[arg(long)]
    sync: bool,
}

pub fn segment(dir: &Path, partition: usize) -> PathBuf {
    dir.join(format!("{partition}.log"))
}

/// Serves until the process is killed.
pub fn serve(options: &Options) -> Result<()> {
    let create = |partition| {
        let file = File::create_new(segment(&options.dir, partition))?;
        Ok(Mutex::new(Log { file, end: 0, header: Header::default() }))
    };
    let logs = (0..options.partitions).map(create).collect::<Result<_>>()?;
    let logs = &Logs { logs, sync: options.sync };
    let config = ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(
            tls::load_certificates(&options.cert)?,
            tls::load_private_key(&options.key)?,
        )?;
    // The parent waits for the plaintext listener, so that comes last.
    let secure = TcpListener::bind(&options.tls_address)?;
    let plain = TcpListener::bind(&options.plain_address)?;
    thread::scope(|scope| {
        for (listener, config) in [(secure, Some(Arc::new(config))), (plain, None)] {
            scope.spawn(move || {
                for socket in listener.incoming().flatten() {
                    let config = config.clone();
                    scope.spawn(move || {
                        if let Err(cause) = logs.converse(socket, config) {
                            eprintln!("bare loop: {cause:#}");
                        }
                    });
                }
            });
        }
    });
    Ok(())
}

struct Logs {
    logs: Vec<Mutex<Log>>,
    sync: bool,
}

struct Log {
    file: File,
    end: i64,
    /// That of the last batch.
    header: Header,
}

impl Logs {
    fn converse(&self, socket: TcpStream, config: Option<Arc<ServerConfig>>) -> Result<()> {
        socket.set_nodelay(true)?;
        let mut stream = match config {
            None => Stream::Plain(socket),
            Some(config) => {
                let mut session = ServerConnection::new(config)?;
                session.set_buffer_limit(None);
                Stream::Tls(StreamOwned::new(session, socket).into(), vec![0; CHUNK_BYTES])
            }
        };
        let (mut frames, mut replies, mut unsynced) = (Frames::new(), Vec::new(), BTreeSet::new());
        loop {
            let frame = match frames.read(stream.reader()) {
                Err(cause) if is_hang_up(cause.kind()) => return Ok(()),
                frame => frame?,
            };
            let head = RequestHead::parse(frame.first_chunk().context("a short frame")?);
            let (PRODUCE_KEY, Stream::Plain(socket)) = (head.api_key, &mut stream) else {
                self.fetch(head, frame, &mut stream)?;
                continue;
            };
            let partition = self.append(head, frame, &mut replies)?;
            if self.sync {
                unsynced.insert(partition);
                // One sync covers all that has arrived, as a broker's may.
                let mut more = [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
                if poll(&mut more, PollTimeout::ZERO)? > 0 {
                    continue;
                }
                while let Some(partition) = unsynced.pop_first() {
                    self.log(partition)?.file.sync_data()?;
                }
            }
            socket.write_all(&replies)?;
            replies.clear();
        }
    }

    /// Writes a request's batch, adds its reply to `replies`, and gives its partition.
    fn append(&self, head: RequestHead, frame: Bytes, replies: &mut Vec<u8>) -> Result<i32> {
        let request: ProduceRequest = frame::decode_request(frame, head.version)?;
        let data = only(&only(&request.topic_data)?.partition_data)?;
        let (index, batch) = (data.index, data.records.as_deref().unwrap_or_default());
        let mut log = self.log(index)?;
        log.header = Header::parse(batch)?;
        let (base_offset, stamp) = (log.end, log.end.to_be_bytes());
        let parts = [IoSlice::new(&stamp), IoSlice::new(&batch[stamp.len()..])];
        ensure!(log.file.write_vectored(&parts)? == batch.len(), "a short write");
        log.end += i64::from(log.header.record_count);

        let partition_responses = vec![message!(PartitionProduceResponse { index, base_offset })];
        let responses = vec![message!(TopicProduceResponse { partition_responses })];
        let reply = message!(ProduceResponse { responses });
        replies.extend(&frame::encode_response(head.correlation_id, &reply, head.version)?);
        Ok(index)
    }

    fn fetch(&self, head: RequestHead, frame: Bytes, stream: &mut Stream) -> Result<()> {
        let request: FetchRequest = frame::decode_request(frame, head.version)?;
        let asked = only(&only(&request.topics)?.partitions)?;
        let log = self.log(asked.partition)?;
        ensure!((0..log.end).contains(&asked.fetch_offset), "a fetch outside the log");
        let Header { record_count, batch_bytes, .. } = log.header;
        let position = |offset: i64| offset / i64::from(record_count) * batch_bytes as i64;
        let start = position(asked.fetch_offset);
        let end = position(log.end).min(start + i64::from(asked.partition_max_bytes));
        stream.reply(&fetch_head(head, log.end, (end - start) as usize)?, &log.file, start..end)
    }

    fn log(&self, partition: i32) -> Result<MutexGuard<'_, Log>> {
        let log = self.logs.get(partition as usize).context("no such partition")?;
        Ok(log.lock().expect("no thread panics"))
    }
}

fn is_hang_up(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset)
}

/// A Fetch reply up to its records, which the encoder would copy.
fn fetch_head(head: RequestHead, high_watermark: i64, record_bytes: usize) -> Result<Vec<u8>> {
    let partitions = vec![message!(PartitionData { high_watermark, records: Some(Bytes::new()) })];
    let responses = vec![message!(FetchableTopicResponse { partitions })];
    let empty = message!(FetchResponse { responses });
    let mut bytes = Vec::from(frame::encode_response(head.correlation_id, &empty, head.version)?);
    bytes.truncate(bytes.len() - TRAILER.len() - 1);
    let mut varint = record_bytes + 1;
    while varint >= 0x80 {
        bytes.push(varint as u8 | 0x80);
        varint >>= 7;
    }
    bytes.push(varint as u8);
    let length = (bytes.len() - LENGTH_BYTES + record_bytes + TRAILER.len()) as u32;
    bytes[..LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
    Ok(bytes)
}

enum Stream {
    Plain(TcpStream),
    /// With the buffer that the file is read into.
    Tls(Box<StreamOwned<ServerConnection, TcpStream>>, Vec<u8>),
}

impl Stream {
    fn reader(&mut self) -> &mut dyn Read {
        match self {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream, _) => stream,
        }
    }

    /// Sends `head`, a region of `file` and the trailer.
    fn reply(&mut self, head: &[u8], file: &File, region: Range<i64>) -> Result<()> {
        let Range { start: mut at, end } = region;
        match self {
            Stream::Plain(socket) => {
                let more = MsgFlags::from_bits_retain(nix::libc::MSG_MORE);
                let sent = send(socket.as_raw_fd(), head, more)?;
                socket.write_all(&head[sent..])?;
                while at < end {
                    let count = (end - at) as usize;
                    ensure!(sendfile(&*socket, file, Some(&mut at), count)? > 0, "a short file");
                }
                socket.write_all(&TRAILER)?;
            }
            Stream::Tls(stream, chunk) => {
                stream.conn.writer().write_all(head)?;
                while at < end {
                    let chunk = &mut chunk[..CHUNK_BYTES.min((end - at) as usize)];
                    file.read_exact_at(chunk, at as u64)?;
                    at += chunk.len() as i64;
                    stream.conn.writer().write_all(chunk)?;
                    if at == end {
                        stream.conn.writer().write_all(&TRAILER)?;
                    }
                    stream.flush()?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fetch_reply_sent_in_parts_decodes_as_a_whole() {
        let head = RequestHead { api_key: 1, version: 12, correlation_id: 7 };
        for count in [1, 126, 127, 70_000] {
            let records = vec![9; count];
            let whole = [&fetch_head(head, 64, count).unwrap()[..], &records, &TRAILER].concat();
            let frame = Frames::new().read(&mut &whole[..]).unwrap();
            let (id, reply) = frame::decode_response::<FetchRequest>(frame, 12).unwrap();
            let partition = &reply.responses[0].partitions[0];
            assert_eq!((id, partition.high_watermark), (7, 64));
            assert_eq!(partition.records.as_deref(), Some(&records[..]));
        }
    }
}
