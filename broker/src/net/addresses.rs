//! Counts the connections that each address has open.
//!
//! Invariant: an address that has none is not listed.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Addresses(Arc<Mutex<HashMap<IpAddr, u32>>>);

/// One connection of an address, until it is dropped.
pub struct Place(Addresses, IpAddr);

impl Addresses {
    /// `None` if the address has `most` open already.
    pub fn enter(&self, address: IpAddr, most: u32) -> Option<Place> {
        let mut all = self.0.lock();
        let open = all.get(&address).copied().unwrap_or(0);
        (open < most).then(|| {
            all.insert(address, open + 1);
            Place(self.clone(), address)
        })
    }

    /// Over all addresses.
    pub fn total(&self) -> u32 {
        self.0.lock().values().sum()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let Place(Addresses(all), address) = self;
        let mut all = all.lock();
        if let Some(open @ 2..) = all.remove(address) {
            all.insert(*address, open - 1);
        }
    }
}
