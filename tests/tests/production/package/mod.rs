//! The Debian package and what else is shipped.
