use std::io;
use std::path::Path;
use std::sync::{Arc, mpsc};

use larch_protocol::batch::{self, BatchBuilder, Rules};
use larch_protocol::compression::Codec;
use larch_protocol::{
    ClusterId, DirId, LeaderEpoch, NodeId, Offset, PartitionId, PartitionIndex, TopicId,
};

use super::*;
use crate::disk::sim::SimDisk;
use crate::files::Identity;
use crate::log::{FileReadError, Log, LogConfig, Patience, ReadLimits, ReplicaName};
use crate::{LogDir, Op};

const SECOND: Duration = Duration::from_secs(1);
const TLS: bool = true;
const PLAINTEXT: bool = false;

fn log_with_a_region() -> (Arc<Log>, Region) {
    let identity = Identity { cluster: ClusterId([1; 16]), node: NodeId(1), dir: DirId([2; 16]) };
    let dir = LogDir::open(Arc::new(SimDisk::new(0)), Path::new("/"), identity, Default::default());
    let id = PartitionId { topic: TopicId([3; 16]), index: PartitionIndex(0) };
    let name = ReplicaName { id, topic: "t".into() };
    let log = dir.unwrap().create_log(&name, LogConfig::default(), 0).unwrap();
    let mut builder = BatchBuilder::new();
    builder.push(0, None, Some(b"record"), &[]);
    let batch = batch::admit(builder.build(Codec::None, None), &Rules::ANY, 0).unwrap();
    log.begin_epoch(LeaderEpoch(0)).unwrap();
    log.append(&batch, LeaderEpoch(0), 0).unwrap();
    let limits = ReadLimits { end: Offset(1), bytes_max: 1 << 20, at_least_one: true };
    let region = log.read(Offset(0), limits, Patience::Wait).unwrap().region.unwrap();
    (log, region)
}

fn witness() -> (Witness, mpsc::Receiver<(Evidence, Slot)>) {
    let (tell, told) = mpsc::channel();
    (Witness::new(move |evidence, slot| tell.send((evidence, slot)).unwrap()), told)
}

fn file(op: Op, errno: i32) -> SendFailure {
    let cause = Arc::new(io::Error::from_raw_os_error(errno));
    SendFailure::File(FileReadError { op, path: "/t-0/0.log".into(), position: 7, cause })
}

fn send(errno: i32) -> SendFailure {
    SendFailure::Send(io::Error::from_raw_os_error(errno))
}

/// What comes of one failed send in a directory that is online.
fn verdict(tells_sides_apart: bool, region: &Region, failure: SendFailure) -> &'static str {
    let ((witness, told), now) = (witness(), Instant::now());
    let mut health = online(None, now);
    witness.send_failed(tells_sides_apart, region, failure);
    let effects = told.try_recv().map(|(evidence, _)| health.handle(now, Input::Heard(evidence)));
    match (&effects.unwrap_or_default()[..], health.state()) {
        ([], State::Online) => "nothing",
        ([Effect::Reread(_)], State::Online) => "re-read",
        ([Effect::Stop, Effect::Announce(_)], State::Offline) => "offline",
        other => panic!("{other:?}"),
    }
}

fn online(revive_after: Option<Duration>, now: Instant) -> Health {
    let mut health = Health::new(revive_after);
    health.handle(now, Input::Opened);
    health
}

fn failure() -> Input {
    Input::Heard(Evidence::Failed(Failure::new("read", "it failed")))
}

fn opens(health: &mut Health, now: Instant, quiet: bool) -> bool {
    matches!(health.handle(now, Input::Tick { quiet })[..], [Effect::Open])
}

