//! The broker on disks that fail, fill and hang. These tests mount file systems, so they need root.

mod faultfs;
mod mounts;
