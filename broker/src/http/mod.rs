//! `/metrics`, `/healthz` and `/readyz`. They answer from the moment the port is bound.

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;

use crate::broker::Broker;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Empty while the broker starts.
type Started = Arc<OnceLock<Arc<Broker>>>;

pub fn start(
    socket: TcpListener,
    _config: &crate::config::Http,
    started: Started,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    Ok(serve(socket, started))
}

async fn serve(socket: TcpListener, started: Started) {
    let routes = Router::new()
        .route("/healthz", get(async || "alive\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(started);
    if let Err(cause) = axum::serve(socket, routes).await {
        tracing::error!("the HTTP listener has stopped: {cause}");
    }
}

async fn ready(State(started): State<Started>) -> Response {
    match started.get().is_some_and(|broker| broker.is_ready()) {
        true => "ready\n".into_response(),
        false => not_ready(),
    }
}

async fn metrics(State(started): State<Started>) -> Response {
    let Some(broker) = started.get() else { return not_ready() };
    ([(header::CONTENT_TYPE, OPEN_METRICS)], crate::metrics::render(broker).await).into_response()
}

fn not_ready() -> Response {
    (StatusCode::SERVICE_UNAVAILABLE, "starting, fenced or stopping\n").into_response()
}
