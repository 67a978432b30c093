//! The HTTP listener's probes and metrics.

use larch_tests::raw::batch;
use larch_tests::{Broker, Larch, Transport};

use crate::support::*;

#[test]
fn a_started_broker_is_healthy_and_ready() {
    let larch = Larch::start();
    let statuses = ["/healthz", "/readyz", "/nothing"].map(|path| larch.http_get(path).0);
    assert_eq!(statuses, [200, 200, 404]);
}

#[test]
fn every_metric_has_a_type_and_a_description() {
    let larch = Larch::start();
    with_topic(&larch, "t", &[]).produce("t", 0, batch(["a"])).unwrap();
    let (status, page) = larch.http_get("/metrics");
    assert_eq!(status, 200);
    let mut family = None;
    for line in page.lines() {
        if let Some(typed) = line.strip_prefix("# TYPE ") {
            let name = typed.split(' ').next().unwrap();
            assert!(page.contains(&format!("# HELP {name} ")), "{name} has no description");
            family = Some(name);
        } else if !line.starts_with('#') {
            assert!(family.is_some_and(|family| line.starts_with(family)), "untyped: {line}");
            assert!(line.rsplit_once(' ').unwrap().1.parse::<f64>().is_ok(), "{line}");
        }
    }
    assert!(family.is_some(), "{page}");
}

#[test]
fn gauges_follow_connections_and_directories() {
    let larch = Larch::builder().log_dirs(["a", "b"]).start();
    for dir in larch.log_dirs() {
        let labels = [("dir", dir.to_str().unwrap())];
        assert_eq!(larch.metric("larch_log_dir_online", &labels), Some(1.0));
    }
    let mut connections = Transport::BOTH.map(|transport| larch.connect_over(transport));
    assert!(connections.iter_mut().all(|connection| topic_names(connection).is_empty()));
    wait_metric(&larch, "larch_connections", 2);
    drop(connections);
    wait_metric(&larch, "larch_connections", 0);
}
