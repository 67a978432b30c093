//! `security.bootstrap_user`: the first user, who can then make the others.

use std::{fs, io};

use anyhow::{Context, bail, ensure};
use larch_controller::BootstrapUser;
use larch_protocol::sasl::{Credential, Password, Scram};

use crate::config::{self, Config};

/// The proposal that makes the bootstrap user, if there is one. Once a node has run, the password
/// file may be deleted: that gives `None` too.
pub fn first_user(config: &Config) -> anyhow::Result<Option<BootstrapUser>> {
    let Some(config::BootstrapUser { name, password_file }) = &config.security.bootstrap_user
    else {
        return Ok(None);
    };
    let has_run = || fs::read_dir(&config.metadata_dir).is_ok_and(|mut it| it.next().is_some());
    let file = password_file.display();
    let password = match fs::read_to_string(password_file) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound && has_run() => return Ok(None),
        read => Password::from_file_text(&read.with_context(|| {
            format!("cannot read {file}, which is security.bootstrap_user.password_file")
        })?),
    };
    ensure!(!password.expose().is_empty(), "{file} is empty; write the password of {name:?} in it");
    if password.expose().contains(['\0', '\n']) {
        bail!("{file} must hold the password of {name:?} alone, as one line of UTF-8");
    }
    let credentials = Scram::ALL.map(|scram| (scram, Credential::new(scram, password.expose())));
    Ok(Some(BootstrapUser { name: name.clone(), credentials: credentials.into() }))
}
