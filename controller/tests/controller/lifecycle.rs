//! A running controller: starts, restarts, crashes and a full volume.

use std::path::{Path, PathBuf};

use futures_util::FutureExt;
use futures_util::future::join_all;
use larch_storage::disk::sim::SimDisk;
use larch_storage::disk::{Disk, RealDisk};
use larch_storage::files::Identity;
use larch_storage::{Op, StorageError};

use crate::*;

fn options(disk: &SimDisk) -> Options {
    Options::new(Arc::new(disk.clone()), "/meta", NodeId(1))
}

async fn register(controller: &Controller) -> Result<Sender, Rejection> {
    let cluster = controller.image().cluster_id();
    controller.propose(RegisterBroker { cluster, ..registration(1, &[10]) }, PATIENCE).await
}

async fn started(options: Options) -> Controller {
    let controller = Controller::start(options).await.unwrap();
    register(&controller).await.unwrap();
    controller
}

async fn create(controller: &Controller, name: &str) -> Result<Arc<Topic>, Rejection> {
    controller.propose(creation([topic(name, 2, 1)]), PATIENCE).await?.remove(0)
}

fn dumped(disk: &SimDisk, name: &str) -> serde_json::Value {
    dump(&disk.contents(Path::new("/meta").join(name)).unwrap()).unwrap().unwrap()
}

fn used_bytes(disk: &SimDisk) -> u64 {
    let space = disk.space(Path::new("/")).unwrap();
    space.total_bytes - space.free_bytes
}

#[tokio::test(flavor = "multi_thread")]
async fn on_real_files_a_restart_has_the_same_image_and_a_second_process_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options::new(Arc::new(RealDisk), folder.path().join("new/meta"), NodeId(1));
    let controller = started(options.clone().snapshot_entries(4)).await;
    for n in 0..10 {
        create(&controller, &format!("t{n}")).await.unwrap();
    }
    let second = Controller::start(options.clone()).await.unwrap_err();
    assert!(matches!(second, ControllerError::Storage(StorageError::Locked { .. })), "{second}");
    controller.shutdown().await;
    assert_eq!(code(&create(&controller, "late").await), ErrorCode::NOT_CONTROLLER);
    assert!(controller.failed().now_or_never().is_none());

    let again = Controller::start(options).await.unwrap();
    assert_eq!((again.image(), again.identity()), (controller.image(), controller.identity()));
    again.shutdown().await;
}

#[tokio::test]
async fn a_change_is_visible_when_it_returns_and_a_dry_run_is_not() {
    let controller = started(options(&SimDisk::new(0))).await;
    let images = controller.subscribe();
    assert!(controller.dry_run(creation([topic("t", 1, 1)])).unwrap()[0].is_ok());
    assert!(!images.has_changed().unwrap());
    let racing = join_all((0..5).map(|_| create(&controller, "t"))).await;
    let codes: Vec<_> = racing.iter().map(code).collect();
    assert_eq!(codes[1..], [ErrorCode::TOPIC_ALREADY_EXISTS; 4]);
    assert_eq!(controller.image().topic_named("t"), Some(racing[0].as_ref().unwrap()));
    assert!(images.has_changed().unwrap());
}

#[tokio::test]
async fn snapshots_purge_the_log_by_count_and_by_size() {
    let purged =
        |disk: &SimDisk| !dumped(disk, "raft-log.1")["checkpoint"]["log"]["purged"].is_null();
    let (counted, sized) = (SimDisk::new(0), SimDisk::new(0));
    let controller = started(options(&counted).snapshot_entries(5)).await;
    for n in 0..7 {
        create(&controller, &format!("t{n}")).await.unwrap();
    }
    until(|| purged(&counted)).await;
    assert_eq!(dumped(&counted, "snapshot.0")["snapshot"]["image"]["brokers"][0]["id"], 1);
    assert_eq!(dumped(&counted, "mark.0")["kind"], "raft-mark");
    assert!(dump(b"not ours").is_none());
    controller.shutdown().await;
    counted.power_cut();
    assert_eq!(Controller::start(options(&counted)).await.unwrap().image(), controller.image());

    let controller = Controller::start(options(&sized)).await.unwrap();
    let sender = register(&controller).await.unwrap();
    let topics = vec![TopicId([1; 16]); 70_000];
    controller.propose(ConfirmDeleted { sender, topics }, PATIENCE).await.unwrap();
    until(|| purged(&sized)).await;
}

#[tokio::test]
async fn a_directory_of_another_cluster_or_node_is_refused_with_nothing_written() {
    let disk = SimDisk::new(0);
    let found = |cluster, node| {
        [(PathBuf::from("/log"), Identity { cluster, node: NodeId(node), dir: dir(1) })]
    };
    let refusal = |options| async { Controller::start(options).await.unwrap_err().to_string() };
    let error = refusal(options(&disk).log_dirs(found(CLUSTER, 1))).await;
    assert!(error.contains("/meta is empty, but /log belongs"), "{error}");
    assert_eq!(disk.list(Path::new("/")).unwrap(), []);

    let controller = started(options(&disk)).await;
    let own = controller.identity().cluster;
    controller.shutdown().await;
    disk.fail_when(|op, _, _| {
        (!matches!(op, Op::Open | Op::Stat | Op::Read)).then_some(libc::EROFS)
    });
    for (options, expected) in [
        (options(&disk).log_dirs(found(CLUSTER, 1)), "/log belongs to another cluster"),
        (options(&disk).log_dirs(found(own, 2)), "/log belongs to node 2"),
        (Options::new(Arc::new(disk.clone()), "/meta", NodeId(2)), "/meta belongs to node 1"),
    ] {
        let error = refusal(options).await;
        assert!(error.starts_with(expected), "{error}");
    }
    assert_eq!(disk.faults_fired(), 0);
    disk.clear_faults();
    started(options(&disk).log_dirs(found(own, 1))).await;
}

