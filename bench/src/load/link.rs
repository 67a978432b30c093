//! A pipelined connection that times its requests, and reads every reply into one buffer.
//!
//! Invariant: it offers one TLS version and one cipher suite, so both brokers do the same work.

use std::collections::VecDeque;
use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use larch_protocol::frame::{self, LENGTH_BYTES, RequestHead};
use larch_protocol::tls;
use larch_protocol::wire::RequestResponsePair;
use larch_tests::PATIENCE;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_256_GCM_SHA384;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::frames::Frames;

/// Room for the replies to all Produce requests in flight. Larger reads go past it.
const PLAIN_READ_BYTES: usize = 1 << 10;
const TLS_READ_BYTES: usize = 256 << 10;
/// The correlation id ends a request's fixed head.
const HEAD_END: usize = LENGTH_BYTES + RequestHead::BYTES;

enum Stream {
    Plain(BufReader<TcpStream>),
    Tls(Box<StreamOwned<ClientConnection, ReadAhead>>),
}

pub struct Link {
    stream: Stream,
    next_id: i32,
    /// The correlation id and due time of each request that awaits its reply.
    awaited: VecDeque<(i32, Instant)>,
    frames: Frames,
}

impl Link {
    /// Connects, and if an authority is given, completes the TLS handshake.
    pub fn open(address: &str, ca: Option<&Path>) -> Result<Link> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let stream = match ca {
            Some(ca) => handshake(socket, ca)?,
            None => Stream::Plain(BufReader::with_capacity(PLAIN_READ_BYTES, socket)),
        };
        Ok(Link { stream, next_id: 0, awaited: VecDeque::new(), frames: Frames::new() })
    }

    /// How many requests await their replies.
    pub fn in_flight(&self) -> usize {
        self.awaited.len()
    }

    /// Whether bytes have left the socket and not been used, so that a poll would miss them.
    pub fn has_read_ahead(&self) -> bool {
        !self.reader().buffer().is_empty()
    }

    /// Writes the next correlation id into a request's frame, and sends it. Its latency counts
    /// from `due`.
    pub fn send(&mut self, frame: &mut [u8], due: Instant) -> Result<()> {
        frame[HEAD_END - size_of::<i32>()..HEAD_END].copy_from_slice(&self.next_id.to_be_bytes());
        self.awaited.push_back((self.next_id, due));
        self.next_id += 1;
        let sent = match &mut self.stream {
            Stream::Plain(socket) => socket.get_mut().write_all(frame),
            Stream::Tls(stream) => stream.write_all(frame).and_then(|()| stream.flush()),
        };
        sent.context("cannot send a request")
    }

    /// Reads the reply to the oldest request, and gives the time since that was due. The reply
    /// shares the link's buffer: drop it before the next call.
    pub fn receive<R: RequestResponsePair>(
        &mut self,
        version: i16,
    ) -> Result<(R::Response, Duration)> {
        let oldest = self.awaited.pop_front();
        let (awaited, due) =
            oldest.context("the server closed the connection, or spoke unasked")?;
        let stream: &mut dyn Read = match &mut self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => stream,
        };
        let frame = self.frames.read(stream).with_context(|| format!("no reply to {}", R::NAME))?;
        let latency = due.elapsed();
        let (id, reply) = frame::decode_response::<R>(frame, version)?;
        ensure!(id == awaited, "request {id} was answered before request {awaited}");
        Ok((reply, latency))
    }

    fn reader(&self) -> &BufReader<TcpStream> {
        match &self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => &stream.sock.0,
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader().get_ref().as_fd()
    }
}

fn handshake(socket: TcpStream, ca: &Path) -> Result<Stream> {
    let cipher_suites = vec![TLS13_AES_256_GCM_SHA384];
    let provider = CryptoProvider { cipher_suites, ..Arc::unwrap_or_clone(tls::provider()) };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(tls::load_certificates(ca)?);
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut session = ClientConnection::new(config.into(), socket.peer_addr()?.ip().into())?;
    let mut socket = ReadAhead(BufReader::with_capacity(TLS_READ_BYTES, socket));
    while session.is_handshaking() {
        session.complete_io(&mut socket).context("the TLS handshake failed")?;
    }
    Ok(Stream::Tls(StreamOwned::new(session, socket).into()))
}

/// rustls reads a few KiB at a time, and a system call for each would make this side the limit.
struct ReadAhead(BufReader<TcpStream>);

impl Read for ReadAhead {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }
}

impl Write for ReadAhead {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.get_mut().flush()
    }
}
