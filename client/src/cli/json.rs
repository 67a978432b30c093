//! A record as one line of JSON: what the consumer writes and the producer reads.
//!
//! Invariant: reading back what was written gives the same bytes, nulls, order and time.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::{self, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ConsumedRecord;

/// One record. A misspelt field is refused, since it would otherwise read as a null.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct JsonRecord<'a> {
    pub topic: Option<Cow<'a, str>>,
    pub partition: Option<u32>,
    pub offset: Option<u64>,
    pub ts: Option<i64>,
    pub key: Option<Blob<'a>>,
    pub payload: Option<Blob<'a>>,
    pub headers: Option<Vec<(Blob<'a>, Option<Blob<'a>>)>>,
}

/// Bytes: a string if they are UTF-8, and otherwise `{"base64": "…"}`.
#[derive(Debug, PartialEq)]
pub struct Blob<'a>(pub Cow<'a, [u8]>);

impl<'a> JsonRecord<'a> {
    /// A view of `record`.
    pub fn of(record: &'a ConsumedRecord) -> Self {
        let blob = |bytes: &'a bytes::Bytes| Blob(Cow::Borrowed(bytes));
        let headers =
            record.headers.iter().map(|(name, value)| (blob(name), value.as_ref().map(blob)));
        JsonRecord {
            topic: Some(Cow::Borrowed(&record.topic)),
            partition: Some(record.partition.0),
            offset: Some(record.offset.0),
            ts: Some(record.timestamp),
            key: record.key.as_ref().map(blob),
            payload: record.value.as_ref().map(blob),
            headers: Some(headers.collect()),
        }
    }

    /// Reads one line.
    pub fn parse(line: &[u8]) -> Result<Self, String> {
        const STEP: &str = r#"-J reads one object a line, like {"key": "k", "payload": "v"}"#;
        // serde would read an array as the fields in their order.
        if !line.trim_ascii_start().starts_with(b"{") {
            return Err(format!("this is not a JSON object; {STEP}"));
        }
        if let Err(cause) = str::from_utf8(line) {
            let column = cause.valid_up_to() + 1;
            return Err(format!("column {column} is not UTF-8; save the file as UTF-8"));
        }
        serde_json::from_slice(line).map_err(|cause| {
            format!("{}; {STEP}", cause.to_string().replace("line 1 column", "column"))
        })
    }
}

impl Serialize for Blob<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if let Ok(text) = str::from_utf8(&self.0) {
            return to.serialize_str(text);
        }
        let mut object = to.serialize_map(Some(1))?;
        object.serialize_entry("base64", &STANDARD.encode(&self.0))?;
        object.end()
    }
}

impl<'de> Deserialize<'de> for Blob<'_> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(BlobVisitor).map(|bytes| Blob(bytes.into()))
    }
}

struct BlobVisitor;

impl<'de> Visitor<'de> for BlobVisitor {
    type Value = Vec<u8>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a string or {"base64": "…"}"#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<u8>, E> {
        Ok(text.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Vec<u8>, A::Error> {
        let other = || de::Error::invalid_type(de::Unexpected::Other("another object"), &self);
        object.next_key::<String>()?.filter(|key| key == "base64").ok_or_else(other)?;
        let text: String = object.next_value()?;
        if object.next_key::<de::IgnoredAny>()?.is_some() {
            return Err(other());
        }
        STANDARD.decode(text).map_err(|cause| de::Error::custom(format!("bad base64: {cause}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_written_again_as_it_was_read() {
        let line = r#"{"topic":"t","partition":1,"offset":2,"ts":-1,"key":{"base64":"/wA="},"payload":"","headers":[["a",null],["a","é\n"]]}"#;
        let record = JsonRecord::parse(line.as_bytes()).unwrap();
        assert_eq!(*record.key.as_ref().unwrap().0, [0xff, 0]);
        assert_eq!(serde_json::to_string(&record).unwrap(), line);
    }

    #[test]
    fn what_would_be_misread_is_refused_with_its_cause() {
        for (line, cause) in [
            (r#"{"value":"v"}"#, "unknown field `value`"),
            (r#"{"payload":"a","payload":"b"}"#, "duplicate field"),
            (r#"{"payload":{"id":1}}"#, "expected a string or"),
            (r#"{"payload":7}"#, "expected a string or"),
            (r#"{"payload":{"base64":"*"}}"#, "bad base64"),
            (r#"["t"]"#, "not a JSON object"),
        ] {
            let error = JsonRecord::parse(line.as_bytes()).unwrap_err();
            assert!(error.contains(cause), "{line}: {error}");
        }
    }
}
