//! DescribeClientQuotas and AlterClientQuotas.

use std::sync::Arc;

use larch_controller::{
    AlterQuotas, Each, EntityName, QuotaEntity, QuotaKind, RateChange, Rates, Rejection,
};
use larch_protocol::message;
use larch_protocol::wire::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, StrBytes, alter_client_quotas_request as asked,
    alter_client_quotas_response as altered, describe_client_quotas_response as described,
};

use super::acls::{current, invalid};
use super::topics::Plan;
use super::{Client, verdict};

/// Kafka's entity types. Larch has no quotas of the third.
const TYPES: [&str; 3] = ["user", "client-id", "ip"];

/// Something for each of [`TYPES`].
type ByType<T> = [Option<T>; 3];

fn by_type<'a, T>(parts: impl Iterator<Item = (&'a str, T)>) -> Result<ByType<T>, Rejection> {
    let mut sorted = [None, None, None];
    for (kind, part) in parts {
        let unknown = || invalid(format!("quotas are by user and client-id, not by {kind:.100}"));
        let at = TYPES.iter().position(|it| *it == kind).ok_or_else(unknown)?;
        if sorted[at].replace(part).is_some() {
            return Err(invalid(format!("the entity type {kind} is named twice")));
        }
    }
    Ok(sorted)
}

fn name(given: &Option<StrBytes>) -> EntityName {
    given.as_ref().map_or(EntityName::Default, |name| EntityName::Named(name.as_str().into()))
}

pub async fn describe(
    client: Arc<Client>,
    request: DescribeClientQuotasRequest,
    _version: i16,
) -> DescribeClientQuotasResponse {
    let filter = filter(&request);
    let (error_code, error_message) = verdict(&filter);
    let mut reply =
        message!(DescribeClientQuotasResponse { error_code, error_message, entries: None });
    if let Ok(filter) = filter {
        let selected = |(entity, _): &(&QuotaEntity, _)| {
            filter.iter().zip([&entity.user, &entity.client_id, &None]).all(|pair| match pair {
                (None, found) => found.is_none() || !request.strict,
                (Some(None), found) => found.is_some(),
                (Some(wanted), found) => wanted == found,
            })
        };
        let image = current(&client.broker).await;
        reply.entries = Some(image.security().quotas().filter(selected).map(entry).collect());
    }
    reply
}

/// For each type that is asked about, the name that it must have, or `None` for any.
fn filter(request: &DescribeClientQuotasRequest) -> Result<ByType<Option<EntityName>>, Rejection> {
    let parts = request.components.iter().map(|part| {
        let wanted = match (part.match_type, &part.match_) {
            (0, Some(_)) | (1, None) => Some(name(&part.match_)),
            (2, None) => None,
            _ => return Err(invalid("a filter has a name, or asks for the default or for any")),
        };
        Ok((part.entity_type.as_str(), wanted))
    });
    by_type(parts.collect::<Result<Vec<_>, _>>()?.into_iter())
}

fn entry((entity, rates): (&QuotaEntity, &Rates)) -> described::EntryData {
    use described::{EntityData, EntryData, ValueData};
    let parts = TYPES.iter().zip([&entity.user, &entity.client_id]).filter_map(|(&kind, name)| {
        let entity_name = match name.as_ref()? {
            EntityName::Default => None,
            EntityName::Named(name) => Some((&**name).into()),
        };
        Some(message!(EntityData { entity_type: kind.into(), entity_name }))
    });
    let values = rates
        .iter()
        .map(|(kind, &rate)| message!(ValueData { key: kind.name().into(), value: rate as f64 }));
    message!(EntryData { entity: parts.collect(), values: values.collect() })
}

pub async fn alter(
    client: Arc<Client>,
    request: AlterClientQuotasRequest,
    _version: i16,
) -> AlterClientQuotasResponse {
    use altered::{EntityData, EntryData};
    let wanted = Each::from_iter(request.entries.iter().map(change));
    let (dry, propose) = (request.validate_only, |entities| AlterQuotas { entities });
    let outcomes = Plan::of(0, dry).propose_each(&client.broker, wanted.clone(), propose).await;
    for (wanted, outcome) in wanted.iter().zip(&outcomes) {
        if let (Ok((entity, rates)), Ok(()), false) = (wanted, outcome, dry) {
            let by = client.caller.principal.as_str();
            tracing::info!(by, ?rates, "changed the quotas of {entity}");
        }
    }
    let entries = request.entries.into_iter().zip(outcomes).map(|(entry, outcome)| {
        let (error_code, error_message) = verdict(&outcome);
        let echo = |it: asked::EntityData| {
            message!(EntityData { entity_type: it.entity_type, entity_name: it.entity_name })
        };
        let entity = entry.entity.into_iter().map(echo).collect();
        message!(EntryData { error_code, error_message, entity })
    });
    message!(AlterClientQuotasResponse { entries: entries.collect() })
}

fn change(entry: &asked::EntryData) -> Result<(QuotaEntity, Vec<RateChange>), Rejection> {
    let parts = entry.entity.iter().map(|it| (it.entity_type.as_str(), name(&it.entity_name)));
    let [user, client_id, None] = by_type(parts)? else {
        return Err(invalid("there are no quotas by ip; see limits.connections_per_address"));
    };
    let rates = entry.ops.iter().map(rate).collect::<Result<_, _>>()?;
    Ok((QuotaEntity { user, client_id }, rates))
}

fn rate(op: &asked::OpData) -> Result<RateChange, Rejection> {
    let (key, names) = (op.key.as_str(), QuotaKind::ALL.map(QuotaKind::name));
    let unknown = || invalid(format!("the quotas are {}; {key:.100} is none", names.join(" and ")));
    let kind = QuotaKind::ALL.into_iter().find(|kind| kind.name() == key).ok_or_else(unknown)?;
    match op.value {
        _ if op.remove => Ok((kind, None)),
        rate if (1.0..=i64::MAX as f64).contains(&rate) && rate.fract() == 0.0 => {
            Ok((kind, Some(rate as u64)))
        }
        _ => Err(invalid(format!("{key} takes bytes a second, as a whole number from 1 up"))),
    }
}
