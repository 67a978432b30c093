//! The requests of a group's members, and the way of any request to its group's shard.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::future::join_all;
use larch_coordinator::groups::{self as machine, Caller, Groups, Refusable};
use larch_coordinator::{Now, Waiter};
use larch_protocol::wire::find_coordinator_response::Coordinator;
use larch_protocol::wire::{FindCoordinatorRequest, FindCoordinatorResponse, StrBytes};
use larch_protocol::{ErrorCode, frame, message, topic_name};

use super::bounds::Bounded;
use super::rights::Guarded;
use super::{Answer, Client, answer};
use crate::broker::Broker;
use crate::net::Frame;
use crate::shards::{self, Machine, shard_of};

pub(super) const GROUP_KEY: i8 = 0;
pub(super) const TRANSACTION_KEY: i8 = 1;
/// How many groups or transactional ids of one request are asked about at a time.
const AT_ONCE: usize = 256;

pub async fn find_coordinator(
    client: Arc<Client>,
    request: FindCoordinatorRequest,
    version: i16,
) -> FindCoordinatorResponse {
    // It must not make a topic for a client whose every key was denied.
    if version >= 4 && request.coordinator_keys.is_empty() {
        return FindCoordinatorResponse::default();
    }
    let topic = match request.key_type {
        GROUP_KEY => Ok(topic_name::OFFSETS),
        TRANSACTION_KEY => Ok(topic_name::TRANSACTIONS),
        _ => Err("Larch coordinates nothing but consumer groups and transactions".into()),
    };
    let leaders = match topic {
        Ok(topic) => shards::find(&client.broker, topic).await.map_err(|rejection| {
            StrBytes::from(format!("cannot create {topic}: {:.1000}", rejection.message))
        }),
        Err(why) => Err(why),
    };
    let image = client.broker.image();
    let find = |key: StrBytes| {
        let leader = leaders.as_ref().ok().and_then(|all| *all.get(shard_of(&key).0 as usize)?);
        let found =
            leader.and_then(|it| Some((it, image.broker(it)?.listener(&client.caller.listener)?)));
        match found {
            Some((node, at)) => message!(Coordinator {
                key,
                node_id: node.to_wire(),
                host: at.host.as_str().into(),
                port: at.port.into(),
                error_message: None,
            }),
            None => {
                let why = leaders.as_ref().err().cloned();
                no_coordinator(key, ErrorCode::COORDINATOR_NOT_AVAILABLE, why)
            }
        }
    };
    if version < 4 {
        return of_one_key(find(request.key));
    }
    let mut seen = HashSet::new();
    let keys = request.coordinator_keys.into_iter().filter(|key| seen.insert(key.clone()));
    message!(FindCoordinatorResponse { coordinators: keys.map(find).collect() })
}

pub(super) fn no_coordinator(key: StrBytes, code: ErrorCode, why: Option<StrBytes>) -> Coordinator {
    message!(Coordinator { key, node_id: -1, port: -1, error_code: code.0, error_message: why })
}

/// The layout before version 4.
pub(super) fn of_one_key(found: Coordinator) -> FindCoordinatorResponse {
    let Coordinator { node_id, host, port, error_code, error_message, .. } = found;
    message!(FindCoordinatorResponse { node_id, host, port, error_code, error_message })
}

/// For a request that its group answers at once.
pub fn to_group<R>(
    client: Arc<Client>,
    frame: Frame,
    step: fn(&mut Groups, Now, &Caller, &R) -> R::Response,
) -> Result<Answer, String>
where
    R: Bounded + Guarded + Refusable<Response: Send + 'static> + Send + Sync + 'static,
{
    let client_id = frame::client_id(&frame.bytes).to_owned();
    answer(client, frame, move |client, request: R, version| async move {
        let (caller, request) = (caller(&client, client_id, version), Arc::new(request));
        let sent = request.clone();
        let step = move |groups: &mut Groups, now| step(groups, now, &caller, &sent);
        let response = shards::ask(&client.broker, shard_of(request.group()), step).await;
        response.unwrap_or_else(|code| request.refusal(code))
    })
}

/// For one that may wait for other members. As on Kafka, so does all behind it on its connection.
pub fn to_rebalance<R>(
    client: Arc<Client>,
    frame: Frame,
    step: fn(&mut Groups, Now, &Caller, &R, Waiter),
) -> Result<Answer, String>
where
    R: Bounded + Guarded + Send + Sync + 'static,
    R: Refusable<Response: TryFrom<machine::Answer> + Send>,
{
    let client_id = frame::client_id(&frame.bytes).to_owned();
    answer(client, frame, move |client, request: R, version| async move {
        let (caller, request) = (caller(&client, client_id, version), Arc::new(request));
        let sent = request.clone();
        let step =
            move |groups: &mut Groups, now, waiter| step(groups, now, &caller, &sent, waiter);
        let answer = shards::wait_for(&client.broker, shard_of(request.group()), step).await;
        let response = answer.and_then(|it| it.try_into().or(Err(ErrorCode::UNKNOWN_SERVER_ERROR)));
        response.unwrap_or_else(|code| request.refusal(code))
    })
}

fn caller(client: &Client, client_id: String, version: i16) -> Caller {
    // Kafka's tools expect the slash, which is how Java writes an address without a name.
    let host = format!("/{}", client.caller.address);
    let may_describe =
        client.rights().map(|rights| Arc::new(move |topic: &str| rights.may_describe(topic)) as _);
    Caller { client_id, host, version, may_describe }
}

/// Whether an answer may come from a coordinator that has been replaced and does not know it.
#[derive(Clone, Copy)]
pub(super) enum Freshness {
    Any,
    Latest,
}

/// Runs `step` for each of `items` on the shard of its group or transactional id. One that is named
/// again is left out, or a small request could ask for a reply of any size.
pub(super) async fn each_on_its_shard<M: Machine, I: Send + 'static, T: Send + 'static>(
    broker: &Broker,
    freshness: Freshness,
    items: Vec<I>,
    name: fn(&I) -> &StrBytes,
    step: fn(&mut M, Now, &I) -> Result<T, ErrorCode>,
) -> Vec<(StrBytes, Result<T, ErrorCode>)> {
    let (mut seen, mut outcomes, mut asked) = (HashSet::new(), Vec::new(), Vec::new());
    for item in items {
        let name = name(&item).clone();
        if seen.insert(name.clone()) {
            asked.push(async move {
                let step = move |machine: &mut M, now| step(machine, now, &item);
                let outcome = match freshness {
                    Freshness::Any => shards::ask(broker, shard_of(&name), step).await,
                    Freshness::Latest => shards::ask_latest(broker, shard_of(&name), step).await,
                };
                (name, outcome.flatten())
            });
        }
        if asked.len() == AT_ONCE {
            outcomes.extend(join_all(std::mem::take(&mut asked)).await);
        }
    }
    outcomes.extend(join_all(asked).await);
    outcomes
}
