//! Tells systemd that the node is ready, or stopping.

pub fn ready() {}

pub fn stopping() {}
