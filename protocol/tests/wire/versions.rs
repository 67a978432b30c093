//! The manual lists exactly the requests that the broker advertises.

use larch_protocol::versions::Api;

#[test]
fn the_table_of_requests_is_the_one_in_the_manual() {
    let page = include_str!("../../../docs/compatibility.md");
    let table = page.lines().skip_while(|line| !line.starts_with("| Request | Key |")).skip(2);
    let listed: Vec<_> = table.take_while(|line| line.starts_with('|')).collect();
    let row = |api: &Api| {
        let (name, key, (first, last)) = (api.name(), api.key(), api.versions().into_inner());
        format!("| {name} | {key} | {first} | {last} |")
    };
    assert_eq!(listed, Api::ALL.iter().map(row).collect::<Vec<_>>());
}
