//! ACLs by resource, and what they decide. A decision reads only the ACLs that cover its name.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Bound::{Included, Unbounded};

use larch_protocol::acl::{ANY_USER, Acl, Operation, Pattern, Permission, ResourceType, WILDCARD};
use rpds::RedBlackTreeMapSync;

/// No set is empty.
type ByName = RedBlackTreeMapSync<String, BTreeSet<Acl>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Acls {
    /// No table is empty.
    tables: BTreeMap<(ResourceType, Pattern), ByName>,
    count: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Asked<'a> {
    pub principal: &'a str,
    pub host: IpAddr,
    pub operation: Operation,
    pub resource_type: ResourceType,
}

impl Acls {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        self.tables.values().flat_map(|table| table.values().flatten())
    }

    pub fn set(&mut self, acl: &Acl, present: bool) {
        let kind = (acl.resource_type, acl.pattern);
        let table = self.tables.entry(kind).or_default();
        if !table.contains_key(&acl.name) {
            table.insert_mut(acl.name.clone(), BTreeSet::new());
        }
        let named = table.get_mut(&acl.name).expect("it has just been added");
        match present {
            true => self.count += usize::from(named.insert(acl.clone())),
            false => self.count -= usize::from(named.remove(acl)),
        }
        if named.is_empty() {
            table.remove_mut(&acl.name);
        }
        self.tables.retain(|_, table| !table.is_empty());
    }

    pub fn allows(&self, asked: Asked<'_>, name: &str) -> bool {
        let covering = self.literal(asked, name).chain(self.wider(asked, name));
        let mut verdicts = covering.filter(|acl| asked.is_decided_by(acl)).peekable();
        verdicts.peek().is_some() && verdicts.all(|acl| acl.permission == Permission::Allow)
    }

    pub fn allows_any(&self, asked: Asked<'_>) -> bool {
        let denies = |acl: &Acl| acl.permission == Permission::Deny && asked.is_decided_by(acl);
        let tables = Pattern::ALL.iter().filter_map(|&pattern| self.table(asked, pattern));
        let mut all = tables.flat_map(|table| table.values().flatten());
        all.any(|acl| match (acl.pattern, acl.name.as_str()) {
            _ if acl.permission == Permission::Deny || !asked.is_decided_by(acl) => false,
            (Pattern::Literal, WILDCARD) => !self.literal(asked, WILDCARD).any(denies),
            (Pattern::Literal, name) => self.allows(asked, name),
            (Pattern::Prefixed, prefix) => !self.wider(asked, prefix).any(denies),
        })
    }

    fn table(&self, asked: Asked<'_>, pattern: Pattern) -> Option<&ByName> {
        self.tables.get(&(asked.resource_type, pattern))
    }

    fn literal<'a>(
        &'a self,
        asked: Asked<'_>,
        name: &str,
    ) -> impl Iterator<Item = &'a Acl> + use<'a> {
        self.table(asked, Pattern::Literal).and_then(|table| table.get(name)).into_iter().flatten()
    }

    /// The wildcard's ACLs, and those of each prefix of a name.
    fn wider<'a>(
        &'a self,
        asked: Asked<'_>,
        name: &'a str,
    ) -> impl Iterator<Item = &'a Acl> + use<'a> {
        let (table, mut rest) = (self.table(asked, Pattern::Prefixed), name);
        // Each step finds the last key that is not after `rest`, and then shortens `rest`.
        let prefixes = std::iter::from_fn(move || {
            while !rest.is_empty() {
                let mut before = table?.range::<str, _>((Unbounded, Included(rest)));
                let (key, acls) = before.next_back()?;
                let shared = key.bytes().zip(rest.bytes()).take_while(|(a, b)| a == b).count();
                let is_prefix = shared == key.len();
                rest = &rest[..rest.floor_char_boundary(shared.saturating_sub(is_prefix.into()))];
                if is_prefix {
                    return Some(acls);
                }
            }
            None
        });
        self.literal(asked, WILDCARD).chain(prefixes.flatten())
    }
}

impl Asked<'_> {
    /// Whether an ACL that covers the resource has a say.
    fn is_decided_by(self, acl: &Acl) -> bool {
        use Operation::*;
        let implied = matches!(
            (acl.operation, self.operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        let is_host = |host: IpAddr| host.to_canonical() == self.host.to_canonical();
        (acl.principal == self.principal || acl.principal == ANY_USER)
            && (acl.operation == self.operation
                || acl.operation == All
                || implied && acl.permission == Permission::Allow)
            && (acl.host == WILDCARD || acl.host.parse().is_ok_and(is_host))
    }
}
