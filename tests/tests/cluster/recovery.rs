//! Most voters are gone for good.

use larch_protocol::wire::InitProducerIdRequest;
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::request;
use larch_tests::{Broker, Larch, Run};

use crate::support::*;

fn producer_id(via: &Larch) -> i64 {
    let request = message!(InitProducerIdRequest { transactional_id: None });
    change(via, (&request, 4), ErrorCode::NONE, |it| it.error_code).producer_id
}

fn leader_epochs(via: &Larch) -> Vec<i32> {
    let reply = via.connect().call(&request::metadata(&[SPREAD], false), 12);
    reply.topics[0].partitions.iter().map(|it| it.leader_epoch).collect()
}

#[test]
fn two_wiped_voters_form_no_cluster_and_recover_quorum_reuses_no_number() {
    let mut cluster = three_with_records();
    let id = cluster.wait_whole().id;
    let mut producer_ids = vec![producer_id(&cluster[3])];

    // Node 3 never hears of the epochs and producer ids that are given out from here on.
    cluster[3].kill();
    wait_fenced(&cluster, 3);
    cluster[1].restart();
    producer_ids.extend([producer_id(&cluster[1]), producer_id(&cluster[2])]);
    for _ in 0..3 {
        admin_until(0, &cluster[1], &format!("partition elect {SPREAD}:0 --leader 1"));
    }
    let epochs = leader_epochs(&cluster[1]);
    for id in [1, 2] {
        cluster[id].kill();
        cluster[id].wipe();
    }

    (1..=3).for_each(|id| cluster[id].launch());
    for wiped in [1, 2] {
        wait_logged(&cluster[wiped], &["waiting", &format!("node 3 of {id}")]);
    }
    let config = cluster[3].config_file();
    let recover = |flags: &[&str]| {
        larch_broker().args(["recover-quorum", "--config"]).arg(&config).args(flags).run()
    };
    wait_logged(&cluster[3], &["waiting for a quorum"]);
    recover(&["--yes"]).exited(1).complains(&["in use"]);
    cluster[3].stop();
    assert!((1..=3).all(|id| !cluster[id].was_ready()));
    recover(&[]).exited(1).complains(&["--yes"]);
    recover(&["--yes"]).success();

    cluster[3].restart();
    assert_serves(&cluster[3], 3);
    let recovered = leader_epochs(&cluster[3]);
    assert!(recovered.iter().zip(&epochs).all(|(new, old)| new > old), "{recovered:?} {epochs:?}");
    assert!(producer_id(&cluster[3]) > *producer_ids.iter().max().unwrap());

    // The wiped nodes have been asking all along, and now find a cluster to learn from.
    (1..=2).for_each(|id| cluster[id].wait_ready());
    let status = cluster.wait_status(1, "three nodes", |it| it.nodes.len() == 3);
    assert_eq!((voters(&status), status.id), (vec![3], id));
}

#[test]
fn a_former_voter_is_refused_after_recover_quorum_until_it_is_emptied() {
    let mut cluster = three_with_records();
    (1..=3).for_each(|id| cluster[id].kill());
    let config = cluster[3].config_file();
    larch_broker().args(["recover-quorum", "--yes", "--config"]).arg(config).run().success();
    cluster[3].restart();

    cluster[1].launch();
    cluster[1].wait().exited(1).complains(&["recovered"]);
    wait_leaders(&cluster[3], SPREAD, &[-1, -1, 3]);

    std::fs::remove_dir_all(cluster[1].metadata_dir()).unwrap();
    cluster[1].restart();
    assert_serves(&cluster[3], 1);
}
