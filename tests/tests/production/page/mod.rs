//! The status page, and the HTTP listener that serves it.

mod access;
mod browser;
mod lists;
mod live;
pub mod member;
mod text;

/// Markup, quotes, a line that poses as the log's or the metrics', and a terminal's escape.
const NASTY: &str = "<img src=x onerror=alert(1)>\"'&\\\nforged 1\r\x1b[2J";
/// The same, with what cannot be printed spelled out.
const NASTY_SHOWN: &str = r#"<img src=x onerror=alert(1)>"'&\\nforged 1\r\u{1b}[2J"#;
