//! A throwaway certificate authority, and a server certificate for loopback.

use std::fs;
use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};

/// The paths of three PEM files.
#[derive(Clone, Debug)]
pub struct Pki {
    /// The authority's certificate, for clients to trust.
    pub ca: PathBuf,
    /// The server's certificate.
    pub cert: PathBuf,
    /// The server's key, as PKCS #8.
    pub key: PathBuf,
}

impl Pki {
    /// Writes a new authority into `dir`, with a certificate for `127.0.0.1` and `localhost`.
    pub fn create(dir: &Path) -> Pki {
        Pki::for_hosts(dir, &["127.0.0.1", "localhost"])
    }

    /// Writes a new authority into `dir`, with a certificate for `hosts`.
    pub fn for_hosts(dir: &Path, hosts: &[&str]) -> Pki {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "Larch test authority");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap());
        let authority = authority.unwrap();

        let hosts: Vec<String> = hosts.iter().map(|&host| host.into()).collect();
        let mut server = CertificateParams::new(hosts).unwrap();
        server.distinguished_name.push(DnType::CommonName, "Larch test server");
        server.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().unwrap();
        let cert = server.signed_by(&key, &authority).unwrap();

        fs::create_dir_all(dir).unwrap();
        let write = |name, pem: String| {
            fs::write(dir.join(name), pem).unwrap();
            dir.join(name)
        };
        Pki {
            ca: write("ca.pem", authority.pem()),
            cert: write("node.pem", cert.pem()),
            key: write("node.key", key.serialize_pem()),
        }
    }

    /// Copies the three files into `dir`.
    pub(crate) fn copy_into(&self, dir: &Path) -> Pki {
        let copy = |from: &Path| {
            let to = dir.join(from.file_name().unwrap());
            fs::copy(from, &to).unwrap();
            to
        };
        Pki { ca: copy(&self.ca), cert: copy(&self.cert), key: copy(&self.key) }
    }
}
