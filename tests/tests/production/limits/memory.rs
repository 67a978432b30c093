//! Careless clients cost a broker no more than twice `limits.buffer_memory`, and stop nobody else.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use larch_protocol::compression::Codec;
use larch_protocol::versions::Api;
use larch_protocol::wire::{ApiVersionsRequest, FetchRequest};
use larch_protocol::{ErrorCode, now_ms};
use larch_tests::raw::{self, Connection, Record, batch, batch_of, records_in, request};
use larch_tests::{Broker, Larch, Transport, wait_until};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::careless::{DECOMPRESSED_BYTES, MIB, REQUEST_BYTES, begin_frame, bomb, connect};

/// Twice the default of `limits.buffer_memory`.
const CAP_BYTES: usize = 512 * MIB;
const PARTITIONS: i32 = 300;
const RECORD_BYTES: usize = 30_000;

pub fn buffer_bytes(larch: &Larch) -> usize {
    larch.metric("larch_buffer_bytes", &[]).unwrap() as usize
}

/// A size from the broker's `/proc/PID/status`.
pub fn status_bytes(larch: &Larch, name: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", larch.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// The cap is `RLIMIT_DATA`. It counts all that the broker has allocated, touched or not, and its
/// threads' stacks, and an allocation past it aborts the process.
#[test]
fn a_broker_under_a_memory_cap_serves_a_good_client_among_careless_ones() {
    let (_, descriptors) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, descriptors, descriptors).unwrap();
    let mut broker = Larch::builder()
        .wrapper(["prlimit", &format!("--data={CAP_BYTES}")])
        .env("TOKIO_WORKER_THREADS", "2")
        .toml(r#"storage.durability = "page-cache""#)
        .toml(r#"limits.handshake_timeout = "10m""#)
        .start();
    let (larch, rounds) = (&broker, &AtomicUsize::new(0));
    fill_topics(larch);
    let bombs = Codec::ALL[1..].iter().map(|&codec| (codec, bomb(codec))).collect::<Vec<_>>();
    let (_idle, mut idle_over_tls) = open_idle_connections(larch);

    let longest_round = thread::scope(|scope| {
        // Dropping the senders ends the threads, even if this one fails.
        let [(going, until), (trickling, as_long)] = [(); 2].map(|()| mpsc::channel());
        let good = scope.spawn(move || produce_and_consume(larch, rounds, until));
        let good_client_goes_on = || {
            let before = rounds.load(SeqCst);
            wait_until("the good client to go on", || rounds.load(SeqCst) >= before + 2);
        };

        let slow = begin_slow_frames(larch);
        scope.spawn(move || trickle(slow, as_long));
        good_client_goes_on();

        let stalled = thread::scope(|scope| {
            for (n, (codec, bomb)) in bombs.iter().enumerate() {
                scope.spawn(move || {
                    let refused = connect(larch, n).produce("bombs", 0, bomb.clone());
                    assert_eq!(refused, Err(ErrorCode::MESSAGE_TOO_LARGE), "{codec}");
                });
            }
            search_a_large_batch(larch, scope);
            scope.spawn(|| claim_two_gibibytes(larch));
            stop_reading(larch)
        });
        good_client_goes_on();
        drop((going, trickling, stalled));
        good.join().unwrap()
    });

    for connection in idle_over_tls.iter_mut().step_by(50) {
        assert_eq!(connection.call(&ApiVersionsRequest::default(), 0).error_code, 0);
    }
    wait_until("the budget to be free again", || buffer_bytes(larch) == 0);
    assert!(larch.metric("larch_connections", &[]).unwrap() >= 5000.0);
    let peak_bytes = status_bytes(larch, "VmHWM");
    println!("peak: {} MiB resident; longest round: {longest_round:?}", peak_bytes / MIB);
    assert!(peak_bytes < CAP_BYTES, "{peak_bytes}");
    assert!(broker.is_running());
}

fn fill_topics(larch: &Larch) {
    let mut client = larch.connect();
    client.create_topic("good", 1, &[("larch.durability", "fsync")]);
    client.create_topic("bombs", 1, &[("max.message.bytes", "8000000")]);
    let large = batch_of(&[Record::new(vec![0; DECOMPRESSED_BYTES - MIB])], Codec::Zstd, None);
    client.produce("bombs", 0, large).unwrap();

    client.create_topic("full", PARTITIONS, &[]);
    let records = batch([[0; RECORD_BYTES]]);
    let everywhere = request::produce("full", (0..PARTITIONS).map(|at| (at, records.clone())));
    let reply = client.call(&everywhere, 11);
    assert!(reply.responses[0].partition_responses.iter().all(|it| it.error_code == 0));
}

/// 4,500 on plaintext and 500 on TLS. Each has been used, so any buffer that it keeps is there.
fn open_idle_connections(larch: &Larch) -> (Vec<TcpStream>, Vec<Connection>) {
    let hello = raw::encode(1, &ApiVersionsRequest::default(), 0);
    let open = |transport| {
        let mut connection = larch.connect_over(transport);
        connection.write_all(&hello).unwrap();
        connection.read_frame().unwrap();
        connection
    };
    let before = status_bytes(larch, "VmRSS");
    let plain = (0..4500).map(|_| open(Transport::Plain).socket().try_clone().unwrap()).collect();
    let between = status_bytes(larch, "VmRSS");
    let tls = (0..500).map(|_| open(Transport::Tls)).collect();
    let [each_plain, each_tls] = [
        between.saturating_sub(before) / 4500,
        status_bytes(larch, "VmRSS").saturating_sub(between) / 500,
    ];
    println!("an idle connection: {each_plain} bytes, and {each_tls} on TLS");
    (plain, tls)
}

/// Returns its longest round. It never retries or reconnects.
fn produce_and_consume(larch: &Larch, rounds: &AtomicUsize, until: Receiver<()>) -> Duration {
    let (mut connections, mut longest) = ([0, 1].map(|n| connect(larch, n)), Duration::ZERO);
    while until.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
        let (value, began) = (format!("{:9999}", rounds.load(SeqCst)), Instant::now());
        let offset = connections[0].produce("good", 0, batch([&value])).unwrap();
        let read = records_in(&connections[1].fetch("good", 0, offset).records.unwrap());
        assert_eq!(read[0].1.value, Some(value.into_bytes()));
        connections.reverse();
        longest = longest.max(began.elapsed());
        rounds.fetch_add(1, SeqCst);
    }
    longest
}

/// Two of the largest frames, all but finished, and a hundred of all sizes that have only begun.
fn begin_slow_frames(larch: &Larch) -> Vec<Connection> {
    let begun = [
        (Api::Produce, REQUEST_BYTES, 0),
        (Api::Produce, MIB, 0),
        (Api::Produce, 1000, 0),
        (Api::Metadata, 8 * MIB, 0),
        (Api::Fetch, 20_000, 0),
    ];
    let begin = |(n, (api, length, body_bytes))| {
        let mut connection = connect(larch, n);
        begin_frame(&mut connection, api, length, body_bytes);
        connection
    };
    let nearly_whole = |n| {
        let connection = begin((n, (Api::Produce, REQUEST_BYTES, REQUEST_BYTES - 1000)));
        assert!(buffer_bytes(larch) > REQUEST_BYTES);
        connection
    };
    let mut slow = Vec::from([0, 1].map(nearly_whole));
    slow.extend(begun.repeat(20).into_iter().enumerate().map(begin));
    slow
}

/// Sends a byte a second on each connection that the broker has not closed.
fn trickle(mut connections: Vec<Connection>, until: Receiver<()>) {
    while until.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
        connections.retain_mut(|it| it.write_all(&[0]).and_then(|()| it.flush()).is_ok());
    }
}

