//! Certificates and keys, for clients' listeners and for the cluster's.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{anyhow, bail};
use larch_protocol::tls::{load_certificates, load_private_key, provider};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

use crate::config;

/// Loads a listener's certificate and key, and the authorities of its clients.
pub fn server_config(files: &config::Tls) -> anyhow::Result<Arc<ServerConfig>> {
    serving(&files.cert, &files.key, files.client_ca.as_deref().map(authorities).transpose()?)
}

/// Loads both ends of the cluster's TLS. Each shows this node's certificate, and asks the other
/// for one from the cluster's authority.
pub fn peer_configs(
    files: &config::PeerTls,
) -> anyhow::Result<(Arc<ServerConfig>, Arc<ClientConfig>)> {
    let roots = authorities(&files.ca)?;
    let server = serving(&files.cert, &files.key, Some(roots.clone()))?;
    let client = ClientConfig::builder_with_provider(provider());
    let client = client.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    let finish = |chain, key| client.with_client_auth_cert(chain, key);
    Ok((server, Arc::new(showing(&files.cert, &files.key, finish)?)))
}

fn authorities(path: &Path) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for authority in load_certificates(path)? {
        let ca = path.display();
        roots
            .add(authority)
            .map_err(|cause| anyhow!("cannot trust {ca}: {cause}; give a CA's PEM file"))?;
    }
    Ok(roots)
}

fn serving(
    cert: &Path,
    key: &Path,
    clients: Option<RootCertStore>,
) -> anyhow::Result<Arc<ServerConfig>> {
    let mutual = clients.is_some();
    let verifier = match clients {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(roots) => {
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build()?
        }
    };
    let builder = ServerConfig::builder_with_provider(provider());
    let builder =
        builder.with_safe_default_protocol_versions()?.with_client_cert_verifier(verifier);
    let mut config = showing(cert, key, |chain, key| builder.with_single_cert(chain, key))?;
    if mutual {
        // A resumed session shows no certificate, so it could outlive one, or its authority.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
    }
    Ok(Arc::new(config))
}

fn showing<C>(
    cert: &Path,
    key: &Path,
    finish: impl FnOnce(
        Vec<CertificateDer<'static>>,
        PrivateKeyDer<'static>,
    ) -> Result<C, rustls::Error>,
) -> anyhow::Result<C> {
    let (chain, secret) = (load_certificates(cert)?, load_private_key(key)?);
    chain.first().map_or(Ok(()), |leaf| check_dates(leaf, cert))?;
    finish(chain, secret).map_err(|cause| {
        let (cert, key) = (cert.display(), key.display());
        match cause {
            rustls::Error::InconsistentKeys(_) => anyhow!(
                "the private key in {key} does not match the certificate in {cert}; \
                 give the key that the certificate was issued for, and put that certificate first"
            ),
            _ => anyhow!(
                "cannot use the certificate in {cert} with the private key in {key}: {cause}; \
                 give an X.509 v3 certificate with an RSA, ECDSA or Ed25519 key"
            ),
        }
    })
}

/// The verifier looks at the dates before it looks for an issuer, so it needs no roots for this.
fn check_dates(leaf: &CertificateDer<'_>, path: &Path) -> anyhow::Result<()> {
    let Ok(leaf) = ParsedCertificate::try_from(leaf) else { return Ok(()) };
    let (none, now) = (RootCertStore::empty(), UnixTime::now());
    let Err(rustls::Error::InvalidCertificate(problem)) =
        verify_server_cert_signed_by_trust_anchor(&leaf, &none, &[], now, &[])
    else {
        return Ok(());
    };
    let Some(problem) = out_of_date(&problem) else { return Ok(()) };
    bail!(
        "the certificate in {} {problem}; renew it, or correct this machine's clock",
        path.display()
    )
}

/// What is wrong with a certificate's dates, if that is the problem.
pub(super) fn out_of_date(problem: &CertificateError) -> Option<String> {
    let date = |time: &UnixTime| {
        humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(time.as_secs()))
    };
    match problem {
        CertificateError::ExpiredContext { not_after, .. } => {
            Some(format!("expired at {}", date(not_after)))
        }
        CertificateError::NotValidYetContext { not_before, .. } => {
            Some(format!("is not valid until {}", date(not_before)))
        }
        _ => None,
    }
}
