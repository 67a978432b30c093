//! The start of a connection to a listener with `sasl`: until the client has logged in, it may
//! ask only for versions and for the login itself.
//!
//! Invariant: one small frame is held at a time, and no byte past the login is read. A connection
//! gets one attempt.

use std::time::Duration;

use bytes::Bytes;
use larch_protocol::frame::{self, LENGTH_BYTES, RequestHead};
use larch_protocol::sasl::{Error, Mechanism, ServerExchange, Step};
use larch_protocol::versions::Api;
use larch_protocol::wire::{
    KafkaRequest, KafkaResponse, SaslAuthenticateRequest, SaslAuthenticateResponse,
    SaslHandshakeRequest, SaslHandshakeResponse,
};
use larch_protocol::{ErrorCode, message};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Principal;
use super::users::{check_password, credential};
use crate::api::{self, Reply};
use crate::broker::Broker;
use crate::net::peers::Stream;
use crate::net::{Ending, check_length};

/// Slows a client that guesses, or that retries an old password without a pause.
const FAILURE_DELAY: Duration = Duration::from_millis(100);
const LIMIT_KEY: &str = "limits.login_frame_bytes";

pub async fn log_in(
    stream: &mut impl Stream,
    offered: &[Mechanism],
    broker: &Broker,
) -> Result<Principal, Ending> {
    let mut login = Login { stream, offered, broker };
    let (mechanism, version) = login.agree().await?;
    let mut exchange = ServerExchange::new(mechanism);
    loop {
        // After SaslHandshake 0, tokens have a length and no header (KIP-152).
        let (head, token) = match version {
            0 => (None, login.read_bare_token().await?),
            _ => login.read_token().await.map(|(head, token)| (Some(head), token))?,
        };
        let (reply, proven) = match advance(&mut exchange, &token, broker).await {
            Ok(next) => next,
            Err(error) => return Err(login.fail(head, mechanism, exchange.user(), error).await),
        };
        login.write_token(head, reply).await?;
        if proven {
            return Ok(Principal::user(exchange.user()));
        }
    }
}

/// The answer to a token, and whether the client is now logged in.
async fn advance(
    exchange: &mut ServerExchange,
    token: &[u8],
    broker: &Broker,
) -> Result<(Vec<u8>, bool), Error> {
    match exchange.step(token, |user, scram| credential(broker, user, scram))? {
        Step::Challenge(reply) => Ok((reply, false)),
        Step::Proven(reply) => Ok((reply, true)),
        Step::Check(password) => {
            let right = check_password(broker, exchange.user(), password.expose()).await;
            if right { Ok((Vec::new(), true)) } else { Err(Error::WrongPassword) }
        }
    }
}

struct Login<'a, S> {
    stream: &'a mut S,
    offered: &'a [Mechanism],
    broker: &'a Broker,
}

enum Request {
    Handshake(SaslHandshakeRequest),
    Token(SaslAuthenticateRequest),
}

