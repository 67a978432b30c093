//! `[http]`: the listener for metrics, probes and the status page.

use std::path::Path;

use serde::Deserialize;

use super::check::{Mistake, require};
use super::{Address, Tls};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Http {
    pub bind: Address,
    /// `None` only on loopback, where it means no login.
    pub auth: Option<HttpAuth>,
    pub tls: Option<Tls>,
}

/// Who may see the page and the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HttpAuth {
    None,
    Users,
}

impl Http {
    pub(super) fn check(&mut self, base: &Path) -> Result<(), Mistake> {
        let problem = "other machines can reach http.bind, and the status page names every topic \
                       and group; set auth = \"users\" to ask for a login, or \"none\" to show it \
                       to anyone";
        require(self.auth.is_some() || self.bind.is_loopback(), "http.auth", problem)?;
        self.tls.as_mut().map_or(Ok(()), |tls| tls.resolve(base, "http.tls"))
    }
}
