//! A TCP relay on loopback that holds back what chosen processes send or are sent.
//!
//! Invariant: held bytes are not read, so they wait in the kernel as they would in a network that
//! has stopped delivering. What `sendfile` has queued still refers to its file's pages meanwhile.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread;

use nix::libc;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

use crate::Port;

const CHUNK_BYTES: usize = 64 << 10;

/// One half of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Flow {
    FromCaller,
    ToCaller,
}

/// Relays each connection to one address. Dropping it closes them all.
#[derive(Debug)]
pub(crate) struct Proxy {
    port: Port,
    listener: TcpListener,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// By the caller's process id.
    holds: HashSet<(u32, Flow)>,
    links: Vec<Weak<Link>>,
}

#[derive(Debug)]
struct Link {
    caller: TcpStream,
    server: TcpStream,
    callers_socket: PathBuf,
    /// For each process that has been asked about, whether it is the caller.
    known: Mutex<HashMap<u32, bool>>,
}

impl Proxy {
    pub fn to(target: String) -> Proxy {
        let port = Port::reserve();
        let listener = TcpListener::bind(port.address()).unwrap();
        let shared = Arc::<Shared>::default();
        let (accepting, relaying) = (listener.try_clone().unwrap(), shared.clone());
        thread::spawn(move || {
            for caller in accepting.incoming().map_while(Result::ok) {
                // While the server is down, its callers see their connections close.
                let _ = relaying.link(caller, &target);
            }
        });
        Proxy { port, listener, shared }
    }

    pub fn address(&self) -> String {
        self.port.address()
    }

    /// Holds one flow of every connection that a process has made, or makes.
    pub fn hold(&self, caller: u32, flow: Flow) {
        self.shared.state.lock().unwrap().holds.insert((caller, flow));
    }

    /// Ends the holds on the callers that `wanted` picks.
    pub fn release(&self, wanted: impl Fn(u32) -> bool) {
        self.shared.state.lock().unwrap().holds.retain(|&(caller, _)| !wanted(caller));
        self.shared.released.notify_all();
    }

    /// The start of what waits to go to a caller, on each of its connections.
    pub fn waiting_for(&self, caller: u32) -> Vec<u8> {
        let mut all = Vec::new();
        for link in self.links().iter().filter(|link| link.is_from(caller)) {
            let (mut bytes, flags) =
                ([0; CHUNK_BYTES], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT);
            let count = socket::recv(link.server.as_raw_fd(), &mut bytes, flags).unwrap_or(0);
            all.extend(&bytes[..count]);
        }
        all
    }

    fn links(&self) -> Vec<Arc<Link>> {
        self.shared.state.lock().unwrap().links.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = socket::shutdown(self.listener.as_raw_fd(), socket::Shutdown::Both);
        self.links().iter().for_each(|link| link.close());
        self.release(|_| true);
    }
}

impl Shared {
    fn link(self: &Arc<Self>, caller: TcpStream, target: &str) -> io::Result<()> {
        let callers_socket = socket_opposite(&caller)?;
        let server = TcpStream::connect(target)?;
        caller.set_nodelay(true).and(server.set_nodelay(true))?;
        let link = Arc::new(Link { caller, server, callers_socket, known: Mutex::default() });
        let mut state = self.state.lock().unwrap();
        state.links.retain(|link| link.strong_count() > 0);
        state.links.push(Arc::downgrade(&link));
        drop(state);
        for flow in [Flow::FromCaller, Flow::ToCaller] {
            let (shared, link) = (self.clone(), link.clone());
            thread::spawn(move || shared.relay(&link, flow).inspect_err(|_| link.close()));
        }
        Ok(())
    }

    fn relay(&self, link: &Link, flow: Flow) -> io::Result<()> {
        let (mut from, mut to) = match flow {
            Flow::FromCaller => (&link.caller, &link.server),
            Flow::ToCaller => (&link.server, &link.caller),
        };
        let held = |state: &mut State| {
            state.holds.iter().any(|&(caller, held)| held == flow && link.is_from(caller))
        };
        let mut bytes = vec![0; CHUNK_BYTES];
        loop {
            let arrived = from.peek(&mut [0]);
            // The lock spans the read, so that nothing sent after `hold` has returned slips by.
            let open = self.released.wait_while(self.state.lock().unwrap(), held).unwrap();
            let count = arrived.and_then(|_| from.read(&mut bytes))?;
            drop(open);
            if count == 0 {
                return to.shutdown(Shutdown::Write);
            }
            to.write_all(&bytes[..count])?;
        }
    }
}

impl Link {
    fn is_from(&self, process: u32) -> bool {
        *self.known.lock().unwrap().entry(process).or_insert_with(|| {
            let open = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
            open.filter_map(|it| fs::read_link(it.path()).ok()).any(|it| it == self.callers_socket)
        })
    }

    fn close(&self) {
        for socket in [&self.caller, &self.server] {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// What the descriptor at the other end of a loopback connection links to in `/proc`. It asks by
/// sock_diag(7), since `/proc/net/tcp` takes longer to read than a busy cluster waits for a peer.
fn socket_opposite(ours: &TcpStream) -> io::Result<PathBuf> {
    const BY_FAMILY: u16 = 20;
    const INODE_AT: usize = 84;
    let loopback = [&Ipv4Addr::LOCALHOST.octets()[..], &[0; 12]].concat();
    let header = [&72u32.to_ne_bytes()[..], &BY_FAMILY.to_ne_bytes(), &1u16.to_ne_bytes(), &[0; 8]];
    let tcp_in_any_state = [libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0, !0, !0, !0, !0];
    let ports = [ours.peer_addr()?, ours.local_addr()?].map(|it| it.port().to_be_bytes());
    let (any_interface, no_cookie) = ([0; 4], [!0; 8]);
    let id = [&ports.concat()[..], &loopback, &loopback, &any_interface, &no_cookie];
    let query = [&header.concat()[..], &tcp_in_any_state, &id.concat()].concat();

    let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkSockDiag);
    let kernel = socket::socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)?;
    let (mut kernel, mut reply) = (fs::File::from(kernel), [0; 1024]);
    kernel.write_all(&query)?;
    let found = kernel.read(&mut reply)? > INODE_AT && reply[4..6] == BY_FAMILY.to_ne_bytes();
    match u32::from_ne_bytes(*reply[INODE_AT..].first_chunk().unwrap()) {
        inode @ 1.. if found => Ok(format!("socket:[{inode}]").into()),
        _ => Err(io::Error::other("the caller has left")),
    }
}
