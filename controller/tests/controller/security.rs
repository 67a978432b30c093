//! Users, ACLs and quotas.

use std::net::IpAddr;

use larch_protocol::acl::*;
use larch_protocol::sasl::{Credential, Scram};

use super::*;

const HOME: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 1));

fn allow(operation: Operation, pattern: Pattern, name: &str) -> Acl {
    Acl {
        resource_type: ResourceType::Group,
        pattern,
        name: name.into(),
        principal: "User:ann".into(),
        host: WILDCARD.into(),
        operation,
        permission: Permission::Allow,
    }
}

fn deny(operation: Operation, pattern: Pattern, name: &str) -> Acl {
    Acl { permission: Permission::Deny, ..allow(operation, pattern, name) }
}

fn holding(acls: &[Acl]) -> Cluster {
    let mut cluster = Cluster::of(0);
    let outcomes = cluster.apply(CreateAcls { acls: acls.into() }).unwrap();
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
    cluster
}

fn allows(cluster: &Cluster, operation: Operation, name: &str) -> bool {
    cluster.image.security().allows("User:ann", HOME, operation, ResourceType::Group, name)
}

/// Every name of up to `length` letters. Two of the letters share their first byte.
fn names(length: usize) -> Vec<String> {
    let longer = |name: String| ["a", "é", "è"].map(|letter| format!("{name}{letter}"));
    match length {
        0 => vec![String::new()],
        _ => names(length - 1).into_iter().flat_map(longer).chain([String::new()]).collect(),
    }
}

#[test]
fn any_three_acls_decide_as_if_each_were_looked_at() {
    let named = names(2).into_iter().filter(|name| !name.is_empty());
    let mut all = vec![allow(Operation::Read, Pattern::Literal, WILDCARD)];
    all.extend(named.map(|name| allow(Operation::Read, Pattern::Prefixed, &name)));
    all.extend(["a", "aé"].map(|name| allow(Operation::Read, Pattern::Literal, name)));
    let asked = Vec::from_iter(names(3).into_iter().chain(["other".into(), "aother".into()]));
    for (at, first) in all.iter().enumerate() {
        for (second, third) in all[at..].iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
            let denial = Acl { permission: Permission::Deny, ..third.clone() };
            let cluster = holding(&[first.clone(), second.clone(), denial]);
            let model =
                |name: &str| (first.covers(name) || second.covers(name)) && !third.covers(name);
            for name in &asked {
                let found = allows(&cluster, Operation::Read, name);
                assert_eq!(found, model(name), "{name:?} under {first}, {second} and not {third}");
            }
            let security = cluster.image.security();
            let any = security.allows_any("User:ann", HOME, Operation::Read, ResourceType::Group);
            assert_eq!(any, asked.iter().any(|it| model(it)), "{first}, {second} and not {third}");
        }
    }
}

#[test]
fn a_right_to_use_implies_the_right_to_describe_and_a_denial_implies_nothing() {
    use Operation::*;
    let granted = |acls: &[Acl]| {
        let cluster = holding(acls);
        Vec::from_iter(Operation::ALL.iter().copied().filter(|&it| allows(&cluster, it, "g")))
    };
    let only = |operation| allow(operation, Pattern::Literal, "g");
    for operation in [Read, Write, Delete, Alter] {
        assert_eq!(granted(&[only(operation)]), [operation, Describe]);
    }
    assert_eq!(granted(&[only(AlterConfigs)]), [DescribeConfigs, AlterConfigs]);
    assert_eq!(granted(&[only(Create)]), [Create]);
    assert_eq!(granted(&[only(All)]), Operation::ALL);
    assert_eq!(granted(&[only(Read), deny(Read, Pattern::Literal, "g")]), [Describe]);
    assert_eq!(granted(&[only(Read), deny(All, Pattern::Prefixed, "g")]), []);
}

