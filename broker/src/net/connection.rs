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
use super::budget::{Charge, STALL_LIMIT};
use super::frames::{Frame, Frames};
use super::transport::{SendError, Transport};
use crate::api::{self, Answer, Client, Records, Reply};
use crate::broker::Broker;
use crate::login::Caller;
use crate::quotas::{self, Account, Meter};

/// How far one connection's requests may run ahead of their replies.
const AHEAD_REQUESTS: usize = 256;
const AHEAD_BYTES: usize = 16 << 20;

const HURRY_AFTER: Duration = Duration::from_secs(1);

struct Pending<'a> {
    answer: Answer,
    /// Held by every request but Produce, which waits for them all to let go.
    turn: Option<RwLockReadGuard<'a, ()>>,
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
    let mut account = Account::default();
    loop {
        tokio::select! {
            biased;
            arrived = frames.arrival() => arrived?,
            () = idleness(&ahead, broker.config.limits.idle_timeout.0) => return Err(Ending::Idle),
        }
        let (frame, _charge) = within_quota(&mut frames, client, turns, &mut account).await?;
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
        let (_ahead, place, turn) = hurrying(client, admitted).await;
        let answer = api::handle(client, frame).await.map_err(Ending::Refused)?;
        place.send(Pending { answer, turn, _ahead, _charge });
    }
}

/// Resolves `timeout` after the last request has been answered.
async fn idleness(ahead: &Semaphore, timeout: Option<Duration>) {
    let Some(timeout) = timeout else { return std::future::pending().await };
    drop(ahead.acquire_many(AHEAD_BYTES as u32).await);
    tokio::time::sleep(timeout).await;
}

/// Reads a request once the client's quotas allow it (KIP-219). Until then its bytes stay in the
/// socket, which holds back a client that heeds no `throttle_time_ms`.
async fn within_quota(
    frames: &mut Frames<impl AsyncRead + Unpin>,
    client: &Client,
    turns: &RwLock<()>,
    account: &mut Account,
) -> Result<(Frame, Charge), Ending> {
    let (broker, user) = (&*client.broker, client.caller.principal.name());
    let mut frame = frames.begin().await?;
    if account.has_fetched() && frame.api == Api::Fetch {
        // What the fetch before it takes has to be on the account first.
        drop(hurrying(client, turns.write()).await);
    }
    account.settle(broker, user).await.map_err(Ending::Refused)?;
    let meter = match quotas::kind_of(frame.api) {
        Some(kind) => {
            let client_id = frames.client_id(&mut frame).await?;
            account.meter(broker, user, client_id, kind).await.map_err(Ending::Refused)?
        }
        None => Meter::default(),
    };
    frames.finish(frame, meter).await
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
        match flushing(&mut to, finish(client, &mut pending)).await? {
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
                let in_memory = |part: &Part<Records>| match part {
                    Part::Memory(bytes) => size_of_val(part) + bytes.len(),
                    Part::File(_) => size_of_val(part),
                };
                let _owed = client.broker.budget.owe(parts.iter().map(in_memory).sum());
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

/// Awaits a request's reply. One that may be large is not begun while the budget is overdrawn, and
/// a fetch does not wait long for records while others wait for the memory that it holds.
async fn finish(client: &Client, pending: &mut Pending<'_>) -> Reply {
    if pending.turn.is_none() {
        return (&mut pending.answer).await;
    }
    let budget = &client.broker.budget;
    budget.solvent().await;
    loop {
        match tokio::time::timeout(STALL_LIMIT, &mut pending.answer).await {
            Ok(reply) => return reply,
            Err(_) if budget.is_short() => client.hurry.notify_waiters(),
            Err(_) => {}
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
