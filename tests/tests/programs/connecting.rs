//! Finding a broker, and being told what is wrong when that fails.

use std::fs;

use larch_tests::{Broker, Larch, Pki, Port, Run, Transport};

use crate::site::{Site, bare};

on_both!(
    the_wrong_transport_is_named_without_retries,
    an_untrusted_certificate_is_named,
    one_live_address_is_enough,
);

const EACH_PROGRAM: [(&str, &str); 3] =
    [("larch-producer", "-t any"), ("larch-consumer", "-t any"), ("larch-admin", "topic list")];

fn the_wrong_transport_is_named_without_retries(site: &Site) {
    let [plain, tls] = Transport::BOTH.map(|transport| site.broker.address(transport));
    for (name, args) in EACH_PROGRAM {
        // Retries would outlast the harness's patience.
        let to = |address| bare(name, &format!("{args} --timeout 1h -b {address}"));
        to(&tls).run().exited(1).complains(&[&tls, "expects TLS", "--ca"]);
        let output = to(&plain).arg("--ca").arg(site.broker.ca()).run();
        output.exited(1).complains(&[&plain, "expects plaintext"]);
    }
}

fn an_untrusted_certificate_is_named(site: &Site) {
    let (dir, address) = (tempfile::tempdir().unwrap(), site.broker.address(Transport::Tls));
    let list = || bare("larch-admin", &format!("topic list --timeout 1h -b {address}"));
    let stranger = Pki::create(dir.path());
    list().arg("--ca").arg(&stranger.ca).run().exited(1).complains(&[&address, "not trusted"]);
    list().arg("--tls").run().exited(1).complains(&["not trusted", "--ca"]);
    list().arg("--tls").env("SSL_CERT_FILE", site.broker.ca()).run().success();
    list().arg("--ca").arg(&stranger.key).run().exited(1).complains(&["cannot load a certificate"]);
}

fn one_live_address_is_enough(site: &Site) {
    let (dead, live) = (Port::reserve(), site.broker.address(Transport::Plain));
    let list = |flags: &str| bare("larch-admin", &format!("--timeout 60s {flags} topic list"));
    list("").env("LARCH_BROKERS", format!("{}, {live}", dead.address())).run().success();
    list(&format!("--bootstrap-server {live}"))
        .env("LARCH_BROKERS", dead.address())
        .run()
        .success();
}

#[test]
fn an_absent_broker_is_named_with_exit_code_3() {
    let port = Port::reserve();
    for (name, args) in EACH_PROGRAM {
        let output = bare(name, &format!("{args} --timeout 1s -b {}", port.address())).run();
        assert_eq!(output.exited(3).complains(&[&port.address(), "refused", "check"]).text(), "");
    }
}

#[test]
fn a_certificate_for_another_host_is_named_by_larch() {
    let (dir, mut larch) = (tempfile::tempdir().unwrap(), Larch::builder().prepare());
    let other = Pki::for_hosts(dir.path(), &["elsewhere.invalid"]);
    fs::copy(&other.cert, &larch.pki().cert).unwrap();
    fs::copy(&other.key, &larch.pki().key).unwrap();
    larch.restart();
    let mut list = bare(
        "larch-admin",
        &format!("topic list --timeout 1h -b {}", larch.address(Transport::Tls)),
    );
    list.arg("--ca")
        .arg(&other.ca)
        .run()
        .exited(1)
        .complains(&["another name", "elsewhere.invalid"]);
}
