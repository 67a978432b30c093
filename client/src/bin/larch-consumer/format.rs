//! How a record is printed. The letters are kcat's.

use larch_client::ConsumedRecord;
use larch_client::cli::json::JsonRecord;
use larch_client::cli::output::{put_bytes, put_json};
use larch_client::cli::parse::{Delimiter, unescape};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Format(Vec<Piece>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Piece {
    Literal(Vec<u8>),
    Value,
    ValueLength,
    Key,
    KeyLength,
    Topic,
    Partition,
    Offset,
    Time,
    Headers,
    Json,
}

impl Format {
    pub fn json() -> Format {
        Format(vec![Piece::Json])
    }

    pub fn delimited(after_key: Option<&Delimiter>, end: Option<&Delimiter>) -> Format {
        let key = after_key.map(|delimiter| [Piece::Key, Piece::Literal(delimiter.0.clone())]);
        let end = Piece::Literal(end.map_or(vec![b'\n'], |delimiter| delimiter.0.clone()));
        Format(key.into_iter().flatten().chain([Piece::Value, end]).collect())
    }

    pub fn parse(mut text: &str) -> Result<Format, String> {
        let mut pieces = Vec::new();
        while let Some((literal, rest)) = text.split_once('%') {
            let mut letters = rest.chars();
            let piece = match letters.next() {
                Some('s') => Piece::Value,
                Some('S') => Piece::ValueLength,
                Some('k') => Piece::Key,
                Some('K') => Piece::KeyLength,
                Some('t') => Piece::Topic,
                Some('p') => Piece::Partition,
                Some('o') => Piece::Offset,
                Some('T') => Piece::Time,
                Some('h') => Piece::Headers,
                Some('%') => Piece::Literal(vec![b'%']),
                _ => return Err("a % starts one of %s %k %t %p %o %T %h %S %K and %%".into()),
            };
            pieces.extend([Piece::Literal(unescape(literal)?), piece]);
            text = letters.as_str();
        }
        pieces.push(Piece::Literal(unescape(text)?));
        Ok(Format(pieces))
    }

    pub fn put(&self, out: &mut Vec<u8>, record: &ConsumedRecord, terminal: bool) {
        let (key, value) = (record.key.as_deref(), record.value.as_deref());
        let length = |field: Option<&[u8]>| field.map_or(-1, |bytes| bytes.len() as i64);
        for piece in &self.0 {
            match piece {
                Piece::Literal(bytes) => out.extend_from_slice(bytes),
                Piece::Value => put_bytes(out, value.unwrap_or_default(), terminal),
                Piece::ValueLength => put_number(out, length(value)),
                Piece::Key => put_bytes(out, key.unwrap_or_default(), terminal),
                Piece::KeyLength => put_number(out, length(key)),
                Piece::Topic => put_bytes(out, record.topic.as_bytes(), terminal),
                Piece::Partition => put_number(out, record.partition),
                Piece::Offset => put_number(out, record.offset),
                Piece::Time => put_number(out, record.timestamp),
                Piece::Headers => put_headers(out, record, terminal),
                Piece::Json => put_json(out, &JsonRecord::of(record), terminal),
            }
        }
    }
}

fn put_number(out: &mut Vec<u8>, number: impl ToString) {
    out.extend_from_slice(number.to_string().as_bytes());
}

fn put_headers(out: &mut Vec<u8>, record: &ConsumedRecord, terminal: bool) {
    for (index, (name, value)) in record.headers.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        put_bytes(out, name, terminal);
        out.push(b'=');
        put_bytes(out, value.as_deref().unwrap_or(b"NULL"), terminal);
    }
}
