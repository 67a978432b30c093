//! A cluster on loopback to try things on: a process for each node, with its files in one folder.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::future::{select_all, try_join_all};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::config::{self, Address, Config};
use crate::node::StopSignals;

const FILE: &str = "larch.toml";
/// From one node's ports to the next one's.
const STRIDE: u16 = 100;

/// A node's ports: clients, peers and HTTP.
type Ports = [u16; 3];

/// Runs `nodes` nodes until it is told to stop. Port 0 picks free ones.
pub async fn dev(nodes: u16, port: u16, dir: &Path) -> anyhow::Result<()> {
    let mut stop = StopSignals::new()?;
    let files = prepare(nodes, port, dir)?;
    let load = |file: &PathBuf| Ok(config::load(Some(file), std::env::vars_os())?.config);
    let configs: Vec<Config> = files.iter().map(load).collect::<anyhow::Result<_>>()?;
    let mut children = (1..).zip(&files).map(spawn).collect::<anyhow::Result<Vec<_>>>()?;

    let ready = tokio::select! {
        ready = try_join_all(configs.iter().map(wait_ready)) => ready.map(|_| true),
        (_, at, _) = select_all(children.iter_mut().map(|it| Box::pin(it.wait()))) => {
            Err(anyhow::anyhow!("node {} did not start; its log is above", at + 1))
        }
        () = stop.heard() => Ok(false),
    };
    if matches!(ready, Ok(true)) {
        let addresses: Vec<_> = configs.iter().map(|it| it.listeners[0].bind.to_string()).collect();
        println!("{}", addresses.join(","));
        // A node that ends now was probably killed to see what happens, so the others go on.
        tokio::select! {
            _ = try_join_all(children.iter_mut().map(Child::wait)) => {}
            () = stop.heard() => {}
        }
    }
    for pid in children.iter().filter_map(Child::id) {
        kill(Pid::from_raw(pid as i32), Signal::SIGTERM)?;
    }
    try_join_all(children.iter_mut().map(Child::wait)).await?;
    ready.map(drop)
}

/// Writes each node's configuration, unless an earlier run has: those are kept, edits and all.
fn prepare(nodes: u16, port: u16, dir: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let file = |node: u16| dir.join(format!("node-{node}")).join(FILE);
    let files: Vec<_> = (1..=nodes).map(file).collect();
    let found = (1..).take_while(|&node| file(node).exists()).count();
    if found > 0 {
        let dir = dir.display();
        ensure!(
            found == files.len(),
            "{dir} holds a cluster of {found}; remove it, or give --nodes {found}"
        );
        return Ok(files);
    }
    let ports = choose_ports(nodes, port)?;
    let voters: Vec<_> =
        (1..).zip(&ports).map(|(n, [_, peers, _])| format!("{n}@127.0.0.1:{peers}")).collect();
    for ((node, [clients, peers, http]), file) in (1..).zip(ports).zip(&files) {
        let text = format!(
            "node_id = {node}\n\
             metadata_dir = \"meta\"\n\
             log_dirs = [\"logs\"]\n\
             listeners = [{{ name = \"plain\", bind = \"127.0.0.1:{clients}\" }}]\n\
             http.bind = \"127.0.0.1:{http}\"\n\
             cluster.bind = \"127.0.0.1:{peers}\"\n\
             cluster.voters = {voters:?}\n"
        );
        let written =
            fs::create_dir_all(file.with_file_name("")).and_then(|()| fs::write(file, text));
        written.with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(files)
}

fn choose_ports(nodes: u16, first: u16) -> anyhow::Result<Vec<Ports>> {
    if first > 0 {
        let last = u32::from(first) + u32::from(STRIDE) * u32::from(nodes - 1) + 4;
        ensure!(last <= u16::MAX.into(), "port {last} does not exist; give a lower --port");
        return Ok((0..nodes).map(|n| [0, 2, 4].map(|plus| first + n * STRIDE + plus)).collect());
    }
    // All are held at once, so that no two are the same.
    let held =
        (0..3 * nodes).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    let ports =
        held.iter().map(|it| Ok(it.local_addr()?.port())).collect::<std::io::Result<Vec<_>>>()?;
    Ok(ports.as_chunks().0.to_vec())
}

/// Starts a node, and passes its log on under its number.
fn spawn((node, file): (u16, &PathBuf)) -> anyhow::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("--config")
        .arg(file)
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut child = command.spawn().context("cannot start a node")?;
    let mut lines = BufReader::new(child.stderr.take().expect("it was piped")).lines();
    tokio::spawn(async move {
        while let Ok(Some(line)) = lines.next_line().await {
            let _or_nobody_listens = std::io::Write::write_all(
                &mut std::io::stderr(),
                format!("{node} | {line}\n").as_bytes(),
            );
        }
    });
    Ok(child)
}

async fn wait_ready(config: &Config) -> anyhow::Result<()> {
    let Some(config::Http { bind: Address { host, port }, .. }) = &config.http else {
        bail!("node {} has no http.bind, by which its readiness is told", config.node_id);
    };
    let ask = async || {
        let (mut stream, mut status) = (TcpStream::connect((host.as_str(), *port)).await?, [0; 12]);
        stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await?;
        stream.read_exact(&mut status).await.map(|_| status.ends_with(b"200"))
    };
    while !matches!(ask().await, Ok(true)) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
