//! Decodes a segment, or any other file of a data directory.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::Path;

use anyhow::{anyhow, bail};
use base64::Engine;
use larch_protocol::batch::{Batch, BatchError, Control, HEADER_BYTES, Header};
use serde_json::{Value, json};

const DECOMPRESSED_BYTES_MAX: usize = 1 << 30;

/// Writes a file's contents, and fails if any of it is damaged.
pub fn dump(path: &Path, json: bool, out: &mut impl Write) -> anyhow::Result<()> {
    let name = path.display();
    let unreadable = |cause| anyhow!("cannot read {name}: {cause}");
    let mut from = BufReader::new(File::open(path).map_err(unreadable)?);
    let mut bytes = Vec::new();
    from.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut bytes).map_err(unreadable)?;

    if larch_storage::files::kind_of(&bytes).is_none() {
        if !path.extension().is_some_and(|it| it == "log" || it == "new" || it == "cut") {
            bail!("{name} is not a file of a Larch data directory, or its start is damaged");
        }
        return dump_segment(bytes.chain(from), json, out)
            .map_err(|it| it.context(name.to_string()));
    }
    from.read_to_end(&mut bytes).map_err(unreadable)?;
    let decoded = larch_storage::inspect::decode(&bytes).or_else(|| larch_controller::dump(&bytes));
    let decoded = decoded.ok_or_else(|| anyhow!("{name} is of a kind that this release lacks"))?;
    let value = decoded.map_err(|flaw| anyhow!("cannot decode {name}: {flaw}"))?;
    Ok(if json { writeln!(out, "{value}") } else { writeln!(out, "{value:#}") }?)
}

fn dump_segment(mut from: impl Read, json: bool, out: &mut impl Write) -> anyhow::Result<()> {
    let (mut position, mut damaged) = (0, 0);
    loop {
        let mut bytes = Vec::new();
        if from.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut bytes)? == 0 {
            break;
        }
        let lost =
            |error: BatchError| anyhow!("no batch can be read from byte {position}: {error}");
        let rest = Header::parse(&bytes).map_err(lost)?.batch_bytes - HEADER_BYTES;
        from.by_ref().take(rest as u64).read_to_end(&mut bytes)?;
        let batch = Batch::parse(&bytes).map_err(lost)?;

        let mut line = describe(&batch.header, position);
        let records = records_of(&batch).unwrap_or_else(|error| {
            line["error"] = error.to_string().into();
            damaged += 1;
            Vec::new()
        });
        if let Some(control) = Control::of(&batch.header, &bytes) {
            line["ends"] = endings(&control);
        }
        if json {
            line["records"] = records.into();
            writeln!(out, "{line}")?;
        } else {
            writeln!(out, "batch {}", pairs(&line))?;
            records.iter().try_for_each(|record| writeln!(out, "  {}", pairs(record)))?;
        }
        position += bytes.len();
    }
    if damaged > 0 { bail!("damaged batches: {damaged}") } else { Ok(()) }
}

fn describe(header: &Header, position: usize) -> Value {
    json!({
        "base_offset": header.base_offset,
        "last_offset": header.end_offset().0 - 1,
        "position": position,
        "bytes": header.batch_bytes,
        "leader_epoch": header.leader_epoch,
        "codec": header.codec().ok().map(|codec| codec.name()),
        "max_timestamp": header.max_timestamp,
        "producer_id": header.producer.map(|it| it.id),
        "producer_epoch": header.producer.map(|it| it.epoch),
        "base_sequence": header.producer.map(|it| it.base_sequence),
        "transactional": header.is_transactional(),
    })
}

fn endings(control: &Control) -> Value {
    let serial = if let Control::Marker(marker) = control { Some(marker.serial) } else { None };
    let ending = |(id, outcome)| json!({ "producer_id": id, "outcome": outcome, "serial": serial });
    control.endings().map(ending).collect()
}

fn records_of(batch: &Batch<'_>) -> Result<Vec<Value>, BatchError> {
    batch.verify_crc()?;
    let body = batch.body(DECOMPRESSED_BYTES_MAX)?;
    let records = batch.header.records(&body).map(|record| {
        let record = record?;
        let headers = record.headers.map(|(name, value)| json!([text(Some(name)), text(value)]));
        Ok(json!({
            "offset": record.offset,
            "ts": record.timestamp,
            "key": text(record.key),
            "payload": text(record.value),
            "headers": headers.collect::<Vec<_>>(),
        }))
    });
    records.collect()
}

fn text(bytes: Option<&[u8]>) -> Value {
    bytes.map_or(Value::Null, |bytes| match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => json!({ "base64": base64::engine::general_purpose::STANDARD.encode(bytes) }),
    })
}

/// `name=value` for each field. Values stay in JSON, so control characters stay escaped.
fn pairs(object: &Value) -> String {
    let fields = object.as_object().into_iter().flatten();
    fields.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}
