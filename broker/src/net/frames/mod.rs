//! Reads request frames.
//!
//! Invariant: a frame's memory is paid for before it is allocated. As a rule it grows to twice
//! what has arrived, whatever length the frame claims; [`Instalments`] has the exceptions.

use std::sync::Arc;

use bytes::Bytes;
use larch_protocol::frame::{self, LENGTH_BYTES, RequestHead};
use larch_protocol::tls::looks_like_tls;
use larch_protocol::versions::Api;
use tokio::io::AsyncRead;

use super::Ending;
use super::budget::{Budget, Charge, Instalments};
use crate::quotas::Meter;

mod intake;
mod progress;

use intake::Intake;
use progress::Progress;

/// What a request costs besides its bytes while it waits for its reply.
const OVERHEAD_BYTES: usize = 1024;
/// How much larger than its frame a decoded request can be, with its reply. Records do not grow.
const GROWTH: usize = 10;

/// A request that has been read.
pub struct Frame {
    pub api: Api,
    pub head: RequestHead,
    /// All of it but the length.
    pub bytes: Bytes,
    /// The quota that its records count against.
    pub meter: Meter,
}

pub struct Frames<R> {
    from: Intake<R>,
    budget: Arc<Budget>,
    bytes_max: usize,
}

/// A request of which only the start has been read.
pub struct Arriving {
    pub api: Api,
    head: RequestHead,
    length: usize,
    bytes: Vec<u8>,
    paid: Instalments,
}

impl<R: AsyncRead + Unpin> Frames<R> {
    pub fn new(from: R, budget: Arc<Budget>, bytes_max: usize) -> Self {
        Frames { from: Intake::new(from), budget, bytes_max }
    }

    /// Waits for the first byte of a frame. Nothing is lost if the wait is given up.
    pub async fn arrival(&mut self) -> Result<(), Ending> {
        self.from.arrival().await.map(drop).map_err(Ending::Disconnected)
    }

    /// Reads and checks a frame's length and head.
    pub async fn begin(&mut self) -> Result<Arriving, Ending> {
        let mut progress = Progress::new(&self.budget);
        let prefix = progress.watch(0, self.from.array()).await?;
        let length = check_length(prefix, self.bytes_max, "limits.request_bytes")?;
        let start = progress.watch(0, self.from.array()).await?;
        let head = RequestHead::parse(&start);
        let api = Api::from_key(head.api_key).ok_or_else(|| {
            Ending::Refused(format!("request key {} is not one that Larch serves", head.api_key))
        })?;
        if length > api.frame_bytes_max() {
            let (name, most) = (api.name(), api.frame_bytes_max());
            let problem = format!("a {name} frame of {length} bytes is over its limit of {most}");
            return Err(Ending::Refused(problem));
        }
        let cost = if api == Api::Produce { length } else { length * GROWTH };
        let paid = self.budget.instalments(cost + OVERHEAD_BYTES);
        Ok(Arriving { api, head, length, bytes: start.into(), paid })
    }

    /// Reads as far as the client id, and no further: a client that is over its quota must wait
    /// without holding memory.
    pub async fn client_id<'a>(&mut self, frame: &'a mut Arriving) -> Result<&'a str, Ending> {
        while frame.bytes.len() < frame::client_id_end(&frame.bytes).min(frame.length) {
            let end = frame::client_id_end(&frame.bytes).min(frame.length);
            self.read_to(frame, end).await?;
        }
        Ok(frame::client_id(&frame.bytes))
    }

    /// Reads the rest.
    pub async fn finish(
        &mut self,
        mut frame: Arriving,
        meter: Meter,
    ) -> Result<(Frame, Charge), Ending> {
        let length = frame.length;
        frame.paid.pay_if_spare();
        self.read_to(&mut frame, length).await?;
        let Arriving { api, head, bytes, mut paid, .. } = frame;
        paid.pay_up_to(usize::MAX).await;
        let mut charge = paid.into_charge();
        // A batch that has been written or refused costs nothing while its reply waits its turn.
        Ok((Frame { api, head, bytes: charge.attach(bytes), meter }, charge))
    }

    async fn read_to(&mut self, frame: &mut Arriving, end: usize) -> Result<(), Ending> {
        let Arriving { bytes, paid, .. } = frame;
        let mut progress = Progress::new(&self.budget);
        while bytes.len() < end {
            if bytes.len() == bytes.capacity() {
                let arrived = progress.watch(paid.paid_bytes(), self.from.arrival()).await?;
                let doubled = (2 * (bytes.len() + arrived)).min(end);
                progress.excuse(paid.pay_up_to(doubled)).await;
                bytes.reserve_exact(if paid.is_complete() { end } else { doubled } - bytes.len());
            }
            let count = progress.watch(paid.paid_bytes(), self.from.append(bytes, end)).await?;
            progress.advance(count);
        }
        Ok(())
    }
}

/// `key` names the limit, which is `most` bytes.
pub fn check_length(prefix: [u8; LENGTH_BYTES], most: usize, key: &str) -> Result<usize, Ending> {
    let length = i32::from_be_bytes(prefix);
    Err(Ending::Refused(match usize::try_from(length) {
        Ok(length) if (RequestHead::BYTES..=most).contains(&length) => return Ok(length),
        _ if prefix == super::peers::MAGIC => {
            "it is a peer, and this listener is for clients; peers use cluster.bind".into()
        }
        _ if looks_like_tls(&prefix) => "the client speaks TLS, and this port does not".into(),
        Ok(length) if length > most => {
            format!("a frame of {length} bytes is over {key}, {most}")
        }
        _ => format!("a frame cannot be {length} bytes long"),
    }))
}
