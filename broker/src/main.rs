//! `larch-broker`: runs a node, or one of the offline tools.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use larch_broker::{config, node, tools};
use nix::sys::stat::{Mode, umask};

/// A message broker that speaks Kafka's protocol.
///
/// With no configuration it is one node on 127.0.0.1:9092, with its data in ./larch-data. Any key
/// can also be set from the environment, as in LARCH_HEALTH__IO_TIMEOUT=5s.
#[derive(Parser)]
#[command(name = "larch-broker", version, args_conflicts_with_subcommands = true)]
struct Arguments {
    /// The configuration, in TOML
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print completions for a shell
    #[arg(long, value_name = "SHELL", exclusive = true)]
    completions: Option<Shell>,
    /// Write the manual pages into a folder
    #[arg(long, value_name = "DIR", exclusive = true, hide = true)]
    man: Option<PathBuf>,
    #[command(subcommand)]
    tool: Option<Tool>,
}

#[derive(Subcommand)]
enum Tool {
    /// Run a cluster on loopback, a process for each node, until Ctrl-C
    Dev {
        /// How many nodes
        #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=9))]
        nodes: u16,
        /// The first node's port, to which each further node adds 100; 0 picks free ones. A folder
        /// that has been used keeps its ports
        #[arg(long, default_value_t = 9092)]
        port: u16,
        /// Where the nodes keep their configurations and data
        #[arg(long, default_value = "larch-data/dev")]
        dir: PathBuf,
    },
    /// Make a stopped node the only voter, when most voters are gone for good
    RecoverQuorum {
        /// The node's configuration
        #[arg(short, long, value_name = "FILE")]
        config: PathBuf,
        /// Accept the loss of metadata that only the other voters had
        #[arg(long)]
        yes: bool,
    },
    /// Check a configuration and its certificates, and start nothing
    CheckConfig { file: PathBuf },
    /// Decode a segment or any other file of a data directory
    Dump {
        path: PathBuf,
        /// Write one JSON object a line
        #[arg(short = 'J', long)]
        json: bool,
    },
    /// Read all of a log directory that no broker is using, and list what is damaged
    Verify { dir: PathBuf },
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // Records and users' keys are for the broker's own user and group, and manual pages for all.
    if arguments.man.is_none() {
        umask(umask(Mode::S_IRWXO) | Mode::S_IRWXO);
    }
    let out = &mut io::BufWriter::new(io::stdout().lock());
    let outcome = match arguments.tool {
        None => match (arguments.completions, arguments.man) {
            (Some(shell), _) => completions(shell, out),
            (_, Some(dir)) => manual(&dir),
            _ => run(arguments.config),
        },
        Some(Tool::Dev { nodes, port, dir }) => block_on(tools::dev(nodes, port, &dir)),
        Some(Tool::RecoverQuorum { config, yes }) => block_on(tools::recover_quorum(&config, yes)),
        Some(Tool::CheckConfig { file }) => tools::check_config(&file, out),
        Some(Tool::Dump { path, json }) => tools::dump(&path, json, out),
        Some(Tool::Verify { dir }) => tools::verify(&dir, out),
    };
    let flushed = out.flush().map_err(anyhow::Error::from);
    match outcome.and(flushed) {
        Err(error) if !is_closed_pipe(&error) => {
            eprintln!("larch-broker: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run(file: Option<PathBuf>) -> anyhow::Result<()> {
    let loaded = config::load(file.as_deref(), std::env::vars_os())?;
    tools::start_logging(loaded.config.log_format);
    loaded.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

    larch_broker::abort_on_shared_panics();
    // glibc keeps free memory up to twice the largest block that it has had to map. Without this
    // it would give back and fault in the pages of every few requests.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(1 << 20)));
    block_on(node::run(loaded.config, file))
}

/// By way of a buffer, since the generator panics if it cannot write.
fn completions(shell: Shell, out: &mut impl Write) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "larch-broker", &mut script);
    Ok(out.write_all(&script)?)
}

fn manual(dir: &Path) -> anyhow::Result<()> {
    clap_mangen::generate_to(Arguments::command(), dir)
        .with_context(|| format!("cannot write the manual pages into {}", dir.display()))
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
}
