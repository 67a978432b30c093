//! The broker as a process: what it answers on the wire, what it stores, how it starts and stops.

/// Makes two tests of each named function, one against Larch and one against Apache Kafka, so
/// that what they expect is known to be Kafka's behaviour. The function gets the broker, and a
/// name that no other test uses for a topic.
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn larch() {
                super::$name(&larch_tests::Larch::start(), stringify!($name));
            }

            #[test]
            fn kafka() {
                super::$name(larch_tests::Kafka::shared(), stringify!($name));
            }
        }
    )*};
}

mod bad_batches;
mod bad_frames;
mod compaction;
mod config_file;
mod directories;
mod durability;
mod fetch;
mod fetch_sessions;
mod fixture;
mod greedy;
mod groups;
mod http;
mod idempotence;
mod metadata;
mod offline_tools;
mod offsets;
mod produce;
mod retention;
mod send_paths;
mod startup;
mod support;
mod topic_configs;
mod topics;
mod transactions;
mod versions;
