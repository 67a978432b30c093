//! Who a client is.

use std::net::IpAddr;
use std::sync::Arc;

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
