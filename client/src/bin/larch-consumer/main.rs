//! `larch-consumer`: prints a topic's records.
//!
//! Invariant: every record that was read is written out, whole, before the program waits for a
//! broker, commits, or reports an error.

mod advice;
mod format;
mod source;

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use larch_client::cli::parse::{self, Delimiter};
use larch_client::cli::{self, Common, Failure, Interrupt, output};
use larch_client::{Client, ConsumerConfig, Isolation, PartitionIndex, Start};
use tokio::io::Interest;
use tokio::net::unix::pipe;

use crate::format::Format;
use crate::source::Source;

const WRITE_BYTES: usize = 64 << 10;
/// How long an interrupted consumer waits for a reader that takes nothing.
const GRACE: Duration = Duration::from_secs(2);
/// The same for a group's member, which has yet to commit and leave.
const GROUP_GRACE: Duration = Duration::from_secs(10);

/// Prints the records of topics, from the beginning, and then waits for more.
#[derive(Debug, Parser)]
#[command(name = "larch-consumer", version, after_help = EXAMPLES)]
struct Args {
    /// The topics to read
    #[arg(short, long = "topic", value_name = "TOPIC", required = true, num_args = 1..)]
    #[arg(value_delimiter = ',', value_parser = parse::topic)]
    topics: Vec<String>,
    /// Read only these partitions [default: all]
    #[arg(short, long = "partition", value_name = "N,...")]
    #[arg(value_delimiter = ',', value_parser = parse::partition)]
    partitions: Vec<PartitionIndex>,
    /// Where to start in each partition: beginning, end, an offset, -N for the last N, or @TIME
    /// (milliseconds since 1970, or like 2026-01-31T09:30:00Z)
    #[arg(short, long, value_name = "START", default_value = "beginning")]
    #[arg(allow_negative_numbers = true, value_parser = parse::start)]
    offset: Start,
    /// Share the partitions with this group's members, go on from its offsets, and commit what has
    /// been written out. -o then counts only where the group has no offset
    #[arg(short = 'G', long, value_parser = parse::group, conflicts_with = "partitions")]
    group: Option<String>,
    /// Stop at the end that each partition had at the start
    #[arg(short, long)]
    exit: bool,
    /// Stop after this many records
    #[arg(short, long)]
    count: Option<u64>,
    /// Print the key and this delimiter before each value (\t, \xNN and so on)
    #[arg(short = 'K', long, value_name = "DELIMITER", value_parser = parse::delimiter)]
    #[arg(conflicts_with_all = ["format", "json"], allow_hyphen_values = true)]
    key_delimiter: Option<Delimiter>,
    /// End each record with this delimiter [default: \n]
    #[arg(short = 'D', long, value_parser = parse::delimiter)]
    #[arg(conflicts_with_all = ["format", "json"], allow_hyphen_values = true)]
    delimiter: Option<Delimiter>,
    /// Print this for each record: %s value, %k key, %t topic, %p partition, %o offset, %T time,
    /// %h headers, %S and %K the lengths, %% a percent sign, \n a new line
    #[arg(short, long, value_parser = Format::parse, conflicts_with = "json")]
    #[arg(allow_hyphen_values = true)]
    format: Option<Format>,
    /// Also print the records of aborted and open transactions
    #[arg(long)]
    read_uncommitted: bool,
    #[command(flatten)]
    common: Common,
}

const EXAMPLES: &str = r"Examples:
  larch-consumer -t greetings
  larch-consumer -t orders -o -10 -e -f '%p:%o %k %s\n'
  larch-consumer -t orders -G billing
  larch-consumer -t orders -o @2026-01-31T09:30:00Z -J";

fn main() -> ExitCode {
    cli::run(consume)
}

async fn consume(args: Args) -> Result<(), Failure> {
    let mut config = ConsumerConfig::new().stop_at_end(args.exit);
    if args.read_uncommitted {
        config = config.isolation(Isolation::ReadUncommitted);
    }
    if !args.is_patient() {
        config = config.outage_timeout(args.common.timeout());
    }
    let client = args.common.connect().await?;
    let mut source = Source::open(&client, &args, config).await?;
    let mut interrupt = Interrupt::watch(if args.group.is_some() { GROUP_GRACE } else { GRACE })?;
    if args.group.is_none() {
        tracing::debug!("the start offsets are fixed");
    }
    let mut out = Out::default();
    let result = tokio::select! {
        biased;
        () = interrupt.raised() => match args.is_finite() {
            true => Err(Failure::Failed("interrupted before the last record".into())),
            false => Ok(()),
        },
        () = reader_gone() => Err(Failure::ClosedPipe),
        printed = print(&client, &args, &mut source, &mut out) => printed,
    };
    let written = out.flush();
    // A reader that has gone may have left records in the pipe.
    let delivered = !out.failed && !matches!(result, Err(Failure::ClosedPipe));
    let closed = match result {
        // The user's timeout is spent already.
        Err(Failure::Unreachable(_)) => {
            tokio::time::timeout(GRACE, source.close(delivered)).await.unwrap_or(Ok(()))
        }
        _ => source.close(delivered).await,
    };
    if let (Err(_), Err(cause)) = (&result, &closed) {
        tracing::warn!("the last records are not committed: {cause}");
    }
    result.and(written).and(closed.map_err(Failure::from))
}

impl Args {
    fn is_finite(&self) -> bool {
        self.exit || self.count.is_some()
    }

    /// A consumer that follows is meant to outlast a broker's restart, however long.
    fn is_patient(&self) -> bool {
        !self.is_finite() && self.common.timeout.is_none()
    }
}

/// What has been formatted and not yet written.
#[derive(Default)]
struct Out {
    bytes: Vec<u8>,
    failed: bool,
}

impl Out {
    fn flush(&mut self) -> Result<(), Failure> {
        let written = output::print(&self.bytes);
        self.bytes.clear();
        self.failed |= written.is_err();
        written
    }
}

async fn print(
    client: &Client,
    args: &Args,
    source: &mut Source,
    out: &mut Out,
) -> Result<(), Failure> {
    let format = match &args.format {
        Some(format) => format.clone(),
        None if args.common.json => Format::json(),
        None => Format::delimited(args.key_delimiter.as_ref(), args.delimiter.as_ref()),
    };
    let terminal = output::is_terminal();
    let mut left = args.count.unwrap_or(u64::MAX);
    while left > 0 {
        let fetched = if out.bytes.len() < WRITE_BYTES { source.next_fetched() } else { Ok(None) };
        let next = match fetched {
            Ok(None) => {
                out.flush()?;
                // Lets a signal be seen even while records never stop coming.
                tokio::task::yield_now().await;
                source.commit_and_wait().await
            }
            fetched => fetched,
        };
        let record = match next {
            Ok(Some(record)) => record,
            Ok(None) => break,
            Err(error) => {
                let _the_first_failure_is_told = out.flush();
                return Err(advice::explain(client, args.group.as_deref(), error).await);
            }
        };
        format.put(&mut out.bytes, &record, terminal);
        left -= 1;
    }
    Ok(())
}

/// Ends when stdout is a pipe whose reader has gone. On an idle topic no write would tell.
async fn reader_gone() {
    // The checked constructor would make stdout non-blocking, for every process that shares it.
    let stdout = io::stdout().as_fd().try_clone_to_owned();
    if let Ok(stdout) = stdout.and_then(pipe::Sender::from_owned_fd_unchecked)
        && stdout.ready(Interest::ERROR).await.is_ok()
    {
        return;
    }
    std::future::pending().await
}
