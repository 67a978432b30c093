//! Answers other nodes.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use larch_controller::{PEER_MESSAGE_BYTES_MAX, PeerService};
use larch_protocol::tls::looks_like_tls;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{MAGIC, Purpose, Stream, read_frame, write_frame};
use crate::broker::Broker;
use crate::http::status;
use crate::net::{Accepted, Acceptor, Budget, Ending, Plain, Tls, accept_each, accept_tls, tune};
use crate::{heal, replication, transactions};

const CONNECTIONS_MAX: usize = 4096;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
/// What followers' connections may hold to encrypt in large chunks. Clients cannot use it up.
const RESERVE_BYTES: usize = 32 << 20;

struct Server {
    tls: Option<Acceptor>,
    service: PeerService,
    broker: Arc<OnceLock<Arc<Broker>>>,
    reserve: Arc<Budget>,
}

pub(super) async fn serve(
    socket: TcpListener,
    tls: Option<Acceptor>,
    service: PeerService,
    broker: Arc<OnceLock<Arc<Broker>>>,
) {
    let server = Arc::new(Server { tls, service, broker, reserve: Budget::new(RESERVE_BYTES) });
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    let run = |stream, peer: SocketAddr| {
        let (place, server) = (places.clone().try_acquire_owned(), server.clone());
        async move {
            let Err(ending) = match place {
                Ok(_held) => server.answer(stream).await,
                Err(_) => Err(Ending::Refused("the cluster listener has too many open".into())),
            };
            ending.log(peer);
        }
    };
    accept_each(&socket, "cluster", run).await
}

impl Server {
    async fn answer(&self, stream: TcpStream) -> Result<Infallible, Ending> {
        let greeted = timeout(HANDSHAKE_LIMIT, self.accept(stream)).await;
        let (stream, purpose) =
            greeted.map_err(|_| Ending::Refused("it never said who it is".into()))??;
        let boxed = |stream| -> Box<dyn Stream> {
            match stream {
                Accepted::Plain(stream) => Box::new(stream),
                Accepted::Tls(stream) => stream,
            }
        };
        Err(match purpose {
            Purpose::Calls => return self.take_calls(boxed(stream)).await,
            Purpose::Following => self.feed(stream, self.started()?).await,
            Purpose::Status => status::answer(boxed(stream), self.broker.get()).await,
            Purpose::Repair => heal::give(boxed(stream), self.started()?).await,
            Purpose::Transactions => {
                transactions::answer_peer(boxed(stream), self.started()?).await
            }
        })
    }

    async fn accept(&self, mut stream: TcpStream) -> Result<(Accepted, Purpose), Ending> {
        tune(&stream).map_err(Ending::Disconnected)?;
        let Some(acceptor) = &self.tls else {
            return greet(&mut stream).await.map(|purpose| (Accepted::Plain(stream), purpose));
        };
        let mut stream = Box::new(accept_tls(stream, acceptor).await?);
        greet(&mut stream).await.map(|purpose| (Accepted::Tls(stream), purpose))
    }

    async fn take_calls(&self, mut stream: impl Stream) -> Result<Infallible, Ending> {
        loop {
            let request = read_frame(&mut stream, PEER_MESSAGE_BYTES_MAX).await;
            let reply = self.service.handle(request.map_err(Ending::of_peer)?).await;
            let reply = reply.map_err(Ending::Refused)?;
            write_frame(&mut stream, reply).await.map_err(Ending::Disconnected)?;
        }
    }

    fn started(&self) -> Result<&Arc<Broker>, Ending> {
        let starting = || Ending::Disconnected(io::Error::other("this node is still starting"));
        self.broker.get().ok_or_else(starting)
    }

    async fn feed(&self, stream: Accepted, broker: &Broker) -> Ending {
        let (reserve, metrics) = (self.reserve.clone(), &broker.metrics);
        match stream {
            Accepted::Plain(stream) => {
                let (from, to) = stream.into_split();
                let to = Plain::new(to, reserve, metrics.sendfile_bytes());
                replication::serve(from, to, broker).await
            }
            Accepted::Tls(stream) => {
                let (from, to) = tokio::io::split(*stream);
                replication::serve(from, Tls::new(to, reserve, metrics.copy_bytes()), broker).await
            }
        }
    }
}

async fn greet(stream: &mut impl Stream) -> Result<Purpose, Ending> {
    let mut greeting = [0; 6];
    stream.read_exact(&mut greeting).await.map_err(Ending::Disconnected)?;
    use Purpose::*;
    let mut known = [Calls, Following, Status, Repair, Transactions].into_iter();
    known.find(|purpose| purpose.greeting() == greeting).ok_or_else(|| {
        Ending::Refused(match greeting {
            [.., purpose, version] if greeting[..4] == MAGIC => {
                format!(
                    "the peer's framing is version {version} of kind {purpose}, which is too new"
                )
            }
            _ if looks_like_tls(&greeting) => {
                "the peer speaks TLS, and cluster.tls is not set here".into()
            }
            _ => {
                "it is not a Larch node, and this is the cluster listener; clients use `listeners`"
                    .into()
            }
        })
    })
}
