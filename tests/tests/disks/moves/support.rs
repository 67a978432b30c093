//! Ordering and watching moves, and the load that runs meanwhile.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use larch_protocol::batch::ProducerStamp;
use larch_protocol::compression::Codec;
use larch_protocol::wire::InitProducerIdRequest;
use larch_protocol::{ProducerEpoch, ProducerId, message};
use larch_tests::raw::{Record, batch_of, request};
use larch_tests::{Broker, Larch, Output, Process, Run, Transport, program, wait_for, wait_until};
use serde_json::Value;

use crate::faultfs::{Fault, Op, RuleId};
use crate::observe::Observe;
use crate::records::{Refused, acknowledgement, fetch, send_batch, value};
use crate::rig::{Rig, SEGMENTS};

/// The pattern for the segments of a copy that is being made.
pub const STAGED: &str = "*.staging/*.log";
/// Bytes in the middle of a filled topic's one segment.
pub const MIDWAY: std::ops::Range<u64> = 5 << 20..(5 << 20) + 1;

/// `larch-admin` with these words, and then a directory if there is one.
pub fn admin<'a>(broker: &dyn Broker, words: &str, dir: impl Into<Option<&'a Path>>) -> Command {
    let mut command = Command::new(program("larch-admin"));
    command.args(words.split_whitespace()).args(dir.into());
    command.args(["-b", &broker.address(Transport::Plain), "--timeout", "60s"]);
    command
}

/// Runs a command with a terminal for its input and output.
pub fn run_on_terminal(command: &Command, typed: &str) -> Output {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let line: String = words.map(|word| format!("'{}' ", word.display())).collect();
    Command::new("script").env("TERM", "xterm").args(["-qec", &line, "/dev/null"]).run_with(typed)
}

#[track_caller]
pub fn json_of(command: &mut Command) -> Value {
    serde_json::from_slice(&command.arg("--json").run().success().stdout).unwrap()
}

/// Every directory in `dir list`.
#[track_caller]
pub fn listing(broker: &dyn Broker) -> Vec<Value> {
    serde_json::from_value(json_of(&mut admin(broker, "dir list", None))).unwrap()
}

/// The one directory that lists partition 0 of `topic`, and the replica's entry there.
#[track_caller]
pub fn replica(broker: &dyn Broker, topic: &str) -> (PathBuf, Value) {
    let mut found = Vec::new();
    for dir in listing(broker) {
        let replicas = dir["replicas"].as_array().unwrap().iter();
        let wanted = replicas.filter(|it| it["topic"] == topic && it["partition"] == 0);
        found.extend(wanted.map(|it| (PathBuf::from(dir["path"].as_str().unwrap()), it.clone())));
    }
    assert_eq!(found.len(), 1, "{found:?}");
    found.remove(0)
}

#[track_caller]
pub fn begin_move(broker: &dyn Broker, topic: &str, to: &Path) {
    admin(broker, &format!("dir move {topic}:0 --to"), to).run().success();
}

pub fn moving(broker: &dyn Broker, topic: &str, to: &Path) -> Command {
    admin(broker, &format!("dir move {topic}:0 --wait --to"), to)
}

/// Starts `dir move --wait`, and returns once the move has met a fault.
#[track_caller]
pub fn move_until(rig: &Rig, fault: RuleId, topic: &str, to: &Path) -> Process {
    let command = Process::spawn(&mut moving(&rig.larch, topic, to));
    rig.disk.wait_hit(fault);
    command
}

/// Holds a move out of the sick directory in its middle.
pub fn hold_source(rig: &Rig) -> RuleId {
    rig.disk.inject(Fault::hang(&[Op::Read], SEGMENTS).range(MIDWAY))
}

/// Holds a move into the sick directory in its middle.
pub fn hold_target(rig: &Rig) -> RuleId {
    rig.disk.inject(Fault::hang(&[Op::Write], STAGED).range(MIDWAY))
}

