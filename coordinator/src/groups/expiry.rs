//! The end of offsets and groups: by age, with their topic, or on an operator's word.
//!
//! Invariant: an offset in a topic that a member subscribes to never expires by age, and nor does
//! one that a transaction has yet to decide.

use std::collections::BTreeSet;
use std::time::Duration;

use larch_protocol::ErrorCode;

use super::payload::CONSUMER;
use super::record::{Change, Committed, Head, Id, Place};
use super::store::Group;
use super::turn::Turn;
use super::{Catalog, Groups};
use crate::{Now, require};

impl Groups {
    /// Deletes a group that has no members, with its offsets.
    pub fn delete(&mut self, now: Now, id: &str) -> Result<(), ErrorCode> {
        self.turn(now, id, |turn| {
            require(turn.group().exists(), ErrorCode::GROUP_ID_NOT_FOUND)?;
            require(turn.group().is_empty(), ErrorCode::NON_EMPTY_GROUP)?;
            turn.drop_offsets(|_, _| true);
            turn.drop_head();
            Ok(())
        })
    }

    pub(super) fn sweep(&mut self, now: Now) {
        let ago = |span: Duration| {
            now.wall_ms.saturating_sub(i64::try_from(span.as_millis()).unwrap_or(i64::MAX))
        };
        let (catalog, settings) = (self.catalog.clone(), &self.settings);
        let (kept_from, last_sweep) =
            (ago(settings.offsets_retention), ago(settings.sweep_interval()));
        self.each_group(now, |turn| {
            let group = turn.group();
            let (in_use, emptied_ms) = (group.topics_in_use(&catalog), group.emptied_ms());
            let waiting = BTreeSet::from_iter(group.pending.keys().map(|(place, _)| place.clone()));
            turn.drop_offsets(|place, it| {
                let is_used = waiting.contains(place)
                    || in_use.as_ref().is_none_or(|topics| topics.contains(&*place.0));
                let last_used_ms = it.committed_ms.max(emptied_ms.unwrap_or(i64::MIN));
                // Its topic went while no coordinator was looking.
                catalog.name(it.topic).is_none()
                    || match it.expires_ms {
                        Some(at) => !is_used && at <= now.wall_ms,
                        None => !is_used && last_used_ms <= kept_from,
                    }
            });
            if turn.group().offsets.is_empty() && emptied_ms.is_some_and(|at| at <= last_sweep) {
                turn.drop_head();
            }
        });
    }

    /// A topic that is merely missing may be one that this broker has yet to hear of, so only those
    /// that were seen to go are acted on at once.
    pub(super) fn forget_deleted_topics(&mut self, now: Now, old: &Catalog) {
        let ids = old.topics().map(|(_, id, _)| id);
        let gone: BTreeSet<_> = ids.filter(|&id| self.catalog.name(id).is_none()).collect();
        if !gone.is_empty() {
            self.each_group(now, |turn| turn.drop_offsets(|_, it| gone.contains(&it.topic)));
        }
    }

    fn each_group(&mut self, now: Now, step: impl Fn(&mut Turn)) {
        let ids: Vec<Id> = self.store.groups().map(|(id, _)| id.clone()).collect();
        ids.iter().for_each(|id| self.turn(now, id, &step));
    }
}

impl Turn<'_> {
    fn drop_offsets(&mut self, is_over: impl Fn(&Place, &Committed) -> bool) {
        let over = self.group().offsets.iter().filter(|(place, it)| is_over(place, it));
        for place in over.map(|(place, _)| place.clone()).collect::<Vec<_>>() {
            self.write(Change::Offset(place, None));
        }
        let over = self.group().pending.iter().filter(|(key, it)| is_over(&key.0, &it.committed));
        for (place, producer) in over.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.write(Change::Pending(place, producer, None));
        }
    }

    fn drop_head(&mut self) {
        if self.group().head.is_some() {
            self.write(Change::Head(None));
        }
    }
}

impl Group {
    /// The topics that its members subscribe to, or `None` if there is no telling.
    pub(super) fn topics_in_use(&self, catalog: &Catalog) -> Option<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for member in self.classics.values() {
            self.classic_head().filter(|head| head.protocol_type == CONSUMER)?;
            topics.extend(member.offer.subscription()?.topics.iter().map(ToString::to_string));
        }
        topics.extend(self.consumers.values().flat_map(|member| &member.topics).cloned());
        let matched = self.consumer_head().into_iter().flat_map(|head| head.topics.keys());
        topics.extend(matched.filter_map(|&id| catalog.name(id)).map(|name| name.to_string()));
        Some(topics)
    }

    /// When its last member left, if it has had members and has none now.
    fn emptied_ms(&self) -> Option<i64> {
        match self.head.as_ref().filter(|_| self.is_empty())? {
            Head::Classic(head) => Some(head.emptied_ms),
            Head::Consumer(head) => Some(head.emptied_ms),
        }
    }
}
