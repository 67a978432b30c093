//! `larch-admin quota`.

use bytesize::ByteSize;
use clap::{ArgGroup, Args, Subcommand};
use larch_client::cli::Failure;
use larch_client::{Admin, Quota, QuotaEntity, QuotaName, Rate};
use serde_json::{Value, json};

use crate::console::{Console, or_dash};

/// How a default is shown, as in Kafka's tools.
const DEFAULT: &str = "<default>";

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Set a quota, in bytes a second on each broker
    #[command(group = ArgGroup::new("rates").required(true).multiple(true))]
    Set {
        #[command(flatten)]
        whom: Whom,
        /// How fast it may produce, such as 500KiB or 10MiB
        #[arg(long, value_name = "RATE", value_parser = rate, group = "rates")]
        produce: Option<u64>,
        /// How fast it may fetch
        #[arg(long, value_name = "RATE", value_parser = rate, group = "rates")]
        fetch: Option<u64>,
    },
    /// Remove both quotas, or the one that is named
    Remove {
        #[command(flatten)]
        whom: Whom,
        /// The quota on producing
        #[arg(long)]
        produce: bool,
        /// The quota on fetching
        #[arg(long)]
        fetch: bool,
    },
    /// List the quotas
    List,
}

#[derive(Debug, Args)]
#[group(required = true, multiple = true)]
pub struct Whom {
    /// For this user
    #[arg(long, value_name = "NAME", conflicts_with = "default_user")]
    for_user: Option<String>,
    /// For each user who has no quota of their own
    #[arg(long)]
    default_user: bool,
    /// For clients that give this id
    #[arg(long, value_name = "ID", conflicts_with = "default_client")]
    for_client: Option<String>,
    /// For each client id that has no quota of its own
    #[arg(long)]
    default_client: bool,
}

impl Whom {
    fn entity(self) -> QuotaEntity {
        let name = |named: Option<String>, default: bool| {
            named.map(QuotaName::Named).or(default.then_some(QuotaName::Default))
        };
        QuotaEntity {
            user: name(self.for_user, self.default_user),
            client_id: name(self.for_client, self.default_client),
        }
    }
}

fn rate(text: &str) -> Result<u64, &'static str> {
    // The wire carries a float, which holds every whole number up to here.
    const RATE_MAX: u64 = 1 << 53;
    let bytes = text.strip_suffix("/s").unwrap_or(text).parse::<ByteSize>().ok();
    let bytes = bytes.map(|it| it.as_u64()).filter(|bytes| (1..=RATE_MAX).contains(bytes));
    bytes.ok_or("give bytes a second, above zero, such as 500KiB or 10MiB")
}

impl Command {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        let admin = console.connect().await?.admin();
        match self {
            Command::Set { whom, produce, fetch } => {
                let (entity, both) = (whom.entity(), Rate::ALL.into_iter().zip([produce, fetch]));
                admin
                    .alter_quota(&entity, &Vec::from_iter(both.filter(|it| it.1.is_some())))
                    .await?;
                show(console, &Vec::from_iter(quota_of(&admin, &entity).await?))
            }
            Command::Remove { whom, produce, fetch } => {
                let entity = whom.entity();
                let held = quota_of(&admin, &entity).await?.map(|it| it.rates).unwrap_or_default();
                let named = |rate: &Rate| produce == fetch || produce == (*rate == Rate::Produce);
                let changes: Vec<_> = held.into_keys().filter(named).map(|it| (it, None)).collect();
                if changes.is_empty() {
                    let message =
                        format!("{entity} has no such quota; see `larch-admin quota list`");
                    return Err(Failure::Failed(message));
                }
                admin.alter_quota(&entity, &changes).await?;
                let keys = Vec::from_iter(changes.iter().map(|(rate, _)| rate.key()));
                let mut json = entity_json(&entity);
                json["removed"] = json!(keys);
                console.done(json, format!("removed {} of {entity}", keys.join(" and ")))
            }
            Command::List => show(console, &admin.quotas().await?),
        }
    }
}

async fn quota_of(admin: &Admin, entity: &QuotaEntity) -> Result<Option<Quota>, Failure> {
    Ok(admin.quotas().await?.into_iter().find(|quota| quota.entity == *entity))
}

fn show(console: &Console, quotas: &[Quota]) -> Result<(), Failure> {
    let json = quotas.iter().map(|quota| {
        let mut json = entity_json(&quota.entity);
        Rate::ALL.iter().for_each(|rate| json[rate.key()] = json!(quota.rates.get(rate)));
        json
    });
    let rows = quotas.iter().map(|Quota { entity, rates, .. }| {
        let [produce, fetch] = Rate::ALL
            .map(|rate| or_dash(rates.get(&rate).map(|&bytes| format!("{}/s", ByteSize(bytes)))));
        [or_dash(shown(&entity.user)), or_dash(shown(&entity.client_id)), produce, fetch]
    });
    console.show(json.collect(), ["USER", "CLIENT", "PRODUCE", "FETCH"], rows)
}

fn entity_json(entity: &QuotaEntity) -> Value {
    json!({"user": shown(&entity.user), "client_id": shown(&entity.client_id)})
}

fn shown(name: &Option<QuotaName>) -> Option<&str> {
    name.as_ref().map(|name| match name {
        QuotaName::Default => DEFAULT,
        QuotaName::Named(name) => name,
    })
}