impl<S: Stream> Login<'_, S> {
    /// The mechanism, and the version of the handshake that chose it.
    async fn agree(&mut self) -> Result<(Mechanism, i16), Ending> {
        let (head, request) = self.read_request().await?;
        let Request::Handshake(request) = request else {
            let problem = "SaslAuthenticate must follow a SaslHandshake";
            let response = token_refusal(ErrorCode::ILLEGAL_SASL_STATE, problem);
            return Err(self.refuse(head, &response, problem.into()).await);
        };
        let asked: &str = &request.mechanism;
        let Some(&mechanism) = self.offered.iter().find(|it| it.name() == asked) else {
            let (asked, offered) = (format!("{asked:.40}"), self.offered_names());
            let problem = format!("it asks for SASL {asked:?}, and this listener offers {offered}");
            let response = self.offer(ErrorCode::UNSUPPORTED_SASL_MECHANISM);
            return Err(self.refuse(head, &response, problem).await);
        };
        self.reply(head, &self.offer(ErrorCode::NONE)).await?;
        Ok((mechanism, head.version))
    }

    async fn read_token(&mut self) -> Result<(RequestHead, Bytes), Ending> {
        match self.read_request().await? {
            (head, Request::Token(request)) => Ok((head, request.auth_bytes)),
            (head, Request::Handshake(_)) => {
                let response = self.offer(ErrorCode::ILLEGAL_SASL_STATE);
                Err(self.refuse(head, &response, "it sent a second SaslHandshake".into()).await)
            }
        }
    }

    async fn read_bare_token(&mut self) -> Result<Bytes, Ending> {
        let length = self.stream.read_u32().await.map_err(Ending::Disconnected)? as usize;
        let most = self.frame_bytes_max();
        if length > most {
            let problem = format!("a SASL token of {length} bytes is over {LIMIT_KEY}, {most}");
            return Err(Ending::Refused(problem));
        }
        self.read_rest(&[], length).await
    }

    /// Answers ApiVersions on the way.
    async fn read_request(&mut self) -> Result<(RequestHead, Request), Ending> {
        loop {
            let (mut prefix, mut start) = ([0; LENGTH_BYTES], [0; RequestHead::BYTES]);
            self.stream.read_exact(&mut prefix).await.map_err(Ending::Disconnected)?;
            let length = check_length(prefix, self.frame_bytes_max(), LIMIT_KEY)?;
            self.stream.read_exact(&mut start).await.map_err(Ending::Disconnected)?;
            let (head, bytes) = (RequestHead::parse(&start), self.read_rest(&start, length).await?);
            let api = Api::from_key(head.api_key);
            api.inspect(|api| self.broker.metrics.count_request(api.name()));
            let request = match api {
                Some(Api::ApiVersions) => {
                    let Reply::Frame(reply) = api::versions_reply(head) else {
                        return Err(Ending::Refused("cannot answer its ApiVersions".into()));
                    };
                    self.write(&reply).await?;
                    continue;
                }
                Some(api @ Api::SaslHandshake) => Request::Handshake(decode(api, head, bytes)?),
                Some(api @ Api::SaslAuthenticate) => Request::Token(decode(api, head, bytes)?),
                _ => {
                    let name = api.map_or("an unknown request", Api::name);
                    return Err(Ending::Refused(format!(
                        "it sent {name} before authentication; this listener needs a SASL login by {}",
                        self.offered_names()
                    )));
                }
            };
            return Ok((head, request));
        }
    }

    async fn read_rest(&mut self, start: &[u8], length: usize) -> Result<Bytes, Ending> {
        let mut bytes = start.to_vec();
        bytes.resize(length, 0);
        self.stream.read_exact(&mut bytes[start.len()..]).await.map_err(Ending::Disconnected)?;
        Ok(bytes.into())
    }

    async fn write_token(&mut self, to: Option<RequestHead>, token: Vec<u8>) -> Result<(), Ending> {
        match to {
            None => self.write(&[&(token.len() as u32).to_be_bytes()[..], &token].concat()).await,
            Some(head) => {
                self.reply(head, &message!(SaslAuthenticateResponse { auth_bytes: token.into() }))
                    .await
            }
        }
    }

    async fn fail(
        &mut self,
        to: Option<RequestHead>,
        mechanism: Mechanism,
        user: &str,
        error: Error,
    ) -> Ending {
        self.broker.logins.failures.inc();
        let who = super::name_for_log(self.broker, user);
        let problem = format!("authentication by {mechanism} failed for {who}: {error}");
        tokio::time::sleep(FAILURE_DELAY).await;
        // A bare token has no room for an error.
        let Some(head) = to else { return Ending::Refused(problem) };
        let told = format!("Authentication failed with {mechanism}: {error}");
        self.refuse(head, &token_refusal(ErrorCode::SASL_AUTHENTICATION_FAILED, &told), problem)
            .await
    }

    async fn refuse(&mut self, to: RequestHead, with: &impl KafkaResponse, why: String) -> Ending {
        let _heard_or_not = (self.reply(to, with).await, self.stream.shutdown().await);
        Ending::Refused(why)
    }

    async fn reply(&mut self, to: RequestHead, with: &impl KafkaResponse) -> Result<(), Ending> {
        let frame = frame::encode_response(to.correlation_id, with, to.version)
            .map_err(|cause| Ending::Refused(format!("cannot encode the reply: {cause}")))?;
        self.write(&frame).await
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<(), Ending> {
        self.stream.write_all(bytes).await.map_err(Ending::Disconnected)?;
        self.stream.flush().await.map_err(Ending::Disconnected)
    }

    fn offer(&self, code: ErrorCode) -> SaslHandshakeResponse {
        let mechanisms = self.offered.iter().map(|it| it.name().into()).collect();
        message!(SaslHandshakeResponse { error_code: code.0, mechanisms })
    }

    fn offered_names(&self) -> String {
        Vec::from_iter(self.offered.iter().map(|it| it.name())).join(", ")
    }

    fn frame_bytes_max(&self) -> usize {
        self.broker.config.limits.login_frame_bytes.0 as usize
    }
}

fn token_refusal(code: ErrorCode, text: &str) -> SaslAuthenticateResponse {
    message!(SaslAuthenticateResponse { error_code: code.0, error_message: Some(text.into()) })
}

/// The decoder's own message is left out, since the frame may hold a password.
fn decode<R: KafkaRequest>(api: Api, head: RequestHead, bytes: Bytes) -> Result<R, Ending> {
    let refusal = |problem| Ending::Refused(format!("{} v{} {problem}", api.name(), head.version));
    if !api.serves(head.version) {
        return Err(refusal("is not a version that Larch serves"));
    }
    frame::decode_request(bytes, head.version).map_err(|_| refusal("is malformed"))
}
