//! Reads request frames.
//!
//! Invariant: past its header, a frame's memory is paid for before it is allocated. As a rule it
//! grows to twice what has arrived, whatever length the frame claims; [`Instalments`] has the
//! exceptions.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use larch_controller::NAME_BYTES_MAX;
use larch_protocol::frame::{LENGTH_BYTES, RequestHead};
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
/// What each partition of a fetch takes until the reply is built.
const FETCH_ENTRY_BYTES: usize = 800;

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

/// A request of which only the start has been read. It holds none of the budget.
pub struct Arriving {
    pub api: Api,
    head: RequestHead,
    length: usize,
    bytes: Vec<u8>,
}

impl Arriving {
    /// What it takes from the budget, for the most that a frame of its length can name.
    pub fn cost_bytes(&self) -> usize {
        let fetch_entry_wire_bytes = match self.head.version {
            ..5 => 16,
            5..9 => 24,
            9..12 => 28,
            12.. => 33,
        };
        let cost = match self.api {
            Api::Produce => self.length,
            Api::Fetch => self.length * FETCH_ENTRY_BYTES / fetch_entry_wire_bytes,
            _ => self.length * GROWTH,
        };
        cost + OVERHEAD_BYTES
    }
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
        Ok(Arriving { api, head, length, bytes: start.into() })
    }

    /// Reads the client id. One that is too long for any quota to name is cut, just past that length.
    pub async fn client_id<'a>(&mut self, frame: &'a mut Arriving) -> Result<Cow<'a, str>, Ending> {
        const START: usize = RequestHead::BYTES + size_of::<i16>();
        self.read_unpaid(frame, START).await?;
        let length = frame.bytes[RequestHead::BYTES..].first_chunk().copied();
        let length = length.map_or(0, i16::from_be_bytes).max(0) as usize;
        self.read_unpaid(frame, START + length.min(NAME_BYTES_MAX + 1)).await?;
        Ok(String::from_utf8_lossy(frame.bytes.get(START..).unwrap_or_default()))
    }

    async fn read_unpaid(&mut self, frame: &mut Arriving, end: usize) -> Result<(), Ending> {
        let (end, mut progress) = (end.min(frame.length), Progress::new(&self.budget));
        frame.bytes.reserve_exact(end - frame.bytes.len());
        while frame.bytes.len() < end {
            let count = progress.watch(0, self.from.append(&mut frame.bytes, end)).await?;
            progress.advance(count);
        }
        Ok(())
    }

    /// Reads the rest.
    pub async fn finish(
        &mut self,
        mut frame: Arriving,
        meter: Meter,
    ) -> Result<(Frame, Charge), Ending> {
        let mut paid = self.budget.instalments(frame.cost_bytes());
        paid.pay_if_spare();
        self.read_rest(&mut frame, &mut paid).await?;
        let Arriving { api, head, bytes, .. } = frame;
        paid.pay_up_to(usize::MAX).await;
        let mut charge = paid.into_charge();
        // A batch that has been written or refused costs nothing while its reply waits its turn.
        Ok((Frame { api, head, bytes: charge.attach(bytes), meter }, charge))
    }

    async fn read_rest(
        &mut self,
        frame: &mut Arriving,
        paid: &mut Instalments,
    ) -> Result<(), Ending> {
        let (bytes, end) = (&mut frame.bytes, frame.length);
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
