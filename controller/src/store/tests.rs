use std::cell::Cell;
use std::path::Path;
use std::sync::Once;

use larch_storage::Op;
use larch_storage::disk::sim::SimDisk;
use tracing_subscriber::fmt::writer::MakeWriterExt;

use super::format::*;
use super::*;

const ROOT: &str = "/data/meta";

async fn open(disk: &SimDisk) -> Result<Store, ControllerError> {
    let disk = Arc::new(disk.clone());
    let mut store = Store::open(disk, ROOT.into(), NodeId(1), Vec::new(), false).await?;
    if store.identity.cluster == NO_CLUSTER {
        store.enter(ClusterId([1; 16]), Log::default()).await?;
    }
    Ok(store)
}

thread_local! {
    static WARNINGS: Cell<usize> = const { Cell::new(0) };
}

/// Recovers on this thread, and counts the warnings.
fn recover(disk: &SimDisk) -> Result<(Recovered, usize), ControllerError> {
    static COUNTING: Once = Once::new();
    COUNTING.call_once(|| {
        let count = || {
            WARNINGS.set(WARNINGS.get() + 1);
            io::sink()
        };
        let warnings = count.with_min_level(tracing::Level::WARN);
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(warnings).init();
    });
    WARNINGS.set(0);
    let folder = Folder { disk: Arc::new(disk.clone()), root: ROOT.into() };
    let _lock = recover::claim(&folder, NodeId(1), &[], false)?;
    Ok((recover::recover(&folder, NodeId(1))?.0, WARNINGS.get()))
}

fn file(name: &str) -> PathBuf {
    Path::new(ROOT).join(name)
}

fn id(term: u64, index: u64) -> EntryId {
    EntryId { term, leader: 1, index }
}

enum Step {
    Write(Change),
    Snapshot(EntryId),
    Restart,
}

fn vote(term: u64) -> Step {
    Step::Write(Change::Vote(Vote { term, node: 1, granted: false }))
}

fn append(term: u64, indexes: std::ops::Range<u64>) -> Step {
    let entry = |index| Entry { id: id(term, index), payload: Payload::Blank };
    Step::Write(Change::Append(indexes.map(entry).collect()))
}

fn workload() -> Vec<Step> {
    vec![
        vote(1),
        append(1, 0..30),
        Step::Snapshot(id(1, 9)),
        Step::Write(Change::Purge(id(1, 9))),
        vote(2),
        Step::Write(Change::Truncate(20)),
        Step::Restart,
        append(2, 20..25),
        Step::Snapshot(id(2, 21)),
        Step::Write(Change::Purge(id(2, 21))),
        append(2, 25..60),
        vote(3),
    ]
}

/// What a workload was told is durable, and what it had asked for when it ended.
#[derive(Default)]
struct Told {
    acknowledged: Log,
    attempted: Log,
    snapshot: Option<EntryId>,
    finished: bool,
}

async fn run(disk: &SimDisk, steps: Vec<Step>) -> Told {
    let mut told = Told::default();
    let Ok(mut store) = open(disk).await else { return told };
    told.finished = true;
    for step in steps {
        told.finished = match step {
            Step::Write(change) => {
                told.attempted.apply(&change);
                store.write(change).await.is_ok()
            }
            Step::Snapshot(last) => {
                let snapshot = Snapshot { last: Some(last), ..Snapshot::default() };
                let stored = store.write_snapshot(&snapshot).await;
                stored.map(|()| told.snapshot = Some(last)).is_ok()
            }
            Step::Restart => {
                store.close().await;
                open(disk).await.map(|reopened| store = reopened).is_ok()
            }
        };
        if !told.finished {
            break;
        }
        told.acknowledged = told.attempted.clone();
    }
    store.close().await;
    told
}

async fn filled() -> (SimDisk, Told) {
    let disk = SimDisk::new(0);
    let told = run(&disk, workload()).await;
    assert!(told.finished);
    (disk, told)
}

#[tokio::test]
async fn a_crash_at_any_operation_loses_nothing_that_was_acknowledged() {
    let operations = filled().await.0.operations();
    for (n, round) in (0..operations).flat_map(|n| (0..6).map(move |round| (n, round))) {
        let disk = SimDisk::new(n * 6 + round);
        match round % 2 {
            0 => disk.fail_operation(n, libc::EIO),
            _ => disk.fail_from(n, libc::EIO),
        }
        let told = run(&disk, workload()).await;
        assert!(disk.faults_fired() > 0);
        if round < 2 {
            disk.kill()
        } else {
            disk.power_cut()
        }

        let context = format!("operation {n}, round {round}");
        let (first, _) = recover(&disk).expect(&context);
        assert!([told.acknowledged, told.attempted].contains(&first.log), "{context}");
        let snapshot = first.snapshot.as_ref().and_then(|it| it.last);
        assert!(snapshot >= told.snapshot && snapshot >= first.log.purged, "{context}");

        // What a recovery has shown, Raft acts on, so it must outlast the next power cut.
        disk.power_cut();
        let (second, _) = recover(&disk).expect(&context);
        assert_eq!((first.identity, first.log), (second.identity, second.log), "{context}");
        assert_eq!(first.snapshot, second.snapshot, "{context}");
    }
}

