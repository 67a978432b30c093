//! The config file and the environment: as people save them, and with their mistakes.

use std::fs;

use larch_tests::locate::checkout;
use larch_tests::raw::{Connection, batch, request};
use larch_tests::{Broker, Larch, Output, Pki, Port, Process, Run, Transport, wait_until};

use crate::support::*;

fn check_config(content: impl AsRef<[u8]>) -> Output {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("my larch.toml");
    fs::write(&file, content).unwrap();
    larch_broker().arg("check-config").arg(file).run()
}

#[test]
fn every_example_passes_check_config() {
    let mut examples = files_under(&checkout().join("config"));
    examples.retain(|file| file.extension().is_some_and(|extension| extension == "toml"));
    assert!(!examples.is_empty());
    for example in examples {
        // An example names certificates that its reader supplies.
        let dir = tempfile::tempdir().unwrap();
        let Pki { ca, cert, key } = Pki::create(dir.path());
        for (from, to) in [
            (&ca, "clients-ca.pem"),
            (&ca, "cluster-ca.pem"),
            (&cert, "peer.pem"),
            (&key, "peer.key"),
        ] {
            fs::copy(from, dir.path().join(to)).unwrap();
        }
        fs::write(dir.path().join("admin.pw"), "a password\n").unwrap();
        let copy = dir.path().join(example.file_name().unwrap());
        fs::copy(&example, &copy).unwrap();
        let before = files_under(dir.path());
        larch_broker().arg("check-config").arg(copy).run().success();
        assert_eq!(files_under(dir.path()), before, "checking {example:?} wrote files");
    }
}

