//! Known ways to break a transaction, each as a script. Broker `c` coordinates at first.

use crate::script::scenario;

#[test]
fn a_transaction_that_is_open_at_offset_zero_holds_readers_back_until_it_times_out() {
    scenario(
        "
        start a b c min=2 transactions
        init same-epoch  => ok
        write x          => ok
        produce a y      => offset 1
        stable b         => 0
        committed a      =>
        wait 5s
        stable b         => 3
        committed a      => y
    ",
    );
}

#[test]
fn a_batch_that_was_vouched_for_and_is_delayed_past_its_abort_is_refused() {
    scenario(
        "
        start a b c min=2 transactions
        init same-epoch  => ok
        hold a verdict
        write x          => pending
        wait 200ms
        count abort in the same epoch => 1
        resume a
        count batch refused after its transaction's marker => 2
        stable a         => 1
        begin            => ok
        write y          => ok
        commit           => ok
        committed b      => y
    ",
    );
}

#[test]
fn a_commit_that_is_repeated_within_the_next_transaction_does_not_end_it() {
    scenario(
        "
        start a b c min=2 transactions
        init new-epoch  => ok
        write x         => ok
        commit          => ok
        write y         => ok
        repeat commit   => PRODUCER_FENCED
        abort           => ok
        committed a     => x
    ",
    );
}

#[test]
fn a_new_coordinator_sends_the_marker_that_the_old_one_never_did() {
    scenario(
        "
        start a b c min=2 transactions
        init new-epoch  => ok
        write x         => ok
        hold c release
        commit          => pending
        crash c
        committed a     =>
        wait 2s
        count new coordinator with markers under way => 1
        committed a     => x
    ",
    );
}

#[test]
fn a_marker_that_arrives_within_the_next_transaction_does_not_end_it() {
    scenario(
        "
        start a b c min=2 transactions
        init same-epoch  => ok
        write x          => ok
        hold a marker
        commit           => ok
        elect b
        wait 300ms
        write y          => ok
        elect a
        resume a
        count marker repeated within a later transaction => 1
        abort            => ok
        committed a      => x
    ",
    );
}
