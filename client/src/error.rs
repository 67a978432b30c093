//! What can go wrong. Each message names the address or the subject, the cause and the next step.

use std::fmt::Display;
use std::ops::Range;
use std::time::Duration;

use larch_protocol::{ErrorCode, Offset, PartitionIndex};

/// The result of a client's call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It is `Clone`, because one failure can end many requests.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// A setting or an argument that cannot work, whatever the brokers say.
    #[error("{0}")]
    Invalid(String),
    /// No connection came about, so nothing was sent.
    #[error("cannot connect to {address}: {cause}; check the address, and that the broker runs")]
    Unreachable { address: String, cause: String },
    /// A connection ended. The broker may have acted on requests that were under way.
    #[error("lost the connection to {address}: {cause}; see the broker's log")]
    Disconnected { address: String, cause: String },
    /// Plaintext was sent to a TLS port.
    #[error(
        "{address} expects TLS, but this client spoke plaintext; \
         turn TLS on (--tls or --ca FILE), or use the broker's plaintext port"
    )]
    TlsRequired { address: String },
    /// TLS was sent to a plaintext port.
    #[error(
        "{address} expects plaintext, but this client spoke TLS; \
         turn TLS off (leave out --tls and --ca), or use the broker's TLS port"
    )]
    TlsNotOffered { address: String },
    /// No trusted authority signed the broker's certificate.
    #[error(
        "the certificate of {address} is not trusted: {cause}; \
         name the authority that signed it (--ca FILE)"
    )]
    UntrustedCertificate { address: String, cause: String },
    /// The broker's certificate is for another host.
    #[error(
        "the certificate of {address} is for another name: {cause}; \
         connect by a name that it lists, or give the broker one for this name"
    )]
    WrongCertificateName { address: String, cause: String },
    /// The TLS handshake failed for another reason.
    #[error("TLS with {address} failed: {cause}")]
    Tls { address: String, cause: String },
    /// The broker serves nothing before a login, and this client has none.
    #[error(
        "{address} wants a login, by {}; give a user and a password \
         (--user, with --password-file or LARCH_PASSWORD)",
        .mechanisms.join(" or ")
    )]
    LoginRequired { address: String, mechanisms: Vec<String> },
    /// The broker and this client could not complete a login. `cause` ends with the next step.
    #[error("cannot log in to {address} as {user:?}: {cause}")]
    Login { address: String, user: String, cause: String },
    /// The peer's bytes break Kafka's protocol, or a limit of this client.
    #[error("cannot use the reply from {address}: {cause}")]
    Protocol { address: String, cause: String },
    /// The broker and this client share no version of a request.
    #[error("{address} serves no version of {request} that this client speaks; upgrade the broker")]
    Unsupported { address: String, request: &'static str },
    /// A broker answered with an error code.
    #[error("{address} answered for {subject}: {code}{}{}", detail(.message), advice(*.code))]
    Broker { address: String, subject: String, code: ErrorCode, message: Option<String> },
    /// A broker will not carry out an operator's order as things stand.
    #[error("{address} refused: {reason}{}", about_rights(*.code))]
    Refused { address: String, code: ErrorCode, reason: String },
    /// The call is one of Larch's own.
    #[error("the broker at {address} is not Larch, and only Larch has this command")]
    NotLarch { address: String },
    /// The topic does not exist.
    #[error("{address} has no topic {topic:?}; check the name with `larch-admin topic list`")]
    NoSuchTopic { address: String, topic: String },
    /// The topic was deleted and created again, so offsets in it have lost their meaning.
    #[error("topic {topic:?} was deleted and created again; read it from its beginning")]
    TopicReplaced { topic: String },
    /// The topic has fewer partitions.
    #[error(
        "topic {topic:?} has no partition {partition}; name one from 0 to {}",
        .partitions.saturating_sub(1)
    )]
    NoSuchPartition { topic: String, partition: PartitionIndex, partitions: usize },
    /// The partition has no leader at the moment.
    #[error("{topic}:{partition} has no leader; see `larch-admin topic describe {topic}`")]
    NoLeader { topic: String, partition: PartitionIndex },
    /// The offset lies outside the log, which spans `log` where that is known.
    #[error("offset {offset} is out of range for {topic}:{partition}; {}", span(.topic, .log))]
    OffsetOutOfRange {
        topic: String,
        partition: PartitionIndex,
        offset: Offset,
        log: Option<Range<Offset>>,
    },
    /// The log was cut at `at`, below the consumer's `position`, as after an unclean election.
    /// The records between the two are gone, and others may have taken their offsets.
    #[error(
        "{topic}:{partition} was truncated at offset {at}, below this consumer's position \
         {position}; the records between them are lost and their offsets are reused, \
         so read on from offset {at} (-p {partition} -o {at})"
    )]
    Truncated { topic: String, partition: PartitionIndex, position: Offset, at: Offset },
    /// The group does not exist.
    #[error("{address} has no group {group:?}; check the name with `larch-admin group list`")]
    NoSuchGroup { address: String, group: String },
    /// The user does not exist.
    #[error("{address} has no user {user:?}; check the name with `larch-admin user list`")]
    NoSuchUser { address: String, user: String },
    /// Only a group without members can be moved or deleted.
    #[error("group {group:?} has members; stop them first, or wait for their sessions to end")]
    GroupInUse { group: String },
    /// A commit came after the group had taken the member's partitions back.
    #[error(
        "group {group:?} took this member's partitions back before its commit; \
         the records since the last commit will be read again"
    )]
    PartitionsLost { group: String },
    /// The producer has lost its transactional id for good. Brokers do not say to which cause.
    #[error(
        "the producer with transactional id {id:?} is fenced: a newer one has that id, an operator \
         aborted its transaction, or the transaction outlasted its timeout; \
         start a new producer only if no other has taken over"
    )]
    Fenced { id: String },
    /// The transaction was aborted before this record was sent.
    #[error("its transaction was aborted; send it again in the next one")]
    Aborted,
    /// Nothing can follow a commit whose outcome is unknown.
    #[error(
        "the last commit of transactional id {id:?} has no known outcome; \
         repeat it with `commit_again`, or start a new producer"
    )]
    CommitUndecided { id: String },
    /// No producer has used the transactional id, or it has expired.
    #[error("{address} has no transactional id {id:?}; check the name with `larch-admin txn list`")]
    NoSuchTransactionalId { address: String, id: String },
    /// No open transaction has its first record there.
    #[error(
        "no open transaction starts at offset {offset} of {topic}:{partition}; \
         see `larch-admin txn producers {topic}:{partition}`"
    )]
    NoSuchTransaction { topic: String, partition: PartitionIndex, offset: Offset },
    /// The records at `offset` cannot be read.
    #[error(
        "{address} cannot give {topic}:{partition} at offset {offset}: {cause}; \
         see `larch-admin dir damage` or the broker's log, or go on from a later offset"
    )]
    Damaged {
        address: String,
        topic: String,
        partition: PartitionIndex,
        offset: Offset,
        cause: String,
    },
    /// Retries went on for `after`, and `last` ended the last one.
    #[error("timed out after {after:?}: {last}")]
    TimedOut { after: Duration, last: Box<Error> },
    /// A broker took a request and has not answered it.
    #[error("no answer from {address}; check the broker, or allow more time")]
    NoAnswer { address: String },
    /// A task of the client ended, as it does when its runtime shuts down.
    #[error("the client has stopped; close it before its runtime ends")]
    Closed,
}

