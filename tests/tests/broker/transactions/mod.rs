//! Transactions over raw connections, in both of KIP-890's styles.

mod offsets;
mod operation;
mod records;
mod refusals;
pub mod versions;

use larch_tests::Broker;
use larch_tests::raw::transactor::{Style, Transactor};

/// Runs a scene in each style. It gets a producer, and one name for a topic of two partitions,
/// the transactional id and a group.
fn in_both_styles(broker: &dyn Broker, prefix: &str, scene: impl Fn(Transactor, &str)) {
    for style in Style::BOTH {
        let name = format!("{prefix}-{style:?}");
        println!("{name}");
        broker.create_topic(&name, 2, &[]);
        scene(Transactor::start(broker, &name, style), &name);
    }
}
