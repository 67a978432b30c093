//! Several broker processes as one cluster. Most partitions here are given one replica, which shows
//! whose broker is in service; the `replication` suite has the rest.
//!
//! A busy machine may fence a node or change the controller at any moment, so a step that can meet
//! a retriable error is repeated.

mod dev;
mod forming;
mod outages;
mod recovery;
mod refusals;
mod serving;
mod support;
mod voters;
