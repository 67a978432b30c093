//! The group machine, on a clock of the tests' own. After every step, its records are replayed.

mod classic;
mod consumer;
mod limits;
mod offsets;
mod random;
mod scene;
