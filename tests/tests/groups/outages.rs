//! Our group consumer when its coordinator goes away.

use larch_client::NodeId;
use larch_tests::{Broker, Cluster, Larch, Process, Transport, tools};
use nix::sys::signal::Signal;

use crate::member::{Client, Member, parse};
use crate::site::{Site, lines};

#[test]
fn a_member_follows_its_group_away_from_a_coordinator_that_hangs() {
    let cluster = Cluster::start(3);
    let site = Site::new(&cluster);
    site.write(0..3);
    let mut member = Member::start(Client::Larch, &site, "larch");
    member.reads(&lines(0..4, 0..3));
    site.wait_committed(3);
    let NodeId(old) = site.wait_settled(1).group.coordinator.unwrap();

    cluster[old as i32].signal(Signal::SIGSTOP);
    site.write(3..6);
    site.wait_committed(6);
    assert_ne!(site.wait_settled(1).group.coordinator, Some(NodeId(old)));
    // A member whose session ends meanwhile repeats what it has not committed.
    let mut read = parse(&member.process.stdout()).split_off(12);
    read.sort();
    read.dedup();
    assert_eq!(read, lines(0..4, 3..6));
}

#[test]
fn a_member_with_a_timeout_gives_up_on_a_dead_broker() {
    let mut larch = Larch::start();
    let address = larch.address(Transport::Plain);
    let mut consumer = {
        let site = Site::new(&larch);
        let args = site.named("-G GROUP -t TOPIC --timeout 8s");
        let consumer = Process::spawn(&mut tools::client("larch-consumer", &address, &args));
        site.wait_committed(0);
        consumer
    };
    larch.kill();
    consumer.wait().exited(3).complains(&["timed out", &address]);
}
