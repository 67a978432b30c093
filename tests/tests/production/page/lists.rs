//! What the page lists, and what it leaves out.

use larch_tests::raw::batch;
use larch_tests::tools::admin;
use larch_tests::{Broker, Larch, wait_for_ok};

/// Waits until the markup of a section holds all of `phrases`.
#[track_caller]
fn section(larch: &Larch, path: &str, id: &str, phrases: &[&str]) -> String {
    wait_for_ok(&format!("#{id} to say {phrases:?}"), || {
        let (_, page) = larch.http_get(path);
        let (_, rest) = page.split_once(&format!("id=\"{id}\"")).unwrap();
        let section = rest.split_once("</section>").unwrap().0.to_owned();
        if phrases.iter().all(|it| section.contains(it)) { Ok(section) } else { Err(section) }
    })
}

#[test]
fn a_move_shows_its_progress_and_no_record_shows() {
    let larch = Larch::builder().log_dirs(["a", "b"]).toml("limits.move_rate = '1KiB'").start();
    let mut connection = larch.connect();
    connection.create_topic("t", 1, &[]);
    for _ in 0..8 {
        connection.produce("t", 0, batch(["secret".repeat(90_000).as_str()])).unwrap();
    }
    let mut dirs = larch.log_dirs();
    dirs.sort_by_key(|dir| !dir.join("t-0").exists());
    let [from, to] = [0, 1].map(|n| dirs[n].to_str().unwrap());
    admin(&larch, &format!("dir move t:0 --broker 1 --to {to}")).success();
    section(&larch, "/", "moves", &["t:0", from, to, " of 4.1 MiB"]);
    section(&larch, "/", "topics", &["4.1 MiB"]);
    assert!(!larch.http_get("/?all").1.contains("secret"));

    admin(&larch, "dir cancel t:0 --broker 1").success();
    section(&larch, "/", "moves", &["Nothing is being moved"]);
}

#[test]
fn lists_are_bounded_and_say_how_much_they_leave_out() {
    let larch = Larch::builder().toml("storage.durability = 'page-cache'").start();
    admin(&larch, "topic create few -p 2").success();
    let dir = larch.log_dirs().remove(0);
    admin(&larch, "topic create many -p 600").success();
    admin(&larch, &format!("dir offline {} --broker 1", dir.display())).success();
    let short = section(&larch, "/", "partitions", &["The first 10 of 602", "offline"]);
    let long = section(&larch, "/?all", "partitions", &["The first 500 of 602"]);
    assert_eq!([short, long].map(|it| it.matches("<tr>").count() - 1), [10, 500]);
    section(&larch, "/", "verdict", &["602 partitions offline"]);
}
