//! A byte that gives a message's type, then the message.

use std::time::Duration;

use larch_broker::machine::{Answer, Position, Verdict};
use larch_broker::replication_wire::{self as wire, Hello, Positions, Reply};
use larch_controller::{Sender, fuzzing};
use larch_protocol::{
    BrokerEpoch, ClusterId, DirId, LeaderEpoch, NodeId, Offset, PartitionId, PartitionIndex,
    TopicId,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{block_on, tagged};

const CALL: u8 = 0;
const RESPONSE: u8 = 1;
const HELLO: u8 = 2;
const POSITIONS: u8 = 3;
const REPLY: u8 = 4;
/// The input has the message's length too.
const FRAMED_REPLY: u8 = 5;

const LENGTH_BYTES: usize = 4;

pub fn seeds() -> Vec<Vec<u8>> {
    let hello = Hello {
        cluster: ClusterId([1; 16]),
        follower: Sender { node: NodeId(2), epoch: BrokerEpoch(1) },
        leader: NodeId(1),
        dir: DirId([3; 16]),
        window_bytes: 1 << 20,
    };
    let id = PartitionId { topic: TopicId([6; 16]), index: PartitionIndex(0) };
    let (leader_epoch, start, end) = (LeaderEpoch(2), Offset(1), Offset(9));
    let position = Position {
        leader_epoch,
        serial: 1,
        start,
        stored_end: end,
        end,
        last_epoch: Some(leader_epoch),
        compacted_end: start,
        has_room: true,
        joining_at: Some(3),
    };
    let positions: Positions = vec![(id, Some(position)), (id, None)];
    let answer = |verdict| Answer {
        leader_epoch,
        serial: 1,
        start,
        committed: end,
        compacted_everywhere: start,
        verdict,
        rest_ms: 0,
    };
    let epoch = leader_epoch;
    let verdicts =
        [Verdict::Records, Verdict::Diverged { epoch, end }, Verdict::Hole { start, end, epoch }];
    let answers = Reply::Answers(verdicts.map(|it| (id, answer(it), 0)).into());

    let mut seeds = vec![
        tagged(&[HELLO], &wire::encode(&hello)[LENGTH_BYTES..]),
        tagged(&[POSITIONS], &wire::encode(&positions)[LENGTH_BYTES..]),
        tagged(&[REPLY], &wire::encode(&answers)[LENGTH_BYTES..]),
        tagged(&[FRAMED_REPLY], wire::encode(&Reply::Refused("why".into()))),
    ];
    seeds.extend(fuzzing::calls().into_iter().map(|it| tagged(&[CALL], it)));
    seeds.extend(fuzzing::responses().into_iter().map(|it| tagged(&[RESPONSE], it)));
    seeds
}

pub fn run(input: &[u8]) -> Option<()> {
    let (&kind, message) = input.split_first()?;
    let framed = || tagged(&(message.len() as u32).to_be_bytes(), message);
    match kind {
        CALL => fuzzing::take_call(message),
        RESPONSE => fuzzing::take_response(message),
        HELLO => read::<Hello>(&framed()),
        POSITIONS => read::<Positions>(&framed()),
        REPLY => read::<Reply>(&framed()),
        FRAMED_REPLY => read::<Reply>(message),
        _ => None,
    }
}

/// Whatever is read can be sent again, and is then the same.
fn read<T: Serialize + DeserializeOwned>(frame: &[u8]) -> Option<()> {
    let read = |mut frame: &[u8]| block_on(wire::read::<T>(&mut frame, Duration::MAX));
    let again = wire::encode(&read(frame).ok()?);
    assert_eq!(wire::encode(&read(&again).unwrap()), again);
    Some(())
}
