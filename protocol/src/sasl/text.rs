//! The syntax of SCRAM's messages: `k=value` fields with commas between them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::{Credential, Error};

pub fn utf8(token: &[u8]) -> Result<&str, Error> {
    str::from_utf8(token).map_err(|_| Error::Malformed("it is not UTF-8"))
}

/// The values of the first fields, which must have these keys. Extensions may follow them.
pub fn fields<'a, const N: usize>(text: &'a str, keys: [&str; N]) -> Result<[&'a str; N], Error> {
    let (mut given, mut values) = (text.split(','), [""; N]);
    for (value, key) in values.iter_mut().zip(keys) {
        let found = given.next().and_then(|field| field.strip_prefix(key)?.strip_prefix('='));
        let found = found.filter(|found| !found.is_empty());
        *value = found.ok_or(Error::Malformed("it lacks a field that SCRAM needs"))?;
    }
    Ok(values)
}

pub fn escape(name: &str) -> String {
    name.replace('=', "=3D").replace(',', "=2C")
}

pub fn unescape(name: &str) -> Result<String, Error> {
    let plain = name.replace("=2C", ",").replace("=3D", "=");
    if escape(&plain) != name {
        return Err(Error::Malformed("`=` in a name must be written as =3D"));
    }
    Ok(plain)
}

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub fn decode(text: &str) -> Result<Vec<u8>, Error> {
    BASE64_STANDARD.decode(text).map_err(|_| Error::Malformed("a field is not base64"))
}

pub fn nonce() -> String {
    encode(Credential::random_salt())
}
