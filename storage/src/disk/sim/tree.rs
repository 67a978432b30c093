//! The simulated disk's names: the folders as a process sees them, and as the device holds them.
//!
//! Invariant: the durable entries, with the pending changes applied in order, are the live ones.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;

use super::content::Content;
use super::errno;

type FolderId = u64;
/// A name within a folder.
type Place = (FolderId, String);

const ROOT: FolderId = 0;

#[derive(Default)]
pub(super) struct Inode {
    pub content: Content,
    /// Where it is, or where it last was.
    pub path: PathBuf,
    pub linked: bool,
    pub handles: usize,
    /// The handle that holds its lock.
    pub locked_by: Option<u64>,
}

pub(super) type FileRef = Arc<Mutex<Inode>>;

#[derive(Clone)]
pub(super) enum Node {
    File(FileRef),
    Folder(FolderId),
}

/// Edits that reach the device together or not at all.
struct Change {
    edits: Vec<(Place, Option<Node>)>,
    /// Places, beside the edited ones, whose earlier changes must reach the device first.
    after: Vec<Place>,
}

#[derive(Default)]
pub(super) struct Tree {
    live: BTreeMap<Place, Node>,
    durable: BTreeMap<Place, Node>,
    pending: Vec<Change>,
    last_folder: FolderId,
}

impl Tree {
    /// The places from the root down to `path`, of which only the last may be vacant.
    fn route(&self, path: &Path) -> io::Result<Vec<Place>> {
        let mut route: Vec<Place> = Vec::new();
        for component in path.components() {
            let Component::Normal(name) = component else {
                if component == Component::ParentDir {
                    route.pop();
                }
                continue;
            };
            let folder = as_folder(self.at(route.last())?)?;
            route.push((folder, name.to_string_lossy().into_owned()));
        }
        Ok(route)
    }

    fn at(&self, place: Option<&Place>) -> io::Result<Node> {
        place.map_or(Ok(Node::Folder(ROOT)), |place| {
            self.live.get(place).cloned().ok_or_else(|| errno(libc::ENOENT))
        })
    }

    fn place(&self, path: &Path) -> io::Result<Place> {
        self.route(path)?.pop().ok_or_else(|| errno(libc::EBUSY))
    }

    pub fn node(&self, path: &Path) -> io::Result<Node> {
        self.at(self.route(path)?.last())
    }

    pub fn file(&self, path: &Path) -> io::Result<FileRef> {
        match self.node(path)? {
            Node::File(file) => Ok(file),
            Node::Folder(_) => Err(errno(libc::EISDIR)),
        }
    }

    pub fn list(&self, path: &Path) -> io::Result<Vec<(String, Node)>> {
        let folder = as_folder(self.node(path)?)?;
        let entries = self.live.range((folder, String::new())..(folder + 1, String::new()));
        Ok(entries.map(|((_, name), node)| (name.clone(), node.clone())).collect())
    }

    /// Every file at or under `path`.
    pub fn files(&self, path: &Path) -> Vec<(PathBuf, FileRef)> {
        match self.file(path) {
            Ok(file) => vec![(path.to_owned(), file)],
            Err(_) => (self.list(path).unwrap_or_default().iter())
                .flat_map(|(name, _)| self.files(&path.join(name)))
                .collect(),
        }
    }

    pub fn create_file(&mut self, path: &Path) -> io::Result<FileRef> {
        let inode = Inode { path: path.to_owned(), linked: true, ..Inode::default() };
        let file = Arc::new(Mutex::new(inode));
        self.create(path, Node::File(file.clone())).map(|()| file)
    }

    pub fn create_folder(&mut self, path: &Path) -> io::Result<()> {
        self.last_folder += 1;
        self.create(path, Node::Folder(self.last_folder))
    }

    fn create(&mut self, path: &Path, node: Node) -> io::Result<()> {
        if self.node(path).is_ok() {
            return Err(errno(libc::EEXIST));
        }
        self.change(vec![(self.place(path)?, Some(node))], Vec::new());
        Ok(())
    }

