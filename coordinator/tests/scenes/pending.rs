//! Offsets that wait for a transaction's outcome.

use larch_coordinator::groups::{Settings, Within};
use larch_protocol::batch::Outcome::{self, Abort, Commit};
use larch_protocol::wire::OffsetCommitRequest;
use larch_protocol::{ErrorCode, ProducerId, TxnSerial};

use crate::scene::*;

fn within(producer: u64, serial: u32) -> Within {
    Within { producer: ProducerId(producer), serial: TxnSerial(serial) }
}

fn send(scene: &mut Scene, request: &OffsetCommitRequest, within: Within) -> ErrorCode {
    let reply = scene.step(|all, now| all.commit_within(now, 5, request, Some(within)));
    ErrorCode(reply.topics[0].partitions[0].error_code)
}

fn settle(scene: &mut Scene, ended: Within, outcome: Outcome) {
    scene.step(|all, now| all.settle(now, ended, outcome));
}

fn waiting(scene: &Scene) -> Vec<Within> {
    scene.groups.unsettled_since(i64::MAX).into_iter().collect()
}

#[test]
fn offsets_that_come_after_their_marker_or_a_later_transactions_offsets_are_refused() {
    let mut scene = Scene::new();
    settle(&mut scene, within(1, 1), Abort);
    assert_eq!(send(&mut scene, &commit("t", 0, 1), within(1, 1)), ErrorCode::INVALID_TXN_STATE);
    assert_eq!(send(&mut scene, &commit("t", 0, 3), within(1, 3)), NONE);
    scene.fail_over();
    assert_eq!(send(&mut scene, &commit("t", 1, 2), within(1, 2)), ErrorCode::INVALID_TXN_STATE);
    assert_eq!(waiting(&scene), [within(1, 3)]);
}

#[test]
fn a_marker_makes_only_its_own_transactions_offsets_count() {
    let mut scene = Scene::new();
    assert_eq!(send(&mut scene, &commit("t", 0, 2), within(1, 2)), NONE);
    // A repeated marker of the transaction before leaves them waiting.
    settle(&mut scene, within(1, 1), Commit);
    assert_eq!((waiting(&scene), scene.offsets()), (vec![within(1, 2)], vec![]));
    // Their own was missed, and the next one's drops them.
    assert_eq!(send(&mut scene, &commit("t", 1, 3), within(1, 3)), NONE);
    settle(&mut scene, within(1, 3), Commit);
    assert_eq!((waiting(&scene), scene.offsets()), (vec![], vec![3]));
}

#[test]
fn at_the_limit_in_bytes_a_group_goes_on_with_one_transaction_for_each_offset() {
    let with_one_offset = |state_bytes_max| {
        let mut scene = Scene::with(Settings { state_bytes_max, ..Settings::default() });
        (scene.commit(&commit("t", 0, 1)) == NONE).then_some(scene)
    };
    let mut scene = (1..1024).find_map(with_one_offset).unwrap();

    let full = ErrorCode::INVALID_COMMIT_OFFSET_SIZE;
    assert_eq!(send(&mut scene, &commit("t", 1, 2), within(1, 1)), full);
    assert_eq!([2, 3].map(|it| send(&mut scene, &commit("t", 0, it), within(1, 1))), [NONE; 2]);
    assert_eq!(send(&mut scene, &commit("t", 0, 4), within(2, 1)), full);
    settle(&mut scene, within(1, 1), Commit);
    assert_eq!(scene.offsets(), [3]);
}
