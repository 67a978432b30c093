//! DescribeAcls, CreateAcls and DeleteAcls.

use std::sync::Arc;

use larch_controller::{CreateAcls, DeleteAcls, Each, Image, Rejection};
use larch_protocol::acl::{
    ANY, Acl, AclFilter, Operation, Pattern, PatternFilter, Permission, ResourceType,
};
use larch_protocol::wire::create_acls_request::AclCreation;
use larch_protocol::wire::create_acls_response::AclCreationResult;
use larch_protocol::wire::delete_acls_request::DeleteAclsFilter;
use larch_protocol::wire::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use larch_protocol::wire::describe_acls_response::{AclDescription, DescribeAclsResource};
use larch_protocol::wire::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};
use larch_protocol::{ErrorCode, message};

use super::topics::{Plan, owned};
use super::{Client, verdict};
use crate::broker::Broker;

/// Each filter is compared with every ACL.
const FILTERS_MAX: usize = 1000;

pub(super) fn invalid(problem: impl Into<String>) -> Rejection {
    Rejection::new(ErrorCode::INVALID_REQUEST, problem)
}

fn require_enabled(broker: &Broker) -> Result<(), Rejection> {
    let why = "ACLs are off; set security.acls = true on every broker";
    broker
        .config
        .security
        .acls
        .then_some(())
        .ok_or(Rejection::new(ErrorCode::SECURITY_DISABLED, why))
}

/// The metadata with every change that has been answered, on any broker. Without a quorum, it is
/// the last that this broker has.
pub(super) async fn current(broker: &Broker) -> Arc<Image> {
    let _or_stale = broker.controller.refresh(broker.controller_patience / 4).await;
    broker.image()
}

pub async fn describe(
    client: Arc<Client>,
    request: DescribeAclsRequest,
    _version: i16,
) -> DescribeAclsResponse {
    let asked = message!(DeleteAclsFilter {
        resource_type_filter: request.resource_type_filter,
        resource_name_filter: request.resource_name_filter,
        pattern_type_filter: request.pattern_type_filter,
        principal_filter: request.principal_filter,
        host_filter: request.host_filter,
        operation: request.operation,
        permission_type: request.permission_type,
    });
    let filter = require_enabled(&client.broker).and_then(|()| filter(&asked).map_err(invalid));
    let (error_code, error_message) = verdict(&filter);
    let mut reply = message!(DescribeAclsResponse { error_code, error_message });
    if let Ok(filter) = filter {
        let image = current(&client.broker).await;
        let found = Vec::from_iter(image.security().acls().filter(|acl| filter.matches(acl)));
        let together = |a: &&Acl, b: &&Acl| {
            (a.resource_type, a.pattern, &a.name) == (b.resource_type, b.pattern, &b.name)
        };
        reply.resources = found.chunk_by(together).map(resource).collect();
    }
    reply
}

fn resource(acls: &[&Acl]) -> DescribeAclsResource {
    let description = |acl: &&Acl| {
        message!(AclDescription {
            principal: acl.principal.as_str().into(),
            host: acl.host.as_str().into(),
            operation: acl.operation.to_wire(),
            permission_type: acl.permission.to_wire(),
        })
    };
    message!(DescribeAclsResource {
        resource_type: acls[0].resource_type.to_wire(),
        resource_name: acls[0].name.as_str().into(),
        pattern_type: acls[0].pattern.to_wire(),
        acls: acls.iter().map(description).collect(),
    })
}

fn filter(asked: &DeleteAclsFilter) -> Result<AclFilter, String> {
    let given = |code| Some(code).filter(|&code| code != ANY);
    Ok(AclFilter {
        resource_type: given(asked.resource_type_filter)
            .map(ResourceType::from_wire)
            .transpose()?,
        pattern: PatternFilter::from_wire(asked.pattern_type_filter)?,
        name: owned(&asked.resource_name_filter),
        principal: owned(&asked.principal_filter),
        host: owned(&asked.host_filter),
        operation: given(asked.operation).map(Operation::from_wire).transpose()?,
        permission: given(asked.permission_type).map(Permission::from_wire).transpose()?,
    })
}

pub async fn create(
    client: Arc<Client>,
    request: CreateAclsRequest,
    _version: i16,
) -> CreateAclsResponse {
    let broker = &client.broker;
    let wanted = |asked| require_enabled(broker).and_then(|()| acl(asked).map_err(invalid));
    let wanted = Each::from_iter(request.creations.iter().map(wanted));
    let outcomes =
        Plan::of(0, false).propose_each(broker, wanted.clone(), |acls| CreateAcls { acls }).await;
    let results = wanted.iter().zip(outcomes).map(|(acl, outcome)| {
        if let (Ok(acl), Ok(())) = (acl, &outcome) {
            tracing::info!(by = client.caller.principal.as_str(), "added an ACL: {acl}");
        }
        let (error_code, error_message) = verdict(&outcome);
        message!(AclCreationResult { error_code, error_message })
    });
    message!(CreateAclsResponse { results: results.collect() })
}

fn acl(asked: &AclCreation) -> Result<Acl, String> {
    Ok(Acl {
        resource_type: ResourceType::from_wire(asked.resource_type)?,
        pattern: Pattern::from_wire(asked.resource_pattern_type)?,
        name: asked.resource_name.to_string(),
        principal: asked.principal.to_string(),
        host: asked.host.to_string(),
        operation: Operation::from_wire(asked.operation)?,
        permission: Permission::from_wire(asked.permission_type)?,
    })
}

pub async fn delete(
    client: Arc<Client>,
    request: DeleteAclsRequest,
    _version: i16,
) -> DeleteAclsResponse {
    let broker = &client.broker;
    let wanted = request.filters.iter().map(|asked| {
        require_enabled(broker)?;
        match request.filters.len() <= FILTERS_MAX {
            true => filter(asked).map_err(invalid),
            false => Err(invalid(format!("a request has at most {FILTERS_MAX} filters"))),
        }
    });
    let propose = |filters| DeleteAcls { filters };
    let outcomes = Plan::of(0, false).propose_each(broker, wanted.collect(), propose).await;
    let removed = |acl: Acl| {
        tracing::info!(by = client.caller.principal.as_str(), "removed an ACL: {acl}");
        message!(DeleteAclsMatchingAcl {
            error_message: None,
            resource_type: acl.resource_type.to_wire(),
            resource_name: acl.name.into(),
            pattern_type: acl.pattern.to_wire(),
            principal: acl.principal.into(),
            host: acl.host.into(),
            operation: acl.operation.to_wire(),
            permission_type: acl.permission.to_wire(),
        })
    };
    let results = outcomes.into_iter().map(|outcome| {
        let (error_code, error_message) = verdict(&outcome);
        let matching_acls = outcome.into_iter().flatten().map(removed).collect();
        message!(DeleteAclsFilterResult { error_code, error_message, matching_acls })
    });
    message!(DeleteAclsResponse { filter_results: results.collect() })
}
