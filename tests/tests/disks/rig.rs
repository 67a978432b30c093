//! A broker with two log directories: one on a [`FaultFs`], and one on a healthy disk.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use larch_protocol::ErrorCode;
use larch_tests::raw::{Connection, headers_in};
use larch_tests::{Broker, Larch, LarchBuilder, Transport, wait_until};

use crate::faultfs::{Fault, FaultFs, Op, RuleId};
use crate::observe::Observe;
use crate::records::{BATCH, RECORDS, Refused, append, batch_for, fetch, send_batch};

/// A topic of one partition in the directory that gets the faults.
pub const SICK: &str = "sick";
/// A topic of one partition in the healthy directory.
pub const WELL: &str = "well";
/// A topic for each of the threads on which a directory syncs segments.
const BUSY: &str = "b0 b1 b2 b3 b4 b5 b6 b7 b8 b9 b10 b11 b12 b13 b14";
/// The pattern for the segments of [`SICK`].
pub const SEGMENTS: &str = "sick-0/*.log";
/// The file in which a light load of small appends is synced.
pub const JOURNAL: &str = "journal/0";
/// How the system words EIO.
pub const EIO: &str = "Input/output error";

/// `storage.verify_reads`. Nothing on a [`FaultFs`] is cached until `sendfile` has asked for it,
/// so a fetch that is verified first reads its whole range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    Verified,
    Unverified,
}

impl Reads {
    /// Runs a test both ways.
    pub fn each(mut test: impl FnMut(Reads)) {
        for reads in [Reads::Verified, Reads::Unverified] {
            println!("reads are {reads:?}");
            test(reads);
        }
    }

    pub fn toml(self) -> String {
        format!("storage.verify_reads = {}", self == Reads::Verified)
    }

    /// The call by which a fetch first reads records.
    pub fn first_call(self, transport: Transport) -> Op {
        if (self, transport) == (Reads::Unverified, Transport::Plain) { Op::Send } else { Op::Read }
    }

    /// What its client sees if that call fails. Verifying comes before the reply has begun.
    pub fn refusal(self) -> Result<Range<i64>, Refused> {
        Err(match self {
            Reads::Verified => Refused::Code(ErrorCode::KAFKA_STORAGE_ERROR),
            Reads::Unverified => Refused::CutShort,
        })
    }
}

pub struct Rig {
    pub larch: Larch,
    pub disk: FaultFs,
}

pub struct Setup {
    larch: LarchBuilder,
    topics: Vec<&'static str>,
    configs: Vec<(&'static str, &'static str)>,
}

/// A broker whose directories neither come back nor time out by themselves, and are not scrubbed.
pub fn patient_broker() -> LarchBuilder {
    let larch = Larch::builder().toml("health.scrub_interval = 'never'");
    larch.toml("health.revive_after = \"never\"\nhealth.io_timeout = \"10m\"")
}

impl Setup {
    /// Sets a variable of the broker's environment, which overrides its config file.
    pub fn env(self, name: &str, value: &str) -> Setup {
        Setup { larch: self.larch.env(name, value), ..self }
    }

    pub fn reads(self, reads: Reads) -> Setup {
        Setup { larch: self.larch.toml(&reads.toml()), ..self }
    }

    pub fn revive_after(self, wait: Duration) -> Setup {
        self.env("LARCH_HEALTH__REVIVE_AFTER", &format!("{}ms", wait.as_millis()))
    }

    /// Sets a config for the topics in the sick directory.
    pub fn config(mut self, config: (&'static str, &'static str)) -> Setup {
        self.configs.push(config);
        self
    }

    /// Puts another topic beside [`SICK`].
    pub fn topic(mut self, name: &'static str) -> Setup {
        self.topics.push(name);
        self
    }

    /// Adds the topics that [`Rig::hold_every_sync`] needs.
    pub fn crowded(self) -> Setup {
        BUSY.split(' ').fold(self, Setup::topic)
    }

    /// Starts the broker, with its topics empty.
    pub fn start(self) -> Rig {
        let disk = FaultFs::mount();
        let mut rig = Rig { larch: self.larch.log_dirs([disk.path()]).start(), disk };
        for topic in self.topics {
            rig.larch.connect().create_topic(topic, 1, &self.configs);
        }
        let both = [rig.sick_dir(), rig.well_dir()];
        rig.larch.reconfigure(|setup| setup.log_dirs(both));
        rig.larch.restart();
        rig.larch.connect().create_topic(WELL, 1, &[]);
        assert!(rig.well_dir().join("well-0").is_dir(), "the emptier directory takes the topic");
        rig
    }

    /// Starts the broker, with [`RECORDS`] in [`SICK`].
    pub fn filled(self) -> Rig {
        let rig = self.start();
        append(&rig.larch, SICK, 0..RECORDS);
        rig
    }
}

impl Rig {
    pub fn setup() -> Setup {
        Setup { larch: patient_broker(), topics: vec![SICK], configs: Vec::new() }
    }

    pub fn sick_dir(&self) -> PathBuf {
        self.disk.path()
    }

    pub fn well_dir(&self) -> PathBuf {
        self.larch.dir().join("healthy")
    }

    /// The segment of [`SICK`] that begins at `base`, as the broker names it.
    pub fn segment(&self, base: i64) -> PathBuf {
        self.sick_dir().join(format!("sick-0/{base:020}.log"))
    }

