//! The backing folder, by the numbers that the kernel knows its files and handles by.
//!
//! Invariant: a number is never reused, and follows its file through renames and past its removal.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use fuser::{FileAttr, FileHandle, FileType, INodeNo};
use nix::errno::Errno;

use super::device::Device;
use super::state::Fate;

#[derive(Default)]
struct Node {
    /// Its latest path.
    path: String,
    /// Whether the kernel may have pages of it.
    sent: bool,
    device: Device,
}

pub(super) struct Tree {
    pub backing: PathBuf,
    /// What is free, if that is less than the backing folder has.
    pub room_bytes: Option<u64>,
    nodes: HashMap<INodeNo, Node>,
    named: HashMap<String, INodeNo>,
    handles: HashMap<FileHandle, (INodeNo, File)>,
    handles_made: u64,
}

impl Tree {
    pub fn new(backing: PathBuf) -> Tree {
        let (nodes, named, handles) = Default::default();
        let mut tree = Tree { backing, room_bytes: None, nodes, named, handles, handles_made: 0 };
        assert_eq!(tree.number(""), INodeNo::ROOT);
        tree
    }

    pub fn path(&self, id: INodeNo) -> String {
        self.nodes[&id].path.clone()
    }

    pub fn sent_files(&self) -> impl Iterator<Item = (INodeNo, &str)> {
        self.nodes.iter().filter(|(_, node)| node.sent).map(|(id, node)| (*id, &*node.path))
    }

    pub fn device_of(&mut self, path: &str) -> io::Result<&mut Device> {
        let id = self.look_up(path)?.ino;
        Ok(&mut self.node(id).device)
    }

    pub fn look_up(&mut self, path: &str) -> io::Result<FileAttr> {
        let metadata = fs::metadata(self.backing.join(path))?;
        Ok(attributes(self.number(path), &metadata))
    }

    pub fn stat(&self, id: INodeNo) -> io::Result<FileAttr> {
        let metadata = match self.handles.values().find(|(of, _)| *of == id) {
            Some((_, file)) => file.metadata()?,
            None => fs::metadata(self.backing.join(self.path(id)))?,
        };
        Ok(attributes(id, &metadata))
    }

