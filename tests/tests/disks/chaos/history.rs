//! What the clients did and saw, in the order in which it happened. The workload prints a line for
//! each event: its name, and then its fields.

use std::str::{FromStr, SplitAsciiWhitespace};

/// A record's key. Records are sent in the order of their numbers.
pub type Number = i64;
/// A checksum of a record's key, value, timestamp and headers.
pub type Digest = u32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Sent {
        partition: usize,
        number: Number,
        digest: Digest,
    },
    /// librdkafka gives no offset where it has inferred the acknowledgement from a later one.
    Acked {
        partition: usize,
        number: Number,
        offset: Option<i64>,
    },
    Seek {
        reader: Reader,
        partition: usize,
        offset: i64,
    },
    Read {
        reader: Reader,
        partition: usize,
        offset: i64,
        number: Number,
        digest: Digest,
    },
    /// A client has passed an error on to its application, instead of trying again.
    Failed(Box<str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reader {
    /// Follows every partition all along.
    Tail,
    /// Jumps about, on the plaintext listener.
    Plain,
    /// Jumps about, on the TLS listener.
    Tls,
    /// Reads everything, once the faults and the writes have ended.
    Last,
}

impl FromStr for Reader {
    type Err = ();

    fn from_str(name: &str) -> Result<Reader, ()> {
        match name {
            "tail" => Ok(Reader::Tail),
            "plain" => Ok(Reader::Plain),
            "tls" => Ok(Reader::Tls),
            "last" => Ok(Reader::Last),
            _ => Err(()),
        }
    }
}

/// The events on these lines.
pub fn parse(lines: &str) -> impl Iterator<Item = Event> {
    lines.lines().map(|line| event(line).unwrap_or_else(|| panic!("not an event: {line:?}")))
}

fn event(line: &str) -> Option<Event> {
    fn next<T: FromStr>(words: &mut SplitAsciiWhitespace<'_>) -> Option<T> {
        words.next()?.parse().ok()
    }
    let (name, rest) = line.trim_start().split_once(' ')?;
    let it = &mut rest.split_ascii_whitespace();
    Some(match name {
        "sent" => Event::Sent { partition: next(it)?, number: next(it)?, digest: next(it)? },
        "acked" => Event::Acked { partition: next(it)?, number: next(it)?, offset: next(it) },
        "seek" => Event::Seek { reader: next(it)?, partition: next(it)?, offset: next(it)? },
        "read" => Event::Read {
            reader: next(it)?,
            partition: next(it)?,
            offset: next(it)?,
            number: next(it)?,
            digest: next(it)?,
        },
        "failed" => Event::Failed(rest.into()),
        _ => return None,
    })
}
