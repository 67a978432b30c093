//! How much a client may take: quotas, time, partitions and memory.

mod careless;
mod costs;
mod memory;
mod partitions;
mod quotas;
mod time;
