//! `[http]`: the listener for metrics, probes and the status page.

use std::path::Path;

use serde::Deserialize;

use super::Address;
use super::check::Mistake;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Http {
    pub bind: Address,
}

impl Http {
    pub(super) fn check(&mut self, _base: &Path) -> Result<(), Mistake> {
        Ok(())
    }
}
