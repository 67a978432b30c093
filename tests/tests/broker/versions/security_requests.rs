//! Ordinary requests about ACLs, users and quotas.

use larch_protocol::acl::{ANY, Acl};
use larch_protocol::message;
use larch_protocol::sasl::Scram;
use larch_protocol::wire::*;

pub fn create_acls(acls: &[Acl]) -> CreateAclsRequest {
    let creations = acls.iter().map(|acl| {
        message!(create_acls_request::AclCreation {
            resource_type: acl.resource_type.to_wire(),
            resource_name: acl.name.as_str().into(),
            resource_pattern_type: acl.pattern.to_wire(),
            principal: acl.principal.as_str().into(),
            host: acl.host.as_str().into(),
            operation: acl.operation.to_wire(),
            permission_type: acl.permission.to_wire(),
        })
    });
    message!(CreateAclsRequest { creations: creations.collect() })
}

/// Asks for all.
pub fn describe_acls() -> DescribeAclsRequest {
    message!(DescribeAclsRequest {
        resource_type_filter: ANY,
        resource_name_filter: None,
        pattern_type_filter: ANY,
        principal_filter: None,
        host_filter: None,
        operation: ANY,
        permission_type: ANY,
    })
}

/// Deletes all of a principal's.
pub fn delete_acls(principal: &str) -> DeleteAclsRequest {
    let filter = message!(delete_acls_request::DeleteAclsFilter {
        resource_type_filter: ANY,
        resource_name_filter: None,
        pattern_type_filter: ANY,
        principal_filter: Some(principal.into()),
        host_filter: None,
        operation: ANY,
        permission_type: ANY,
    });
    message!(DeleteAclsRequest { filters: vec![filter] })
}

/// Gives a user a credential that no password is known for.
pub fn put_user(name: &str, iterations: i32) -> AlterUserScramCredentialsRequest {
    let upsertion = message!(alter_user_scram_credentials_request::ScramCredentialUpsertion {
        name: name.into(),
        mechanism: Scram::Sha256.to_wire(),
        iterations,
        salt: vec![1; 16].into(),
        salted_password: vec![2; Scram::Sha256.key_bytes()].into(),
    });
    message!(AlterUserScramCredentialsRequest { upsertions: vec![upsertion] })
}

/// Sets the rate at which a client id may produce.
pub fn set_quota(client_id: &str, value: f64) -> AlterClientQuotasRequest {
    use alter_client_quotas_request::{EntityData, EntryData, OpData};
    let (entity_type, entity_name) = ("client-id".into(), Some(client_id.into()));
    let entity = vec![message!(EntityData { entity_type, entity_name })];
    let ops = vec![message!(OpData { key: "producer_byte_rate".into(), value })];
    message!(AlterClientQuotasRequest { entries: vec![message!(EntryData { entity, ops })] })
}
