//! Certificates in both directions.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use larch_client::{ClientConfig, Connection, Error, Result, Tls};
use larch_protocol::tls::{load_certificates, load_private_key, provider};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;

use crate::socket::{greet, listen};

/// A certificate that is its own authority, and its key.
struct Identity {
    cert: PathBuf,
    key: PathBuf,
    _dir: TempDir,
}

fn identity(host: &str) -> Identity {
    self_signed(rcgen::CertificateParams::new([host.to_owned()]).unwrap())
}

fn self_signed(params: rcgen::CertificateParams) -> Identity {
    let (pair, dir) = (rcgen::KeyPair::generate().unwrap(), TempDir::new().unwrap());
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| dir.path().join(name));
    fs::write(&cert, params.self_signed(&pair).unwrap().pem()).unwrap();
    fs::write(&key, pair.serialize_pem()).unwrap();
    Identity { cert, key, _dir: dir }
}

/// Connects to a broker that shows `server`, and admits only `client`.
async fn connect(server: &Identity, client: &Identity, tls: Tls) -> Result<Connection> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(load_certificates(&client.cert).unwrap());
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(
            load_certificates(&server.cert).unwrap(),
            load_private_key(&server.key).unwrap(),
        );
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let address = listen(move |stream| {
        let accepting = acceptor.accept(stream).into_fallible();
        async {
            match accepting.await {
                Ok(mut stream) => greet(&mut stream).await,
                // Closing over unread bytes would reset the connection, and lose the alert.
                Err((_, mut tcp)) => {
                    drop((tcp.shutdown().await, tcp.read_to_end(&mut Vec::new()).await))
                }
            }
        }
    })
    .await;
    Connection::connect(&address, &ClientConfig::default().tls(tls)).await
}

#[tokio::test]
async fn a_client_certificate_is_shown_and_missed() {
    let [server, client, stranger] = ["127.0.0.1", "client", "stranger"].map(identity);
    let showing = |own: &Identity| Tls::mutual(Some(&server.cert), &own.cert, &own.key).unwrap();
    connect(&server, &client, showing(&client)).await.unwrap();
    for tls in [Tls::new(Some(&server.cert)).unwrap(), showing(&stranger)] {
        let error = connect(&server, &client, tls).await.unwrap_err();
        assert!(error.to_string().contains("--cert") && !error.is_retriable(), "{error}");
    }
    let mixed = Tls::mutual(Some(&server.cert), &client.cert, &stranger.key).unwrap_err();
    assert!(mixed.to_string().contains("the certificate's own key"), "{mixed}");
}

#[tokio::test]
async fn a_wrong_name_is_told_apart_from_a_wrong_authority() {
    let [server, other] = ["elsewhere.invalid", "other"].map(identity);
    let trusting = |ca: &Identity| connect(&server, &other, Tls::new(Some(&ca.cert)).unwrap());
    assert!(matches!(trusting(&server).await, Err(Error::WrongCertificateName { .. })));
    assert!(matches!(trusting(&other).await, Err(Error::UntrustedCertificate { .. })));
}

#[tokio::test]
async fn an_authoritys_own_certificate_is_trusted_only_if_given_current_and_for_this_host() {
    let authority = |host: &str, until_year| {
        let mut params = rcgen::CertificateParams::new([host.to_owned()]).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(until_year, 1, 1);
        self_signed(params)
    };
    let client = identity("client");
    let outcome = async |server: &Identity, trusted: &Identity| {
        let tls = Tls::mutual(Some(&trusted.cert), &client.cert, &client.key).unwrap();
        connect(server, &client, tls).await.map(drop).map_err(|error| error.to_string())
    };
    let [good, twin] = [(); 2].map(|()| authority("127.0.0.1", 4000));
    let (expired, elsewhere) = (authority("127.0.0.1", 2000), authority("elsewhere.invalid", 4000));
    assert_eq!(outcome(&good, &good).await, Ok(()));
    assert!(outcome(&twin, &good).await.unwrap_err().contains("not trusted"));
    assert!(outcome(&expired, &expired).await.unwrap_err().contains("renew"));
    assert!(outcome(&elsewhere, &elsewhere).await.unwrap_err().contains("another name"));
}
