//! Lets the fuzz targets reach formats that are private: a sample of each, and a way in.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use larch_protocol::{BrokerEpoch, ClusterId, DirId, ErrorCode, NodeId};
use larch_storage::disk::sim::SimDisk;
use larch_storage::files::{self, Identity, Slots};

use crate::command::samples::one_of_each;
use crate::peer::message::*;
use crate::store::Store;
use crate::store::format::*;
use crate::{Command, ControllerError, Image, Outcome, Rejection, Sender};

const IDENTITY: Identity =
    Identity { cluster: ClusterId([1; 16]), node: NodeId(2), dir: DirId([9; 16]) };
const VOTE: Vote = Vote { term: 1, node: 2, granted: true };

/// The sample commands as a log.
static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let commands = one_of_each().into_iter().map(|it| Payload::Command(Arc::new(it)));
    let payloads = [Payload::Members(members()), Payload::Blank].into_iter().chain(commands);
    let entry = |(payload, index)| Entry { id: EntryId { term: 1, leader: 2, index }, payload };
    payloads.zip(0..).map(entry).collect()
});

/// The snapshot after each of those entries.
static SNAPSHOTS: LazyLock<Vec<Snapshot>> = LazyLock::new(|| {
    let snapshot = |(index, entry): (usize, &Entry)| Snapshot {
        last: Some(entry.id),
        members_since: Some(ENTRIES[0].id),
        members: members(),
        image: replay(Arc::default(), &ENTRIES[..=index]),
    };
    ENTRIES.iter().enumerate().map(snapshot).collect()
});

/// A call of every kind, with every command.
pub fn calls() -> Vec<Bytes> {
    let (vote, last, node) = (VOTE, Some(ENTRIES[0].id), IDENTITY.node);
    let raft = [
        RaftRequest::Append { vote, previous: None, entries: ENTRIES.clone(), commit: last },
        RaftRequest::Vote { vote, last, trial: true, handed_over: false },
        RaftRequest::TakeOver { vote, to: 3, last },
    ];
    let snapshots = SNAPSHOTS.iter().step_by(4).cloned();
    let snapshots = snapshots.map(|snapshot| RaftRequest::Snapshot { vote, snapshot });
    let writes = one_of_each().into_iter().map(|it| LeaderRequest::Write(Arc::new(it)));
    let others = [LeaderRequest::Join, LeaderRequest::SetVoter(node, true)];
    let sender = Sender { node, epoch: BrokerEpoch(1) };
    [Request::Hello, Request::Heartbeat { sender, metadata_full: false }]
        .into_iter()
        .chain(raft.into_iter().chain(snapshots).map(Request::Raft))
        .chain(writes.chain(others).map(Request::Leader))
        .map(|request| encode(&Call { from: origin(), to: Some(3), request }).unwrap())
        .collect()
}

/// The responses that hold most.
pub fn responses() -> Vec<Bytes> {
    let rejection = Rejection { code: ErrorCode::INVALID_REQUEST, message: "why".into() };
    let replies = [
        Reply::Hello(Greeting { members: members(), ..Greeting::default() }),
        Reply::Vote { vote: VOTE, granted: true, last: Some(ENTRIES[0].id) },
        Reply::Written(1, Ok(Outcome::Each(vec![Ok(()), Err(rejection)]))),
    ];
    replies.map(|reply| encode(&Some(Response { from: origin(), reply })).unwrap()).into()
}

/// Decodes a call, and applies the commands in it, or the samples to its snapshot.
pub fn take_call(bytes: &[u8]) -> Option<()> {
    match decode::<Call>(bytes).ok()?.request {
        Request::Leader(LeaderRequest::Write(command)) => {
            SNAPSHOTS.iter().step_by(3).for_each(|it| drop(apply(it.image.clone(), &command)));
        }
        Request::Raft(RaftRequest::Append { entries, .. }) => {
            drop(replay(Arc::default(), &entries))
        }
        Request::Raft(RaftRequest::Snapshot { snapshot, .. }) => {
            replay(snapshot.image, ENTRIES.iter());
        }
        _ => {}
    }
    Some(())
}

/// Decodes a response.
pub fn take_response(bytes: &[u8]) -> Option<()> {
    decode::<Option<Response>>(bytes).ok().map(drop)
}

/// Writes a metadata directory that has a snapshot, and a log with every kind of change after it.
pub fn write_directory(disk: &SimDisk, root: &Path) {
    let (folded, logged) = (ENTRIES.len() / 3, ENTRIES.len() / 2);
    let mut log = Log { purged: Some(ENTRIES[1].id), ..Log::default() };
    log.apply(&Change::Append(ENTRIES[2..=logged].to_vec()));
    let mut bytes = files::encode(&Checkpoint { generation: 1, log });
    let mut position = Position { generation: 1, records: 0 };
    for changes in [
        vec![Change::Vote(VOTE), Change::Truncate(logged as u64)],
        vec![Change::Append(ENTRIES[logged..].to_vec()), Change::Purge(ENTRIES[folded].id)],
    ] {
        position = position.next();
        bytes.extend(files::encode(&Record { position, changes }));
    }
    LOG_NAMES.iter().for_each(|name| disk.overwrite(root.join(name), &bytes));
    let snapshot = files::encode(&SNAPSHOTS[folded]);
    SNAPSHOT_NAMES.iter().for_each(|name| disk.overwrite(root.join(name), &snapshot));
    Slots::new(MARK_NAME).store_both(disk, root, &position).unwrap();
    IDENTITY.keep(disk, root).unwrap();
}

/// Recovers such a directory, and replays its log onto its snapshot.
pub async fn replay_directory(disk: Arc<SimDisk>, root: &Path) -> Option<()> {
    let store = match Store::open(disk, root.into(), IDENTITY.node, Vec::new(), false).await {
        Err(ControllerError::Stopped(cause)) => panic!("{cause}"),
        opened => opened.ok()?,
    };
    store.close().await;
    let Snapshot { last, image, .. } = store.snapshot().unwrap_or_default();
    replay(image, store.log().entries.values().filter(|entry| Some(entry.id) > last));
    Some(())
}

fn replay<'a>(image: Arc<Image>, entries: impl IntoIterator<Item = &'a Entry>) -> Arc<Image> {
    entries.into_iter().fold(image, |image, entry| match &entry.payload {
        Payload::Command(command) => apply(image, command),
        Payload::Blank | Payload::Members(_) => image,
    })
}

fn apply(image: Arc<Image>, command: &Command) -> Arc<Image> {
    let Ok((after, outcome)) = command.apply_to(&image) else { return image };
    assert!(command.can_give(&outcome), "{command} gave {outcome:?}");
    Arc::new(after)
}

fn members() -> Members {
    let member =
        Member { metadata_dir: Some(IDENTITY.dir), address: "h:8".into(), replaced: false };
    Members::all_voters([(VOTE.node, member)].into())
}

fn origin() -> Origin {
    let Identity { cluster, node, dir: metadata_dir } = IDENTITY;
    Origin { cluster: Some(cluster), node, metadata_dir, lineage: Some(0), address: "h:8".into() }
}
