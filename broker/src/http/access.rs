//! Who may see the page and the metrics.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use larch_protocol::sasl::Scram;
use parking_lot::Mutex;

use super::Started;
use crate::broker::Broker;
use crate::config::{self, HttpAuth};
use crate::login::{self, Caller, Principal};
use crate::net::Gate;

const CHALLENGE: &str = "Basic realm=\"Larch\", charset=\"UTF-8\"";
const PROVEN_MAX: usize = 1024;

pub struct Access {
    rule: Rule,
    started: Started,
    /// The logins that have passed, since a check is slow by design and the page asks again and
    /// again. Each is a hash, under a secret key, that covers the user's stored credentials too,
    /// so a new password or a deletion ends it at once.
    proven: Mutex<HashSet<u64>>,
    key: RandomState,
}

enum Rule {
    Anyone,
    /// A web site can make its own name resolve to loopback, and then read what its visitor's
    /// machine serves there. Its requests still carry that name.
    LocalNames,
    Users,
}

pub async fn guard(
    State(access): State<Arc<Access>>,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let refusal = match access.rule {
        Rule::Users => access.refuse_user(request.headers(), peer).await,
        Rule::LocalNames if !names_this_machine(request.headers()) => {
            let why = "without a login, this listener answers only to localhost or an IP \
                       address; use one, or set http.auth = \"users\"\n";
            Some((StatusCode::MISDIRECTED_REQUEST, why).into_response())
        }
        Rule::LocalNames | Rule::Anyone => None,
    };
    match refusal {
        Some(refusal) => refusal,
        None => next.run(request).await,
    }
}

impl Access {
    pub fn new(config: &config::Http, started: Started) -> Access {
        let rule = match config.auth {
            Some(HttpAuth::Users) => Rule::Users,
            // With TLS, the certificate does not have such a name.
            _ if config.bind.is_loopback() && config.tls.is_none() => Rule::LocalNames,
            _ => Rule::Anyone,
        };
        Access { rule, started, proven: Mutex::default(), key: RandomState::new() }
    }

    async fn refuse_user(&self, headers: &HeaderMap, peer: SocketAddr) -> Option<Response> {
        static FAILURES: Gate = Gate::new();
        let challenge = |why: &'static str| {
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, CHALLENGE)], why).into_response()
        };
        let Some(broker) = self.started.get() else { return Some(super::starting()) };
        let Some((user, password)) = basic_login(headers) else {
            return Some(challenge("log in as one of Larch's users\n"));
        };
        if !self.is_proven(broker, &user, &password).await {
            broker.logins.failures.inc();
            if let Some(held_back) = FAILURES.pass() {
                let who = login::name_for_log(broker, &user);
                tracing::warn!(%peer, held_back, "refused an HTTP login by {who}");
            }
            return Some(challenge("wrong user or password\n"));
        }
        let (address, principal) = (peer.ip().to_canonical(), Principal::user(&user));
        let caller = Caller { listener: "http".into(), address, principal };
        let why = "this user needs the right to Describe the cluster\n";
        (!crate::api::may_describe_cluster(broker, &caller))
            .then(|| (StatusCode::FORBIDDEN, why).into_response())
    }

    async fn is_proven(&self, broker: &Broker, user: &str, password: &str) -> bool {
        let image = broker.image();
        let stored =
            Scram::ALL.map(|it| image.security().credential(user, it).map(|it| &it.stored_key));
        let login = self.key.hash_one((user, password, stored));
        if self.proven.lock().contains(&login) {
            return true;
        }
        // If the metadata has changed meanwhile, the check may have been of other credentials.
        let passed = login::check_password(broker, user, password).await;
        if passed && Arc::ptr_eq(&image, &broker.image()) {
            let mut proven = self.proven.lock();
            if proven.len() >= PROVEN_MAX {
                proven.clear();
            }
            proven.insert(login);
        }
        passed
    }
}

fn basic_login(headers: &HeaderMap) -> Option<(String, String)> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let encoded = scheme.eq_ignore_ascii_case("basic").then_some(encoded.trim())?;
    let login = String::from_utf8(STANDARD.decode(encoded).ok()?).ok()?;
    login.split_once(':').map(|(user, password)| (user.into(), password.into()))
}

/// Only a program that is no browser leaves the header out.
fn names_this_machine(headers: &HeaderMap) -> bool {
    headers.get_all(header::HOST).iter().all(|host| {
        Authority::try_from(host.as_bytes()).is_ok_and(|it| {
            let is_address = it.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
            is_address || it.host().eq_ignore_ascii_case("localhost")
        })
    })
}
