//! Turns the kernel's requests into calls whose fate the state decides.

use std::ffi::OsStr;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, RequestId,
    TimeOrNow, WriteFlags,
};
use nix::libc::O_DIRECT;

use super::Op;
use super::state::{Call, Fate, State, lock};
use super::tree::{Tree, join};

/// The kernel may keep no name and no attribute, so that each `fstat` arrives here.
const TTL: &Duration = &Duration::ZERO;
/// Each `pread` arrives here, and opening does not wait for a page whose read is held.
const OPENED: FopenFlags = FopenFlags::FOPEN_DIRECT_IO.union(FopenFlags::FOPEN_KEEP_CACHE);

pub(super) struct Calls(pub Arc<Mutex<State>>);

/// Answers with the error in `$result`, or else by `$answer`. The replies share no trait.
macro_rules! answer {
    ($reply:ident, $result:expr, |$value:pat_param| $answer:expr) => {
        match $result {
            Ok($value) => $answer,
            Err(cause) => $reply.error(Errno::from(cause)),
        }
    };
}

impl Calls {
    fn path(&self, id: INodeNo) -> String {
        lock(&self.0).tree.path(id)
    }

    fn child(&self, parent: INodeNo, name: &OsStr) -> String {
        join(&self.path(parent), &name.to_string_lossy())
    }

    /// A call that moves no bytes.
    fn call(
        &self,
        request: &Request,
        op: Op,
        path: String,
        finish: impl FnOnce(&mut Tree, Fate, &str) + Send + 'static,
    ) {
        self.transfer(Call::new(request, op, path.clone()), move |tree, fate| {
            finish(tree, fate, &path);
            0
        });
    }

    fn transfer(&self, call: Call, finish: impl FnOnce(&mut Tree, Fate) -> usize + Send + 'static) {
        lock(&self.0).arrive(call, Box::new(finish));
    }
}

impl Call {
    fn new(request: &Request, op: Op, path: String) -> Call {
        let request = request.request_id();
        Call { request, op, paths: vec![path], bytes: None, may_stop_short: false }
    }
}

