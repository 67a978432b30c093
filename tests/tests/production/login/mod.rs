//! Mutual TLS and SASL.
