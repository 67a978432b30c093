//! DescribeUserScramCredentials and AlterUserScramCredentials. No reply holds a salt or a key.

use std::collections::BTreeMap;
use std::sync::Arc;

use larch_controller::{AlterUsers, CredentialChange, Credentials, Each, Rejection};
use larch_protocol::sasl::{Credential, Scram};
use larch_protocol::wire::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use larch_protocol::wire::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use larch_protocol::wire::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use larch_protocol::wire::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};
use larch_protocol::{ErrorCode, message};

use super::acls::current;
use super::topics::Plan;
use super::{Client, verdict};

pub async fn describe(
    client: Arc<Client>,
    request: DescribeUserScramCredentialsRequest,
    _version: i16,
) -> DescribeUserScramCredentialsResponse {
    let image = current(&client.broker).await;
    let security = image.security();
    let mut found = BTreeMap::new();
    for name in request.users.iter().flatten().map(|user| user.name.as_str()) {
        let missing = || Rejection::new(ErrorCode::RESOURCE_NOT_FOUND, "there is no such user");
        let twice = || Rejection::new(ErrorCode::DUPLICATE_RESOURCE, "the user is named twice");
        let outcome = found.entry(name).and_modify(|it| *it = Err(twice()));
        outcome.or_insert_with(|| security.user(name).ok_or_else(missing));
    }
    if found.is_empty() {
        found.extend(security.users().map(|(name, it)| (name.as_str(), Ok(it))));
    }
    message!(DescribeUserScramCredentialsResponse {
        error_message: None,
        results: found.into_iter().map(description).collect()
    })
}

fn description(
    (user, outcome): (&str, Result<&Credentials, Rejection>),
) -> DescribeUserScramCredentialsResult {
    let (error_code, error_message) = verdict(&outcome);
    let infos = outcome.into_iter().flatten().map(|(scram, it)| {
        message!(CredentialInfo { mechanism: scram.to_wire(), iterations: it.iterations as i32 })
    });
    message!(DescribeUserScramCredentialsResult {
        user: user.into(),
        error_code,
        error_message,
        credential_infos: infos.collect(),
    })
}

pub async fn alter(
    client: Arc<Client>,
    request: AlterUserScramCredentialsRequest,
    _version: i16,
) -> AlterUserScramCredentialsResponse {
    let dropped = |mechanism| scram(mechanism).map(|scram| (scram, None));
    let deletions = request.deletions.iter().map(|it| (&it.name, dropped(it.mechanism)));
    let upsertions = request.upsertions.iter().map(|it| (&it.name, upsertion(it)));
    let mut by_user = BTreeMap::<_, Each<_>>::new();
    for (name, change) in deletions.chain(upsertions) {
        by_user.entry(name.as_str()).or_default().push(change);
    }
    let wanted = by_user.iter().map(|(&name, changes)| {
        Ok((name.to_owned(), changes.iter().cloned().collect::<Result<_, _>>()?))
    });
    let propose = |users| AlterUsers { users };
    let outcomes = Plan::of(0, false).propose_each(&client.broker, wanted.collect(), propose).await;
    let results = by_user.into_keys().zip(outcomes).map(|(user, outcome)| {
        if outcome.is_ok() {
            tracing::info!(by = client.caller.principal.as_str(), user, "changed a user");
        }
        let (error_code, error_message) = verdict(&outcome);
        message!(AlterUserScramCredentialsResult { user: user.into(), error_code, error_message })
    });
    message!(AlterUserScramCredentialsResponse { results: results.collect() })
}

fn scram(mechanism: i8) -> Result<Scram, Rejection> {
    let why = || format!("{mechanism} is neither SCRAM-SHA-256 nor SCRAM-SHA-512");
    Scram::from_wire(mechanism)
        .ok_or_else(|| Rejection::new(ErrorCode::UNSUPPORTED_SASL_MECHANISM, why()))
}

fn upsertion(asked: &ScramCredentialUpsertion) -> Result<CredentialChange, Rejection> {
    let (scram, salted) = (scram(asked.mechanism)?, &asked.salted_password);
    if salted.len() != scram.key_bytes() {
        let why = format!("a salted password has {} bytes in this mechanism", scram.key_bytes());
        return Err(Rejection::new(ErrorCode::UNACCEPTABLE_CREDENTIAL, why));
    }
    let iterations = u32::try_from(asked.iterations).unwrap_or(0);
    Ok((scram, Some(Credential::from_salted(scram, asked.salt.to_vec(), iterations, salted))))
}
