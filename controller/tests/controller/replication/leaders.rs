//! The in-sync and eligible sets, doubt, loss, and elections.

use super::*;

const PAGE_CACHE: (&str, &str) = ("larch.durability", "page-cache");

fn set_minimum(scene: &mut Scene, value: &str) {
    let change = ConfigChange::Replace(pairs(&[("min.insync.replicas", value)]));
    let topics = vec![("t".into(), change)];
    let altered = scene.cluster.apply(AlterConfigs { topics, defaults: TopicDefaults::default() });
    altered.unwrap().remove(0).unwrap();
}

#[test]
fn only_a_replica_that_drops_out_below_the_minimum_stays_eligible() {
    let mut scene = Scene::three();
    scene.lag(3);
    assert_eq!(scene.sets(), "1 leads; isr 1 2");
    scene.lag(2);
    assert_eq!((&*scene.sets(), scene.epoch()), ("1 leads; isr 1; eligible 2", 0));
    scene.fence(1);
    assert_eq!((&*scene.sets(), scene.epoch()), ("2 leads; isr 2; eligible 1", 1));
    scene.fence(2);
    assert_eq!((&*scene.sets(), scene.epoch()), ("nobody leads; eligible 1 2", 2));

    scene.report(3, (9, 999), true);
    assert_eq!(scene.sets(), "nobody leads; eligible 1 2");
    scene.restart(1);
    assert_eq!((&*scene.sets(), scene.epoch()), ("1 leads; isr 1; eligible 2", 3));
}

#[test]
fn regaining_the_minimum_empties_the_eligible_set() {
    let mut scene = Scene::three();
    scene.lag(3);
    scene.lag(2);
    scene.catch_up(3);
    assert_eq!(scene.sets(), "1 leads; isr 1 3");
}

#[test]
fn changing_the_minimum_empties_the_eligible_set_and_raises_the_epoch() {
    let mut scene = Scene::three();
    scene.lag(3);
    scene.lag(2);
    set_minimum(&mut scene, "3");
    assert_eq!((&*scene.sets(), scene.epoch()), ("1 leads; isr 1", 1));
    // It is capped at the number of replicas, so this is no change.
    set_minimum(&mut scene, "4");
    assert_eq!(scene.epoch(), 1);

    scene.fence(1);
    set_minimum(&mut scene, "1");
    assert_eq!(scene.sets(), "nobody leads; eligible 1");
}

#[test]
fn an_update_from_another_epoch_or_from_a_follower_changes_nothing() {
    let mut scene = Scene::three();
    let early = scene.in_sync(&[2], &[]);
    scene.lag(3);
    scene.say(1, Update::Reopened);
    let (before, shrink) = (scene.cluster.image.clone(), scene.in_sync(&[2], &[]));
    for (epoch, node, update, expected) in [
        (0, 1, shrink.clone(), ErrorCode::FENCED_LEADER_EPOCH),
        (2, 1, shrink.clone(), ErrorCode::FENCED_LEADER_EPOCH),
        (0, 2, Update::Doubt(1), ErrorCode::FENCED_LEADER_EPOCH),
        (1, 1, early, ErrorCode::INVALID_UPDATE_VERSION),
        (1, 2, shrink, ErrorCode::NOT_LEADER_OR_FOLLOWER),
        (1, 2, Update::Reopened, ErrorCode::NOT_LEADER_OR_FOLLOWER),
        (1, 2, Update::Wiped(dir(21)), ErrorCode::INVALID_UPDATE_VERSION),
        (1, 4, Update::Doubt(1), ErrorCode::REPLICA_NOT_AVAILABLE),
    ] {
        assert_eq!(scene.try_in(epoch, node, update), expected);
    }
    assert_eq!(scene.cluster.image, before);
}

#[test]
fn a_follower_that_has_restarted_or_gone_since_it_caught_up_is_not_admitted() {
    let mut scene = Scene::three();
    scene.lag(3);
    let admission = scene.in_sync(&[], &[3]);
    scene.restart(3);
    scene.say(1, admission);
    scene.fence(3);
    scene.catch_up(3);
    scene.catch_up(4);
    scene.lag(1);
    assert_eq!(scene.sets(), "1 leads; isr 1 2");
}

#[test]
fn a_doubted_replica_stays_a_member_and_does_not_lead_until_it_has_caught_up() {
    let mut scene = Scene::three();
    scene.say(1, Update::Doubt(1));
    assert_eq!((&*scene.sets(), scene.epoch()), ("2 leads; isr 1? 2 3", 1));
    assert_eq!(scene.elect(Election::Preferred), ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE);
    scene.lag(3);
    assert_eq!(scene.sets(), "2 leads; isr 1? 2; eligible 3");
    scene.catch_up(1);
    assert_eq!(scene.elect(Election::Preferred), ErrorCode::NONE);
    assert_eq!((&*scene.sets(), scene.epoch()), ("1 leads; isr 1 2", 2));
}

#[test]
fn among_doubted_members_the_best_log_leads_once_all_have_reported() {
    let mut scene = Scene::three();
    (1..=3).for_each(|node| scene.say(node, Update::Doubt(1)));
    scene.report(1, (1, 900), false);
    scene.report(2, (2, 20), false);
    assert_eq!(scene.sets(), "nobody leads; isr 1? 2? 3?");
    scene.report(3, (2, 10), false);
    assert_eq!(scene.sets(), "2 leads; isr 1? 2 3?");
}

