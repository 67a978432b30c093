//! The broker on disks that fail, fill and hang. These tests mount file systems, so they need root.

mod chaos;
mod cleaner;
mod damage;
mod descriptors;
mod disconnects;
mod file_system;
mod full;
mod hangs;
mod mounts;
mod moves;
mod observe;
mod offline;
mod operator;
mod reads;
mod records;
mod replicated;
mod returns;
mod revival;
mod rig;
mod small_files;
mod starts;
mod writes;

use larch_tests::faultfs;
