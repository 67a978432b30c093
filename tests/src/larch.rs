//! A `larch-broker` process with its own folder, ports and certificate.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::tail;
use crate::raw::{ADMIN, ADMIN_PASSWORD, Door};
use crate::{Broker, Output, Pki, Port, Process, Transport, http, program, wait_for};

/// How a [`Larch`] is started. Relative paths are relative to its folder.
#[derive(Clone, Debug)]
pub struct LarchBuilder {
    parent: PathBuf,
    node_id: i32,
    voters: Vec<String>,
    peers_call: Option<String>,
    pki: Option<Pki>,
    peer_pki: Option<Pki>,
    logins: bool,
    metadata_dir: PathBuf,
    log_dirs: Vec<PathBuf>,
    toml: String,
    env: Vec<(String, String)>,
    wrapper: Vec<OsString>,
    binary: Option<PathBuf>,
}

impl LarchBuilder {
    /// Makes the broker's folder inside `parent`, in place of the system's temporary folder.
    pub fn inside(mut self, parent: impl Into<PathBuf>) -> Self {
        self.parent = parent.into();
        self
    }

    /// Sets `node_id`; the default is 1.
    pub fn node_id(self, node_id: i32) -> Self {
        Self { node_id, ..self }
    }

    /// Gives the broker a cluster listener, and these `id@host:port` as `cluster.voters`.
    pub fn voters(self, voters: &[String]) -> Self {
        Self { voters: voters.into(), ..self }
    }

    /// Sets `cluster.advertise`.
    pub(crate) fn peers_call(self, address: String) -> Self {
        Self { peers_call: Some(address), ..self }
    }

    /// Sets `cluster.tls`.
    pub fn peer_pki(self, pki: &Pki) -> Self {
        Self { peer_pki: Some(pki.clone()), ..self }
    }

    /// Shows clients a copy of this certificate, in place of a new one.
    pub(crate) fn pki(self, pki: &Pki) -> Self {
        Self { pki: Some(pki.clone()), ..self }
    }

    /// Adds a listener for each [`Door`], and [`ADMIN`] as `security.bootstrap_user`.
    pub fn logins(self) -> Self {
        Self { logins: true, ..self }
    }

    /// Sets `metadata_dir`; the default is `meta`.
    pub fn metadata_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.metadata_dir = dir.into();
        self
    }

    /// Sets `log_dirs`; the default is `logs` alone.
    pub fn log_dirs(mut self, dirs: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.log_dirs = dirs.into_iter().map(Into::into).collect();
        self
    }

    /// Adds to the config file, after the harness's own top-level keys: dotted keys such as
    /// `topics.partitions = 4`, or whole tables.
    pub fn toml(mut self, lines: &str) -> Self {
        self.toml += &format!("{lines}\n");
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Runs the broker under a command such as `strace -f` or `prlimit --nofile=64`.
    pub fn wrapper(mut self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.wrapper = words.into_iter().map(Into::into).collect();
        self
    }

    /// Runs this program, in place of the `larch-broker` beside the running executable.
    pub fn binary(mut self, path: impl Into<PathBuf>) -> Self {
        self.binary = Some(path.into());
        self
    }

    /// Starts the broker and waits until it is ready.
    #[track_caller]
    pub fn start(self) -> Larch {
        let mut larch = self.prepare();
        larch.restart();
        larch
    }

    /// Writes the broker's files and starts nothing.
    pub fn prepare(self) -> Larch {
        let dir = TempDir::with_prefix_in("larch-", &self.parent).unwrap();
        let copied = self.pki.as_ref().map(|pki| pki.copy_into(dir.path()));
        let pki = copied.unwrap_or_else(|| Pki::create(dir.path()));
        let [plain, tls, http, peer] = std::array::from_fn(|_| Port::reserve());
        let mut doors = Vec::new();
        if self.logins {
            fs::write(dir.path().join("admin.pw"), format!("{ADMIN_PASSWORD}\n")).unwrap();
            doors.extend(Door::ALL.map(|_| Port::reserve()));
        }
        let (process, setup, earlier_log) = (None, self, String::new());
        let larch = Larch { process, setup, dir, pki, plain, tls, http, peer, doors, earlier_log };
        larch.write_config();
        larch
    }
}

/// A broker that can be stopped and started again on the same ports and data. Dropping it kills
/// it and removes its folder; if the test has failed, its log is printed.
#[derive(Debug)]
pub struct Larch {
    process: Option<Process>,
    setup: LarchBuilder,
    dir: TempDir,
    pki: Pki,
    plain: Port,
    tls: Port,
    http: Port,
    peer: Port,
    doors: Vec<Port>,
    earlier_log: String,
}

impl Larch {
    /// Starts a broker with default settings.
    #[track_caller]
    pub fn start() -> Larch {
        Larch::builder().start()
    }

