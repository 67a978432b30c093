//! Committing, fetching and deleting offsets.

use std::collections::{BTreeMap, BTreeSet};

use larch_protocol::wire::offset_commit_request::OffsetCommitRequestPartition;
use larch_protocol::wire::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use larch_protocol::wire::offset_fetch_request::OffsetFetchRequestGroup;
use larch_protocol::wire::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartitions, OffsetFetchResponseTopics,
};
use larch_protocol::wire::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
};
use larch_protocol::{ErrorCode, PartitionId, PartitionIndex, message};

use super::record::{Committed, Consumer, Phase, Place};
use super::refusal::commit_response;
use super::store::weigh;
use super::turn::{Turn, check_name};
use super::{COMMIT_METADATA_BYTES_MAX, Caller, Groups, ID_BYTES_MAX, Refusable, Within};
use crate::{Now, require};

/// From here on a commit can carry a member epoch, and hear that its group does not exist.
const COMMIT_WITH_EPOCH: i16 = 9;

impl Groups {
    /// Answers an OffsetCommit.
    pub fn commit(
        &mut self,
        now: Now,
        caller: &Caller,
        request: &OffsetCommitRequest,
    ) -> OffsetCommitResponse {
        self.commit_within(now, caller.version, request, None)
    }

    /// As [`Groups::commit`]. The offsets of a transaction wait for [`Groups::settle`].
    pub fn commit_within(
        &mut self,
        now: Now,
        version: i16,
        request: &OffsetCommitRequest,
        within: Option<Within>,
    ) -> OffsetCommitResponse {
        let catalog = self.catalog.clone();
        let fits = |it: &OffsetCommitRequestPartition| {
            it.committed_metadata.as_ref().is_none_or(|it| it.len() <= COMMIT_METADATA_BYTES_MAX)
        };
        let expires_ms = Some(request.retention_time_ms).filter(|&it| it != -1);
        let mut offsets = BTreeMap::new();
        for topic in &request.topics {
            for it in topic.partitions.iter().filter(|it| fits(it)) {
                let Some(id) = catalog.partition(&topic.name, it.partition_index) else { continue };
                let committed = Committed {
                    topic: id.topic,
                    offset: it.committed_offset,
                    leader_epoch: it.committed_leader_epoch,
                    metadata: it.committed_metadata.as_deref().unwrap_or_default().to_owned(),
                    committed_ms: now.wall_ms,
                    expires_ms: expires_ms.map(|ms| now.wall_ms.saturating_add(ms)),
                };
                offsets
                    .extend(catalog.name(id.topic).map(|it| ((it.clone(), id.index), committed)));
            }
        }
        let outcome = self.turn(now, &request.group_id, |turn| {
            require(turn.id.len() <= ID_BYTES_MAX, ErrorCode::INVALID_GROUP_ID)?;
            match within {
                Some(within) => turn.check_transactional_committer(request, &offsets, within)?,
                None => turn.check_committer(request, version, &offsets)?,
            }
            turn.commit(offsets, within)
        });
        commit_response(request, |topic, it| match outcome {
            _ if catalog.partition(topic, it.partition_index).is_none() => {
                ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            }
            Err(code) => code,
            Ok(()) if fits(it) => ErrorCode::NONE,
            Ok(()) => ErrorCode::OFFSET_METADATA_TOO_LARGE,
        })
    }

