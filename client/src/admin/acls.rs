//! Who may do what.

use larch_protocol::acl::{
    ANY, Acl, AclFilter, Operation, Pattern, PatternFilter, Permission, ResourceType,
};
use larch_protocol::message;
use larch_protocol::wire::create_acls_request::AclCreation;
use larch_protocol::wire::delete_acls_request::DeleteAclsFilter;
use larch_protocol::wire::{
    CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest, DescribeAclsResponse,
};

use super::Admin;
use crate::error::{check, left_out};
use crate::{Error, Result};

/// Larch takes no more filters in one request.
const REMOVALS_MAX: usize = 1000;

impl Admin {
    /// The ACLs that a filter selects, in order.
    pub async fn acls(&self, filter: &AclFilter) -> Result<Vec<Acl>> {
        self.ask_any(&describe(filter), listed).await
    }

    /// Adds ACLs. One that exists is no error. After an error, others may have been added.
    pub async fn add_acls(&self, acls: &[Acl]) -> Result<()> {
        let creation = |acl: &Acl| {
            message!(AclCreation {
                resource_type: acl.resource_type.to_wire(),
                resource_name: acl.name.as_str().into(),
                resource_pattern_type: acl.pattern.to_wire(),
                principal: acl.principal.as_str().into(),
                host: acl.host.as_str().into(),
                operation: acl.operation.to_wire(),
                permission_type: acl.permission.to_wire(),
            })
        };
        let request =
            message!(CreateAclsRequest { creations: acls.iter().map(creation).collect() });
        self.ask_controller(&request, |from, reply| {
            let results = reply.results.iter();
            each_done(from, acls, results.map(|it| (it.error_code, it.error_message.as_deref())))
        })
        .await?;
        self.settle_acls(acls, true).await;
        Ok(())
    }

    /// Removes exactly these ACLs. One that does not exist is no error.
    pub async fn remove_acls(&self, acls: &[Acl]) -> Result<()> {
        for some in acls.chunks(REMOVALS_MAX) {
            let filters = some.iter().map(|acl| to_wire(&only(acl))).collect();
            self.ask_controller(&message!(DeleteAclsRequest { filters }), |from, reply| {
                let outcomes = reply.filter_results.iter().map(|it| {
                    let failed = it.matching_acls.iter().find(|acl| acl.error_code != 0);
                    let failed = failed.map(|acl| (acl.error_code, acl.error_message.as_deref()));
                    failed.unwrap_or((it.error_code, it.error_message.as_deref()))
                });
                each_done(from, some, outcomes)
            })
            .await?;
        }
        self.settle_acls(acls, false).await;
        Ok(())
    }

    async fn settle_acls(&self, acls: &[Acl], present: bool) {
        let request = &describe(&AclFilter::default());
        self.settle(|broker| async move {
            let all = listed(broker.address(), broker.send(request).await?)?;
            Ok(acls.iter().all(|acl| all.binary_search(acl).is_ok() == present))
        })
        .await;
    }
}

/// Judges the code and message that a reply has for each ACL.
fn each_done<'a>(
    from: &str,
    acls: &[Acl],
    mut outcomes: impl Iterator<Item = (i16, Option<&'a str>)>,
) -> Result<()> {
    acls.iter().try_for_each(|acl| {
        let subject = format_args!("the ACL to {acl}");
        let (code, message) = outcomes.next().ok_or_else(|| left_out(from, subject))?;
        check(from, subject, code, message)
    })
}

fn only(acl: &Acl) -> AclFilter {
    AclFilter {
        resource_type: Some(acl.resource_type),
        pattern: PatternFilter::Only(acl.pattern),
        name: Some(acl.name.clone()),
        principal: Some(acl.principal.clone()),
        host: Some(acl.host.clone()),
        operation: Some(acl.operation),
        permission: Some(acl.permission),
    }
}

fn to_wire(filter: &AclFilter) -> DeleteAclsFilter {
    message!(DeleteAclsFilter {
        resource_type_filter: filter.resource_type.map_or(ANY, ResourceType::to_wire),
        resource_name_filter: filter.name.as_deref().map(Into::into),
        pattern_type_filter: filter.pattern.to_wire(),
        principal_filter: filter.principal.as_deref().map(Into::into),
        host_filter: filter.host.as_deref().map(Into::into),
        operation: filter.operation.map_or(ANY, Operation::to_wire),
        permission_type: filter.permission.map_or(ANY, Permission::to_wire),
    })
}

fn describe(filter: &AclFilter) -> DescribeAclsRequest {
    let filter = to_wire(filter);
    message!(DescribeAclsRequest {
        resource_type_filter: filter.resource_type_filter,
        resource_name_filter: filter.resource_name_filter,
        pattern_type_filter: filter.pattern_type_filter,
        principal_filter: filter.principal_filter,
        host_filter: filter.host_filter,
        operation: filter.operation,
        permission_type: filter.permission_type,
    })
}

fn listed(from: &str, reply: DescribeAclsResponse) -> Result<Vec<Acl>> {
    check(from, "ACLs", reply.error_code, reply.error_message.as_deref())?;
    let all = reply.resources.iter().flat_map(|resource| {
        resource.acls.iter().map(|it| {
            Ok(Acl {
                resource_type: ResourceType::from_wire(resource.resource_type)?,
                pattern: Pattern::from_wire(resource.pattern_type)?,
                name: resource.resource_name.to_string(),
                principal: it.principal.to_string(),
                host: it.host.to_string(),
                operation: Operation::from_wire(it.operation)?,
                permission: Permission::from_wire(it.permission_type)?,
            })
        })
    });
    let all: Result<Vec<_>, String> = all.collect();
    let mut all = all.map_err(|cause| Error::Protocol { address: from.to_owned(), cause })?;
    all.sort();
    Ok(all)
}
