//! Larch's own small files, and the parts that log and metadata directories have in common.

pub mod ballast;
mod envelope;
mod identity;
mod io;
mod lock;
mod slots;

pub use envelope::{
    COUNTER_MAX, Flaw, Format, decode, encode, kind_of, load, put, refuse_newer, replace,
};
pub use identity::Identity;
pub use io::{
    create_folders, if_present, read_exact_at, read_whole, remove_tree, sync_folder, write_all_at,
};
pub use lock::{DirLock, LockNote};
pub use slots::{Slot, Slots};
