//! The store, as openraft's log.

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;

use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};

use super::Types;
use super::convert::raft_entry;
use crate::store::Store;
use crate::store::format::Change;

impl RaftLogReader<Types> for Store {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        // Only the start is looked up, since a map panics on a range that runs backwards.
        let from = (range.start_bound().cloned(), std::ops::Bound::Unbounded);
        let log = self.log();
        let entries = log.entries.range(from).take_while(|(index, _)| range.contains(index));
        entries.map(|(_, entry)| raft_entry(entry)).collect()
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.log().vote.map(Into::into))
    }
}

impl RaftLogStorage<Types> for Store {
    type LogReader = Store;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let log = self.log();
        Ok(LogState {
            last_purged_log_id: log.purged.map(Into::into),
            last_log_id: log.last().map(Into::into),
        })
    }

    async fn get_log_reader(&mut self) -> Store {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.write(Change::Vote((*vote).into())).await
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
        I::IntoIter: Send,
    {
        let change = Change::Append(entries.into_iter().map(Into::into).collect());
        self.submit(change, Box::new(|result| flushed.io_completed(result)))
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.write(Change::Truncate(last.map_or(0, |last| last.index + 1))).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.write(Change::Purge(last.into())).await
    }
}
