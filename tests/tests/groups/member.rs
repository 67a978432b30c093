//! A group's member as a process, on any client.
//!
//! Each reads one topic, from its start where the group has no offset, and commits as its client
//! does by default, only more often. It prints `PARTITION OFFSET VALUE` for each record. On SIGTERM
//! it commits, leaves and exits with 0. The programs are in `tests/peers/members`.

use std::process::Command;

use larch_tests::locate::{checkout, peer, python};
use larch_tests::{Process, Transport, java_tool, tools, wait_for_ok};
use nix::sys::signal::Signal;

use crate::site::{Line, Site};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Classic,
    /// KIP-848.
    Consumer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    Larch,
    Kcat,
    ConfluentKafka(Protocol),
    KafkaPython,
    Kafkajs,
    FranzGo(Protocol),
    Sarama,
    Java(Protocol),
}

impl Client {
    pub fn protocol(self) -> &'static str {
        use {Client::*, Protocol::Consumer};
        match self {
            ConfluentKafka(Consumer) | FranzGo(Consumer) | Java(Consumer) => "consumer",
            _ => "classic",
        }
    }

    fn command(self, site: &Site, group: &str, topic: &str, name: &str) -> Command {
        let (members, protocol) = (checkout().join("tests/peers/members"), self.protocol());
        let script = |client| {
            let mut python = python();
            python.arg(members.join("member.py")).args([client, protocol]);
            python
        };
        let go = |client| {
            let mut member = Command::new(peer("go/member"));
            member.args([client, protocol]);
            member
        };
        let mut command = match self {
            Client::Larch => {
                let mut ours = site.program("larch-consumer", &format!("-G {group} -t {topic}"));
                ours.args(["-f", FORMAT]);
                return ours;
            }
            Client::Kcat => {
                let flags = format!(
                    "-u -X client.id={name} -X auto.offset.reset=earliest \
                     -X auto.commit.interval.ms=100 -X heartbeat.interval.ms=300"
                );
                let mut kcat = tools::kcat(site.broker, Transport::Plain, &flags);
                kcat.args(["-f", FORMAT, "-G", group, topic]);
                return kcat;
            }
            Client::ConfluentKafka(_) => script("confluent-kafka"),
            Client::KafkaPython => script("kafka-python"),
            Client::Kafkajs => {
                let mut node = Command::new("node");
                node.env("NODE_PATH", peer("node/node_modules")).arg(members.join("member.js"));
                node
            }
            Client::FranzGo(_) => go("franz-go"),
            Client::Sarama => go("sarama"),
            Client::Java(_) => {
                let mut java = java_tool("Member");
                java.arg(protocol);
                java
            }
        };
        command.args([&site.broker.bootstrap(Transport::Plain), group, topic, name]);
        command
    }
}

/// A line, for kcat and for `larch-consumer`.
pub const FORMAT: &str = r"%p %o %s\n";

pub struct Member {
    /// Its client's id, by which a description of the group shows it.
    pub name: String,
    pub process: Process,
    client: Client,
    /// How many of its lines have been checked.
    checked: usize,
}

impl Member {
    pub fn start(client: Client, site: &Site, name: &str) -> Member {
        Member::start_in(client, site, &site.group, &site.topic, name)
    }

    pub fn start_in(client: Client, site: &Site, group: &str, topic: &str, name: &str) -> Member {
        // `larch-consumer` has no flag for it.
        let name = if client == Client::Larch { "larch" } else { name }.to_owned();
        let process = Process::spawn(&mut client.command(site, group, topic, &name));
        Member { name, process, client, checked: 0 }
    }

    /// Waits for as many new lines as `expected` has, and asserts that they are those.
    #[track_caller]
    pub fn reads(&mut self, expected: &[Line]) {
        let mut read = wait_for_ok(&format!("{} to read {expected:?}", self.name), || {
            assert_eq!(self.process.status(), None, "{} has ended", self.name);
            let read = self.unchecked();
            if read.len() >= expected.len() { Ok(read) } else { Err(format!("{read:?}")) }
        });
        self.checked += read.len();
        // This keeps the order within each partition.
        read.sort_by_key(|line| line.0);
        assert_eq!(read, expected, "{:?} {}", self.client, self.name);
    }

    /// Asks it to leave, and asserts that it has read nothing more.
    #[track_caller]
    pub fn stop(mut self) {
        self.process.signal(Signal::SIGTERM);
        self.process.wait().success();
        assert_eq!(self.unchecked(), [], "{:?} {}", self.client, self.name);
    }

    fn unchecked(&self) -> Vec<Line> {
        parse(&self.process.stdout()).split_off(self.checked)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- log of {:?} {}\n{}", self.client, self.name, self.process.stderr());
        }
    }
}

/// The whole lines of a member's output.
pub fn parse(output: &[u8]) -> Vec<Line> {
    let line = |text: &str| {
        let [partition, offset, value] = Vec::from_iter(text.splitn(3, ' '))[..] else {
            panic!("{text:?} is no record")
        };
        (partition.parse().unwrap(), offset.parse().unwrap(), value.to_owned())
    };
    let text = String::from_utf8_lossy(output);
    text.split_inclusive('\n').filter_map(|it| it.strip_suffix('\n')).map(line).collect()
}