    /// Answers for one group of an OffsetFetch. What is asked for twice is answered once.
    /// If it wants `stable` ones, an offset that a transaction may yet change is refused (KIP-447).
    pub fn fetch_offsets(
        &self,
        request: &OffsetFetchRequestGroup,
        stable: bool,
    ) -> OffsetFetchResponseGroup {
        let (group, group_id) = (self.store.group(&request.group_id), request.group_id.clone());
        let is_from_member = request.member_id.is_some() || request.member_epoch >= 0;
        if is_from_member && group.consumer_head().is_some() {
            let member = request.member_id.as_deref().and_then(|id| group.consumers.get(id));
            let refusal = match member {
                Some(member) => member.check_epoch(request.member_epoch).err(),
                None => Some(ErrorCode::UNKNOWN_MEMBER_ID),
            };
            if let Some(code) = refusal {
                return message!(OffsetFetchResponseGroup { group_id, error_code: code.0 });
            }
        }

        // An offset in an earlier topic of the same name would make a consumer skip records.
        let applies = |topic: &str, committed: &Committed| {
            self.catalog.topic(topic).is_none_or(|(id, _)| id == committed.topic)
        };
        let mut wanted = BTreeMap::<&str, BTreeSet<i32>>::new();
        for topic in request.topics.iter().flatten() {
            wanted.entry(&topic.name).or_default().extend(&topic.partition_indexes);
        }
        if request.topics.is_none() {
            let waiting = group.pending.iter().filter(|_| stable);
            let all = waiting.map(|((at, _), it)| (at, &it.committed)).chain(&group.offsets);
            for ((topic, index), _) in all.filter(|(at, it)| applies(&at.0, it)) {
                wanted.entry(topic).or_default().insert(index.to_wire());
            }
        }
        let topics = wanted.into_iter().map(|(name, indexes)| {
            let key = std::sync::Arc::<str>::from(name);
            let partitions = indexes.into_iter().map(|partition_index| {
                let place = PartitionIndex::from_wire(partition_index).map(|it| (key.clone(), it));
                let waits = stable && place.iter().any(|it| group.pending_at(it).next().is_some());
                let found = place.and_then(|it| group.offsets.get(&it));
                let found = found.filter(|it| applies(name, it) && !waits);
                let code = if waits { ErrorCode::UNSTABLE_OFFSET_COMMIT } else { ErrorCode::NONE };
                message!(OffsetFetchResponsePartitions {
                    partition_index,
                    error_code: code.0,
                    committed_offset: found.map_or(-1, |it| it.offset),
                    committed_leader_epoch: found.map_or(-1, |it| it.leader_epoch),
                    metadata: Some(found.map_or("", |it| &it.metadata).into()),
                })
            });
            message!(OffsetFetchResponseTopics {
                name: name.into(),
                partitions: partitions.collect()
            })
        });
        message!(OffsetFetchResponseGroup { group_id, topics: topics.collect() })
    }

    /// Answers an OffsetDelete.
    pub fn delete_offsets(
        &mut self,
        now: Now,
        _: &Caller,
        request: &OffsetDeleteRequest,
    ) -> OffsetDeleteResponse {
        let outcome = self.turn(now, &request.group_id, |turn| turn.delete_offsets(request));
        outcome.unwrap_or_else(|code| request.refusal(code))
    }
}

impl Consumer {
    fn check_epoch(&self, epoch: i32) -> Result<(), ErrorCode> {
        let stale = match self.offer {
            Some(_) => ErrorCode::ILLEGAL_GENERATION,
            None => ErrorCode::STALE_MEMBER_EPOCH,
        };
        require(epoch == self.epoch, stale)
    }

    /// Whether it has owned a partition without a break since `epoch`. Then a commit that was
    /// overtaken by a heartbeat cannot undo another member's (KIP-1251).
    fn has_owned_since(&self, partition: &PartitionId, epoch: i32) -> bool {
        let got = self.assigned.get(partition).or(self.revoking.get(partition));
        got.is_some_and(|&got| (got..=self.epoch).contains(&epoch))
    }
}

