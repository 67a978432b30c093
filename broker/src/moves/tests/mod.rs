//! Moves on a whole node, in this process, on the simulated disk.

mod answers;
mod faults;
mod machine;
mod orders;
mod placing;
mod rig;
mod sweep;
