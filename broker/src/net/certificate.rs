//! A TLS listener's certificate and key.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{anyhow, bail};
use larch_protocol::tls::{load_certificates, load_private_key, provider};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, RootCertStore, ServerConfig};

use crate::config;

/// Loads a listener's certificate and key.
pub fn server_config(files: &config::Tls) -> anyhow::Result<Arc<ServerConfig>> {
    let (chain, key) = (load_certificates(&files.cert)?, load_private_key(&files.key)?);
    chain.first().map_or(Ok(()), |leaf| check_dates(leaf, &files.cert))?;
    let builder = ServerConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
    let config = builder.with_single_cert(chain, key).map_err(|cause| {
        let (cert, key) = (files.cert.display(), files.key.display());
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