    /// Default settings, to be changed.
    pub fn builder() -> LarchBuilder {
        LarchBuilder {
            parent: std::env::temp_dir(),
            node_id: 1,
            voters: Vec::new(),
            peers_call: None,
            pki: None,
            peer_pki: None,
            logins: false,
            metadata_dir: "meta".into(),
            log_dirs: vec!["logs".into()],
            toml: String::new(),
            env: Vec::new(),
            wrapper: Vec::new(),
            binary: None,
        }
    }

    /// Changes the settings for the next start, and rewrites the config file.
    pub fn reconfigure(&mut self, change: impl FnOnce(LarchBuilder) -> LarchBuilder) {
        self.setup = change(self.setup.clone());
        self.write_config();
    }

    /// Starts the broker and waits until it is ready. If it is running, it is stopped first.
    #[track_caller]
    pub fn restart(&mut self) {
        if self.is_running() {
            self.stop();
        }
        self.launch();
        self.wait_ready();
    }

    /// Waits until the broker's latest start is ready.
    #[track_caller]
    pub fn wait_ready(&mut self) {
        wait_for("the broker to be ready", || {
            assert!(self.is_running(), "the broker ended before it was ready");
            self.was_ready().then_some(())
        });
    }

    /// Whether the broker's latest start has become ready.
    pub fn was_ready(&self) -> bool {
        self.events().iter().any(|event| event["message"] == "ready")
    }

