//! Learners, and changes to the set of voters.

use larch_tests::Cluster;
use serde_json::json;

use crate::support::*;

#[test]
fn an_unlisted_node_learns_and_can_take_a_voters_place() {
    let mut cluster = Cluster::start(3);
    create_on(&cluster[1], "before", &[1, 2, 3]);
    assert_eq!(cluster.add_node(), 4);
    assert_eq!(voters(&cluster.wait_whole()), [1, 2, 3]);
    wait_leaders(&cluster[4], "before", &[1, 2, 3]);
    create_on(&cluster[4], "learner", &[4]);
    write(&cluster[1], "learner", 0, "on a learner\n");
    admin_until(1, &cluster[1], "cluster voter add 9").complains(&["9"]);

    let added = admin_until(0, &cluster[2], "cluster voter add 4 -J");
    assert_eq!(json(&added), json!({"id": 4, "voter": true}));
    let status = cluster.wait_status(1, "four voters", |it| voters(it) == [1, 2, 3, 4]);

    let removed = status.controller.to_wire();
    let rest = cluster.others(removed);
    admin_until(0, &cluster[4], &format!("cluster voter remove {removed}"));
    cluster.wait_status(removed, "three voters", |it| voters(it) == rest);
    assert_eq!(voters(&cluster.wait_whole()), rest);

    // The two that are left are a majority only of the new voters.
    cluster[removed].kill();
    cluster[rest[0]].kill();
    create_on(&cluster[rest[1]], "after", &rest[1..]);
    cluster.start_nodes(&[removed, rest[0]]);
    assert_eq!(voters(&cluster.wait_whole()), rest);
    assert_eq!(read(&cluster[1], "learner", 0), "on a learner\n");
}

#[test]
fn a_wiped_voter_returns_and_votes_again() {
    let mut cluster = Cluster::start(3);
    create_on(&cluster[1], "kept", &[2, 3]);
    let id = cluster.wait_whole().id;
    cluster[1].kill();
    cluster[1].wipe();
    cluster[1].restart();
    assert_eq!(cluster.wait_whole().id, id);
    wait_leaders(&cluster[1], "kept", &[2, 3]);

    // It is listed twice until it has taken over its old disk's vote.
    cluster.wait_status(1, "three voters", |it| it.nodes.len() == 3 && voters(it) == [1, 2, 3]);
    // The old disk's vote counts for nothing only once the change has been committed.
    admin_until(0, &cluster[2], "cluster voter add 1");
    // An empty log directory could be a disk that is not mounted, so it takes an operator's word.
    let dir = cluster[1].log_dirs().remove(0);
    let replace = format!("dir online {} --broker 1 --new --yes --wait", dir.display());
    admin(&cluster[2], &replace).success();
    cluster[2].kill();
    create_on(&cluster[1], "after", &[1, 3]);
    write(&cluster[3], "after", 0, "on the new disk\n");
    assert_eq!(read(&cluster[3], "after", 0), "on the new disk\n");
}

#[test]
fn a_voter_whose_metadata_is_damaged_fetches_it_again_unaided_and_keeps_its_replicas() {
    let mut cluster = three_with_records();
    cluster[1].kill();
    for name in ["raft-log.0", "raft-log.1"] {
        let path = cluster[1].metadata_dir().join(name);
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[20] ^= 1;
        std::fs::write(path, bytes).unwrap();
    }
    cluster[1].restart();
    assert!(cluster[1].has_logged(&["is damaged", "before it votes"]));
    cluster.wait_status(1, "three voters", |it| it.nodes.len() == 3 && voters(it) == [1, 2, 3]);
    assert_serves(&cluster[2], 1);
}
