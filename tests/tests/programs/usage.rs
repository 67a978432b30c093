//! Command lines that need no broker.

use larch_tests::{Port, Run};

use crate::site::bare;

#[test]
fn a_wrong_command_line_exits_2_and_names_its_fault() {
    let nobody = Port::reserve();
    for (name, args, fault) in [
        ("larch-producer", "", "--topic"),
        ("larch-producer", "-t a/b", "cannot hold '/'"),
        ("larch-producer", "-t t -z brotli", "zstd"),
        ("larch-producer", "-t t --acks 2", "all, 1, 0"),
        ("larch-producer", "-t t -J -K :", "cannot be used with"),
        ("larch-producer", "-t t --repartition", "--json"),
        ("larch-producer", r"-t t -D \q", "backslash"),
        ("larch-producer", "-t t --cert c.pem", "--key-file"),
        ("larch-consumer", "-t t -o sideways", "beginning, end"),
        ("larch-consumer", "-t t -o @noon", "milliseconds since 1970"),
        ("larch-consumer", "-t t -f %z", "%s %k"),
        ("larch-consumer", "-t t -f %s -J", "cannot be used with"),
        ("larch-consumer", "-t t -p x", "not a partition"),
        ("larch-consumer", "-t t --timeout soon", "10s"),
        ("larch-consumer", "-t t -b nowhere:x", "host:port"),
        ("larch-admin", "", "topic"),
        ("larch-admin", "topic create ..", "cannot be"),
        ("larch-admin", "topic create t -p 0", "--partitions"),
        ("larch-admin", "topic create t -c retention.ms", "key=value"),
        ("larch-admin", "topic config t retention.ms=1GiB", "duration"),
        ("larch-admin", "topic trim t --before 1", "TOPIC:PARTITION"),
        ("larch-admin", "txn abort", "--partition"),
        ("larch-admin", "txn abort --partition t:0", "--start-offset"),
        ("larch-admin", "txn abort --partition t:0 --start-offset x", "not an offset"),
        ("larch-admin", "txn abort id --partition t:0", "cannot be used with"),
        ("larch-admin", "txn abort id --force", "cannot be used with"),
    ] {
        let output = bare(name, args).env("LARCH_BROKERS", nobody.address()).run();
        assert_eq!(output.exited(2).complains(&[fault]).text(), "", "{name} {args}");
    }
}

#[test]
fn help_version_and_completions_go_to_stdout() {
    for name in ["larch-producer", "larch-consumer", "larch-admin"] {
        let printed = |args: &str| bare(name, args).run().success().text();
        assert!(printed("--help").contains("Examples:"));
        assert!(printed("--version").starts_with(name));
        for shell in ["bash", "zsh", "fish"] {
            let script = printed(&format!("--completions {shell}"));
            assert!(script.contains(name) && script.contains("brokers"), "{name} {shell}");
        }
        bare(name, "--completions cmd").run().exited(2);
    }
}
