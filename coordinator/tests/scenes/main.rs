//! The machines, on a clock of the tests' own. After every step, their records are replayed.

mod classic;
mod consumer;
mod limits;
mod offsets;
mod pending;
mod random;
mod scene;
mod transactions;
