//! Who a client is: SASL, mutual TLS, the first user, and reloading certificates.

mod addresses;
mod certificates;
mod clients;
mod reload;
mod sasl;
mod users;

use std::io;

use larch_protocol::sasl::{Mechanism, Scram};
use larch_tests::raw::{Connection, request};
use larch_tests::{Larch, LarchBuilder};

const SHA256: Mechanism = Mechanism::Scram(Scram::Sha256);

/// A broker on which only these principals may do anything, so that success shows who a client is.
fn only_for(principals: &[&str]) -> LarchBuilder {
    Larch::builder()
        .logins()
        .toml(&format!("security.acls = true\nsecurity.super_users = {principals:?}"))
}

/// Whether a request is answered.
fn ping(connection: &mut Connection) -> io::Result<()> {
    connection.try_call(&request::metadata(&[], false), 12).map(drop)
}
