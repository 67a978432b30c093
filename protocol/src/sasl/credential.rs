//! Passwords, and what a broker keeps in their place.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use aws_lc_rs::{constant_time, digest, hmac, pbkdf2, rand};
use serde::{Deserialize, Serialize};

use super::Scram;

const SALT_BYTES: usize = 24;

/// A password, which `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
pub struct Password(String);

impl Password {
    /// The password in a file's text: all of it but a byte order mark and the last line ending.
    pub fn from_file_text(text: &str) -> Password {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text).into()
    }

    /// Its text.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Password {
    fn from(text: &str) -> Self {
        Password(text.into())
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

/// Enough to check a password, and too little to log in with.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    /// Hashed with the password.
    pub salt: Vec<u8>,
    /// How often.
    pub iterations: u32,
    /// Checks the client's proof.
    pub stored_key: Vec<u8>,
    /// Makes the broker's proof.
    pub server_key: Vec<u8>,
}

impl Credential {
    /// What Kafka's tools and ours use unless told otherwise.
    pub const ITERATIONS_DEFAULT: u32 = 4096;
    /// What Kafka accepts for a user.
    pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;

    /// For a password, with a new salt.
    pub fn new(scram: Scram, password: &str) -> Credential {
        let (salt, iterations) = (Credential::random_salt(), Credential::ITERATIONS_DEFAULT);
        let salted = scram.salt_password(password, &salt, iterations);
        Credential::from_salted(scram, salt, iterations, &salted)
    }

    /// For the result of [`Scram::salt_password`], which is what an admin client sends.
    pub fn from_salted(scram: Scram, salt: Vec<u8>, iterations: u32, salted: &[u8]) -> Credential {
        let stored_key = scram.hash(&scram.client_key(salted));
        Credential { salt, iterations, stored_key, server_key: scram.mac(salted, b"Server Key") }
    }

    /// Stands in for a user who does not exist. No password matches it, and its salt is the same
    /// whenever `secret` is, as a real one would be.
    pub fn decoy(scram: Scram, secret: &[u8], user: &str) -> Credential {
        let salt = scram.mac(secret, user.as_bytes())[..SALT_BYTES].to_vec();
        let no_key = vec![0; scram.key_bytes()];
        let iterations = Credential::ITERATIONS_DEFAULT;
        Credential { salt, iterations, stored_key: no_key.clone(), server_key: no_key }
    }

    /// A salt that has not been used before.
    pub fn random_salt() -> Vec<u8> {
        let mut salt = vec![0; SALT_BYTES];
        rand::fill(&mut salt).expect("the system gives random bytes");
        salt
    }

    /// Whether this is the password. It takes milliseconds of CPU.
    pub fn matches(&self, scram: Scram, password: &str) -> bool {
        let salted = scram.salt_password(password, &self.salt, self.iterations);
        self.opens_with(scram, &scram.client_key(&salted))
    }

    pub(super) fn opens_with(&self, scram: Scram, client_key: &[u8]) -> bool {
        same(&scram.hash(client_key), &self.stored_key)
    }

    /// Turns a client's key into its proof for one exchange, and a proof back into the key.
    pub(super) fn mask(&self, scram: Scram, transcript: &str, bytes: &[u8]) -> Vec<u8> {
        let signature = scram.mac(&self.stored_key, transcript.as_bytes());
        signature.iter().zip(bytes).map(|(a, b)| a ^ b).collect()
    }

    pub(super) fn server_proof(&self, scram: Scram, transcript: &str) -> Vec<u8> {
        scram.mac(&self.server_key, transcript.as_bytes())
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").field("iterations", &self.iterations).finish_non_exhaustive()
    }
}

impl Scram {
    /// The slow hash of a password. Zero iterations count as one.
    pub fn salt_password(self, password: &str, salt: &[u8], iterations: u32) -> Vec<u8> {
        let algorithm = match self {
            Scram::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
            Scram::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
        };
        let iterations = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        let mut salted = vec![0; self.key_bytes()];
        pbkdf2::derive(algorithm, iterations, salt, password.as_bytes(), &mut salted);
        salted
    }

    /// The length of a salted password, and of each key and proof.
    pub fn key_bytes(self) -> usize {
        self.hmac().tag_len()
    }

    pub(super) fn client_key(self, salted: &[u8]) -> Vec<u8> {
        self.mac(salted, b"Client Key")
    }

    fn mac(self, key: &[u8], data: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.hmac(), key), data).as_ref().into()
    }

    fn hash(self, data: &[u8]) -> Vec<u8> {
        digest::digest(self.hmac().digest_algorithm(), data).as_ref().into()
    }

    fn hmac(self) -> hmac::Algorithm {
        match self {
            Scram::Sha256 => hmac::HMAC_SHA256,
            Scram::Sha512 => hmac::HMAC_SHA512,
        }
    }
}

/// Compares in a time that does not depend on where the two differ.
pub(super) fn same(a: &[u8], b: &[u8]) -> bool {
    constant_time::verify_slices_are_equal(a, b).is_ok()
}
