//! ACLs, users and quotas, as Kafka's tools and requests manage them.

mod requests;
mod tools;
