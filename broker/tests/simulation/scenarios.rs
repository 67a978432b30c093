//! Known ways to lose records or to stall, each as a script.

use crate::script::scenario;

#[test]
fn a_returning_leader_drops_records_that_never_committed() {
    scenario(
        "
        start a b c min=2
        produce a x         => offset 0
        isolate a
        produce a y acks=1  => offset 1
        elect b
        wait 500ms
        produce b z         => offset 1
        heal
        wait 1s
        log a               => x z
    ",
    );
}

#[test]
fn a_replica_that_missed_a_record_waits_for_one_that_has_it_whatever_a_power_cut_took() {
    scenario(
        "
        start a b c min=2 no-journal
        pause c
        wait 500ms
        produce a x  => offset 0
        power-cut b
        rot b
        pause a
        resume c
        restart b
        wait 5s
        count rot in committed records => 1
        leader       => none
        resume a
        wait 1s
        leader       => a
        log b        => x
        log c        => x
    ",
    );
}

#[test]
fn a_replica_that_lost_its_page_cache_does_not_lead_in_place_of_a_paused_one() {
    scenario(
        "
        start a b c min=2 page-cache
        pause c
        wait 500ms
        produce a x  => offset 0
        power-cut b
        pause a
        resume c
        restart b
        wait 15s
        leader       => none
        eligible     => a
        resume a
        wait 1s
        log b        => x
        log c        => x
    ",
    );
}

#[test]
fn a_follower_that_sleeps_through_two_elections_drops_its_uncommitted_tail() {
    scenario(
        "
        start a b c min=2
        produce a x         => offset 0
        cut a to b
        produce a y acks=1  => offset 1
        log c               => x y
        pause c
        elect b
        heal
        wait 1s
        produce b z         => offset 1
        elect a
        produce a w         => offset 2
        resume c
        wait 1s
        log c               => x z w
    ",
    );
}

#[test]
fn a_reply_from_a_file_that_is_cut_and_appended_to_never_carries_the_new_bytes() {
    scenario(
        "
        start a b c min=2
        produce a x         => offset 0
        hold a send
        produce a y acks=1  => offset 1
        hold c metadata
        elect b
        produce b z acks=1  => offset 1
        log a               => x z
        resume a
        count stale region  => 2
        log c               => x
        resume c
        log c               => x z
    ",
    );
}

#[test]
fn neither_a_wiped_replica_nor_one_that_was_away_leads_without_the_records() {
    scenario(
        "
        start a b c min=2
        crash c
        wait 500ms
        produce a x  => offset 0
        crash a
        crash b
        wipe b
        restart b
        restart c
        wait 15s
        leader       => none
        restart a
        wait 1s
        log b        => x
        log c        => x
    ",
    );
}

#[test]
fn five_batches_whose_replies_died_with_the_leader_are_stored_once_at_their_first_offsets() {
    scenario(
        "
        start a b c min=2
        hold a reply
        send v w x y z
        log b              => v w x y z
        outcome v          => pending
        crash a
        wait 2s
        outcome v w x y z  => offset 0, offset 1, offset 2, offset 3, offset 4
        count retry of a stored batch => 5
        log b              => v w x y z
    ",
    );
}

#[test]
fn a_new_leader_that_lags_does_not_claim_to_know_the_watermark() {
    scenario(
        "
        start a b c min=2
        hold b sync
        produce a x  => pending
        cut a to b
        resume b
        watermark a  => 1
        heal
        pause c
        elect b
        watermark b  => unknown
        resume c
        watermark b  => 1
    ",
    );
}

#[test]
fn a_follower_whose_disk_hangs_leaves_the_in_sync_set_while_its_heartbeat_goes_on() {
    scenario(
        "
        start a b c min=2
        hang b
        produce a x    => pending
        wait 500ms
        in-sync        => a c
        outcome x      => offset 0
        count fencing  => 0
    ",
    );
}