/// Two runs of a controller. Gives the last image in which everything was acknowledged.
async fn two_runs(disk: &SimDisk) -> Option<Arc<Image>> {
    let mut acknowledged = None;
    for run in 0..2 {
        let Ok(controller) = Controller::start(options(disk).snapshot_entries(5)).await else {
            break;
        };
        let mut healthy = register(&controller).await.is_ok();
        for n in 0..3 {
            healthy = healthy && create(&controller, &format!("t{run}{n}")).await.is_ok();
        }
        acknowledged = Some(controller.image());
        if !healthy {
            let failure = tokio::time::timeout(PATIENCE, controller.failed()).await.unwrap();
            assert!(matches!(failure, ControllerError::Storage(StorageError::Io(_))), "{failure}");
        }
        controller.shutdown().await;
    }
    acknowledged
}

#[tokio::test]
async fn a_failure_at_any_operation_is_reported_and_loses_nothing() {
    let clean = SimDisk::new(0);
    assert_eq!(two_runs(&clean).await.unwrap().topics().len(), 6);
    for n in 0..clean.operations() {
        let disk = SimDisk::new(n);
        disk.fail_from(n, libc::EIO);
        let acknowledged = two_runs(&disk).await;
        if n % 3 == 0 {
            disk.kill()
        } else {
            disk.power_cut()
        }
        let controller = started(options(&disk)).await;
        let image = controller.image();
        if let Some(before) = acknowledged {
            assert_eq!(image.cluster_id(), before.cluster_id(), "operation {n}");
            assert!(before.topics().all(|topic| image.topic(topic.id).is_some()), "operation {n}");
            let epoch = |image: &Image| image.broker(NodeId(1)).map(|broker| broker.epoch);
            assert!(epoch(&image) > epoch(&before), "operation {n}");
        }
        controller.shutdown().await;
    }
}

/// Takes all the room that is left.
fn fill(disk: &SimDisk, name: &str) {
    let free = disk.space(Path::new("/")).unwrap().free_bytes;
    disk.overwrite(name, &vec![0; free as usize]);
}

#[tokio::test]
async fn a_full_volume_costs_the_ballast_then_stalls_and_then_recovers_unaided() {
    let disk = SimDisk::new(0);
    disk.set_capacity(4 << 20);
    let controller = started(options(&disk)).await;
    create(&controller, "old").await.unwrap();
    fill(&disk, "/a");
    assert!(controller.propose(deletion("old"), PATIENCE).await.unwrap()[0].is_ok());
    assert_eq!(disk.contents("/meta/ballast"), None);

    fill(&disk, "/b");
    let cluster = controller.image().cluster_id();
    let briefly = |node| {
        let proposal = RegisterBroker { cluster, ..registration(node, &[]) };
        controller.propose(proposal, Duration::from_millis(400))
    };
    // Together these outlast an election timeout.
    for node in 2..6 {
        assert_eq!(code(&briefly(node).await), ErrorCode::REQUEST_TIMED_OUT);
    }
    assert!(briefly(6).await.unwrap_err().message.contains("No space left"));
    assert!(controller.failed().now_or_never().is_none());

    disk.erase("/a");
    create(&controller, "new").await.unwrap();
    assert!(controller.image().broker(NodeId(6)).is_none());
    until(|| disk.contents("/meta/ballast").is_some()).await;
    controller.shutdown().await;
    disk.power_cut();
    assert_eq!(Controller::start(options(&disk)).await.unwrap().image(), controller.image());
}

#[tokio::test]
async fn a_full_volume_starts_again_and_again_without_growing() {
    let disk = SimDisk::new(0);
    disk.set_capacity(4 << 20);
    started(options(&disk)).await.shutdown().await;
    fill(&disk, "/a");
    let mut used = Vec::new();
    for _ in 0..30 {
        let controller = started(options(&disk).snapshot_entries(2)).await;
        let entries = || dumped(&disk, "raft-log.1")["checkpoint"]["log"]["entries"].clone();
        until(|| entries().as_object().unwrap().len() < 2).await;
        controller.shutdown().await;
        used.push(used_bytes(&disk));
        disk.kill();
    }
    assert!(used.iter().all(|&bytes| bytes < used[0] + 1000), "{used:?}");
}

#[tokio::test]
async fn with_no_room_at_all_a_stop_returns_and_a_start_says_why_it_cannot() {
    let disk = SimDisk::new(0);
    let controller = started(options(&disk)).await;
    disk.set_capacity(0);
    let waiting = controller.propose(creation([topic("t", 1, 1)]), Duration::from_millis(50));
    assert_eq!(code(&waiting.await), ErrorCode::REQUEST_TIMED_OUT);
    tokio::time::timeout(PATIENCE, controller.shutdown()).await.unwrap();
    let error = Controller::start(options(&disk)).await.unwrap_err().to_string();
    assert!(error.contains("No space left"), "{error}");
    disk.set_capacity(1 << 20);
    started(options(&disk)).await;
}

#[tokio::test]
async fn a_damaged_lock_or_ballast_is_made_again() {
    let disk = SimDisk::new(0);
    disk.set_capacity(4 << 20);
    started(options(&disk)).await.shutdown().await;
    for path in ["/meta/lock", "/meta/ballast"] {
        let whole = disk.contents(path);
        for form in [None, Some(&b""[..]), Some(b"junk")] {
            form.map_or_else(|| disk.erase(path), |bytes| disk.overwrite(path, bytes));
            started(options(&disk)).await.shutdown().await;
            assert_eq!(disk.contents(path), whole);
        }
    }
}
