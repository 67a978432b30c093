//! `larch-admin user`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use larch_client::cli::{Failure, parse, password};
use larch_client::{Error, Mechanism, User};
use serde_json::json;

use crate::console::{Consent, Console, joined};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Create a user who can log in by every mechanism
    Create(NewPassword),
    /// Change a user's password
    SetPassword(NewPassword),
    /// Delete a user, and leave its ACLs and quotas
    Delete {
        #[arg(value_parser = parse::user)]
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// List the users
    List,
}

#[derive(Debug, Args)]
pub struct NewPassword {
    #[arg(value_parser = parse::user)]
    name: String,
    /// A file that holds the password; /dev/stdin reads a pipe
    #[arg(long, value_name = "FILE")]
    new_password_file: PathBuf,
}

impl Command {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        match self {
            Command::Create(new) => new.create(console).await,
            Command::SetPassword(new) => new.change(console).await,
            Command::Delete { name, consent } => delete(console, &name, &consent).await,
            Command::List => list(console).await,
        }
    }
}

impl NewPassword {
    async fn create(self, console: &Console) -> Result<(), Failure> {
        let (name, password) = (&self.name, password::from_file(&self.new_password_file)?);
        let admin = console.connect().await?.admin();
        match admin.user(name).await {
            Err(Error::NoSuchUser { .. }) => admin.set_password(name, &password).await?,
            Err(error) => return Err(error.into()),
            Ok(_) => {
                return Err(Failure::Failed(format!(
                    "user {name:?} exists already; use `larch-admin user set-password`"
                )));
            }
        }
        console.done(json!({"name": name, "created": true}), format!("created user {name:?}"))
    }

    async fn change(self, console: &Console) -> Result<(), Failure> {
        let (name, password) = (&self.name, password::from_file(&self.new_password_file)?);
        let admin = console.connect().await?.admin();
        admin.user(name).await?;
        admin.set_password(name, &password).await?;
        let note = format!("changed the password of user {name:?}");
        console.done(json!({"name": name, "changed": true}), note)
    }
}

async fn delete(console: &Console, name: &str, consent: &Consent) -> Result<(), Failure> {
    let admin = console.connect().await?.admin();
    admin.user(name).await?;
    console
        .confirm_on_terminal(consent, format!("user {name:?} will no longer be able to log in"))?;
    admin.delete_user(name).await?;
    console.done(json!({"name": name, "deleted": true}), format!("deleted user {name:?}"))
}

async fn list(console: &Console) -> Result<(), Failure> {
    let users = console.connect().await?.admin().users().await?;
    let mechanisms = |user: &User| -> Vec<_> {
        user.credentials.iter().map(|&(scram, _)| Mechanism::Scram(scram).name()).collect()
    };
    let json = users.iter().map(|it| json!({"name": it.name, "mechanisms": mechanisms(it)}));
    let rows = users.iter().map(|it| [it.name.clone(), joined(&mechanisms(it))]);
    console.show(json.collect(), ["USER", "MECHANISMS"], rows)
}