/// A search by time decompresses what is stored, on any of eight threads.
fn search_a_large_batch<'a>(larch: &'a Larch, scope: &'a Scope<'a, '_>) {
    let a_day_ago = now_ms() - 86_400_000;
    for n in 0..8 {
        scope
            .spawn(move || assert_eq!(connect(larch, n).list_offset("bombs", 0, a_day_ago), Ok(0)));
    }
}

fn claim_two_gibibytes(larch: &Larch) {
    for n in 0..20 {
        let mut connection = connect(larch, n);
        begin_frame(&mut connection, Api::Produce, i32::MAX as usize, 0);
        assert_eq!(connection.wait_closed(), b"");
    }
}

/// 200 consumers ask for 9 MB each, and read four bytes of it.
fn stop_reading(larch: &Larch) -> Vec<Connection> {
    let mut fetch = request::fetch("full", (0..PARTITIONS).map(|at| (at, 0)));
    fetch.max_bytes = i32::MAX;
    let fetch = raw::encode(1, &fetch, 12);
    let mut consumers: Vec<_> = (0..200).map(|n| connect(larch, n)).collect();
    for consumer in &mut consumers {
        consumer.write_all(&fetch).and_then(|()| consumer.flush()).unwrap();
    }
    for consumer in &mut consumers {
        let mut length = [0; 4];
        consumer.read_exact(&mut length).unwrap();
        assert!(u32::from_be_bytes(length) as usize > PARTITIONS as usize * RECORD_BYTES);
    }
    consumers
}

#[test]
fn a_frame_costs_what_has_arrived_and_not_what_it_claims() {
    let larch = Larch::start();
    let mut senders: Vec<_> = (0..10).map(|n| connect(&larch, n)).collect();
    for sender in &mut senders {
        begin_frame(sender, Api::Produce, REQUEST_BYTES, 50_000);
    }
    wait_until("what has arrived to be paid for", || buffer_bytes(&larch) >= 500_000);
    assert!(buffer_bytes(&larch) <= 1_001_000);
}

#[test]
fn a_slow_sender_and_a_long_fetch_give_up_their_memory_to_a_producer() {
    let larch = Larch::builder().toml(r#"limits.buffer_memory = "2MiB""#).start();
    let [mut producer, mut sender, mut consumer] = [0, 1, 2].map(|n| connect(&larch, n));
    producer.create_topic("t", 1, &[]);

    let mut fetch = request::fetch("t", [(0, 0)].repeat(1400));
    (fetch.min_bytes, fetch.max_wait_ms) = (i32::MAX, i32::MAX);
    consumer.send(&fetch, 12);
    wait_until("the fetch to wait", || larch.metric("larch_waiting_fetches", &[]) == Some(1.0));
    producer.create_topic("u", 1, &[]);
    producer.produce("u", 0, batch([vec![0; 1_000_000]])).unwrap();
    assert_eq!(consumer.receive::<FetchRequest>().responses[0].partitions.len(), 1400);

    begin_frame(&mut sender, Api::Produce, MIB, MIB - 1000);
    wait_until("the frame to hold half of the budget", || buffer_bytes(&larch) >= MIB);
    let (_trickling, until) = mpsc::channel();
    thread::spawn(move || trickle(vec![sender], until));
    producer.produce("u", 0, batch([vec![0; 1_000_000]])).unwrap();
    wait_until("the sender to be named", || larch.has_logged(&["comes too slowly"]));
}
