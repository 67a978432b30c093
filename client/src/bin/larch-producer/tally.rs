//! Awaits each record's result in the order of the input, reports it, and counts.

use std::sync::Arc;

use futures_util::FutureExt;
use larch_client::cli::Failure;
use larch_client::cli::output::{self, counted};
use larch_client::{Ack, DeliveryError, Error};
use serde_json::json;
use tokio::sync::{Notify, mpsc};

use crate::Args;
use crate::records::Queued;

/// How many records' errors are spelled out. The rest are only counted.
const SHOWN_MAX: u64 = 10;

/// Queued records of one file, with their line numbers.
pub struct Pending {
    pub source: Arc<str>,
    pub records: Vec<(u64, Queued)>,
}

#[derive(Default)]
pub struct Tally {
    acknowledged: u64,
    failed: u64,
    unknown: u64,
    timed_out: bool,
    /// Report lines that are not written yet.
    report: Vec<u8>,
    report_failure: Option<Failure>,
}

impl Tally {
    /// Runs until `pending` closes. Raises `hopeless` when a record has timed out, since reading
    /// on would only fail more of them, slowly.
    pub async fn collect(
        args: &Args,
        mut pending: mpsc::Receiver<Pending>,
        hopeless: &Notify,
    ) -> Tally {
        let (mut tally, terminal) = (Tally::default(), output::is_terminal());
        while let Some(Pending { source, records }) = pending.recv().await {
            for (line, queued) in records {
                let (topic, result) = match queued {
                    Ok((topic, mut delivery)) => {
                        let ready = (&mut delivery).now_or_never();
                        if ready.is_none() {
                            tally.write_report();
                        }
                        (
                            Some(topic),
                            if let Some(result) = ready { result } else { delivery.await },
                        )
                    }
                    Err(cause) => (None, Err(DeliveryError::Failed(cause))),
                };
                if args.report {
                    let topic = topic.as_deref().or(args.topic.as_deref());
                    report(&mut tally.report, args.common.json, terminal, line, topic, &result);
                }
                match result {
                    Ok(_) => tally.acknowledged += 1,
                    Err(error) => tally.count(&source, line, &error, hopeless),
                }
            }
            tally.write_report();
        }
        tally
    }

    /// The program's result, given why the input was not read to its end.
    pub fn conclude(self, read: Result<(), String>) -> Result<(), Failure> {
        let Tally { acknowledged, failed, unknown, .. } = self;
        if failed + unknown == 0 && read.is_ok() {
            // The records matter more than their report, so a closed pipe has not stopped them.
            return self.report_failure.map_or(Ok(()), Err);
        }
        let cause = read.err().map(|cause| cause + "; ").unwrap_or_default();
        let acknowledged = counted(acknowledged, "record");
        let message =
            format!("{cause}{acknowledged} acknowledged, {failed} failed, {unknown} unknown");
        Err(if self.timed_out { Failure::Unreachable(message) } else { Failure::Failed(message) })
    }

    fn count(&mut self, source: &str, line: u64, error: &DeliveryError, hopeless: &Notify) {
        match self.failed + self.unknown {
            ..SHOWN_MAX => output::say(format_args!("{source}:{line}: {error}")),
            SHOWN_MAX => {
                output::say("further errors are only counted; --report lists every record")
            }
            _ => {}
        }
        match error {
            DeliveryError::Failed(_) => self.failed += 1,
            DeliveryError::Unknown(_) => self.unknown += 1,
        }
        if matches!(error.cause(), Error::TimedOut { .. }) {
            self.timed_out = true;
            hopeless.notify_one();
        }
    }

    fn write_report(&mut self) {
        if !self.report.is_empty() && self.report_failure.is_none() {
            self.report_failure = output::print(&self.report).err();
        }
        self.report.clear();
    }
}

fn report(
    out: &mut Vec<u8>,
    as_json: bool,
    terminal: bool,
    line: u64,
    topic: Option<&str>,
    result: &Result<Ack, DeliveryError>,
) {
    let status = match result {
        Ok(_) => "acknowledged",
        Err(DeliveryError::Failed(_)) => "failed",
        Err(DeliveryError::Unknown(_)) => "unknown",
    };
    let ack = result.as_ref().ok();
    let partition = ack.map(|ack| u64::from(ack.partition.0));
    let offset = ack.and_then(|ack| ack.offset).map(|offset| offset.0);
    if as_json {
        let error = result.as_ref().err().map(|error| error.cause().to_string());
        let object = json!({
            "line": line, "status": status, "topic": topic, "partition": partition,
            "offset": offset, "error": error,
        });
        return output::put_json(out, &object, terminal);
    }
    let [partition, offset] = [partition, offset].map(|n| n.map_or("-".into(), |n| n.to_string()));
    out.extend(format!("{}\t{partition}\t{offset}\t{status}\n", topic.unwrap_or("-")).bytes());
}
