//! A throwaway certificate authority, and the certificates that it issues.

use std::fs;
use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

/// The paths of three PEM files.
#[derive(Clone, Debug)]
pub struct Pki {
    /// The authority's certificate, for the other end to trust.
    pub ca: PathBuf,
    /// The holder's certificate.
    pub cert: PathBuf,
    /// The holder's key, as PKCS #8.
    pub key: PathBuf,
}

impl Pki {
    /// Writes a new authority into `dir`, with a certificate for `127.0.0.1` and `localhost`.
    pub fn create(dir: &Path) -> Pki {
        Pki::for_hosts(dir, &["127.0.0.1", "localhost"])
    }

    /// Writes a new authority into `dir`, with a certificate for `hosts`.
    pub fn for_hosts(dir: &Path, hosts: &[&str]) -> Pki {
        fs::create_dir_all(dir).unwrap();
        let (ca, key) = (dir.join("ca.pem"), KeyPair::generate().unwrap());
        fs::write(&ca, authority().self_signed(&key).unwrap().pem()).unwrap();
        fs::write(ca.with_extension("key"), key.serialize_pem()).unwrap();

        let hosts: Vec<String> = hosts.iter().map(|&host| host.into()).collect();
        let mut server = CertificateParams::new(hosts).unwrap();
        server.distinguished_name.push(DnType::CommonName, "Larch test server");
        issue(&ca, "node", server)
    }

    /// A client's certificate from the same authority, with the subject `CN=name`.
    pub fn client(&self, name: &str) -> Pki {
        self.client_with(name, |_| {})
    }

    /// As [`Pki::client`], but it expired long ago.
    pub fn expired_client(&self, name: &str) -> Pki {
        self.client_with(name, |client| client.not_after = rcgen::date_time_ymd(2001, 1, 1))
    }

    /// As [`Pki::client`], changed before it is signed.
    pub fn client_with(&self, name: &str, change: impl FnOnce(&mut CertificateParams)) -> Pki {
        let mut client = CertificateParams::default();
        client.distinguished_name = DistinguishedName::new();
        client.distinguished_name.push(DnType::CommonName, name);
        change(&mut client);
        issue(&self.ca, &format!("client-{name}"), client)
    }

    /// Copies the files into `dir`.
    pub fn copy_into(&self, dir: &Path) -> Pki {
        let copy = |from: &Path| {
            let to = dir.join(from.file_name().unwrap());
            fs::copy(from, &to).unwrap();
            to
        };
        copy(&self.ca.with_extension("key"));
        Pki { ca: copy(&self.ca), cert: copy(&self.cert), key: copy(&self.key) }
    }
}

fn authority() -> CertificateParams {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "Larch test authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    authority
}

/// Writes `stem.pem` and `stem.key` beside `ca`.
fn issue(ca: &Path, stem: &str, mut holder: CertificateParams) -> Pki {
    let signing = KeyPair::from_pem(&fs::read_to_string(ca.with_extension("key")).unwrap());
    let (issuer, key) = (Issuer::new(authority(), signing.unwrap()), KeyPair::generate().unwrap());
    holder.use_authority_key_identifier_extension = true;
    let write = |extension, pem: String| {
        let path = ca.with_file_name(format!("{stem}.{extension}"));
        fs::write(&path, pem).unwrap();
        path
    };
    Pki {
        ca: ca.into(),
        cert: write("pem", holder.signed_by(&key, &issuer).unwrap().pem()),
        key: write("key", key.serialize_pem()),
    }
}
