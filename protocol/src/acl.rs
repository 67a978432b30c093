//! Kafka's ACLs.
