//! What a client may do. [`table`] gives each request its check.
//!
//! Invariant: a decoded request is [`Unchecked`], and only its check takes it out of that. A check
//! refuses the request, or takes out the items that are denied and answers for them afterwards, so a
//! handler sees only what is allowed.

mod cluster;
mod configs;
mod groups;
mod metadata;
mod records;
mod table;
mod topics;
mod transactions;

use std::sync::{Arc, Weak};

use larch_controller::Image;
use larch_protocol::acl::{CLUSTER_NAME, Operation, ResourceType};
use larch_protocol::wire::{ProduceRequest, RequestResponsePair, StrBytes};

use super::Client;
use crate::broker::Broker;
use crate::login::Caller;
use crate::net::Gate;

/// A request that has a row in the table.
pub(super) trait Guarded: RequestResponsePair {
    fn check(&mut self, rights: &Rights, version: i16) -> Ruling<Self::Response>;
}

/// What a check makes of a request whose response is `T`.
pub(super) enum Ruling<T> {
    Allow,
    /// This is the whole answer.
    Refuse(T),
    /// What is left of the request is served, and its response changed.
    Amend(Change<T>),
}

type Change<T> = Box<dyn FnOnce(&Rights, &mut T) + Send>;

impl<T: 'static> Ruling<T> {
    fn allow_if(is_allowed: bool, refusal: impl FnOnce() -> T) -> Ruling<T> {
        if is_allowed { Ruling::Allow } else { Ruling::Refuse(refusal()) }
    }

    fn amend(change: impl FnOnce(&Rights, &mut T) + Send + 'static) -> Ruling<T> {
        Ruling::Amend(Box::new(change))
    }

    /// Adds the answers for the items that were taken out to a list of the response.
    fn adding<I: Send + 'static>(
        answers: impl IntoIterator<Item = I>,
        list: fn(&mut T) -> &mut Vec<I>,
    ) -> Ruling<T> {
        let answers = Vec::from_iter(answers);
        match answers.is_empty() {
            true => Ruling::Allow,
            false => Ruling::amend(move |_, response| list(response).extend(answers)),
        }
    }
}

/// A request that no handler may see yet.
pub(super) struct Unchecked<R> {
    request: R,
    version: i16,
}

impl<R: Guarded> Unchecked<R> {
    pub fn new(request: R, version: i16) -> Unchecked<R> {
        Unchecked { request, version }
    }

    /// Gives what the client may have of its request, or else the response that refuses it.
    pub fn check(self, client: &Client) -> Result<(R, Amendment<R::Response>), R::Response> {
        let Unchecked { mut request, version } = self;
        let Some(rights) = client.rights() else { return Ok((request, Amendment(None))) };
        match request.check(&rights, version) {
            Ruling::Allow => Ok((request, Amendment(None))),
            Ruling::Refuse(response) => Err(response),
            Ruling::Amend(change) => Ok((request, Amendment(Some((rights, change))))),
        }
    }
}

impl Unchecked<ProduceRequest> {
    /// Even a refusal has to know whether a reply is expected.
    pub fn acks(&self) -> i16 {
        self.request.acks
    }
}

/// What a check has left to do once there is a response.
#[must_use]
pub(super) struct Amendment<T>(Option<(Rights, Change<T>)>);

impl<T> Amendment<T> {
    pub fn apply(self, mut response: T) -> T {
        if let Some((rights, change)) = self.0 {
            change(&rights, &mut response);
        }
        response
    }
}

/// Whether ACLs are on, and apply to this caller.
pub(super) fn is_restricted(broker: &Broker, caller: &Caller) -> bool {
    let security = &broker.config.security;
    security.acls && !security.super_users.iter().any(|it| it == caller.principal.as_str())
}

/// For what shows the state of the cluster outside Kafka's protocol.
pub fn may_describe_cluster(broker: &Broker, caller: &Caller) -> bool {
    !is_restricted(broker, caller)
        || Rights::of(broker, caller).require_on_cluster(Operation::Describe)
}

impl Client {
    /// Its rights as they are now, or none if it may do everything.
    pub(super) fn rights(&self) -> Option<Rights> {
        self.is_restricted.then(|| Rights::of(&self.broker, &self.caller))
    }
}

/// The ACLs of one moment, as they apply to one caller.
pub(super) struct Rights {
    image: Arc<Image>,
    caller: Caller,
}

impl Rights {
    fn of(broker: &Broker, caller: &Caller) -> Rights {
        Rights { image: broker.image(), caller: caller.clone() }
    }

    /// Differs whenever the ACLs may.
    pub fn version(&self) -> Weak<Image> {
        Arc::downgrade(&self.image)
    }

    /// For what the client has not asked for by name, or could have in another way.
    fn has(&self, operation: Operation, kind: ResourceType, name: &str) -> bool {
        let Caller { principal, address, .. } = &self.caller;
        self.image.security().allows(principal.as_str(), *address, operation, kind, name)
    }

    /// As [`Rights::has`], but a denial is logged.
    fn require(&self, operation: Operation, kind: ResourceType, name: &str) -> bool {
        static DENIALS: Gate = Gate::new();
        let is_allowed = self.has(operation, kind, name);
        if !is_allowed && let Some(held_back) = DENIALS.pass() {
            // The log quotes and escapes a field that is a string.
            tracing::info!(
                principal = format!("{:.300}", self.caller.principal.as_str()),
                address = %self.caller.address,
                operation = operation.name(),
                resource = kind.name(),
                name = format!("{name:.300}"),
                held_back,
                "denied a request"
            );
        }
        is_allowed
    }

    fn has_on_cluster(&self, operation: Operation) -> bool {
        self.has(operation, ResourceType::Cluster, CLUSTER_NAME)
    }

    fn require_on_cluster(&self, operation: Operation) -> bool {
        self.require(operation, ResourceType::Cluster, CLUSTER_NAME)
    }

    /// Takes out the items whose resource does not allow `operation`.
    fn withhold<I>(
        &self,
        operation: Operation,
        kind: ResourceType,
        items: &mut Vec<I>,
        name: fn(&I) -> &str,
    ) -> std::vec::IntoIter<I> {
        let denied = items.extract_if(.., |item| !self.require(operation, kind, name(item)));
        Vec::from_iter(denied).into_iter()
    }

    /// Clears the bits of an `authorized_operations` that stand for what the client may not do.
    fn narrow(&self, operations: &mut i32, kind: ResourceType, name: &str) {
        // Below zero, the client has not asked.
        if *operations > 0 {
            let held = Operation::ALL.iter().filter(|&&it| self.has(it, kind, name));
            *operations &= held.fold(0, |bits, it| bits | 1 << it.to_wire());
        }
    }
}

/// The message of a denial, for the responses that have room for one.
fn lacking(operation: Operation, on: &str) -> Option<StrBytes> {
    Some(format!("access is denied: this needs {operation:?} on {on}").into())
}
