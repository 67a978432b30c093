//! How damaged ranges are shown, and `partition discard`.

use std::ops::RangeInclusive;

use clap::Args;
use larch_client::cli::output::counted;
use larch_client::cli::{Failure, parse};
use larch_client::{DamagedRange, Offset, OffsetQuery, Outlook, PartitionIndex};
use larch_protocol::discard;
use serde_json::{Value, json};

use crate::console::{Consent, Console};

/// Prints `json`, or else a table of `ranges`, and says what to do about them.
pub fn show(console: &Console, json: Value, ranges: &[&DamagedRange]) -> Result<(), Failure> {
    let row = |it: &&DamagedRange| {
        [
            it.broker.to_string(),
            format!("{}:{}", it.topic, it.partition),
            it.first_offset.to_string(),
            it.last_offset.to_string(),
            it.cause.clone(),
            it.outlook.name().into(),
        ]
    };
    let header = ["BROKER", "PARTITION", "FIRST", "LAST", "CAUSE", "OUTLOOK"];
    console.show(json, header, ranges.iter().map(row))?;
    for outlook in [Outlook::Repairing, Outlook::Waiting, Outlook::Lost] {
        if let Some(range) = ranges.iter().find(|it| it.outlook == outlook) {
            console.note(format_args!("{}: {}", outlook.name(), next_step(range)));
        }
    }
    Ok(())
}

fn next_step(range: &DamagedRange) -> String {
    let DamagedRange { topic, partition, .. } = range;
    match range.outlook {
        Outlook::Lost => format!(
            "no replica has a good copy, and readers stop there; to have them pass over it, give \
             it up, as in `larch-admin partition discard {topic}:{partition} --offsets {}`",
            span(range)
        ),
        Outlook::Waiting => format!(
            "a replica that may have a good copy is away; bring its broker or directory back \
             (see `larch-admin topic describe {topic}`)"
        ),
        _ => "the other replicas are being asked for a good copy; there is nothing to do".into(),
    }
}

fn span(range: &DamagedRange) -> String {
    format!("{}-{}", range.first_offset, range.last_offset)
}

fn spans(ranges: &[DamagedRange]) -> String {
    ranges.iter().map(span).collect::<Vec<_>>().join(", ")
}

#[derive(Debug, Args)]
pub struct Discard {
    #[arg(value_name = "TOPIC:P", value_parser = parse::topic_partition)]
    partition: (String, PartitionIndex),
    /// The first and the last offset, as `dir damage` shows them. Only damaged records go
    #[arg(long, value_name = "A-B", value_parser = parse::offsets)]
    offsets: RangeInclusive<Offset>,
    #[command(flatten)]
    consent: Consent,
}

impl Discard {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        let ((topic, partition), client) = (&self.partition, console.connect().await?);
        client.topic(topic).await?.partition(*partition)?;
        let (admin, name) = (client.admin(), format!("{topic}:{partition}"));
        let damage = admin.damage(topic, *partition).await?;
        let start = client.offsets(topic, &[*partition], OffsetQuery::Start).await?[0];
        // Nobody is asked to confirm what the leader would refuse.
        let offsets = *self.offsets.start()..*self.offsets.end() + 1;
        let ranges = discard::choose(&name, &offsets, start.unwrap_or_default(), damage, |it| {
            it.first_offset..it.last_offset + 1
        })
        .map_err(Failure::Failed)?;
        console.confirm(&self.consent, loss(&name, &ranges))?;
        admin.discard(topic, *partition, self.offsets.clone()).await?;

        let (first, last) = self.offsets.into_inner();
        let json = json!({
            "topic": topic, "partition": partition, "first_offset": first, "last_offset": last,
            "ranges": ranges,
        });
        console.done(json, format!("{name} can be read across offsets {}", spans(&ranges)))
    }
}

fn loss(name: &str, ranges: &[DamagedRange]) -> String {
    let each = ranges.iter().map(|it| (it.last_offset + 1).0.saturating_sub(it.first_offset.0));
    let count = each.fold(0, u64::saturating_add);
    let mut loss = format!(
        "discarding gives up for good what {name} held at {}: {}",
        counted(count, "offset"),
        spans(ranges)
    );
    if ranges.iter().any(|it| it.outlook == Outlook::Waiting) {
        loss += " (a replica that is away may have a good copy, and nothing is lost if it returns \
                 first)";
    }
    loss
}
