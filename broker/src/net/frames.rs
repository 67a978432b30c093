//! Reads request frames. A frame's length is checked, and paid for, before its body is read.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use larch_protocol::frame::{LENGTH_BYTES, RequestHead};
use larch_protocol::tls::looks_like_tls;
use larch_protocol::versions::Api;
use tokio::io::{AsyncRead, AsyncReadExt, BufReader};
use tokio::time::timeout;

use super::Ending;
use super::budget::{Budget, Charge};

/// What a request costs besides its bytes while it waits for its reply.
const OVERHEAD_BYTES: usize = 1024;
/// How much larger than its frame a decoded request can be, with its reply. Records do not grow.
const GROWTH: usize = 10;

/// A client that vanishes in the middle of a frame keeps its share of the budget this long.
const STALL_LIMIT: Duration = Duration::from_secs(30);

/// A request that has been read.
pub struct Frame {
    pub api: Api,
    pub head: RequestHead,
    /// All of it but the length.
    pub bytes: Bytes,
}

pub struct Frames<R> {
    from: BufReader<R>,
    budget: Arc<Budget>,
    bytes_max: usize,
}

impl<R: AsyncRead + Unpin> Frames<R> {
    pub fn new(from: R, budget: Arc<Budget>, bytes_max: usize) -> Self {
        Frames { from: BufReader::new(from), budget, bytes_max }
    }

    pub async fn next(&mut self) -> Result<(Frame, Charge), Ending> {
        let mut prefix = [0; LENGTH_BYTES];
        prefix[0] = self.from.read_u8().await.map_err(Ending::Disconnected)?;
        self.from.read_exact(&mut prefix[1..]).await.map_err(cut_short)?;
        let length = self.check_length(prefix)?;

        let mut start = [0; RequestHead::BYTES];
        self.from.read_exact(&mut start).await.map_err(cut_short)?;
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
        let mut charge = self.budget.take(cost + OVERHEAD_BYTES).await;
        let mut bytes = BytesMut::with_capacity(length);
        bytes.put_slice(&start);
        while bytes.len() < length {
            let missing = length - bytes.len();
            let mut room = (&mut bytes).limit(missing);
            let read = timeout(STALL_LIMIT, self.from.read_buf(&mut room)).await;
            let stalled = |_| Ending::Refused("it stalled in the middle of a frame".into());
            if read.map_err(stalled)?.map_err(cut_short)? == 0 {
                return Err(cut_short(io::ErrorKind::UnexpectedEof.into()));
            }
        }
        // A batch that has been written or refused costs nothing while its reply waits its turn.
        Ok((Frame { api, head, bytes: charge.attach(bytes) }, charge))
    }

    fn check_length(&self, prefix: [u8; LENGTH_BYTES]) -> Result<usize, Ending> {
        let (length, most) = (i32::from_be_bytes(prefix), self.bytes_max);
        Err(Ending::Refused(match usize::try_from(length) {
            Ok(length) if (RequestHead::BYTES..=most).contains(&length) => return Ok(length),
            _ if prefix == super::peers::MAGIC => {
                "it is a peer, and this listener is for clients; peers use cluster.bind".into()
            }
            _ if looks_like_tls(&prefix) => "the client speaks TLS, and this port does not".into(),
            Ok(length) if length > most => {
                format!("a frame of {length} bytes is over limits.request_bytes, {most}")
            }
            _ => format!("a frame cannot be {length} bytes long"),
        }))
    }
}

fn cut_short(cause: io::Error) -> Ending {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => Ending::Refused("it ended in the middle of a frame".into()),
        _ => Ending::Disconnected(cause),
    }
}
