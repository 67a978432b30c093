//! As much of an HTTP client as the tests need.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::PATIENCE;

/// The status and body of the reply to a request such as `GET /metrics`.
pub fn call(address: &str, request: &str, json: Option<&Value>) -> io::Result<(u16, String)> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let rest = json.map(Value::to_string).map_or("\r\n".into(), |body| {
        format!("Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}", body.len())
    });
    // HTTP/1.0, so that the body is not chunked and ends with the connection.
    stream.write_all(format!("{request} HTTP/1.0\r\n{rest}").as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    let parsed = reply
        .split_once("\r\n\r\n")
        .and_then(|(head, body)| Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned())));
    parsed.ok_or_else(|| io::Error::other(format!("not an HTTP reply: {reply:?}")))
}