#[test]
fn a_leader_whose_disk_hangs_gives_way_once_its_directory_is_offline() {
    scenario(
        "
        start a b c min=2
        hang a
        send x
        wait 1s
        in-sync    => a b c
        offline a
        leader     => b
        wait 1s
        outcome x  => offset 0
    ",
    );
}

#[test]
fn a_follower_joins_under_steady_load() {
    scenario(
        "
        start a b
        crash b
        wait 400ms
        load a 500ms
        in-sync  => a
        restart b
        wait 200ms
        in-sync  => a b
    ",
    );
}

#[test]
fn a_doubted_replica_waits_ten_seconds_for_a_member_that_is_away() {
    scenario(
        "
        start a b min=2
        produce a x  => offset 0
        crash a
        wait 500ms
        crash b
        tear b
        restart b
        wait 9800ms
        doubted      => b
        leader       => none
        wait 500ms
        leader       => b
        log b        => x
    ",
    );
}

#[test]
fn a_follower_catches_up_with_a_leader_whose_log_starts_in_the_middle_of_a_batch() {
    scenario(
        "
        start a b c min=2
        crash c
        wait 500ms
        produce a wxy  => offset 0
        produce a z    => offset 3
        trim a 1
        restart c
        wait 100ms
        log c          => xy z
        power-cut c
        restart c
        elect c
        produce c v    => offset 4
        log c          => xy z v
    ",
    );
}

#[test]
fn an_empty_epoch_newer_than_the_leaders_next_batch_is_gone_before_a_crash() {
    scenario(
        "
        start a b c min=2
        produce a x         => offset 0
        cut a to b
        produce a y acks=1  => offset 1
        hold a metadata
        hold c metadata
        elect b
        save-epochs b
        elect c
        resume a
        resume c
        log b               => x y
        watermark c         => 2
        pause c
        power-cut b
        restart b
        log b               => x y
        doubted             => none
    ",
    );
}

#[test]
fn a_stranded_leader_sends_its_producers_elsewhere() {
    scenario(
        "
        start a b c min=2
        isolate a
        produce a x         => pending
        wait 500ms
        outcome x           => pending
        wait 500ms
        outcome x           => NotLeader
        produce a y acks=1  => NotLeader
        produce b z         => offset 0
        heal
        wait 1s
        log a               => z
    ",
    );
}

#[test]
fn a_replica_that_moves_during_a_truncation_leads_again_and_after_a_restart() {
    scenario(
        "
        start a b
        produce a x             => offset 0
        cut a to b
        produce a y acks=1      => offset 1
        heal
        hold a truncation
        elect b
        produce b z acks=1      => offset 1
        move a
        count move handed over  => 1
        log a                   => x y
        resume a
        wait 100ms
        elect a
        wait 1s
        produce a w             => offset 2
        stop a
        restart a
        log a                   => x z w
    ",
    );
}

#[test]
fn a_replica_whose_tail_rotted_never_gives_its_next_batches_the_old_epoch() {
    scenario(
        "
        start a b c min=2 no-journal
        cut a to c
        produce a x  => pending
        save-epochs b
        crash b
        rot b
        elect c
        pause a
        restart b
        wait 400ms
        produce c y  => offset 0
        power-cut b
        restart b
        log b        => y
        count truncation => 0
    ",
    );
}

#[test]
fn a_rebuild_keeps_the_old_copy_until_that_has_given_what_the_leader_lost() {
    scenario(
        "
        start a b min=2 rebuilds
        produce a x  => offset 0
        produce a y  => offset 1
        checkpoint a
        offline b
        rot a 0
        wait 2s
        in-sync      => a b
        damaged      => a b
        rebuilding   => b
        produce a z  => offset 2
        online b
        wait 2s
        damaged      => none
        rebuilding   => none
    ",
    );
}

#[test]
fn a_half_made_copy_never_leads_with_the_right_of_the_old_one() {
    scenario(
        "
        start a b min=2 rebuilds
        produce a x  => offset 0
        hold b copy
        offline b
        wait 500ms
        rebuilding   => b
        crash a
        wait 15s
        leader       => none
        online b
        resume b
        leader       => b
        log b        => x
    ",
    );
}
