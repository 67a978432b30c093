//! The machine and the software that a run's figures belong to, and whether the run fits on it.

use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use larch_tests::{Run, locate};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use serde::Serialize;

use crate::MIB;
use crate::contender::{CLUSTER_NODES, Side};
use crate::groups::Group;
use crate::plan::Plan;
use crate::process::{proc_bytes, proc_field};

/// Room on each node for Kafka's heap in memory, and for Larch's reserve on disk.
const HEADROOM_MIB: u64 = 1536;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Machine {
    pub cpu: String,
    pub cores: usize,
    pub memory_mib: u64,
    pub kernel: String,
    /// Known if Kafka takes part.
    pub java: Option<String>,
    pub kafka: Option<String>,
    /// The Cargo profile of this program, and so of the Larch beside it.
    pub build: &'static str,
}

impl Machine {
    pub fn inspect(plan: &Plan) -> Result<Machine> {
        let with_kafka = plan.sides.contains(&Side::Kafka);
        let with_java = with_kafka || plan.groups.contains(&Group::Tools);
        Ok(Machine {
            // Only some architectures name the model.
            cpu: proc_field("/proc/cpuinfo", "model name").unwrap_or(env::consts::ARCH.into()),
            cores: thread::available_parallelism()?.get(),
            memory_mib: proc_bytes("/proc/meminfo", "MemTotal")? / MIB,
            kernel: nix::sys::utsname::uname()?.release().to_string_lossy().into(),
            java: with_java.then(java_version).transpose()?,
            kafka: with_kafka.then(kafka_version).transpose()?,
            build: if cfg!(debug_assertions) { "debug" } else { "release" },
        })
    }

    /// Refuses a run whose figures would not mean what the table says.
    pub fn check_room(&self, plan: &Plan) -> Result<()> {
        let dir = env::temp_dir();
        let volume = statfs(&dir).with_context(|| format!("cannot inspect {dir:?}"))?;
        ensure!(
            volume.filesystem_type() != TMPFS_MAGIC,
            "{dir:?} is in memory, where a sync does nothing; set BENCH_DIR to a folder on a disk"
        );
        let has = |group| plan.groups.contains(&group);
        let clustered = has(Group::Replicated) || has(Group::Failover);
        let nodes = if clustered { CLUSTER_NODES as u64 } else { 1 };
        // Each side keeps its last turn's topic until its next.
        let needed_mib = nodes * (plan.sides.len() as u64 * plan.size_mib + HEADROOM_MIB);
        let restarted_mib =
            if has(Group::Start) || has(Group::Scale) { plan.restart_mib } else { 0 };
        let disk_mib = needed_mib.max(restarted_mib + HEADROOM_MIB);
        let free_mib = volume.blocks_available() * volume.block_size() as u64 / MIB;
        ensure!(
            free_mib >= disk_mib,
            "the run needs {disk_mib} MiB in {dir:?}, which has {free_mib} MiB free; \
             lower --size-mib or --restart-mib, or set BENCH_DIR"
        );
        ensure!(
            self.memory_mib >= needed_mib,
            "keeping a turn in the page cache needs {needed_mib} MiB of memory, and there are {} MiB; \
             lower --size-mib",
            self.memory_mib
        );
        Ok(())
    }
}

fn java_version() -> Result<String> {
    let text = Command::new("java").arg("-version").run().success().stderr;
    Ok(text.split('"').nth(1).context("`java -version` names no version")?.into())
}

fn kafka_version() -> Result<String> {
    let libs = locate::peer("kafka/libs");
    let version = fs::read_dir(&libs)?.flatten().find_map(|jar| {
        let name = jar.file_name().into_string().ok()?;
        Some(name.strip_prefix("kafka-clients-")?.strip_suffix(".jar")?.to_owned())
    });
    version.with_context(|| format!("{libs:?} holds no Kafka; run tests/peers/install kafka"))
}
