//! A blocking Kafka connection that sends exactly what it is told to, and never retries.

pub mod keyed;
mod login;
pub mod numbered;
mod records;
pub mod request;
mod shortcuts;
pub mod transactor;

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::path::Path;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use larch_protocol::wire::RequestResponsePair;
use larch_protocol::{frame, tls};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

pub use login::{ADMIN, ADMIN_PASSWORD, Door};
pub use records::{Record, batch, batch_of, headers_in, records_in, reseal};

use crate::{PATIENCE, Pki};

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// A connection to one listener. Its [`Read`] and [`Write`] carry raw bytes.
pub struct Connection {
    stream: Box<dyn Stream>,
    socket: TcpStream,
    next_id: i32,
    /// The correlation id and version of each request that awaits its reply.
    awaited: VecDeque<(i32, i16)>,
}

impl Connection {
    /// Connects, over TLS if an authority is given.
    pub fn open(address: &str, ca: Option<&Path>) -> io::Result<Connection> {
        Connection::open_with(address, ca.map(|ca| tls_config(ca, None)))
    }

    /// Connects, over TLS if its settings are given.
    pub fn open_with(address: &str, tls: Option<Arc<ClientConfig>>) -> io::Result<Connection> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let stream: Box<dyn Stream> = match tls {
            None => Box::new(socket.try_clone()?),
            Some(config) => {
                let host = ServerName::from(socket.peer_addr()?.ip());
                let session = ClientConnection::new(config, host).unwrap();
                Box::new(StreamOwned::new(session, socket.try_clone()?))
            }
        };
        Ok(Connection { stream, socket, next_id: 1, awaited: VecDeque::new() })
    }

    /// Sends a request and reads its reply.
    #[track_caller]
    pub fn call<R: RequestResponsePair>(&mut self, request: &R, version: i16) -> R::Response {
        self.send(request, version);
        self.receive::<R>()
    }

    /// As [`Connection::call`], for a connection that may break.
    pub fn try_call<R: RequestResponsePair>(
        &mut self,
        request: &R,
        version: i16,
    ) -> io::Result<R::Response> {
        let id = self.write_request(request, version)?;
        self.awaited.push_back((id, version));
        self.try_receive::<R>()
    }

    /// Sends a request whose reply a later [`Connection::receive`] reads.
    #[track_caller]
    pub fn send<R: RequestResponsePair>(&mut self, request: &R, version: i16) {
        let id = self.write_request(request, version).expect("the request is sent");
        self.awaited.push_back((id, version));
    }

    /// Sends a request that gets no reply: Produce with `acks=0`.
    #[track_caller]
    pub fn send_unanswered<R: RequestResponsePair>(&mut self, request: &R, version: i16) {
        self.write_request(request, version).expect("the request is sent");
    }

    /// Reads the next reply, and asserts that it answers the oldest request.
    #[track_caller]
    pub fn receive<R: RequestResponsePair>(&mut self) -> R::Response {
        match self.try_receive::<R>() {
            Ok(response) => response,
            Err(cause) => panic!("no reply to {}: {cause}", R::NAME),
        }
    }

    /// As [`Connection::receive`], for a connection that may break.
    #[track_caller]
    pub fn try_receive<R: RequestResponsePair>(&mut self) -> io::Result<R::Response> {
        let (awaited, version) = self.awaited.pop_front().expect("a request awaits its reply");
        let (id, response) = frame::decode_response::<R>(self.read_frame()?, version)
            .unwrap_or_else(|cause| panic!("bad reply to {} v{version}: {cause}", R::NAME));
        assert_eq!(id, awaited, "replies come in the order of their requests");
        Ok(response)
    }

    /// Reads one frame, and returns it without its length.
    pub fn read_frame(&mut self) -> io::Result<Bytes> {
        let mut length = [0; frame::LENGTH_BYTES];
        self.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.read_exact(&mut frame)?;
        Ok(frame.into())
    }

    /// Tells the broker that nothing more will be sent.
    pub fn finish_sending(&self) {
        // This fails only if the broker has closed the connection first.
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    /// Waits for the broker to close the connection, and returns what it sent before that.
    #[track_caller]
    pub fn wait_closed(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        if let Err(cause) = self.read_to_end(&mut rest) {
            let timed_out = matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut);
            assert!(!timed_out, "the broker left the connection open");
        }
        rest
    }

    /// The socket underneath, for its options and address.
    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    fn write_request<R: RequestResponsePair>(
        &mut self,
        request: &R,
        version: i16,
    ) -> io::Result<i32> {
        let id = self.next_id;
        self.next_id += 1;
        self.write_all(&encode(id, request, version))?;
        self.flush().map(|()| id)
    }
}

impl Read for Connection {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.stream.read(into)
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

/// TLS that trusts `ca`, and shows `certificate` if asked. Connections that share it resume each
/// other's sessions where the server allows.
pub fn tls_config(ca: &Path, certificate: Option<&Pki>) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(tls::load_certificates(ca).unwrap());
    let config = ClientConfig::builder_with_provider(tls::provider());
    let config = config.with_safe_default_protocol_versions().unwrap();
    let config = config.with_root_certificates(roots);
    Arc::new(match certificate {
        None => config.with_no_client_auth(),
        Some(Pki { cert, key, .. }) => {
            let (chain, key) = (tls::load_certificates(cert), tls::load_private_key(key));
            config.with_client_auth_cert(chain.unwrap(), key.unwrap()).unwrap()
        }
    })
}

/// A request as a whole frame.
pub fn encode<R: RequestResponsePair>(correlation_id: i32, request: &R, version: i16) -> Vec<u8> {
    let mut out = BytesMut::new();
    frame::encode_request(&mut out, correlation_id, &"larch-tests".into(), request, version)
        .unwrap_or_else(|cause| panic!("cannot encode {} v{version}: {cause}", R::NAME));
    out.into()
}