#[test]
fn an_acl_speaks_only_of_its_principal_host_and_resource_type() {
    let base = allow(Operation::Read, Pattern::Literal, "g");
    for (acl, applies) in [
        (Acl { principal: ANY_USER.into(), ..base.clone() }, true),
        (Acl { principal: "User:an".into(), ..base.clone() }, false),
        (Acl { host: "10.0.0.1".into(), ..base.clone() }, true),
        (Acl { host: "::ffff:10.0.0.1".into(), ..base.clone() }, true),
        (Acl { host: "10.0.0.2".into(), ..base.clone() }, false),
        (Acl { resource_type: ResourceType::Topic, ..base.clone() }, false),
    ] {
        assert_eq!(
            allows(&holding(std::slice::from_ref(&acl)), Operation::Read, "g"),
            applies,
            "{acl}"
        );
    }
}

#[test]
fn an_acl_that_could_never_match_is_refused_and_the_others_are_made() {
    let good = allow(Operation::Read, Pattern::Literal, "g");
    let acls = vec![
        Acl { name: String::new(), ..good.clone() },
        Acl { name: "n".repeat(NAME_BYTES_MAX + 1), ..good.clone() },
        Acl { resource_type: ResourceType::Cluster, ..good.clone() },
        Acl { principal: "ann".into(), ..good.clone() },
        Acl { host: "localhost".into(), ..good.clone() },
        allow(Operation::Read, Pattern::Prefixed, WILDCARD),
        good.clone(),
    ];
    let mut cluster = Cluster::of(0);
    let codes = Vec::from_iter(cluster.apply(CreateAcls { acls }).unwrap().iter().map(code));
    assert_eq!(codes, [&[ErrorCode::INVALID_REQUEST; 6][..], &[ErrorCode::NONE]].concat());
    assert_eq!(Vec::from_iter(cluster.image.security().acls()), [&good]);
}

#[test]
fn filters_delete_what_they_select_and_leave_no_trace() {
    let [all, exact, other, prefix] = [
        allow(Operation::Read, Pattern::Literal, WILDCARD),
        allow(Operation::Read, Pattern::Literal, "gg"),
        allow(Operation::Read, Pattern::Literal, "h"),
        allow(Operation::Read, Pattern::Prefixed, "g"),
    ];
    let mut cluster = holding(&[all.clone(), exact.clone(), other.clone(), prefix.clone()]);
    let named = |pattern| AclFilter { pattern, name: Some("gg".into()), ..AclFilter::default() };
    let filters = vec![
        AclFilter { operation: Some(Operation::Write), ..AclFilter::default() },
        named(PatternFilter::Only(Pattern::Prefixed)),
        named(PatternFilter::Any),
        named(PatternFilter::Match),
        AclFilter::default(),
    ];
    let gone = [vec![], vec![], vec![exact], vec![all, prefix], vec![other]];
    assert_eq!(cluster.apply(DeleteAcls { filters }).unwrap(), gone.map(Ok));
    assert_eq!(*cluster.image.security(), Security::default());
}

fn credential(iterations: u32) -> Credential {
    Credential::from_salted(Scram::Sha256, vec![1], iterations, &[2; 32])
}

