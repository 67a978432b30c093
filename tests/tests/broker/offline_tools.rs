//! `larch-broker dump` and `verify`, on the files of a real broker.

use std::fs;
use std::path::Path;

use larch_protocol::compression::Codec;
use larch_tests::raw::{Record, batch_of, headers_in};
use larch_tests::{Broker, Larch, Output, Run};
use serde_json::Value;

use crate::support::*;

/// A stopped broker, in whose topic each of 30 batches holds `record-<offset>`.
fn stopped_with_data() -> Larch {
    let mut larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[("segment.bytes", "1024")]);
    for (offset, &codec) in (0..30).zip(Codec::ALL.iter().cycle()) {
        let records = [Record::new(format!("record-{offset}"))];
        connection.produce("t", 0, batch_of(&records, codec, None)).unwrap();
    }
    larch.stop();
    larch
}

fn run(command: &str, path: &Path, flags: &[&str]) -> Output {
    larch_broker().arg(command).arg(path).args(flags).run()
}

#[track_caller]
fn json_values(output: &Output) -> Vec<Value> {
    let values = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    values.collect::<Result<_, _>>().unwrap_or_else(|cause| panic!("{cause}: {}", output.text()))
}

fn flip_bit(file: &Path, position: usize) {
    let mut bytes = fs::read(file).unwrap();
    bytes[position] ^= 1;
    fs::write(file, bytes).unwrap();
}

#[test]
fn dump_shows_each_batch_of_a_segment() {
    let larch = stopped_with_data();
    let segment = &larch.segments("t", 0)[1];
    let headers = headers_in(&fs::read(segment).unwrap());
    assert!(headers.len() >= Codec::ALL.len());
    let text = run("dump", segment, &[]).success().text();
    let json = json_values(&run("dump", segment, &["--json"]).success());
    for header in headers {
        let codec = header.codec().unwrap().name();
        assert!(text.contains(codec), "no {codec} in {text}");
        let describes =
            |batch: &Value| batch["base_offset"] == header.base_offset.0 && batch["codec"] == codec;
        assert!(json.iter().any(describes), "no {header:?} in {json:?}");
    }
}

#[test]
fn dump_reads_every_file_that_the_broker_writes() {
    let larch = stopped_with_data();
    for dir in [larch.metadata_dir(), larch.log_dirs().remove(0)] {
        let files = files_under(&dir);
        assert!(files.len() > 2, "{files:?}");
        for file in files {
            let is_empty = fs::metadata(&file).unwrap().len() == 0;
            let text = run("dump", &file, &[]).success().text();
            let json = json_values(&run("dump", &file, &["--json"]).success());
            assert!(is_empty || !(text.is_empty() || json.is_empty()), "nothing from {file:?}");
        }
    }
}

#[test]
fn dump_fails_on_a_file_that_is_damaged_missing_or_not_ours() {
    let larch = stopped_with_data();
    let segment = &larch.segments("t", 0)[0];
    flip_bit(segment, 70);
    run("dump", segment, &[]).exited(1);
    run("dump", &larch.dir().join("absent"), &[]).exited(1).complains(&["absent", "No such file"]);
    run("dump", larch.ca(), &[]).exited(1).complains(&["ca.pem"]);
}

#[test]
fn verify_passes_a_clean_directory_and_lists_each_flipped_bit() {
    let larch = stopped_with_data();
    let dir = &larch.log_dirs()[0];
    run("verify", dir, &[]).success();

    let segments = larch.segments("t", 0);
    let names: Vec<_> =
        segments.iter().map(|path| path.file_name().unwrap().to_str().unwrap()).collect();
    flip_bit(&segments[0], 70);
    // The batch's own CRC does not cover its leader epoch.
    flip_bit(&segments[2], 15);
    let contents = || Vec::from_iter(files_under(dir).iter().map(|file| fs::read(file).unwrap()));
    let before = contents();
    let list = run("verify", dir, &[]).exited(1).text();
    assert_eq!([0, 1, 2].map(|n| list.contains(names[n])), [true, false, true], "{list}");
    assert!(contents() == before, "verify changed the directory");
}

#[test]
fn verify_notices_a_missing_or_shortened_segment() {
    let larch = stopped_with_data();
    let segment = &larch.segments("t", 0)[1];
    let name = segment.file_name().unwrap().to_str().unwrap();
    let whole = fs::read(segment).unwrap();
    fs::write(segment, &whole[..headers_in(&whole)[0].batch_bytes]).unwrap();
    assert!(run("verify", &larch.log_dirs()[0], &[]).exited(1).text().contains(name));
    fs::remove_file(segment).unwrap();
    assert!(run("verify", &larch.log_dirs()[0], &[]).exited(1).text().contains(name));
}

#[test]
fn verify_does_not_call_a_folder_clean_that_is_no_log_directory() {
    let empty = tempfile::tempdir().unwrap();
    run("verify", empty.path(), &[]).exited(1).complains(&[empty.path().to_str().unwrap()]);
}
