//! The page's tables. Each shows at most `most` rows.

use std::time::Duration;

use larch_controller::Partition;
use larch_protocol::admin::Outlook;
use maud::{Markup, Render, html};

use super::parts::Column::{Name, Number, State, Text, Wide};
use super::parts::{Table, badge, bar, class, count_of, foreign, or_unknown};
use super::units::{age, bytes, latency, number, time};
use crate::http::status::*;
use crate::metrics::Trouble;

/// A call that has run this long is worth showing.
const SLOW: Duration = Duration::from_secs(1);

pub fn brokers(picture: &Picture, most: usize) -> Markup {
    let row = |row: &BrokerRow| {
        let (broker, report) = (&row.broker, row.report.as_deref());
        let role = picture.quorum.as_ref().map(|quorum| {
            let votes = quorum.members.iter().any(|it| it.node == broker.id && it.voter);
            let role = if votes { "voter" } else { "learner" };
            if quorum.leader == broker.id { "controller" } else { role }
        });
        let address = broker.listeners.first().map(|it| format!("{}:{}", it.host, it.port));
        let rate = |n: usize| report.map(|it| it.rates.first().map_or(0.0, |rates| rates.0[n]));
        let rate = |n| or_unknown(rate(n).map(|rate| bytes(rate as u64) + "/s"));
        [
            html! {
                "Broker " (broker.id)
                @if let Some(rack) = &broker.rack { " " span .faint { "rack " (foreign(rack)) } }
            },
            badge(row.state()),
            or_unknown(role),
            foreign(&address.unwrap_or_default()),
            html! { (number(row.leaders)) span .faint { " of " (number(row.replicas)) } },
            or_unknown(report.map(|it| number(it.connections))),
            rate(0),
            rate(1),
            or_unknown(report.map(|it| age(it.uptime))),
            or_unknown(report.map(|it| foreign(&it.version))),
        ]
    };
    let columns = [
        Name("Broker"),
        State("State"),
        Text("Role"),
        Text("Address"),
        Number("Leads"),
        Number("Clients"),
        Number("In"),
        Number("Out"),
        Number("Up for"),
        Number("Version"),
    ];
    let (total, if_empty) = (picture.brokers.len(), "No broker is registered.");
    Table { id: "brokers", title: "Brokers", columns, total, if_empty, caveat: None }
        .with(picture.brokers.iter().map(row), most)
}

pub fn dirs(picture: &Picture, most: usize) -> Markup {
    let row = |row: &DirRow| {
        let (dir, state) = (&row.dir, row.state());
        let absent = || {
            if row.is_reported {
                html! { "–" }
            } else {
                or_unknown(None::<&str>)
            }
        };
        let space = |(free, all): (u64, u64)| {
            let tone = if free < all / 10 { Tone::Warning } else { Tone::Good };
            html! {
                (bar(all.saturating_sub(free), all, tone))
                (bytes(free)) span .faint { " free of " (bytes(all)) }
            }
        };
        let mean = |n: usize| match dir.latency.map(|it| it.means[n]) {
            Some(Some(mean)) => latency(mean).render(),
            Some(None) => html! { span .faint { "idle" } },
            None => absent(),
        };
        let waiting = dir.latency.and_then(|it| it.waiting).filter(|&span| span >= SLOW);
        let damage = count_of(dir.damaged_ranges, ["damaged range", "damaged ranges"]);
        [
            html! {
                (foreign(&dir.path))
                @if let Some(reason) = &dir.reason { p .reason .(class(state.0)) { (foreign(reason)) } }
                @if let Some(span) = waiting {
                    p .reason .warning { "one call has been running for " (age(span)) }
                }
                @if dir.damaged_ranges > 0 { p .reason .bad { (damage) } }
            },
            badge(state),
            html! { (row.node) },
            number(row.replicas).render(),
            dir.space.map_or_else(absent, space),
            mean(0),
            mean(1),
            mean(2),
        ]
    };
    let columns = [
        Name("Directory"),
        State("State"),
        Number("Broker"),
        Number("Replicas"),
        Wide("Space"),
        Number("Read"),
        Number("Write"),
        Number("Sync"),
    ];
    let (total, if_empty) = (picture.dirs.len(), "No broker has a log directory.");
    Table { id: "dirs", title: "Directories", columns, total, if_empty, caveat: None }
        .with(picture.dirs.iter().map(row), most)
}

