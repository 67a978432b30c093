//! How one file on the imagined device differs from its backing file, which plays the cache.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// A position, and the bytes that the device has from there.
type Patch = (u64, Vec<u8>);

#[derive(Default)]
pub(super) struct Device {
    /// The length at the last sync, if the file has changed since.
    synced_bytes: Option<u64>,
    /// What changes since the last sync have replaced, oldest first.
    replaced: Vec<Patch>,
    /// What failed syncs have left in place, and rot. No later sync mends it; only a new write does.
    lost: Vec<Patch>,
}

impl Device {
    /// Notes that `range` is about to be written or cut off.
    pub fn before_change(&mut self, file: &File, range: Range<u64>) -> io::Result<()> {
        let length = file.metadata()?.len();
        let end = range.end.min(length).min(*self.synced_bytes.get_or_insert(length));
        if range.start < end {
            let mut old = vec![0; (end - range.start) as usize];
            file.read_exact_at(&mut old, range.start)?;
            self.show_losses(&mut old, range.start);
            self.replaced.push((range.start, old));
        }
        let around = |patch| [clip(patch, 0..range.start), clip(patch, range.end..u64::MAX)];
        self.lost = self.lost.iter().flat_map(around).flatten().collect();
        Ok(())
    }

    pub fn sync(&mut self) {
        self.synced_bytes = None;
        self.replaced.clear();
    }

    /// The new length reaches the device, and the new bytes do not.
    pub fn fail_sync(&mut self, file: &File) -> io::Result<()> {
        let length = file.metadata()?.len();
        if let Some(synced) = self.synced_bytes.filter(|&synced| synced < length) {
            self.lost.push((synced, vec![0; (length - synced) as usize]));
        }
        self.lost.extend(self.replaced.iter().rev().filter_map(|patch| clip(patch, 0..length)));
        self.sync();
        Ok(())
    }

    pub fn rot(&mut self, position: u64, bytes: Vec<u8>) {
        self.lost.push((position, bytes));
    }

    /// Turns `bytes`, read from the cache at `position`, into what a direct read gives.
    pub fn show_losses(&self, bytes: &mut [u8], position: u64) {
        let range = position..position + bytes.len() as u64;
        for (at, patch) in self.lost.iter().filter_map(|patch| clip(patch, range.clone())) {
            bytes[(at - position) as usize..][..patch.len()].copy_from_slice(&patch);
        }
    }

    pub fn differs(&self) -> bool {
        self.synced_bytes.is_some() || !self.lost.is_empty()
    }

    /// Keeps `share` of what was appended since the last sync, and returns how many bytes it drops.
    pub fn cut_power(&mut self, file: &File, share: f64) -> io::Result<u64> {
        let Device { synced_bytes, replaced, lost } = std::mem::take(self);
        for (position, bytes) in lost.iter().chain(replaced.iter().rev()) {
            file.write_all_at(bytes, *position)?;
        }
        let Some(synced) = synced_bytes else { return Ok(0) };
        let appended = file.metadata()?.len().saturating_sub(synced);
        let kept = (appended as f64 * share) as u64;
        file.set_len(synced + kept).map(|()| appended - kept)
    }
}

fn clip((position, bytes): &Patch, to: Range<u64>) -> Option<Patch> {
    let (start, end) = (to.start.max(*position), to.end.min(position + bytes.len() as u64));
    (start < end)
        .then(|| (start, bytes[(start - position) as usize..(end - position) as usize].into()))
}
