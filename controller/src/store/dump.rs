//! The controller's files, decoded for people.

use larch_storage::files::{Flaw, Format, Slot, decode, kind_of};
use serde_json::{Value, json};

use super::format::{Checkpoint, LogFile, Position, Snapshot};

/// Decodes a copy of the Raft log, a snapshot or a mark. `None` means another kind of file. A log
/// that cannot be read to its end is decoded up to there, and `unread` says why. Users'
/// credentials are left out.
pub fn dump(bytes: &[u8]) -> Option<Result<Value, Flaw>> {
    Some(whole(bytes)?.map(|mut value| {
        hide_secrets(&mut value);
        value
    }))
}

/// With a user's salt and keys, the password could be guessed at leisure.
fn hide_secrets(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(hide_secrets),
        Value::Object(fields) if fields.contains_key("stored_key") => *value = json!("hidden"),
        Value::Object(fields) => fields.values_mut().for_each(hide_secrets),
        _ => {}
    }
}

fn whole(bytes: &[u8]) -> Option<Result<Value, Flaw>> {
    Some(match kind_of(bytes)? {
        Checkpoint::KIND => LogFile::parse(bytes).map(|file| {
            let unread = file.unread.map(|(flaw, rest)| {
                json!({ "position": bytes.len() - rest.len(), "problem": flaw.to_string() })
            });
            json!({
                "kind": "raft-log",
                "checkpoint": file.checkpoint,
                "records": file.records,
                "unread": unread,
            })
        }),
        Snapshot::KIND => {
            decode::<Snapshot>(bytes).map(|(it, _)| json!({ "kind": "snapshot", "snapshot": it }))
        }
        Position::KIND => decode::<Slot<Position>>(bytes).map(|(slot, _)| {
            json!({ "kind": "raft-mark", "sequence": slot.sequence, "mark": slot.value })
        }),
        _ => return None,
    })
}