    pub fn list(&mut self, folder: &str) -> io::Result<Vec<(INodeNo, FileType, String)>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(self.backing.join(folder))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let found = self.look_up(&join(folder, &name))?;
            entries.push((found.ino, found.kind, name));
        }
        entries.sort_by_key(|(id, ..)| id.0);
        Ok(entries)
    }

    pub fn create_file(&mut self, path: &str) -> io::Result<(FileAttr, FileHandle)> {
        File::create_new(self.backing.join(path))?;
        // Its name may be that of a file that a test took out of the backing folder.
        self.named.remove(path);
        let found = self.look_up(path)?;
        Ok((found, self.open(found.ino)?))
    }

    pub fn create_folder(&mut self, path: &str) -> io::Result<FileAttr> {
        fs::create_dir(self.backing.join(path))?;
        self.look_up(path)
    }

    pub fn remove(&mut self, path: &str) -> io::Result<()> {
        let real = self.backing.join(path);
        let metadata = fs::metadata(&real)?;
        if metadata.is_dir() {
            fs::remove_dir(real)?;
        } else {
            fs::remove_file(real)?;
            self.resize(metadata.len(), 0)?;
        }
        self.named.remove(path);
        Ok(())
    }

    pub fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.backing.join(from), self.backing.join(to))?;
        self.named.remove(to);
        let inside = format!("{from}/");
        let moved = self.named.extract_if(|path, _| path == from || path.starts_with(&inside));
        for (old, id) in moved.collect::<Vec<_>>() {
            let new = format!("{to}{}", &old[from.len()..]);
            self.node(id).path.clone_from(&new);
            self.named.insert(new, id);
        }
        Ok(())
    }

    pub fn open(&mut self, id: INodeNo) -> io::Result<FileHandle> {
        let file = self.reopen(id)?;
        self.handles_made += 1;
        self.handles.insert(FileHandle(self.handles_made), (id, file));
        Ok(FileHandle(self.handles_made))
    }

    pub fn close(&mut self, handle: FileHandle) {
        self.handles.remove(&handle);
    }

    pub fn note_sent(&mut self, id: INodeNo) {
        self.node(id).sent = true;
    }

    pub fn read(
        &mut self,
        handle: FileHandle,
        at: u64,
        size: usize,
        direct: bool,
    ) -> io::Result<Vec<u8>> {
        let (file, device) = self.opened(handle)?;
        let mut bytes = vec![0; size];
        let count = file.read_at(&mut bytes, at)?;
        bytes.truncate(count);
        if direct {
            device.show_losses(&mut bytes, at);
        }
        Ok(bytes)
    }

    pub fn write(&mut self, handle: FileHandle, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.grow(handle, at + bytes.len() as u64)?;
        let (file, device) = self.opened(handle)?;
        device.before_change(file, at..at + bytes.len() as u64)?;
        file.write_all_at(bytes, at)
    }

    pub fn allocate(&mut self, handle: FileHandle, end: u64) -> io::Result<()> {
        self.grow(handle, end)?;
        let (file, device) = self.opened(handle)?;
        device.before_change(file, end..end)?;
        file.set_len(file.metadata()?.len().max(end))
    }

    pub fn truncate(&mut self, id: INodeNo, bytes: u64) -> io::Result<()> {
        let file = self.reopen(id)?;
        self.resize(file.metadata()?.len(), bytes)?;
        self.node(id).device.before_change(&file, bytes..u64::MAX)?;
        file.set_len(bytes)
    }

    pub fn sync(&mut self, handle: FileHandle, fate: Fate) -> io::Result<()> {
        let (file, device) = self.opened(handle)?;
        match fate.error {
            None => device.sync(),
            // Its process is being killed, which leaves the bytes dirty.
            Some(Errno::EINTR) => {}
            Some(_) => device.fail_sync(file)?,
        }
        fate.check()
    }

    pub fn cut_power(&mut self, share: f64) -> io::Result<u64> {
        let mut dropped_bytes = 0;
        for id in self.named.values().copied().collect::<Vec<_>>() {
            // A test may have taken the file out of the backing folder.
            if self.node(id).device.differs() && self.backing.join(self.path(id)).exists() {
                let file = self.reopen(id)?;
                dropped_bytes += self.node(id).device.cut_power(&file, share)?;
            }
        }
        Ok(dropped_bytes)
    }

    fn grow(&mut self, handle: FileHandle, end: u64) -> io::Result<()> {
        let length = self.opened(handle)?.0.metadata()?.len();
        self.resize(length, length.max(end))
    }

    fn resize(&mut self, from_bytes: u64, to_bytes: u64) -> io::Result<()> {
        if let Some(room) = &mut self.room_bytes {
            *room = (*room + from_bytes).checked_sub(to_bytes).ok_or(Errno::ENOSPC)?;
        }
        Ok(())
    }

    fn number(&mut self, path: &str) -> INodeNo {
        *self.named.entry(path.into()).or_insert_with(|| {
            let id = INodeNo(self.nodes.len() as u64 + 1);
            self.nodes.insert(id, Node { path: path.into(), ..Node::default() });
            id
        })
    }

    fn node(&mut self, id: INodeNo) -> &mut Node {
        self.nodes.get_mut(&id).expect("the kernel got the number here")
    }

    fn reopen(&self, id: INodeNo) -> io::Result<File> {
        let path = self.path(id);
        if self.named.get(&path) == Some(&id) {
            return OpenOptions::new().read(true).write(true).open(self.backing.join(path));
        }
        self.handles.values().find(|(of, _)| *of == id).ok_or(Errno::ENOENT)?.1.try_clone()
    }

    fn opened(&mut self, handle: FileHandle) -> io::Result<(&File, &mut Device)> {
        let (id, file) = self.handles.get(&handle).ok_or(Errno::EBADF)?;
        Ok((file, &mut self.nodes.get_mut(id).ok_or(Errno::EBADF)?.device))
    }
}

pub(super) fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.into() } else { format!("{folder}/{name}") }
}

fn attributes(ino: INodeNo, metadata: &Metadata) -> FileAttr {
    let time = metadata.modified().expect("Linux keeps this time");
    FileAttr {
        ino,
        size: metadata.len(),
        blocks: metadata.blocks(),
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: if metadata.is_dir() { FileType::Directory } else { FileType::RegularFile },
        perm: metadata.mode() as u16 & 0o777,
        nlink: metadata.nlink() as u32,
        uid: metadata.uid(),
        gid: metadata.gid(),
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}
