//! Changing users, ACLs and quotas. What is logged has been checked, and names no filter.

use std::collections::BTreeSet;
use std::net::IpAddr;

use larch_protocol::acl::{Acl, AclFilter, CLUSTER_NAME, Pattern, ResourceType, WILDCARD};
use larch_protocol::sasl::{Credential, Scram};
use serde::{Deserialize, Serialize};

use super::{Command, Each, Plan, Proposal};
use crate::error::require;
use crate::{Credentials, EntityName, Image, QuotaEntity, QuotaKind, Rejection, Security};

/// The most users in a cluster.
pub const USERS_MAX: usize = 10_000;
/// The most ACLs in a cluster.
pub const ACLS_MAX: usize = 50_000;
/// The most entities with a quota in a cluster.
pub const QUOTAS_MAX: usize = 10_000;
/// The longest name, principal or salt in any of those.
pub const NAME_BYTES_MAX: usize = 512;

/// Sets and drops credentials. Each user's changes are made together or not at all, and a user
/// goes with the last credential.
#[derive(Clone, Debug)]
pub struct AlterUsers {
    /// Each user's name and changes.
    pub users: Vec<(String, Vec<CredentialChange>)>,
}

/// A mechanism's new credential, or `None` to drop it.
pub type CredentialChange = (Scram, Option<Credential>);

/// Adds ACLs. One that exists is no error.
#[derive(Clone, Debug)]
pub struct CreateAcls {
    /// The ACLs.
    pub acls: Vec<Acl>,
}

/// Removes ACLs, and gives each under the first filter that selects it.
#[derive(Clone, Debug)]
pub struct DeleteAcls {
    /// The filters.
    pub filters: Vec<AclFilter>,
}

/// Sets and drops quotas. Each entity's changes are made together or not at all.
#[derive(Clone, Debug)]
pub struct AlterQuotas {
    /// Each entity and its changes.
    pub entities: Vec<(QuotaEntity, Vec<RateChange>)>,
}

/// A new rate in bytes a second, or `None` to drop it.
pub type RateChange = (QuotaKind, Option<u64>);

impl Proposal for AlterUsers {
    type Output = Each;
    const READS_IMAGE: bool = true;

    fn plan(self, image: &Image) -> Plan<Each> {
        plan_each(image, self.users, |before, (user, edits)| {
            check_user_name(&user)?;
            let room = before.user(&user).is_some() || before.users().len() < USERS_MAX;
            require!(room, POLICY_VIOLATION, "a cluster has at most {USERS_MAX} users");
            let mut changes = Vec::new();
            for (at, (scram, new)) in edits.iter().cloned().enumerate() {
                let once = edits[..at].iter().all(|(earlier, _)| *earlier != scram);
                require!(once, DUPLICATE_RESOURCE, "the request changes a credential twice");
                let exists = before.credential(&user, scram).is_some();
                require!(
                    exists || new.is_some(),
                    RESOURCE_NOT_FOUND,
                    "there is no such credential"
                );
                new.iter().try_for_each(check_credential)?;
                changes.push(Change::Credential(user.clone(), scram, new));
            }
            Ok((changes, ()))
        })
    }
}

/// Refuses a name that no user can have.
pub fn check_user_name(name: &str) -> Result<(), Rejection> {
    require!(
        (1..=NAME_BYTES_MAX).contains(&name.len()) && !name.contains(char::is_control),
        UNACCEPTABLE_CREDENTIAL,
        "a user's name has 1 to {NAME_BYTES_MAX} bytes, and no control character"
    );
    Ok(())
}

fn check_credential(credential: &Credential) -> Result<(), Rejection> {
    require!(
        Credential::ITERATIONS.contains(&credential.iterations),
        UNACCEPTABLE_CREDENTIAL,
        "iterations must be from {} to {}",
        Credential::ITERATIONS.start(),
        Credential::ITERATIONS.end()
    );
    let salted = (1..=NAME_BYTES_MAX).contains(&credential.salt.len());
    require!(salted, UNACCEPTABLE_CREDENTIAL, "a salt has 1 to {NAME_BYTES_MAX} bytes");
    Ok(())
}

impl Proposal for CreateAcls {
    type Output = Each;
    const READS_IMAGE: bool = true;

    fn plan(self, image: &Image) -> Plan<Each> {
        plan_each(image, self.acls, |before, acl| {
            check_acl(&acl)?;
            let room = before.acl_count() < ACLS_MAX;
            require!(room, POLICY_VIOLATION, "a cluster has at most {ACLS_MAX} ACLs");
            Ok((vec![Change::Acl(acl, true)], ()))
        })
    }
}

