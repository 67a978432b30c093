//! `[transactions]`. A key that is left out has the coordinator's own default.

use std::time::Duration;

use larch_coordinator::transactions::Settings;
use serde::Deserialize;

use super::check::{Mistake, require};
use super::{Size, Span};

const SPAN_MIN: Duration = Duration::from_secs(1);
const SPAN_MAX: Duration = Duration::from_hours(3650 * 24);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transactions {
    timeout_max: Option<Span>,
    id_expiry: Option<Span>,
    state_bytes_max: Option<Size>,
}

impl Transactions {
    pub fn settings(&self) -> Settings {
        let usual = Settings::default();
        Settings {
            timeout_max: self.timeout_max.map_or(usual.timeout_max, |it| it.0),
            id_expiry: self.id_expiry.map_or(usual.id_expiry, |it| it.0),
            state_bytes_max: self.state_bytes_max.map_or(usual.state_bytes_max, |it| it.0 as usize),
        }
    }

    pub(super) fn check(&self) -> Result<(), Mistake> {
        let it = self.settings();
        for (span, key) in [(it.timeout_max, "timeout_max"), (it.id_expiry, "id_expiry")] {
            let holds = (SPAN_MIN..=SPAN_MAX).contains(&span);
            require(holds, format!("transactions.{key}"), "it must be from 1s to 3650d")?;
        }
        let key = "transactions.state_bytes_max";
        require(it.state_bytes_max >= 4 << 10, key, "it must be at least 4KiB")
    }
}
