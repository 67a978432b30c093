//! The broker's log, on stderr.
//!
//! Invariant: an event is one line, whatever its message and fields hold.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::debug_fn;

use crate::config::LogFormat;

/// Starts the log, once for the process.
pub fn start_logging(format: LogFormat) {
    // Raft narrates each election and snapshot, which says nothing that an operator can act on.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info,openraft=error".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    // It would report a failed write to stderr on stderr, and panic when that fails too.
    let logs = logs.log_internal_errors(false);
    let fields = debug_fn(|line, field, value| {
        let value = printable(&format!("{value:?}"));
        match field.name() {
            "message" => write!(line, "{value}"),
            name => write!(line, "{name}={value}"),
        }
    });
    match format {
        LogFormat::Json => logs.json().flatten_event(true).init(),
        LogFormat::Text => {
            let logs = logs.with_ansi(io::stderr().is_terminal()).with_target(false);
            logs.fmt_fields(fields.delimited(" ")).init();
        }
    }
}

/// Spells out the characters that break a line, steer a terminal or turn text around.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}
