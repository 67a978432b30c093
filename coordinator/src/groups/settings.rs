//! What an operator may set, and the limits that are fixed.

use std::time::Duration;

/// The longest metadata of a commit, as in Kafka.
pub const COMMIT_METADATA_BYTES_MAX: usize = 4096;
/// How many protocols a member may offer.
pub const PROTOCOLS_MAX: usize = 64;
/// How many member ids one partition's groups may have given out that nobody has joined with.
pub const PENDING_MEMBERS_MAX: usize = 10_000;

const SWEEP_INTERVAL_MAX: Duration = Duration::from_secs(600);

/// How groups behave.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How long an empty classic group waits for more members after each that joins.
    pub initial_rebalance_delay: Duration,
    /// The shortest session that a classic member may ask for.
    pub session_timeout_min: Duration,
    /// The longest.
    pub session_timeout_max: Duration,
    /// The session of a member of the consumer protocol.
    pub session_timeout: Duration,
    /// How often such a member is told to send a heartbeat.
    pub heartbeat_interval: Duration,
    /// How long offsets that nobody uses are kept.
    pub offsets_retention: Duration,
    /// Members of one group, with those that have only been given an id.
    pub members_max: usize,
    /// Groups of one partition.
    pub groups_max: usize,
    /// Offsets of one partition's groups.
    pub offsets_max: usize,
    /// Bytes of all that one partition's groups keep, as it is written.
    pub state_bytes_max: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            initial_rebalance_delay: Duration::ZERO,
            session_timeout_min: Duration::from_secs(6),
            session_timeout_max: Duration::from_secs(1800),
            session_timeout: Duration::from_secs(45),
            heartbeat_interval: Duration::from_secs(5),
            offsets_retention: Duration::from_secs(7 * 86_400),
            members_max: 2000,
            groups_max: 10_000,
            offsets_max: 500_000,
            state_bytes_max: 64 << 20,
        }
    }
}

impl Settings {
    pub(super) fn sweep_interval(&self) -> Duration {
        self.offsets_retention.min(SWEEP_INTERVAL_MAX)
    }
}
