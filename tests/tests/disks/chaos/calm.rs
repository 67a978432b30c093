//! What must come true once the faults have ended, with no help but a scrub.

use std::time::Duration;

use larch_protocol::admin::DirReplica;
use larch_tests::raw::headers_in;
use larch_tests::wait_for_ok_within;

use super::machines::{Disk, Machines, NODES, REPLICAS, Replica};
use super::{Ends, PARTITIONS, topic};

/// Whole replicas may have to be copied, on a machine that is busy with other tests.
const LIMIT: Duration = Duration::from_secs(240);

/// Scrubs these nodes, and waits until every replica is in sync, has no damage, and holds the same
/// bytes as the others: below `ends`, or with `None` all through.
pub fn wait_whole(machines: &mut Machines, scrubbed: &[i32], ends: Option<Ends>) {
    machines.assert_no_panics();
    wait_for_ok_within(LIMIT, "every directory to be well", || placed(machines));
    machines.cluster.wait_whole();
    // A move that is still under way can carry rot past a scrub.
    wait_for_ok_within(LIMIT, "the replicas to be equal", || {
        scrub(machines, scrubbed)?;
        let replicas = wait_for_ok_within(LIMIT, "the damage to be repaired", || placed(machines));
        (0..PARTITIONS).try_for_each(|partition| {
            let copies = replicas.iter().filter(|it| it.partition == partition);
            compare(machines, Vec::from_iter(copies), ends.map(|ends| ends[partition]))
                .map_err(|why| format!("{}: {why}", topic(partition)))
        })
    });
    machines.cluster.wait_whole();
}

/// The replicas, if every directory is online and undamaged, and nothing is moving.
fn placed(machines: &mut Machines) -> Result<Vec<Replica>, String> {
    machines.watch();
    let mut replicas = Vec::new();
    for node in NODES {
        for (disk, dir) in machines.dirs(node)? {
            let moves = |it: &DirReplica| it.moving_to.is_some() || it.rebuilding_to.is_some();
            let is_busy = dir.recovering || dir.replicas.iter().any(moves);
            if dir.state != "online" || is_busy || !dir.damage.is_empty() {
                return Err(format!("{disk} is {dir:?}"));
            }
            replicas.extend(Replica::listed(disk, &dir));
        }
    }
    let copies = |partition| replicas.iter().filter(|it| it.partition == partition).count();
    match (0..PARTITIONS).all(|partition| copies(partition) == REPLICAS) {
        true => Ok(replicas),
        false => Err(format!("the replicas are {replicas:?}")),
    }
}

fn scrub(machines: &Machines, nodes: &[i32]) -> Result<(), String> {
    let start = |disk| machines.admin(&format!("dir scrub {} --wait", machines.name(disk)));
    let scrubs = Vec::from_iter(nodes.iter().flat_map(|&node| Disk::both_of(node)).map(start));
    scrubs.into_iter().try_for_each(|mut scrub| {
        let output = scrub.wait_within(LIMIT);
        output.status.success().then_some(()).ok_or(output.stderr)
    })
}

fn compare(machines: &Machines, replicas: Vec<&Replica>, end: Option<i64>) -> Result<(), String> {
    let first = stored(machines, *replicas[0], end)?;
    for &other in &replicas[1..] {
        let second = stored(machines, *other, end)?;
        if first != second {
            let same = first.iter().zip(&second).take_while(|(a, b)| a == b).count();
            let offset =
                headers_in(&first[..same]).last().map_or(0, |it| it.end_offset().to_wire());
            return Err(format!(
                "{} and {} differ at offset {offset}",
                replicas[0].disk, other.disk
            ));
        }
    }
    Ok(())
}

/// A replica's batches below `end`, as its device has them.
fn stored(machines: &Machines, replica: Replica, end: Option<i64>) -> Result<Vec<u8>, String> {
    let (disk, mut all) = (replica.disk, Vec::new());
    for (_, path) in machines.segments(replica) {
        let bytes = machines.disk(disk).on_device(&path);
        all.extend(bytes.map_err(|cause| format!("{path} on {disk}: {cause}"))?);
    }
    let Some(end) = end else { return Ok(all) };
    let (mut length, mut reached) = (0, 0);
    for header in headers_in(&all) {
        (length, reached) = (length + header.batch_bytes, header.end_offset().to_wire());
        if reached >= end {
            all.truncate(length);
            return Ok(all);
        }
    }
    Err(format!("the batches on {disk} end at {reached}, short of {end}"))
}