impl Filesystem for Calls {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Less than a page is none. Reading ahead would meet faults that no caller sees.
        config.set_max_readahead(1).expect("the least read-ahead is allowed");
        config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS).expect("Linux has it since 4.7");
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        lock(&self.0).interrupt(request);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.call(request, Op::Lookup, self.child(parent, name), |tree, fate, path| {
            let found = fate.check().and_then(|()| tree.look_up(path));
            answer!(reply, found, |found| reply.entry(TTL, &found, Generation(0)));
        });
    }

    fn getattr(&self, request: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.call(request, Op::Stat, self.path(id), move |tree, fate, _| {
            let found = fate.check().and_then(|()| tree.stat(id));
            answer!(reply, found, |found| reply.attr(TTL, &found));
        });
    }

    fn setattr(
        &self,
        request: &Request,
        id: INodeNo,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let Some(size) = size else { return reply.error(Errno::ENOSYS) };
        self.call(request, Op::Truncate, self.path(id), move |tree, fate, _| {
            let cut = fate.check().and_then(|()| tree.truncate(id, size));
            answer!(reply, cut.and_then(|()| tree.stat(id)), |found| reply.attr(TTL, &found));
        });
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.call(request, Op::Create, self.child(parent, name), |tree, fate, path| {
            let made = fate.check().and_then(|()| tree.create_folder(path));
            answer!(reply, made, |made| reply.entry(TTL, &made, Generation(0)));
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.call(request, Op::Create, self.child(parent, name), |tree, fate, path| {
            answer!(reply, fate.check().and_then(|()| tree.create_file(path)), |(made, handle)| {
                reply.created(TTL, &made, Generation(0), handle, OPENED)
            });
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.call(request, Op::Remove, self.child(parent, name), |tree, fate, path| {
            done(reply, fate.check().and_then(|()| tree.remove(path)));
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.unlink(request, parent, name, reply);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !flags.is_empty() {
            return reply.error(Errno::EINVAL);
        }
        let (from, to) = (self.child(parent, name), self.child(new_parent, new_name));
        let mut call = Call::new(request, Op::Rename, from.clone());
        call.paths.push(to.clone());
        self.transfer(call, move |tree, fate| {
            done(reply, fate.check().and_then(|()| tree.rename(&from, &to)));
            0
        });
    }

    fn open(&self, request: &Request, id: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        self.call(request, Op::Open, self.path(id), move |tree, fate, _| {
            let handle = fate.check().and_then(|()| tree.open(id));
            answer!(reply, handle, |handle| reply.opened(handle, OPENED));
        });
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        lock(&self.0).tree.close(handle);
        reply.ok();
    }

    fn read(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        at: u64,
        size: u32,
        flags: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // Only a read that fills the page cache has no owner. To it, short means the file's end.
        let op = if owner.is_some() { Op::Read } else { Op::Send };
        let direct = flags.0 & O_DIRECT != 0;
        let call = Call {
            bytes: Some(at..at + u64::from(size)),
            may_stop_short: op == Op::Read && !direct,
            ..Call::new(request, op, self.path(id))
        };
        self.transfer(call, move |tree, fate| {
            if op == Op::Send {
                tree.note_sent(id);
            }
            let size = fate.limit.min(size as usize);
            let bytes = fate.check().and_then(|()| tree.read(handle, at, size, direct));
            let count = bytes.as_ref().map_or(0, Vec::len);
            answer!(reply, bytes, |bytes| reply.data(&bytes));
            count
        });
    }

    fn write(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        at: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let mut call = Call::new(request, Op::Write, self.path(id));
        call.bytes = Some(at..at + bytes.len() as u64);
        let mut bytes = bytes.to_vec();
        self.transfer(call, move |tree, fate| {
            bytes.truncate(fate.limit);
            let stored = tree.write(handle, at, &bytes).and(fate.check());
            answer!(reply, stored, |()| reply.written(bytes.len() as u32));
            bytes.len()
        });
    }

    fn fallocate(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        at: u64,
        bytes: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        if mode != 0 {
            return reply.error(Errno::EOPNOTSUPP);
        }
        self.call(request, Op::Write, self.path(id), move |tree, fate, _| {
            done(reply, fate.check().and_then(|()| tree.allocate(handle, at + bytes)));
        });
    }

    fn fsync(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.call(request, Op::Sync, self.path(id), move |tree, fate, _| {
            done(reply, tree.sync(handle, fate));
        });
    }

    fn fsyncdir(&self, request: &Request, id: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.call(request, Op::Sync, self.path(id), |_, fate, _| done(reply, fate.check()));
    }

    fn readdir(
        &self,
        request: &Request,
        id: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        self.call(request, Op::List, self.path(id), move |tree, fate, path| {
            answer!(reply, fate.check().and_then(|()| tree.list(path)), |entries| {
                // An entry's number is its place, so a removal meanwhile hides no other entry.
                let mut rest = entries.into_iter().filter(|(id, ..)| id.0 > after);
                rest.any(|(id, kind, name)| reply.add(id, id.0, kind, name));
                reply.ok();
            });
        });
    }

    fn statfs(&self, request: &Request, id: INodeNo, reply: ReplyStatfs) {
        self.call(request, Op::Space, self.path(id), |tree, fate, _| {
            let volume = fate.check().and_then(|()| Ok(nix::sys::statvfs::statvfs(&tree.backing)?));
            answer!(reply, volume, |volume| {
                let (free, unit) = (volume.blocks_available(), volume.fragment_size() as u32);
                let free = tree.room_bytes.map_or(free, |bytes| bytes / u64::from(unit));
                let (files, files_free) = (volume.files(), volume.files_free());
                reply.statfs(volume.blocks(), free, free, files, files_free, unit, 255, unit);
            });
        });
    }
}

fn done(reply: ReplyEmpty, result: io::Result<()>) {
    answer!(reply, result, |()| reply.ok());
}
