//! A real client, with the rights that the manual gives a producer and a consumer.

use std::process::Command;

use larch_protocol::acl::Operation::{Read, Write};
use larch_protocol::acl::ResourceType::{Group, Topic};
use larch_tests::raw::Door;
use larch_tests::{Broker, Larch, Run};

use super::members;
use super::site::*;

fn kcat_as_ann(larch: &Larch, arguments: &str) -> Command {
    let config = larch.dir().join("kcat.conf");
    let login =
        format!("sasl.mechanism=SCRAM-SHA-512\nsasl.username={ANN}\nsasl.password={PASSWORD}");
    std::fs::write(&config, format!("security.protocol=sasl_plaintext\n{login}\n")).unwrap();
    let mut kcat = Command::new("kcat");
    kcat.arg("-F").arg(config).args(["-b", &larch.door(Door::Sasl)]).args(arguments.split(' '));
    kcat
}

#[test]
fn kcat_produces_and_consumes_in_a_group_with_the_least_rights() {
    let (larch, _) = start();
    let group = members::Group::new(&larch, "t", 1);
    let input = larch.dir().join("input");
    std::fs::write(&input, "a\nb\n").unwrap();
    let produce = format!("-P -t t -X enable.idempotence=true -l {}", input.display());

    give(&larch, &[allow(Write, Topic, "t")]);
    kcat_as_ann(&larch, &produce).run().success();
    assert_eq!(larch.connect().read_values("t", 0), ["a", "b"]);

    give(&larch, &[allow(Read, Topic, "t"), allow(Read, Group, "t")]);
    let consumed = kcat_as_ann(&larch, "-G t -X auto.offset.reset=earliest -e t").run().success();
    assert_eq!((consumed.text(), group.offsets()), ("a\nb\n".into(), vec![(0, 2)]));

    let refused = kcat_as_ann(&larch, &format!("-P -t t -l {}", input.display())).run().exited(1);
    assert!(refused.stderr.contains("Topic authorization failed"), "{}", refused.stderr);
}