#[tokio::test]
async fn a_passing_lack_of_room_or_descriptors_at_any_operation_is_ridden_out() {
    let (disk, expected) = filled().await;
    let survive = |n, errno| async move {
        let disk = SimDisk::new(n);
        disk.fail_operation(n, errno);
        let told = run(&disk, workload()).await;
        assert!(told.finished && disk.faults_fired() == 1, "operation {n}, errno {errno}");
        disk.power_cut();
        recover(&disk).unwrap().0.log
    };
    for errno in [libc::ENOSPC, libc::EMFILE] {
        let runs = (0..disk.operations()).map(|n| survive(n, errno));
        for log in futures_util::future::join_all(runs).await {
            assert_eq!(log, expected.acknowledged);
        }
    }
}

#[tokio::test]
async fn short_reads_and_writes_change_nothing() {
    let disk = SimDisk::new(7);
    disk.set_short_io(true);
    let told = run(&disk, workload()).await;
    assert!(told.finished);
    assert_eq!(recover(&disk).unwrap().0.log, told.acknowledged);
}

/// The file deleted, emptied, cut at many places, and with one bit flipped at many places.
fn damaged_forms(bytes: &[u8]) -> Vec<Option<Vec<u8>>> {
    let flipped = |at: usize| {
        let mut bytes = bytes.to_vec();
        bytes[at] ^= 1 << (at % 8);
        bytes
    };
    let places = (0..bytes.len()).step_by(3).chain([bytes.len() - 1]);
    places.flat_map(|at| [Some(bytes[..at].to_vec()), Some(flipped(at))]).chain([None]).collect()
}

fn put(disk: &SimDisk, name: &str, form: &Option<Vec<u8>>) {
    match form {
        Some(bytes) => disk.overwrite(file(name), bytes),
        None => disk.erase(file(name)),
    }
}

/// A disk with the same files, but for the ballast.
fn copy_of(disk: &SimDisk) -> SimDisk {
    let copy = SimDisk::new(0);
    for path in disk.files(ROOT).iter().filter(|path| !path.ends_with("ballast")) {
        copy.overwrite(path, &disk.contents(path).unwrap());
    }
    copy
}

#[tokio::test]
async fn any_one_damaged_file_is_mended_with_one_warning() {
    let (whole, told) = filled().await;
    let small = ["identity.0", "identity.1", "mark.0", "mark.1"];
    for name in LOG_NAMES.iter().chain(&SNAPSHOT_NAMES).chain(&small) {
        for form in damaged_forms(&whole.contents(file(name)).unwrap()) {
            let disk = copy_of(&whole);
            put(&disk, name, &form);
            for expected_warnings in [1, 0] {
                let (recovered, warnings) = recover(&disk).unwrap();
                assert_eq!(recovered.log, told.acknowledged, "{name}: {form:?}");
                assert_eq!(recovered.snapshot.unwrap().last, told.snapshot, "{name}: {form:?}");
                assert_eq!(warnings, expected_warnings, "{name}: {form:?}");
                disk.power_cut();
            }
        }
    }
}

#[tokio::test]
async fn an_older_or_unreadable_copy_is_mended_too() {
    let older = SimDisk::new(0);
    run(&older, workload().into_iter().take(5).collect()).await;
    let (whole, told) = filled().await;
    for name in LOG_NAMES.into_iter().chain(SNAPSHOT_NAMES) {
        let (stale, unreadable) = (copy_of(&whole), copy_of(&whole));
        put(&stale, name, &older.contents(file(name)));
        unreadable.fail_when(move |op, path, _| {
            (op == Op::Read && path == file(name)).then_some(libc::EIO)
        });
        for disk in [stale, unreadable] {
            let (recovered, warnings) = recover(&disk).unwrap();
            assert_eq!((&recovered.log, warnings), (&told.acknowledged, 1), "{name}");
            assert_eq!(recovered.snapshot.unwrap().last, told.snapshot, "{name}");
        }
    }
}

#[tokio::test]
async fn damage_in_both_copies_stops_the_start_and_changes_nothing() {
    let (whole, _) = filled().await;
    for names in [LOG_NAMES, SNAPSHOT_NAMES, ["identity.0", "identity.1"]] {
        for form in damaged_forms(&whole.contents(file(names[0])).unwrap()) {
            let disk = copy_of(&whole);
            names.iter().for_each(|name| put(&disk, name, &form));
            let contents = || Vec::from_iter(disk.files(ROOT).iter().map(|it| disk.contents(it)));
            let before = contents();
            let error = recover(&disk).err().expect("damage went unnoticed").to_string();
            assert!(
                error.starts_with("/data/meta is damaged") && error.contains("backup"),
                "{error}"
            );
            assert_eq!(contents(), before);
        }
    }
}

