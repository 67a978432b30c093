//! A broker's listener, with the three programs pointed at it.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use larch_tests::{Broker, Output, Run, Transport, program};
use serde_json::Value;

/// One of the programs, with the words of `args` and no say for the environment.
pub fn bare(name: &str, args: &str) -> Command {
    let mut command = Command::new(program(name));
    command.env_remove("LARCH_BROKERS").args(args.split_whitespace());
    command
}

/// `command` as a line for a shell.
pub fn shell_line(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| format!("'{}' ", word.to_str().unwrap())).collect()
}

/// `command` with a terminal for its input and output.
pub fn on_terminal(command: &Command) -> Command {
    let mut script = Command::new("script");
    script.args(["--quiet", "--return", "--command", &shell_line(command), "/dev/null"]);
    script
}

pub fn json_lines(output: &Output) -> Vec<Value> {
    output.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A topic name that no other test of this process has.
pub fn fresh_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("topic-{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub broker: &'a dyn Broker,
    transport: Transport,
}

impl<'a> Site<'a> {
    pub fn new(broker: &'a dyn Broker) -> Self {
        Site { broker, transport: Transport::Plain }
    }

    pub fn over(self, transport: Transport) -> Self {
        Site { transport, ..self }
    }

    pub fn producer(&self, topic: &str, args: &str) -> Command {
        self.command("larch-producer", &format!("-t {topic} {args}"))
    }

    pub fn consumer(&self, topic: &str, args: &str) -> Command {
        self.command("larch-consumer", &format!("-t {topic} {args}"))
    }

    /// `larch-admin topic`.
    pub fn admin(&self, args: &str) -> Command {
        self.command("larch-admin", &format!("topic {args}"))
    }

    #[track_caller]
    pub fn admin_json(&self, args: &str) -> Value {
        serde_json::from_slice(&self.admin(args).arg("--json").run().success().stdout).unwrap()
    }

    /// Creates a topic with these flags.
    #[track_caller]
    pub fn topic(&self, flags: &str) -> String {
        let name = fresh_name();
        self.admin(&format!("create {name} {flags}")).run().success();
        name
    }

    /// Creates a topic of one partition that holds these lines.
    #[track_caller]
    pub fn topic_with(&self, lines: &str) -> String {
        let topic = self.topic("-p 1");
        self.producer(&topic, "").run_with(lines).success();
        topic
    }

    /// What the consumer prints up to the end.
    #[track_caller]
    pub fn read(&self, topic: &str, args: &str) -> String {
        self.consumer(topic, args).arg("-e").run().success().text()
    }

    /// These fields of every record, as an array for each.
    #[track_caller]
    pub fn fields(&self, topic: &str, names: &[&str]) -> Value {
        let records = json_lines(&self.consumer(topic, "-e -J").run().success());
        records
            .iter()
            .map(|record| Value::from_iter(names.iter().map(|&n| record[n].clone())))
            .collect()
    }

    pub fn command(&self, name: &str, args: &str) -> Command {
        let mut command = bare(name, args);
        command.args(["-b", &self.broker.address(self.transport)]);
        // The first contact may take long on a busy machine.
        if !args.contains("--timeout") {
            command.args(["--timeout", "60s"]);
        }
        if self.transport == Transport::Tls {
            command.arg("--ca").arg(self.broker.ca());
        }
        command
    }
}

/// The numbers in `range`, a line each.
pub fn numbered(range: std::ops::Range<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}
