//! Replicated partitions on real processes, whose links are cut and who pause, die and lose disks.
//! The tests that need a failing disk or a power cut are in `disks/replicated`.

mod compacted;
mod copies;
mod divergence;
mod healing;
mod in_sync;
mod leaders;
mod moves;
mod racks;
mod refusals;
mod support;
mod transactions;
mod wiped;
