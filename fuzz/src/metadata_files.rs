//! A metadata directory with one file replaced: dumped, recovered and replayed. Or, after a byte
//! that chooses no file, the records of groups or of transactions.

use std::sync::{Arc, LazyLock};

use larch_controller::fuzzing;
use larch_storage::disk::sim::SimDisk;

use crate::directory::Directory;
use crate::{block_on, groups, tagged, transactions};

const ROOT: &str = "/meta";
const GROUPS: u8 = 0xff;
const TRANSACTIONS: u8 = 0xfe;

static SOUND: LazyLock<Directory> = LazyLock::new(|| {
    let disk = SimDisk::new(0);
    fuzzing::write_directory(&disk, ROOT.as_ref());
    Directory::copied_from(&disk, ROOT.as_ref())
});

pub fn seeds() -> Vec<Vec<u8>> {
    let records = groups::seeds().into_iter().map(|seed| tagged(&[GROUPS], seed));
    SOUND
        .seeds()
        .into_iter()
        .chain(records)
        .chain([tagged(&[TRANSACTIONS], transactions::seed())])
        .collect()
}

pub fn run(input: &[u8]) -> Option<()> {
    if let [GROUPS, records @ ..] = input {
        return groups::run(records);
    }
    if let [TRANSACTIONS, records @ ..] = input {
        return transactions::run(records);
    }
    let (disk, bytes) = SOUND.changed_by(input)?;
    larch_controller::dump(&bytes);
    block_on(fuzzing::replay_directory(Arc::new(disk), ROOT.as_ref()))
}
