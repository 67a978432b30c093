//! SASL as both ends speak it: SCRAM (RFC 5802, RFC 7677) and PLAIN (RFC 4616), with no I/O.
//!
//! Invariant: no error and no `Debug` output holds a secret, or any text from the other end.
//! As in Kafka, names and passwords are their UTF-8 bytes, with no normalisation.

mod client;
mod credential;
mod server;
#[cfg(test)]
mod tests;
mod text;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use client::ClientExchange;
pub use credential::{Credential, Password};
pub use server::{ServerExchange, Step};

/// The hash behind a SCRAM mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Scram {
    Sha256,
    Sha512,
}

impl Scram {
    /// Both hashes.
    pub const ALL: [Scram; 2] = [Scram::Sha256, Scram::Sha512];

    /// Its number in the requests that manage users.
    pub fn to_wire(self) -> i8 {
        match self {
            Scram::Sha256 => 1,
            Scram::Sha512 => 2,
        }
    }

    /// The hash with this number.
    pub fn from_wire(number: i8) -> Option<Scram> {
        Scram::ALL.into_iter().find(|scram| scram.to_wire() == number)
    }
}

/// A way to log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mechanism {
    /// The client sends its password.
    Plain,
    /// Each end proves what it knows, and the password stays with the client.
    Scram(Scram),
}

impl Mechanism {
    /// Every mechanism.
    pub const ALL: [Mechanism; 3] =
        [Mechanism::Scram(Scram::Sha256), Mechanism::Scram(Scram::Sha512), Mechanism::Plain];

    /// Their names, in the same order.
    pub const NAMES: [&str; 3] =
        [Mechanism::ALL[0].name(), Mechanism::ALL[1].name(), Mechanism::ALL[2].name()];

    /// Its name on the wire and in settings.
    pub const fn name(self) -> &'static str {
        match self {
            Mechanism::Plain => "PLAIN",
            Mechanism::Scram(Scram::Sha256) => "SCRAM-SHA-256",
            Mechanism::Scram(Scram::Sha512) => "SCRAM-SHA-512",
        }
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Mechanism {
    type Err = Error;

    /// Takes a name in either case.
    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Mechanism::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name));
        found.ok_or(Error::UnknownMechanism)
    }
}

/// Why a login failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("the mechanisms are SCRAM-SHA-256, SCRAM-SHA-512 and PLAIN")]
    UnknownMechanism,
    #[error("a SASL message is malformed: {0}")]
    Malformed(&'static str),
    #[error("the user name or the password is wrong")]
    WrongPassword,
    #[error("the authorization id differs from the user name; leave it out")]
    OtherIdentity,
    #[error("the broker asks for {0} iterations of the password's hash, which is out of bounds")]
    Iterations(u32),
    #[error("the broker could not prove that it knows the user; it may be an impostor")]
    Impostor,
}
