//! Fetch: resolves each partition to a file region, and waits until there is enough to send.

mod round;
mod session;

use std::sync::Arc;
use std::time::Duration;

use larch_protocol::fetch_reply::{self, TopicReply};
use larch_protocol::frame::RequestHead;
use larch_protocol::wire::FetchRequest;
use larch_protocol::{ErrorCode, PartitionId};
use tokio::time::{Instant, timeout_at};

use super::{Answer, Client, Records, Reply, decode, encode};
use crate::metrics::Counted;
use crate::net::Frame;
use crate::quotas::Meter;
use round::Round;
use session::Session;

/// What one connection's fetches remember. They run one at a time.
#[derive(Default)]
pub struct Fetches {
    /// The first partition that the last reply had no room for.
    starved: Option<PartitionId>,
    session: Option<Session>,
}

pub fn fetch(client: Arc<Client>, frame: Frame) -> Result<Answer, String> {
    let (head, meter) = (frame.head, frame.meter.clone());
    let request = decode::<FetchRequest>(frame)?;
    Ok(Box::pin(async move {
        match request.check(&client) {
            // Each round checks its partitions, which leaves nothing to amend.
            Ok((request, _)) => serve(&client, head, &meter, request).await,
            Err(refusal) => encode(head, &refusal),
        }
    }))
}

async fn serve(
    client: &Client,
    head: RequestHead,
    meter: &Meter,
    mut request: FetchRequest,
) -> Reply {
    request.max_bytes = meter.cut(request.max_bytes);
    let mut fetches = std::mem::take(&mut *client.fetches.lock());
    let (error, session_id, topics) =
        match Session::for_request(&mut fetches.session, &request, &client.broker.budget) {
            Err(code) => (code, 0, Vec::new()),
            Ok(mut session) => {
                let topics =
                    gather(client, &request, head.version, &mut session, &mut fetches.starved)
                        .await;
                let id = session.id();
                fetches.session = (id != 0).then_some(session).or(fetches.session);
                (ErrorCode::NONE, id, topics)
            }
        };
    *client.fetches.lock() = fetches;
    let records = topics.iter().flat_map(|it| &it.partitions).flat_map(|it| &it.records);
    let throttle_ms = meter.charge(records.map(|it| it.region.len()).sum());
    match fetch_reply::encode(
        head.correlation_id,
        head.version,
        throttle_ms,
        error,
        session_id,
        topics,
    ) {
        Ok(parts) => Reply::Parts(parts),
        Err(cause) => Reply::Close(format!("cannot encode the reply: {cause}")),
    }
}

async fn gather(
    client: &Client,
    request: &FetchRequest,
    version: i16,
    session: &mut Session,
    starved: &mut Option<PartitionId>,
) -> Vec<TopicReply<Records>> {
    let deadline = Instant::now() + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    let mut waiting = None;
    loop {
        let round = Round::run(client, request, version, session, *starved).await;
        let enough = round.bytes >= request.min_bytes.max(0) as usize;
        let mut done = enough || round.urgent || session.is_empty() || Instant::now() >= deadline;
        if !done {
            waiting.get_or_insert_with(|| Counted::new(&client.broker.metrics.waiting_fetches));
            done = tokio::select! {
                changed = timeout_at(deadline, session.any_change()) => changed.is_err(),
                () = client.hurry.notified() => true,
            };
        }
        if done {
            *starved = round.starved;
            return session.take_replies();
        }
    }
}
