//! The task behind a connection: it writes queued frames and hands replies back.
//!
//! Invariant: the cause of a failure is recorded before any waiting request is dropped, so each
//! of them can report it.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes, BytesMut};
use larch_protocol::frame::LENGTH_BYTES;
use larch_protocol::tls::looks_like_tls;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::dial::Stream;
use crate::{ClientConfig, Error, Result};

/// Where a request's frame holds its correlation id: after length, API key and version.
const CORRELATION_AT: usize = LENGTH_BYTES + 4;

pub(super) struct Outgoing {
    pub frame: BytesMut,
    pub expects_reply: bool,
    pub done: oneshot::Sender<Bytes>,
}

/// What a connection's handles and its task both know.
#[derive(Default)]
pub(super) struct State {
    pub failure: OnceLock<Error>,
    /// When the last pause that the broker asked for is over.
    pub throttled_until: Mutex<Option<Instant>>,
}

impl State {
    pub fn is_throttled_at(&self, moment: Instant) -> bool {
        *self.throttled_until.lock() > Some(moment)
    }
}

type Awaited = (i32, oneshot::Sender<Bytes>);

/// Why a frame could not be read.
pub(super) enum ReadError {
    Io(io::Error),
    /// The bytes are a TLS record.
    Tls,
    /// The length is too short for a reply, or above the limit.
    Length(u32),
}

pub(super) fn run(
    stream: Box<dyn Stream>,
    mut requests: mpsc::UnboundedReceiver<Outgoing>,
    address: String,
    config: &ClientConfig,
    state: Arc<State>,
) -> impl Future<Output = ()> + use<> {
    let pump = Pump {
        address,
        patience: config.request_timeout,
        bytes_max: config.reply_bytes_max,
        state,
    };
    async move {
        let (reader, mut writer) = tokio::io::split(stream);
        let (expect, mut awaited) = mpsc::unbounded_channel();
        {
            // Pinned out here, so that the requests they hold outlive the recording of the cause.
            let mut writing = std::pin::pin!(pump.write(&mut writer, &mut requests, &expect));
            let mut reading = std::pin::pin!(pump.read(BufReader::new(reader), &mut awaited));
            let ended = tokio::select! {
                ended = &mut writing => ended,
                ended = &mut reading => ended,
            };
            if let Err((error, _request)) = ended {
                tracing::debug!("{error}");
                pump.state.failure.get_or_init(|| error);
                return;
            }
        }
        // A courtesy: nobody is left to hear of a failure.
        let _ = timeout(pump.patience, writer.shutdown()).await;
    }
}

struct Pump {
    address: String,
    patience: Duration,
    bytes_max: usize,
    state: Arc<State>,
}

/// A failure, with the request that met it.
type Failure = (Error, Option<oneshot::Sender<Bytes>>);

impl Pump {
    /// Ends well once every handle is gone.
    async fn write(
        &self,
        writer: &mut (impl AsyncWrite + Unpin),
        requests: &mut mpsc::UnboundedReceiver<Outgoing>,
        expect: &mpsc::UnboundedSender<Awaited>,
    ) -> Result<(), Failure> {
        let mut correlation_id = 0i32;
        while let Some(Outgoing { mut frame, expects_reply, done }) = requests.recv().await {
            correlation_id = correlation_id.wrapping_add(1) & i32::MAX;
            frame[CORRELATION_AT..][..4].copy_from_slice(&correlation_id.to_be_bytes());
            let on_written = if expects_reply {
                expect.send((correlation_id, done)).expect("the receiver outlives this future");
                None
            } else {
                Some(done)
            };
            match self.patiently(write_frame(writer, &frame)).await {
                Ok(Ok(())) => drop(on_written.map(|done| done.send(Bytes::new()))),
                Ok(Err(cause)) => return Err((self.lost(&cause), on_written)),
                Err(_) => return Err((self.silent(), on_written)),
            }
        }
        Ok(())
    }

