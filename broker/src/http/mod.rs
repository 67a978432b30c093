//! The HTTP listener: the status page at `/`, `/metrics`, `/healthz` and `/readyz`.
//!
//! Invariant: nothing here changes anything, and only the two probes are open to all. They answer
//! from the moment the port is bound.

mod access;
mod listen;
mod page;
pub mod status;

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderValue, StatusCode, Uri, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;

use crate::broker::Broker;
use crate::config::{self, HttpAuth};
use crate::net::Acceptor;
use access::Access;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// No inline script or style runs, so markup that escaped its escaping would still do nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'";

/// Empty while the broker starts.
type Started = Arc<OnceLock<Arc<Broker>>>;

/// Gives what serves the listener for ever.
pub fn start(
    socket: TcpListener,
    config: &config::Http,
    tls: Option<Acceptor>,
    started: Started,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    if config.auth == Some(HttpAuth::Users) && tls.is_none() && !config.bind.is_loopback() {
        tracing::warn!("http.auth is \"users\" without http.tls, so passwords travel in the clear");
    }
    let mut guarded = Router::new().route("/", get(status_page)).route("/metrics", get(metrics));
    for (path, kind, text) in page::ASSETS {
        guarded = guarded.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)));
    }
    let access = Arc::new(Access::new(config, started.clone()));
    let routes = guarded
        .route_layer(from_fn_with_state(access, access::guard))
        .route("/healthz", get(async || "alive\n"))
        .route("/readyz", get(ready))
        .layer(map_response(harden))
        .with_state(started);
    Ok(listen::serve(socket, tls, routes))
}

async fn harden(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    response
}

async fn ready(State(started): State<Started>) -> Response {
    match started.get().is_some_and(|broker| broker.is_ready()) {
        true => "ready\n".into_response(),
        false => {
            (StatusCode::SERVICE_UNAVAILABLE, "starting, fenced or stopping\n").into_response()
        }
    }
}

async fn metrics(State(started): State<Started>) -> Response {
    let Some(broker) = started.get() else { return starting() };
    ([(header::CONTENT_TYPE, OPEN_METRICS)], crate::metrics::render(broker).await).into_response()
}

async fn status_page(State(started): State<Started>, uri: Uri) -> Response {
    let Some(broker) = started.get() else { return starting() };
    let picture = status::picture(broker).await;
    Html(page::render(&picture, uri.query() == Some(page::LONG)).into_string()).into_response()
}

/// A browser asks again by itself.
fn starting() -> Response {
    let text = "the broker is starting, or waits for its quorum\n";
    (StatusCode::SERVICE_UNAVAILABLE, [(header::REFRESH, "2")], text).into_response()
}
