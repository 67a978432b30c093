//! Answers other nodes.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use larch_controller::PeerService;
use larch_protocol::tls::looks_like_tls;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{GREETING, Stream, read_frame, write_frame};
use crate::net::{Ending, HANDSHAKE_LIMIT, accept_each, accept_tls, tune};

const CONNECTIONS_MAX: usize = 4096;

pub(super) async fn serve(socket: TcpListener, tls: Option<TlsAcceptor>, service: PeerService) {
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    let run = |stream, peer: SocketAddr| {
        let (place, tls, service) =
            (places.clone().try_acquire_owned(), tls.clone(), service.clone());
        async move {
            let Err(ending) = match place {
                Ok(_held) => answer(stream, tls, service).await,
                Err(_) => Err(Ending::Refused("the cluster listener has too many open".into())),
            };
            ending.log(peer);
        }
    };
    accept_each(&socket, "cluster", run).await
}

async fn answer(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    service: PeerService,
) -> Result<Infallible, Ending> {
    let greeted = timeout(HANDSHAKE_LIMIT, greet(stream, tls)).await;
    let mut stream = greeted.map_err(|_| Ending::Refused("it never said who it is".into()))??;
    loop {
        let request = read_frame(&mut stream).await.map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidData => Ending::Refused(cause.to_string()),
            _ => Ending::Disconnected(cause),
        })?;
        let reply = service.handle(request).await.map_err(Ending::Refused)?;
        write_frame(&mut stream, reply).await.map_err(Ending::Disconnected)?;
    }
}

async fn greet(stream: TcpStream, tls: Option<TlsAcceptor>) -> Result<Box<dyn Stream>, Ending> {
    tune(&stream).map_err(Ending::Disconnected)?;
    let mut stream: Box<dyn Stream> = match tls {
        Some(acceptor) => Box::new(accept_tls(stream, &acceptor).await?),
        None => Box::new(stream),
    };
    let mut greeting = [0; GREETING.len()];
    stream.read_exact(&mut greeting).await.map_err(Ending::Disconnected)?;
    Err(Ending::Refused(match greeting {
        GREETING => return Ok(stream),
        [.., high, low] if greeting[..4] == GREETING[..4] => {
            format!(
                "the peer's framing is version {}, which is too new",
                u16::from_be_bytes([high, low])
            )
        }
        _ if looks_like_tls(&greeting) => {
            "the peer speaks TLS, and cluster.tls is not set here".into()
        }
        _ => "it is not a Larch node, and this is the cluster listener; clients use `listeners`"
            .into(),
    }))
}
