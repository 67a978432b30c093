//! Where the brokers are, how to reach them, and how long to wait for them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use larch_protocol::sasl::{Mechanism, Password, Scram};
use larch_protocol::tls::{load_certificates, load_private_key, provider};
use rustls::RootCertStore;

use crate::trust::Trusted;
use crate::{Error, Result};

/// The settings that every connection shares.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientConfig {
    pub(crate) brokers: Vec<String>,
    pub(crate) client_id: String,
    pub(crate) tls: Option<Tls>,
    pub(crate) login: Option<Login>,
    pub(crate) timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) request_timeout: Duration,
    pub(crate) reply_bytes_max: usize,
}

impl Default for ClientConfig {
    /// Plaintext to `127.0.0.1:9092`.
    fn default() -> Self {
        ClientConfig::new("127.0.0.1:9092")
    }
}

impl ClientConfig {
    /// Plaintext to `brokers`: one or more `host:port`, with commas between them. Any one of
    /// them is enough to find the rest. A missing port means 9092.
    pub fn new(brokers: &str) -> Self {
        let brokers = brokers.split(',').map(str::trim).filter(|address| !address.is_empty());
        ClientConfig {
            brokers: brokers.map(str::to_owned).collect(),
            client_id: "larch".into(),
            tls: None,
            login: None,
            timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(10),
            request_timeout: Duration::from_secs(30),
            reply_bytes_max: 128 << 20,
        }
    }

    /// The name that brokers log for this client. Default: `larch`.
    pub fn client_id(self, client_id: impl Into<String>) -> Self {
        Self { client_id: client_id.into(), ..self }
    }

    /// Speaks TLS to every broker.
    pub fn tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Logs in to every broker by SASL.
    pub fn login(self, login: Login) -> Self {
        Self { login: Some(login), ..self }
    }

    /// How long a look-up or an admin call may take, retries included. Default: 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long one connection may take to come about, and how long the first contact with the
    /// cluster is retried. Default: 10 s.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// How long a connection waits for its next reply before it closes. Default: 30 s.
    pub fn request_timeout(self, request_timeout: Duration) -> Self {
        Self { request_timeout, ..self }
    }

    /// The largest reply that a connection takes; a larger one closes it. Default: 128 MiB.
    pub fn reply_bytes_max(self, reply_bytes_max: usize) -> Self {
        Self { reply_bytes_max, ..self }
    }
}

/// A user and a password, which `Debug` does not show.
#[derive(Clone, Debug)]
#[must_use]
pub struct Login {
    pub(crate) user: String,
    pub(crate) password: Password,
    pub(crate) mechanism: Mechanism,
}

impl Login {
    /// Logs in by SCRAM-SHA-256.
    pub fn new(user: impl Into<String>, password: impl Into<Password>) -> Login {
        let mechanism = Mechanism::Scram(Scram::Sha256);
        Login { user: user.into(), password: password.into(), mechanism }
    }

    /// Uses another mechanism. PLAIN sends the password itself, so it belongs on TLS.
    pub fn mechanism(self, mechanism: Mechanism) -> Login {
        Login { mechanism, ..self }
    }
}

/// Whom a client trusts, and how it proves who it is.
#[derive(Clone, Debug)]
pub struct Tls(pub(crate) Arc<rustls::ClientConfig>);

impl Tls {
    /// Trusts the authorities in the PEM file `ca`, or without one the system's.
    pub fn new(ca: Option<&Path>) -> Result<Tls> {
        Ok(Tls::from_rustls(Arc::new(trusting(ca)?.with_no_client_auth())))
    }

    /// As [`Tls::new`], and shows the certificate in `cert` to brokers that ask for one.
    pub fn mutual(ca: Option<&Path>, cert: &Path, key: &Path) -> Result<Tls> {
        let chain = load_certificates(cert).map_err(invalid)?;
        let secret = load_private_key(key).map_err(invalid)?;
        let config = trusting(ca)?.with_client_auth_cert(chain, secret).map_err(|cause| {
            let (cert, key) = (cert.display(), key.display());
            invalid(format!(
                "cannot use {cert} with {key}: {cause}; give the certificate's own key"
            ))
        })?;
        Ok(Tls::from_rustls(Arc::new(config)))
    }

    /// Uses a configuration that the caller has built.
    pub fn from_rustls(config: Arc<rustls::ClientConfig>) -> Tls {
        Tls(config)
    }
}

type Trusting = rustls::ConfigBuilder<rustls::ClientConfig, rustls::client::WantsClientCert>;

fn trusting(ca: Option<&Path>) -> Result<Trusting> {
    let builder = rustls::ClientConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions().map_err(invalid)?;
    let Some(path) = ca else {
        // With no roots at all, the handshake fails with the message that asks for a CA file.
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(builder.with_root_certificates(roots));
    };
    let trusted = Trusted::new(load_certificates(path).map_err(invalid)?).map_err(|cause| {
        invalid(format!("cannot trust {}: {cause}; give a CA's PEM file", path.display()))
    })?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(trusted)))
}

fn invalid(cause: impl ToString) -> Error {
    Error::Invalid(cause.to_string())
}

/// Splits `host:port`, `[v6]:port` or a bare host.
pub(crate) fn split_address(address: &str) -> Result<(&str, u16)> {
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if !address.ends_with(']') => (host, port.parse().ok()),
        _ => (address, Some(9092)),
    };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    match port {
        Some(port) if !host.is_empty() && !host.contains(['/', ' ']) => Ok((host, port)),
        _ => Err(invalid(format!("{address:?} is not a broker's address; write it as host:port"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_perhaps_a_port() {
        assert_eq!(split_address("a.example:1").unwrap(), ("a.example", 1));
        assert_eq!(split_address("[::1]:7").unwrap(), ("::1", 7));
        assert_eq!(split_address("[::1]").unwrap(), ("::1", 9092));
        assert_eq!(split_address("larch").unwrap(), ("larch", 9092));
        for bad in [":1", "a:", "a:70000", "a:b", "SSL://a:1"] {
            assert!(split_address(bad).is_err(), "{bad}");
        }
    }
}
