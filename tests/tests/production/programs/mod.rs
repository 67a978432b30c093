//! `larch-producer`, `larch-consumer` and `larch-admin` on listeners that ask who they are.

mod admin;
mod logins;
mod pauses;
mod usage;

use std::process::Command;

use larch_tests::raw::{ADMIN, ADMIN_PASSWORD, Door};
use larch_tests::{Broker, Larch, Pki, Run, program};
use serde_json::Value;

/// Retries would outlast the harness's patience, so a program that ends has not retried.
const TIMEOUT: &str = "--timeout 1h";

/// A program and its arguments, with no say for the environment.
fn bare(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(program(&format!("larch-{}", words.next().unwrap())));
    command.env_remove("LARCH_BROKERS").env_remove("LARCH_PASSWORD").args(words);
    command
}

/// A program that goes to `door`, and says nothing of who it is.
fn at(larch: &Larch, door: Door, line: &str) -> Command {
    let mut command = bare(&format!("{line} {TIMEOUT} -b {}", larch.door(door)));
    if door != Door::Sasl {
        command.arg("--ca").arg(larch.ca());
    }
    command
}

/// Ways for a program to say who it is.
trait Identified {
    fn user(self, name: &str, password: &str) -> Command;
    fn certificate(self, pki: &Pki) -> Command;
}

impl Identified for Command {
    fn user(mut self, name: &str, password: &str) -> Command {
        self.args(["--user", name]).env("LARCH_PASSWORD", password);
        self
    }

    fn certificate(mut self, pki: &Pki) -> Command {
        self.arg("--cert").arg(&pki.cert).arg("--key-file").arg(&pki.key);
        self
    }
}

/// `larch-admin`, as the bootstrap user.
fn admin(larch: &Larch, args: &str) -> Command {
    at(larch, Door::Sasl, &format!("admin {args}")).user(ADMIN, ADMIN_PASSWORD)
}

#[track_caller]
fn admin_json(larch: &Larch, args: &str) -> Value {
    serde_json::from_slice(&admin(larch, args).arg("--json").run().success().stdout).unwrap()
}

/// A broker with these settings, once its bootstrap user can log in.
fn broker(toml: &str) -> Larch {
    let larch = Larch::builder().logins().toml(toml).start();
    larch.connect_as(ADMIN, ADMIN_PASSWORD);
    larch
}
