//! What Larch and Apache Kafka have in common, so that one test or load can drive either.

use std::path::Path;

use crate::raw::{Connection, request};
use crate::wait_for;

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

    /// What a client is given to start from: addresses with commas between them.
    fn bootstrap(&self, transport: Transport) -> String {
        self.address(transport)
    }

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

    /// Creates a topic with the default number of replicas, and waits until it is served.
    #[track_caller]
    fn create_topic(&self, name: &str, partitions: i32, configs: &[(&str, &str)]) {
        let reply = self.connect().call(&request::create_topic(name, partitions, configs), 7);
        assert_eq!(reply.topics[0].error_code, 0, "{:?}", reply.topics[0]);
        (0..partitions).for_each(|partition| drop(self.connect_to_leader(name, partition)));
    }

    /// A raw connection to whichever node serves a partition, once one does.
    #[track_caller]
    fn connect_to_leader(&self, topic: &str, partition: i32) -> Connection {
        wait_for(&format!("{topic}-{partition} to be served"), || {
            let reply = self.connect().call(&request::metadata(&[topic], false), 12);
            let mut partitions = reply.topics[0].partitions.iter();
            let id = partitions.find(|it| it.partition_index == partition)?.leader_id;
            let node = reply.brokers.iter().find(|it| it.node_id == id)?;
            let mut leader =
                Connection::open(&format!("{}:{}", node.host, node.port), None).ok()?;
            leader.list_offset(topic, partition, request::LATEST).is_ok().then_some(leader)
        })
    }
}
