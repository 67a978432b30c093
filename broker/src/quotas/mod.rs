//! Byte-rate quotas.

#[derive(Default)]
pub struct Quotas {}