impl Error {
    /// Whether the same call may succeed later without anyone changing a setting.
    pub fn is_retriable(&self) -> bool {
        match self {
            Error::Unreachable { .. }
            | Error::Disconnected { .. }
            | Error::NoLeader { .. }
            | Error::NoAnswer { .. }
            | Error::TimedOut { .. } => true,
            Error::Broker { code, .. } => code.is_retriable(),
            _ => false,
        }
    }

    /// The broker's error code, if one is behind this error.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Error::Broker { code, .. } | Error::Refused { code, .. } => Some(*code),
            Error::TimedOut { last, .. } => last.code(),
            _ => None,
        }
    }

    pub(crate) fn timed_out(self, after: Duration) -> Error {
        match self {
            Error::TimedOut { last, .. } => Error::TimedOut { after, last },
            last => Error::TimedOut { after, last: Box::new(last) },
        }
    }
}

/// Turns the code and message in a reply from `address` into a result.
pub(crate) fn check(
    address: &str,
    subject: impl Display,
    code: i16,
    message: Option<&str>,
) -> Result<()> {
    match ErrorCode(code) {
        ErrorCode::NONE => Ok(()),
        code => Err(Error::Broker {
            address: address.to_owned(),
            subject: subject.to_string(),
            code,
            message: message.map(str::to_owned),
        }),
    }
}

/// A reply from `address` says nothing of `subject`, which was asked about.
pub(crate) fn left_out(address: &str, subject: impl Display) -> Error {
    Error::Protocol { address: address.to_owned(), cause: format!("it leaves out {subject}") }
}

pub(crate) fn detail(message: &Option<String>) -> String {
    match message.as_deref().map(|text| text.trim_end_matches('.')) {
        None | Some("") => String::new(),
        Some(text) => format!(": {text}"),
    }
}

fn advice(code: ErrorCode) -> &'static str {
    match code {
        ErrorCode::MESSAGE_TOO_LARGE => "; send smaller records, or raise max.message.bytes",
        ErrorCode::RECORD_LIST_TOO_LARGE => "; send smaller records, or raise segment.bytes",
        ErrorCode::TOPIC_ALREADY_EXISTS => "; choose another name, or delete it first",
        ErrorCode::NOT_ENOUGH_REPLICAS | ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND => {
            "; bring the missing brokers back, or lower min.insync.replicas"
        }
        ErrorCode::KAFKA_STORAGE_ERROR => {
            "; check the broker's disks (`larch-admin dir list` and `dir damage`)"
        }
        ErrorCode::INCONSISTENT_GROUP_PROTOCOL => {
            "; this client needs the other members to offer the range assignor"
        }
        ErrorCode::INVALID_SESSION_TIMEOUT | ErrorCode::INVALID_TRANSACTION_TIMEOUT => {
            "; choose one within the broker's limits"
        }
        ErrorCode::UNSTABLE_OFFSET_COMMIT => "; wait for it, or see `larch-admin txn list`",
        ErrorCode::UNKNOWN_SERVER_ERROR => "; see the broker's log",
        _ => about_rights(code),
    }
}

fn about_rights(code: ErrorCode) -> &'static str {
    match code {
        ErrorCode::TOPIC_AUTHORIZATION_FAILED
        | ErrorCode::GROUP_AUTHORIZATION_FAILED
        | ErrorCode::CLUSTER_AUTHORIZATION_FAILED
        | ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED => {
            "; connect as a user who has that right, or ask for it (`larch-admin acl add`)"
        }
        _ => "",
    }
}

fn span(topic: &str, log: &Option<Range<Offset>>) -> String {
    match log {
        Some(log) => format!("name one from {} to {}", log.start, log.end),
        None => format!("see the range with `larch-admin topic describe {topic}`"),
    }
}
