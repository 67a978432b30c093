//! One pipelined connection to one broker.
//!
//! Invariant: requests leave in the order of the calls, and each reply goes to the request with
//! its correlation id. After the first failure every request, waiting or new, gets that failure.

mod dial;
mod login;
mod pump;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes, BytesMut};
use larch_protocol::frame::{self, LENGTH_BYTES};
use larch_protocol::message;
use larch_protocol::versions::Api;
use larch_protocol::wire::{
    ApiKey, ApiVersion, KafkaEncode, KafkaRequest, RequestHeader, RequestResponsePair, StrBytes,
};
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;

use self::dial::{Dialer, Versions};
pub(crate) use self::login::required_login;
use self::pump::{Outgoing, State};
use crate::{ClientConfig, Error, Result};

/// The longest pause that a broker can ask for at once.
const THROTTLE_MAX: Duration = Duration::from_secs(600);

/// A pipelined connection to one broker, which neither retries nor reconnects.
///
/// Each `send` queues its request before it returns, so requests leave in call order whenever
/// their futures are polled. Dropping a future drops only the reply. The caller bounds how many
/// requests are under way. The socket closes when the last clone and the last future are gone.
///
/// ```no_run
/// # async fn run() -> larch_client::Result<()> {
/// use larch_client::{ClientConfig, Connection};
/// use larch_protocol::{message, wire::MetadataRequest};
///
/// let connection = Connection::connect("127.0.0.1:9092", &ClientConfig::default()).await?;
/// let request = message!(MetadataRequest { topics: None });
/// let (newest, oldest) = (connection.send(&request), connection.send_at(&request, 1));
/// assert_eq!(newest.await?.brokers.len(), oldest.await?.brokers.len());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Connection(Arc<Inner>);

struct Inner {
    address: String,
    client_id: StrBytes,
    versions: Versions,
    queue: mpsc::UnboundedSender<Outgoing>,
    state: Arc<State>,
    pump: AbortHandle,
}

impl Connection {
    /// Connects to `address`, learns the broker's versions, and shakes hands for TLS and logs in if
    /// `config` asks for that. The broker list in `config` plays no part.
    pub async fn connect(address: &str, config: &ClientConfig) -> Result<Connection> {
        let (stream, versions) = Dialer::new(address, config)?.dial().await?;
        tracing::debug!("connected to {address}");
        let (queue, requests) = mpsc::unbounded_channel();
        let state = Arc::<State>::default();
        let pump = pump::run(stream, requests, address.to_owned(), config, state.clone());
        Ok(Connection(Arc::new(Inner {
            address: address.to_owned(),
            client_id: config.client_id.as_str().into(),
            versions,
            queue,
            state,
            pump: tokio::spawn(pump).abort_handle(),
        })))
    }

    /// The address that was dialled.
    pub fn address(&self) -> &str {
        &self.0.address
    }

    /// Whether the connection has ended.
    pub fn is_closed(&self) -> bool {
        self.0.state.failure.get().is_some() || self.0.queue.is_closed()
    }

    /// Notes the `throttle_time_ms` of a reply. The broker reads nothing meanwhile (KIP-219).
    pub(crate) fn throttle(&self, ms: i32) {
        if let Ok(ms @ 1..) = u64::try_from(ms) {
            tracing::debug!("{} holds this client to its quota for {ms} ms", self.address());
            let pause = Duration::from_millis(ms).min(THROTTLE_MAX);
            let mut until = self.0.state.throttled_until.lock();
            *until = Some(Instant::now() + pause).max(*until);
        }
    }

    /// Whether a pause that the broker asked for lasts until `moment`.
    pub(crate) fn is_throttled_at(&self, moment: Instant) -> bool {
        self.0.state.is_throttled_at(moment)
    }

    /// Ends the connection now, failing every request that is under way.
    pub fn close(&self) {
        self.failure();
        self.0.pump.abort();
    }

    /// The versions that the broker advertises for an API key.
    pub fn broker_versions(&self, api_key: i16) -> Option<RangeInclusive<i16>> {
        self.0.versions.get(&api_key).cloned()
    }

    /// The version that [`Connection::send`] uses: the highest that both ends speak.
    pub fn version<R: KafkaRequest>(&self) -> Result<i16> {
        negotiate::<R>(self.address(), &self.0.versions)
    }

    /// Queues a request at the negotiated version, and returns the future of its reply.
    pub fn send<R: RequestResponsePair>(
        &self,
        request: &R,
    ) -> impl Future<Output = Result<R::Response>> + Send + use<R> {
        self.exchange(request, self.version::<R>())
    }

    /// As [`Connection::send`], at the given version, whether or not the broker advertises it.
    pub fn send_at<R: RequestResponsePair>(
        &self,
        request: &R,
        version: i16,
    ) -> impl Future<Output = Result<R::Response>> + Send + use<R> {
        self.exchange(request, Ok(version))
    }

