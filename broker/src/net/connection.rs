//! One client's connection: requests come in ahead of their replies, which leave in order.
//!
//! Invariant: requests take effect in the order they were sent. A Produce starts as soon as it is
//! read, unless another kind is still ahead of it; every other request starts when its turn comes.
//! Its body is read only once its quota and its place allow, so that it waits without holding memory.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use larch_protocol::fetch_reply::Part;
use larch_protocol::versions::Api;
use larch_storage::health::SendFailure;
use larch_storage::workers::corked;
use tokio::io::AsyncRead;
use tokio::sync::{OwnedSemaphorePermit, RwLock, RwLockReadGuard, Semaphore, mpsc};

use super::Ending;
use super::budget::{Charge, SMALL_BYTES, STALL_LIMIT};
use super::frames::{Arriving, Frame, Frames};
use super::transport::{SendError, Transport};
use crate::api::{self, Answer, Client, Records, Reply};
use crate::broker::Broker;
use crate::login::Caller;
use crate::quotas::{self, Account, Meter};
use crate::waiting::within;

/// How far one connection's requests may run ahead of their replies, in number and in cost.
const AHEAD_REQUESTS: usize = 256;
const AHEAD_BYTES: usize = 16 << 20;

const HURRY_AFTER: Duration = Duration::from_secs(1);
/// Requests that cost more than this together may not wait for long while memory is short.
const WAITING_BYTES_MAX: usize = 256 << 10;
/// A reply that is slow in coming, as from a stalled shard, lets others be built after this long.
const BUILD_PATIENCE: Duration = Duration::from_secs(1);

struct Pending<'a> {
    api: Api,
    answer: Answer,
    /// Held by every request but Produce, which waits for them all to let go.
    _turn: Option<RwLockReadGuard<'a, ()>>,
    _ahead: OwnedSemaphorePermit,
    /// For the frame and for its entries, until the reply is built.
    charges: Option<[Charge; 2]>,
}

/// Serves a connection until it ends, and says why it did.
pub async fn serve<T: Transport>(
    from: impl AsyncRead + Unpin,
    to: T,
    broker: &Arc<Broker>,
    caller: Caller,
) -> Ending {
    let client = Arc::new(Client::new(broker.clone(), caller, T::TELLS_SIDES_APART));
    let (turns, ahead) = (RwLock::new(()), Arc::new(Semaphore::new(AHEAD_BYTES)));
    let (queue, queued) = mpsc::channel(AHEAD_REQUESTS);
    let mut reading = pin!(read(from, &client, &turns, &ahead, queue));
    // When the client leaves, whatever it was waiting for is dropped with it.
    let Err(ending) = tokio::select! {
        biased;
        ended = poll_fn(|context| corked(|| reading.as_mut().poll(context))) => ended,
        ended = reply(to, &client, &ahead, queued) => ended,
    };
    ending
}

async fn read<'a>(
    from: impl AsyncRead + Unpin,
    client: &Arc<Client>,
    turns: &'a RwLock<()>,
    ahead: &Arc<Semaphore>,
    queue: mpsc::Sender<Pending<'a>>,
) -> Result<Infallible, Ending> {
    let broker = &client.broker;
    let mut frames = Frames::new(from, broker.budget.clone(), broker.config.limits.request_bytes());
    let mut account = Account::default();
    loop {
        tokio::select! {
            biased;
            arrived = frames.arrival() => arrived?,
            () = idleness(ahead, broker.config.limits.idle_timeout.0) => return Err(Ending::Idle),
        }
        let (frame, meter) = within_quota(&mut frames, client, turns, &mut account).await?;
        let (api, weight) = (frame.api, frame.cost_bytes().min(AHEAD_BYTES));
        let admitted = async {
            let _turn = match api {
                Api::Produce => {
                    drop(turns.write().await);
                    None
                }
                _ => Some(turns.read().await),
            };
            let place = queue.reserve().await.expect("both halves end together");
            (run_ahead(ahead, weight).await, place, _turn)
        };
        let (mut _ahead, place, _turn) = hurrying(client, admitted).await;
        let (frame, charge) = frames.finish(frame, meter).await?;
        let entry_bytes = api::entry_bytes(&frame).map_err(Ending::Refused)?;
        _ahead.merge(run_ahead(ahead, entry_bytes.min(AHEAD_BYTES - weight)).await);
        let charges = Some([charge, pay_for_entries(broker, &frame, entry_bytes).await?]);
        let answer = api::handle(client, frame).await.map_err(Ending::Refused)?;
        place.send(Pending { api, answer, _turn, _ahead, charges });
    }
}

async fn run_ahead(ahead: &Arc<Semaphore>, bytes: usize) -> OwnedSemaphorePermit {
    ahead.clone().acquire_many_owned(bytes as u32).await.expect("it is never closed")
}

