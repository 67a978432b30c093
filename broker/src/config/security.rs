//! `[security]`: who may do what.

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Security {
    /// Whether a request needs an ACL that allows it.
    pub acls: bool,
    pub super_users: Vec<String>,
}
