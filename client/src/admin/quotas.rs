//! How fast users and clients may produce and fetch.

use std::collections::BTreeMap;
use std::fmt;

use larch_protocol::message;
use larch_protocol::wire::alter_client_quotas_request::{EntityData, EntryData, OpData};
use larch_protocol::wire::{
    AlterClientQuotasRequest, DescribeClientQuotasRequest, DescribeClientQuotasResponse,
    describe_client_quotas_response as described,
};

use super::Admin;
use crate::Result;
use crate::error::{check, left_out};

const USER: &str = "user";
const CLIENT_ID: &str = "client-id";

/// Whom a quota is for: a user, a client id, or the two together.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct QuotaEntity {
    pub user: Option<QuotaName>,
    pub client_id: Option<QuotaName>,
}

/// A user or a client id in a quota.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QuotaName {
    /// Each that has no quota of its own.
    Default,
    /// This one.
    Named(String),
}

/// What a quota limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Rate {
    Produce,
    Fetch,
}

/// The quotas of one entity.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quota {
    /// Whom they are for.
    pub entity: QuotaEntity,
    /// Bytes a second, on each broker.
    pub rates: BTreeMap<Rate, u64>,
}

impl Rate {
    /// Both.
    pub const ALL: [Rate; 2] = [Rate::Produce, Rate::Fetch];

    /// Kafka's name for it.
    pub fn key(self) -> &'static str {
        match self {
            Rate::Produce => "producer_byte_rate",
            Rate::Fetch => "consumer_byte_rate",
        }
    }
}

impl QuotaEntity {
    fn parts(&self) -> impl Iterator<Item = (&'static str, Option<&str>)> {
        let both = [(USER, &self.user), (CLIENT_ID, &self.client_id)];
        both.into_iter().filter_map(|(kind, name)| match name.as_ref()? {
            QuotaName::Default => Some((kind, None)),
            QuotaName::Named(name) => Some((kind, Some(name.as_str()))),
        })
    }
}

impl fmt::Display for QuotaEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts().map(|(kind, name)| match name {
            Some(name) => format!("{kind} {name:?}"),
            None => format!("the default {kind}"),
        });
        f.write_str(&parts.collect::<Vec<_>>().join(" with "))
    }
}

impl Admin {
    /// Every quota on bytes, by entity. Apache Kafka's other kinds are left out.
    pub async fn quotas(&self) -> Result<Vec<Quota>> {
        self.ask_any(&DescribeClientQuotasRequest::default(), listed).await
    }

    /// Sets the rates that have a value, in bytes a second, and removes the others.
    pub async fn alter_quota(
        &self,
        entity: &QuotaEntity,
        changes: &[(Rate, Option<u64>)],
    ) -> Result<()> {
        let parts = entity.parts().map(|(kind, name)| {
            message!(EntityData { entity_type: kind.into(), entity_name: name.map(Into::into) })
        });
        let ops = changes.iter().map(|&(rate, bytes)| {
            let (value, remove) = (bytes.unwrap_or(0) as f64, bytes.is_none());
            message!(OpData { key: rate.key().into(), value, remove })
        });
        let entries = vec![message!(EntryData { entity: parts.collect(), ops: ops.collect() })];
        self.ask_controller(&message!(AlterClientQuotasRequest { entries }), |from, reply| {
            let subject = format_args!("the quota of {entity}");
            let result = reply.entries.first().ok_or_else(|| left_out(from, subject))?;
            check(from, subject, result.error_code, result.error_message.as_deref())
        })
        .await?;

        self.settle(|broker| async move {
            let reply = broker.send(&DescribeClientQuotasRequest::default()).await?;
            let own = listed(broker.address(), reply)?.into_iter().find(|it| it.entity == *entity);
            let rates = own.map(|own| own.rates).unwrap_or_default();
            Ok(changes.iter().all(|(rate, bytes)| rates.get(rate) == bytes.as_ref()))
        })
        .await;
        Ok(())
    }
}

fn listed(from: &str, reply: DescribeClientQuotasResponse) -> Result<Vec<Quota>> {
    check(from, "quotas", reply.error_code, reply.error_message.as_deref())?;
    let all = reply.entries.iter().flatten().map(quota);
    let mut all: Vec<_> = all.filter(|quota| !quota.rates.is_empty()).collect();
    all.sort_by(|a, b| a.entity.cmp(&b.entity));
    Ok(all)
}

fn quota(entry: &described::EntryData) -> Quota {
    let name = |kind| {
        let part = entry.entity.iter().find(|part| part.entity_type.as_str() == kind)?;
        let named = part.entity_name.as_ref().map(|name| QuotaName::Named(name.to_string()));
        Some(named.unwrap_or(QuotaName::Default))
    };
    let rates = Rate::ALL.into_iter().filter_map(|rate| {
        let found = entry.values.iter().find(|it| it.key.as_str() == rate.key())?;
        Some((rate, found.value as u64))
    });
    Quota {
        entity: QuotaEntity { user: name(USER), client_id: name(CLIENT_ID) },
        rates: rates.collect(),
    }
}
