//! The status page's markup.
//!
//! Invariant: all of it is built by `html!`, which escapes what it is given. Nothing here uses
//! `PreEscaped`.

mod chart;
mod parts;
mod tables;
mod units;

use maud::{DOCTYPE, Markup, html};

use super::status::{Picture, Tone};
use crate::metrics::Trouble;
use parts::{class, count_of};

/// Each path, with its type and its text.
pub const ASSETS: [(&str, &str, &str); 3] = [
    ("/page.css", "text/css; charset=utf-8", include_str!("page.css")),
    ("/refresh.js", "text/javascript; charset=utf-8", include_str!("refresh.js")),
    ("/icon.svg", "image/svg+xml", include_str!("icon.svg")),
];

/// The query that asks for long lists.
pub const LONG: &str = "all";
/// How many rows a short list has: of brokers or directories, and of anything else.
const SHORT: (usize, usize) = (50, 10);

/// The script replaces each `data-live` element by the one with its id in a later page.
pub fn render(picture: &Picture, long: bool) -> Markup {
    let problems = problems(picture);
    let tone = problems.iter().map(|problem| problem.0).min().unwrap_or(Tone::Good);
    let verdict = match tone {
        Tone::Good => "Healthy",
        Tone::Warning | Tone::Unknown => "Degraded",
        Tone::Bad => "Needs attention",
    };
    let (machine_rows, rows) = if long { (usize::MAX, usize::MAX) } else { SHORT };
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title #title data-live { (verdict) " · Larch" }
                link rel="icon" href="icon.svg";
                link rel="stylesheet" href="page.css";
                script src="refresh.js" defer {}
                noscript { meta http-equiv="refresh" content="5"; }
            }
            body {
                p #lost role="alert" hidden {
                    strong { "This page has lost the broker. " }
                    "What it shows is out of date; it keeps trying."
                }
                header {
                    h1 { img src="icon.svg" alt=""; "Larch" }
                    p #source data-live {
                        span { "Cluster " code { (picture.image.cluster_id()) } }
                        span { "from broker " (picture.node) " at " (units::time(picture.at)) }
                    }
                }
                main {
                    section #verdict .(class(tone)) data-live {
                        h2 { (verdict) }
                        ul {
                            @for (_, problem) in &problems { li { (problem) } }
                            @if problems.is_empty() {
                                li { "Every broker, directory and replica is in service." }
                            }
                        }
                    }
                    (tables::damage(picture, rows))
                    (chart::throughput(picture))
                    (tables::brokers(picture, machine_rows))
                    (tables::dirs(picture, machine_rows))
                    (tables::moves(picture, rows))
                    div .pair {
                        (tables::topics(picture, rows))
                        (tables::partitions(picture, rows))
                    }
                    (tables::groups(picture, rows))
                    (tables::events(picture, rows))
                }
                footer {
                    @if long { a href="./" { "Short lists" } }
                    a href="metrics" { "Metrics" }
                    span { "Read-only. Times are UTC." }
                }
            }
        }
    }
}

/// What is wrong, in a few words each.
fn problems(picture: &Picture) -> Vec<(Tone, String)> {
    let mut all = Vec::new();
    if picture.quorum.is_none() {
        all.push((Tone::Bad, "No controller answers".to_owned()));
    }
    let mut tally = |names: [&str; 2], states: Vec<(Tone, &str)>| {
        for alike in states.chunk_by(PartialEq::eq).filter(|alike| alike[0].0 != Tone::Good) {
            let (tone, state) = alike[0];
            all.push((tone, format!("{} {state}", count_of(alike.len() as u64, names))));
        }
    };
    let sorted = |mut states: Vec<(Tone, &'static str)>| {
        states.sort();
        states
    };
    tally(["broker", "brokers"], sorted(picture.brokers.iter().map(|it| it.state()).collect()));
    tally(["directory", "directories"], sorted(picture.dirs.iter().map(|it| it.state()).collect()));
    for (trouble, count) in Trouble::ALL.into_iter().zip(picture.troubles).filter(|it| it.1 > 0) {
        let partitions = count_of(count, ["partition", "partitions"]);
        all.push((Some(trouble).into(), format!("{partitions} {}", trouble.words())));
    }
    let damaged = picture.damage.total as u64;
    if damaged > 0 {
        all.push((Tone::Bad, count_of(damaged, ["damaged range", "damaged ranges"])));
    }
    let members = picture.quorum.iter().flat_map(|quorum| &quorum.members);
    for member in members.filter(|member| member.metadata_full) {
        all.push((Tone::Bad, format!("Broker {} has no room for metadata", member.node)));
    }
    all
}
