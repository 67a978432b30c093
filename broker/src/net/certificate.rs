//! Certificates and keys, for clients' listeners and for the cluster's.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{anyhow, bail};
use larch_protocol::tls::{load_certificates, load_private_key, provider};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

use crate::config;

/// Loads a listener's certificate and key.
pub fn server_config(files: &config::Tls) -> anyhow::Result<Arc<ServerConfig>> {
    let builder = ServerConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
    showing(&files.cert, &files.key, |chain, key| builder.with_single_cert(chain, key))
}

/// Loads both ends of the cluster's TLS. Each shows this node's certificate, and asks the other
/// for one from the cluster's authority.
pub fn peer_configs(
    files: &config::PeerTls,
) -> anyhow::Result<(Arc<ServerConfig>, Arc<ClientConfig>)> {
    let mut roots = RootCertStore::empty();
    for authority in load_certificates(&files.ca)? {
        let ca = files.ca.display();
        roots
            .add(authority)
            .map_err(|cause| anyhow!("cannot trust {ca}: {cause}; give a CA's PEM file"))?;
    }
    let peers =
        WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider()).build()?;
    let server = ServerConfig::builder_with_provider(provider());
    let server = server.with_safe_default_protocol_versions()?.with_client_cert_verifier(peers);
    let client = ClientConfig::builder_with_provider(provider());
    let client = client.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    Ok((
        showing(&files.cert, &files.key, |chain, key| server.with_single_cert(chain, key))?,
        showing(&files.cert, &files.key, |chain, key| client.with_client_auth_cert(chain, key))?,
    ))
}

fn showing<C>(
    cert: &Path,
    key: &Path,
    finish: impl FnOnce(
        Vec<CertificateDer<'static>>,
        PrivateKeyDer<'static>,
    ) -> Result<C, rustls::Error>,
) -> anyhow::Result<Arc<C>> {
    let (chain, secret) = (load_certificates(cert)?, load_private_key(key)?);
    chain.first().map_or(Ok(()), |leaf| check_dates(leaf, cert))?;
    let config = finish(chain, secret).map_err(|cause| {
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
    })?;
    Ok(Arc::new(config))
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
    let date = |time: UnixTime| {
        humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(time.as_secs()))
    };
    let problem = match problem {
        CertificateError::ExpiredContext { not_after, .. } => {
            format!("expired at {}", date(not_after))
        }
        CertificateError::NotValidYetContext { not_before, .. } => {
            format!("is not valid until {}", date(not_before))
        }
        _ => return Ok(()),
    };
    bail!(
        "the certificate in {} {problem}; renew it, or correct this machine's clock",
        path.display()
    )
}