    async fn read(
        &self,
        mut reader: BufReader<impl AsyncRead + Unpin>,
        awaited: &mut mpsc::UnboundedReceiver<Awaited>,
    ) -> Result<(), Failure> {
        loop {
            // Reading while idle notices a close before the next request is spent on it.
            let next = tokio::select! {
                biased;
                next = awaited.recv() => next,
                idle = reader.fill_buf() => match (idle, awaited.try_recv()) {
                    (_, Ok(next)) => Some(next),
                    (Ok([]), _) => return Err((self.lost(&io::ErrorKind::UnexpectedEof.into()), None)),
                    (Ok(_), _) => return Err((self.broken("nothing was asked".into()), None)),
                    (Err(cause), _) => return Err((self.lost(&cause), None)),
                },
            };
            let Some((correlation_id, done)) = next else { return Ok(()) };
            match self.read_reply(&mut reader, correlation_id).await {
                Ok(reply) => drop(done.send(reply)),
                Err(error) => return Err((error, Some(done))),
            }
        }
    }

    async fn read_reply(&self, reader: &mut (impl AsyncRead + Unpin), id: i32) -> Result<Bytes> {
        match self.patiently(read_frame(reader, self.bytes_max)).await {
            Ok(Ok(reply)) if reply.starts_with(&id.to_be_bytes()) => Ok(reply),
            Ok(Ok(_)) => Err(self.broken("it answers another request".into())),
            Ok(Err(ReadError::Io(cause))) => Err(self.lost(&cause)),
            Ok(Err(ReadError::Tls)) => Err(self.broken("it is a TLS record".into())),
            Ok(Err(ReadError::Length(bytes))) => Err(self.broken(format!(
                "it claims {bytes} bytes, and this client takes 4 to {}",
                self.bytes_max
            ))),
            Err(_) => Err(self.silent()),
        }
    }

    /// Gives up on `work` only after a whole timeout in which the broker was not throttling.
    async fn patiently<F: Future>(&self, work: F) -> Result<F::Output, Elapsed> {
        let mut work = std::pin::pin!(work);
        loop {
            let began = Instant::now();
            match timeout(self.patience, &mut work).await {
                Err(_) if self.state.is_throttled_at(began) => {}
                outcome => return outcome,
            }
        }
    }

    fn lost(&self, cause: &io::Error) -> Error {
        Error::Disconnected { address: self.address.clone(), cause: describe(cause) }
    }

    fn silent(&self) -> Error {
        Error::NoAnswer { address: self.address.clone() }
    }

    fn broken(&self, cause: String) -> Error {
        Error::Protocol { address: self.address.clone(), cause }
    }
}

pub(super) fn describe(cause: &io::Error) -> String {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => "the broker closed the connection".into(),
        _ => cause.to_string(),
    }
}

pub(super) async fn write_frame(
    to: &mut (impl AsyncWrite + Unpin),
    frame: &[u8],
) -> io::Result<()> {
    to.write_all(frame).await?;
    to.flush().await
}

/// Reads a frame without its length, straight into memory that is never zeroed or copied.
pub(super) async fn read_frame(
    from: &mut (impl AsyncRead + Unpin),
    bytes_max: usize,
) -> Result<Bytes, ReadError> {
    let claimed = from.read_u32().await.map_err(ReadError::Io)?;
    let length = claimed as usize;
    if !(size_of::<i32>()..=bytes_max).contains(&length) {
        let is_tls = looks_like_tls(&claimed.to_be_bytes());
        return Err(if is_tls { ReadError::Tls } else { ReadError::Length(claimed) });
    }
    let mut frame = BytesMut::with_capacity(length).limit(length);
    while frame.has_remaining_mut() {
        if from.read_buf(&mut frame).await.map_err(ReadError::Io)? == 0 {
            return Err(ReadError::Io(io::ErrorKind::UnexpectedEof.into()));
        }
    }
    Ok(frame.into_inner().freeze())
}
