//! A Kafka Streams word count with `exactly_once_v2`, its steady input, and a reader of its counts.
//!
//! The application has no cache, so it writes every count. Exactly once then means that each word's
//! committed counts go 1, 2, 3 and so on, up to the number of times that the word was written.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use larch_tests::tools::{client, kcat};
use larch_tests::{Broker, Process, Run, Transport, java_peer};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::jvm::Jvm;

const LINES: &str = "lines";
const COUNTS: &str = "counts";
const PARTITIONS: i32 = 3;
const VOCABULARY: u32 = 100;
const WORDS_PER_LINE: u64 = 5;
const LINE_INTERVAL: Duration = Duration::from_millis(20);

/// How often each word has occurred.
type Tally = BTreeMap<String, u64>;

pub struct WordCount {
    app: Jvm,
    feed: Feed,
    /// Follows the committed counts from the start.
    reader: Process,
    dir: TempDir,
}

impl WordCount {
    /// Starts everything, and waits for the first committed counts.
    pub fn start(broker: &dyn Broker) -> WordCount {
        [LINES, COUNTS].iter().for_each(|topic| broker.create_topic(topic, PARTITIONS, &[]));
        let (dir, brokers) = (TempDir::new().unwrap(), broker.bootstrap(Transport::Plain));
        let properties = format!(
            "application.id=word-count
bootstrap.servers={brokers}
processing.guarantee=exactly_once_v2
state.dir={}/state
statestore.cache.max.bytes=0
commit.interval.ms=500
repartition.purge.interval.ms=2000
consumer.session.timeout.ms=10000",
            dir.path().display()
        );
        fs::write(dir.path().join("streams.properties"), properties).unwrap();
        let reader = Process::spawn(&mut read_counts(broker, "read_committed"));
        let mut it = WordCount { app: launch(&dir), feed: Feed::start(&brokers), reader, dir };
        it.catch_up();
        it
    }

    /// The words that have been written, and those of them whose counts have been read.
    pub fn progress(&self) -> (u64, u64) {
        let counted = self.reader.stdout().iter().filter(|&&byte| byte == b'\n').count();
        (self.feed.words.load(Ordering::Relaxed), counted as u64)
    }

    /// Waits until more words are counted than have been written by now.
    #[track_caller]
    pub fn catch_up(&mut self) {
        let (written, _) = self.progress();
        let reader = &self.reader;
        self.app.wait_for("the count to catch up", || {
            let counted: u64 = exact(&reader.stdout()).unwrap().values().sum();
            (counted > written).then_some(()).ok_or(format!("{counted} of {written} words"))
        });
    }

    /// Kills the application and starts it again, until that has left counts that were aborted.
    pub fn crash_inside_a_transaction(&mut self, broker: &dyn Broker) {
        // It follows the topic, since under steady input kcat may never find the end of it.
        let all = Process::spawn(&mut read_counts(broker, "read_uncommitted"));
        for _ in 0..5 {
            // The start of the next transaction, which then has most of its time before it.
            let (written, _) = self.progress();
            self.catch_up();
            let reader = &self.reader;
            self.app.wait_for("an open transaction", || {
                let (sent, committed) = (all.stdout().len(), reader.stdout().len());
                (sent > committed).then_some(()).ok_or(format!("none after {written} words"))
            });
            self.app.end(Signal::SIGKILL);
            self.app = launch(&self.dir);
            self.catch_up();
            if exact(&all.stdout()).is_err() {
                return;
            }
        }
        panic!("no crash left an aborted count");
    }

