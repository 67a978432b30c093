//! The requests beneath those tools: their filters, and what they refuse.

use larch_protocol::wire::alter_client_quotas_request::{EntityData, EntryData, OpData};
use larch_protocol::wire::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use larch_protocol::wire::create_acls_request::AclCreation;
use larch_protocol::wire::delete_acls_request::DeleteAclsFilter;
use larch_protocol::wire::describe_client_quotas_request::ComponentData;
use larch_protocol::wire::describe_user_scram_credentials_request::UserName;
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::Connection;
use larch_tests::{Broker, Larch};

/// Each entity type, with a name or `None` for the default.
type Entity<'a> = &'a [(&'a str, Option<&'a str>)];

fn set_quota(to: &mut Connection, entity: Entity, key: &str, value: f64, dry: bool) -> ErrorCode {
    let entity = entity.iter().map(|&(kind, name)| {
        message!(EntityData { entity_type: kind.into(), entity_name: name.map(Into::into) })
    });
    let ops = vec![message!(OpData { key: key.into(), value })];
    let entries = vec![message!(EntryData { entity: entity.collect(), ops })];
    let request = message!(AlterClientQuotasRequest { entries, validate_only: dry });
    ErrorCode(to.call(&request, 1).entries[0].error_code)
}

/// The rates of the entities that a filter selects. Each part is a type, a kind of match and a name.
fn rates(
    to: &mut Connection,
    filter: &[(&str, i8, Option<&str>)],
    strict: bool,
) -> Result<Vec<u64>, ErrorCode> {
    let components = filter.iter().map(|&(kind, match_type, name)| {
        message!(ComponentData {
            entity_type: kind.into(),
            match_type,
            match_: name.map(Into::into)
        })
    });
    let request =
        message!(DescribeClientQuotasRequest { components: components.collect(), strict });
    let reply = to.call(&request, 1);
    let entries = reply.entries.ok_or(ErrorCode(reply.error_code))?;
    let mut rates = Vec::from_iter(entries.iter().map(|it| it.values[0].value as u64));
    rates.sort();
    Ok(rates)
}

#[test]
fn quotas_are_selected_by_name_by_default_or_by_type() {
    const RATE: &str = "producer_byte_rate";
    let larch = Larch::start();
    let to = &mut larch.connect();
    let (ann, app) = (("user", Some("ann")), ("client-id", Some("app")));
    let entities: [Entity; 4] = [&[ann], &[app, ann], &[("user", None)], &[app]];
    for (entity, rate) in entities.into_iter().zip(1..) {
        assert_eq!(set_quota(to, entity, RATE, rate.into(), false), ErrorCode::NONE);
    }
    assert_eq!(set_quota(to, &[ann], RATE, 9.0, true), ErrorCode::NONE);
    let refused: [(Entity, _, _); 8] = [
        (&[ann], RATE, 0.0),
        (&[ann], RATE, 1.5),
        (&[ann], RATE, f64::NAN),
        (&[ann], "request_percentage", 9.0),
        (&[], RATE, 9.0),
        (&[ann, ann], RATE, 9.0),
        (&[("ip", None)], RATE, 9.0),
        (&[("rack", None)], RATE, 9.0),
    ];
    for (entity, key, value) in refused {
        let code = set_quota(to, entity, key, value, false);
        assert_eq!(code, ErrorCode::INVALID_REQUEST, "{entity:?} {key} {value}");
    }

    assert_eq!(rates(to, &[], false), Ok(vec![1, 2, 3, 4]));
    assert_eq!(rates(to, &[("user", 0, Some("ann"))], false), Ok(vec![1, 2]));
    assert_eq!(rates(to, &[("user", 0, Some("ann"))], true), Ok(vec![1]));
    assert_eq!(rates(to, &[("user", 1, None)], false), Ok(vec![3]));
    assert_eq!(rates(to, &[("user", 2, None)], true), Ok(vec![1, 3]));
    assert_eq!(rates(to, &[("user", 2, None), ("client-id", 2, None)], true), Ok(vec![2]));
    assert_eq!(rates(to, &[("ip", 2, None)], false), Ok(vec![]));
    assert_eq!(rates(to, &[("user", 0, None)], false), Err(ErrorCode::INVALID_REQUEST));
}

