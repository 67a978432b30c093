//! What a client may do.

mod attempts;
mod bounds;
mod every_request;
mod groups;
mod programs;
mod records;
mod rules;
mod site;
mod topics;

// The broker's own tests have these, and use the rest of them.
#[allow(dead_code)]
#[path = "../../broker/groups/support.rs"]
mod members;
#[path = "../../broker/versions/security_requests.rs"]
mod security_requests;
#[allow(dead_code)]
#[path = "../../broker/support.rs"]
mod support;
