//! Opens a connection: TCP, TLS, ApiVersions, then a login. A wrong setting is told apart from an
//! absent broker here, so that it is reported at once instead of being retried.

use std::collections::HashMap;
use std::io;
use std::ops::RangeInclusive;

use bytes::Bytes;
use larch_protocol::wire::{ApiVersionsRequest, KafkaRequest};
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

pub(super) type Versions = HashMap<i16, RangeInclusive<i16>>;

pub(super) struct Dialer<'a> {
    pub address: &'a str,
    host: &'a str,
    port: u16,
    config: &'a ClientConfig,
}

impl<'a> Dialer<'a> {
    pub fn new(address: &'a str, config: &'a ClientConfig) -> Result<Self> {
        let (host, port) = split_address(address)?;
        Ok(Dialer { address, host, port, config })
    }

    pub async fn dial(&self) -> Result<(Box<dyn Stream>, Versions)> {
        let opening = async {
            let mut stream = self.open().await?;
            let versions = self.greet(&mut stream).await?;
            if let Some(login) = &self.config.login {
                self.log_in(&mut stream, &versions, login).await?;
            }
            Ok((stream, versions))
        };
        let patience = self.config.connect_timeout;
        let silent = |_| self.unreachable(format!("no answer within {patience:?}"));
        timeout(patience, opening).await.map_err(silent)?
    }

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
            let reply = self.ask(stream, &request, version).await?;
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

    /// Sends a request and reads its reply, before the connection has a pump.
    pub async fn ask(
        &self,
        stream: &mut impl Stream,
        request: &impl KafkaRequest,
        version: i16,
    ) -> Result<Bytes> {
        let frame = super::encode(&self.config.client_id.as_str().into(), request, version)?;
        let written = write_frame(stream, &frame).await;
        let address = self.address.to_owned();
        // A broker that refuses this client's certificate hangs up, which can fail the write. Its
        // reason is still there to be read.
        match (read_frame(stream, GREETING_BYTES_MAX).await, written) {
            (Err(ReadError::Io(cause)), _) | (Ok(_), Err(cause)) => Err(self.explain(&cause)),
            (Ok(reply), Ok(())) => Ok(reply),
            (Err(ReadError::Tls), _) => Err(Error::TlsRequired { address }),
            (Err(ReadError::Length(_)), _) => {
                let cause = "it is not Kafka's protocol; check the port".into();
                Err(Error::Protocol { address, cause })
            }
        }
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
            AlertReceived(AlertDescription::CertificateExpired) => {
                "this client's certificate has expired or is not valid yet; renew it (--cert)"
            }
            AlertReceived(
                AlertDescription::CertificateRequired
                | AlertDescription::BadCertificate
                | AlertDescription::CertificateUnknown
                | AlertDescription::DecryptError
                | AlertDescription::UnsupportedCertificate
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
