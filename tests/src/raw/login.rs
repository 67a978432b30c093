//! The listeners that ask who a client is, and raw connections that tell them.

use std::io;

use larch_protocol::sasl::{ClientExchange, Credential, Mechanism, Scram};
use larch_protocol::wire::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use larch_protocol::wire::{
    AlterUserScramCredentialsRequest, SaslAuthenticateRequest, SaslAuthenticateResponse,
    SaslHandshakeRequest,
};
use larch_protocol::{ErrorCode, message};

use super::{Connection, tls_config};
use crate::{Broker, Larch, Pki, wait_for_ok};

/// The bootstrap user of [`crate::LarchBuilder::logins`].
pub const ADMIN: &str = "admin";
/// Its password, which is in `admin.pw` in the broker's folder.
pub const ADMIN_PASSWORD: &str = "admin's s3cret";

/// A listener that [`crate::LarchBuilder::logins`] adds. Those with SASL offer every mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Door {
    Sasl,
    SaslTls,
    MutualTls,
    /// Asks for a certificate, and then for a login.
    SaslMutualTls,
}

impl Door {
    /// All four.
    pub const ALL: [Door; 4] = [Door::Sasl, Door::SaslTls, Door::MutualTls, Door::SaslMutualTls];

    /// Its entry in `listeners`.
    pub(crate) fn toml(self, address: &str) -> String {
        let sasl = format!("sasl = {:?}", Mechanism::ALL.map(Mechanism::name));
        let tls = |more| format!("tls = {{ cert = 'node.pem', key = 'node.key'{more} }}");
        let mutual = tls(", client_ca = 'ca.pem'");
        let keys = match self {
            Door::Sasl => sasl,
            Door::SaslTls => format!("{}, {sasl}", tls("")),
            Door::MutualTls => mutual,
            Door::SaslMutualTls => format!("{mutual}, {sasl}"),
        };
        format!("    {{ name = '{self:?}', bind = '{address}', {keys} }},\n")
    }
}

impl Larch {
    /// A connection that has not logged in, and shows `certificate` if it is asked for one.
    #[track_caller]
    pub fn knock(&self, door: Door, certificate: Option<&Pki>) -> Connection {
        let tls = (door != Door::Sasl).then(|| tls_config(self.ca(), certificate));
        Connection::open_with(&self.door(door), tls).unwrap()
    }

    /// A connection that is logged in, once this node knows the user.
    #[track_caller]
    pub fn connect_as(&self, user: &str, password: &str) -> Connection {
        wait_for_ok(&format!("{user} to log in"), || {
            let mut connection = self.knock(Door::Sasl, None);
            connection.log_in(Mechanism::Scram(Scram::Sha256), user, password).map(|()| connection)
        })
    }

    /// Gives a user both SCRAM mechanisms, as [`ADMIN`], and waits until this node knows it.
    #[track_caller]
    pub fn create_user(&self, user: &str, password: &str) {
        let mut admin = self.connect_as(ADMIN, ADMIN_PASSWORD);
        // As in Kafka, one request changes one of a user's mechanisms.
        for scram in [Scram::Sha512, Scram::Sha256] {
            let (salt, iterations) = (Credential::random_salt(), Credential::ITERATIONS_DEFAULT);
            let upsertions = vec![message!(ScramCredentialUpsertion {
                name: user.into(),
                mechanism: scram.to_wire(),
                iterations: iterations as i32,
                salted_password: scram.salt_password(password, &salt, iterations).into(),
                salt: salt.into(),
            })];
            let request = message!(AlterUserScramCredentialsRequest { upsertions });
            wait_for_ok(&format!("{user} to be created"), || {
                let result = admin.call(&request, 0).results.remove(0);
                if result.error_code == 0 { Ok(()) } else { Err(format!("{result:?}")) }
            });
        }
        self.connect_as(user, password);
    }
}

impl Connection {
    /// Logs in, once. An error holds the broker's code and message.
    pub fn log_in(
        &mut self,
        mechanism: Mechanism,
        user: &str,
        password: &str,
    ) -> Result<(), String> {
        let broken = |cause: io::Error| cause.to_string();
        let handshake = message!(SaslHandshakeRequest { mechanism: mechanism.name().into() });
        let code = ErrorCode(self.try_call(&handshake, 1).map_err(broken)?.error_code);
        if code.is_error() {
            return Err(format!("{code:?}"));
        }
        let (mut exchange, first) = ClientExchange::start(mechanism, user, password);
        let mut next = Some(first);
        while let Some(token) = next {
            let reply = self.authenticate(token).map_err(broken)?;
            if reply.error_code != 0 {
                let message = reply.error_message.as_deref().unwrap_or_default();
                return Err(format!("{:?}: {message}", ErrorCode(reply.error_code)));
            }
            next = exchange.step(&reply.auth_bytes).map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    /// Sends one SASL token.
    pub fn authenticate(&mut self, token: Vec<u8>) -> io::Result<SaslAuthenticateResponse> {
        self.try_call(&message!(SaslAuthenticateRequest { auth_bytes: token.into() }), 2)
    }
}
