//! A type for each kind of id and number. The wire's `-1` becomes `None` here, once.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::wire::Uuid;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty) as $wire:ty) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl $name {
            /// Reads the wire's signed form, where a negative number means "none".
            pub fn from_wire(value: $wire) -> Option<Self> {
                <$inner>::try_from(value).ok().map(Self)
            }

            /// The wire's signed form. Saturates where the value does not fit.
            pub fn to_wire(self) -> $wire {
                <$wire>::try_from(self.0).unwrap_or(<$wire>::MAX)
            }

            /// The wire's signed form, with `-1` for `None`.
            pub fn option_to_wire(value: Option<Self>) -> $wire {
                value.map_or(-1, Self::to_wire)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// A record's place in a partition; never a byte position.
    Offset(u64) as i64
}
number! {
    /// Rises each time a partition gets a leader.
    LeaderEpoch(u32) as i32
}
number! {
    /// A broker's number, from its configuration.
    NodeId(u32) as i32
}
number! {
    /// Rises each time a broker's process starts.
    BrokerEpoch(u64) as i64
}
number! {
    /// A partition's number within its topic.
    PartitionIndex(u32) as i32
}
number! {
    /// Names an idempotent producer.
    ProducerId(u64) as i64
}
number! {
    /// Rises when a producer starts its sequence numbers again.
    ProducerEpoch(u16) as i16
}
number! {
    /// Counts the transactions of one producer id, from 1.
    TxnSerial(u32) as i32
}

impl TxnSerial {
    const MAX: u32 = i32::MAX as u32;

    /// The one after it. They wrap, so compare them only by [`TxnSerial::is_after`].
    pub fn next(self) -> TxnSerial {
        TxnSerial(self.0 % Self::MAX + 1)
    }

    /// Whether it is a later one than `earlier`, where 0 stands for none.
    pub fn is_after(self, earlier: TxnSerial) -> bool {
        let ahead = self.0.wrapping_sub(earlier.0) & Self::MAX;
        self.0 != 0 && (earlier.0 == 0 || (1..Self::MAX / 2).contains(&ahead))
    }
}

impl Add<u64> for Offset {
    type Output = Offset;

    fn add(self, count: u64) -> Offset {
        Offset(self.0.saturating_add(count))
    }
}

impl Sub for Offset {
    type Output = u64;

    /// How many offsets lie from `earlier` up to `self`; zero if it is not earlier.
    fn sub(self, earlier: Offset) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// A string that is not 16 bytes in URL-safe base64.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an id: expected 22 characters of URL-safe base64")]
pub struct BadId(String);

macro_rules! unique_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; 16]);

        impl $name {
            /// A new id. Its text never starts with a dash, which would read as a flag.
            pub fn random() -> Self {
                loop {
                    let id = Self(uuid::Uuid::new_v4().into_bytes());
                    if !id.to_string().starts_with('-') {
                        return id;
                    }
                }
            }

            /// Reads the wire's form, where all zeros means "none".
            pub fn from_wire(value: Uuid) -> Option<Self> {
                (!value.is_zero()).then(|| Self(value.to_bytes()))
            }

            /// The wire's form.
            pub fn to_wire(self) -> Uuid {
                Uuid::from_bytes(self.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&URL_SAFE_NO_PAD.encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                let bytes = URL_SAFE_NO_PAD.decode(text).ok().and_then(|b| b.try_into().ok());
                bytes.map(Self).ok_or_else(|| BadId(text.to_owned()))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                if to.is_human_readable() { to.collect_str(self) } else { self.0.serialize(to) }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                if from.is_human_readable() {
                    String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
                } else {
                    <[u8; 16]>::deserialize(from).map(Self)
                }
            }
        }
    };
}

unique_id! {
    /// Names a cluster for its whole life.
    ClusterId
}
unique_id! {
    /// Names a topic. A topic created again under the same name has another id.
    TopicId
}
unique_id! {
    /// Names a log or metadata directory, wherever it is mounted.
    DirId
}

/// Names a partition by its topic's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    /// The topic.
    pub topic: TopicId,
    /// The partition's number within it.
    pub index: PartitionIndex,
}

/// The wall clock, in Kafka's unit: milliseconds since 1970.
pub fn now_ms() -> i64 {
    let since = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    i64::try_from(since.as_millis()).unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_negative_number_on_the_wire_is_none() {
        assert_eq!(Offset::from_wire(-1), None);
        assert_eq!(Offset::from_wire(7), Some(Offset(7)));
        assert_eq!(LeaderEpoch::option_to_wire(None), -1);
    }

    #[test]
    fn transaction_serials_keep_their_order_as_they_wrap() {
        let (none, last) = (TxnSerial(0), TxnSerial(i32::MAX as u32));
        assert_eq!((none.next(), last.next()), (TxnSerial(1), TxnSerial(1)));
        assert!(last.is_after(none) && last.next().is_after(last));
        assert!(!last.is_after(last) && !last.is_after(last.next()) && !none.is_after(last));
    }

    #[test]
    fn an_id_reads_back_from_its_text() {
        let id = TopicId::random();
        assert_eq!(id.to_string().len(), 22);
        assert_eq!(id.to_string().parse::<TopicId>().unwrap(), id);
        assert!("short".parse::<TopicId>().is_err());
    }
}
