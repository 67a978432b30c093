//! `[security]`, and the keys by which a listener asks who a client is.

use std::path::{Path, PathBuf};

use larch_protocol::sasl::Mechanism;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::Config;
use super::check::{Mistake, require, resolve};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Security {
    /// Whether a request needs an ACL that allows it.
    pub acls: bool,
    pub super_users: Vec<String>,
    pub bootstrap_user: Option<BootstrapUser>,
}

/// Made at a start that finds no user.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootstrapUser {
    pub name: String,
    pub password_file: PathBuf,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// Every client must show a certificate from one of these authorities.
    pub client_ca: Option<PathBuf>,
}

/// A mechanism that a listener offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sasl(pub Mechanism);

impl<'de> Deserialize<'de> for Sasl {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Sasl, D::Error> {
        let name = String::deserialize(from)?;
        name.parse().map(Sasl).map_err(|_| D::Error::unknown_variant(&name, &Mechanism::NAMES))
    }
}

impl Security {
    pub(super) fn check(&mut self, base: &Path) -> Result<(), Mistake> {
        for (at, principal) in self.super_users.iter().enumerate() {
            let (key, name) =
                (format!("security.super_users[{at}]"), principal.strip_prefix("User:"));
            let problem = "it must be `User:` and a name, such as \"User:admin\"";
            require(name.is_some_and(|name| !name.is_empty()), &key, problem)?;
            require(
                name != Some("*"),
                key,
                "it takes no wildcard; to allow all, set acls = false",
            )?;
        }
        let Some(user) = &mut self.bootstrap_user else { return Ok(()) };
        let key = "security.bootstrap_user.name";
        require(!user.name.starts_with("User:"), key, "give the name alone, without `User:`")?;
        larch_controller::check_user_name(&user.name)
            .map_err(|rejection| Mistake::new(key, rejection.message))?;
        resolve(&mut user.password_file, base, "security.bootstrap_user.password_file")
    }
}

impl Tls {
    /// `table` is where the configuration gives it.
    pub(super) fn resolve(&mut self, base: &Path, table: &str) -> Result<(), Mistake> {
        resolve(&mut self.cert, base, &format!("{table}.cert"))?;
        resolve(&mut self.key, base, &format!("{table}.key"))?;
        let key = format!("{table}.client_ca");
        self.client_ca.as_mut().map_or(Ok(()), |ca| resolve(ca, base, &key))
    }
}

/// What is allowed, and probably not meant.
pub(super) fn warnings(config: &Config) -> Vec<String> {
    let mut found = Vec::new();
    let peers_ca = config.cluster.as_ref().and_then(|it| it.tls.as_ref()).map(|it| &it.ca);
    for listener in &config.listeners {
        let name = &listener.name;
        let exposed = listener.tls.is_none() && !listener.bind.is_loopback();
        if exposed && listener.mechanisms().contains(&Mechanism::Plain) {
            found.push(format!(
                "the listener {name:?} offers PLAIN without TLS, so passwords cross the network \
                 as they are; set its `tls`, or offer only SCRAM"
            ));
        }
        let clients_ca = listener.tls.as_ref().and_then(|it| it.client_ca.as_ref());
        if clients_ca.is_some() && clients_ca == peers_ca {
            found.push(format!(
                "the listener {name:?} has cluster.tls.ca as its client_ca, so each of its \
                 clients can pass for a node; give the cluster an authority of its own"
            ));
        }
    }
    if config.security.acls && config.security.super_users.is_empty() {
        let problem = "security.acls is on and security.super_users is empty, so only those whom \
                       an ACL already allows can add one";
        found.push(problem.into());
    }
    found
}
