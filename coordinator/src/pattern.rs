//! Clients' regular expressions over names.

use regex::bytes::{Regex, RegexBuilder};

/// The longest pattern.
pub const PATTERN_BYTES_MAX: usize = 16 << 10;
const COMPILED_BYTES_MAX: usize = 1 << 20;

/// A pattern that must match the whole of a name.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl Pattern {
    /// An error says what is wrong with it.
    pub fn new(pattern: &str) -> Result<Pattern, String> {
        if pattern.len() > PATTERN_BYTES_MAX {
            return Err(format!("the pattern is longer than {PATTERN_BYTES_MAX} bytes"));
        }
        let build = |pattern: &str| {
            let built =
                RegexBuilder::new(pattern).unicode(false).size_limit(COMPILED_BYTES_MAX).build();
            built.map_err(|cause| format!("{:.2000}", cause.to_string()))
        };
        // Alone first, or `a)(b` would pass.
        build(pattern).and_then(|_| build(&format!("^(?:{pattern})$"))).map(Pattern)
    }

    /// Whether it matches.
    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name.as_bytes())
    }
}
