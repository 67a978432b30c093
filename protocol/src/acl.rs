//! Kafka's ACLs, and the filters that select them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// As a literal name or a host, it stands for all.
pub const WILDCARD: &str = "*";
/// The principal that stands for all.
pub const ANY_USER: &str = "User:*";
/// The name of the one resource of type [`ResourceType::Cluster`].
pub const CLUSTER_NAME: &str = "kafka-cluster";
/// In a filter on the wire, it matches every resource type, pattern, operation or permission.
pub const ANY: i8 = 1;
/// The pattern of a filter that selects every ACL that applies to a name.
const MATCH: i8 = 2;

/// The order of the variants is a stored format.
macro_rules! coded {
    ($(#[$doc:meta])* $kind:ident, $what:literal: $($name:ident = $code:literal $word:literal,)*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[allow(missing_docs)]
        pub enum $kind { $($name),* }

        impl $kind {
            /// Every one.
            pub const ALL: &[$kind] = &[$($kind::$name),*];

            /// The one with this code.
            pub fn from_wire(code: i8) -> Result<$kind, String> {
                let found = Self::ALL.iter().copied().find(|it| it.to_wire() == code);
                found.ok_or_else(|| format!("{code} is not {}", $what))
            }

            /// Its code.
            pub fn to_wire(self) -> i8 {
                match self { $($kind::$name => $code),* }
            }

            /// Its name on a command line.
            pub fn name(self) -> &'static str {
                match self { $($kind::$name => $word),* }
            }
        }

        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.name())
            }
        }

        /// Kafka's spellings are understood too: `DescribeConfigs` and `DESCRIBE_CONFIGS`.
        impl FromStr for $kind {
            type Err = String;

            fn from_str(word: &str) -> Result<$kind, String> {
                let plain = |word: &str| word.replace(['-', '_'], "").to_ascii_lowercase();
                let found = Self::ALL.iter().copied().find(|it| plain(it.name()) == plain(word));
                found.ok_or_else(|| format!("{word:?} is not {}: {}", $what, [$($word),*].join(", ")))
            }
        }
    };
}

coded! {
    /// What kind of thing an ACL is about.
    ResourceType, "a resource type":
    Topic = 2 "topic",
    Group = 3 "group",
    Cluster = 4 "cluster",
    TransactionalId = 5 "transactional-id",
    DelegationToken = 6 "delegation-token",
    User = 7 "user",
}

coded! {
    /// How an ACL's name is compared with a resource's.
    Pattern, "a pattern type":
    Literal = 3 "literal",
    Prefixed = 4 "prefixed",
}

coded! {
    /// What a request does to a resource.
    Operation, "an operation":
    All = 2 "all",
    Read = 3 "read",
    Write = 4 "write",
    Create = 5 "create",
    Delete = 6 "delete",
    Alter = 7 "alter",
    Describe = 8 "describe",
    ClusterAction = 9 "cluster-action",
    DescribeConfigs = 10 "describe-configs",
    AlterConfigs = 11 "alter-configs",
    IdempotentWrite = 12 "idempotent-write",
    CreateTokens = 13 "create-tokens",
    DescribeTokens = 14 "describe-tokens",
    TwoPhaseCommit = 15 "two-phase-commit",
}

coded! {
    /// Whether an ACL gives a right or withholds it. A denial wins.
    Permission, "a permission":
    Deny = 2 "deny",
    Allow = 3 "allow",
}

/// One rule: a principal, from a host, may or may not do something to some resources.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Acl {
    pub resource_type: ResourceType,
    pub pattern: Pattern,
    /// A name, a prefix, or [`WILDCARD`].
    pub name: String,
    /// `User:` and a name, or [`ANY_USER`].
    pub principal: String,
    /// An IP address, or [`WILDCARD`].
    pub host: String,
    pub operation: Operation,
    pub permission: Permission,
}

impl Acl {
    /// Whether it is about a resource of its type with this name.
    pub fn covers(&self, name: &str) -> bool {
        match self.pattern {
            Pattern::Literal => self.name == name || self.name == WILDCARD,
            Pattern::Prefixed => name.starts_with(&self.name),
        }
    }
}

impl fmt::Display for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Acl { resource_type, pattern, name, principal, host, operation, permission } = self;
        write!(f, "{permission} {principal:?} from {host:?} to {operation} ")?;
        write!(f, "{resource_type} {name:?} ({pattern})")
    }
}

/// Selects ACLs. What is `None` matches everything, so the default selects all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct AclFilter {
    pub resource_type: Option<ResourceType>,
    pub pattern: PatternFilter,
    pub name: Option<String>,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Option<Operation>,
    pub permission: Option<Permission>,
}

/// How a filter's name is compared with an ACL's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PatternFilter {
    /// They are equal, whatever the pattern.
    #[default]
    Any,
    /// The ACL [covers](Acl::covers) the name.
    Match,
    /// They are equal, and the ACL has this pattern.
    Only(Pattern),
}

impl PatternFilter {
    /// The one with this code.
    pub fn from_wire(code: i8) -> Result<PatternFilter, String> {
        match code {
            ANY => Ok(PatternFilter::Any),
            MATCH => Ok(PatternFilter::Match),
            _ => Pattern::from_wire(code).map(PatternFilter::Only),
        }
    }

    /// Its code.
    pub fn to_wire(self) -> i8 {
        match self {
            PatternFilter::Any => ANY,
            PatternFilter::Match => MATCH,
            PatternFilter::Only(pattern) => pattern.to_wire(),
        }
    }
}

impl AclFilter {
    /// Whether it selects this ACL.
    pub fn matches(&self, acl: &Acl) -> bool {
        fn fits<T: PartialEq>(wanted: &Option<T>, found: &T) -> bool {
            wanted.as_ref().is_none_or(|wanted| wanted == found)
        }
        let named = match self.pattern {
            PatternFilter::Any => fits(&self.name, &acl.name),
            PatternFilter::Match => self.name.as_ref().is_none_or(|name| acl.covers(name)),
            PatternFilter::Only(pattern) => pattern == acl.pattern && fits(&self.name, &acl.name),
        };
        fits(&self.resource_type, &acl.resource_type)
            && named
            && fits(&self.principal, &acl.principal)
            && fits(&self.host, &acl.host)
            && fits(&self.operation, &acl.operation)
            && fits(&self.permission, &acl.permission)
    }
}