#[test]
fn each_failed_send_gets_its_verdict() {
    use libc::{ECONNRESET, EIO, EMFILE, ENFILE, ENOMEM, EPIPE, ETIMEDOUT};
    let (_log, region) = log_with_a_region();
    let ended_early = || SendFailure::Send(io::ErrorKind::UnexpectedEof.into());
    for (transport, failure, expected) in [
        (TLS, file(Op::Read, EIO), "offline"),
        (TLS, file(Op::Stat, EIO), "offline"),
        (TLS, send(ETIMEDOUT), "nothing"),
        (TLS, send(EPIPE), "nothing"),
        (TLS, file(Op::Open, ENFILE), "nothing"),
        (PLAINTEXT, file(Op::Stat, EIO), "offline"),
        (PLAINTEXT, file(Op::Open, EIO), "offline"),
        (PLAINTEXT, file(Op::Read, EIO), "re-read"),
        (PLAINTEXT, send(EIO), "re-read"),
        (PLAINTEXT, send(ETIMEDOUT), "re-read"),
        (PLAINTEXT, ended_early(), "re-read"),
        (PLAINTEXT, send(EPIPE), "nothing"),
        (PLAINTEXT, send(ECONNRESET), "nothing"),
        (PLAINTEXT, send(ENOMEM), "nothing"),
        (PLAINTEXT, file(Op::Open, EMFILE), "nothing"),
    ] {
        let case = format!("{failure:?}, telling sides apart: {transport}");
        assert_eq!(verdict(transport, &region, failure), expected, "{case}");
    }
}

#[test]
fn a_failure_on_a_closed_segment_is_no_evidence() {
    let (log, region) = log_with_a_region();
    log.close();
    assert_eq!(verdict(TLS, &region, file(Op::Read, libc::EIO)), "nothing");
    assert_eq!(verdict(PLAINTEXT, &region, send(libc::EIO)), "nothing");
}

#[test]
fn a_storm_tells_one_doubt_and_one_failure_until_their_slots_are_dropped() {
    let ((witness, told), (_log, region)) = (witness(), log_with_a_region());
    let storm = || {
        for _ in 0..100 {
            witness.send_failed(PLAINTEXT, &region, send(libc::EIO));
            witness.send_failed(TLS, &region, file(Op::Read, libc::EIO));
        }
        told.try_iter().collect::<Vec<_>>()
    };
    let held = storm();
    assert!(matches!(held[..], [(Evidence::Ambiguous(_), _), (Evidence::Failed(_), _)]));
    assert!(storm().is_empty());

    let task = std::thread::spawn(move || {
        let _slots = held;
        std::panic::resume_unwind(Box::new("the task that holds the slots dies"));
    });
    assert!(task.join().is_err());
    assert_eq!(storm().len(), 2);
}

#[test]
fn a_directory_goes_offline_once_and_never_revives_unasked_without_a_delay() {
    let now = Instant::now();
    let mut health = online(None, now);
    assert_eq!(health.handle(now, failure()).len(), 2);
    assert!(health.handle(now, failure()).is_empty());
    assert!(!opens(&mut health, now + 1_000_000 * SECOND, true));

    health.handle(now, Input::Revive);
    assert!(!opens(&mut health, now, false), "an earlier call has not returned");
    assert!(opens(&mut health, now, true));
    assert!(matches!(health.handle(now, failure())[..], [Effect::Stop]), "it is no news");
}

#[test]
fn revival_backs_off_to_a_limit_and_starts_over_after_a_good_while() {
    let mut now = Instant::now();
    let mut health = online(Some(SECOND), now);
    let mut fail_and_revive = |now: &mut Instant| {
        health.handle(*now, failure());
        let waited = (1..100).find(|&wait| opens(&mut health, *now + wait * SECOND, true)).unwrap();
        *now += waited * SECOND;
        health.handle(*now, Input::Opened);
        waited
    };
    assert_eq!([(); 8].map(|()| fail_and_revive(&mut now)), [1, 2, 4, 8, 16, 32, 64, 64]);
    now += FORGIVEN_AFTER;
    assert_eq!(fail_and_revive(&mut now), 1);
}

#[test]
fn an_operators_hold_outlasts_the_revival_delay() {
    let now = Instant::now();
    let mut health = online(Some(SECOND), now);
    health.handle(now, failure());
    health.handle(now, Input::Hold);
    assert!(!opens(&mut health, now + 100 * SECOND, true));
}

#[test]
fn only_a_refused_write_costs_the_ballast_and_delays_resuming() {
    let now = Instant::now();
    let mut health = online(None, now);
    let mut hear = |at, evidence| {
        format!("{:?} {:?}", health.handle(at, Input::Heard(evidence)), health.state())
    };
    assert_eq!(hear(now, Evidence::AtReserve), "[SetFull(true)] Full");
    assert_eq!(hear(now, Evidence::OutOfRoom), "[SetFull(true), SetBallast(false)] Full");
    assert_eq!(hear(now, Evidence::Room), "[] Full");
    assert_eq!(hear(now + SECOND, Evidence::Room), "[SetFull(false), SetBallast(true)] Online");
}