#[test]
fn a_file_as_people_save_it_reads_as_a_clean_one() {
    let parent = tempfile::Builder::new().prefix("mes donn\u{e9}es ").tempdir().unwrap();
    let setup = Larch::builder().inside(parent.path()).log_dirs(["journaux \u{e0} moi"]);
    let mut larch = setup.toml("# caf\u{e9}\nrack = \"Z\u{fc}rich\"").prepare();
    let Pki { cert, key, .. } = larch.pki().clone();
    for file in [larch.config_file(), cert, key] {
        let clean = fs::read_to_string(&file).unwrap();
        fs::write(file, format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n"))).unwrap();
    }
    larch_broker().arg("check-config").arg(larch.config_file()).run().success();

    larch.restart();
    let mut connection = larch.connect_over(Transport::Tls);
    let reply = connection.call(&request::metadata(&[], false), 12);
    assert_eq!(reply.brokers[0].rack.as_deref(), Some("Z\u{fc}rich"));
    connection.create_topic("t", 1, &[]);
    connection.produce("t", 0, batch(["a"])).unwrap();
    assert!(larch.dir().join("journaux \u{e0} moi/t-0").is_dir());
}

#[test]
fn a_file_in_another_encoding_is_refused_by_name() {
    let units = || "\u{feff}node_id = 1\r\n".encode_utf16();
    for bytes in [
        units().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
        units().flat_map(u16::to_be_bytes).collect(),
    ] {
        check_config(bytes).exited(1).complains(&["my larch.toml", "UTF-16", "UTF-8"]);
    }
    check_config(b"rack = \"Z\xfcrich\"\n").exited(1).complains(&["my larch.toml", "UTF-8"]);
}

#[test]
fn a_mistake_is_reported_with_file_line_key_and_the_nearest_spelling() {
    for (lines, phrases) in [
        ("\nlog_dir = [\"a\"]", &["log_dir", "log_dirs"][..]),
        ("[limits]\nconections = 5", &["conections", "connections"]),
        ("[storage]\ndurability = \"fsinc\"", &["durability", "fsync"]),
        ("[limits]\nrequest_bytes = \"lots\"", &["request_bytes", "lots"]),
        ("[storage]\nverify_reads = \"off\"", &["verify_reads"]),
        ("[health]\nscrub_rate = \"0MiB\"", &["scrub_rate", "above zero", "never"]),
        ("[health]\nscrub_interval = \"0s\"", &["scrub_interval", "above zero", "never"]),
        ("[health]\nrebuild_after = 120", &["rebuild_after", "30s", "never"]),
        ("[topics]\npartitions = 0", &["partitions"]),
        ("[topics]\nauto_create = \"yes\"", &["auto_create"]),
        ("[topics.defaults]\n\"retention.mss\" = 1", &["retention.mss", "retention.ms"]),
        ("[topics.defaults]\n\"retention.ms\" = \"soon\"", &["retention.ms", "soon"]),
        ("[http]\nbind = \"127.0.0.1\"", &["bind", "port"]),
        ("\nrack = \u{201c}curly\u{201d}", &["rack"]),
    ] {
        for newline in ["\n", "\r\n"] {
            let refused = check_config(format!("node_id = 1\n{lines}").replace('\n', newline));
            refused.exited(1).complains(&["my larch.toml:3"]).complains(phrases);
        }
    }
}

#[test]
fn settings_that_cannot_work_together_are_refused() {
    let listener = |name, bind| format!("[[listeners]]\nname = \"{name}\"\nbind = \"{bind}\"\n");
    let same_name = listener("twin", "127.0.0.1:1") + &listener("twin", "127.0.0.1:2");
    for (content, phrase) in [
        (&*listener("any", "0.0.0.0:1"), "advertise"),
        (&same_name, "same name"),
        ("listeners = []", "listeners"),
        ("log_dirs = []", "log_dirs"),
        (r#"log_dirs = ["a", "a"]"#, "log_dirs"),
        (r#"limits = { request_bytes = "8MiB", buffer_memory = "1MiB" }"#, "buffer_memory"),
    ] {
        check_config(content).exited(1).complains(&["my larch.toml", phrase]);
    }
}

#[test]
fn a_mistake_or_a_missing_file_stops_the_start() {
    let mut larch = Larch::builder().toml("topics.partitons = 2").prepare();
    larch.launch();
    larch.wait().exited(1).complains(&["larch.toml", "partitons", "partitions"]);
    fs::remove_file(larch.config_file()).unwrap();
    larch.launch();
    larch.wait().exited(1).complains(&["larch.toml", "No such file"]);
    assert!(!larch.metadata_dir().exists());
}

#[test]
fn the_environment_overrides_the_file_as_toml_or_as_a_string() {
    let port = Port::reserve();
    let (bind, advertise) = (port.address(), format!("localhost:{}", port.number()));
    let larch = Larch::builder()
        .toml("rack = \"from the file\"\ntopics.partitions = 2")
        .env("LARCH_RACK", "from the environment")
        .env("LARCH_TOPICS__PARTITIONS", "3")
        .env("LARCH_STORAGE__DURABILITY", "page-cache")
        .env(
            "LARCH_LISTENERS",
            &format!(r#"[{{name="own",bind="{bind}",advertise="{advertise}"}}]"#),
        )
        .start();

    let mut connection = Connection::open(&bind, None).unwrap();
    let node = connection.call(&request::metadata(&["t"], true), 12).brokers.remove(0);
    assert_eq!(format!("{}:{}", node.host, node.port), advertise);
    assert_eq!(node.rack.as_deref(), Some("from the environment"));
    connection.wait_served("t", 0..3);
    assert_eq!(config(&mut connection, "t", "larch.durability").0, "page-cache");
    assert!(Connection::open(&larch.address(Transport::Plain), None).is_err());
}

#[test]
fn an_unknown_variable_only_warns_and_a_bad_value_stops_the_start() {
    let mut larch =
        Larch::builder().env("LARCH_SERVICE_PORT", "9092").env("LARCH_RACK", "7").start();
    let warns = |event: &serde_json::Value| {
        event["level"] == "WARN" && event.to_string().contains("LARCH_SERVICE_PORT")
    };
    assert!(larch.events().iter().any(warns), "{}", larch.log());
    // A rack's name is text, even where it could be read as a number.
    let reply = larch.connect().call(&request::metadata(&[], false), 12);
    assert_eq!(reply.brokers[0].rack.as_deref(), Some("7"));

    larch.stop();
    larch.reconfigure(|setup| setup.env("LARCH_TOPICS__PARTITIONS", "many"));
    larch.launch();
    larch.wait().exited(1).complains(&["LARCH_TOPICS__PARTITIONS", "many"]);
}

#[test]
fn without_a_file_the_data_goes_in_the_working_directory_and_the_log_is_text() {
    let dir = tempfile::tempdir().unwrap();
    // The default ports may belong to a broker that is not this test's.
    let [port, http] = [(); 2].map(|()| Port::reserve());
    let mut command = larch_broker();
    command.current_dir(dir.path()).env_remove("RUST_LOG").env("LARCH_HTTP__BIND", http.address());
    command.env("LARCH_LISTENERS", format!(r#"[{{name="plain",bind="{}"}}]"#, port.address()));
    let broker = Process::spawn(&mut command);
    wait_until("the broker to be ready", || broker.stderr().contains("INFO ready"));

    let mut connection = Connection::open(&port.address(), None).unwrap();
    connection.create_topic("t", 1, &[]);
    connection.produce("t", 0, batch(["a"])).unwrap();
    let files = files_under(dir.path());
    assert!(files.iter().any(|file| file.ends_with("t-0/00000000000000000000.log")), "{files:?}");
    assert!(files.iter().all(|file| file.starts_with(dir.path().join("larch-data"))), "{files:?}");
}
