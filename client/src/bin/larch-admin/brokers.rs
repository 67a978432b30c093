//! `cluster drain`, `cluster remove` and `cluster rebalance`.

use larch_client::cli::Failure;
use larch_client::cli::output::counted;
use larch_client::{NodeId, PartitionMove};
use serde_json::json;

use crate::console::{Consent, Console, joined};
use crate::moves;

const SEE_MOVES: &str = "see `larch-admin partition moves`";

pub async fn drain(console: &Console, id: NodeId, wait: bool) -> Result<(), Failure> {
    let client = console.connect().await?;
    let plan = client.admin().drain_broker(id).await?;
    if wait {
        moves::wait(console, &client, format!("draining broker {id}"), &moves::targets(&plan))
            .await?;
    }
    let done = wait || plan.is_empty();
    let note = match done {
        true => format!("broker {id} is empty, and takes no replica until it is undrained"),
        false => {
            let replicas = counted(plan.len() as u64, "replica");
            format!("draining broker {id}, with {replicas} to move; {SEE_MOVES}")
        }
    };
    console.done(json!({"id": id, "draining": true, "moves": plan, "done": done}), note)
}

pub async fn remove(console: &Console, id: NodeId, consent: &Consent) -> Result<(), Failure> {
    let client = console.connect().await?;
    let effect =
        format!("broker {id}'s replicas go to other brokers, and if it runs, it then stops");
    console.confirm_on_terminal(consent, effect)?;
    let mut moved = Vec::new();
    loop {
        let plan = client.admin().remove_broker(id).await?;
        if plan.is_empty() {
            break;
        }
        let replicas = counted(plan.len() as u64, "replica");
        console.note(format_args!("moving {replicas} off broker {id} first"));
        moves::wait(console, &client, format!("draining broker {id}"), &moves::targets(&plan))
            .await?;
        moved.extend(plan);
    }
    let json = json!({"id": id, "removed": true, "moves": moved});
    console.done(json, format!("broker {id} is no longer in the cluster"))
}

pub async fn rebalance(console: &Console, dry_run: bool, wait: bool) -> Result<(), Failure> {
    let client = console.connect().await?;
    let admin = client.admin();
    let plan = if dry_run { admin.plan_rebalance().await? } else { admin.rebalance().await? };
    if wait {
        moves::wait(console, &client, "rebalancing".into(), &moves::targets(&plan)).await?;
    }
    let row = |it: &PartitionMove| {
        [format!("{}:{}", it.topic, it.partition), joined(&it.from), joined(&it.to)]
    };
    console.show(json!(plan), ["PARTITION", "FROM", "TO"], plan.iter().map(row))?;
    let added = plan.iter().flat_map(|it| it.to.iter().filter(|id| !it.from.contains(id)));
    let partitions = counted(plan.len() as u64, "partition");
    let work = format!("{partitions}, with {} to copy", counted(added.count() as u64, "replica"));
    console.note(match () {
        () if plan.is_empty() => "no move would make the cluster more even".into(),
        () if dry_run => format!("a rebalance would change {work}"),
        () if wait => format!("changed {partitions}"),
        () => format!("changing {work}; {SEE_MOVES}"),
    });
    Ok(())
}
