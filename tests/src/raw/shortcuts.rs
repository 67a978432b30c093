//! The calls that most tests make, each for one partition and at a recent version.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use larch_protocol::ErrorCode;
use larch_protocol::wire::ProduceRequest;
use larch_protocol::wire::fetch_response::PartitionData;

use super::request::{self, EARLIEST, LATEST};
use super::{Connection, Record, headers_in, records_in};
use crate::wait_until;

impl Connection {
    /// Creates a topic, and waits until every partition is served.
    #[track_caller]
    pub fn create_topic(&mut self, name: &str, partitions: i32, configs: &[(&str, &str)]) {
        let reply = self.call(&request::create_topic(name, partitions, configs), 7);
        assert_eq!(reply.topics[0].error_code, 0, "{:?}", reply.topics[0]);
        self.wait_served(name, 0..partitions);
    }

    /// Waits until these partitions are served. Apache Kafka answers an admin request before that.
    #[track_caller]
    pub fn wait_served(&mut self, topic: &str, partitions: Range<i32>) {
        for partition in partitions {
            wait_until(&format!("{topic}-{partition} to be served"), || {
                self.list_offset(topic, partition, LATEST).is_ok()
            });
        }
    }

    /// Writes a batch with `acks=all`, and returns its first offset.
    #[track_caller]
    pub fn produce(&mut self, topic: &str, partition: i32, batch: Bytes) -> Result<i64, ErrorCode> {
        let request = request::produce(topic, [(partition, batch)]);
        self.try_produce(&request).expect("a reply to Produce")
    }

    /// Writes a batch with `acks=1`, and returns its first offset.
    #[track_caller]
    pub fn produce_to_leader_alone(&mut self, topic: &str, batch: Bytes) -> Result<i64, ErrorCode> {
        let mut request = request::produce(topic, [(0, batch)]);
        request.acks = 1;
        self.try_produce(&request).expect("a reply to Produce")
    }

    /// Sends a Produce for one partition, on a connection that may break.
    pub fn try_produce(&mut self, request: &ProduceRequest) -> io::Result<Result<i64, ErrorCode>> {
        let reply = self.try_call(request, 11)?;
        let reply = &reply.responses[0].partition_responses[0];
        Ok(checked(reply.error_code, reply.base_offset))
    }

    /// One fetch that does not wait.
    #[track_caller]
    pub fn fetch(&mut self, topic: &str, partition: i32, offset: i64) -> PartitionData {
        let mut reply = self.call(&request::fetch(topic, [(partition, offset)]), 12);
        reply.responses.remove(0).partitions.remove(0)
    }

    /// A partition's batches, end to end, from its start to its end.
    #[track_caller]
    pub fn read_batches(&mut self, topic: &str, partition: i32) -> Vec<u8> {
        let Range { start: mut offset, end } = self.offsets(topic, partition);
        let mut all = Vec::new();
        while offset < end {
            let reply = self.fetch(topic, partition, offset);
            let bytes = checked(reply.error_code, reply.records).unwrap().unwrap();
            let headers = headers_in(&bytes);
            offset = headers.last().expect("a whole batch below the end").end_offset().to_wire();
            all.extend_from_slice(&bytes[..headers.iter().map(|h| h.batch_bytes).sum()]);
        }
        all
    }

    /// The records of [`Connection::read_batches`].
    #[track_caller]
    pub fn read_records(&mut self, topic: &str, partition: i32) -> Vec<Record> {
        let records = records_in(&self.read_batches(topic, partition));
        records.into_iter().map(|(_, record)| record).collect()
    }

    /// The values of [`Connection::read_records`], as text.
    #[track_caller]
    pub fn read_values(&mut self, topic: &str, partition: i32) -> Vec<String> {
        let text = |record: Record| String::from_utf8(record.value.unwrap()).unwrap();
        self.read_records(topic, partition).into_iter().map(text).collect()
    }

    /// The offset that ListOffsets gives for `timestamp`.
    #[track_caller]
    pub fn list_offset(
        &mut self,
        topic: &str,
        partition: i32,
        timestamp: i64,
    ) -> Result<i64, ErrorCode> {
        let reply = self.call(&request::list_offsets(topic, partition, timestamp), 7);
        let reply = &reply.topics[0].partitions[0];
        checked(reply.error_code, reply.offset)
    }

    /// A partition's start and end.
    #[track_caller]
    pub fn offsets(&mut self, topic: &str, partition: i32) -> Range<i64> {
        let start = self.list_offset(topic, partition, EARLIEST).unwrap();
        start..self.list_offset(topic, partition, LATEST).unwrap()
    }

    /// Drops the records before `offset`, and returns the new start.
    #[track_caller]
    pub fn delete_records(
        &mut self,
        topic: &str,
        partition: i32,
        offset: i64,
    ) -> Result<i64, ErrorCode> {
        let reply = self.call(&request::delete_records(topic, partition, offset), 2);
        let reply = &reply.topics[0].partitions[0];
        checked(reply.error_code, reply.low_watermark)
    }
}

fn checked<T>(error_code: i16, value: T) -> Result<T, ErrorCode> {
    if error_code == 0 { Ok(value) } else { Err(ErrorCode(error_code)) }
}
