//! A broker's end of a connection.

use bytes::Bytes;
use larch_protocol::frame::{RequestHead, decode_request, encode_response};
use larch_protocol::message;
use larch_protocol::versions::Api;
use larch_protocol::wire::api_versions_response::ApiVersion;
use larch_protocol::wire::{ApiVersionsResponse, KafkaRequest, KafkaResponse};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub struct Request {
    pub head: RequestHead,
    pub frame: Bytes,
}

impl Request {
    /// `None` once the client has hung up.
    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> Option<Request> {
        let mut frame = vec![0; from.read_u32().await.ok()? as usize];
        from.read_exact(&mut frame).await.ok()?;
        Some(Request { head: RequestHead::parse(frame.first_chunk()?), frame: frame.into() })
    }

    pub fn decode<R: KafkaRequest>(&self) -> R {
        decode_request(self.frame.clone(), self.head.version).unwrap()
    }

    pub fn reply(&self, response: &impl KafkaResponse) -> Bytes {
        encode_response(self.head.correlation_id, response, self.head.version).unwrap()
    }
}

/// Every request that Larch serves, with its versions up to `highest`.
pub fn versions(highest: i16) -> ApiVersionsResponse {
    let listed = |api: &Api| message!(ApiVersion { api_key: api.key(), max_version: highest });
    message!(ApiVersionsResponse {
        api_keys: Api::ALL
            .iter()
            .map(listed)
            .chain(
                [24, 25, 26, 28]
                    .map(|api_key| message!(ApiVersion { api_key, max_version: highest }))
            )
            .collect()
    })
}

/// Answers the client's ApiVersions.
pub async fn greet(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    let request = Request::read(stream).await.unwrap();
    stream.write_all(&request.reply(&versions(99))).await.unwrap();
    stream.flush().await.unwrap();
}

/// Runs `serve` for each connection to the address that this returns.
pub async fn listen<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> String
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            stream.set_nodelay(true).unwrap();
            tokio::spawn(serve(stream));
        }
    });
    address
}
