//! What stops a start, with its cause, and how a broker stops.

use std::fs;
use std::net::{TcpListener, TcpStream};

use larch_tests::raw::{batch, request};
use larch_tests::{Broker, Larch, Pki, Transport, wait_until};
use nix::sys::signal::Signal;

use crate::support::*;

/// Asserts that the start fails, that the message holds `phrases`, and that it goes on to
/// advise: messages give the next step after a semicolon.
#[track_caller]
fn assert_start_fails(larch: &mut Larch, phrases: &[&str]) {
    larch.launch();
    let stderr = larch.wait().exited(1).complains(phrases).stderr;
    assert!(stderr.contains("; "), "no next step in: {stderr}");
    assert!(larch.events().iter().all(|event| event["message"] != "ready"));
}

#[test]
fn a_second_broker_on_the_same_directory_does_not_start() {
    let first = Larch::start();
    let mut connection = with_topic(&first, "t", &[]);
    let (logs, metadata) = (first.log_dirs().remove(0), first.metadata_dir());
    for (setup, dir) in [
        (Larch::builder().log_dirs([&logs]), &logs),
        (Larch::builder().metadata_dir(&metadata), &metadata),
    ] {
        assert_start_fails(&mut setup.prepare(), &[dir.to_str().unwrap(), "in use"]);
    }
    assert_eq!(connection.produce("t", 0, batch(["a"])), Ok(0));
}

#[test]
fn a_directory_of_another_cluster_stops_the_start_and_is_left_alone() {
    let mut other = Larch::start();
    with_topic(&other, "t", &[]).produce("t", 0, batch(["theirs"])).unwrap();
    other.stop();
    let theirs = other.log_dirs().remove(0);
    let phrases = [theirs.to_str().unwrap(), "cluster"];

    let mut established = Larch::start();
    established.stop();
    established.reconfigure(|setup| setup.log_dirs(["logs".as_ref(), theirs.as_path()]));
    assert_start_fails(&mut established, &phrases);
    assert_start_fails(&mut Larch::builder().log_dirs([&theirs]).prepare(), &phrases);

    other.restart();
    assert_eq!(other.connect().read_values("t", 0), ["theirs"]);
}

#[test]
fn a_directory_of_another_node_stops_the_start() {
    let mut larch = Larch::start();
    larch.stop();
    larch.reconfigure(|setup| setup.env("LARCH_NODE_ID", "2"));
    assert_start_fails(&mut larch, &["node 1", "node_id"]);
}

#[test]
fn a_port_in_use_stops_the_start() {
    let mut larch = Larch::builder().prepare();
    for address in
        [larch.address(Transport::Plain), larch.address(Transport::Tls), larch.http_address()]
    {
        let squatter = TcpListener::bind(&address).unwrap();
        assert_start_fails(&mut larch, &[&address, "in use"]);
        drop(squatter);
        // A child that another test is starting may hold a copy of the socket for a moment.
        wait_until("the port to be free", || TcpStream::connect(&address).is_err());
    }
    larch.restart();
}

#[test]
fn a_bad_certificate_or_key_stops_the_start() {
    let mut larch = Larch::builder().prepare();
    let Pki { cert, key, .. } = larch.pki().clone();
    let stranger = Pki::create(&larch.dir().join("stranger"));
    let not_x509 = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    for (file, content, cause) in [
        (&cert, None, "No such file"),
        (&cert, Some("not PEM".into()), "PEM"),
        (&cert, Some(not_x509.into()), "certificate"),
        (&key, Some(fs::read(&cert).unwrap()), "private key"),
        (&key, Some(fs::read(&stranger.key).unwrap()), "match"),
    ] {
        let good = fs::read(file).unwrap();
        content.map_or_else(|| fs::remove_file(file), |content| fs::write(file, content)).unwrap();
        assert_start_fails(&mut larch, &[file.to_str().unwrap(), cause]);
        fs::write(file, good).unwrap();
    }
    larch.restart();
}

#[test]
fn a_certificate_outside_its_dates_stops_the_start() {
    let mut larch = Larch::builder().prepare();
    let Pki { cert, key, .. } = larch.pki().clone();
    for (year, cause) in [(2001, "expired at 2002-01-01"), (2999, "not valid until 2999-01-01")] {
        let mut dated = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
        dated.not_before = rcgen::date_time_ymd(year, 1, 1);
        dated.not_after = rcgen::date_time_ymd(year + 1, 1, 1);
        let pair = rcgen::KeyPair::generate().unwrap();
        fs::write(&cert, dated.self_signed(&pair).unwrap().pem()).unwrap();
        fs::write(&key, pair.serialize_pem()).unwrap();
        assert_start_fails(&mut larch, &[cert.to_str().unwrap(), cause]);
    }
}

#[test]
fn a_metadata_directory_that_could_pass_for_a_replica_stops_the_start() {
    let mut larch = Larch::builder().log_dirs(["data"]).metadata_dir("data/meta-1").prepare();
    assert_start_fails(&mut larch, &["log_dirs[0]", "metadata_dir"]);
    larch.reconfigure(|setup| setup.metadata_dir("data/meta"));
    larch.restart();
}

#[test]
fn sigterm_and_sigint_exit_0_while_clients_wait_and_stall() {
    let mut larch = Larch::start();
    let mut producer = with_topic(&larch, "t", &[]);
    for seed in 0..16 {
        producer.produce("t", 0, batch([noise(seed, 500_000)])).unwrap();
    }
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut stalled = larch.connect_over(Transport::Tls);
        for _ in 0..4 {
            stalled.send(&request::fetch("t", [(0, 0)]), 12);
        }
        let mut waiting = larch.connect();
        let mut fetch = request::fetch("t", [(0, 16)]);
        fetch.max_wait_ms = FOREVER_MS;
        waiting.send(&fetch, 12);
        wait_metric(&larch, "larch_waiting_fetches", 1);

        larch.signal(signal);
        larch.wait().success();
        larch.restart();
        assert_eq!(larch.connect().offsets("t", 0), 0..16);
    }
    assert!(!larch.log().contains("\"ERROR\""), "{}", larch.log());
}
