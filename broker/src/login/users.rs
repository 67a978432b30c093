//! Checks logins against the users in the metadata.
//!
//! Invariant: a user who does not exist gets the same answers as a wrong password, for the same work.

use std::sync::Arc;

use larch_protocol::sasl::{Credential, Password, Scram};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::Semaphore;

use crate::broker::Broker;

/// What all logins share.
pub struct Logins {
    /// Anyone can ask for a password to be hashed, so that gets at most half of the cores.
    hashers: Arc<Semaphore>,
    /// SASL exchanges that ended in a refusal.
    pub failures: Counter,
}

impl Default for Logins {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Logins {
            hashers: Arc::new(Semaphore::new((cores / 2).max(1))),
            failures: Counter::default(),
        }
    }
}

/// The user's credential, or a decoy. The cluster's id makes a decoy the same on every node and
/// after every restart, and a client learns that id only once it is admitted.
pub(super) fn credential(broker: &Broker, user: &str, scram: Scram) -> Credential {
    let image = broker.image();
    let decoy = Credential::decoy(scram, image.cluster_id().to_string().as_bytes(), user);
    image.security().credential(user, scram).cloned().unwrap_or(decoy)
}

/// What the log calls `user`. A name that is nobody's may be a password in the wrong field.
pub fn name_for_log(broker: &Broker, user: &str) -> String {
    match broker.image().security().user(user) {
        Some(_) => format!("{user:?}"),
        None => "an unknown user".into(),
    }
}

/// Whether this is the user's password under either SCRAM mechanism. Callers take turns.
pub async fn check_password(broker: &Broker, user: &str, password: &str) -> bool {
    let turn = broker.logins.hashers.clone().acquire_owned().await.expect("it is never closed");
    let credentials = Scram::ALL.map(|scram| (scram, credential(broker, user, scram)));
    let password = Password::from(password);
    let check = move || {
        let _until_done = turn;
        credentials.map(|(scram, it)| it.matches(scram, password.expose())).contains(&true)
    };
    tokio::task::spawn_blocking(check).await.unwrap_or(false)
}