#[test]
fn a_malformed_credential_is_refused_and_the_other_users_are_made() {
    let larch = Larch::start();
    let mut connection = larch.connect();
    let upsertions = [("a", 3, 4096, 32), ("b", 1, -1, 32), ("c", 2, 4096, 32), ("d", 1, 4096, 32)];
    let upsertions = upsertions.map(|(name, mechanism, iterations, bytes)| {
        let (salt, salted_password) = (vec![1].into(), vec![2; bytes].into());
        let name = name.into();
        message!(ScramCredentialUpsertion { name, mechanism, iterations, salt, salted_password })
    });
    let request = message!(AlterUserScramCredentialsRequest { upsertions: upsertions.into() });
    let codes = connection.call(&request, 0).results.into_iter().map(|it| ErrorCode(it.error_code));
    let (none, bad) = (ErrorCode::NONE, ErrorCode::UNACCEPTABLE_CREDENTIAL);
    assert_eq!(Vec::from_iter(codes), [ErrorCode::UNSUPPORTED_SASL_MECHANISM, bad, bad, none]);

    let mut describe = |names: &[&str]| {
        let users = Some(names.iter().map(|&it| message!(UserName { name: it.into() })).collect());
        let reply = connection.call(&message!(DescribeUserScramCredentialsRequest { users }), 0);
        Vec::from_iter(
            reply.results.iter().map(|it| (it.user.to_string(), ErrorCode(it.error_code))),
        )
    };
    assert_eq!(describe(&[]), [("d".into(), none)]);
    let codes = [ErrorCode::RESOURCE_NOT_FOUND, ErrorCode::DUPLICATE_RESOURCE];
    assert_eq!(describe(&["d", "a", "d"]), [("a".into(), codes[0]), ("d".into(), codes[1])]);
}

#[test]
fn acl_requests_are_refused_while_acls_are_off_and_for_codes_that_mean_nothing() {
    let creation = |operation| {
        message!(AclCreation {
            resource_type: 2,
            resource_name: "t".into(),
            resource_pattern_type: 3,
            principal: "User:ann".into(),
            host: "*".into(),
            operation,
            permission_type: 3,
        })
    };
    let filter = |operation| {
        message!(DeleteAclsFilter {
            resource_type_filter: 1,
            resource_name_filter: None,
            pattern_type_filter: 1,
            principal_filter: None,
            host_filter: None,
            operation,
            permission_type: 1,
        })
    };
    // Unknown, any, and read.
    let creations = message!(CreateAclsRequest { creations: [0, 1, 3].map(creation).into() });
    let deletions = message!(DeleteAclsRequest { filters: [0, 1, 3].map(filter).into() });
    let outcomes = |larch: &Larch| {
        let made = larch.connect().call(&creations, 3).results;
        let gone = larch.connect().call(&deletions, 3).filter_results;
        let both = made.iter().zip(&gone).map(|(made, gone)| {
            (ErrorCode(made.error_code), ErrorCode(gone.error_code), gone.matching_acls.len())
        });
        Vec::from_iter(both)
    };
    let mut larch = Larch::start();
    let (none, bad, off) =
        (ErrorCode::NONE, ErrorCode::INVALID_REQUEST, ErrorCode::SECURITY_DISABLED);
    assert_eq!(outcomes(&larch), [(off, off, 0); 3]);
    larch.reconfigure(|it| it.toml("security = { acls = true, super_users = ['User:ANONYMOUS'] }"));
    larch.restart();
    assert_eq!(outcomes(&larch), [(bad, bad, 0), (bad, none, 1), (none, none, 0)]);
}
