//! Nodes that die, pause and stop, and come back with their disks.

use larch_protocol::ErrorCode;
use larch_tests::raw::{batch, request};
use larch_tests::{Broker, Cluster, Process, wait_for_ok};

use crate::support::*;

#[test]
fn the_controller_is_replaced_after_a_kill_and_its_partitions_return_with_it() {
    let mut cluster = three_with_records();
    let dead = cluster.wait_whole().controller.to_wire();
    let alive = cluster.others(dead);
    cluster[dead].kill();

    for &id in &alive {
        create_on(&cluster[id], &format!("via-{id}"), &alive);
    }
    wait_fenced(&cluster, dead);
    let via = &cluster[alive[0]];
    assert_serves(via, alive[1]);
    let sick = admin_until(1, via, "cluster status -J");
    let status = json(&sick.complains(&[&format!("voter {dead} is fenced"), "no leader"]));
    assert_eq!(status["healthy"], false);
    assert_ne!(status["controller"], dead);
    admin(via, "cluster status --wait --timeout 500ms").exited(3).complains(&["timed out"]);

    let mut waiting =
        Process::spawn(&mut client("larch-admin", &plain(via), "cluster status --wait"));
    cluster[dead].restart();
    waiting.wait().success();
    wait_leaders(&cluster[dead], &format!("via-{}", alive[0]), &alive);
    assert_serves(&cluster[alive[0]], dead);
}

#[test]
fn a_paused_controller_is_fenced_and_returns_when_it_resumes() {
    let mut cluster = three_with_records();
    let paused = cluster.wait_whole().controller.to_wire();
    let alive = cluster.others(paused);
    cluster.pause(paused);
    wait_fenced(&cluster, paused);
    create_on(&cluster[alive[0]], "meanwhile", &alive);

    cluster.resume(paused);
    cluster.wait_whole();
    wait_listed(&cluster, alive[0], &[1, 2, 3]);
    wait_leaders(&cluster[paused], "meanwhile", &alive);
    assert_serves(&cluster[alive[0]], paused);
}

#[test]
fn a_controller_that_is_cut_off_is_fenced_and_returns_when_its_links_do() {
    let mut cluster = Cluster::builder(3).proxied().start();
    fill(&cluster);
    let lonely = cluster.wait_whole().controller.to_wire();
    let rest = cluster.others(lonely);
    cluster.isolate(lonely);
    wait_fenced(&cluster, lonely);
    create_on(&cluster[rest[0]], "meanwhile", &rest);
    assert!(cluster.partition(lonely, "meanwhile").is_err());

    cluster.rejoin(lonely);
    cluster.wait_whole();
    wait_leaders(&cluster[lonely], "meanwhile", &rest);
    assert_serves(&cluster[rest[0]], lonely);
}

#[test]
fn sigterm_fences_a_node_without_waiting_for_its_session_to_end() {
    let mut cluster = Cluster::builder(3).each(|node| node.toml(UNHURRIED)).start();
    fill(&cluster);
    for controller in [false, true] {
        // A stop waits only so long for the quorum, so on a busy machine it may need another try.
        wait_for_ok("a stop that fences its node", || {
            let leader = cluster.wait_whole().controller.to_wire();
            let stopped = if controller { leader } else { cluster.others(leader)[0] };
            cluster[stopped].stop();
            let status = cluster.wait_status(cluster.others(stopped)[0], "a status", |_| true);
            wait_fenced(&cluster, stopped);
            cluster[stopped].restart();
            let fenced = status.nodes[stopped as usize - 1].fenced;
            fenced.then_some(()).ok_or(format!("{status:?}"))
        });
    }
    assert_serves(&cluster[1], 2);
}

#[test]
fn a_cluster_returns_after_all_nodes_are_killed_even_if_one_never_does() {
    let mut cluster = three_with_records();
    let id = cluster.wait_whole().id;
    (1..=3).for_each(|id| cluster[id].kill());
    cluster.start_nodes(&[1, 2, 3]);
    let status = cluster.wait_whole();
    assert_eq!(status.id, id);

    let lost = status.controller.to_wire();
    assert_serves(&cluster[1], lost);
    (1..=3).for_each(|id| cluster[id].kill());
    let rest = cluster.others(lost);
    cluster.start_nodes(&rest);
    wait_fenced(&cluster, lost);
    rest.iter().for_each(|&home| assert_serves(&cluster[rest[0]], home));
    create_on(&cluster[rest[1]], "afterwards", &rest);
}

#[test]
fn without_a_quorum_admin_requests_say_so_and_the_survivor_serves_its_partitions() {
    // The survivor's broker must not have been fenced by a slow moment just before.
    let mut cluster = Cluster::builder(3).each(|node| node.toml(UNHURRIED)).start();
    fill(&cluster);
    let survivor = cluster.wait_whole().controller.to_wire();
    let others = cluster.others(survivor);
    others.iter().for_each(|&id| cluster[id].kill());

    let via = &cluster[survivor];
    let mut commands = ["cluster status".into(), format!("cluster voter remove {}", others[0])]
        .map(|args| Process::spawn(&mut client("larch-admin", &plain(via), &args)));
    let mut request = request::create_topic("never", 1, &[]);
    request.timeout_ms = 2000;
    let refusal = via.connect().call(&request, 7).topics.remove(0);
    assert!(ErrorCode(refusal.error_code).is_retriable(), "{refusal:?}");
    assert!(refusal.error_message.as_deref().unwrap().contains("quorum"), "{refusal:?}");
    wait_for_ok("larch-admin to pass the reason on", || {
        let said = admin(via, "topic create never --timeout 3s").exited(3).stderr;
        if said.contains("quorum") { Ok(()) } else { Err(said) }
    });
    for command in &mut commands {
        command.wait().exited(3).complains(&["quorum"]);
    }

    assert_eq!(via.connect().produce(SPREAD, survivor - 1, batch(["alone"])), Ok(1));
    assert_eq!(read(via, SPREAD, survivor - 1), format!("on {survivor}\nalone\n"));

    cluster[others[1]].restart();
    create_on(&cluster[survivor], "afterwards", &[survivor, others[1]]);
}