/// An ACL that could never match is refused: as a denial, it would protect nothing.
fn check_acl(acl: &Acl) -> Result<(), Rejection> {
    require!(
        (1..=NAME_BYTES_MAX).contains(&acl.name.len()),
        INVALID_REQUEST,
        "a resource's name has 1 to {NAME_BYTES_MAX} bytes"
    );
    require!(
        acl.resource_type != ResourceType::Cluster || acl.covers(CLUSTER_NAME),
        INVALID_REQUEST,
        "the cluster's name in an ACL is {CLUSTER_NAME}"
    );
    require!(
        (acl.pattern, acl.name.as_str()) != (Pattern::Prefixed, WILDCARD),
        INVALID_REQUEST,
        "{WILDCARD} stands for all names only in a literal pattern"
    );
    let user = acl.principal.strip_prefix("User:").unwrap_or_default();
    require!(
        (1..=NAME_BYTES_MAX).contains(&user.len()),
        INVALID_REQUEST,
        "a principal is User: and a name of 1 to {NAME_BYTES_MAX} bytes, or User:*"
    );
    require!(
        acl.host == WILDCARD || acl.host.parse::<IpAddr>().is_ok(),
        INVALID_REQUEST,
        "a host is an IP address, or {WILDCARD}"
    );
    Ok(())
}

impl Proposal for DeleteAcls {
    type Output = Each<Vec<Acl>>;
    const READS_IMAGE: bool = true;

    fn plan(self, image: &Image) -> Plan<Self::Output> {
        plan_each(image, self.filters, |before, filter| {
            let gone = Vec::from_iter(before.acls().filter(|acl| filter.matches(acl)).cloned());
            Ok((gone.iter().map(|acl| Change::Acl(acl.clone(), false)).collect(), gone))
        })
    }
}

impl Proposal for AlterQuotas {
    type Output = Each;
    const READS_IMAGE: bool = true;

    fn plan(self, image: &Image) -> Plan<Each> {
        plan_each(image, self.entities, |before, (entity, rates)| {
            let names = || entity.user.iter().chain(&entity.client_id);
            require!(names().count() > 0, INVALID_REQUEST, "a quota needs a user or a client id");
            require!(
                !names().any(|it| matches!(it, EntityName::Named(it) if it.len() > NAME_BYTES_MAX)),
                INVALID_REQUEST,
                "a name in a quota has at most {NAME_BYTES_MAX} bytes"
            );
            let kinds = BTreeSet::from_iter(rates.iter().map(|(kind, _)| kind));
            require!(kinds.len() == rates.len(), INVALID_REQUEST, "the request sets a quota twice");
            let room = before.quotas().len() < QUOTAS_MAX
                || before.quotas().any(|(other, _)| *other == entity);
            require!(
                room,
                POLICY_VIOLATION,
                "a cluster has quotas for at most {QUOTAS_MAX} entities"
            );
            let change = |(kind, rate)| Change::Quota(entity.clone(), kind, rate);
            Ok((rates.into_iter().map(change).collect(), ()))
        })
    }
}

/// Plans a batch item by item, each against what the earlier ones leave.
fn plan_each<I, T: Send + 'static>(
    image: &Image,
    items: Vec<I>,
    plan: impl Fn(&Security, I) -> Result<(Vec<Change>, T), Rejection>,
) -> Plan<Each<T>> {
    let (mut security, mut all) = (image.security.clone(), Vec::new());
    let results = Each::from_iter(items.into_iter().map(|item| {
        let (changes, output) = plan(&security, item)?;
        changes.iter().for_each(|change| change.apply(&mut security));
        all.extend(changes);
        Ok(output)
    }));
    let command = (!all.is_empty()).then_some(Command::ChangeSecurity(ChangeSecurity(all)));
    Plan { command, answer: Box::new(|_| results) }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ChangeSecurity(pub Vec<Change>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Change {
    Credential(String, Scram, Option<Credential>),
    /// With whether it is there afterwards.
    Acl(Acl, bool),
    Quota(QuotaEntity, QuotaKind, Option<u64>),
}

impl ChangeSecurity {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        self.0.iter().for_each(|change| change.apply(&mut image.security));
        Ok(())
    }
}

impl Change {
    fn apply(&self, security: &mut Security) {
        match self {
            Change::Credential(user, scram, new) => {
                security.set_credential(user, *scram, new.clone())
            }
            Change::Acl(acl, present) => security.set_acl(acl, *present),
            Change::Quota(entity, kind, rate) => security.set_quota(entity, *kind, *rate),
        }
    }
}

/// Makes a cluster's first user. It changes nothing if there is a user already.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BootstrapUser {
    /// The user's name.
    pub name: String,
    /// One for each mechanism.
    pub credentials: Credentials,
}

impl BootstrapUser {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        if !image.security.has_users() {
            for (scram, credential) in &self.credentials {
                image.security.set_credential(&self.name, *scram, Some(credential.clone()));
            }
        }
        Ok(())
    }
}
