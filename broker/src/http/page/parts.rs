//! The pieces that the page's sections share.

use maud::{Markup, Render, html};

use super::units::number;
use crate::http::status::Tone;
use crate::tools::printable;

/// A table under its heading. On a phone each row is a card, whose cells show their column's name.
pub struct Table<'a, const N: usize> {
    pub id: &'a str,
    pub title: &'a str,
    pub columns: [Column; N],
    /// How many rows there are, shown or not.
    pub total: usize,
    pub if_empty: &'a str,
    pub caveat: Option<&'a str>,
}

#[derive(Clone, Copy)]
pub enum Column {
    /// What a row is about.
    Name(&'static str),
    State(&'static str),
    Text(&'static str),
    /// Text that takes a whole line of a card.
    Wide(&'static str),
    Number(&'static str),
}

impl Column {
    fn label_and_class(self) -> (&'static str, &'static str) {
        match self {
            Column::Name(label) => (label, "name"),
            Column::State(label) => (label, "status"),
            Column::Text(label) => (label, "text"),
            Column::Wide(label) => (label, "wide"),
            Column::Number(label) => (label, "number"),
        }
    }
}

impl<const N: usize> Table<'_, N> {
    /// Shows at most `most` of the rows.
    pub fn with(self, rows: impl Iterator<Item = [Markup; N]>, most: usize) -> Markup {
        let rows = Vec::from_iter(rows.take(most));
        let columns = self.columns.map(Column::label_and_class);
        html! {
            section #(self.id) .card data-live {
                h2 { (self.title) " " small { (number(self.total as u64)) } }
                @if let Some(caveat) = self.caveat { p .caveat { (caveat) } }
                @if rows.is_empty() {
                    p .note { (self.if_empty) }
                } @else {
                    table {
                        thead { tr { @for (label, class) in columns { th .(class) { (label) } } } }
                        tbody {
                            @for row in &rows {
                                tr {
                                    @for (cell, (label, class)) in row.iter().zip(columns) {
                                        td .(class) data-label=(label) { (cell) }
                                    }
                                }
                            }
                        }
                    }
                }
                @if rows.len() < self.total {
                    p .note {
                        "The first " (rows.len()) " of " (number(self.total as u64)) ". "
                        @if most < usize::MAX {
                            a href={ "?" (super::LONG) "#" (self.id) } { "Show more" }
                        } @else {
                            code { "larch-admin" } " lists them all."
                        }
                    }
                }
            }
        }
    }
}

pub fn class(tone: Tone) -> &'static str {
    match tone {
        Tone::Bad => "bad",
        Tone::Unknown => "unknown",
        Tone::Warning => "warning",
        Tone::Good => "good",
    }
}

pub fn badge((tone, words): (Tone, &str)) -> Markup {
    html! { span .badge .(class(tone)) { (words) } }
}

/// Text from a client or a disk. It can neither hide a character nor turn its neighbours around.
pub fn foreign(text: &str) -> Markup {
    html! { bdi { (printable(text)) } }
}

pub fn or_unknown(value: Option<impl Render>) -> Markup {
    value.map_or_else(|| html! { span .faint { "unknown" } }, |value| value.render())
}

pub fn bar(part: u64, whole: u64, tone: Tone) -> Markup {
    let percent = 100.0 * part.min(whole) as f64 / whole.max(1) as f64;
    html! {
        svg .bar .(class(tone)) aria-hidden="true" {
            rect width=(format!("{percent:.1}%")) height="100%" {}
        }
    }
}

pub fn count_of(count: u64, [one, many]: [&str; 2]) -> String {
    format!("{} {}", number(count), if count == 1 { one } else { many })
}
