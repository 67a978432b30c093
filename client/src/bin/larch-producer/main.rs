//! `larch-producer`: sends lines, or the consumer's JSON, as records.
//!
//! Invariant: it exits 0 only if all of the input was read and every record was acknowledged.

mod encoding;
mod input;
mod records;
mod tally;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use larch_client::cli::parse::{self, Delimiter};
use larch_client::cli::{self, Common, Failure, Interrupt};
use larch_client::{Acks, Codec, PartitionIndex, Producer, ProducerConfig};
use tokio::sync::{Notify, mpsc};

use crate::input::{Input, Lines};
use crate::records::Sender;
use crate::tally::{Pending, Tally};

/// How many groups of lines may await their results.
const PENDING_MAX: usize = 1024;

/// Sends each line of the files, or of stdin, as a record.
#[derive(Debug, Parser)]
#[command(name = "larch-producer", version, after_help = EXAMPLES)]
struct Args {
    /// The topic. With -J it may be left to each record
    #[arg(short, long, value_parser = parse::topic, required_unless_present = "json")]
    topic: Option<String>,
    /// Files to read, in order; - is stdin [default: stdin]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Send everything to this partition [default: by key, as Java's client does]
    #[arg(short, long, value_name = "N", value_parser = parse::partition)]
    partition: Option<PartitionIndex>,
    /// The key of records that have none of their own
    #[arg(short, long, conflicts_with = "json")]
    key: Option<String>,
    /// Split each line into key and value at the first such delimiter (\t, \xNN and so on)
    #[arg(short = 'K', long, value_name = "DELIMITER", value_parser = parse::delimiter)]
    #[arg(conflicts_with = "json", allow_hyphen_values = true)]
    key_delimiter: Option<Delimiter>,
    /// Add a header to every record; a NAME alone has a null value. Repeats
    #[arg(short = 'H', long = "header", value_name = "NAME=VALUE")]
    headers: Vec<String>,
    /// Compress batches
    #[arg(short = 'z', long, value_name = "CODEC", default_value = "none")]
    #[arg(value_parser = PossibleValuesParser::new(Codec::ALL.map(Codec::name)).try_map(|name| name.parse::<Codec>()))]
    compression: Codec,
    /// Send an empty key or value as null
    #[arg(short = 'Z', long, conflicts_with = "json")]
    empty_is_null: bool,
    /// End records at this delimiter, and leave every other byte as it is [default: lines]
    #[arg(short = 'D', long, value_parser = parse::delimiter)]
    #[arg(conflicts_with = "json", allow_hyphen_values = true)]
    delimiter: Option<Delimiter>,
    /// With -J, place records by key instead of in the partitions that they name
    #[arg(long, requires = "json", conflicts_with = "partition")]
    repartition: bool,
    /// Who must hold a record: all in-sync replicas, the leader (1), or nobody (0)
    #[arg(long, default_value = "all")]
    #[arg(value_parser = PossibleValuesParser::new(["all", "1", "0"]).map(acks))]
    acks: Acks,
    /// Print each record's topic, partition and offset, in the order of the input
    #[arg(long)]
    report: bool,
    #[command(flatten)]
    common: Common,
}

const EXAMPLES: &str = "Examples:
  echo hello | larch-producer -t greetings
  larch-producer -t orders -K : -z zstd orders.txt
  larch-consumer -t orders -J -e | larch-producer -t orders-copy -J";

fn acks(name: String) -> Acks {
    match name.as_str() {
        "0" => Acks::None,
        "1" => Acks::Leader,
        _ => Acks::All,
    }
}

fn main() -> ExitCode {
    cli::run(produce)
}

async fn produce(args: Args) -> Result<(), Failure> {
    let input = Input::check(&args.files, args.delimiter.clone())?;
    let timeout = args.common.timeout();
    let config =
        ProducerConfig::new().acks(args.acks).codec(args.compression).delivery_timeout(timeout);
    let producer = args.common.connect().await?.producer(config).await?;
    if let Some(name) = &args.topic {
        let topic = producer.topic(name).await?;
        args.partition.map(|named| topic.partition(named)).transpose()?;
    }

    let interrupt = Interrupt::watch(timeout + Duration::from_secs(1))?;
    let (pending, results) = mpsc::channel(PENDING_MAX);
    let hopeless = Notify::new();
    let feeding = async {
        let read = feed(&args, &producer, input.read(), pending, interrupt, &hopeless).await;
        (read, producer.close().await)
    };
    let ((read, closed), tally) = tokio::join!(feeding, Tally::collect(&args, results, &hopeless));
    tally.conclude(read)?;
    closed.map_err(|error| Failure::Failed(error.to_string()))
}

/// Queues the input's records. The error says why some of the input was left unread.
async fn feed(
    args: &Args,
    producer: &Producer,
    mut input: mpsc::Receiver<Result<Lines, String>>,
    pending: mpsc::Sender<Pending>,
    mut interrupt: Interrupt,
    hopeless: &Notify,
) -> Result<(), String> {
    let mut sender = Sender::new(args, producer);
    loop {
        let lines = tokio::select! {
            biased;
            () = interrupt.raised() => return Err("interrupted before the end of the input".into()),
            () = hopeless.notified() => return Err("stopped before the end of the input".into()),
            lines = input.recv() => lines,
        };
        let Some(lines) = lines.transpose()? else { return Ok(()) };
        if let Some(warning) = lines.warning {
            args.common.note(format_args!("{}: {warning}", lines.source));
        }
        let mut queued = Vec::with_capacity(lines.lines.len());
        for (number, line) in (lines.first_number..).zip(&lines.lines) {
            queued.extend(sender.send(line).await.map(|record| (number, record)));
        }
        let group = Pending { source: lines.source, records: queued };
        pending.send(group).await.expect("the tally runs until this sender is dropped");
    }
}
