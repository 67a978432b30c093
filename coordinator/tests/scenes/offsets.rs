//! How long offsets last, and their records.

use std::time::Duration;

use larch_coordinator::BadRecord;
use larch_coordinator::groups::{Record, Settings};

use crate::scene::*;

/// Offsets are kept for ten seconds, and looked at every ten.
fn scene() -> Scene {
    Scene::with(Settings { offsets_retention: Duration::from_secs(10), ..Settings::default() })
}

#[test]
fn without_members_each_offset_expires_by_its_own_age_and_then_nothing_is_left_to_wake_for() {
    let mut scene = scene();
    scene.commit(&commit("t", 0, 1));
    scene.pass(5);
    scene.commit(&commit("t", 1, 2));
    scene.pass(5);
    assert_eq!(scene.offsets(), [2]);
    scene.pass(10);
    assert_eq!((scene.state(), scene.groups.deadline()), ("Dead", None));
}

#[test]
fn a_subscribed_topics_offset_ages_only_from_when_the_last_member_left() {
    for is_classic in [true, false] {
        let mut scene = scene();
        scene.set_topic("unused", 1);
        scene.commit(&commit("t", 0, 1));
        scene.commit(&commit("unused", 0, 2));
        match is_classic {
            true => drop(scene.found(&classic(""))),
            false => assert_eq!(scene.beat(&mut consumer("a")), NONE),
        }
        scene.pass(SESSION_SECONDS + 9);
        assert_eq!((scene.state(), scene.offsets()), ("Empty", vec![1]));
        scene.fail_over();
        scene.pass(10);
        assert_eq!(scene.state(), "Dead");
    }
}

#[test]
fn an_old_client_may_choose_how_long_its_offset_is_kept() {
    let (mut scene, mut request) = (scene(), commit("t", 0, 1));
    request.retention_time_ms = 25_000;
    scene.commit(&request);
    scene.pass(29);
    assert_eq!(scene.offsets(), [1]);
    scene.pass(1);
    assert!(scene.offsets().is_empty());
}

#[test]
fn an_offset_never_applies_to_a_later_topic_of_the_same_name() {
    let mut scene = Scene::new();
    scene.commit(&commit("t", 0, 1));
    // No coordinator sees the first one go.
    scene.topics.clear();
    scene.fail_over();
    assert_eq!(scene.groups.store().offset_count(), 1, "it may only be that its metadata lags");
    scene.set_topic("t", 4);
    assert!(scene.offsets().is_empty());
    scene.pass(600);
    assert_eq!(scene.state(), "Dead");
}

#[test]
fn the_format_of_an_offset_is_fixed_and_any_other_bytes_are_an_error() {
    let key = b"L\x01\x01g\x02\x01t\x03";
    let value = [&b"L\x01"[..], &[1; 16], b"\x0a\x01\x00\x80\xa0\xab\xfe\xf9\x62\x00"].concat();
    let mut scene = Scene::new();
    scene.commit(&commit("t", 3, 5));
    let mut store = larch_coordinator::groups::Store::default();
    store.apply(Record::decode(key, Some(&value)).unwrap());
    assert_eq!(&store, scene.groups.store());

    assert!(matches!(Record::decode(b"L\x02\x01g\x00", None), Err(BadRecord::Format)));
    assert!((0..key.len()).all(|end| Record::decode(&key[..end], None).is_err()));
    assert!((0..value.len()).all(|end| Record::decode(key, Some(&value[..end])).is_err()));
}