#[test]
fn a_doubted_member_waits_only_so_long_for_one_that_is_away() {
    let mut scene = Scene::three();
    scene.fence(3);
    scene.fence(2);
    scene.say(1, Update::Doubt(1));
    scene.report(1, (0, 10), false);
    assert_eq!(scene.sets(), "nobody leads; isr 1?; eligible 2");
    scene.report(1, (0, 10), true);
    assert_eq!(scene.sets(), "1 leads; isr 1; eligible 2");
}

#[test]
fn a_member_that_returns_undoubted_leads_before_a_doubted_one() {
    let mut scene = Scene::three();
    scene.fence(3);
    scene.fence(2);
    scene.say(1, Update::Doubt(1));
    scene.report(1, (0, 10), false);
    scene.restart(2);
    assert_eq!(scene.sets(), "2 leads; isr 1? 2");
}

#[test]
fn a_sole_replica_leads_at_once_whatever_it_may_have_lost() {
    for configs in [&[][..], &[PAGE_CACHE]] {
        let mut scene = Scene::on(&[1], configs);
        scene.say(1, Update::Doubt(1));
        assert_eq!((&*scene.sets(), scene.epoch()), ("1 leads; isr 1", 1));
    }
}

#[test]
fn after_unclean_stops_under_page_cache_every_last_member_is_waited_for() {
    let mut scene = Scene::on(&[1, 2, 3], &[PAGE_CACHE]);
    scene.say(3, Update::Doubt(1));
    assert_eq!(scene.sets(), "1 leads; isr 1 2");
    scene.say(2, Update::Doubt(1));
    scene.say(1, Update::Doubt(1));
    assert_eq!(scene.sets(), "nobody leads; last 1 2");
    scene.report(1, (0, 10), true);
    assert_eq!(scene.sets(), "nobody leads; last 1 2");
    scene.report(2, (0, 11), false);
    assert_eq!(scene.sets(), "2 leads; isr 2; last 1");
}

#[test]
fn a_wiped_replica_leaves_both_sets_and_is_filled_from_the_leader() {
    let mut scene = Scene::three();
    scene.wipe(1);
    assert_eq!((&*scene.sets(), scene.epoch()), ("2 leads; isr 2 3", 1));
    assert!(scene.replica(1).filling && scene.replica(1).dir.is_none());
    scene.catch_up(1);
    assert_eq!((&*scene.sets(), scene.replica(1).filling), ("2 leads; isr 1 2 3", false));
}

#[test]
fn nobody_leads_while_the_only_good_copy_is_away() {
    let mut scene = Scene::three();
    scene.lag(3);
    scene.fence(1);
    scene.wipe(2);
    scene.report(3, (0, 5), true);
    assert_eq!(scene.sets(), "nobody leads; eligible 1; last 2");
    assert_eq!(scene.elect(Election::Of(NodeId(3))), ErrorCode::ELIGIBLE_LEADERS_NOT_AVAILABLE);
    scene.restart(1);
    assert_eq!(scene.sets(), "1 leads; isr 1");
}

#[test]
fn a_wiped_replica_leads_only_on_an_operators_word_or_when_its_log_is_found() {
    for found in [false, true] {
        let mut scene = Scene::on(&[1], &[]);
        scene.wipe(1);
        scene.restart(1);
        scene.report(1, (0, 0), true);
        assert_eq!(scene.sets(), "nobody leads; last 1");
        match found {
            true => scene.say(1, Update::Found),
            false => assert_eq!(scene.elect(Election::Unclean(None)), ErrorCode::NONE),
        }
        assert_eq!((&*scene.sets(), scene.replica(1).dir.is_some()), ("1 leads; isr 1", found));
    }
}

#[test]
fn an_unclean_election_takes_the_best_log_that_is_online_and_forgets_the_other_members() {
    let mut scene = Scene::on(&[1, 2, 3], &[("min.insync.replicas", "1")]);
    assert_eq!(scene.elect(Election::Unclean(None)), ErrorCode::ELECTION_NOT_NEEDED);
    scene.lag(2);
    scene.lag(3);
    scene.fence(1);
    for away in [1, 4] {
        let refused = scene.elect(Election::Unclean(Some(NodeId(away))));
        assert_eq!(refused, ErrorCode::ELIGIBLE_LEADERS_NOT_AVAILABLE);
    }
    scene.report(2, (0, 5), true);
    scene.report(3, (0, 6), true);
    assert_eq!(scene.elect(Election::Unclean(None)), ErrorCode::NONE);
    scene.restart(1);
    assert_eq!((&*scene.sets(), scene.epoch()), ("3 leads; isr 3", 2));
}

#[test]
fn a_full_leader_hands_over_only_to_an_in_sync_replica_with_room() {
    let mut scene = Scene::three();
    scene.lag(3);
    scene.cluster.set_state(20, DirState::Full);
    scene.cluster.set_state(10, DirState::Full);
    assert_eq!((&*scene.sets(), scene.epoch()), ("1 leads; isr 1 2", 0));
    scene.catch_up(3);
    assert_eq!((&*scene.sets(), scene.epoch()), ("3 leads; isr 1 2 3", 1));
    assert_eq!(scene.elect(Election::Preferred), ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE);
    scene.cluster.set_state(10, DirState::Online);
    assert_eq!(scene.elect(Election::Preferred), ErrorCode::NONE);
    assert_eq!(scene.elect(Election::Preferred), ErrorCode::ELECTION_NOT_NEEDED);
}
