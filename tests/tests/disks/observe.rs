//! What an operator sees of a broker's directories: metrics, log lines and `larch-admin`.

use std::fs;
use std::path::Path;
use std::process::Command;

use larch_tests::{Broker, Larch, Output, Run, Transport, program, wait_until};
use serde_json::Value;

pub trait Observe {
    /// The sum of a directory's series of `larch_log_dir_<name>`; 0 if there is none.
    fn dir_metric(&self, dir: &Path, name: &str) -> u64;

    /// `online`, `full`, `draining` or `offline`.
    fn dir_state(&self, dir: &Path) -> &'static str;

    /// The messages logged at `level` since the latest start.
    fn logged(&self, level: &str) -> Vec<String>;

    /// Runs `larch-admin`.
    fn admin(&self, words: &[&str]) -> Output;

    #[track_caller]
    fn wait_dir_state(&self, dir: &Path, state: &str) {
        wait_until(&format!("{dir:?} to be {state}"), || self.dir_state(dir) == state);
    }

    /// What a command of `larch-admin` that gives a list prints with `--json`.
    #[track_caller]
    fn admin_json(&self, words: &[&str]) -> Vec<Value> {
        let output = self.admin(&[words, &["--json"]].concat()).success();
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Runs `dir online --wait`.
    fn dir_online(&self, dir: &Path) -> Output {
        self.admin(&["dir", "online", dir.to_str().unwrap(), "--broker", "1", "--wait"])
    }

    #[track_caller]
    fn assert_no_errors(&self) {
        assert_eq!(self.logged("ERROR"), [""; 0]);
    }
}

impl Observe for Larch {
    fn dir_metric(&self, dir: &Path, name: &str) -> u64 {
        let labels = [("dir", dir.to_str().unwrap())];
        self.metric(&format!("larch_log_dir_{name}"), &labels).unwrap_or(0.0) as u64
    }

    fn dir_state(&self, dir: &Path) -> &'static str {
        // One page, so that the state cannot change between the looks at its series.
        let page = self.http_get("/metrics").1;
        let series = format!("larch_log_dir_state{{dir={dir:?}");
        let current = page.lines().find(|line| line.starts_with(&series) && line.ends_with(" 1"));
        let named = |state: &&str| current.is_some_and(|it| it.contains(&format!("{state:?}")));
        ["online", "full", "draining", "offline"].into_iter().find(named).unwrap_or("unknown")
    }

    fn logged(&self, level: &str) -> Vec<String> {
        let events = self.events().into_iter().filter(|event| event["level"] == level);
        events.map(|event| event["message"].as_str().unwrap_or_default().to_owned()).collect()
    }

    fn admin(&self, words: &[&str]) -> Output {
        let mut admin = Command::new(program("larch-admin"));
        admin.args(words).args(["-b", &self.address(Transport::Plain)]).run()
    }
}

/// A number from the broker's `/proc` status.
pub fn status(larch: &Larch, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", larch.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
