//! `larch-admin acl`.
//!
//! Invariant: `remove` takes away what `add` gives for the same flags. A flag that it lacks matches
//! anything, but a denial goes only with `--deny`, since removing one gives rights.

use std::collections::BTreeSet;
use std::net::IpAddr;

use clap::builder::NonEmptyStringValueParser as NonEmpty;
use clap::{Args, Subcommand};
use larch_client::acl::{
    ANY_USER, Acl, AclFilter, CLUSTER_NAME, Operation, Pattern, Permission, ResourceType, WILDCARD,
};
use larch_client::cli::Failure;
use larch_client::cli::output::counted;
use serde_json::Value;

use crate::console::{Consent, Console};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Allow or deny principals some operations on some resources
    Add(Flags),
    /// Remove the ACLs that match. A flag that is left out matches all, but denials need --deny
    Remove {
        #[command(flatten)]
        flags: Flags,
        #[command(flatten)]
        consent: Consent,
    },
    /// List the ACLs, or those that apply to some principals or resources
    List(Flags),
}

#[derive(Debug, Args)]
pub struct Flags {
    /// Who: a user's name, a certificate's subject, or * for everyone. Repeats
    #[arg(long = "principal", value_name = "NAME", value_parser = principal)]
    principals: Vec<String>,
    /// From this IP address alone. Repeats
    #[arg(long = "host", value_name = "IP", value_parser = host)]
    hosts: Vec<String>,
    /// On this topic, or * for all. Repeats
    #[arg(short, long = "topic", value_name = "NAME", value_parser = NonEmpty::new())]
    topics: Vec<String>,
    /// On this group, or * for all. Repeats
    #[arg(short = 'G', long = "group", value_name = "NAME", value_parser = NonEmpty::new())]
    groups: Vec<String>,
    /// On this transactional id, or * for all. Repeats
    #[arg(long = "transactional-id", value_name = "ID", value_parser = NonEmpty::new())]
    transactional_ids: Vec<String>,
    /// On the cluster
    #[arg(long)]
    cluster: bool,
    /// The names are prefixes
    #[arg(long)]
    prefixed: bool,
    /// What: read, write, create, delete, alter, describe, describe-configs, alter-configs or all
    #[arg(long = "operation", value_name = "OPERATION,...", value_delimiter = ',')]
    operations: Vec<Operation>,
    /// What a producer needs: write, describe and create on topics, and write and describe on
    /// transactional ids
    #[arg(long, conflicts_with = "deny")]
    producer: bool,
    /// What a consumer needs: read and describe on topics, and read on groups
    #[arg(long, conflicts_with = "deny")]
    consumer: bool,
    /// Deny it, whatever other ACLs allow
    #[arg(long)]
    deny: bool,
}

fn principal(text: &str) -> Result<String, &'static str> {
    match text.strip_prefix("User:").unwrap_or(text) {
        "" => Err("give a user's name, or * for everyone"),
        name => Ok(format!("User:{name}")),
    }
}

fn host(text: &str) -> Result<String, &'static str> {
    let is_valid = text == WILDCARD || text.parse::<IpAddr>().is_ok();
    is_valid.then(|| text.to_owned()).ok_or("give an IP address, or * for any")
}

impl Command {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        match self {
            Command::Add(flags) => {
                let acls = flags.spelled_out().map_err(Failure::Usage)?;
                console.connect().await?.admin().add_acls(&acls).await?;
                show(console, &acls)
            }
            Command::Remove { flags, consent } => remove(console, &flags, &consent).await,
            Command::List(flags) => {
                let mut acls = console.connect().await?.admin().acls(&AclFilter::default()).await?;
                acls.retain(|acl| flags.concerns(acl));
                show(console, &acls)
            }
        }
    }
}

async fn remove(console: &Console, flags: &Flags, consent: &Consent) -> Result<(), Failure> {
    if flags.principals.is_empty() && flags.resources().is_empty() {
        let message = "say whose ACLs, with --principal, or on what, such as with --topic";
        return Err(Failure::Usage(message.into()));
    }
    let admin = console.connect().await?.admin();
    let mut acls = admin.acls(&AclFilter::default()).await?;
    acls.retain(|acl| flags.names(acl));
    if acls.is_empty() {
        return Err(Failure::Failed("no ACL matches; see `larch-admin acl list`".into()));
    }
    let each = Vec::from_iter(acls.iter().map(Acl::to_string)).join("; ");
    let effect = format!("{} will go: {each}", counted(acls.len() as u64, "ACL"));
    console.confirm_on_terminal(consent, effect)?;
    admin.remove_acls(&acls).await?;
    show(console, &acls)
}

