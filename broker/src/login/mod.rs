//! Who a client is.

mod bootstrap;
mod sasl;
mod subject;
mod users;

use std::net::IpAddr;
use std::sync::Arc;

use larch_protocol::sasl::Mechanism;
use rustls::pki_types::CertificateDer;

pub use bootstrap::first_user;
pub use users::{Logins, check_password, name_for_log};

use crate::broker::Broker;
use crate::net::Ending;
use crate::net::peers::Stream;

/// Finds out who a new connection is: by SASL if its listener has `mechanisms`, or else by the
/// `certificate` that TLS has verified.
pub async fn identify(
    stream: &mut impl Stream,
    certificate: Option<CertificateDer<'_>>,
    mechanisms: &[Mechanism],
    broker: &Broker,
) -> Result<Principal, Ending> {
    if !mechanisms.is_empty() {
        return sasl::log_in(stream, mechanisms, broker).await;
    }
    let Some(certificate) = certificate else { return Ok(Principal::anonymous()) };
    match subject::subject(&certificate) {
        Ok(subject) => Ok(Principal::user(&subject)),
        Err(cause) => Err(Ending::Refused(format!("cannot read its certificate: {cause}"))),
    }
}

/// The other end of a connection, once it has logged in.
#[derive(Clone, Debug)]
pub struct Caller {
    /// The listener that it came in by, whose addresses it is told.
    pub listener: Arc<str>,
    pub address: IpAddr,
    pub principal: Principal,
}

/// `User:` and a name, as ACLs spell it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Principal(Arc<str>);

impl Principal {
    const TYPE: &str = "User:";

    pub fn user(name: &str) -> Principal {
        Principal(format!("{}{name}", Self::TYPE).into())
    }

    /// Whoever comes in by a listener that asks for no login.
    pub fn anonymous() -> Principal {
        Principal::user("ANONYMOUS")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name alone, as quotas spell it.
    pub fn name(&self) -> &str {
        &self.0[Self::TYPE.len()..]
    }
}
