//! One address cannot take every connection, logged in or not.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;

use larch_protocol::wire::ApiVersionsRequest;
use larch_tests::raw::{Door, encode};
use larch_tests::tools::wait_logged;
use larch_tests::{Broker, Larch, PATIENCE, wait_until};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, connect, socket};

use super::ping;

fn connect_from(source: &str, target: &str) -> TcpStream {
    let socket =
        socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
    bind(socket.as_raw_fd(), &source.parse::<SockaddrIn>().unwrap()).unwrap();
    connect(socket.as_raw_fd(), &target.parse::<SockaddrIn>().unwrap()).unwrap();
    socket.into()
}

#[test]
fn an_address_at_its_limit_is_refused_on_every_listener_and_others_are_served() {
    let larch = Larch::builder().logins().toml("limits.connections_per_address = 2").start();
    let (mut served, mut stranger) = (larch.connect(), larch.knock(Door::Sasl, None));
    ping(&mut served).unwrap();
    stranger.call(&ApiVersionsRequest::default(), 0);
    assert!(ping(&mut larch.connect()).is_err());
    wait_logged(&larch, &["WARN", "127.0.0.1", "limits.connections_per_address"]);

    let mut other = connect_from("127.0.0.2:0", &larch.door(Door::Sasl));
    other.set_read_timeout(Some(PATIENCE)).unwrap();
    other.write_all(&encode(1, &ApiVersionsRequest::default(), 0)).unwrap();
    other.read_exact(&mut [0; 8]).unwrap();

    drop(stranger);
    wait_until("the place to be free", || ping(&mut larch.connect()).is_ok());
}
