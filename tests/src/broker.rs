//! What Larch and Apache Kafka have in common, so that one test or load can drive either.

use std::path::Path;

use crate::raw::Connection;

/// One of a broker's two listeners.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Transport {
    Plain,
    Tls,
}

impl Transport {
    /// Both listeners.
    pub const BOTH: [Transport; 2] = [Transport::Plain, Transport::Tls];

    /// The listener's name in Larch's configuration.
    pub fn name(self) -> &'static str {
        match self {
            Transport::Plain => "plain",
            Transport::Tls => "tls",
        }
    }
}

/// A running broker with a plaintext and a TLS listener.
pub trait Broker: Sync {
    /// A listener's `host:port`.
    fn address(&self, transport: Transport) -> String;

    /// The PEM file of the authority behind the TLS listener.
    fn ca(&self) -> &Path;

    /// The id of the broker's own process.
    fn pid(&self) -> u32;

    /// A raw connection to the plaintext listener.
    fn connect(&self) -> Connection {
        self.connect_over(Transport::Plain)
    }

    /// A raw connection to a listener.
    fn connect_over(&self, transport: Transport) -> Connection {
        let address = self.address(transport);
        Connection::open(&address, (transport == Transport::Tls).then(|| self.ca()))
            .unwrap_or_else(|cause| panic!("cannot connect to {address}: {cause}"))
    }
}
