//! The manual's table of faults names only tests that exist.

use std::fs;
use std::path::Path;

use larch_tests::locate::checkout;

/// The names of the functions that follow a test's attribute, or that `on_both!` makes tests of, in
/// the sources under `folder`.
fn tests_under(folder: &Path, names: &mut Vec<String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            tests_under(&path, names);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = fs::read_to_string(path).unwrap().replace("#[tokio::test", "#[test");
            let name = |rest: &str| Some(rest.split_once("fn ")?.1.split_once('(')?.0.to_owned());
            names.extend(source.split("#[test").skip(1).filter_map(name));
            let lists = source.split("on_both!(").skip(1).filter_map(|rest| rest.split_once(')'));
            let listed = lists.flat_map(|it| it.0.split(',')).map(str::trim);
            names.extend(listed.filter(|name| !name.is_empty()).map(String::from));
        }
    }
}

#[test]
fn every_fault_in_the_manual_names_a_test_that_exists() {
    let mut tests = Vec::new();
    for folder in ["broker", "controller", "storage", "tests/tests"] {
        tests_under(&checkout().join(folder), &mut tests);
    }
    let manual = fs::read_to_string(checkout().join("docs/faults.md")).unwrap();
    let rows = manual.lines().skip_while(|line| !line.starts_with("|---")).skip(1);
    let faults =
        Vec::from_iter(rows.filter(|row| row.starts_with('|') && !row.starts_with("| **")));
    assert!(!faults.is_empty());
    for row in faults {
        let last_cell = row.trim_end_matches('|').rsplit('|').next().unwrap();
        for name in last_cell.split("<br>").map(|it| it.trim_matches([' ', '`'])) {
            assert!(tests.iter().any(|test| test == name), "there is no test {name:?}: {row}");
        }
    }
}
