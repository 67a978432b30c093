//! One page, loaded once in a real browser, while a cluster has a bad day.

use larch_tests::Cluster;
use larch_tests::tools::admin_until;
use serde_json::{Value, json};

use super::browser::Browser;
use super::{NASTY, NASTY_SHOWN, member};

fn has(row: &Value, column: &str, words: &str) -> bool {
    row[column].as_str().unwrap().contains(words)
}

#[test]
fn a_browser_follows_three_nodes_through_an_offline_directory_and_lost_brokers() {
    let mut cluster = Cluster::builder(3).tls().each(|node| node.log_dirs(["a", "b"])).start();
    cluster.create_on("alpha", &[2], &[]);
    cluster.create_on("zulu", &[3, 1, 2], &[]);
    let origin = format!("http://{}/", cluster[1].http_address());
    let mut page = Browser::open(&origin);
    page.eval("window.isTheFirstLoad = true");
    page.wait_until("document.title == 'Healthy · Larch'");
    page.wait_table("dirs", "the space of all six directories", |rows| {
        let is_known = |row: &Value| row["State"] == "online" && has(row, "Space", "free of");
        rows.len() == 6 && rows.iter().all(is_known)
    });

    // No broker leads both topics, so none can tell the lag alone.
    let (group, client) = (format!("group {NASTY}"), format!("client {NASTY}"));
    for (topic, records, committed) in [("alpha", 100, 40), ("zulu", 10, 5)] {
        cluster.append(topic, 0..records);
        member::commit(&cluster, &group, topic, committed);
    }
    member::join(&cluster, &group, &client);
    page.wait_table("groups", "the group, its client and its lag", |rows| {
        let shown = |row: &Value| json!([row["Group"], row["Client ids"], row["Lag"]]);
        let expected =
            json!([format!("group {NASTY_SHOWN}"), format!("client {NASTY_SHOWN}"), "65"]);
        rows.iter().map(shown).eq([expected])
    });
    assert_eq!(page.eval("document.querySelectorAll('main img').length"), 0);
    page.wait_table("dirs", "another broker's latency", |rows| {
        rows.iter().any(|row| row["Broker"] == "2" && row["Sync"].as_str().unwrap().ends_with('s'))
    });
    page.wait_until("/peak [1-9]/.test(document.querySelector('figure').textContent)");
    let phone = json!({ "width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false });
    page.call("Emulation.setDeviceMetricsOverride", phone);
    page.wait_until("innerWidth == 360 && document.documentElement.scrollWidth <= 360");

    let segment = cluster[3].segments("zulu", 0).remove(0);
    let dir = segment.ancestors().nth(2).unwrap().to_str().unwrap();
    admin_until(0, &cluster[3], &format!("dir offline {dir} --broker 3"));
    page.wait_table("dirs", "the offline directory, first", |rows| {
        rows[0]["State"] == "offline"
            && has(&rows[0], "Directory", dir)
            && has(&rows[0], "Directory", "an operator took it offline")
    });
    page.wait_table("partitions", "the unhealthy partition, first", |rows| {
        rows[0]["Partition"] == "zulu:0" && rows[0]["State"] == "under-replicated"
    });
    page.wait_table("topics", "the healthy topic, last", |rows| rows[2]["Topic"] == "alpha");
    page.wait_until(
        "document.getElementById('verdict').textContent.includes('1 directory offline')",
    );
    // Too many events may have followed for the short list.
    let event = format!("{dir} on broker 3 is offline: an operator");
    larch_tests::wait_until("the event", || cluster[1].http_get("/?all").1.contains(&event));

    cluster[2].kill();
    page.wait_table("dirs", "a dead broker's directories to be unknown", |rows| {
        let is_unknown = |row: &&Value| row["State"] == "unknown" && row["Space"] == "unknown";
        rows.iter().filter(|row| row["Broker"] == "2").filter(is_unknown).count() == 2
    });
    page.wait_table("brokers", "the dead broker, first", |rows| {
        rows[0]["Broker"] == "Broker 2"
            && rows[0]["State"] == "fenced"
            && rows[0]["In"] == "unknown"
    });

    page.wait_until("!document.getElementById('lost').checkVisibility()");
    cluster[1].kill();
    page.wait_until("document.getElementById('lost').checkVisibility()");
    cluster[1].restart();
    page.wait_until("!document.getElementById('lost').checkVisibility()");
    assert_eq!(page.eval("window.isTheFirstLoad"), true);

    let requests = page.events("Network.requestWillBeSent");
    let urls = Vec::from_iter(requests.iter().map(|it| it["request"]["url"].as_str().unwrap()));
    assert!(urls.len() > 4 && urls.iter().all(|url| url.starts_with(&origin)), "{urls:?}");
    let complaints = page.events("Log.entryAdded");
    assert!(complaints.iter().all(|it| it["entry"]["source"] != "security"), "{complaints:?}");

    let inline = "const script = document.createElement('script');
        script.textContent = 'window.ran = true';
        document.body.append(script);
        window.ran === undefined";
    assert_eq!(page.eval(inline), true, "the page's policy let an inline script run");
}
