//! The only broker configs that change at run time: the rates at which new replicas are filled.

use larch_controller::{ConfigChange, ConfigEdit, ConfigOp, Rejection, SetThrottle, Throttle};
use larch_protocol::{ErrorCode, NodeId};

const LEADER_RATE: &str = "leader.replication.throttled.rate";
const FOLLOWER_RATE: &str = "follower.replication.throttled.rate";
/// `kafka-reassign-partitions` deletes it along with the other two.
const DIR_RATE: &str = "replica.alter.log.dirs.io.max.bytes.per.second";

/// Each config's name, and its value if it is set.
pub(super) fn rates(throttle: Throttle) -> [(&'static str, Option<u64>); 2] {
    [(FOLLOWER_RATE, throttle.follower), (LEADER_RATE, throttle.leader)]
}

/// The proposal for a change to the configs of the broker that a resource names.
pub(super) fn proposal(resource: &str, change: ConfigChange) -> Result<SetThrottle, Rejection> {
    let node = resource.parse().ok().and_then(NodeId::from_wire);
    let node = node.filter(|node| node.to_string() == resource).ok_or_else(|| {
        let why = "name one broker by its id; Larch keeps no defaults for all brokers";
        Rejection::new(ErrorCode::INVALID_REQUEST, why)
    })?;
    let (unnamed, edits) = match change {
        ConfigChange::Edit(edits) => (None, edits),
        ConfigChange::Replace(mut configs) => {
            configs.retain(|(_, value)| value.is_some());
            let set = |(name, value)| ConfigEdit { name, op: ConfigOp::Set, value };
            (Some(None), configs.into_iter().map(set).collect())
        }
    };
    let (mut leader, mut follower) = (None, None);
    for edit in &edits {
        let slot = match edit.name.as_str() {
            LEADER_RATE => &mut leader,
            FOLLOWER_RATE => &mut follower,
            DIR_RATE if edit.op == ConfigOp::Delete => continue,
            DIR_RATE => return refuse(edit, "is limits.move_rate in the broker's file"),
            _ => {
                let name = &edit.name;
                let why = format!(
                    "a broker's settings come from its configuration file; {LEADER_RATE} and \
                     {FOLLOWER_RATE} can be changed, and {name:.100} cannot"
                );
                return Err(Rejection::new(ErrorCode::INVALID_REQUEST, why));
            }
        };
        if slot.replace(rate(edit)?).is_some() {
            let why = format!("the request names {} twice", edit.name);
            return Err(Rejection::new(ErrorCode::INVALID_REQUEST, why));
        }
    }
    Ok(SetThrottle { node, leader: leader.or(unnamed), follower: follower.or(unnamed) })
}

fn rate(edit: &ConfigEdit) -> Result<Option<u64>, Rejection> {
    let number = edit.value.as_ref().and_then(|value| value.trim().parse::<i64>().ok());
    match (edit.op, number) {
        (ConfigOp::Delete, _) => Ok(None),
        (ConfigOp::Set, Some(rate @ 1..)) => Ok(Some(rate as u64)),
        (ConfigOp::Set, _) => refuse(edit, "takes bytes a second, as a whole number from 1 up"),
        _ => refuse(edit, "is not a list"),
    }
}

fn refuse<T>(edit: &ConfigEdit, why: &str) -> Result<T, Rejection> {
    Err(Rejection::new(ErrorCode::INVALID_CONFIG, format!("{} {why}", edit.name)))
}
