//! The Larch broker.
