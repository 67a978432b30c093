//! Logs and log directories, through their public interface.

mod compaction;
mod crashes;
mod damage;
mod directory;
mod following;
mod healing;
mod journal;
mod model;
mod moves;
mod properties;
mod real_disk;
mod rig;
mod small_files;
mod syncs;
mod threads;
mod transactions;
mod warnings;
mod workers;