    /// Ends the input, and asserts that the counts are exact, as they were read all along and as a
    /// new reader finds them.
    pub fn finish(self, broker: &dyn Broker) {
        let WordCount { mut app, feed, reader, dir: _dir } = self;
        let mut expected = feed.stop();
        // These go every way through the topology, behind whatever might still be repeated.
        let mut last_words = Vec::new();
        for partition in 0..PARTITIONS {
            let line = Vec::from_iter((0..VOCABULARY).map(|word| format!("end{partition}-{word}")));
            let to = format!("-t {LINES} -p {partition}");
            let mut producer = client("larch-producer", &broker.bootstrap(Transport::Plain), &to);
            producer.run_with(line.join(" ")).success();
            last_words.extend(line);
        }
        let followed = app.wait_for("the last words", || {
            let tally = exact(&reader.stdout()).unwrap();
            let missing = last_words.iter().find(|word| !tally.contains_key(*word));
            missing.map_or(Ok(tally), |word| Err(format!("{word} is missing")))
        });
        expected.extend(last_words.into_iter().map(|word| (word, 1)));
        assert_eq!(followed, expected);

        let read = |isolation| read_counts(broker, isolation).arg("-e").run().success();
        assert_eq!(exact(&read("read_committed").stdout), Ok(expected.clone()));
        let words = expected.values().sum::<u64>() as usize;
        let aborted = read("read_uncommitted").text().lines().count() - words;
        println!("{words} words were counted exactly, beside {aborted} aborted counts");
    }
}

fn launch(dir: &TempDir) -> Jvm {
    let mut java = java_peer("streams", "WordCount");
    // RocksDB unpacks its library there, and a killed JVM leaves it behind.
    java.env("ROCKSDB_SHAREDLIB_DIR", dir.path());
    Jvm::start("Streams", java.arg(dir.path().join("streams.properties")).args([LINES, COUNTS]))
}

/// Prints `WORD=COUNT` for each record, and outlasts brokers that are all away.
fn read_counts(broker: &dyn Broker, isolation: &str) -> std::process::Command {
    let flags = format!("-C -t {COUNTS} -o beginning -q -u -E -K = -X isolation.level={isolation}");
    kcat(broker, Transport::Plain, &flags)
}

/// The last counts, unless a word's count ever does anything but rise by one.
fn exact(printed: &[u8]) -> Result<Tally, String> {
    let mut tally = Tally::new();
    let lines = str::from_utf8(printed).unwrap().split_inclusive('\n');
    for line in lines.filter_map(|line| line.strip_suffix('\n')) {
        let (word, count) = line.split_once('=').expect(line);
        let last = tally.entry(word.into()).or_default();
        if count.parse() != Ok(*last + 1) {
            return Err(format!("the count of {word} goes from {last} to {count}"));
        }
        *last += 1;
    }
    Ok(tally)
}

/// An idempotent producer that is given lines at a steady pace.
struct Feed {
    producer: Process,
    words: Arc<AtomicU64>,
    running: mpsc::Sender<()>,
    writer: JoinHandle<Tally>,
}

impl Feed {
    fn start(brokers: &str) -> Feed {
        let mut command = client("larch-producer", brokers, &format!("-t {LINES} -K :"));
        let mut producer = Process::spawn_with(&mut command, Stdio::piped());
        let (mut input, words) = (producer.take_stdin(), Arc::new(AtomicU64::new(0)));
        let ((running, stopped), written) = (mpsc::channel(), words.clone());
        let writer = thread::spawn(move || {
            let (mut tally, mut dice) = (Tally::new(), fastrand::Rng::with_seed(1));
            while stopped.recv_timeout(LINE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let word = |_| format!("word{}", dice.u32(..VOCABULARY));
                let line = Vec::from_iter((0..WORDS_PER_LINE).map(word));
                let key = written.fetch_add(WORDS_PER_LINE, Ordering::Relaxed);
                writeln!(input, "{key}:{}", line.join(" ")).expect("the producer takes lines");
                line.into_iter().for_each(|word| *tally.entry(word).or_default() += 1);
            }
            tally
        });
        Feed { producer, words, running, writer }
    }

    /// Returns what it has written, all of which was acknowledged.
    fn stop(mut self) -> Tally {
        drop(self.running);
        self.producer.wait().success();
        self.writer.join().unwrap()
    }
}
