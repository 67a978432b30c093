//! A sound directory in which an input replaces one file.
//!
//! The input is a byte that chooses the file, a byte that says how, and the contents. Most ways put
//! right the lengths and checksums, which would otherwise keep nearly every input from the parsers.

use std::path::{Path, PathBuf};

use larch_storage::disk::sim::SimDisk;
use larch_storage::files::{DirLock, LockNote, encode};

use crate::{SEPARATOR, batches, split, tagged};

/// Small, since the ballast is a share of it.
pub const CAPACITY_BYTES: u64 = 256 << 10;

/// The ways. Any other is as `SEALED`.
const SEALED: u8 = 0;
const AS_IT_IS: u8 = 1;
/// The file's other copy is replaced too, so that it cannot be fallen back on.
const BOTH_COPIES: u8 = 2;

/// An envelope's magic, kind and version.
const LABEL_BYTES: usize = 10;
const HEADER_BYTES: usize = 22;

pub struct Directory(Vec<(PathBuf, Vec<u8>)>);

impl Directory {
    pub fn copied_from(disk: &SimDisk, root: &Path) -> Directory {
        disk.overwrite(root.join(DirLock::NAME), &encode(&LockNote { pid: 1 }));
        let read = |path: PathBuf| {
            let mut bytes = disk.contents(&path).unwrap();
            if !is_segment(&path) && !holds_groups(&path) {
                bytes.truncate(envelopes(&bytes).map(<[u8]>::len).sum());
            }
            (path, bytes)
        };
        Directory(disk.files(root).into_iter().map(read).collect())
    }

    /// Adds the files of `other` that it lacks, after its own, whose numbers the finds rely on.
    pub fn with_new_files_of(mut self, other: Directory) -> Directory {
        let known = Vec::from_iter(self.0.iter().map(|(path, _)| path.clone()));
        self.0.extend(other.0.into_iter().filter(|(path, _)| !known.contains(path)));
        self
    }

    /// Replaces the journal's random id, so that the seeds are the same every time.
    pub fn fix_journal_run(&mut self) {
        const RUN_BYTES: usize = 16;
        let first = self.0.iter().find(|(path, _)| holds_groups(path)).expect("it has a journal");
        let run = first.1[HEADER_BYTES..][..RUN_BYTES].to_vec();
        for (_, bytes) in &mut self.0 {
            while let Some(at) = bytes.windows(RUN_BYTES).position(|it| it == run) {
                bytes[at..][..RUN_BYTES].fill(7);
                seal_groups(bytes);
            }
        }
    }

    pub fn seeds(&self) -> Vec<Vec<u8>> {
        let mut seeds = Vec::new();
        for (number, (path, bytes)) in (0..).zip(&self.0) {
            let bodies: Vec<_> = envelopes(bytes).map(|it| &it[HEADER_BYTES..]).collect();
            let in_place = is_segment(path) || holds_groups(path);
            let unsealed = if in_place { bytes.clone() } else { bodies.join(SEPARATOR) };
            seeds.push(tagged(&[number, AS_IT_IS], bytes));
            seeds.push(tagged(&[number, SEALED], &unsealed));
            seeds.extend(other_copy(path).map(|_| tagged(&[number, BOTH_COPIES], &unsealed)));
        }
        seeds
    }

    /// A disk that holds the directory, and the bytes that the input has put into it.
    pub fn changed_by(&self, input: &[u8]) -> Option<(SimDisk, Vec<u8>)> {
        let (&[number, way], contents) = input.split_first_chunk()?;
        let (path, sound) = self.0.get(usize::from(number))?;
        let mut bytes = contents.to_vec();
        match way {
            AS_IT_IS => {}
            _ if is_segment(path) => batches::seal(&mut bytes),
            _ if holds_groups(path) => seal_groups(&mut bytes),
            _ => bytes = wrap_like(sound, contents),
        }
        let disk = SimDisk::new(0);
        disk.set_capacity(CAPACITY_BYTES);
        self.0.iter().for_each(|(path, bytes)| disk.overwrite(path, bytes));
        disk.overwrite(path, &bytes);
        if let Some(other) = other_copy(path).filter(|_| way == BOTH_COPIES) {
            disk.overwrite(other, &bytes);
        }
        Some((disk, bytes))
    }
}

fn is_segment(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "log")
}

fn holds_groups(path: &Path) -> bool {
    path.extension().is_none() && path.parent().is_some_and(|folder| folder.ends_with("journal"))
}

/// Puts right the checksums of each envelope in a journal's file.
fn seal_groups(bytes: &mut [u8]) {
    for at in 0..bytes.len().saturating_sub(HEADER_BYTES) {
        let (header, rest) = bytes[at..].split_at_mut(HEADER_BYTES);
        let length = header[LABEL_BYTES..].first_chunk().map_or(0, |it| u32::from_be_bytes(*it));
        if let Some(body) = rest.get(..length as usize).filter(|_| header.starts_with(b"LRCH")) {
            let sealed = wrap(&header[..LABEL_BYTES], body);
            header.copy_from_slice(&sealed[..HEADER_BYTES]);
        }
    }
}

fn other_copy(path: &Path) -> Option<PathBuf> {
    (path.extension()? == "0").then(|| path.with_extension("1"))
}

fn envelopes(mut sound: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        larch_storage::files::kind_of(sound)?;
        let length = u32::from_be_bytes(*sound[LABEL_BYTES..].first_chunk()?);
        sound.split_off(..HEADER_BYTES + length as usize)
    })
}

/// Puts each body into an envelope of the kind that the sound file has in that place, or last.
fn wrap_like(sound: &[u8], bodies: &[u8]) -> Vec<u8> {
    let (mut models, mut model, mut file) = (envelopes(sound), sound, Vec::new());
    for body in split(bodies) {
        model = models.next().unwrap_or(model);
        file.extend(wrap(&model[..LABEL_BYTES], body));
    }
    file
}

fn wrap(label: &[u8], body: &[u8]) -> Vec<u8> {
    let [length, crc] = [body.len() as u32, crc32c::crc32c(body)].map(u32::to_be_bytes);
    let fields = [label, &length, &crc].concat();
    [&fields[..], &crc32c::crc32c(&fields).to_be_bytes(), body].concat()
}
