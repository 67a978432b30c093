//! Reads the records of one batch without copying them.

use super::{BatchError, Header, varint};
use crate::Offset;

/// One record. Null and empty differ, for keys, values and header values alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// Its place in the partition.
    pub offset: Offset,
    /// Milliseconds since 1970.
    pub timestamp: i64,
    /// The key.
    pub key: Option<&'a [u8]>,
    /// The value.
    pub value: Option<&'a [u8]>,
    /// The headers, in order.
    pub headers: Headers<'a>,
}

/// A record's headers as names and values. Names may repeat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Headers<'a>(&'a [u8]);

impl<'a> Iterator for Headers<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);

    fn next(&mut self) -> Option<Self::Item> {
        Some((take_field(&mut self.0)??, take_field(&mut self.0)?))
    }
}

/// The records of a batch. It ends after the first error, and reports bytes that are left over.
#[derive(Clone, Debug)]
pub struct Records<'a> {
    rest: &'a [u8],
    remaining: u32,
    base_offset: Offset,
    base_timestamp: i64,
    append_time: Option<i64>,
}

impl<'a> Records<'a> {
    pub(super) fn new(header: &Header, body: &'a [u8]) -> Self {
        Records {
            rest: body,
            remaining: header.record_count,
            base_offset: header.base_offset,
            base_timestamp: header.base_timestamp,
            append_time: header.is_log_append_time().then_some(header.max_timestamp),
        }
    }

    /// How much of the body has not been read yet.
    pub(super) fn unread_bytes(&self) -> usize {
        self.rest.len()
    }

    #[inline]
    fn take_record(&mut self) -> Option<Record<'a>> {
        let (_attributes, mut at) = take_field(&mut self.rest)??.split_first()?;
        let created = self.base_timestamp.wrapping_add(varint::take(&mut at)?);
        let offset_delta = u32::try_from(varint::take(&mut at)?).ok()?;
        let (key, value) = (take_field(&mut at)?, take_field(&mut at)?);
        let header_count = u32::try_from(varint::take(&mut at)?).ok()?;
        let mut unread = Headers(at);
        for _ in 0..header_count {
            unread.next()?;
        }
        unread.0.is_empty().then(|| Record {
            offset: self.base_offset + u64::from(offset_delta),
            timestamp: self.append_time.unwrap_or(created),
            key,
            value,
            headers: Headers(at),
        })
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>, BatchError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let problem = match (self.remaining, self.rest.is_empty()) {
            (0, true) => return None,
            (0, false) => "the batch holds more records than its count says",
            (_, true) => "the batch holds fewer records than its count says",
            (_, false) => match self.take_record() {
                Some(record) => {
                    self.remaining -= 1;
                    return Some(Ok(record));
                }
                None => "a record is malformed",
            },
        };
        (self.remaining, self.rest) = (0, &[]);
        Some(Err(BatchError::Invalid(problem)))
    }
}

/// Takes a length and that many bytes. The outer `None` is malformed input, the inner a null.
#[inline]
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match varint::take(bytes)? {
        -1 => Some(None),
        length => bytes.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}