#[tokio::test]
async fn a_damaged_node_with_peers_never_keeps_its_identity_without_its_log_whenever_power_fails() {
    let (whole, _) = filled().await;
    let before = Identity::read(&whole, ROOT.as_ref()).unwrap().unwrap();
    for names in [LOG_NAMES, SNAPSHOT_NAMES] {
        for ahead in 0.. {
            let disk = copy_of(&whole);
            names.iter().for_each(|name| disk.overwrite(file(name), b"rot"));
            let folder = Folder { disk: Arc::new(disk.clone()), root: ROOT.into() };
            let start = || recover::recover_or_start_over(&folder, NodeId(1)).map(|it| it.0);
            disk.fail_from(disk.operations() + ahead, libc::EIO);
            let was_struck = start().is_err();
            disk.power_cut();
            disk.clear_faults();
            let Recovered { identity, log, snapshot } = start().unwrap();
            assert!(identity.cluster == NO_CLUSTER && identity.dir != before.dir, "{ahead}");
            assert_eq!((log, snapshot), (Log::default(), None), "{ahead}");
            let kept = disk.contents(file(&format!("damaged/{}", names[0])));
            assert_eq!(kept.as_deref(), Some(&b"rot"[..]), "{ahead}");
            if !was_struck {
                assert!(ahead > 20, "only {ahead} operations were tried");
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_torn_tail_is_not_damage_and_rot_is_even_without_a_mark() {
    let (whole, told) = filled().await;
    let log = whole.contents(file(LOG_NAMES[0])).unwrap();
    let position = LogFile::parse(&log).unwrap().end().next();
    let record = larch_storage::files::encode(&Record { position, changes: Vec::new() });
    let torn = [&log[..], &record[..record.len() - 1]].concat();
    let mut rotten = log.clone();
    rotten[log.len() - 60] ^= 1;
    let with = |log: &[u8], marks: bool| {
        let disk = copy_of(&whole);
        LOG_NAMES.iter().for_each(|name| disk.overwrite(file(name), log));
        if !marks {
            ["mark.0", "mark.1"].iter().for_each(|name| disk.erase(file(name)));
        }
        recover(&disk).ok().map(|(recovered, warnings)| (recovered.log, warnings))
    };
    assert_eq!(with(&torn, true), Some((told.acknowledged.clone(), 0)));
    assert_eq!(with(&torn, false), Some((told.acknowledged, 1)));
    assert_eq!(with(&rotten, false), None);
}

#[tokio::test]
async fn a_record_of_a_newer_release_is_neither_cut_nor_mended() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Newer;
    impl larch_storage::files::Format for Newer {
        const KIND: [u8; 4] = *b"RREC";
        const VERSION: u16 = 2;
    }
    let (disk, _) = filled().await;
    let path = file(LOG_NAMES[1]);
    let log = [disk.contents(&path).unwrap(), larch_storage::files::encode(&Newer)].concat();
    disk.overwrite(&path, &log);
    let error = recover(&disk).err().unwrap();
    assert!(matches!(error, ControllerError::Storage(StorageError::TooNew { found: 2, .. })));
}

#[tokio::test]
async fn a_commit_takes_three_syncs() {
    let disk = SimDisk::new(0);
    let store = open(&disk).await.unwrap();
    let synced = Arc::new(Mutex::new(Vec::new()));
    let seen = synced.clone();
    disk.fail_when(move |op, path, _| {
        seen.lock().extend((op == Op::Sync).then(|| path.with_extension("")));
        None
    });
    store.write(Change::Truncate(0)).await.unwrap();
    assert_eq!(*synced.lock(), ["raft-log", "raft-log", "mark"].map(file));
}

#[tokio::test]
async fn a_snapshot_that_does_not_fit_holds_up_neither_the_log_nor_a_start() {
    let disk = SimDisk::new(0);
    let store = open(&disk).await.unwrap();
    let draft = file("snapshot.1.tmp");
    disk.fail_when(move |op, path, _| (op == Op::Write && path == draft).then_some(libc::ENOSPC));
    let snapshot = Snapshot { last: Some(id(1, 0)), ..Snapshot::default() };
    tokio::select! {
        biased;
        _ = store.write_snapshot(&snapshot) => panic!("it was stored only once"),
        () = async {
            while disk.faults_fired() == 0 {
                store.write(Change::Truncate(0)).await.unwrap();
            }
            store.write(Change::Truncate(0)).await.unwrap();
        } => {}
    }
    store.close().await;
    let (recovered, warnings) = recover(&disk).unwrap();
    assert_eq!((recovered.snapshot, warnings), (None, 0));
}
