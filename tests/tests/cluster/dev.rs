//! `larch-broker dev`.

use std::net::TcpStream;

use larch_tests::{Process, Run, wait_for};
use nix::sys::signal::Signal;

use crate::support::*;

#[test]
fn dev_runs_a_cluster_until_a_signal_and_keeps_its_records() {
    let dir = tempfile::tempdir().unwrap();
    let dev = |nodes| {
        let mut command = larch_broker();
        command.args(["dev", "--nodes", nodes, "--port", "0", "--dir"]).arg(dir.path());
        command
    };
    let mut expected = String::new();
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut process = Process::spawn(&mut dev("3"));
        let brokers = wait_for("the bootstrap addresses", || {
            assert_eq!(process.status(), None, "{}", process.stderr());
            Some(String::from_utf8(process.stdout()).ok()?.strip_suffix('\n')?.to_owned())
        });
        assert_eq!(brokers.split(',').count(), 3, "{brokers}");
        let status =
            json(&client("larch-admin", &brokers, "cluster status --wait -J").run().success());
        assert_eq!(status["nodes"].as_array().unwrap().len(), 3);

        expected += &format!("{signal}\n");
        client("larch-producer", &brokers, "-t kept").run_with(format!("{signal}\n")).success();
        let consumed = client("larch-consumer", &brokers, "-t kept -e").run();
        assert_eq!(consumed.success().text(), expected);

        process.signal(signal);
        assert_eq!(process.wait().success().text(), format!("{brokers}\n"));
        for address in brokers.split(',') {
            assert!(TcpStream::connect(address).is_err(), "{address} still listens");
        }
    }
    dev("2").run().exited(1).complains(&["--nodes 3"]);
}
