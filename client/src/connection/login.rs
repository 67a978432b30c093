//! Logs in by SASL, between a connection's greeting and its first request.

use larch_protocol::sasl::{self, ClientExchange};
use larch_protocol::wire::{
    RequestResponsePair, SaslAuthenticateRequest, SaslHandshakeRequest, SaslHandshakeResponse,
};
use larch_protocol::{ErrorCode, message};
use tokio::time::timeout;

use super::dial::{Dialer, Stream, Versions};
use crate::error::detail;
use crate::{ClientConfig, Error, Login, Result};

/// From this version on, tokens travel as requests and a refusal has a reason (KIP-152).
const HANDSHAKE_VERSION: i16 = 1;

/// The mechanisms of a listener that wants a login. `config` has none.
pub(crate) async fn required_login(address: &str, config: &ClientConfig) -> Option<Vec<String>> {
    let dialer = Dialer::new(address, config).ok()?;
    let (mut stream, _) = dialer.dial().await.ok()?;
    // No broker has a mechanism without a name, so it lists those that it does have.
    let reply = timeout(config.connect_timeout, dialer.shake_hands(&mut stream, "")).await;
    Some(offered(&reply.ok()?.ok()?)).filter(|mechanisms| !mechanisms.is_empty())
}

impl Dialer<'_> {
    pub async fn log_in(
        &self,
        stream: &mut impl Stream,
        versions: &Versions,
        login: &Login,
    ) -> Result<()> {
        let Login { user, password, mechanism } = login;
        let version = super::negotiate::<SaslAuthenticateRequest>(self.address, versions)?;
        let (address, name) = (self.address.to_owned(), mechanism.name());
        let failed = |cause| Error::Login { address: address.clone(), user: user.clone(), cause };
        let refused = |code: ErrorCode, message: Option<String>| match code {
            ErrorCode::SASL_AUTHENTICATION_FAILED => failed(format!(
                "the broker refused {name}{}; check the user's name and password",
                detail(&message)
            )),
            _ => {
                Error::Broker { address: address.clone(), subject: "a login".into(), code, message }
            }
        };

        let reply = self.shake_hands(stream, name).await?;
        match ErrorCode(reply.error_code) {
            ErrorCode::NONE => {}
            ErrorCode::ILLEGAL_SASL_STATE => {
                let cause = "this port takes no login; leave out --user, or use the SASL port";
                return Err(failed(cause.into()));
            }
            ErrorCode::UNSUPPORTED_SASL_MECHANISM => {
                let offered = offered(&reply).join(" or ");
                return Err(failed(format!(
                    "it does not offer {name}; use {offered} (--sasl-mechanism)"
                )));
            }
            code => return Err(refused(code, None)),
        }

        let (mut exchange, first) = ClientExchange::start(*mechanism, user, password.expose());
        let mut next = Some(first);
        while let Some(token) = next {
            let request = message!(SaslAuthenticateRequest { auth_bytes: token.into() });
            let reply = self.call(stream, &request, version).await?;
            if reply.error_code != 0 {
                let message = reply.error_message.as_deref().map(str::to_owned);
                return Err(refused(ErrorCode(reply.error_code), message));
            }
            next = exchange.step(&reply.auth_bytes).map_err(|cause| match cause {
                sasl::Error::WrongPassword => refused(ErrorCode::SASL_AUTHENTICATION_FAILED, None),
                cause => failed(format!("{cause}; check the address, and see the broker's log")),
            })?;
        }
        tracing::debug!("logged in to {address} as {user:?} by {name}");
        Ok(())
    }

    async fn shake_hands(
        &self,
        stream: &mut impl Stream,
        mechanism: &str,
    ) -> Result<SaslHandshakeResponse> {
        let request = message!(SaslHandshakeRequest { mechanism: mechanism.into() });
        self.call(stream, &request, HANDSHAKE_VERSION).await
    }

    async fn call<R: RequestResponsePair>(
        &self,
        stream: &mut impl Stream,
        request: &R,
        version: i16,
    ) -> Result<R::Response> {
        super::decode::<R>(self.address, self.ask(stream, request, version).await?, version)
    }
}

fn offered(reply: &SaslHandshakeResponse) -> Vec<String> {
    reply.mechanisms.iter().map(ToString::to_string).collect()
}
