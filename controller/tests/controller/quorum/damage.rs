//! A voter whose own copies of the metadata are both damaged.

use super::*;

const SNAPSHOTS: [&str; 2] = ["/meta/snapshot.0", "/meta/snapshot.1"];

impl Machine {
    fn rot(&self, paths: [&str; 2]) {
        for path in paths {
            let mut bytes = self.disk.contents(path).unwrap();
            bytes[30] ^= 1;
            self.disk.overwrite(path, &bytes);
        }
    }

    fn identity(&self) -> Option<Identity> {
        Identity::read(&self.disk, "/meta".as_ref()).unwrap()
    }
}

/// The leader, stopped, whose topic `t` is only in its snapshots; and the others.
async fn stopped_after_a_snapshot() -> (Machine, Running, Running) {
    let [a, b, c] = cluster().await;
    a.create("t", 1).await;
    let has_purged = || {
        let log = a.machine.disk.contents("/meta/raft-log.1").unwrap();
        dump(&log).unwrap().unwrap()["checkpoint"]["log"]["purged"]["index"].as_u64() > Some(15)
    };
    while !has_purged() {
        a.insist(AllocateProducerIds { sender: a.sender, count: 1 }).await;
    }
    (a.power_cut().await, b, c)
}

#[tokio::test]
async fn a_voter_with_a_damaged_snapshot_fetches_the_metadata_before_it_votes_or_leads() {
    let (damaged, b, c) = stopped_after_a_snapshot().await;
    damaged.rot(SNAPSHOTS);
    let (before, rotten) = (damaged.identity().unwrap(), damaged.disk.contents(SNAPSHOTS[0]));
    let refusal = recover_quorum(damaged.options()).await.unwrap_err().to_string();
    assert!(refusal.contains("damaged") && damaged.identity() == Some(before), "{refusal}");

    // With its old vote, it and `b` would be a majority.
    c.machine.cut_off(true);
    assert_waiting(&[&damaged]).await;
    assert!(b.controller.quorum(SESSION / 2).await.is_err());
    assert_eq!(damaged.disk.contents("/meta/damaged/snapshot.0"), rotten);

    c.machine.cut_off(false);
    let a = damaged.start().await;
    assert!(a.has("t") && a.controller.identity().dir != before.dir);
    a.await_members(&[1, 2, 3], &[]).await;
    b.power_cut().await;
    a.create("u", 1).await;
    until(|| c.has("u")).await;
    assert!(a.has("t") && c.has("t"));
}
