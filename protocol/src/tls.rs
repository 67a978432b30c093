//! The TLS pieces that both ends share: the provider, PEM files, and telling TLS from plaintext.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// A PEM file that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot load {what} from {}: {cause}", path.display())]
pub struct PemError {
    what: &'static str,
    path: PathBuf,
    cause: String,
}

/// The cryptography behind every connection. Pass it to `builder_with_provider`, so that a
/// program which links another provider as well still works.
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Reads every certificate in a PEM file; there must be at least one.
pub fn load_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, PemError> {
    load("a certificate", path, |text| {
        let all: Vec<_> = CertificateDer::pem_slice_iter(text).collect::<Result<_, _>>()?;
        if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) }
    })
}

/// Reads the first private key in a PEM file.
pub fn load_private_key(path: &Path) -> Result<PrivateKeyDer<'static>, PemError> {
    load("a private key", path, PrivateKeyDer::from_pem_slice)
}

fn load<T>(
    what: &'static str,
    path: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, pem::Error>,
) -> Result<T, PemError> {
    let fail = |cause| PemError { what, path: path.to_owned(), cause };
    let text = std::fs::read(path).map_err(|cause| fail(format!("{cause}; check the path")))?;
    parse(text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&text)).map_err(|cause| {
        fail(match cause {
            pem::Error::NoItemsFound => "the file holds none; give an unencrypted PEM file".into(),
            other => format!("{other}; give an unencrypted PEM file"),
        })
    })
}

/// Whether a connection's first bytes are a TLS handshake or alert. As a Kafka frame they would
/// claim over 300 MiB.
pub fn looks_like_tls(first: &[u8]) -> bool {
    matches!(first, [0x15 | 0x16, 0x03, 0x00..=0x04, ..])
}
