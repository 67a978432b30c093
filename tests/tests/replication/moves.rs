//! A follower moves between its broker's directories, and then leads from the new one.

use std::path::{Path, PathBuf};

use larch_tests::raw::numbered;
use larch_tests::tools::{admin, json, larch_broker};
use larch_tests::{Cluster, ClusterBuilder, Run, UNHURRIED, wait_for_ok, wait_until};
use serde_json::Value;

use crate::support::*;

/// Two replicas of 1,000 records, with A leading, and the directory of A's that has none.
fn a_leading(builder: ClusterBuilder) -> (Cluster, PathBuf) {
    let builder = builder.toml(UNHURRIED).toml(NO_LAG_LIMIT);
    let cluster = builder.each(|node| node.log_dirs(["one", "two"])).start();
    cluster.create_on(T, &[A, B], &[]);
    cluster.append(T, 0..1000);
    let other = cluster[A].log_dirs().into_iter().find(|dir| !dir.join("t-0").exists());
    (cluster, other.unwrap())
}

/// A's directories, as `dir list` has them.
fn dirs_of_a(cluster: &Cluster) -> Vec<Value> {
    let mut dirs = json(&admin(&cluster[A], "dir list -J").success()).as_array().unwrap().clone();
    dirs.retain(|dir| dir["broker"] == A);
    dirs
}

/// The entry of A's replica in `dir list`.
fn replica_of_a(cluster: &Cluster) -> Value {
    let dirs = dirs_of_a(cluster);
    dirs.iter().map(|dir| dir["replicas"][0].clone()).find(|it| !it.is_null()).unwrap_or_default()
}

fn epochs(cluster: &Cluster, id: i32) -> Result<Value, String> {
    let file = cluster[id].segments(T, 0)[0].with_file_name("epochs");
    let dumped = larch_broker().args(["dump", "--json"]).arg(file).run();
    dumped.status.success().then(|| json(&dumped)["contents"]["state"].clone()).ok_or(dumped.stderr)
}

/// Gives A the leadership back, and asserts that all is well with it in `home`.
#[track_caller]
fn assert_a_leads_from(cluster: &Cluster, home: &Path, end: i64) {
    cluster.elect(T, A);
    cluster.append(T, end..end + 10);
    let epoch =
        cluster.wait_partition(T, "A as its leader", |it| it.leader == Some(A)).leader_epoch;
    wait_until("the old copy to go", || {
        cluster[A].log_dirs().iter().all(|dir| dir.join("t-0").exists() == (dir == home))
    });
    cluster.assert_replicas_hold(T, 0..end + 10);
    wait_for_ok("both epoch caches to be saved, and equal", || {
        let (ours, theirs) = (epochs(cluster, A)?, epochs(cluster, B)?);
        let current = ours.to_string().contains(&format!("[{epoch},{end}]"));
        (current && ours == theirs).then_some(()).ok_or(format!("A has {ours}, and B {theirs}"))
    });
    let states = Vec::from_iter(dirs_of_a(cluster).into_iter().map(|dir| dir["state"].clone()));
    assert_eq!(states, ["online"; 2]);
    assert!(!cluster[A].log().contains(r#""ERROR""#));
}

fn move_while_b_leads(restart: bool) {
    let (mut cluster, target) = a_leading(apart(2));
    cluster.elect(T, B);
    cluster.append(T, 1000..1010);
    let words = format!("dir move t:0 --broker {A} --to {} --wait", target.display());
    admin(&cluster[A], &words).success();
    cluster.append(T, 1010..1020);
    if restart {
        cluster[A].kill();
        cluster[A].restart();
    }
    assert_a_leads_from(&cluster, &target, 1020);
    if restart {
        cluster[A].restart();
        assert_a_leads_from(&cluster, &target, 1030);
    }
}

#[test]
fn a_replica_that_moved_as_a_follower_leads_again_with_the_others_epoch_cache() {
    move_while_b_leads(false);
}

#[test]
fn a_replica_that_moved_as_a_follower_leads_again_after_a_restart() {
    move_while_b_leads(true);
}

#[test]
fn a_move_follows_the_truncation_of_the_tail_that_it_is_copying() {
    // Copying the whole tail would take twenty seconds.
    let (cluster, target) = a_leading(apart(2).toml("limits.move_rate = '512KiB'"));
    let committed_bytes = cluster.stored(A, T).len() as u64;
    cluster.cut(A, B);
    for first in (1000..21_000).step_by(1000) {
        write_uncommitted(&cluster, A, doomed(1000), first);
    }
    cluster.elect(T, B);
    write_uncommitted(&cluster, B, numbered::batch(1000..1010), 1000);

    admin(&cluster[A], &format!("dir move t:0 --broker {A} --to {}", target.display())).success();
    wait_until("the copy to reach into the tail", || {
        let replica = replica_of_a(&cluster);
        !replica["moving_to"].is_null() && replica["moved_bytes"].as_u64() > Some(committed_bytes)
    });
    cluster.mend(A, B);
    cluster.append(T, 1010..1020);
    wait_until("the move to end", || target.join("t-0").exists());
    assert_a_leads_from(&cluster, &target, 1020);
}