impl Turn<'_> {
    fn check_committer(
        &mut self,
        request: &OffsetCommitRequest,
        version: i16,
        offsets: &BTreeMap<Place, Committed>,
    ) -> Result<(), ErrorCode> {
        let (group, epoch) = (self.group(), request.generation_id_or_member_epoch);
        // An operator, or a consumer that chooses its own partitions.
        if epoch < 0 && group.is_empty() {
            return Ok(());
        }
        let unknown = match version {
            COMMIT_WITH_EPOCH.. => ErrorCode::GROUP_ID_NOT_FOUND,
            _ => ErrorCode::ILLEGAL_GENERATION,
        };
        require(group.exists(), unknown)?;
        if group.consumer_head().is_some() {
            let member = group.consumers.get(&*request.member_id);
            let member = member.ok_or(ErrorCode::UNKNOWN_MEMBER_ID)?;
            let can_say_its_epoch = member.offer.is_some() || version >= COMMIT_WITH_EPOCH;
            require(can_say_its_epoch, ErrorCode::UNSUPPORTED_VERSION)?;
            let mut partitions =
                offsets.iter().map(|(&(_, index), it)| PartitionId { topic: it.topic, index });
            return member.check_epoch(epoch).or_else(|stale| {
                require(partitions.all(|it| member.has_owned_since(&it, epoch)), stale)
            });
        }
        let id = self.identify(&request.member_id, request.group_instance_id.as_deref())?;
        require(epoch == group.epoch(), ErrorCode::ILLEGAL_GENERATION)?;
        require(group.phase() != Phase::Completing, ErrorCode::REBALANCE_IN_PROGRESS)?;
        self.renew_session(&id);
        Ok(())
    }

    /// A producer need not say which member it speaks for, and knows fewer errors than a consumer.
    fn check_transactional_committer(
        &mut self,
        request: &OffsetCommitRequest,
        offsets: &BTreeMap<Place, Committed>,
        within: Within,
    ) -> Result<(), ErrorCode> {
        self.check_still_open(within)?;
        let names_no_member = request.generation_id_or_member_epoch < 0
            && request.member_id.is_empty()
            && request.group_instance_id.is_none();
        match self.check_committer(request, COMMIT_WITH_EPOCH, offsets) {
            _ if names_no_member => Ok(()),
            // It has joined this generation, and a new owner will wait for these offsets.
            Err(ErrorCode::REBALANCE_IN_PROGRESS) => Ok(()),
            Err(ErrorCode::GROUP_ID_NOT_FOUND | ErrorCode::STALE_MEMBER_EPOCH) => {
                Err(ErrorCode::ILLEGAL_GENERATION)
            }
            verdict => verdict,
        }
    }

    fn commit(
        &mut self,
        offsets: BTreeMap<Place, Committed>,
        within: Option<Within>,
    ) -> Result<(), ErrorCode> {
        let (mut count, mut growth) = (0, 0);
        for (place, committed) in &offsets {
            // A larger number must not stop a group that is there from going on. Nor must its
            // transactions, so one offset may wait beside each that it has.
            let waits_beside_another = within.is_some_and(|within| {
                self.group().pending_at(place).any(|(owner, _)| owner != within.producer)
            });
            growth += match self.group().offsets.get(place) {
                Some(_) if waits_beside_another => weigh(&self.id, place, &Some(committed)),
                Some(old) => committed.metadata.len().saturating_sub(old.metadata.len()),
                None => {
                    count += 1;
                    weigh(&self.id, place, &Some(committed))
                }
            };
        }
        let room = self.all.settings.offsets_max.saturating_sub(self.all.store.offset_count());
        require(count <= room && self.has_room(growth), ErrorCode::INVALID_COMMIT_OFFSET_SIZE)?;
        for (place, committed) in offsets {
            match within {
                Some(within) => self.put_pending(place, committed, within),
                None => self.put_offset(place, Some(committed), u64::MAX),
            }
        }
        Ok(())
    }

    fn delete_offsets(
        &mut self,
        request: &OffsetDeleteRequest,
    ) -> Result<OffsetDeleteResponse, ErrorCode> {
        check_name(&self.id)?;
        require(self.group().exists(), ErrorCode::GROUP_ID_NOT_FOUND)?;
        let catalog = self.all.catalog.clone();
        let in_use = self.group().topics_in_use(&catalog).ok_or(ErrorCode::NON_EMPTY_GROUP)?;
        let mut delete = |topic: &str, index| {
            let id =
                catalog.partition(topic, index).ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
            require(!in_use.contains(topic), ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC)?;
            self.put_offset((topic.into(), id.index), None, u64::MAX);
            Ok(())
        };
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|it| {
                let code = delete(&topic.name, it.partition_index).err().unwrap_or(ErrorCode::NONE);
                let (partition_index, error_code) = (it.partition_index, code.0);
                message!(OffsetDeleteResponsePartition { partition_index, error_code })
            });
            let (name, partitions) = (topic.name.clone(), partitions.collect());
            message!(OffsetDeleteResponseTopic { name, partitions })
        });
        Ok(message!(OffsetDeleteResponse { topics: topics.collect() }))
    }
}
