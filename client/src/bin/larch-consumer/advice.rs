//! What to do about an error that ends the reading.

use std::time::Duration;

use larch_client::cli::Failure;
use larch_client::{Client, DamagedRange, Error, Offset, Outlook, PartitionIndex};

/// How long the leader has to say how far its damage reaches.
const LOOK_MAX: Duration = Duration::from_secs(5);

pub async fn explain(client: &Client, group: Option<&str>, error: Error) -> Failure {
    match (&error, group) {
        (Error::Damaged { topic, partition, offset, .. }, _) => {
            match lost_range(client, topic, *partition, *offset).await {
                Some(range) => Failure::Failed(about_loss(&range, group.is_some())),
                None => error.into(),
            }
        }
        (Error::OffsetOutOfRange { .. } | Error::Truncated { .. }, Some(group)) => Failure::Failed(
            format!("{error}; a group is moved with `larch-admin group seek {group}`"),
        ),
        _ => error.into(),
    }
}

/// Only Larch can tell, and only a user who may describe the cluster.
async fn lost_range(
    client: &Client,
    topic: &str,
    partition: PartitionIndex,
    offset: Offset,
) -> Option<DamagedRange> {
    let admin = client.admin();
    let ranges = tokio::time::timeout(LOOK_MAX, admin.damage(topic, partition)).await.ok()?.ok()?;
    ranges.into_iter().find(|it| {
        it.outlook == Outlook::Lost && (it.first_offset..=it.last_offset).contains(&offset)
    })
}

fn about_loss(range: &DamagedRange, in_group: bool) -> String {
    let DamagedRange { topic, partition, first_offset: first, last_offset: last, .. } = range;
    let alone = format!("read on with -p {partition} -o {}, or ", *last + 1);
    format!(
        "offsets {first} to {last} of {topic}:{partition} are damaged, and no replica has a good \
         copy; {}have every reader pass over them with \
         `larch-admin partition discard {topic}:{partition} --offsets {first}-{last}`",
        if in_group { "" } else { &alone }
    )
}
