//! What the clients did and saw, in the order in which it happened. The workload prints a line for
//! each event: its name, and then its fields.

use std::str::{FromStr, SplitAsciiWhitespace};

/// A record's key. Each producer sends records in the order of their numbers.
pub type Number = i64;
/// A checksum of a record's key, value, timestamp and headers.
pub type Digest = u32;
/// A transaction's number. It is also the offset that it commits, if it commits one.
pub type Transaction = i64;
/// A transactional id, and the group whose offset it commits. It has one transaction at a time.
pub type Writer = usize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Sent {
        partition: usize,
        number: Number,
        digest: Digest,
        transaction: Option<Transaction>,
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
    Began {
        transaction: Transaction,
        writer: Writer,
    },
    Took(Step, Transaction),
    /// A writer has read its group's offset, once its last transaction was over.
    Fetched {
        writer: Writer,
        offset: Option<Transaction>,
    },
    /// A client has passed an error on to its application, instead of trying again.
    Failed(Box<str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It is about to send its offset.
    Offset,
    /// It is about to ask for a commit.
    Committing,
    Committed,
    Aborted,
}

/// All but one read only what is committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reader {
    /// Follows every partition all along.
    Tail,
    /// Jumps about, on the plaintext listener, and reads uncommitted records too.
    Plain,
    /// Jumps about, on the TLS listener.
    Tls,
    /// Reads everything, once the faults and the writes have ended.
    Last,
}

impl Reader {
    pub fn reads_committed(self) -> bool {
        self != Reader::Plain
    }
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
        "sent" => Event::Sent {
            partition: next(it)?,
            number: next(it)?,
            digest: next(it)?,
            transaction: next(it),
        },
        "acked" => Event::Acked { partition: next(it)?, number: next(it)?, offset: next(it) },
        "seek" => Event::Seek { reader: next(it)?, partition: next(it)?, offset: next(it)? },
        "read" => Event::Read {
            reader: next(it)?,
            partition: next(it)?,
            offset: next(it)?,
            number: next(it)?,
            digest: next(it)?,
        },
        "began" => Event::Began { transaction: next(it)?, writer: next(it)? },
        "offset" => Event::Took(Step::Offset, next(it)?),
        "committing" => Event::Took(Step::Committing, next(it)?),
        "committed" => Event::Took(Step::Committed, next(it)?),
        "aborted" => Event::Took(Step::Aborted, next(it)?),
        "fetched" => {
            Event::Fetched { writer: next(it)?, offset: Some(next(it)?).filter(|&it| it >= 0) }
        }
        "failed" => Event::Failed(rest.into()),
        _ => return None,
    })
}
