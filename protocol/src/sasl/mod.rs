//! SASL, as both ends speak it.