    /// Where in that segment the batch that holds `offset` lies.
    pub fn bytes_of_batch(&self, base: i64, offset: i64) -> Range<u64> {
        let mut bytes = 0..0;
        for header in headers_in(&fs::read(self.disk.backing(self.segment(base))).unwrap()) {
            bytes = bytes.end..bytes.end + header.batch_bytes as u64;
            if header.end_offset().to_wire() > offset {
                return bytes;
            }
        }
        panic!("the segment at {base} does not hold {offset}");
    }

    /// The sick directory's `larch_log_dir_<name>`.
    pub fn metric(&self, name: &str) -> u64 {
        self.larch.dir_metric(&self.sick_dir(), name)
    }

    pub fn state(&self) -> &'static str {
        self.larch.dir_state(&self.sick_dir())
    }

    #[track_caller]
    pub fn wait_state(&self, state: &str) {
        self.larch.wait_dir_state(&self.sick_dir(), state);
    }

    /// Waits for the sick directory to go offline, asserts that it did so once and for `cause`,
    /// and returns the reason in the one error line.
    #[track_caller]
    pub fn wait_offline(&self, cause: &str) -> String {
        self.wait_state("offline");
        let errors = self.larch.logged("ERROR");
        let [error] = &errors[..] else { panic!("not one error: {errors:?}") };
        let dir = self.sick_dir();
        let labels = [("dir", dir.to_str().unwrap()), ("cause", cause)];
        assert_eq!(
            self.larch.metric("larch_log_dir_failures_total", &labels),
            Some(1.0),
            "{error}"
        );
        assert_eq!((self.metric("failures_total"), self.metric("online")), (1, 0));
        assert_eq!(self.larch.dir_state(&self.well_dir()), "online");
        error.strip_prefix("the log directory is offline: ").expect(error).to_owned()
    }

    /// Waits until the sick directory has twice begun its upkeep, which asks for its free room. By
    /// then the health manager has judged what it had heard, and the marks have been saved.
    #[track_caller]
    pub fn wait_upkeep(&self) {
        let asked = || self.disk.count(&[Op::Space], "").calls;
        let before = asked();
        wait_until("the directory's upkeep", || {
            assert_ne!(self.state(), "offline");
            asked() >= before + 2
        });
    }

    /// Has other topics' syncs hang on every thread, so that the next one of `topic` is queued.
    /// Gives the fault, and the producers that wait.
    pub fn hold_every_sync(&self, topic: &str) -> (RuleId, Vec<Connection>) {
        // Saving this start's leader epoch would sync the log on another thread.
        let written =
            |path: &str| fs::metadata(self.disk.backing(path)).and_then(|it| it.modified()).ok();
        wait_until("its epoch", || written(&format!("{topic}-0/epochs")) > written("lock"));
        let hang = self.disk.inject(Fault::hang(&[Op::Sync], "b*-0/*.log"));
        let producers = Vec::from_iter(BUSY.split(' ').map(|busy| self.write(busy, 0)));
        wait_until("every thread to be held", || self.disk.held(hang) >= producers.len());
        (hang, producers)
    }

    /// Sends a batch too large for the journal, and waits until it is in its segment.
    pub fn write(&self, topic: &str, offset: i64) -> Connection {
        let written = || self.disk.count(&[Op::Write], &format!("{topic}-0/*.log")).bytes;
        let (mut connection, before) = (self.larch.connect(), written());
        send_batch(&mut connection, topic, batch_for(offset..offset + BATCH));
        wait_until("the write", || written() > before + 100_000);
        connection
    }

    /// Asserts that nothing so far takes a directory offline.
    #[track_caller]
    pub fn assert_stays_online(&self) {
        self.wait_upkeep();
        self.larch.assert_no_errors();
        assert_eq!([self.state(), self.larch.dir_state(&self.well_dir())], ["online"; 2]);
    }

    /// Brings the sick directory back with `dir online`.
    #[track_caller]
    pub fn bring_online(&self) {
        self.larch.dir_online(&self.sick_dir()).success();
        assert_eq!(self.state(), "online");
    }

    /// Starts the broker again with this `io_timeout`.
    pub fn set_io_timeout(&mut self, limit: Duration) {
        let limit = format!("{}ms", limit.as_millis());
        self.larch.reconfigure(|setup| setup.env("LARCH_HEALTH__IO_TIMEOUT", &limit));
        self.larch.restart();
    }

    /// Cuts the sick disk's power, kills the broker, and starts both again.
    pub fn cut_power_and_restart(&mut self) {
        self.disk.cut_power();
        self.larch.kill();
        self.disk.clear_all();
        self.larch.restart();
    }

    /// Runs `work`. Before, during and after it, [`WELL`] is written to and read on both listeners,
    /// and no request may fail.
    pub fn while_the_other_serves<T>(&self, work: impl FnOnce() -> T) -> T {
        let (larch, mut connection) = (&self.larch, self.larch.connect());
        let mut next = connection.offsets(WELL, 0).end;
        let mut round_trip = move || {
            assert_eq!(connection.produce(WELL, 0, batch_for(next..next + 1)), Ok(next));
            let transport = Transport::BOTH[next as usize % 2];
            assert_eq!(fetch(larch, transport, WELL, next), Ok(next..next + 1));
            next += 1;
        };
        round_trip();
        thread::scope(|scope| {
            let (_working, done) = mpsc::channel::<()>();
            scope.spawn(move || {
                while done.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout)
                {
                    round_trip();
                }
                round_trip();
            });
            work()
        })
    }
}
