//! Writing to stdout and stderr.
//!
//! Invariant: no byte from a record or a broker can steer a terminal, and no write panics.

use std::fmt;
use std::io::{self, IsTerminal, Write};

use serde::Serialize;

use super::Failure;

/// Writes one line to stderr.
pub fn say(message: impl fmt::Display) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr(), "{}", escaped(&message.to_string()));
}

/// Writes to stdout now.
pub fn print(bytes: &[u8]) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(Failure::of_stdout)
}

/// Whether stdout is a terminal.
pub fn is_terminal() -> bool {
    io::stdout().is_terminal()
}

/// `text` with its control characters spelled out.
pub fn escaped(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\t' | '\n' | '\r' => shown.extend(c.escape_default()),
            _ if c.is_ascii_control() => shown += &format!("\\x{:02x}", c as u8),
            _ if steers(c) => shown.extend(c.escape_unicode()),
            _ => shown.push(c),
        }
    }
    shown
}

/// Appends `bytes`: as they are, or for a terminal with controls and broken UTF-8 spelled out.
pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8], terminal: bool) {
    if !terminal {
        return out.extend_from_slice(bytes);
    }
    for chunk in bytes.utf8_chunks() {
        out.extend(escaped(chunk.valid()).bytes());
        out.extend(chunk.invalid().escape_ascii());
    }
}

/// Appends `value` as one line of JSON.
pub fn put_json(out: &mut Vec<u8>, value: &impl Serialize, terminal: bool) {
    let start = out.len();
    serde_json::to_writer(&mut *out, value).expect("our types have only string keys");
    if terminal {
        // JSON lets DEL and the C1 controls through unescaped.
        for c in String::from_utf8_lossy(&out.split_off(start)).chars() {
            let shown = if steers(c) { format!("\\u{:04x}", c as u32) } else { c.to_string() };
            out.extend(shown.bytes());
        }
    }
    out.push(b'\n');
}

/// Controls, and the characters that reorder the text around them.
fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `count` and `noun`, in the plural unless the count is 1.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_terminal_gets_controls_spelled_out() {
        let bytes = b"caf\xc3\xa9\x1b[2J\n\xc2\x9b\xff";
        let (mut shown, mut piped) = (Vec::new(), Vec::new());
        put_bytes(&mut shown, bytes, true);
        put_bytes(&mut piped, bytes, false);
        assert_eq!(String::from_utf8(shown).unwrap(), r"café\x1b[2J\n\u{9b}\xff");
        assert_eq!(piped, bytes);
    }

    #[test]
    fn json_for_a_terminal_has_no_controls_and_the_same_meaning() {
        let (text, mut out) = ("é\u{1b}\u{7f}\u{9b}", Vec::new());
        put_json(&mut out, &text, true);
        assert_eq!(out, "\"é\\u001b\\u007f\\u009b\"\n".as_bytes());
        assert_eq!(serde_json::from_slice::<String>(&out).unwrap(), text);
    }
}
