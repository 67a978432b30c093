//! One simulated file: what the page cache holds, and what the device holds.
//!
//! Invariant: a byte goes from the cache to the device only while it is dirty.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;

const PAGE_BYTES: u64 = 4096;

/// Bytes without an end, in which zeros that were never written take no memory.
#[derive(Clone, Default)]
struct Sparse(BTreeMap<u64, Vec<u8>>);

impl Sparse {
    fn read(&self, buffer: &mut [u8], position: u64) {
        for piece in pieces(position..position + buffer.len() as u64, PAGE_BYTES) {
            let into = &mut buffer[shifted(&piece, position)];
            match self.0.get(&(piece.start / PAGE_BYTES)) {
                Some(page) => into.copy_from_slice(&page[within_page(&piece)]),
                None => into.fill(0),
            }
        }
    }

    fn write(&mut self, bytes: &[u8], position: u64) {
        for piece in pieces(position..position + bytes.len() as u64, PAGE_BYTES) {
            let page = self.0.entry(piece.start / PAGE_BYTES);
            page.or_insert_with(|| vec![0; PAGE_BYTES as usize])[within_page(&piece)]
                .copy_from_slice(&bytes[shifted(&piece, position)]);
        }
    }

    fn cut(&mut self, size: u64) {
        self.0.split_off(&size.div_ceil(PAGE_BYTES));
        if let Some(page) = self.0.get_mut(&(size / PAGE_BYTES)) {
            page[(size % PAGE_BYTES) as usize..].fill(0);
        }
    }
}

/// Splits a range at every multiple of `step`.
fn pieces(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    (range.start / step..range.end.div_ceil(step))
        .map(move |n| range.start.max(n * step)..range.end.min((n + 1) * step))
}

fn shifted(piece: &Range<u64>, origin: u64) -> Range<usize> {
    (piece.start - origin) as usize..(piece.end - origin) as usize
}

fn within_page(piece: &Range<u64>) -> Range<usize> {
    shifted(piece, piece.start - piece.start % PAGE_BYTES)
}

#[derive(Default)]
pub(super) struct Content {
    cache: Sparse,
    size: u64,
    device: Sparse,
    durable_size: u64,
    dirty: Vec<Range<u64>>,
    /// The shortest that the file has been cut to since the device last heard of it.
    unsynced_cut: Option<u64>,
}

impl Content {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn read(&self, buffer: &mut [u8], position: u64) -> usize {
        self.read_from(&self.cache, buffer, position)
    }

    /// Writes back first, which stores the bytes but does not make the length durable.
    pub fn read_uncached(&mut self, buffer: &mut [u8], position: u64) -> usize {
        self.write_back();
        self.read_from(&self.device, buffer, position)
    }

    fn read_from(&self, source: &Sparse, buffer: &mut [u8], position: u64) -> usize {
        let count = self.size.saturating_sub(position).min(buffer.len() as u64) as usize;
        source.read(&mut buffer[..count], position.min(self.size));
        count
    }

    pub fn write(&mut self, bytes: &[u8], position: u64) {
        if bytes.is_empty() {
            return;
        }
        let end = position + bytes.len() as u64;
        self.cache.write(bytes, position);
        self.size = self.size.max(end);
        match self.dirty.last_mut() {
            Some(last) if last.end == position => last.end = end,
            _ => self.dirty.push(position..end),
        }
    }

    pub fn set_size(&mut self, size: u64) {
        if size < self.size {
            self.cache.cut(size);
            self.dirty.retain_mut(|range| {
                range.end = range.end.min(size);
                range.start < range.end
            });
            self.unsynced_cut = Some(self.unsynced_cut.map_or(size, |cut| cut.min(size)));
        }
        self.size = size;
    }

    pub fn sync(&mut self) {
        self.write_back();
        self.durable_size = self.size;
    }

    /// Marks the dirty bytes clean without writing them, as Linux does.
    pub fn fail_sync(&mut self) {
        self.dirty.clear();
    }

    pub fn power_cut(&mut self, random: &mut Rng) {
        if random.bool() {
            self.apply_cut();
        }
        // "Nothing" and "everything" are cases of their own, or long writes would never meet them.
        let percent_kept = [0, 50, 90, 100][random.usize(..4)];
        let block_bytes = [16, 64, 512][random.usize(..3)];
        for range in std::mem::take(&mut self.dirty) {
            for block in pieces(range, block_bytes) {
                if random.u8(..100) < percent_kept {
                    self.store(block);
                }
            }
        }
        let between = self.size.min(self.durable_size)..=self.size.max(self.durable_size);
        let size = [self.durable_size, self.size, random.u64(between)][random.usize(..3)];
        self.device.cut(size);
        (self.size, self.durable_size, self.unsynced_cut) = (size, size, None);
        self.cache = self.device.clone();
    }

    fn write_back(&mut self) {
        self.apply_cut();
        for range in std::mem::take(&mut self.dirty) {
            self.store(range);
        }
    }

    fn apply_cut(&mut self) {
        if let Some(cut) = self.unsynced_cut.take() {
            self.device.cut(cut);
            self.durable_size = self.durable_size.min(cut);
        }
    }

    fn store(&mut self, range: Range<u64>) {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.cache.read(&mut bytes, range.start);
        self.device.write(&bytes, range.start);
    }
}
