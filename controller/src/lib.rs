//! Larch's cluster metadata, as a state machine on Raft.
