//! The client's side of a login.

use std::ops::RangeInclusive;

use super::credential::same;
use super::{Credential, Error, Mechanism, Password, Scram, text};

/// Fewer would make the proof cheap to attack, and more would let a broker stall the client.
const ITERATIONS: RangeInclusive<u32> = Credential::ITERATIONS_DEFAULT..=1 << 17;
/// No channel binding and no authorization id.
const HEADER: &str = "n,,";

/// One login. Send the first token, then pass each of the broker's to [`ClientExchange::step`].
pub struct ClientExchange(State);

enum State {
    SentPassword,
    SentName { scram: Scram, password: Password, nonce: String, first: String },
    SentProof { expected: Vec<u8> },
    Over,
}

impl ClientExchange {
    /// Begins a login, and gives the first token.
    pub fn start(mechanism: Mechanism, user: &str, password: &str) -> (Self, Vec<u8>) {
        match mechanism {
            Mechanism::Plain => (Self(State::SentPassword), format!("\0{user}\0{password}").into()),
            Mechanism::Scram(scram) => Self::with_nonce(scram, user, password, text::nonce()),
        }
    }

    pub(super) fn with_nonce(
        scram: Scram,
        user: &str,
        password: &str,
        nonce: String,
    ) -> (Self, Vec<u8>) {
        let first = format!("n={},r={nonce}", text::escape(user));
        let token = format!("{HEADER}{first}").into();
        (Self(State::SentName { scram, password: password.into(), nonce, first }), token)
    }

    /// Takes the broker's token, and gives the next one to send, or none once logged in.
    pub fn step(&mut self, token: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        let token = text::utf8(token)?;
        match std::mem::replace(&mut self.0, State::Over) {
            State::SentPassword => Ok(None),
            State::SentName { scram, password, nonce, first } => {
                let [joint, salt, iterations] = text::fields(token, ["r", "s", "i"])?;
                if joint.strip_prefix(&nonce).is_none_or(str::is_empty) {
                    return Err(Error::Malformed("the broker's nonce does not extend ours"));
                }
                let not_a_count = |_| Error::Malformed("the iterations are not a number");
                let iterations = iterations.parse().map_err(not_a_count)?;
                if !ITERATIONS.contains(&iterations) {
                    return Err(Error::Iterations(iterations));
                }
                let salt = text::decode(salt)?;
                let salted = scram.salt_password(password.expose(), &salt, iterations);
                let credential = Credential::from_salted(scram, salt, iterations, &salted);
                let last = format!("c={},r={joint}", text::encode(HEADER));
                let transcript = format!("{first},{token},{last}");
                let proof = credential.mask(scram, &transcript, &scram.client_key(&salted));
                self.0 = State::SentProof { expected: credential.server_proof(scram, &transcript) };
                Ok(Some(format!("{last},p={}", text::encode(proof)).into()))
            }
            State::SentProof { .. } if token.starts_with("e=") => Err(Error::WrongPassword),
            State::SentProof { expected } => {
                let [proof] = text::fields(token, ["v"])?;
                if same(&text::decode(proof)?, &expected) { Ok(None) } else { Err(Error::Impostor) }
            }
            State::Over => Err(Error::Malformed("it came after the exchange had ended")),
        }
    }
}
