//! What the kernel has counted for a whole process: CPU time, peak memory and disk reads.

use std::fs;
use std::iter::Sum;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// How long processes are watched to see whether they are idle.
const IDLE_WINDOW: Duration = Duration::from_millis(100);

/// The sum of a figure over processes.
pub fn total<T: Sum>(pids: &[u32], figure: fn(u32) -> Result<T>) -> Result<T> {
    pids.iter().copied().map(figure).sum()
}

/// The cores that the processes use together over the next `window`.
pub fn cores_used(pids: &[u32], window: Duration) -> Result<f64> {
    let (before, began) = (total(pids, cpu_time)?, Instant::now());
    sleep(window);
    Ok((total(pids, cpu_time)? - before).div_duration_f64(began.elapsed()))
}

/// Lets writeback, compilation and garbage collection from earlier work finish. It waits until the
/// processes together use under `cores`, and says whether they did so within `limit`.
pub fn settle(pids: &[u32], cores: f64, limit: Duration) -> Result<bool> {
    nix::unistd::sync();
    let began = Instant::now();
    while cores_used(pids, IDLE_WINDOW)? >= cores {
        if began.elapsed() > limit {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The bytes that the kernel has read from disks for the process, its read-ahead included.
pub fn disk_read_bytes(pid: u32) -> Result<u64> {
    Ok(proc_field(&format!("/proc/{pid}/io"), "read_bytes")?.parse()?)
}

/// Whether a child has ended, waited for or not.
pub fn has_ended(pid: u32) -> bool {
    proc_field(&format!("/proc/{pid}/status"), "State").map_or(true, |it| it.starts_with('Z'))
}

/// User and system time of all the process's threads, ended ones too.
///
/// `/proc/<pid>/stat` has the same total in steps of 10 ms, too coarse for a `sendfile` turn.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let time = clock_getcpuclockid(Pid::from_raw(pid as i32)).and_then(|clock| clock.now());
    Ok(time.with_context(|| format!("cannot read the CPU time of process {pid}"))?.into())
}

/// The most memory that was resident since [`reset_peak_memory`].
pub fn peak_memory_bytes(pid: u32) -> Result<u64> {
    proc_bytes(&format!("/proc/{pid}/status"), "VmHWM")
}

/// Lowers the peak to what is resident now.
pub fn reset_peak_memory(pid: u32) -> Result<()> {
    let path = format!("/proc/{pid}/clear_refs");
    fs::write(&path, "5").with_context(|| format!("cannot reset the peak memory through {path}"))
}

/// The value on the first line that reads `<name>: <value>`.
pub fn proc_field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let field = fields.find(|(key, _)| key.trim() == name);
    Ok(field.with_context(|| format!("{path} has no {name}"))?.1.trim().into())
}

/// A [`proc_field`] that is a size.
pub fn proc_bytes(path: &str, name: &str) -> Result<u64> {
    let value = proc_field(path, name)?;
    let kib = value.strip_suffix(" kB").and_then(|number| number.parse::<u64>().ok());
    Ok(kib.with_context(|| format!("{name} in {path} is not a size: {value}"))? * 1024)
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use nix::time::ClockId;

    use super::*;
    use crate::MIB;

    #[test]
    fn cpu_time_includes_a_thread_that_has_ended() {
        let burn = Duration::from_millis(50);
        let own = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
        let before = cpu_time(std::process::id()).unwrap();
        std::thread::spawn(move || while own() < burn {}).join().unwrap();
        assert!(cpu_time(std::process::id()).unwrap() - before >= burn);
    }

    #[test]
    fn the_peak_outlasts_freed_memory_until_it_is_reset() {
        let pid = std::process::id();
        drop(black_box(vec![1_u8; 128 * MIB as usize]));
        assert!(peak_memory_bytes(pid).unwrap() > 120 * MIB);
        reset_peak_memory(pid).unwrap();
        assert!(peak_memory_bytes(pid).unwrap() < 120 * MIB);
    }
}