impl Flags {
    /// The ACLs that `add` makes.
    fn spelled_out(&self) -> Result<Vec<Acl>, String> {
        let resources = self.resources();
        if self.principals.is_empty() {
            return Err("say who, with --principal".into());
        }
        if resources.is_empty() {
            return Err(
                "say on what, with --topic, --group, --transactional-id or --cluster".into()
            );
        }
        if (self.producer || self.consumer) && self.topics.is_empty() {
            return Err("--producer and --consumer need a --topic".into());
        }
        let everywhere = [WILDCARD.to_owned()];
        let hosts = if self.hosts.is_empty() { &everywhere } else { &self.hosts[..] };
        let mut acls = BTreeSet::new();
        for (resource_type, pattern, name) in resources {
            let operations = self.operations_on(resource_type);
            if operations.is_empty() {
                return Err(format!(
                    "say what may be done to {resource_type} {name:?}, with --operation"
                ));
            }
            for (principal, host) in
                self.principals.iter().flat_map(|it| hosts.iter().map(move |host| (it, host)))
            {
                acls.extend(operations.iter().map(|&operation| Acl {
                    resource_type,
                    pattern,
                    name: name.to_owned(),
                    principal: principal.clone(),
                    host: host.clone(),
                    operation,
                    permission: self.permission(),
                }));
            }
        }
        Ok(acls.into_iter().collect())
    }

    /// Whether the flags name this very ACL.
    fn names(&self, acl: &Acl) -> bool {
        among(&self.resources(), |it| *it == (acl.resource_type, acl.pattern, acl.name.as_str()))
            && among(&self.principals, |it| *it == acl.principal)
            && among(&self.hosts, |it| *it == acl.host)
            && (!self.has_operations()
                || self.operations_on(acl.resource_type).contains(&acl.operation))
            && (!self.prefixed || acl.pattern == Pattern::Prefixed)
            && acl.permission == self.permission()
    }

    /// Whether this ACL applies to what the flags name, through a wildcard or a prefix too.
    fn concerns(&self, acl: &Acl) -> bool {
        let operations = self.operations_on(acl.resource_type);
        let is_asked = |it: &Operation| [*it, Operation::All].contains(&acl.operation);
        among(&self.resources(), |&(kind, _, name)| kind == acl.resource_type && acl.covers(name))
            && among(&self.principals, |it| {
                [it.as_str(), ANY_USER].contains(&acl.principal.as_str())
            })
            && among(&self.hosts, |it| [it.as_str(), WILDCARD].contains(&acl.host.as_str()))
            && (!self.has_operations() || operations.iter().any(is_asked))
            && (!self.prefixed || acl.pattern == Pattern::Prefixed)
            && (!self.deny || acl.permission == Permission::Deny)
    }

    fn resources(&self) -> Vec<(ResourceType, Pattern, &str)> {
        let pattern = if self.prefixed { Pattern::Prefixed } else { Pattern::Literal };
        let lists = [
            (ResourceType::Topic, &self.topics),
            (ResourceType::Group, &self.groups),
            (ResourceType::TransactionalId, &self.transactional_ids),
        ];
        let named = lists
            .into_iter()
            .flat_map(|(kind, names)| names.iter().map(move |name| (kind, pattern, name.as_str())));
        let cluster = (ResourceType::Cluster, Pattern::Literal, CLUSTER_NAME);
        named.chain(self.cluster.then_some(cluster)).collect()
    }

    fn has_operations(&self) -> bool {
        self.producer || self.consumer || !self.operations.is_empty()
    }

    fn operations_on(&self, kind: ResourceType) -> Vec<Operation> {
        use Operation::{Create, Describe, Read, Write};
        let (producing, consuming): (&[_], &[_]) = match kind {
            ResourceType::Topic => (&[Write, Describe, Create], &[Read, Describe]),
            ResourceType::Group => (&[], &[Read]),
            ResourceType::TransactionalId => (&[Write, Describe], &[]),
            _ => (&[], &[]),
        };
        let mut operations = self.operations.clone();
        operations.extend(producing.iter().filter(|_| self.producer));
        operations.extend(consuming.iter().filter(|_| self.consumer));
        operations
    }

    fn permission(&self) -> Permission {
        if self.deny { Permission::Deny } else { Permission::Allow }
    }
}

/// An empty list matches anything.
fn among<T>(given: &[T], matches: impl FnMut(&T) -> bool) -> bool {
    given.is_empty() || given.iter().any(matches)
}

fn show(console: &Console, acls: &[Acl]) -> Result<(), Failure> {
    const KEYS: [&str; 7] =
        ["resource_type", "name", "pattern", "principal", "host", "permission", "operation"];
    let row = |acl: &Acl| {
        let Acl { resource_type, pattern, name, principal, host, operation, permission } = acl;
        let (kind, pattern) = (resource_type.name(), pattern.name());
        [kind, name, pattern, principal, host, permission.name(), operation.name()]
            .map(String::from)
    };
    let json = acls.iter().map(|acl| Value::from_iter(KEYS.into_iter().zip(row(acl))));
    let header = ["RESOURCE", "NAME", "PATTERN", "PRINCIPAL", "HOST", "PERMISSION", "OPERATION"];
    console.show(json.collect(), header, acls.iter().map(row))
}
