//! The server's side of a TLS handshake, for every kind of listener.

use std::io;
use std::time::Duration;

use larch_protocol::tls::looks_like_tls;
use rustls::CertificateError;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::certificate::out_of_date;
use super::{Acceptor, Ending, tls};

/// A fatal `decode_error` alert, which tells a plaintext client what kind of port this is.
const TLS_ALERT: [u8; 7] = [0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 0x32];
/// How long a refused client has to read why.
const LINGER: Duration = Duration::from_secs(2);

/// A connection that is past its TLS handshake, if it has one.
pub enum Accepted {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

/// It waits for the client as long as the caller does.
pub async fn accept_tls(
    stream: TcpStream,
    acceptor: &Acceptor,
) -> Result<TlsStream<TcpStream>, Ending> {
    let mut first = [0x16, 0x03, 0x01];
    match stream.peek(&mut first).await.map_err(Ending::Disconnected)? {
        0 => return Err(Ending::Disconnected(io::ErrorKind::UnexpectedEof.into())),
        _ if looks_like_tls(&first) => {}
        _ => {
            // Closing with bytes unread would reset the connection and could lose the alert.
            let _best_effort = (stream.try_read(&mut [0; 1024]), stream.try_write(&TLS_ALERT));
            return Err(Ending::Refused("the client speaks plaintext, and this port TLS".into()));
        }
    }
    let roomy =
        |tls: &mut rustls::ServerConnection| tls.set_buffer_limit(Some(2 * tls::CHUNK_BYTES));
    match acceptor.current().accept_with(stream, roomy).into_fallible().await {
        Ok(stream) => Ok(stream),
        Err((cause, stream)) => {
            let _closed_or_not = tokio::time::timeout(LINGER, linger(stream)).await;
            Err(Ending::Refused(format!("TLS handshake: {}", explain(&cause))))
        }
    }
}

/// In TLS 1.3 a client sends its first request before it hears the verdict on its certificate.
/// A closed socket would answer that with a reset, which the client may see in place of the alert.
async fn linger(mut stream: TcpStream) -> io::Result<u64> {
    stream.shutdown().await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
}

fn explain(cause: &io::Error) -> String {
    let problem = match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(problem)) => problem,
        Some(rustls::Error::NoCertificatesPresented) => {
            return "the client showed no certificate, and this listener needs one".into();
        }
        _ => return cause.to_string(),
    };
    let problem = out_of_date(problem).unwrap_or_else(|| match problem {
        // The second is an issuer that only has the name of a trusted one.
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "is not signed by an authority that this listener trusts".into()
        }
        other => format!("cannot be used: {other}"),
    });
    format!("the client's certificate {problem}")
}
