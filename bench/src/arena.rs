//! Servers that stay up and take turns: a warm-up, then for each kind of work a rehearsal and rounds.
//!
//! Invariant: timed work begins with no dirty pages and all servers idle.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use larch_tests::{PATIENCE, Transport};

use crate::contender::{Durability, Side};
use crate::load::{Batch, Load, PARTITIONS, RECORD_BYTES};
use crate::plan::{Plan, order};
use crate::process::{self, cpu_time, disk_read_bytes, peak_memory_bytes, total};
use crate::samples::{Samples, Turn};
use crate::server::Server;
use crate::table::name;
use crate::work::Work;
use crate::{MIB, cache};

/// The highest rate that paced work picks for itself.
pub const RATE_MAX: u32 = 2000;

pub struct Arena<'a> {
    pub plan: &'a Plan,
    pub servers: Vec<Box<dyn Server>>,
    /// How many nodes a side has.
    pub nodes: i32,
}

impl Arena<'_> {
    /// Measures each series in rounds of its own. A series is work that produces, and then any that
    /// fetches what it wrote.
    pub fn compete(&mut self, all: &[&[Work]], samples: &mut Samples) -> Result<()> {
        for series in all {
            let wanted = |work: &Work| self.plan.works.contains(work);
            if series.iter().any(wanted) {
                let kept = series.iter().copied().filter(|work| !work.is_fetch() || wanted(work));
                self.series(&Vec::from_iter(kept), samples)?;
            }
        }
        Ok(())
    }

    fn series(&mut self, works: &[Work], samples: &mut Samples) -> Result<()> {
        let (plan, first, batch) = (self.plan, works[0], works[0].batch());
        let nodes = self.nodes;
        let takes_part = |&at: &usize| first.is_bulk() || self.servers[at].side() != Side::Bare;
        let entrants = Vec::from_iter((0..self.servers.len()).filter(takes_part));

        eprintln!("{}: rehearsal", name(&first));
        let mut slowest = f64::MAX;
        for &at in &entrants {
            let server = &mut *self.servers[at];
            server.renew(first.partitions(), first.durability())?;
            let time =
                if server.side() == Side::Kafka { plan.warm_time() } else { plan.turn_time() };
            for &work in works {
                let load = Load { time, compare_records: true, ..work.load(&batch, plan) };
                let turn = turn(server, work, &load, 0, || Ok(()))?;
                slowest = slowest.min(turn.requests / turn.seconds);
            }
        }
        let rate = (first == Work::Paced).then(|| plan.rate.unwrap_or(sustainable(slowest)));
        samples.rate = samples.rate.or(rate);

        for round in 1..=plan.rounds {
            eprintln!("{}: round {round} of {}", name(&first), plan.rounds);
            for &at in order(round, &entrants) {
                if first.is_bulk() {
                    self.servers[at].renew(first.partitions(), first.durability())?;
                }
                let pids = Vec::from_iter(self.servers.iter().flat_map(|server| server.pids()));
                for &work in works {
                    let load = Load { rate, ..work.load(&batch, plan) };
                    let quiet = || {
                        settle(&pids, nodes)?;
                        if matches!(work, Work::Batches | Work::SyncedBatches | Work::FetchDisk) {
                            cache::ready_memory(plan.turn_bytes() * nodes as u64)?;
                        }
                        Ok(())
                    };
                    samples.turns.push(turn(&mut *self.servers[at], work, &load, round, quiet)?);
                }
            }
        }
        Ok(())
    }
}

/// Gives Kafka many small requests. A JIT compiles a method after thousands of calls, and a turn of
/// large requests makes too few.
pub fn warm_up(server: &mut dyn Server, works: &[Work], plan: &Plan) -> Result<()> {
    if server.side() != Side::Kafka {
        return Ok(());
    }
    eprintln!("warming up Kafka");
    let small = Load::lasting(&Batch::random(2, RECORD_BYTES), plan.warm_time());
    let small = Load { batches_per_fetch: 1, compare_records: true, ..small };
    server.renew(PARTITIONS, Durability::PageCache)?;
    works.iter().try_for_each(|&work| turn(server, work, &small, 0, || Ok(())).map(drop))
}

/// Waits until the processes use under a tenth of a core for each node of a side. An idle cluster
/// still sends heartbeats and fetches.
pub fn settle(pids: &[u32], nodes: i32) -> Result<()> {
    let idle = process::settle(pids, 0.1 * f64::from(nodes), PATIENCE)?;
    ensure!(idle, "the brokers are still busy {PATIENCE:?} after their load");
    Ok(())
}

/// Half of what the slower side managed at full speed, in tens.
fn sustainable(requests_per_second: f64) -> u32 {
    ((requests_per_second / 20.0) as u32 * 10).clamp(10, RATE_MAX)
}

/// Does and checks one piece of work. `quiet` is the last thing before the clock starts.
fn turn(
    server: &mut dyn Server,
    work: Work,
    load: &Load,
    round: u32,
    quiet: impl FnOnce() -> Result<()>,
) -> Result<Turn> {
    let (side, pids, generator) = (server.side(), server.pids(), std::process::id());
    let attempt = || {
        let transport = if work == Work::FetchTls { Transport::Tls } else { Transport::Plain };
        let mut links = Load::connect(&server.leaders(), transport)?;
        if work == Work::FetchDisk {
            cache::evict(&server.folders())?;
        }
        quiet()?;
        pids.iter().copied().try_for_each(process::reset_peak_memory)?;
        let (topic, ends) = server.topic();
        let (mut ends, read_before) = (ends.to_vec(), total(&pids, disk_read_bytes)?);

        let (cpu_before, own_before) = (total(&pids, cpu_time)?, cpu_time(generator)?);
        let began = Instant::now();
        let mut tally = match work.is_fetch() {
            true => load.fetch(topic, &ends, &mut links)?,
            false => load.produce(topic, &mut ends, &mut links)?,
        };
        let seconds = began.elapsed().as_secs_f64();
        let (cpu, own) = (total(&pids, cpu_time)? - cpu_before, cpu_time(generator)? - own_before);

        server.confirm(ends, &load.batch)?;
        if work == Work::FetchDisk {
            cache::require_cold(tally.bytes, total(&pids, disk_read_bytes)? - read_before)?;
        }
        anyhow::Ok(Turn {
            work,
            side,
            round,
            mib: tally.bytes as f64 / MIB as f64,
            requests: tally.latencies.len() as f64,
            seconds,
            cpu_seconds: cpu.as_secs_f64(),
            generator_cpu_seconds: own.as_secs_f64(),
            p50_ms: tally.percentile_ms(50),
            p99_ms: tally.percentile_ms(99),
            peak_memory_mib: total(&pids, peak_memory_bytes)? as f64 / MIB as f64,
        })
    };
    attempt().with_context(|| format!("{}: {}", side.name(), name(&work)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixed_rate_leaves_the_slower_side_half_idle() {
        assert_eq!([1234.0, 3.0, 1e6].map(sustainable), [610, 10, RATE_MAX]);
    }
}
