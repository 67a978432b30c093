//! Pipelining, versions, and replies that break the protocol.

use std::time::Duration;

use larch_client::{ClientConfig, Connection, Error};
use larch_protocol::frame::encode_response;
use larch_protocol::message;
use larch_protocol::wire::{
    ApiVersionsResponse, FetchRequest, MetadataRequest, MetadataResponse, ProduceRequest,
};
use tokio::io::AsyncWriteExt;

use crate::bounded;
use crate::socket::{Request, greet, listen, versions};

async fn connect(address: &str) -> Connection {
    Connection::connect(address, &ClientConfig::default().reply_bytes_max(1000)).await.unwrap()
}

#[tokio::test]
async fn requests_leave_in_call_order_before_any_is_awaited() {
    let address = listen(|mut stream| async move {
        greet(&mut stream).await;
        let mut requests = Vec::new();
        for _ in 0..4 {
            requests.push(Request::read(&mut stream).await.unwrap());
        }
        for (place, request) in (0..).zip(requests).filter(|(_, request)| request.head.api_key != 0)
        {
            let controller_id = place * 100 + i32::from(request.head.version);
            stream
                .write_all(&request.reply(&message!(MetadataResponse { controller_id })))
                .await
                .unwrap();
        }
    })
    .await;
    let (connection, request) = (connect(&address).await, MetadataRequest::default());
    let first = connection.send(&request);
    let unanswered = connection.send_without_reply(&ProduceRequest::default());
    drop(connection.send(&request));
    let last = connection.send_at(&request, 5);
    drop(connection);
    assert_eq!(bounded(last).await.unwrap().controller_id, 305);
    assert_eq!(first.await.unwrap().controller_id, 12);
    unanswered.await.unwrap();
}

#[tokio::test]
async fn a_raw_request_carries_its_bytes_both_ways() {
    let address = listen(|mut stream| async move {
        greet(&mut stream).await;
        let Request { head, frame } = Request::read(&mut stream).await.unwrap();
        stream.write_u32(4 + frame.len() as u32).await.unwrap();
        stream.write_i32(head.correlation_id).await.unwrap();
        stream.write_all(&frame).await.unwrap();
    })
    .await;
    let echoed = connect(&address).await.send_raw(0x7001, 2, b"body").await.unwrap();
    assert_eq!(echoed, &b"\x70\x01\0\x02\0\0\0\x01\0\x05larchbody"[..]);
}

#[tokio::test]
async fn an_old_broker_is_spoken_to_at_its_versions() {
    let address = listen(|mut stream| async move {
        while let Some(Request { head, .. }) = Request::read(&mut stream).await {
            let refusal = message!(ApiVersionsResponse { error_code: 35 });
            let reply = if head.version == 0 { versions(3) } else { refusal };
            stream
                .write_all(&encode_response(head.correlation_id, &reply, 0).unwrap())
                .await
                .unwrap();
        }
    })
    .await;
    let connection = connect(&address).await;
    assert_eq!(connection.version::<MetadataRequest>().unwrap(), 3);
    assert!(matches!(
        connection.send(&FetchRequest::default()).await,
        Err(Error::Unsupported { .. })
    ));
}

#[tokio::test]
async fn a_bad_reply_fails_every_request_with_its_cause() {
    for (reply, cause) in [
        (&b"\0\0\x03\xe9"[..], "claims 1001 bytes"),
        (b"\xff\xff\xff\xff", "claims 4294967295 bytes"),
        (b"\0\0\0\x04\0\0\0\x09", "answers another request"),
        (b"\0\0\0\x09\0\0", "closed the connection"),
    ] {
        let address = listen(move |mut stream| async move {
            greet(&mut stream).await;
            for _ in 0..2 {
                Request::read(&mut stream).await.unwrap();
            }
            stream.write_all(reply).await.unwrap();
        })
        .await;
        let connection = connect(&address).await;
        let ask = || connection.send(&MetadataRequest::default());
        let (first, second) = (ask(), ask());
        for result in [first.await, second.await, ask().await] {
            let message = result.unwrap_err().to_string();
            assert!(message.contains(cause) && message.contains(&address), "{message}");
        }
        assert!(connection.is_closed());
    }
}

#[tokio::test]
async fn a_broker_that_stops_answering_is_given_up() {
    let address = listen(|mut stream| async move {
        greet(&mut stream).await;
        while Request::read(&mut stream).await.is_some() {}
    })
    .await;
    let config = ClientConfig::default().request_timeout(Duration::from_millis(50));
    let connection = Connection::connect(&address, &config).await.unwrap();
    let result = bounded(connection.send(&MetadataRequest::default())).await;
    assert!(matches!(result, Err(Error::NoAnswer { .. })), "{result:?}");
}

#[tokio::test]
async fn another_protocol_is_named_and_not_retried() {
    let address = listen(|mut stream| async move {
        Request::read(&mut stream).await;
        stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
    })
    .await;
    let error = Connection::connect(&address, &ClientConfig::default()).await.unwrap_err();
    assert!(error.to_string().contains("not Kafka's protocol") && !error.is_retriable(), "{error}");
}