    /// As [`Connection::send`], at no version above `newest`.
    pub(crate) fn send_up_to<R: RequestResponsePair>(
        &self,
        request: &R,
        newest: i16,
    ) -> impl Future<Output = Result<R::Response>> + Send + use<R> {
        self.exchange(request, self.version::<R>().map(|version| version.min(newest)))
    }

    /// Queues a request that gets no reply: a Produce with `acks=0`. The future ends once the
    /// socket has taken it.
    pub fn send_without_reply<R: KafkaRequest>(
        &self,
        request: &R,
    ) -> impl Future<Output = Result<()>> + Send + use<R> {
        let frame = self.version::<R>().and_then(|version| self.encode(request, version));
        let written = self.enqueue(frame, false);
        async { written.await.map(drop) }
    }

    /// Queues `body` behind a version 1 request header, which has no tagged fields. The future
    /// gives what follows the correlation id in the reply.
    pub fn send_raw(
        &self,
        api_key: i16,
        version: i16,
        body: &[u8],
    ) -> impl Future<Output = Result<Bytes>> + Send + use<> {
        let reply = self.enqueue(self.encode_raw(ApiKey::new(api_key), version, body), true);
        async { Ok(reply.await?.slice(size_of::<i32>()..)) }
    }

    fn exchange<R: RequestResponsePair>(
        &self,
        request: &R,
        version: Result<i16>,
    ) -> impl Future<Output = Result<R::Response>> + Send + use<R> {
        let frame = version.clone().and_then(|version| self.encode(request, version));
        let (reply, this) = (self.enqueue(frame, true), self.clone());
        async move {
            let reply = reply.await?;
            decode::<R>(this.address(), reply, version?)
        }
    }

    fn encode<R: KafkaRequest>(&self, request: &R, version: i16) -> Result<BytesMut> {
        encode(&self.0.client_id, request, version)
    }

    fn encode_raw(&self, api_key: ApiKey, version: i16, body: &[u8]) -> Result<BytesMut> {
        let unfit = |cause: String| Error::Invalid(format!("cannot encode the request: {cause}"));
        let mut frame = BytesMut::with_capacity(body.len() + 64);
        frame.put_i32(0);
        message!(RequestHeader {
            request_api_key: api_key.value(),
            request_api_version: version,
            client_id: Some(self.0.client_id.clone()),
        })
        .encode_into(&mut frame, ApiVersion::new(1))
        .map_err(|cause| unfit(cause.to_string()))?;
        frame.put_slice(body);
        let length =
            i32::try_from(frame.len() - LENGTH_BYTES).map_err(|cause| unfit(cause.to_string()))?;
        frame[..LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
        Ok(frame)
    }

    fn enqueue(
        &self,
        frame: Result<BytesMut>,
        expects_reply: bool,
    ) -> impl Future<Output = Result<Bytes>> + Send + use<> {
        let (done, reply) = oneshot::channel();
        // A closed queue drops `done`, which the future then reports.
        let queued =
            frame.map(|frame| drop(self.0.queue.send(Outgoing { frame, expects_reply, done })));
        let this = self.clone();
        async move {
            queued?;
            reply.await.map_err(|_| this.failure())
        }
    }

    fn failure(&self) -> Error {
        let closed = || Error::Disconnected {
            address: self.0.address.clone(),
            cause: "this client closed it".into(),
        };
        self.0.state.failure.get_or_init(closed).clone()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.0.address).finish()
    }
}

/// The highest version that both ends speak.
fn negotiate<R: KafkaRequest>(address: &str, theirs: &Versions) -> Result<i16> {
    let key = R::API_KEY.value();
    let ours = |version: &i16| {
        R::supports(ApiVersion::new(*version))
            && Api::from_key(key).is_none_or(|api| api.serves(*version))
    };
    let shared = theirs.get(&key).and_then(|versions| versions.clone().rev().find(ours));
    shared.ok_or_else(|| Error::Unsupported { address: address.to_owned(), request: R::NAME })
}

/// A whole frame, with correlation id 0.
fn encode<R: KafkaRequest>(client_id: &StrBytes, request: &R, version: i16) -> Result<BytesMut> {
    let mut out = BytesMut::new();
    frame::encode_request(&mut out, 0, client_id, request, version).map_err(|cause| {
        Error::Invalid(format!("cannot encode {} v{version}: {cause}", R::NAME))
    })?;
    Ok(out)
}

fn decode<R: RequestResponsePair>(
    address: &str,
    reply: Bytes,
    version: i16,
) -> Result<R::Response> {
    let (_, response) = frame::decode_response::<R>(reply, version).map_err(|cause| {
        let cause = format!("it does not answer {} v{version}: {cause}", R::NAME);
        Error::Protocol { address: address.to_owned(), cause }
    })?;
    Ok(response)
}