/// A Produce waits for room only if its entries cost much beside its records.
async fn pay_for_entries(broker: &Broker, frame: &Frame, bytes: usize) -> Result<Charge, Ending> {
    if bytes <= SMALL_BYTES.max(frame.bytes.len() / 4) {
        return Ok(broker.budget.owe(bytes));
    }
    let short = || Ending::Refused("its Produce names many partitions, and memory is short".into());
    broker.budget.take_more(bytes).await.ok_or_else(short)
}

/// Resolves `timeout` after the last request has been answered.
async fn idleness(ahead: &Semaphore, timeout: Option<Duration>) {
    let Some(timeout) = timeout else { return std::future::pending().await };
    drop(ahead.acquire_many(AHEAD_BYTES as u32).await);
    tokio::time::sleep(timeout).await;
}

/// Begins a request, and waits until quotas allow it (KIP-219). Until then its bytes stay in the
/// socket, which holds back a client that heeds no `throttle_time_ms`.
async fn within_quota(
    frames: &mut Frames<impl AsyncRead + Unpin>,
    client: &Client,
    turns: &RwLock<()>,
    account: &mut Account,
) -> Result<(Arriving, Meter), Ending> {
    let (broker, user) = (&*client.broker, client.caller.principal.name());
    let mut frame = frames.begin().await?;
    if account.has_fetched() && frame.api == Api::Fetch {
        // What the fetch before it takes has to be on the account first.
        drop(hurrying(client, turns.write()).await);
    }
    account.settle(broker, user).await.map_err(Ending::Refused)?;
    let meter = match quotas::kind_of(frame.api) {
        Some(_) if broker.image().security().quotas().len() == 0 => {
            *account = Account::default();
            Meter::default()
        }
        Some(kind) => {
            let client_id = frames.client_id(&mut frame).await?;
            account.meter(broker, user, &client_id, kind).await.map_err(Ending::Refused)?
        }
        None => Meter::default(),
    };
    Ok((frame, meter))
}

/// Awaits a request's place in the queue. Meanwhile nobody would see the client leave, so a fetch
/// ahead of it is not left to wait long.
async fn hurrying<F: Future>(client: &Client, place: F) -> F::Output {
    let mut place = pin!(place);
    loop {
        match within(HURRY_AFTER, &mut place).await {
            Ok(given) => return given,
            Err(_) => client.hurry.notify_waiters(),
        }
    }
}

async fn reply<T: Transport>(
    mut to: T,
    client: &Client,
    ahead: &Semaphore,
    mut queued: mpsc::Receiver<Pending<'_>>,
) -> Result<Infallible, Ending> {
    loop {
        let pending = flushing(&mut to, queued.recv()).await?;
        let mut pending = pending.expect("both halves end together");
        let (reply, _owed) = flushing(&mut to, finish(client, ahead, &mut pending)).await?;
        match reply {
            Reply::Nothing => {}
            Reply::Close(why) => {
                to.flush().await.map_err(Ending::Disconnected)?;
                return Err(Ending::Refused(why));
            }
            Reply::Frame(frame) => to.write(&frame).await.map_err(Ending::Disconnected)?,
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

/// Awaits a request's reply, which the budget then owes in place of the request. One that may be
/// large is not begun while the budget is overdrawn.
async fn finish(client: &Client, ahead: &Semaphore, pending: &mut Pending<'_>) -> (Reply, Charge) {
    let (budget, answer) = (&client.broker.budget, &mut pending.answer);
    let mut building = None;
    let reply = if pending.api == Api::Produce {
        answer.await
    } else {
        if api::lists_much(pending.api) {
            building = Some(budget.turn_to_build().await);
        }
        budget.solvent().await;
        match within(BUILD_PATIENCE, answer).await {
            Ok(reply) => reply,
            Err(_) => {
                building = None;
                unless_hoarding(client, ahead, answer).await
            }
        }
    };
    pending.charges = None;
    let owed = budget.owe(reply.memory_bytes());
    drop(building);
    (reply, owed)
}

/// Awaits a slow reply. While others wait for memory a fetch is answered, and a connection whose
/// requests hold much and still go on waiting is given up.
async fn unless_hoarding(client: &Client, ahead: &Semaphore, answer: &mut Answer) -> Reply {
    let mut was_hurried = false;
    loop {
        if let Ok(reply) = tokio::time::timeout(STALL_LIMIT, &mut *answer).await {
            return reply;
        }
        let is_short = client.broker.budget.is_short();
        if is_short && was_hurried && AHEAD_BYTES - ahead.available_permits() > WAITING_BYTES_MAX {
            return Reply::Close("its requests wait with much memory, which is short".into());
        }
        if is_short {
            client.hurry.notify_waiters();
        }
        was_hurried = is_short;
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
