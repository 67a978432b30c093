//! Larch's own admin request: who takes it, and what its reply means.

use larch_protocol::admin::{Command, LarchAdminRequest, LarchAdminResponse, Outcome};

use super::obeyed;
use crate::{Connection, Error, Result};

pub(super) fn is_larch(connection: &Connection) -> bool {
    connection.version::<LarchAdminRequest>().is_ok()
}

pub(super) fn require_larch(connection: Connection) -> Result<Connection> {
    match is_larch(&connection) {
        true => Ok(connection),
        false => Err(Error::NotLarch { address: connection.address().to_owned() }),
    }
}

pub(super) async fn send(connection: &Connection, command: &Command) -> Result<Outcome> {
    judge(connection.address(), &connection.send(&LarchAdminRequest::new(command)).await?)
}

/// The outcome of a command that the broker at `address` carried out, or why it did not.
pub(super) fn judge(address: &str, reply: &LarchAdminResponse) -> Result<Outcome> {
    let unreadable = |cause| Error::Protocol { address: address.to_owned(), cause };
    let outcome = reply.content().map_err(unreadable)?;
    obeyed(address, "the command", outcome.error, outcome.message.as_deref()).map(|()| outcome)
}
