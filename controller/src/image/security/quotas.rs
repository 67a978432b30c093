//! Whom a quota is for, and what it limits.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// An entity's quotas, in bytes a second on each broker.
pub type Rates = BTreeMap<QuotaKind, u64>;

/// What a quota limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum QuotaKind {
    Produce,
    Fetch,
}

impl QuotaKind {
    /// Every one.
    pub const ALL: [QuotaKind; 2] = [QuotaKind::Produce, QuotaKind::Fetch];

    /// Kafka's name for it.
    pub fn name(self) -> &'static str {
        match self {
            QuotaKind::Produce => "producer_byte_rate",
            QuotaKind::Fetch => "consumer_byte_rate",
        }
    }
}

/// A user, a client id, or one of each.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct QuotaEntity {
    pub user: Option<EntityName>,
    pub client_id: Option<EntityName>,
}

/// One half of a [`QuotaEntity`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum EntityName {
    /// Each one that has no quota of its own.
    Default,
    /// This one.
    Named(Arc<str>),
}

impl QuotaEntity {
    /// The entities whose quota a client may have, in Kafka's order, each with the entity that it
    /// stands for here.
    pub(super) fn by_precedence(
        user: &str,
        client_id: &str,
    ) -> impl Iterator<Item = (QuotaEntity, QuotaEntity)> {
        let choices = |name: &str| {
            let own = Some(EntityName::Named(name.into()));
            [(own.clone(), own.clone()), (Some(EntityName::Default), own), (None, None)]
        };
        let (users, client_ids) = (choices(user), choices(client_id));
        users.into_iter().flat_map(move |(user, own_user)| {
            client_ids.clone().map(|(client_id, own_client_id)| {
                let shared_by = QuotaEntity { user: own_user.clone(), client_id: own_client_id };
                (QuotaEntity { user: user.clone(), client_id }, shared_by)
            })
        })
    }
}

impl fmt::Display for QuotaEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let halves = [("user", &self.user), ("client id", &self.client_id)];
        let halves = halves.into_iter().filter_map(|(kind, name)| {
            Some(match name.as_ref()? {
                EntityName::Default => format!("each {kind}"),
                EntityName::Named(name) => format!("{kind} {name:?}"),
            })
        });
        f.write_str(&Vec::from_iter(halves).join(" with "))
    }
}
