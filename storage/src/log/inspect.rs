//! Checks and decodes a replica's files without changing them.

use std::path::PathBuf;

use larch_protocol::Offset;
use serde_json::Value;

use super::contents::{Contents, read_index, start_of, walk_durable};
use super::index::{Index, IndexFile, headers_crc};
use super::location::{INDEX, Location, SEGMENT, parse_segment_file};
use super::manifest::{Cause, Damage, Extent, Manifest, Mark, Snapshot};
use super::producers::ProducerFile;
use super::scan::Found;
use super::{EpochCache, tail, trim};
use crate::StorageError;
use crate::files::{self, Flaw, Format, Slot, Slots};
use crate::inspect::{Finding, Problem, decode_as};

/// Decodes one of a replica's own files.
pub(crate) fn decode(bytes: &[u8]) -> Option<Result<Value, Flaw>> {
    decode_as::<Slot<Manifest>>(bytes)
        .or_else(|| decode_as::<IndexFile>(bytes))
        .or_else(|| decode_as::<Snapshot<ProducerFile>>(bytes))
        .or_else(|| decode_as::<Snapshot<EpochCache>>(bytes))
}

/// Reads all that the replica has synced, past the cache, and lists what is wrong.
pub(crate) fn verify(
    location: &Location,
    mark_of: impl Fn(&Manifest) -> Option<Mark>,
) -> Result<Vec<Finding>, StorageError> {
    let folder = location.folder();
    let (slots, manifest) = Slots::<Manifest>::load(&*location.disk, folder, Manifest::NAME)?;
    let flawed = |(path, flaw)| Finding { path, problem: Problem::File(flaw) };
    let mut findings: Vec<_> = slots.flaw(folder, 1).map(flawed).into_iter().collect();
    let Some(manifest) = manifest else { return Ok(findings) };
    if manifest.open.end > Offset(0) {
        findings.extend(flaw_of::<ProducerFile>(location, ProducerFile::NAME)?.map(flawed));
        findings.extend(flaw_of::<EpochCache>(location, EpochCache::NAME)?.map(flawed));
    }

    for extent in durable_extents(location, &manifest, mark_of(&manifest))? {
        let listed = manifest.extents().find(|it| it.base == extent.base && it.bytes > 0);
        let index = match listed.map(|listed| read_index(location, listed)).transpose()? {
            Some(Err(flaw)) => {
                findings.push(flawed((location.segment_file(extent.base, INDEX), flaw)));
                None
            }
            other => other.and_then(Result::ok).flatten(),
        };
        let path = location.segment_file(extent.base, SEGMENT);
        for damage in damage_in(location, &extent, &index.unwrap_or_default())? {
            findings.push(Finding { path: path.clone(), problem: Problem::Records(damage) });
        }
    }
    Ok(findings)
}

fn flaw_of<T: Format>(
    location: &Location,
    name: &str,
) -> Result<Option<(PathBuf, Flaw)>, StorageError> {
    let path = location.file(name);
    Ok(files::load::<Snapshot<T>>(&*location.disk, &path)?.err().map(|flaw| (path, flaw)))
}

/// The manifest's segments, extended up to the mark. What lies above it may rightly be torn.
fn durable_extents(
    location: &Location,
    manifest: &Manifest,
    mark: Option<Mark>,
) -> Result<Vec<Extent>, StorageError> {
    let mut extents: Vec<Extent> = manifest.extents().cloned().collect();
    let newer = |mark: &Mark| mark.generation == manifest.generation && *mark > manifest.mark();
    let Some(mark) = mark.filter(newer) else { return Ok(extents) };
    let between = trim::list(location)?.into_iter().filter_map(|entry| {
        let (base, extension) = parse_segment_file(&entry.name)?;
        (extension == SEGMENT && base < mark.segment).then_some(base)
    });
    for base in between.chain([mark.segment]).filter(|&base| base > manifest.open.base) {
        let last = extents.last_mut().expect("a manifest lists a segment");
        let size = tail::file_size(location, &location.segment_file(last.base, SEGMENT))?;
        (last.bytes, last.end) = (last.bytes.max(size.unwrap_or(0)), base);
        extents.push(Contents::empty(base, manifest.generation).extent);
    }
    let last = extents.last_mut().expect("a manifest lists a segment");
    (last.bytes, last.end) = (mark.position, mark.offset);
    Ok(extents)
}

/// What a scan finds, and the ranges whose batches look good but are known or indexed otherwise.
fn damage_in(
    location: &Location,
    extent: &Extent,
    index: &Index,
) -> Result<Vec<Damage>, StorageError> {
    let mut crcs = vec![0; index.spans.len()];
    let mut found = Vec::new();
    walk_durable(location, extent, start_of(extent), true, |item| match item {
        Found::Damage(damage) => found.push(damage),
        Found::Batch { position, header, .. } => {
            let at = index.spans.partition_point(|span| span.bytes().end <= position);
            if index.spans.get(at).is_some_and(|span| span.bytes().contains(&position)) {
                crcs[at] = headers_crc(crcs[at], header);
            }
        }
    })?;
    // Other causes can heal, and the scan has just seen whether they did.
    let recorded = extent.damage.iter().filter(|damage| damage.cause == Cause::Checksum).cloned();
    let changed = index.spans.iter().zip(crcs).filter(|(span, crc)| Some(*crc) != span.headers_crc);
    let changed = changed.map(|(span, _)| Damage {
        offsets: span.base..span.end(),
        bytes: span.bytes(),
        cause: Cause::Checksum,
    });
    for damage in recorded.chain(changed) {
        let bytes = &damage.bytes;
        if !found.iter().any(|it| it.bytes.start < bytes.end && bytes.start < it.bytes.end) {
            found.push(damage);
        }
    }
    found.sort_by_key(|damage| damage.bytes.start);
    Ok(found)
}
