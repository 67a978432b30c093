//! Where passwords come from. None is ever on a command line or in a message.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::Failure;
use crate::Password;

const VARIABLE: &str = "LARCH_PASSWORD";
/// A longer file is not what the user meant to name.
const FILE_BYTES_MAX: usize = 4096;

/// The one line of a file, without its ending.
pub fn from_file(path: &Path) -> Result<Password, Failure> {
    let unusable = |cause: &str| {
        Failure::Failed(format!("cannot read a password from {}: {cause}", path.display()))
    };
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| unusable(&format!("{cause}; check the path")))?;
    if bytes.len() > FILE_BYTES_MAX {
        return Err(unusable(&format!("it is over {FILE_BYTES_MAX} bytes; check the path")));
    }
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| unusable("it is not UTF-8 text; save it as that"))?;
    let password = Password::from_file_text(text);
    match password.expose() {
        "" => Err(unusable("it is empty; write the password into it")),
        text if text.contains('\n') => {
            Err(unusable("it has several lines; keep only the password"))
        }
        _ => Ok(password),
    }
}

pub(super) fn from_environment() -> Result<Password, Failure> {
    let text = std::env::var(VARIABLE).ok().filter(|text| !text.is_empty());
    text.as_deref().map(Password::from).ok_or_else(|| {
        Failure::Usage(format!("--user needs a password; give --password-file, or set {VARIABLE}"))
    })
}
