//! A cluster comes about from config files alone.

use std::fs;

use larch_tests::raw::request;
use larch_tests::{Broker, Cluster, Pki, Process, Run};
use serde_json::json;

use crate::support::*;

#[test]
fn a_cluster_forms_in_any_order_once_every_voter_is_up() {
    for [first, second, last] in [[1, 2, 3], [3, 2, 1], [3, 1, 2]] {
        let mut cluster = Cluster::builder(3).prepare();
        let mut waiting = Process::spawn(&mut client(
            "larch-admin",
            &plain(&cluster[last]),
            "cluster status --wait -J",
        ));
        for id in [first, second] {
            cluster[id].launch();
            wait_logged(&cluster[id], &["listening", r#""cluster""#]);
        }
        for id in [first, second] {
            wait_logged(&cluster[id], &["waiting", &cluster[last].peer_address()]);
            assert!(!cluster[id].was_ready());
            assert_eq!(cluster[id].http_get("/readyz").0, 503);
        }

        cluster[last].launch();
        let status = json(&waiting.wait().success());
        let node = |id| {
            let address = cluster[id].peer_address();
            json!({
                "id": id, "address": address, "voter": true, "fenced": false, "caught_up": true,
                "metadata_full": false, "draining": false, "replicas": 0, "leads": 0,
            })
        };
        assert_eq!(status["nodes"], json!([node(1), node(2), node(3)]));
        assert_eq!((&status["healthy"], &status["problems"]), (&json!(true), &json!([])));
        for id in cluster.ids() {
            cluster[id].wait_ready();
            wait_listed(&cluster, id, &[1, 2, 3]);
            let reply = cluster[id].connect().call(&request::metadata(&[], false), 12);
            assert_eq!(reply.cluster_id.as_deref(), status["id"].as_str());
        }
    }
}

#[test]
fn a_cluster_runs_over_tls_and_refuses_peers_without_its_certificate() {
    let mut cluster = Cluster::builder(3).tls().start();
    fill(&cluster);

    // It trusts the cluster's authority, so it is the cluster that must do the refusing.
    let dir = tempfile::tempdir().unwrap();
    let foreign = Pki { ca: cluster.peer_ca().into(), ..Pki::create(dir.path()) };
    let mut stranger = cluster.newcomer().node_id(9).peer_pki(&foreign).prepare();
    stranger.launch();
    wait_any_logged(&cluster, &["TLS handshake", "certificate"]);
    stranger.kill();
    assert!(!stranger.was_ready());

    assert_eq!(cluster.add_node(), 4);
    assert_eq!(cluster.wait_whole().nodes.len(), 4);
    assert_serves(&cluster[4], 2);
}

#[test]
fn off_loopback_the_cluster_listener_needs_tls_or_insecure() {
    let dir = tempfile::tempdir().unwrap();
    Pki::create(dir.path());
    let check = |bind: &str, more: &str| {
        let file = dir.path().join("larch.toml");
        let keys = format!("bind = '{bind}'\nadvertise = 'localhost:9094'\n{more}");
        fs::write(&file, format!("[cluster]\nvoters = ['1@localhost:9094']\n{keys}")).unwrap();
        larch_broker().arg("check-config").arg(file).run()
    };
    check("127.0.0.1:9094", "").success();
    check("0.0.0.0:9094", "").exited(1).complains(&["larch.toml", "cluster.tls", "insecure"]);
    check("0.0.0.0:9094", "insecure = true").success();
    let tls = "tls = { cert = 'node.pem', key = 'node.key', ca = 'ca.pem' }";
    check("0.0.0.0:9094", tls).success();
    check("0.0.0.0:9094", &tls.replace("ca.pem", "gone.pem")).exited(1).complains(&["gone.pem"]);
}
