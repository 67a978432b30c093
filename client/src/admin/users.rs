//! Users, who are their SCRAM credentials. A password is salted here, and never sent.

use larch_protocol::sasl::Credential;
use larch_protocol::wire::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use larch_protocol::wire::describe_user_scram_credentials_request::UserName;
use larch_protocol::wire::{
    AlterUserScramCredentialsRequest, DescribeUserScramCredentialsRequest,
    DescribeUserScramCredentialsResponse,
};
use larch_protocol::{ErrorCode, message};

use super::Admin;
use crate::error::{check, left_out};
use crate::{Error, Mechanism, Password, Result, Scram};

/// A user.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct User {
    /// Its name.
    pub name: String,
    /// The hashes that it has a credential for, each with its iterations.
    pub credentials: Vec<(Scram, u32)>,
}

impl Admin {
    /// Every user, by name.
    pub async fn users(&self) -> Result<Vec<User>> {
        self.ask_any(&message!(DescribeUserScramCredentialsRequest { users: None }), listed).await
    }

    /// One user, or [`Error::NoSuchUser`].
    pub async fn user(&self, name: &str) -> Result<User> {
        let finding = |from: &str, reply| {
            let missing = || Error::NoSuchUser { address: from.to_owned(), user: name.to_owned() };
            listed(from, reply)?.pop().ok_or_else(missing)
        };
        self.ask_any(&describe(name), finding).await
    }

    /// Gives a user this password for both SCRAM mechanisms, creating the user if need be. It takes
    /// a request for each, so after an error one may have it and the other not.
    pub async fn set_password(&self, name: &str, password: &Password) -> Result<()> {
        let changes = Scram::ALL.map(|scram| {
            let (salt, iterations) = (Credential::random_salt(), Credential::ITERATIONS_DEFAULT);
            let upsertions = vec![message!(ScramCredentialUpsertion {
                name: name.into(),
                mechanism: scram.to_wire(),
                iterations: iterations as i32,
                salted_password: scram.salt_password(password.expose(), &salt, iterations).into(),
                salt: salt.into(),
            })];
            (scram, message!(AlterUserScramCredentialsRequest { upsertions }))
        });
        self.alter_user(name, changes.into(), Scram::ALL.len()).await
    }

    /// Deletes a user. Its connections stay open, and its ACLs and quotas stay.
    pub async fn delete_user(&self, name: &str) -> Result<()> {
        let change = |(scram, _): (Scram, u32)| {
            let deletion =
                message!(ScramCredentialDeletion { name: name.into(), mechanism: scram.to_wire() });
            (scram, message!(AlterUserScramCredentialsRequest { deletions: vec![deletion] }))
        };
        let changes = self.user(name).await?.credentials.into_iter().map(change);
        self.alter_user(name, changes.collect(), 0).await
    }

    /// Kafka takes one change to a user in a request. These leave it with `left` credentials.
    async fn alter_user(
        &self,
        name: &str,
        mut changes: Vec<(Scram, AlterUserScramCredentialsRequest)>,
        left: usize,
    ) -> Result<()> {
        // A client that changes itself has to be able to log in until the last request.
        let own = self.client.config().login.as_ref().map(|login| login.mechanism);
        changes.sort_by_key(|&(scram, _)| own == Some(Mechanism::Scram(scram)));
        for (_, request) in &changes {
            self.ask_controller(request, |from, reply| {
                let subject = format_args!("user {name:?}");
                let result = reply.results.first().ok_or_else(|| left_out(from, subject))?;
                match ErrorCode(result.error_code) {
                    // An earlier try has deleted it.
                    ErrorCode::RESOURCE_NOT_FOUND => Ok(()),
                    code => check(from, subject, code.0, result.error_message.as_deref()),
                }
            })
            .await?;
        }
        let request = &describe(name);
        self.settle(|broker| async move {
            let user = listed(broker.address(), broker.send(request).await?)?.pop();
            Ok(user.map_or(0, |user| user.credentials.len()) == left)
        })
        .await;
        Ok(())
    }
}

fn describe(name: &str) -> DescribeUserScramCredentialsRequest {
    let users = Some(vec![message!(UserName { name: name.into() })]);
    message!(DescribeUserScramCredentialsRequest { users })
}

fn listed(from: &str, reply: DescribeUserScramCredentialsResponse) -> Result<Vec<User>> {
    check(from, "users", reply.error_code, reply.error_message.as_deref())?;
    let mut users = Vec::new();
    for it in reply.results.iter().filter(|it| it.error_code != ErrorCode::RESOURCE_NOT_FOUND.0) {
        let name = it.user.to_string();
        check(from, format_args!("user {name:?}"), it.error_code, it.error_message.as_deref())?;
        let known = it.credential_infos.iter().filter_map(|info| {
            Scram::from_wire(info.mechanism).zip(u32::try_from(info.iterations).ok())
        });
        let mut credentials: Vec<_> = known.collect();
        credentials.sort();
        users.push(User { name, credentials });
    }
    users.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(users)
}
