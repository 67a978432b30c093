//! Holds the stored formats still. If a checksum here changes, directories that an earlier release
//! wrote would be misread, or would replay to another image.

use std::sync::Arc;

use larch_storage::files::{decode, encode};

use super::samples::one_of_each;
use super::*;
use crate::store::format::{Change, Entry, EntryId, Payload, Position, Record, Snapshot};

/// The checksum of the body, from an envelope's header.
fn checksum(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(bytes[14..18].try_into().unwrap())
}

#[test]
fn version_1_is_written_and_replayed_as_it_always_was() {
    let commands = one_of_each();
    let image = commands.iter().fold(Image::default(), |image, it| it.apply_to(&image).unwrap().0);
    let snapshot = Snapshot { image: Arc::new(image), ..Snapshot::default() };
    let entry = |(command, index)| Entry {
        id: EntryId { term: 1, leader: 2, index },
        payload: Payload::Command(Arc::new(command)),
    };
    let changes = vec![Change::Append(commands.into_iter().zip(0..).map(entry).collect())];
    let record = Record { position: Position::default(), changes };

    assert_eq!(decode::<Snapshot>(&encode(&snapshot)).unwrap().0, snapshot);
    assert_eq!(
        [checksum(&encode(&record)), checksum(&encode(&snapshot))],
        [3_475_050_270, 3_919_462_110]
    );
}

#[test]
fn a_dump_names_users_and_shows_none_of_their_keys() {
    let apply = |image, it: &Command| it.apply_to(&image).unwrap().0;
    let image = Arc::new(one_of_each().iter().fold(Image::default(), apply));
    let dump = crate::dump(&encode(&Snapshot { image, ..Snapshot::default() })).unwrap().unwrap();
    let users = dump["snapshot"]["image"]["security"]["users"].to_string();
    assert_eq!(users, r#"[["a",[["Sha512","hidden"]]],["b",[["Sha256","hidden"]]]]"#);
}
