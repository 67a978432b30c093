//! `[groups]`. A key that is left out has the coordinator's own default.

use std::time::Duration;

use larch_coordinator::groups::Settings;
use serde::Deserialize;

use super::check::{Mistake, require};
use super::{Delay, Size, Span};

const SPAN_MAX: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Groups {
    initial_rebalance_delay: Option<Delay>,
    session_timeout_min: Option<Span>,
    session_timeout_max: Option<Span>,
    session_timeout: Option<Span>,
    heartbeat_interval: Option<Span>,
    offsets_retention: Option<Span>,
    members_max: Option<usize>,
    groups_max: Option<usize>,
    offsets_max: Option<usize>,
    state_bytes_max: Option<Size>,
}

impl Groups {
    pub fn settings(&self) -> Settings {
        let (usual, span) = (Settings::default(), |it: Option<Span>, or| it.map_or(or, |it| it.0));
        let delay = self.initial_rebalance_delay;
        Settings {
            initial_rebalance_delay: delay.map_or(usual.initial_rebalance_delay, |it| it.0),
            session_timeout_min: span(self.session_timeout_min, usual.session_timeout_min),
            session_timeout_max: span(self.session_timeout_max, usual.session_timeout_max),
            session_timeout: span(self.session_timeout, usual.session_timeout),
            heartbeat_interval: span(self.heartbeat_interval, usual.heartbeat_interval),
            offsets_retention: span(self.offsets_retention, usual.offsets_retention),
            members_max: self.members_max.unwrap_or(usual.members_max),
            groups_max: self.groups_max.unwrap_or(usual.groups_max),
            offsets_max: self.offsets_max.unwrap_or(usual.offsets_max),
            state_bytes_max: self.state_bytes_max.map_or(usual.state_bytes_max, |it| it.0 as usize),
        }
    }

    pub(super) fn check(&self) -> Result<(), Mistake> {
        let it = self.settings();
        let (a_day, one) = ("it must be at most a day", "it must be at least 1");
        let rules = [
            (it.initial_rebalance_delay <= SPAN_MAX, "initial_rebalance_delay", a_day),
            (it.session_timeout <= SPAN_MAX, "session_timeout", a_day),
            (
                it.session_timeout_min <= it.session_timeout_max,
                "session_timeout_min",
                "it cannot exceed groups.session_timeout_max",
            ),
            (
                it.heartbeat_interval < it.session_timeout,
                "heartbeat_interval",
                "it must be shorter than groups.session_timeout",
            ),
            (it.offsets_retention.as_secs() >= 1, "offsets_retention", "it must be at least 1s"),
            (it.members_max > 0, "members_max", one),
            (it.groups_max > 0, "groups_max", one),
            (it.offsets_max > 0, "offsets_max", one),
            (it.state_bytes_max >= 1 << 10, "state_bytes_max", "it must be at least 1KiB"),
        ];
        rules.iter().try_for_each(|&(holds, key, why)| require(holds, format!("groups.{key}"), why))
    }
}