    /// Removes a file, or a folder whatever it holds.
    pub fn remove(&mut self, path: &Path) -> io::Result<()> {
        // Otherwise a power cut could lose a file that was renamed out of the folder.
        let emptied = as_folder(self.node(path)?).ok();
        let edits = self.pending.iter().flat_map(|change| &change.edits);
        let after = edits.filter(|(at, _)| Some(at.0) == emptied).map(|(at, _)| at.clone());
        self.change(vec![(self.place(path)?, None)], after.collect());
        Ok(())
    }

    /// Returns the file that lost its name, if any did.
    pub fn rename(&mut self, from: &Path, to: &Path) -> io::Result<Option<FileRef>> {
        let (node, source, target) = (self.node(from)?, self.place(from)?, self.place(to)?);
        if source == target {
            return Ok(None);
        }
        let route = self.route(to)?;
        if route.contains(&source) {
            return Err(errno(libc::EINVAL));
        }
        let replaced = match (&node, self.live.get(&target)) {
            (Node::File(_), Some(Node::File(old))) => Some(old.clone()),
            (Node::File(_), Some(Node::Folder(_))) => return Err(errno(libc::EISDIR)),
            (Node::Folder(_), Some(_)) if !self.list(to)?.is_empty() => {
                return Err(errno(libc::ENOTEMPTY));
            }
            _ => None,
        };
        // A rename between folders never lands in a folder that the device does not have.
        let after = if source.0 == target.0 { Vec::new() } else { route };
        self.change(vec![(source, None), (target, Some(node))], after);
        for (path, file) in self.files(to) {
            file.lock().path = path;
        }
        Ok(replaced)
    }

    pub fn sync_folder(&mut self, path: &Path) -> io::Result<()> {
        let node = self.node(path)?;
        if let Node::Folder(folder) = node {
            self.persist(|change| change.edits.iter().any(|(place, _)| place.0 == folder));
        }
        Ok(())
    }

    /// Makes durable whatever last happened to `path` and to the folders above it.
    pub fn sync_route(&mut self, path: &Path) {
        let route = self.route(path).unwrap_or_default();
        self.persist(|change| change.edits.iter().any(|(place, _)| route.contains(place)));
    }

    pub fn power_cut(&mut self, random: &mut Rng) {
        let percent_kept = [0, 30, 70, 100][random.usize(..4)];
        self.persist(|_| random.u8(..100) < percent_kept);
        self.pending.clear();
        self.live = self.durable.clone();
    }

    fn change(&mut self, edits: Vec<(Place, Option<Node>)>, after: Vec<Place>) {
        apply(&mut self.live, &edits);
        self.pending.push(Change { edits, after });
    }

    /// Makes the chosen changes durable, with the earlier ones that they build on.
    fn persist(&mut self, mut choose: impl FnMut(&Change) -> bool) {
        let mut needed = BTreeSet::new();
        let mut chosen = Vec::new();
        for change in std::mem::take(&mut self.pending).into_iter().rev() {
            let places = || change.edits.iter().map(|(place, _)| place);
            if choose(&change) || places().any(|place| needed.contains(place)) {
                needed.extend(places().chain(&change.after).cloned());
                chosen.push(change);
            } else {
                self.pending.push(change);
            }
        }
        self.pending.reverse();
        for change in chosen.iter().rev() {
            apply(&mut self.durable, &change.edits);
        }
    }
}

fn apply(entries: &mut BTreeMap<Place, Node>, edits: &[(Place, Option<Node>)]) {
    for (place, node) in edits {
        match node {
            Some(node) => entries.insert(place.clone(), node.clone()),
            None => entries.remove(place),
        };
    }
}

fn as_folder(node: Node) -> io::Result<FolderId> {
    match node {
        Node::Folder(folder) => Ok(folder),
        Node::File(_) => Err(errno(libc::ENOTDIR)),
    }
}
