//! The producer's input as people save it.

use std::fs;

use larch_tests::Run;
use serde_json::json;

use crate::site::Site;

on_both!(
    a_file_from_windows_reads_as_a_clean_one,
    utf16_is_refused_by_name_before_anything_is_sent,
    a_missing_file_stops_the_run_before_anything_is_sent,
    a_delimiter_keeps_every_other_byte,
    a_bad_json_line_is_named_and_the_others_are_sent,
    likely_mistakes_are_sent_as_they_are_with_a_warning,
);

fn a_file_from_windows_reads_as_a_clean_one(site: &Site) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("mes données (1).txt");
    let topic = site.topic("-p 1");
    fs::write(&path, "\u{feff}clé:café\r\n\r\nk:last").unwrap();
    site.producer(&topic, "-K :").args([&path, &path]).run().success();
    fs::write(&path, "\u{feff}{\"key\":\"é\",\"payload\":\"à\"}\r\n\r\n{\"payload\":\"end\"}")
        .unwrap();
    site.producer(&topic, "-J").arg(&path).run().success();
    let expected = json!([
        ["clé", "café"],
        [null, ""],
        ["k", "last"],
        ["clé", "café"],
        [null, ""],
        ["k", "last"],
        ["é", "à"],
        [null, "end"],
    ]);
    assert_eq!(site.fields(&topic, &["key", "payload"]), expected);
}

fn utf16_is_refused_by_name_before_anything_is_sent(site: &Site) {
    let dir = tempfile::tempdir().unwrap();
    let [good, wide] = ["good.txt", "wide.txt"].map(|name| dir.path().join(name));
    let bytes: Vec<_> =
        "\u{feff}one\r\ntwo\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(&good, "fine\n").unwrap();
    fs::write(&wide, &bytes).unwrap();
    let topic = site.topic("-p 1");
    site.producer(&topic, "")
        .args([&good, &wide])
        .run()
        .exited(1)
        .complains(&["wide.txt", "UTF-16"]);
    for (flags, input) in [("", &bytes[..]), ("", &bytes[2..]), ("-J", &bytes[..])] {
        site.producer(&topic, flags).run_with(input).exited(1).complains(&["stdin", "UTF-16"]);
    }
    assert_eq!(site.read(&topic, ""), "");
}

fn a_missing_file_stops_the_run_before_anything_is_sent(site: &Site) {
    let (dir, topic) = (tempfile::tempdir().unwrap(), site.topic("-p 1"));
    for (path, cause) in
        [(dir.path().join("absent"), "No such file"), (dir.path().into(), "directory")]
    {
        let output = site.producer(&topic, "-").arg(&path).run_with("from stdin\n");
        output.exited(1).complains(&[path.to_str().unwrap(), cause]);
    }
    assert_eq!(site.read(&topic, ""), "");
}

fn a_delimiter_keeps_every_other_byte(site: &Site) {
    let (topic, input) = (site.topic("-p 1"), b"\xEF\xBB\xBFa\r\n\0\0\xFF\n\0");
    site.producer(&topic, r"-D \0").run_with(input).success();
    assert_eq!(site.read(&topic, "-f %S,"), "6,0,2,");
    assert_eq!(site.consumer(&topic, r"-e -D \0").run().success().stdout, input);
}

fn a_bad_json_line_is_named_and_the_others_are_sent(site: &Site) {
    let topic = site.topic("-p 1");
    let input = "{\"payload\":\"a\"}\n{\"value\":\"b\"}\n{\"payload\":\n{\"payload\":\"d\"}\n";
    site.producer(&topic, "-J").run_with(input).exited(1).complains(&[
        "stdin:2: not stored: unknown field `value`",
        "stdin:3:",
        "2 records acknowledged, 2 failed, 0 unknown",
    ]);
    assert_eq!(site.read(&topic, ""), "a\nd\n");
}

fn likely_mistakes_are_sent_as_they_are_with_a_warning(site: &Site) {
    let topic = site.topic("-p 1 -c retention.ms=-1");
    site.producer(&topic, "-J")
        .run_with(r#"{"ts":1769851800}"#)
        .success()
        .complains(&["looks like seconds"]);
    assert_eq!(site.read(&topic, "-f %T"), "1769851800");
    site.producer(&topic, "").run_with("a\rb\r").success().complains(&["one record", "-D"]);
    assert_eq!(site.read(&topic, "-o 1"), "a\rb\r\n");
}
