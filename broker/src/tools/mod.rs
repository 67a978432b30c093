//! The commands of `larch-broker` other than running one node.

mod dev;
mod dump;
mod logging;

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::bail;
use larch_storage::disk::RealDisk;
use larch_storage::inspect::{self, Problem};

pub use dev::dev;
pub use dump::dump;
pub(crate) use logging::printable;
pub use logging::start_logging;

use crate::{config, node};

/// Loads a configuration as a start would, certificates included.
pub fn check_config(file: &Path, out: &mut impl Write) -> anyhow::Result<()> {
    let loaded = config::load(Some(file), std::env::vars_os())?;
    loaded.warnings.iter().for_each(|warning| eprintln!("larch-broker: {warning}"));
    node::check_files(&loaded.config)?;
    Ok(writeln!(out, "{} is valid", file.display())?)
}

/// Makes a stopped node its cluster's only voter, when most of the others are gone for good.
pub async fn recover_quorum(file: &Path, confirmed: bool) -> anyhow::Result<()> {
    let config = config::load(Some(file), std::env::vars_os())?.config;
    let node = config.node_id;
    if !confirmed {
        bail!(
            "this makes node {node} the only voter, and gives up every change to the metadata that it \
             had not received; if the other voters are gone for good, run it again with --yes"
        );
    }
    let options = larch_controller::Options::new(Arc::new(RealDisk), &config.metadata_dir, node);
    larch_controller::recover_quorum(options).await?;
    eprintln!(
        "node {node} is now the only voter; start it, then add others with `cluster voter add`. \
         Its partitions take writes, and show their newest records, once enough replicas are in sync"
    );
    Ok(())
}

/// Lists what is damaged in a log directory, and fails if anything is.
pub fn verify(dir: &Path, out: &mut impl Write) -> anyhow::Result<()> {
    let report = inspect::verify(Arc::new(RealDisk), &std::path::absolute(dir)?)?;
    if report.findings.is_empty() {
        return Ok(writeln!(out, "{}: no damage in {} replicas", dir.display(), report.replicas)?);
    }
    // The exit code must tell of the damage even if nobody reads the list.
    let _listed = report.findings.iter().try_for_each(|finding| writeln!(out, "{finding}"));
    let ranges =
        report.findings.iter().filter(|it| matches!(it.problem, Problem::Records(_))).count();
    let files = report.findings.len() - ranges;
    bail!("{} is damaged: ranges of records: {ranges}; other files: {files}", dir.display())
}
