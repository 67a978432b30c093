//! Opens a connection: TCP, TLS, then ApiVersions. A wrong setting is told apart from an absent
//! broker here, so that it is reported at once instead of being retried.

use std::collections::HashMap;
use std::io;
use std::ops::RangeInclusive;

use larch_protocol::wire::ApiVersionsRequest;
use larch_protocol::{ErrorCode, message};
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::pump::{ReadError, describe, read_frame, write_frame};
use crate::config::split_address;
use crate::{ClientConfig, Error, Result};

/// Far above any list of versions, and far below what another protocol's greeting reads as.
const GREETING_BYTES_MAX: usize = 1 << 20;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

type Versions = HashMap<i16, RangeInclusive<i16>>;

pub(super) async fn dial(
    address: &str,
    config: &ClientConfig,
) -> Result<(Box<dyn Stream>, Versions)> {
    let (host, port) = split_address(address)?;
    let dialer = Dialer { address, host, port, config };
    let opening = async {
        let mut stream = dialer.open().await?;
        let versions = dialer.greet(&mut stream).await?;
        Ok((stream, versions))
    };
    let patience = config.connect_timeout;
    let silent = |_| dialer.unreachable(format!("no answer within {patience:?}"));
    timeout(patience, opening).await.map_err(silent)?
}

struct Dialer<'a> {
    address: &'a str,
    host: &'a str,
    port: u16,
    config: &'a ClientConfig,
}

impl Dialer<'_> {
    async fn tcp(&self) -> Result<TcpStream> {
        let stream = TcpStream::connect((self.host, self.port)).await;
        stream.and_then(|tcp| tcp.set_nodelay(true).map(|()| tcp)).map_err(|e| self.explain(&e))
    }

    async fn open(&self) -> Result<Box<dyn Stream>> {
        let tcp = self.tcp().await?;
        let Some(tls) = &self.config.tls else { return Ok(Box::new(tcp)) };
        let name = ServerName::try_from(self.host.to_owned()).map_err(|cause| {
            Error::Invalid(format!("TLS cannot check the host in {}: {cause}", self.address))
        })?;
        let error = match TlsConnector::from(tls.0.clone()).connect(name, tcp).await {
            Ok(stream) => return Ok(Box::new(stream)),
            Err(cause) => self.explain(&cause),
        };
        // A plaintext port just hangs up on a ClientHello, and so does a broker that is stopping.
        if error.is_retriable() && self.greet(&mut self.tcp().await?).await.is_ok() {
            return Err(Error::TlsNotOffered { address: self.address.to_owned() });
        }
        Err(error)
    }

    /// Version 3 names this software to the broker; every broker answers version 0.
    async fn greet(&self, stream: &mut impl Stream) -> Result<Versions> {
        let request = message!(ApiVersionsRequest {
            client_software_name: "larch".into(),
            client_software_version: env!("CARGO_PKG_VERSION").into(),
        });
        let address = self.address.to_owned();
        for (request, version) in [(request, 3), (ApiVersionsRequest::default(), 0)] {
            let frame = super::encode(&self.config.client_id.as_str().into(), &request, version)?;
            write_frame(stream, &frame).await.map_err(|cause| self.explain(&cause))?;
            let reply = match read_frame(stream, GREETING_BYTES_MAX).await {
                Ok(reply) => reply,
                Err(ReadError::Io(cause)) => return Err(self.explain(&cause)),
                Err(ReadError::Tls) => return Err(Error::TlsRequired { address }),
                Err(ReadError::Length(_)) => {
                    let cause = "it is not Kafka's protocol; check the port".into();
                    return Err(Error::Protocol { address, cause });
                }
            };
            // A refusal comes in the version 0 layout, whose code follows the correlation id.
            if reply.get(4..6) == Some(&ErrorCode::NONE.0.to_be_bytes()) {
                let apis = super::decode::<ApiVersionsRequest>(&address, reply, version)?.api_keys;
                return Ok(apis
                    .iter()
                    .map(|a| (a.api_key, a.min_version..=a.max_version))
                    .collect());
            }
        }
        Err(Error::Unsupported { address, request: "ApiVersionsRequest" })
    }

    fn explain(&self, cause: &io::Error) -> Error {
        use CertificateError::*;
        use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};

        let Some(tls) = cause.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>())
        else {
            return self.unreachable(describe(cause));
        };
        let address = self.address.to_owned();
        let step = match tls {
            InvalidCertificate(name @ (NotValidForName | NotValidForNameContext { .. })) => {
                return Error::WrongCertificateName { address, cause: name.to_string() };
            }
            InvalidCertificate(UnknownIssuer | BadSignature) => {
                let cause = "no authority that this client knows has signed it".into();
                return Error::UntrustedCertificate { address, cause };
            }
            _ if crate::trust::is_an_authority(tls) => {
                let cause =
                    "it is an authority's own, and is not itself among those trusted".into();
                return Error::UntrustedCertificate { address, cause };
            }
            InvalidCertificate(Expired | ExpiredContext { .. }) => "renew the broker's certificate",
            InvalidCertificate(_) => "check the broker's certificate, and this machine's clock",
            AlertReceived(
                AlertDescription::CertificateRequired
                | AlertDescription::BadCertificate
                | AlertDescription::CertificateUnknown
                | AlertDescription::DecryptError
                | AlertDescription::UnknownCA,
            ) => "the broker wants a client certificate that it trusts (--cert and --key-file)",
            InvalidMessage(_) => "the port does not speak TLS; check it",
            _ => "see the broker's log",
        };
        Error::Tls { address, cause: format!("{tls}; {step}") }
    }

    fn unreachable(&self, cause: String) -> Error {
        Error::Unreachable { address: self.address.to_owned(), cause }
    }
}
