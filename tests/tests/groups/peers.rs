//! Each client consumes in a group, rebalances as a member comes and goes, and resumes.

use crate::member::Client::{self, *};
use crate::member::Member;
use crate::member::Protocol::{Classic, Consumer};
use crate::site::{PARTITIONS, Site, lines, on_three_nodes, shares};

macro_rules! clients {
    ($($name:ident: $client:expr,)*) => {
        mod shares_rebalances_and_resumes {
            use super::*;
            $(
                #[test]
                fn $name() {
                    on_three_nodes(|site| come_and_go(site, $client, $client));
                }
            )*
        }
    };
}

clients! {
    kcat: Kcat,
    confluent_kafka: ConfluentKafka(Classic),
    confluent_kafka_under_kip_848: ConfluentKafka(Consumer),
    kafka_python: KafkaPython,
    kafkajs: Kafkajs,
    franz_go: FranzGo(Classic),
    franz_go_under_kip_848: FranzGo(Consumer),
    sarama: Sarama,
    java: Java(Classic),
    java_under_kip_848: Java(Consumer),
}

on_both!(
    our_consumer_assigns_to_java_s,
    our_consumer_follows_librdkafka_s_assignment,
    our_consumer_joins_a_group_under_kip_848,
);

/// The first member of a classic group leads it.
fn our_consumer_assigns_to_java_s(site: &Site) {
    come_and_go(site, Larch, Java(Classic));
}

fn our_consumer_follows_librdkafka_s_assignment(site: &Site) {
    come_and_go(site, Kcat, Larch);
}

fn our_consumer_joins_a_group_under_kip_848(site: &Site) {
    come_and_go(site, FranzGo(Consumer), Larch);
}

/// Every record is read exactly once, by the member that has its partition at the time.
fn come_and_go(site: &Site, resident: Client, visitor: Client) {
    let all = || 0..PARTITIONS;
    site.write(0..5);
    let mut first = Member::start(resident, site, "first");
    first.reads(&lines(all(), 0..5));
    site.wait_committed(5);
    assert_eq!(site.wait_settled(1).group.protocol.to_string(), resident.protocol());

    let mut second = Member::start(visitor, site, "second");
    let shares = shares(&site.wait_settled(2));
    site.write(5..10);
    for member in [&mut first, &mut second] {
        let share = &shares[&member.name];
        assert_eq!(share.len(), 2, "{shares:?}");
        member.reads(&lines(share.clone(), 5..10));
    }
    site.wait_committed(10);

    second.stop();
    site.wait_settled(1);
    site.write(10..15);
    first.reads(&lines(all(), 10..15));
    site.wait_committed(15);
    first.stop();
    site.wait_settled(0);

    site.write(15..20);
    let mut third = Member::start(visitor, site, "third");
    third.reads(&lines(all(), 15..20));
    site.wait_committed(20);
    third.stop();
}
