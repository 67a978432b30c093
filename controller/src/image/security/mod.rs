//! Users, ACLs and quotas.

mod acls;
mod quotas;

use std::collections::BTreeMap;
use std::net::IpAddr;

use larch_protocol::acl::{Acl, Operation, ResourceType};
use larch_protocol::sasl::{Credential, Scram};
use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

pub use quotas::{EntityName, QuotaEntity, QuotaKind, Rates};

/// What is kept of a user's password, for each mechanism that the user has.
pub type Credentials = Vec<(Scram, Credential)>;

/// Who may connect, what they may do, and how fast. A clone shares everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Security {
    /// None is without a credential.
    users: RedBlackTreeMapSync<String, Credentials>,
    acls: acls::Acls,
    /// None is without a rate.
    quotas: RedBlackTreeMapSync<QuotaEntity, Rates>,
}

impl Security {
    /// Whether any user exists.
    pub fn has_users(&self) -> bool {
        !self.users.is_empty()
    }

    /// Every user, by name.
    pub fn users(&self) -> impl ExactSizeIterator<Item = (&String, &Credentials)> {
        self.users.iter()
    }

    /// A user.
    pub fn user(&self, name: &str) -> Option<&Credentials> {
        self.users.get(name)
    }

    /// A user's credential for one mechanism.
    pub fn credential(&self, user: &str, scram: Scram) -> Option<&Credential> {
        self.user(user)?.iter().find(|(kind, _)| *kind == scram).map(|(_, it)| it)
    }

    /// Every ACL, by resource.
    pub fn acls(&self) -> impl Iterator<Item = &Acl> {
        self.acls.iter()
    }

    /// Whether an ACL allows this, and none denies it. Super users are the caller's concern.
    pub fn allows(
        &self,
        principal: &str,
        host: IpAddr,
        operation: Operation,
        resource_type: ResourceType,
        name: &str,
    ) -> bool {
        self.acls.allows(acls::Asked { principal, host, operation, resource_type }, name)
    }

    /// Whether [`allows`](Self::allows) holds for some name.
    pub fn allows_any(
        &self,
        principal: &str,
        host: IpAddr,
        operation: Operation,
        resource_type: ResourceType,
    ) -> bool {
        self.acls.allows_any(acls::Asked { principal, host, operation, resource_type })
    }

    /// Every entity that has a quota.
    pub fn quotas(&self) -> impl ExactSizeIterator<Item = (&QuotaEntity, &Rates)> {
        self.quotas.iter()
    }

    /// The bytes a second that a client may move, and the entity whose clients share that rate. A
    /// default gives each user or client id a rate of its own, so that entity names no default.
    pub fn quota(
        &self,
        user: &str,
        client_id: &str,
        kind: QuotaKind,
    ) -> Option<(QuotaEntity, f64)> {
        if self.quotas.is_empty() {
            return None;
        }
        QuotaEntity::by_precedence(user, client_id).find_map(|(set_for, shared_by)| {
            Some((shared_by, *self.quotas.get(&set_for)?.get(&kind)? as f64))
        })
    }

    pub(crate) fn acl_count(&self) -> usize {
        self.acls.count()
    }

    pub(crate) fn set_credential(&mut self, user: &str, scram: Scram, new: Option<Credential>) {
        let mut all = self.user(user).cloned().unwrap_or_default();
        all.retain(|(kind, _)| *kind != scram);
        all.extend(new.map(|credential| (scram, credential)));
        all.sort_by_key(|(kind, _)| *kind);
        match all.is_empty() {
            true => drop(self.users.remove_mut(user)),
            false => self.users.insert_mut(user.to_owned(), all),
        }
    }

    pub(crate) fn set_acl(&mut self, acl: &Acl, present: bool) {
        self.acls.set(acl, present);
    }

    pub(crate) fn set_quota(&mut self, entity: &QuotaEntity, kind: QuotaKind, rate: Option<u64>) {
        let mut rates: BTreeMap<_, _> = self.quotas.get(entity).cloned().unwrap_or_default();
        rates.remove(&kind);
        rates.extend(rate.map(|rate| (kind, rate)));
        match rates.is_empty() {
            true => drop(self.quotas.remove_mut(entity)),
            false => self.quotas.insert_mut(entity.clone(), rates),
        }
    }
}

/// All of it, without its indexes.
#[derive(Serialize, Deserialize)]
struct Stored {
    users: Vec<(String, Credentials)>,
    acls: Vec<Acl>,
    quotas: Vec<(QuotaEntity, Rates)>,
}

impl From<Security> for Stored {
    fn from(all: Security) -> Stored {
        Stored {
            users: all.users().map(|(name, it)| (name.clone(), it.clone())).collect(),
            acls: all.acls().cloned().collect(),
            quotas: all.quotas().map(|(entity, it)| (entity.clone(), it.clone())).collect(),
        }
    }
}

impl From<Stored> for Security {
    fn from(Stored { users, acls, quotas }: Stored) -> Security {
        let (users, quotas) = (users.into_iter().collect(), quotas.into_iter().collect());
        let mut all = Security { users, quotas, ..Security::default() };
        acls.iter().for_each(|acl| all.set_acl(acl, true));
        all
    }
}
