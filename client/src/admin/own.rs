//! Larch's own admin request: who takes it, and what its reply means.

use larch_protocol::ErrorCode;
use larch_protocol::admin::{Command, LarchAdminRequest, LarchAdminResponse, Outcome};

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
    let address = address.to_owned();
    let outcome = match reply.content() {
        Ok(outcome) => outcome,
        Err(cause) => return Err(Error::Protocol { address, cause }),
    };
    match outcome.error {
        ErrorCode::NONE => Ok(outcome),
        code @ (ErrorCode::REQUEST_TIMED_OUT | ErrorCode::NOT_CONTROLLER) => {
            let subject = "the command".into();
            Err(Error::Broker { address, subject, code, message: outcome.message })
        }
        code => {
            let reason = outcome.message.unwrap_or_else(|| code.to_string());
            Err(Error::Refused { address, code, reason })
        }
    }
}
