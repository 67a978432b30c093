//! An open file of the simulated disk. It works only in the process that opened it.

use std::fmt;
use std::io::{self, IoSlice};
use std::ops::Range;

use parking_lot::MutexGuard;

use super::tree::{FileRef, Inode};
use super::{Fault, SimDisk, State, errno};
use crate::Op;
use crate::disk::{File, Open};

pub(super) struct SimFile {
    pub disk: SimDisk,
    pub inode: FileRef,
    pub mode: Open,
    pub id: u64,
    /// The process that opened it.
    pub process: u64,
}

/// A call that has been counted, and the fault that it is to meet.
struct Call<'a> {
    state: MutexGuard<'a, State>,
    inode: MutexGuard<'a, Inode>,
    fault: io::Result<()>,
}

impl SimFile {
    fn begin(&self, op: Op, range: Option<Range<u64>>) -> io::Result<Call<'_>> {
        let path = self.inode.lock().path.clone();
        let fault = self.disk.fault(op, &[&path], range, Some(self.process));
        let state = self.disk.state.lock();
        let writable = !matches!(self.mode, Open::Read | Open::ReadUncached);
        let fault = match fault {
            _ if state.process != self.process => return Err(errno(libc::EBADF)),
            _ if matches!(op, Op::Write | Op::Truncate) && !writable => Err(errno(libc::EBADF))?,
            Some(Fault::Dead(code)) => return Err(errno(code)),
            Some(Fault::Midway(code)) => Err(errno(code)),
            None => Ok(()),
        };
        Ok(Call { state, inode: self.inode.lock(), fault })
    }
}

impl State {
    fn transfer_count(&mut self, wanted: usize) -> usize {
        match self.short_io && wanted > 1 && self.random.bool() {
            true => self.random.usize(1..wanted),
            false => wanted,
        }
    }

    fn resize(&mut self, inode: &mut Inode, size: u64) -> io::Result<()> {
        let before = inode.content.size();
        if size.saturating_sub(before) > self.free_bytes() {
            return Err(errno(libc::ENOSPC));
        }
        self.used_bytes = self.used_bytes - before + size;
        inode.content.set_size(size);
        Ok(())
    }
}

fn span(position: u64, bytes: usize) -> Option<Range<u64>> {
    Some(position..position.saturating_add(bytes as u64))
}

impl File for SimFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let Call { mut state, mut inode, fault } =
            self.begin(Op::Read, span(position, buffer.len()))?;
        fault?;
        let count = state.transfer_count(buffer.len());
        Ok(match self.mode {
            Open::ReadUncached => inode.content.read_uncached(&mut buffer[..count], position),
            _ => inode.content.read(&mut buffer[..count], position),
        })
    }

    fn write_at(&self, parts: &[IoSlice<'_>], position: u64) -> io::Result<usize> {
        let bytes = parts.iter().map(|part| &**part).collect::<Vec<_>>().concat();
        let Call { mut state, mut inode, fault } =
            self.begin(Op::Write, span(position, bytes.len()))?;
        let wanted = match fault {
            Ok(()) => state.transfer_count(bytes.len()),
            Err(_) => state.random.usize(..=bytes.len()),
        };
        let before = inode.content.size();
        let room = before.saturating_add(state.free_bytes()).saturating_sub(position);
        let count = room.min(wanted as u64) as usize;
        inode.content.write(&bytes[..count], position);
        state.used_bytes += inode.content.size() - before;
        fault?;
        if count == 0 && wanted > 0 { Err(errno(libc::ENOSPC)) } else { Ok(count) }
    }

    fn size(&self) -> io::Result<u64> {
        let Call { inode, fault, .. } = self.begin(Op::Stat, None)?;
        fault.map(|()| inode.content.size())
    }

    fn set_size(&self, bytes: u64) -> io::Result<()> {
        let Call { mut state, mut inode, fault } = self.begin(Op::Truncate, None)?;
        fault.and_then(|()| state.resize(&mut inode, bytes))
    }

    fn allocate(&self, bytes: u64) -> io::Result<()> {
        let Call { mut state, mut inode, fault } = self.begin(Op::Write, Some(0..bytes))?;
        let size = inode.content.size().max(bytes);
        fault.and_then(|()| state.resize(&mut inode, size))
    }

    fn sync(&self) -> io::Result<()> {
        let Call { state: _state, mut inode, fault } = self.begin(Op::Sync, None)?;
        match fault {
            Ok(()) => inode.content.sync(),
            Err(_) => inode.content.fail_sync(),
        }
        fault
    }

    fn try_lock(&self) -> io::Result<bool> {
        let Call { state: _state, mut inode, fault } = self.begin(Op::Lock, None)?;
        fault.map(|()| *inode.locked_by.get_or_insert(self.id) == self.id)
    }
}

impl Drop for SimFile {
    fn drop(&mut self) {
        let mut state = self.disk.state.lock();
        if state.process == self.process {
            let mut inode = self.inode.lock();
            inode.locked_by.take_if(|holder| *holder == self.id);
            inode.handles -= 1;
            state.reclaim(&inode);
        }
    }
}

impl fmt::Debug for SimFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimFile").field("id", &self.id).finish_non_exhaustive()
    }
}
