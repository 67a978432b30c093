//! What the controller's files hold. Every value is in `larch_storage`'s checksummed envelope.
//!
//! A copy of the log is a [`Checkpoint`], then [`Record`]s numbered from 1 with no gap.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use larch_protocol::{ClusterId, DirId, NodeId};
use larch_storage::files::{COUNTER_MAX, Flaw, Format, decode};
use serde::{Deserialize, Serialize};

use crate::{Command, Image};

pub(crate) const LOG_NAMES: [&str; 2] = ["raft-log.0", "raft-log.1"];
pub(crate) const SNAPSHOT_NAMES: [&str; 2] = ["snapshot.0", "snapshot.1"];
pub(crate) const MARK_NAME: &str = "mark";

/// The cluster in the identity of a directory that has yet to form or join one.
pub(crate) const NO_CLUSTER: ClusterId = ClusterId([0; 16]);

/// The term of the entries with which a cluster begins. Every election is for a later one.
pub(crate) const FOUNDING_TERM: u64 = 1;

/// A node's id in Raft. Part of it comes from the metadata directory's id, so that to Raft a wiped
/// node is a stranger, who owes and is owed nothing.
pub(crate) fn member_id(node: NodeId, dir: DirId) -> u64 {
    let [a, b, c, d, ..] = dir.0;
    u64::from(node.0) << 32 | u64::from(u32::from_be_bytes([a, b, c, d]))
}

pub(crate) fn node_of(member: u64) -> NodeId {
    NodeId((member >> 32) as u32)
}

/// Names an entry. The order of the fields is the order of the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct EntryId {
    pub term: u64,
    pub leader: u64,
    pub index: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Vote {
    pub term: u64,
    pub node: u64,
    /// Whether a quorum has granted it.
    pub granted: bool,
}

/// A voter or a learner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub metadata_dir: Option<DirId>,
    /// Empty for a node that has never had peers.
    pub address: String,
    /// Another directory has taken its node id. It stays only until that one has its vote.
    pub replaced: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Members {
    /// Two sets while the voters are being changed.
    pub voters: Vec<BTreeSet<u64>>,
    pub nodes: BTreeMap<u64, Member>,
}

impl Members {
    pub fn all_voters(nodes: BTreeMap<u64, Member>) -> Members {
        Members { voters: vec![nodes.keys().copied().collect()], nodes }
    }

    pub fn voter_ids(&self) -> BTreeSet<u64> {
        self.voters.iter().flatten().copied().collect()
    }

    /// The member that now has a node id.
    pub fn holder_of(&self, node: NodeId) -> Option<u64> {
        self.nodes.iter().find(|(id, it)| node_of(**id) == node && !it.replaced).map(|(id, _)| *id)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub id: EntryId,
    pub payload: Payload,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Payload {
    Blank,
    Members(Members),
    Command(Arc<Command>),
}

/// All that Raft keeps but the snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Log {
    /// Rises when the quorum is recovered. Nodes of different lineages do not work together.
    pub lineage: u64,
    pub vote: Option<Vote>,
    /// The last entry that was dropped because a snapshot covers it.
    pub purged: Option<EntryId>,
    /// By index.
    pub entries: BTreeMap<u64, Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    Vote(Vote),
    Append(Vec<Entry>),
    /// Drops the entry with this index, and all later ones.
    Truncate(u64),
    Purge(EntryId),
    /// Takes the place of the whole log, while Raft is not running.
    Reset(Log),
}

impl Log {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Vote(vote) => self.vote = Some(*vote),
            Change::Append(entries) => {
                self.entries.extend(entries.iter().map(|entry| (entry.id.index, entry.clone())));
            }
            Change::Truncate(from) => drop(self.entries.split_off(from)),
            Change::Purge(last) => {
                self.entries.retain(|&index, _| index > last.index);
                self.purged = Some(*last);
            }
            Change::Reset(log) => *self = log.clone(),
        }
    }

    pub fn last(&self) -> Option<EntryId> {
        self.entries.values().next_back().map(|entry| entry.id).or(self.purged)
    }

    /// Appends entries as if a member had been elected for a term, and had written them.
    pub fn decree(&mut self, term: u64, leader: u64, members: Members, command: Command) {
        self.vote = Some(Vote { term, node: leader, granted: true });
        for payload in [Payload::Members(members), Payload::Command(Arc::new(command))] {
            let index = self.last().map_or(0, |last| last.index + 1);
            // Raft takes the very first entry to be older than any election.
            let id = EntryId { term: if index == 0 { 0 } else { term }, leader, index };
            self.entries.insert(index, Entry { id, payload });
        }
    }
}

/// How far a copy of the log goes. The mark is one, which both copies have durably reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Position {
    /// Rises each time that the log goes on in new files.
    pub generation: u64,
    /// How many records follow the checkpoint.
    pub records: u64,
}

impl Position {
    pub fn next(self) -> Position {
        Position { records: self.records + 1, ..self }
    }
}

impl Format for Position {
    const KIND: [u8; 4] = *b"RMRK";
    const VERSION: u16 = 1;

    fn is_sound(&self) -> bool {
        self.generation < COUNTER_MAX
    }
}

/// The start of a log file.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub generation: u64,
    pub log: Log,
}

impl Format for Checkpoint {
    const KIND: [u8; 4] = *b"RLOG";
    const VERSION: u16 = 1;

    fn is_sound(&self) -> bool {
        self.generation < COUNTER_MAX
    }
}

/// The changes that one sync made durable.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub position: Position,
    pub changes: Vec<Change>,
}

impl Format for Record {
    const KIND: [u8; 4] = *b"RREC";
    const VERSION: u16 = 1;
}

/// The state machine after some entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub last: Option<EntryId>,
    /// The entry that set `members`.
    pub members_since: Option<EntryId>,
    pub members: Members,
    pub image: Arc<Image>,
}

impl Format for Snapshot {
    const KIND: [u8; 4] = *b"RSNP";
    const VERSION: u16 = 1;
}

/// A copy of the log, as far as it can be read.
pub(crate) struct LogFile<'a> {
    pub checkpoint: Checkpoint,
    pub records: Vec<Record>,
    /// Why the reading stopped early, and the bytes from there on.
    pub unread: Option<(Flaw, &'a [u8])>,
}

impl<'a> LogFile<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Flaw> {
        let (checkpoint, mut rest) = decode(bytes)?;
        let mut file = LogFile { checkpoint, records: Vec::new(), unread: None };
        while !rest.is_empty() && file.unread.is_none() {
            match decode::<Record>(rest) {
                Ok((record, after)) if record.position == file.end().next() => {
                    file.records.push(record);
                    rest = after;
                }
                Ok(_) => file.unread = Some((Flaw::Stale, rest)),
                Err(flaw) => file.unread = Some((flaw, rest)),
            }
        }
        Ok(file)
    }

    pub fn end(&self) -> Position {
        Position { generation: self.checkpoint.generation, records: self.records.len() as u64 }
    }

    /// Whether a good record lies behind the first bad one. Records are synced in turn, so a
    /// crash cannot cause that.
    pub fn has_rot(&self) -> bool {
        self.unread.is_some_and(|(_, rest)| {
            (0..rest.len()).any(|at| {
                larch_storage::files::kind_of(&rest[at..]).is_some()
                    && decode::<Record>(&rest[at..]).is_ok()
            })
        })
    }

    pub fn into_log(self) -> Log {
        let mut log = self.checkpoint.log;
        self.records.iter().flat_map(|record| &record.changes).for_each(|it| log.apply(it));
        log
    }
}
