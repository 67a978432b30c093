//! The charts of throughput, as SVG.

use maud::{Markup, html};

use super::units::{age, bytes, number};
use crate::http::status::{Picture, SAMPLE_EVERY, SAMPLES};

type Unit = fn(u64) -> String;

/// In the order of `Rates`.
const CHARTS: [(&str, Unit); 3] =
    [("From producers", bytes), ("To consumers and followers", bytes), ("Requests", number)];
const HEIGHT: f32 = 100.0;

pub fn throughput(picture: &Picture) -> Markup {
    let is_partial = picture.brokers.iter().any(|row| row.report.is_none());
    html! {
        section #throughput data-live {
            @for (n, (title, unit)) in CHARTS.into_iter().enumerate() {
                @let rates = Vec::from_iter(picture.rates.iter().map(|rates| rates.0[n]));
                @let peak = rates.iter().copied().fold(0.0, f32::max);
                figure .card {
                    figcaption {
                        span { (title) }
                        strong { (unit(rates.first().map_or(0, |&now| now as u64))) small { "/s" } }
                    }
                    (plot(&rates, peak))
                    p .note {
                        span {
                            "last " (age(SAMPLE_EVERY * SAMPLES as u32))
                            @if is_partial { ", brokers that answer" }
                        }
                        span { "peak " (unit(peak as u64)) "/s" }
                    }
                }
            }
        }
    }
}

/// The newest of `rates` comes first, and is drawn at the right.
fn plot(rates: &[f32], peak: f32) -> Markup {
    let right = SAMPLES - 1;
    let point = |(age, rate): (usize, &f32)| {
        format!(
            "{},{:.1} ",
            right.saturating_sub(age),
            HEIGHT * (0.98 - 0.94 * rate / peak.max(1.0))
        )
    };
    let line = String::from_iter(rates.iter().enumerate().map(point));
    let left = SAMPLES.saturating_sub(rates.len().max(1));
    html! {
        svg viewBox={ "0 0 " (right) " " (HEIGHT) } preserveAspectRatio="none" aria-hidden="true" {
            polygon points={ (line) (left) "," (HEIGHT) " " (right) "," (HEIGHT) } {}
            polyline points=(line) {}
        }
    }
}
