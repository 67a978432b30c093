//! Where each key was last written, in bounded memory.
//!
//! A key is known by 128 bits of a hash whose secret no producer can know, so two keys are taken
//! for one neither by chance nor by design.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, Hasher, RandomState};

use larch_protocol::Offset;

/// An entry and its control byte.
const SLOT_BYTES: usize = size_of::<(Digest, Offset)>() + 1;

#[derive(PartialEq, Eq)]
struct Digest([u64; 2]);

impl std::hash::Hash for Digest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0[0]);
    }
}

/// A digest needs no second hashing.
#[derive(Default)]
struct AsItIs(u64);

impl Hasher for AsItIs {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |hash, &byte| hash << 8 | u64::from(byte));
    }
}

pub(super) struct Keys {
    secrets: [RandomState; 2],
    last: HashMap<Digest, Offset, BuildHasherDefault<AsItIs>>,
    count_max: usize,
}

impl Keys {
    /// A table for at most `records` keys, within `bytes_max` if that holds any. It never grows.
    pub fn new(records: u64, bytes_max: usize) -> Keys {
        // The table has a power of two of slots, and fills seven in eight.
        let slots = 1 << (bytes_max / SLOT_BYTES).max(8).ilog2();
        let count_max = usize::try_from(records).unwrap_or(usize::MAX).min(slots / 8 * 7);
        let last = HashMap::with_capacity_and_hasher(count_max, Default::default());
        Keys { secrets: Default::default(), last, count_max }
    }

    /// Returns false if the key is new and there is no room for it.
    pub fn note(&mut self, key: &[u8], offset: Offset) -> bool {
        let (digest, has_room) = (self.digest(key), self.last.len() < self.count_max);
        match self.last.get_mut(&digest) {
            Some(last) => *last = offset,
            None if has_room => drop(self.last.insert(digest, offset)),
            None => return false,
        }
        true
    }

    pub fn last(&self, key: &[u8]) -> Option<Offset> {
        self.last.get(&self.digest(key)).copied()
    }

    pub fn memory_bytes(&self) -> usize {
        self.last.capacity().div_ceil(7) * 8 * SLOT_BYTES
    }

    fn digest(&self, key: &[u8]) -> Digest {
        Digest(self.secrets.each_ref().map(|secret| secret.hash_one(key)))
    }
}
