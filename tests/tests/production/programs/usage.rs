//! What needs no broker.

use std::fs;

use larch_tests::Port;

use super::*;

#[test]
fn a_wrong_command_line_exits_2_and_names_its_fault() {
    let nobody = Port::reserve();
    for (line, fault) in [
        ("producer -t t --user ann", "LARCH_PASSWORD"),
        ("producer -t t --user ann --password secret", "unexpected argument"),
        ("consumer -t t --sasl-mechanism plain", "add --user"),
        ("consumer -t t --user ann --sasl-mechanism GSSAPI", "SCRAM-SHA-512"),
        ("admin --password-file f topic list", "add --user"),
        ("admin user create ann", "--new-password-file"),
        ("admin acl add --topic t --producer", "--principal"),
        ("admin acl add --principal ann --operation read", "--topic"),
        ("admin acl add --principal ann --topic t", "--operation"),
        ("admin acl add --principal ann --topic t --group g --producer", "group \"g\""),
        ("admin acl add --principal ann --group g --consumer", "need a --topic"),
        ("admin acl add --principal ann --topic t --operation eat", "describe-configs"),
        ("admin acl add --principal ann --topic t --producer --host here", "IP address"),
        ("admin acl add --principal ann --topic t --producer --deny", "cannot be used with"),
        ("admin acl remove --operation read", "--principal"),
        ("admin quota set --produce 1MiB", "--for-user"),
        ("admin quota set --for-user ann", "--produce"),
        ("admin quota set --for-user ann --default-user --fetch 1", "cannot be used with"),
        ("admin quota set --for-user ann --fetch 0", "above zero"),
    ] {
        bare(line).env("LARCH_BROKERS", nobody.address()).run().exited(2).complains(&[fault]);
    }
}

#[test]
fn a_password_file_that_cannot_be_used_is_named_and_not_shown() {
    let (nobody, dir) = (Port::reserve(), tempfile::tempdir().unwrap());
    let file = dir.path().join("ann.pw");
    let refused = |fault| {
        let mut list = bare(&format!("admin topic list -b {} --user ann", nobody.address()));
        let output = list.arg("--password-file").arg(&file).run().exited(1);
        assert!(!output.complains(&["ann.pw", fault]).stderr.contains("s3cret"));
    };
    refused("check the path");
    for (bytes, fault) in [
        (&b"\n"[..], "empty"),
        (b"ann\ns3cret\n", "several lines"),
        (b"\xff\xfes\x003\x00", "not UTF-8"),
        (&[b'x'; 5000], "over 4096 bytes"),
    ] {
        fs::write(&file, bytes).unwrap();
        refused(fault);
    }
}

#[test]
fn there_is_a_man_page_for_each_program_and_subcommand() {
    let dir = tempfile::tempdir().unwrap();
    let pages = dir.path().join("man1");
    for name in ["producer", "consumer", "admin"] {
        bare(name).arg("--man").arg(&pages).run().success();
        assert!(!bare(name).arg("--help").run().success().text().contains("--man"));
    }
    for page in ["producer", "consumer", "admin", "admin-acl", "admin-cluster-voter-add"] {
        let text = fs::read_to_string(pages.join(format!("larch-{page}.1"))).unwrap();
        assert!(text.contains(r"\-\-password\-file"), "{page}");
    }
}
