//! One client's connection: requests come in ahead of their replies, which leave in order.
//!
//! Invariant: requests take effect in the order they were sent. A Produce starts as soon as it is
//! read, unless another kind is still ahead of it; every other request starts when its turn comes.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use larch_protocol::fetch_reply::Part;
use larch_protocol::versions::Api;
use larch_storage::health::SendFailure;
use tokio::io::AsyncRead;
use tokio::sync::{OwnedSemaphorePermit, RwLock, RwLockReadGuard, Semaphore, mpsc};

use super::Ending;
use super::budget::Charge;
use super::frames::Frames;
use super::transport::{SendError, Transport};
use crate::api::{self, Answer, Client, Records, Reply};
use crate::broker::Broker;
use crate::login::Caller;

/// How far one connection's requests may run ahead of their replies.
const AHEAD_REQUESTS: usize = 256;
const AHEAD_BYTES: usize = 16 << 20;

const HURRY_AFTER: Duration = Duration::from_secs(1);

struct Pending<'a> {
    answer: Answer,
    /// Held by every request but Produce, which waits for them all to let go.
    _turn: Option<RwLockReadGuard<'a, ()>>,
    _ahead: OwnedSemaphorePermit,
    _charge: Charge,
}

/// Serves a connection until it ends, and says why it did.
pub async fn serve<T: Transport>(
    from: impl AsyncRead + Unpin,
    to: T,
    broker: &Arc<Broker>,
    caller: Caller,
) -> Ending {
    let client = Arc::new(Client::new(broker.clone(), caller, T::TELLS_SIDES_APART));
    let turns = RwLock::new(());
    let (queue, queued) = mpsc::channel(AHEAD_REQUESTS);
    // When the client leaves, whatever it was waiting for is dropped with it.
    let Err(ending) = tokio::select! {
        biased;
        ended = read(from, &client, &turns, queue) => ended,
        ended = reply(to, &client, queued) => ended,
    };
    ending
}

async fn read<'a>(
    from: impl AsyncRead + Unpin,
    client: &Arc<Client>,
    turns: &'a RwLock<()>,
    queue: mpsc::Sender<Pending<'a>>,
) -> Result<Infallible, Ending> {
    let broker = &client.broker;
    let mut frames = Frames::new(from, broker.budget.clone(), broker.config.limits.request_bytes());
    let ahead = Arc::new(Semaphore::new(AHEAD_BYTES));
    loop {
        let (frame, _charge) = frames.next().await?;
        let weight = frame.bytes.len().min(AHEAD_BYTES) as u32;
        let admitted = async {
            let ahead = ahead.clone().acquire_many_owned(weight).await.expect("it is never closed");
            let place = queue.reserve().await.expect("both halves end together");
            let turn = match frame.api {
                Api::Produce => {
                    drop(turns.write().await);
                    None
                }
                _ => Some(turns.read().await),
            };
            (ahead, place, turn)
        };
        let (_ahead, place, _turn) = hurrying(client, admitted).await;
        let answer = api::handle(client, frame).await.map_err(Ending::Refused)?;
        place.send(Pending { answer, _turn, _ahead, _charge });
    }
}

/// Awaits a request's place in the queue. Meanwhile nobody would see the client leave, so a fetch
/// ahead of it is not left to wait long.
async fn hurrying<F: Future>(client: &Client, place: F) -> F::Output {
    let mut place = pin!(place);
    loop {
        match tokio::time::timeout(HURRY_AFTER, &mut place).await {
            Ok(given) => return given,
            Err(_) => client.hurry.notify_waiters(),
        }
    }
}

async fn reply<T: Transport>(
    mut to: T,
    client: &Client,
    mut queued: mpsc::Receiver<Pending<'_>>,
) -> Result<Infallible, Ending> {
    loop {
        let pending = flushing(&mut to, queued.recv()).await?;
        let mut pending = pending.expect("both halves end together");
        match flushing(&mut to, &mut pending.answer).await? {
            Reply::Nothing => {}
            Reply::Close(why) => {
                to.flush().await.map_err(Ending::Disconnected)?;
                return Err(Ending::Refused(why));
            }
            Reply::Frame(frame) => {
                let _owed = client.broker.budget.owe(frame.len());
                to.write(&frame).await.map_err(Ending::Disconnected)?;
            }
            Reply::Parts(parts) => {
                for part in parts {
                    match part {
                        Part::Memory(bytes) => {
                            to.write(&bytes).await.map_err(Ending::Disconnected)?
                        }
                        Part::File(records) => send_records(&mut to, records).await?,
                    }
                }
            }
        }
    }
}

/// Awaits `next`, first sending what has been gathered if that means waiting.
async fn flushing<F: Future>(to: &mut impl Transport, next: F) -> Result<F::Output, Ending> {
    let mut next = pin!(next);
    if let Some(ready) = next.as_mut().now_or_never() {
        return Ok(ready);
    }
    to.flush().await.map_err(Ending::Disconnected)?;
    Ok(next.await)
}

/// Sends a region, and tells the health manager what it should hear if that fails.
pub async fn send_records<T: Transport>(to: &mut T, records: Records) -> Result<(), Ending> {
    let Records { mut region, dir } = records;
    Err(match to.send(&mut region, &dir).await {
        Ok(()) => return Ok(()),
        Err(SendError::Socket(cause)) => Ending::Disconnected(cause),
        Err(SendError::Gone(why)) => Ending::CutShort(why),
        Err(SendError::Failed(failure)) => {
            let why = match &failure {
                SendFailure::File(error) => error.to_string(),
                SendFailure::Send(cause) => format!("cannot send {region:?}: {cause}"),
            };
            dir.witness().send_failed(T::TELLS_SIDES_APART, &region, failure);
            Ending::CutShort(why)
        }
    })
}
