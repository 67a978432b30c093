//! SIGHUP gives new connections new certificates, and leaves open ones alone.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;

use larch_tests::raw::{Connection, Door, tls_config};
use larch_tests::tools::wait_logged;
use larch_tests::{Cluster, Larch, Pki, UNHURRIED, wait_until};
use nix::sys::signal::Signal;

use super::ping;

/// A request on a new connection that trusts `ca`.
fn visit(larch: &Larch, ca: &Path, client: &Pki) -> std::io::Result<()> {
    let tls = Some(tls_config(ca, Some(client)));
    ping(&mut Connection::open_with(&larch.door(Door::MutualTls), tls)?)
}

#[test]
fn new_clients_meet_the_new_certificate_and_authority_and_old_ones_stay() {
    let larch =
        Larch::builder().logins().toml("http.tls = { cert = 'node.pem', key = 'node.key' }");
    let larch = larch.start();
    let kept = tempfile::tempdir().unwrap();
    let old = larch.pki().copy_into(kept.path());
    let new = Pki::create(&larch.dir().join("new"));
    let (ann, bob) = (old.client("ann"), new.client("bob"));
    // It trusts both, and would resume its session if it could.
    let both = larch.dir().join("both.pem");
    fs::write(&both, [&old.ca, &new.ca].map(|ca| fs::read(ca).unwrap()).concat()).unwrap();
    let returning = tls_config(&both, Some(&ann));
    let come_back = || Connection::open_with(&larch.door(Door::MutualTls), Some(returning.clone()));
    let mut open = come_back().unwrap();
    ping(&mut open).unwrap();
    let probe = |ca: &Path| {
        let mut http = Connection::open(&larch.http_address(), Some(ca))?;
        http.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
        http.read_exact(&mut [0; 8])
    };
    probe(&old.ca).unwrap();

    // Half of a renewal: the new certificate with the old key.
    fs::copy(&new.cert, &larch.pki().cert).unwrap();
    larch.signal(Signal::SIGHUP);
    wait_logged(&larch, &["WARN", "keeping the old TLS settings of the HTTP", "does not match"]);
    assert!(larch.has_logged(&["keeping the old TLS settings", r#"\"MutualTls\""#, "node.key"]));
    visit(&larch, &old.ca, &ann).unwrap();

    new.copy_into(larch.dir());
    larch.signal(Signal::SIGHUP);
    wait_logged(&larch, &["reloaded the certificates of the HTTP listener"]);
    visit(&larch, &new.ca, &bob).unwrap();
    assert!(visit(&larch, &old.ca, &bob).is_err());
    let refusal = ping(&mut come_back().unwrap()).unwrap_err().to_string();
    assert!(refusal.contains("received fatal alert"), "{refusal}");
    probe(&new.ca).unwrap();
    assert!(probe(&old.ca).is_err());
    ping(&mut open).unwrap();
}

#[test]
fn a_reload_never_stops_asking_for_certificates_and_needs_no_sound_config_file() {
    let larch = Larch::builder().logins().start();
    let config = fs::read_to_string(larch.config_file()).unwrap();
    fs::write(larch.config_file(), "not TOML").unwrap();
    let new = Pki::create(&larch.dir().join("new")).copy_into(larch.dir());
    larch.signal(Signal::SIGHUP);
    wait_until("the new certificate", || visit(&larch, &new.ca, &new.client("ann")).is_ok());

    fs::write(larch.config_file(), config.replace(", client_ca = 'ca.pem'", "")).unwrap();
    larch.signal(Signal::SIGHUP);
    wait_logged(&larch, &["WARN", r#"\"MutualTls\""#, "needs a restart"]);
    assert!(ping(&mut larch.knock(Door::MutualTls, None)).is_err());
}

#[test]
fn nodes_show_and_trust_the_clusters_new_certificates_at_both_ends() {
    let mut cluster = Cluster::builder(1).tls().learners(1).toml(UNHURRIED).start();
    let peers = cluster.peer_ca().parent().unwrap().to_owned();
    Pki::create(&peers);
    for id in cluster.ids() {
        cluster[id].signal(Signal::SIGHUP);
        wait_logged(&cluster[id], &["reloaded the certificates of the cluster listener"]);
    }
    // A node that starts knows only the new authority. The voter must call it to send it the
    // metadata, and take its call to register it.
    cluster[2].kill();
    cluster[2].restart();
    cluster.wait_whole();
}
