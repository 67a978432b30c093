//! The broker's side of a login.

use super::{Credential, Error, Mechanism, Password, Scram, text};

/// One login. Pass each of the client's tokens to [`ServerExchange::step`].
pub struct ServerExchange {
    state: State,
    user: String,
}

/// What follows a token.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Send this, and await another.
    Challenge(Vec<u8>),
    /// Send this; the client is [`ServerExchange::user`].
    Proven(Vec<u8>),
    /// If this is the user's password, send an empty token. The check is slow, so it is left to
    /// the caller.
    Check(Password),
}

enum State {
    New { mechanism: Mechanism, nonce: String },
    Challenged(Challenge),
    Over,
}

struct Challenge {
    scram: Scram,
    credential: Credential,
    /// What the client's first message began with, which its last must repeat.
    header: String,
    client_nonce: String,
    joint_nonce: String,
    /// Both first messages.
    transcript: String,
}

impl ServerExchange {
    /// Awaits a client's first token.
    pub fn new(mechanism: Mechanism) -> Self {
        Self::with_nonce(mechanism, text::nonce())
    }

    pub(super) fn with_nonce(mechanism: Mechanism, nonce: String) -> Self {
        ServerExchange { state: State::New { mechanism, nonce }, user: String::new() }
    }

    /// Who the client says it is; empty until it has said so.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// Takes the client's token. For a user who does not exist, `find` gives a
    /// [`Credential::decoy`], so that the exchange fails only where a wrong password would.
    pub fn step(
        &mut self,
        token: &[u8],
        find: impl FnOnce(&str, Scram) -> Credential,
    ) -> Result<Step, Error> {
        let state = std::mem::replace(&mut self.state, State::Over);
        let token = text::utf8(token)?;
        match state {
            State::New { mechanism: Mechanism::Plain, .. } => self.read_password(token),
            State::New { mechanism: Mechanism::Scram(scram), nonce } => {
                self.challenge(scram, &nonce, token, find)
            }
            State::Challenged(challenge) => challenge.verify(token),
            State::Over => Err(Error::Malformed("it came after the exchange had ended")),
        }
    }

    fn read_password(&mut self, token: &str) -> Result<Step, Error> {
        let [acts_as, user, password] = token.splitn(4, '\0').collect::<Vec<_>>()[..] else {
            return Err(Error::Malformed("PLAIN takes three fields, with NUL between them"));
        };
        self.name(user.into(), acts_as)?;
        if password.is_empty() {
            Err(Error::WrongPassword)
        } else {
            Ok(Step::Check(password.into()))
        }
    }

    fn challenge(
        &mut self,
        scram: Scram,
        nonce: &str,
        token: &str,
        find: impl FnOnce(&str, Scram) -> Credential,
    ) -> Result<Step, Error> {
        // `y` is a client that could bind to the channel, and sees that this broker cannot.
        let [binding @ ("n" | "y"), acts_as, first] = token.splitn(3, ',').collect::<Vec<_>>()[..]
        else {
            return Err(Error::Malformed("SCRAM begins with `n,`, as no channel is bound"));
        };
        let header = format!("{binding},{acts_as},");
        let [acts_as] = if acts_as.is_empty() { [""] } else { text::fields(acts_as, ["a"])? };
        let [user, client_nonce] = text::fields(first, ["n", "r"])?;
        self.name(text::unescape(user)?, &text::unescape(acts_as)?)?;

        let credential = find(&self.user, scram);
        let (salt, iterations) = (text::encode(&credential.salt), credential.iterations);
        let joint_nonce = format!("{client_nonce}{nonce}");
        let reply = format!("r={joint_nonce},s={salt},i={iterations}");
        self.state = State::Challenged(Challenge {
            scram,
            credential,
            header,
            client_nonce: client_nonce.into(),
            joint_nonce,
            transcript: format!("{first},{reply}"),
        });
        Ok(Step::Challenge(reply.into()))
    }

    fn name(&mut self, user: String, acts_as: &str) -> Result<(), Error> {
        self.user = user;
        if acts_as.is_empty() || acts_as == self.user { Ok(()) } else { Err(Error::OtherIdentity) }
    }
}

impl Challenge {
    fn verify(self, token: &str) -> Result<Step, Error> {
        let Challenge { scram, credential, .. } = self;
        let (last, proof) = token.rsplit_once(",p=").ok_or(Error::Malformed("it has no proof"))?;
        let [header, nonce] = text::fields(last, ["c", "r"])?;
        if text::decode(header)? != self.header.as_bytes() {
            return Err(Error::Malformed("its header differs from the first message's"));
        }
        // librdkafka before 2.6.1 writes its own nonce once more in front.
        let before = nonce.strip_suffix(&self.joint_nonce);
        if !before.is_some_and(|before| before.is_empty() || before == self.client_nonce) {
            return Err(Error::Malformed("its nonce is not this exchange's"));
        }
        let (transcript, proof) = (format!("{},{last}", self.transcript), text::decode(proof)?);
        let client_key = credential.mask(scram, &transcript, &proof);
        if proof.len() != scram.key_bytes() || !credential.opens_with(scram, &client_key) {
            return Err(Error::WrongPassword);
        }
        let proof = text::encode(credential.server_proof(scram, &transcript));
        Ok(Step::Proven(format!("v={proof}").into()))
    }
}
