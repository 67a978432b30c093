//! Which topics a group's names and patterns stand for, and the epochs that follow from that.

use std::collections::{BTreeMap, BTreeSet};

use larch_protocol::TopicId;

use crate::Pattern;
use crate::groups::record::{Consumer, Head};
use crate::groups::turn::Turn;
use crate::groups::{Caller, Catalog};

/// The topics that each of a group's patterns matched in one catalog.
pub(in crate::groups) struct Matches {
    catalog_version: u64,
    by_pattern: BTreeMap<String, Vec<TopicId>>,
}

fn matching(pattern: &str, catalog: &Catalog) -> Vec<TopicId> {
    let Ok(pattern) = Pattern::new(pattern) else { return Vec::new() };
    let topics = catalog.topics().filter(|(name, ..)| pattern.matches(name));
    topics.map(|(_, id, _)| id).collect()
}

impl Turn<'_> {
    /// Starts a new epoch, since members or their subscriptions have changed.
    pub(in crate::groups) fn next_epoch(&mut self) {
        let topics = self.subscribed_topics();
        self.begin_epoch(topics);
    }

    /// Starts a new epoch if the subscribed topics have changed.
    pub(super) fn follow_topics(&mut self) {
        if self.current_matches().is_none() {
            let topics = self.subscribed_topics();
            if self.group().consumer_head().is_none_or(|head| head.topics != topics) {
                self.begin_epoch(topics);
            }
        }
    }

    fn begin_epoch(&mut self, topics: BTreeMap<TopicId, u32>) {
        let mut head = self.consumer_head();
        (head.epoch, head.topics) = (head.epoch.saturating_add(1), topics);
        if self.group().is_empty() {
            (head.assignment_epoch, head.emptied_ms) = (head.epoch, self.now.wall_ms);
        }
        self.put_head(Head::Consumer(head));
    }

    fn subscribed_topics(&mut self) -> BTreeMap<TopicId, u32> {
        let ids: BTreeSet<_> = self.subscriptions().into_iter().flatten().collect();
        let catalog = &self.all.catalog;
        ids.into_iter().filter_map(|id| catalog.topic(catalog.name(id)?)).collect()
    }

    fn current_matches(&mut self) -> Option<&mut Matches> {
        self.live.matches.as_mut().filter(|it| it.catalog_version == self.all.catalog_version)
    }

    /// The topics that a member's pattern matches, and its caller may not describe.
    pub(super) fn hidden(&self, member: &Consumer, caller: &Caller) -> BTreeSet<TopicId> {
        let (Some(pattern), Some(may_describe)) = (&member.pattern, &caller.may_describe) else {
            return BTreeSet::new();
        };
        let catalog = &self.all.catalog;
        let current =
            self.live.matches.iter().find(|it| it.catalog_version == self.all.catalog_version);
        let known = current.and_then(|it| it.by_pattern.get(pattern)).cloned();
        let matched = known.unwrap_or_else(|| matching(pattern, catalog)).into_iter();
        matched.filter(|&id| catalog.name(id).is_some_and(|name| !may_describe(name))).collect()
    }

    /// Each member's topics, in the members' order.
    pub(super) fn subscriptions(&mut self) -> Vec<BTreeSet<TopicId>> {
        let known = self.current_matches().map(|it| std::mem::take(&mut it.by_pattern));
        let (mut known, mut by_pattern) = (known.unwrap_or_default(), BTreeMap::new());
        let catalog = &self.all.catalog;
        let each = self.group().consumers.values().map(|member| {
            let named = member.topics.iter().filter_map(|name| catalog.topic(name));
            let mut topics: BTreeSet<_> = named.map(|(id, _)| id).collect();
            if let Some(pattern) = &member.pattern {
                let find = || known.remove(pattern).unwrap_or_else(|| matching(pattern, catalog));
                let matched = by_pattern.entry(pattern.clone()).or_insert_with(find).iter();
                topics.extend(matched.filter(|id| !member.hidden.contains(id)));
            }
            topics
        });
        let each = each.collect();
        self.live.matches = Some(Matches { catalog_version: self.all.catalog_version, by_pattern });
        each
    }
}
