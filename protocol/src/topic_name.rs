//! Which topic names are legal. A name becomes a folder name, so the rule guards the disk too.

/// The longest legal name.
pub const LENGTH_MAX: usize = 249;

/// The topic that keeps groups and their offsets.
pub const OFFSETS: &str = "__consumer_offsets";
/// The topic that keeps transactional ids.
pub const TRANSACTIONS: &str = "__transaction_state";

/// Why a topic name is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum BadTopicName {
    #[error("a topic name cannot be empty")]
    Empty,
    #[error("a topic name cannot be \".\" or \"..\"")]
    Dots,
    #[error("a topic name has at most {LENGTH_MAX} characters, and this one has {0}")]
    TooLong(usize),
    #[error("a topic name cannot hold {0:?}; use ASCII letters, digits, '.', '_' and '-'")]
    Character(char),
}

/// Checks a name by Kafka's rule.
pub fn check(name: &str) -> Result<(), BadTopicName> {
    let legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    match name {
        "" => Err(BadTopicName::Empty),
        "." | ".." => Err(BadTopicName::Dots),
        _ => match name.chars().find(|&c| !legal(c)) {
            Some(c) => Err(BadTopicName::Character(c)),
            None if name.len() > LENGTH_MAX => Err(BadTopicName::TooLong(name.len())),
            None => Ok(()),
        },
    }
}

/// Whether a name is that of one of Kafka's own topics, or collides with one. No client may create
/// or write to it.
pub fn is_internal(name: &str) -> bool {
    name.starts_with(['_', '.'])
        && matches!(name.replace('.', "_").as_str(), OFFSETS | TRANSACTIONS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_could_escape_a_folder_are_refused() {
        assert_eq!(check(".."), Err(BadTopicName::Dots));
        assert_eq!(check("a/b"), Err(BadTopicName::Character('/')));
        assert_eq!(check(""), Err(BadTopicName::Empty));
        assert_eq!(check(&"x".repeat(250)), Err(BadTopicName::TooLong(250)));
        assert_eq!(check(&"x".repeat(249)), Ok(()));
        assert_eq!(check("Orders.v2_eu-1"), Ok(()));
    }
}
