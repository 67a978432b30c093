//! Logins to a broker that is not what it claims to be.

use std::time::Duration;

use larch_client::{Client, ClientConfig, Error, Login};
use larch_protocol::message;
use larch_protocol::wire::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeResponse,
};
use tokio::io::AsyncWriteExt;

use crate::bounded;
use crate::socket::{Request, greet, listen};

#[tokio::test]
async fn a_broker_that_accepts_any_password_is_not_believed() {
    let address = listen(|mut stream| async move {
        greet(&mut stream).await;
        let request = Request::read(&mut stream).await.unwrap();
        stream.write_all(&request.reply(&SaslHandshakeResponse::default())).await.unwrap();
        while let Some(request) = Request::read(&mut stream).await {
            let token = request.decode::<SaslAuthenticateRequest>().auth_bytes;
            let token = match str::from_utf8(&token).unwrap().strip_prefix("n,,n=ann,r=") {
                Some(nonce) => format!("r={nonce}more,s=c2FsdA==,i=4096"),
                None => "v=Z3Vlc3M=".into(),
            };
            let reply = message!(SaslAuthenticateResponse { auth_bytes: token.into() });
            stream.write_all(&request.reply(&reply)).await.unwrap();
        }
    })
    .await;
    let config = ClientConfig::new(&address).connect_timeout(Duration::from_secs(600));
    let error =
        bounded(Client::connect(config.login(Login::new("ann", "secret")))).await.unwrap_err();
    assert!(matches!(&error, Error::Login { cause, .. } if cause.contains("impostor")), "{error}");
}

#[test]
fn debug_output_leaves_the_password_out() {
    let shown = format!("{:?}", ClientConfig::default().login(Login::new("ann", "s3cret")));
    assert!(shown.contains("ann") && !shown.contains("s3cret"), "{shown}");
}
