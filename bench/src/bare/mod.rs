//! The machine's limit: a child process that only moves the load's bytes between sockets and files.

mod serve;

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use larch_tests::{Broker, Pki, Port, Process, Transport, wait_until};
use tempfile::TempDir;

pub use self::serve::{Options, serve};
use crate::contender::{Durability, Side};
use crate::load::Batch;
use crate::server::Server;

/// The bare loops as a [`Server`]. Each topic has a process of its own.
#[derive(Default)]
pub struct BareLoop {
    child: Option<Child>,
    ends: Vec<i64>,
}

struct Child {
    process: Process,
    dir: TempDir,
    pki: Pki,
    /// Plaintext and TLS.
    ports: [Port; 2],
}

impl BareLoop {
    fn child(&self) -> &Child {
        self.child.as_ref().expect("a topic was made")
    }
}

impl Server for BareLoop {
    fn side(&self) -> Side {
        Side::Bare
    }

    fn pids(&self) -> Vec<u32> {
        self.child.iter().map(Child::pid).collect()
    }

    fn renew(&mut self, partitions: i32, durability: Durability) -> Result<()> {
        self.child = None;
        let dir = TempDir::with_prefix("bare-")?;
        let (pki, ports) = (Pki::create(dir.path()), [Port::reserve(), Port::reserve()]);
        let mut command = Command::new(env::current_exe()?);
        command.arg("bare-loop").args([dir.path(), &pki.cert, &pki.key]);
        command.args(ports.each_ref().map(Port::address)).arg(partitions.to_string());
        command.args((durability == Durability::Fsync).then_some("--sync"));
        let mut process = Process::spawn(&mut command);
        wait_until("the bare loop to listen", || {
            assert!(process.status().is_none(), "the bare loop ended: {}", process.stderr());
            TcpStream::connect(ports[0].address()).is_ok()
        });
        self.child = Some(Child { process, dir, pki, ports });
        self.ends = vec![0; partitions as usize];
        Ok(())
    }

    fn topic(&self) -> (&str, &[i64]) {
        ("bare", &self.ends)
    }

    fn leaders(&self) -> Vec<&dyn Broker> {
        vec![self.child(); self.ends.len()]
    }

    fn folders(&self) -> Vec<PathBuf> {
        vec![self.child().dir.path().into()]
    }

    fn confirm(&mut self, ends: Vec<i64>, batch: &Batch) -> Result<()> {
        for (partition, &end) in ends.iter().enumerate() {
            let path = serve::segment(self.child().dir.path(), partition);
            let (stored, due) = (fs::metadata(&path)?.len(), batch.bytes_below(end));
            ensure!(stored == due, "{due} bytes were acknowledged, but {path:?} has {stored}");
        }
        self.ends = ends;
        Ok(())
    }
}

impl Broker for Child {
    fn address(&self, transport: Transport) -> String {
        self.ports[transport as usize].address()
    }

    fn ca(&self) -> &Path {
        &self.pki.ca
    }

    fn pid(&self) -> u32 {
        self.process.pid()
    }
}

impl Drop for Child {
    /// It writes only when it gives up on a connection.
    fn drop(&mut self) {
        eprint!("{}", self.process.stderr());
    }
}
