//! Larch's programs and kcat, as an operator uses them.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::{Broker, Larch, Output, Run, Transport, program, wait_for_ok, wait_until};

/// One of the client programs, starting from `brokers`.
pub fn client(name: &str, brokers: &str, args: &str) -> Command {
    let mut command = Command::new(program(name));
    command.args(args.split_whitespace()).args(["-b", brokers]);
    if !args.contains("--timeout") {
        command.args(["--timeout", "60s"]);
    }
    command
}

/// Runs `larch-admin`.
#[track_caller]
pub fn admin(via: &Larch, args: &str) -> Output {
    client("larch-admin", &via.address(Transport::Plain), args).run()
}

/// Repeats a command of `larch-admin` until it exits with `code`.
#[track_caller]
pub fn admin_until(code: i32, via: &Larch, args: &str) -> Output {
    wait_for_ok(&format!("`{args}` to exit with {code}"), || {
        let output = admin(via, args);
        if output.status.code() == Some(code) { Ok(output) } else { Err(output.stderr) }
    })
}

/// Standard output as one JSON value.
#[track_caller]
pub fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Waits until one line of a node's log holds all of `phrases`.
#[track_caller]
pub fn wait_logged(node: &Larch, phrases: &[&str]) {
    wait_until(&format!("node {} to log {phrases:?}", node.node_id()), || node.has_logged(phrases));
}

/// Takes an empty disk in at a log directory's path, in place of the one that is gone.
#[track_caller]
pub fn accept_new_disk(node: &Larch, dir: &Path) {
    let (dir, id) = (dir.display(), node.node_id());
    admin(node, &format!("dir online {dir} --broker {id} --new --yes --wait")).success();
}

/// `larch-broker`, for its offline commands.
pub fn larch_broker() -> Command {
    Command::new(program("larch-broker"))
}

/// kcat, starting from one of a broker's listeners.
pub fn kcat(broker: &dyn Broker, transport: Transport, arguments: &str) -> Command {
    let mut kcat = Command::new("kcat");
    // A config file in the user's home could name other brokers.
    kcat.args(["-F", "/dev/null", "-b", &broker.bootstrap(transport)]);
    if transport == Transport::Tls {
        kcat.args(["-X", "security.protocol=ssl", "-X"]);
        kcat.arg(format!("ssl.ca.location={}", broker.ca().display()));
    }
    kcat.args(arguments.split(' '));
    kcat
}
