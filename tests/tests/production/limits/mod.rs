//! Careless and greedy clients.
