//! Several broker processes as one cluster. Most partitions here are given one replica, which shows
//! whose broker is in service; the `replication` suite has the rest.
//!
//! A busy machine may fence a node or change the controller at any moment, so a step that can meet
//! a retriable error is repeated.

mod brokers;
mod dev;
mod forming;
mod java;
mod outages;
mod partitions;
mod recovery;
mod refusals;
mod serving;
mod steady;
mod support;
mod voters;
