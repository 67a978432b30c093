//! Loopback ports that stay free while their server restarts.
//!
//! They lie below the range that the kernel gives to outgoing connections. Among tests, in any
//! process, a port belongs to whoever holds the abstract Unix socket that is named after it.

use std::net::{Ipv4Addr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicU32, Ordering};

const FIRST: u32 = 12_000;
const COUNT: u32 = 18_000;

/// A port that no other test takes until this is dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    _claim: UnixDatagram,
}

impl Port {
    /// Reserves a port on which nothing listens.
    pub fn reserve() -> Port {
        // A port is not handed out again soon, as its last server's clients may still dial it.
        static TRIED: AtomicU32 = AtomicU32::new(0);
        let start = std::process::id() % COUNT * 997;
        let next = || FIRST + (start + TRIED.fetch_add(1, Ordering::Relaxed)) % COUNT;
        (0..COUNT).find_map(|_| Port::claim(next() as u16)).expect("no loopback port is free")
    }

    fn claim(number: u16) -> Option<Port> {
        let name = SocketAddr::from_abstract_name(format!("larch-test-port-{number}")).ok()?;
        let claim = UnixDatagram::bind_addr(&name).ok()?;
        let probe = TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        // A child that another thread is starting holds a copy of the probe for a moment.
        nix::sys::socket::shutdown(
            std::os::fd::AsRawFd::as_raw_fd(&probe),
            nix::sys::socket::Shutdown::Both,
        )
        .ok()?;
        Some(Port { number, _claim: claim })
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.number
    }

    /// `127.0.0.1:<port>`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }
}
