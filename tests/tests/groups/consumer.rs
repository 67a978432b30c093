//! `larch-consumer -G`, against Larch and Apache Kafka.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use larch_client::{Offset, PartitionIndex};
use larch_tests::{Process, Run, wait_until};
use nix::sys::signal::Signal;

use crate::member::{FORMAT, parse};
use crate::site::{Line, Site, lines};

on_both!(
    each_run_goes_on_where_the_last_one_stopped,
    a_start_counts_only_where_the_group_has_no_offset,
    a_signal_commits_what_was_printed_and_leaves,
    what_could_not_be_written_is_not_committed,
    a_blocked_writer_commits_no_more_than_its_pipe_holds,
    an_offset_outside_the_log_is_an_error_that_names_the_cure,
);

fn consumer(site: &Site, flags: &str) -> Command {
    let mut consumer = site.program("larch-consumer", &format!("-G GROUP -t TOPIC {flags}"));
    consumer.args(["-f", FORMAT]);
    consumer
}

#[track_caller]
pub fn read(site: &Site, flags: &str) -> Vec<Line> {
    let mut read = parse(&consumer(site, flags).run().success().stdout);
    read.sort();
    read
}

fn each_run_goes_on_where_the_last_one_stopped(site: &Site) {
    site.write(0..5);
    let mut all = Vec::new();
    for (flags, count) in [("-c 3", 3), ("-c 0", 0), ("-c 8 -e", 8), ("-e", 9), ("-e", 0)] {
        let read = read(site, flags);
        assert_eq!(read.len(), count, "{flags}");
        all.extend(read);
        assert_eq!(site.committed().iter().sum::<u64>(), all.len() as u64, "{flags}");
    }
    all.sort();
    assert_eq!(all, lines(0..4, 0..5));
}

fn a_start_counts_only_where_the_group_has_no_offset(site: &Site) {
    site.write(0..2);
    assert_eq!(read(site, "-o end -e"), []);
    site.write(2..3);
    assert_eq!(read(site, "-o end -e"), lines(0..4, 2..3));
    assert_eq!(read(site, "-o beginning -e"), []);
    consumer(site, "-p 0").run().exited(2).complains(&["cannot be used with"]);
}

fn a_signal_commits_what_was_printed_and_leaves(site: &Site) {
    for (round, flags, signal, code) in
        [(0, "", Signal::SIGINT, 0), (1, "-c 9", Signal::SIGTERM, 1)]
    {
        site.write(round..round + 1);
        let mut process = Process::spawn(&mut consumer(site, flags));
        wait_until("the records", || parse(&process.stdout()).len() == 4);
        process.signal(signal);
        process.wait().exited(code);
        assert_eq!(site.committed(), [round + 1; 4]);
        let group = site.run(site.client.admin().describe_group(&site.group)).unwrap();
        assert!(group.members.is_empty(), "{group:?}");
    }
}

/// `command` under a shell, with its output sent to `path`.
fn writing_to(path: &Path, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"exec "$@" >"$0""#]).arg(path).arg(command.get_program());
    shell.args(command.get_args());
    shell
}

fn what_could_not_be_written_is_not_committed(site: &Site) {
    site.write(0..5);
    for flags in ["", "-e", "-c 2"] {
        let output = writing_to("/dev/full".as_ref(), &consumer(site, flags)).run();
        output.exited(1).complains(&["cannot write to stdout"]);
    }
    assert_eq!(read(site, "-e"), lines(0..4, 0..5));
}

fn a_blocked_writer_commits_no_more_than_its_pipe_holds(site: &Site) {
    let dir = tempfile::tempdir().unwrap();
    let pipe = dir.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut process = Process::spawn(&mut writing_to(&pipe, &consumer(site, "")));
    let mut reader = File::open(&pipe).unwrap();
    site.write(0..1);
    site.wait_committed(1);

    // Far more than a pipe holds. Reading a little shows that it has begun to write them.
    site.write_lines(Vec::from_iter((1..200).map(|at| (0, at, "x".repeat(2000)))));
    let mut output = vec![0; 100_000];
    reader.read_exact(&mut output).unwrap();
    process.signal(Signal::SIGKILL);
    process.wait();
    reader.read_to_end(&mut output).unwrap();
    let written = parse(&output).iter().filter(|line| line.0 == 0).count() as u64;
    assert!(written < 200 && site.committed()[0] <= written, "{written} {:?}", site.committed());
}

fn an_offset_outside_the_log_is_an_error_that_names_the_cure(site: &Site) {
    site.write(0..5);
    let (admin, partition) = (site.client.admin(), PartitionIndex(1));
    site.run(admin.trim(&site.topic, partition, Offset(3))).unwrap();
    for (offset, flags, fault) in [
        (1, "", "offset 1 is out of range"),
        (1, "-e", "offset 1 is out of range"),
        (9, "", "truncated at offset 5"),
        (9, "-e", "offset 9 is out of range"),
    ] {
        let offsets = [((site.topic.clone(), partition), Offset(offset))].into();
        site.run(admin.set_group_offsets(&site.group, &offsets)).unwrap();
        let output = consumer(site, flags).run().exited(1);
        output.complains(&[fault, "larch-admin group seek"]);
        assert!(site.committed().contains(&offset));
    }
}