/// Waits until a topic is in `home` with no move, and no other copy of it is left on any disk.
#[track_caller]
pub fn wait_only_in(larch: &Larch, topic: &str, home: &Path) {
    wait_until(&format!("{topic} to rest in {home:?}"), || {
        let (dir, entry) = replica(larch, topic);
        dir == home && entry["moving_to"].is_null()
    });
    let name = format!("{topic}-0");
    wait_until(&format!("{name} to have one folder"), || {
        let dirs = larch.log_dirs();
        let entries = dirs.iter().flat_map(|dir| fs::read_dir(dir).unwrap());
        let copies = entries.map(|entry| entry.unwrap().path()).filter(|path| {
            let suffix = path.extension().and_then(|it| it.to_str());
            path.ends_with(&name) || matches!(suffix, Some("staging" | "deleted" | "aside"))
        });
        copies.eq([home.join(&name)])
    });
}

#[track_caller]
pub fn assert_nothing_was_reread(larch: &Larch) {
    for dir in larch.log_dirs() {
        let counts = ["rereads_total", "reread_bytes_total"].map(|it| larch.dir_metric(&dir, it));
        assert_eq!(counts, [0, 0], "{dir:?}");
    }
}

/// Makes the batches of one producer, ten records each, for a topic that it alone writes to.
#[derive(Clone, Copy)]
pub struct Writer {
    id: Option<(ProducerId, ProducerEpoch)>,
    first: i64,
}

impl Writer {
    pub const BATCH: i64 = 10;

    pub fn new(larch: &Larch, topic: &str, idempotent: bool) -> Writer {
        let mut connection = larch.connect();
        let id = idempotent.then(|| {
            let request = message!(InitProducerIdRequest {
                transactional_id: None,
                transaction_timeout_ms: request::TIMEOUT_MS
            });
            let reply = connection.call(&request, 4);
            let id = ProducerId::from_wire(reply.producer_id).unwrap();
            (id, ProducerEpoch::from_wire(reply.producer_epoch).unwrap())
        });
        Writer { id, first: connection.offsets(topic, 0).end }
    }

    /// The batch that belongs at `offset`.
    pub fn batch(&self, offset: i64) -> Bytes {
        let records: Vec<_> = (offset..offset + Self::BATCH).map(value).map(Record::new).collect();
        let base_sequence = (offset - self.first) as i32;
        let stamp = self.id.map(|(id, epoch)| ProducerStamp { id, epoch, base_sequence });
        batch_of(&records, Codec::None, stamp)
    }

    /// Runs `work` while this producer sends five batches at a time and never retries, and a
    /// consumer follows. Each batch must be acknowledged at its offset, and each record must reach
    /// the consumer once and in order. Returns the topic's end.
    pub fn during(self, larch: &Larch, topic: &str, work: impl FnOnce()) -> i64 {
        let (mut connection, end) = (larch.connect(), AtomicI64::new(self.first));
        let mut round = || {
            let firsts = (0..5).map(|n| end.load(SeqCst) + n * Self::BATCH).collect::<Vec<_>>();
            firsts.iter().for_each(|&at| send_batch(&mut connection, topic, self.batch(at)));
            firsts.iter().for_each(|&at| assert_eq!(acknowledgement(&mut connection), Ok(at)));
            end.fetch_add(5 * Self::BATCH, SeqCst);
        };
        let mut next = self.first;
        let mut catch_up = || {
            while next < end.load(SeqCst) {
                let transport = Transport::BOTH[fastrand::usize(..2)];
                let served = wait_for("a fetch", || match fetch(larch, transport, topic, next) {
                    Err(Refused::Code(code)) if !code.is_retriable() => panic!("{code:?}"),
                    outcome => outcome.ok(),
                });
                assert_eq!(served.start, next);
                next = served.end;
            }
        };
        round();
        thread::scope(|scope| {
            let _working = [repeat(scope, &mut round), repeat(scope, &mut catch_up)];
            work();
        });
        round();
        catch_up();
        assert_eq!(next, end.load(SeqCst));
        next
    }
}

/// Repeats `step` with short pauses until the result is dropped.
fn repeat<'s>(
    scope: &'s thread::Scope<'s, '_>,
    mut step: impl FnMut() + Send + 's,
) -> mpsc::Sender<()> {
    let (working, done) = mpsc::channel();
    scope.spawn(move || {
        while done.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout) {
            step();
        }
    });
    working
}
