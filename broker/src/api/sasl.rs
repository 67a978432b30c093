//! SaslHandshake and SaslAuthenticate, where there is no login to make: after one, or on a listener
//! without SASL.

use std::sync::Arc;

use larch_protocol::wire::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use larch_protocol::{ErrorCode, message};

use super::Client;

pub async fn handshake(_: Arc<Client>, _: SaslHandshakeRequest, _: i16) -> SaslHandshakeResponse {
    message!(SaslHandshakeResponse { error_code: ErrorCode::ILLEGAL_SASL_STATE.0 })
}

pub async fn authenticate(
    _: Arc<Client>,
    _: SaslAuthenticateRequest,
    _: i16,
) -> SaslAuthenticateResponse {
    let why = "this connection has logged in already, or its listener has no SASL";
    message!(SaslAuthenticateResponse {
        error_code: ErrorCode::ILLEGAL_SASL_STATE.0,
        error_message: Some(why.into()),
    })
}