    /// Starts the broker without waiting for it.
    pub fn launch(&mut self) {
        assert!(!self.is_running(), "the broker is running already");
        self.earlier_log = self.log();
        let _ = fs::remove_file(self.pid_file());
        let mut words = self.setup.wrapper.clone();
        if !words.is_empty() {
            // A wrapper may fork, so the process that becomes the broker notes its own id.
            words.extend(["sh", "-c", r#"echo $$ >"$0" && exec "$@""#].map(OsString::from));
            words.push(self.pid_file().into());
        }
        words.push(self.setup.binary.clone().unwrap_or_else(|| program("larch-broker")).into());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).arg("--config").arg(self.config_file());
        command.env_remove("RUST_LOG").envs(self.setup.env.clone());
        self.process = Some(Process::spawn(&mut command));
    }

    /// Whether the broker has been started and has not ended.
    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| process.status().is_none())
    }

    /// Whether it has been started, and has not been seen to end.
    pub(crate) fn is_alive(&self) -> bool {
        self.process.as_ref().is_some_and(Process::is_unreaped)
    }

    /// Sends the broker a signal.
    pub fn signal(&self, signal: Signal) {
        signal::kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Waits for the broker to end.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        self.process.as_mut().expect("the broker was started").wait()
    }

    /// Ends the broker with SIGKILL.
    #[track_caller]
    pub fn kill(&mut self) {
        assert!(self.is_running(), "the broker had ended by itself");
        self.signal(Signal::SIGKILL);
        self.wait();
    }

    /// Ends the broker with SIGTERM, and asserts that it exits with 0.
    #[track_caller]
    pub fn stop(&mut self) {
        assert!(self.is_running(), "the broker had ended by itself");
        self.signal(Signal::SIGTERM);
        self.wait().success();
    }

    /// Removes the stopped broker's metadata and log directories, as if its disks were new.
    pub fn wipe(&mut self) {
        assert!(!self.is_running(), "the broker is running");
        for dir in self.log_dirs().into_iter().chain([self.metadata_dir()]) {
            fs::remove_dir_all(dir).unwrap();
        }
    }

    /// Its `node_id`.
    pub fn node_id(&self) -> i32 {
        self.setup.node_id
    }

    /// The `host:port` of its cluster listener, which it has once it is given voters.
    pub fn peer_address(&self) -> String {
        self.peer.address()
    }

    /// The `host:port` of a listener that asks who a client is.
    #[track_caller]
    pub fn door(&self, door: Door) -> String {
        self.doors.get(door as usize).expect("the broker was built with `logins`").address()
    }

    /// Its entry in a list of voters.
    pub fn as_voter(&self) -> String {
        format!("{}@{}", self.node_id(), self.advertised_to_peers())
    }

    /// The broker's folder.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Its config file.
    pub fn config_file(&self) -> PathBuf {
        self.dir().join("larch.toml")
    }

    /// Its certificate, key and authority.
    pub fn pki(&self) -> &Pki {
        &self.pki
    }

    /// Its metadata directory.
    pub fn metadata_dir(&self) -> PathBuf {
        self.dir().join(&self.setup.metadata_dir)
    }

    /// Its log directories.
    pub fn log_dirs(&self) -> Vec<PathBuf> {
        self.setup.log_dirs.iter().map(|dir| self.dir().join(dir)).collect()
    }

    /// A partition's segment files, oldest first.
    pub fn segments(&self, topic: &str, partition: i32) -> Vec<PathBuf> {
        let folders = self.log_dirs().into_iter().map(|d| d.join(format!("{topic}-{partition}")));
        let entries = folders.filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
        paths.sort();
        paths
    }

    /// What the broker has written to standard error, over all of its starts.
    pub fn log(&self) -> String {
        self.earlier_log.clone() + &self.process.as_ref().map(Process::stderr).unwrap_or_default()
    }

    /// The log lines of the latest start, as JSON objects with `level`, `message` and fields.
    pub fn events(&self) -> Vec<Value> {
        let log = self.process.as_ref().map(Process::stderr).unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// Whether one line of the latest start's log holds all of `phrases`.
    pub fn has_logged(&self, phrases: &[&str]) -> bool {
        let mut lines = self.events().into_iter().map(|event| event.to_string());
        lines.any(|line| phrases.iter().all(|phrase| line.contains(phrase)))
    }

    /// The `host:port` of the HTTP listener.
    pub fn http_address(&self) -> String {
        self.http.address()
    }

    /// The status and body of a GET from the HTTP listener.
    #[track_caller]
    pub fn http_get(&self, path: &str) -> (u16, String) {
        http::call(&self.http_address(), &format!("GET {path}"), None).unwrap()
    }

    /// The sum of the series called `name` that carry all of `labels`, if there is any.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let (_, page) = self.http_get("/metrics");
        let values = page.lines().filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let has =
                |(label, value): &(&str, &str)| series.contains(&format!("{label}={value:?}"));
            let wanted = series.split('{').next() == Some(name) && labels.iter().all(has);
            wanted.then(|| value.parse::<f64>().unwrap())
        });
        values.reduce(|sum, value| sum + value)
    }

    fn advertised_to_peers(&self) -> String {
        self.setup.peers_call.clone().unwrap_or_else(|| self.peer_address())
    }

    fn pid_file(&self) -> PathBuf {
        self.dir().join("pid")
    }

    fn cluster_keys(&self) -> String {
        if self.setup.voters.is_empty() {
            return String::new();
        }
        let (bind, voters) = (self.peer_address(), json!(self.setup.voters));
        let tls = self.setup.peer_pki.as_ref().map(|pki| {
            let [cert, key, ca] = [&pki.cert, &pki.key, &pki.ca].map(|path| json!(path));
            format!("cluster.tls = {{ cert = {cert}, key = {key}, ca = {ca} }}\n")
        });
        let advertise =
            self.setup.peers_call.as_ref().map(|it| format!("cluster.advertise = {it:?}\n"));
        let optional = String::from_iter([tls, advertise].into_iter().flatten());
        format!("cluster.bind = {bind:?}\ncluster.voters = {voters}\n{optional}")
    }

    fn write_config(&self) {
        let (metadata_dir, log_dirs) = (json!(self.setup.metadata_dir), json!(self.setup.log_dirs));
        let [plain, tls, http] = [&self.plain, &self.tls, &self.http].map(Port::address);
        let (node_id, cluster, extra) = (self.node_id(), self.cluster_keys(), &self.setup.toml);
        let doors = Door::ALL.iter().zip(&self.doors);
        let doors = String::from_iter(doors.map(|(door, port)| door.toml(&port.address())));
        let user = format!("{{ name = {ADMIN:?}, password_file = 'admin.pw' }}");
        let user = self.setup.logins.then(|| format!("security.bootstrap_user = {user}\n"));
        let user = user.unwrap_or_default();
        let config = format!(
            r#"node_id = {node_id}
metadata_dir = {metadata_dir}
log_dirs = {log_dirs}
log_format = "json"
listeners = [
    {{ name = "plain", bind = "{plain}" }},
    {{ name = "tls", bind = "{tls}", tls = {{ cert = "node.pem", key = "node.key" }} }},
{doors}]
http.bind = "{http}"
{cluster}{user}{extra}"#
        );
        fs::write(self.config_file(), config).unwrap();
    }
}

impl Broker for Larch {
    fn address(&self, transport: Transport) -> String {
        match transport {
            Transport::Plain => self.plain.address(),
            Transport::Tls => self.tls.address(),
        }
    }

    fn ca(&self) -> &Path {
        &self.pki.ca
    }

    fn pid(&self) -> u32 {
        if self.setup.wrapper.is_empty() {
            return self.process.as_ref().expect("the broker was started").pid();
        }
        wait_for("the wrapped broker's process id", || {
            fs::read_to_string(self.pid_file()).ok()?.strip_suffix('\n')?.parse().ok()
        })
    }
}

impl Drop for Larch {
    fn drop(&mut self) {
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("--- log of larch-broker at {}\n{}", self.plain.address(), tail(&log));
        } else {
            // A task that panics takes only its connection with it, which a test may not notice.
            assert!(!log.contains("panicked at"), "the broker panicked:\n{}", tail(&log));
        }
    }
}
