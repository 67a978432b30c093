//! A group's offsets inside a transaction.

use larch_protocol::ErrorCode;
use larch_tests::Broker;
use larch_tests::raw::transactor::*;

use super::in_both_styles;
use crate::groups::support::Group;

on_both!(
    offsets_count_only_once_their_transaction_commits,
    the_later_of_two_commits_stands_whichever_transaction_ends_first,
    offsets_from_a_member_of_an_earlier_generation_are_refused,
);

fn offsets_count_only_once_their_transaction_commits(broker: &dyn Broker, prefix: &str) {
    in_both_styles(broker, prefix, |mut producer, name| {
        let offsets = || [false, true].map(|stable| offset_of(broker, name, name, stable));
        for (offset, commits, before, after) in [(5, true, -1, 5), (9, false, 5, 5)] {
            producer.commit_offset(broker, name, name, offset).unwrap();
            assert_eq!(offsets(), [Ok(before), Err(ErrorCode::UNSTABLE_OFFSET_COMMIT)]);
            producer.finish(broker, commits);
            assert_eq!(offsets(), [Ok(after); 2]);
        }
    });
}

fn the_later_of_two_commits_stands_whichever_transaction_ends_first(
    broker: &dyn Broker,
    prefix: &str,
) {
    in_both_styles(broker, prefix, |mut earlier, name| {
        let mut later = Transactor::start(broker, &format!("{name}-later"), earlier.style);
        earlier.commit_offset(broker, name, name, 1).unwrap();
        later.commit_offset(broker, name, name, 2).unwrap();
        later.finish(broker, true);
        earlier.finish(broker, true);
        assert_eq!(offset_of(broker, name, name, true), Ok(2));

        earlier.commit_offset(broker, name, name, 3).unwrap();
        assert_eq!(Group { broker, name }.commit(0, 4), ErrorCode::NONE);
        earlier.finish(broker, true);
        assert_eq!(offset_of(broker, name, name, true), Ok(4));
    });
}

fn offsets_from_a_member_of_an_earlier_generation_are_refused(broker: &dyn Broker, name: &str) {
    let member = Group::new(broker, name, 1).sole_classic(&[0]);
    let generation = member.heartbeat_request().generation_id;
    let producer = Transactor::start(broker, name, Style::New);
    let send = |member_id, generation| {
        let mut request = producer.commit_request(name, name, 1);
        (request.member_id, request.generation_id_or_member_epoch) = (member_id, generation);
        send_offsets(broker, &request, 5)
    };
    assert_eq!(send(member.id(), generation - 1), Err(ErrorCode::ILLEGAL_GENERATION));
    assert_eq!(send("stranger".into(), generation), Err(ErrorCode::UNKNOWN_MEMBER_ID));
    assert_eq!(offset_of(broker, name, name, true), Ok(-1));
    assert_eq!([send(member.id(), generation), send("".into(), -1)], [Ok(()); 2]);
}