/// Without damage there is only a place for the script to fill.
pub fn damage(picture: &Picture, most: usize) -> Markup {
    let (id, List { rows, total }) = ("damage", &picture.damage);
    if *total == 0 {
        return html! { section #(id) data-live hidden {} };
    }
    let row = |DamageRow { node, path, range }: &DamageRow| {
        let tone = if range.outlook == Outlook::Lost { Tone::Bad } else { Tone::Warning };
        [
            foreign(&range.partition),
            badge((tone, range.outlook.name())),
            // As `partition discard` takes them.
            html! { (range.first) "-" (range.last) },
            foreign(&range.cause),
            html! { (node) },
            foreign(path),
        ]
    };
    let columns = [
        Name("Partition"),
        State("Outlook"),
        Text("Offsets"),
        Text("Cause"),
        Number("Broker"),
        Wide("Directory"),
    ];
    let caveat = "No replica has a good copy of a lost range. Readers stop there until \
                  `larch-admin partition discard` gives it up.";
    let caveat = rows.iter().any(|it| it.range.outlook == Outlook::Lost).then_some(caveat);
    Table { id, title: "Damaged ranges", columns, total: *total, if_empty: "", caveat }
        .with(rows.iter().map(row), most)
}

pub fn moves(picture: &Picture, most: usize) -> Markup {
    let row = |row: &MoveRow| {
        let progress = match row.progress {
            Progress::Bytes(None) => html! { span .faint { "waiting" } },
            Progress::Bytes(Some((done, all))) => html! {
                (bar(done, all, Tone::Good)) (bytes(done)) span .faint { " of " (bytes(all)) }
            },
            Progress::InSync(done, all) => html! {
                (bar(done as u64, all as u64, Tone::Good)) (done) span .faint { " of " (all) " in sync" }
            },
        };
        [foreign(&row.name), foreign(&row.from), foreign(&row.to), progress]
    };
    let columns = [Name("Partition"), Wide("From"), Wide("To"), Wide("Progress")];
    let (total, if_empty) = (picture.moves.total, "Nothing is being moved.");
    Table { id: "moves", title: "Moves", columns, total, if_empty, caveat: None }
        .with(picture.moves.rows.iter().map(row), most)
}

pub fn topics(picture: &Picture, most: usize) -> Markup {
    let row = |row: &TopicRow| {
        let state = match Trouble::ALL.into_iter().zip(row.troubles).find(|it| it.1 > 0) {
            Some((worst, count)) => {
                badge((Some(worst).into(), &format!("{} {}", number(count), worst.words())))
            }
            None => badge((Tone::Good, "healthy")),
        };
        [
            foreign(&row.topic.name),
            state,
            number(row.topic.partitions.len() as u64).render(),
            row.topic.replication_factor().render(),
            or_unknown(row.bytes.map(bytes)),
        ]
    };
    let columns =
        [Name("Topic"), State("State"), Number("Partitions"), Number("Replicas"), Number("Size")];
    let (total, if_empty) = (picture.topics.total, "There are no topics yet.");
    Table { id: "topics", title: "Topics", columns, total, if_empty, caveat: None }
        .with(picture.topics.rows.iter().map(row), most)
}

pub fn partitions(picture: &Picture, most: usize) -> Markup {
    let row = |row: &PartitionRow| {
        [
            foreign(&row.name),
            badge((row.trouble.into(), row.trouble.map_or("healthy", Trouble::words))),
            replicas(&row.partition),
            or_unknown(row.extent.map(|it| number(it.high_watermark.0))),
        ]
    };
    let columns = [Name("Partition"), State("State"), Text("Replicas"), Number("End offset")];
    let (total, if_empty) = (picture.partitions.total, "There are no partitions yet.");
    Table { id: "partitions", title: "Partitions", columns, total, if_empty, caveat: None }
        .with(picture.partitions.rows.iter().map(row), most)
}

fn replicas(partition: &Partition) -> Markup {
    html! {
        @for node in partition.nodes() {
            @if partition.leader == Some(node) {
                b .replica title="leader" { (node) }
            } @else if partition.isr.contains(&node) {
                span .replica title="in sync" { (node) }
            } @else {
                s .replica .bad title="out of sync" { (node) }
            }
            " "
        }
    }
}

pub fn groups(picture: &Picture, most: usize) -> Markup {
    let row = |row: &GroupRow| {
        let tone = match row.state.as_str() {
            "Stable" => Tone::Good,
            "Empty" => Tone::Unknown,
            _ => Tone::Warning,
        };
        [
            foreign(&row.id),
            badge((tone, &row.state)),
            html! { @for (n, id) in row.clients.iter().enumerate() { @if n > 0 { ", " } (foreign(id)) } },
            number(row.members.into()).render(),
            html! { (row.coordinator) },
            or_unknown(row.lag.map(number)),
        ]
    };
    let columns = [
        Name("Group"),
        State("State"),
        Wide("Client ids"),
        Number("Members"),
        Number("Coordinator"),
        Number("Lag"),
    ];
    let caveat = "Some groups may be missing: their coordinator has not answered.";
    let caveat = picture.lacks_groups.then_some(caveat);
    let (total, if_empty) = (picture.groups.total, "No group is known.");
    Table { id: "groups", title: "Consumer groups", columns, total, if_empty, caveat }
        .with(picture.groups.rows.iter().map(row), most)
}

pub fn events(picture: &Picture, most: usize) -> Markup {
    let row = |event: &Event| {
        [time(event.at), html! { span .event .(class(event.tone)) { (foreign(&event.text)) } }]
    };
    let columns = [Text("When"), Wide("What")];
    let (total, if_empty) = (picture.events.len(), "Nothing has happened.");
    Table { id: "events", title: "Health events", columns, total, if_empty, caveat: None }
        .with(picture.events.iter().map(row), most)
}
