//! A certificate's subject as Java spells it (RFC 2253), so that ACLs written for Kafka fit.
//!
//! Invariant: a value cannot pass for a separator, so no subject reads as another's.

use x509_cert::Certificate;
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::{self, Decode, Encode, Tag, Tagged};
use x509_cert::name::RelativeDistinguishedName;

/// Java names only these, and writes any other attribute as its OID and its encoding in hex.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

pub fn subject(certificate: &[u8]) -> der::Result<String> {
    let part = |part: &RelativeDistinguishedName| {
        Ok(part.iter().map(attribute).collect::<der::Result<Vec<_>>>()?.join("+"))
    };
    let certificate = Certificate::from_der(certificate)?;
    let parts = certificate.tbs_certificate().subject().iter_rdn().map(part);
    let mut parts = parts.collect::<der::Result<Vec<_>>>()?;
    parts.reverse();
    Ok(parts.join(","))
}

fn attribute(AttributeTypeAndValue { oid, value }: &AttributeTypeAndValue) -> der::Result<String> {
    let oid = oid.to_string();
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == oid).map(|(_, keyword)| *keyword);
    if let Some((keyword, text)) = keyword.zip(text(value)) {
        return Ok(format!("{keyword}={}", escape(&text)));
    }
    let hex = String::from_iter(value.to_der()?.iter().map(|byte| format!("{byte:02x}")));
    Ok(format!("{}=#{hex}", keyword.unwrap_or(&oid)))
}

fn text(value: &der::Any) -> Option<String> {
    let bytes = value.value();
    match value.tag() {
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String | Tag::GeneralString => {
            String::from_utf8(bytes.into()).ok()
        }
        Tag::TeletexString => Some(bytes.iter().copied().map(char::from).collect()),
        Tag::BmpString => {
            let (pairs, []) = bytes.as_chunks() else { return None };
            String::from_utf16(&Vec::from_iter(pairs.iter().copied().map(u16::from_be_bytes))).ok()
        }
        _ => None,
    }
}

fn escape(text: &str) -> String {
    let blank = [' ', '\r'];
    let inner =
        text.len() - text.trim_start_matches(blank).len()..text.trim_end_matches(blank).len();
    let escaped = text.char_indices().map(|(at, c)| match c {
        '\0' => "\\00".into(),
        _ if ",=+<>#;\"\\".contains(c) || !inner.contains(&at) => format!("\\{c}"),
        _ => c.to_string(),
    });
    escaped.collect()
}