#[test]
fn a_users_changes_are_made_together_or_not_at_all() {
    let mut cluster = Cluster::of(0);
    let mut alter = |name: &str, changes: &[CredentialChange]| {
        let users = vec![(name.to_owned(), changes.to_vec())];
        let outcome = cluster.apply(AlterUsers { users }).unwrap().remove(0);
        (code(&outcome), cluster.image.security().user(name).map(Vec::len))
    };
    let set = |scram, iterations| (scram, Some(credential(iterations)));
    let (good, weak) = (set(Scram::Sha256, 4096), set(Scram::Sha512, 4095));
    let unacceptable = (ErrorCode::UNACCEPTABLE_CREDENTIAL, None);
    assert_eq!(alter("ann", &[good.clone(), weak]), unacceptable);
    assert_eq!(alter("ann", &[set(Scram::Sha256, 16_385)]), unacceptable);
    for name in ["", "a\nb"] {
        assert_eq!(alter(name, std::slice::from_ref(&good)), unacceptable);
    }
    assert_eq!(alter("ann", &[good.clone(), good.clone()]), (ErrorCode::DUPLICATE_RESOURCE, None));
    assert_eq!(alter("ann", &[good, set(Scram::Sha512, 4096)]), (ErrorCode::NONE, Some(2)));
    assert_eq!(alter("ann", &[(Scram::Sha512, None)]), (ErrorCode::NONE, Some(1)));
    let both = [(Scram::Sha256, None), (Scram::Sha512, None)];
    assert_eq!(alter("ann", &both), (ErrorCode::RESOURCE_NOT_FOUND, Some(1)));
    assert_eq!(alter("ann", &both[..1]), (ErrorCode::NONE, None));
}

#[test]
fn a_bootstrap_user_is_made_only_while_there_is_no_user() {
    let mut cluster = Cluster::of(0);
    for (name, iterations) in [("first", 5000), ("first", 6000), ("second", 7000)] {
        let credentials = vec![(Scram::Sha256, credential(iterations))];
        cluster.apply(BootstrapUser { name: name.into(), credentials }).unwrap();
    }
    let users = cluster.image.security().users().map(|(name, it)| (&**name, it[0].1.iterations));
    assert_eq!(Vec::from_iter(users), [("first", 5000)]);
}

#[test]
fn users_beyond_the_limit_are_refused_and_those_within_it_can_still_change() {
    let user = |number: usize| (number.to_string(), vec![(Scram::Sha256, Some(credential(4096)))]);
    let users = (0..=USERS_MAX).chain([0]).map(user).collect();
    let outcomes = Cluster::of(0).apply(AlterUsers { users }).unwrap();
    let last = Vec::from_iter(outcomes[USERS_MAX - 1..].iter().map(code));
    assert_eq!(last, [ErrorCode::NONE, ErrorCode::POLICY_VIOLATION, ErrorCode::NONE]);
}

#[test]
fn the_most_specific_quota_applies_and_a_default_gives_each_its_own() {
    let [ann, app] = ["ann", "app"].map(|name| Some(EntityName::Named(name.into())));
    let each = Some(EntityName::Default);
    let entity = |user: &Option<_>, client_id: &Option<_>| QuotaEntity {
        user: user.clone(),
        client_id: client_id.clone(),
    };
    let (both, user, client) = (entity(&ann, &app), entity(&ann, &None), entity(&None, &app));
    let order = [
        (both.clone(), &both),
        (entity(&ann, &each), &both),
        (user.clone(), &user),
        (entity(&each, &app), &both),
        (entity(&each, &each), &both),
        (entity(&each, &None), &user),
        (client.clone(), &client),
        (entity(&None, &each), &client),
    ];
    let mut cluster = Cluster::of(0);
    let mut set = |entity: &QuotaEntity, rate| {
        let entities = vec![(entity.clone(), vec![(QuotaKind::Fetch, rate)])];
        cluster.apply(AlterQuotas { entities }).unwrap().remove(0).unwrap();
        assert_eq!(cluster.image.security().quota("ann", "app", QuotaKind::Produce), None);
        cluster.image.security().quota("ann", "app", QuotaKind::Fetch)
    };
    for ((set_for, shared_by), rate) in order.iter().rev().zip(1..) {
        assert_eq!(set(set_for, Some(rate)), Some(((*shared_by).clone(), rate as f64)));
    }
    let left = Vec::from_iter(order.iter().map(|(it, _)| set(it, None).map_or(0.0, |it| it.1)));
    assert_eq!(left, [7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0, 0.0]);
    assert_eq!(*cluster.image.security(), Security::default());
}
