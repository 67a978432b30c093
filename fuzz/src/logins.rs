//! A byte that chooses the end and the mechanism, then the other end's messages.

use larch_protocol::sasl::{ClientExchange, Credential, Mechanism, Scram, ServerExchange, Step};

use crate::{SEPARATOR, split, tagged};

/// Added to the mechanism's number if the messages are a broker's.
const TO_CLIENT: u8 = 4;
/// In a message, it stands for the nonce of the last reply, which no input could guess.
const NONCE: u8 = b'%';

pub fn seeds() -> Vec<Vec<u8>> {
    let proof = "A".repeat(43) + "=";
    let script = |choice, messages: &[&str]| {
        tagged(&[choice], Vec::from_iter(messages.iter().map(|it| it.as_bytes())).join(SEPARATOR))
    };
    vec![
        script(0, &["n,,n=a=2Cb,r=nonce", &format!("c=biws,r=%,p={proof}")]),
        script(1, &["y,a=ann,n=ann,r=nonce,x=more"]),
        script(2, &["ann\0ann\0secret"]),
        script(TO_CLIENT, &["r=%more,s=c2FsdA==,i=4096", &format!("v={proof}")]),
        script(TO_CLIENT + 2, &[""]),
    ]
}

/// The input counts as accepted if its first message is. No input knows a password, so no SCRAM
/// exchange may succeed.
pub fn run(input: &[u8]) -> Option<()> {
    let (&choice, messages) = input.split_first()?;
    let mechanism = *Mechanism::ALL.get(usize::from(choice & !TO_CLIENT))?;
    let (mut client, mut sent) = ClientExchange::start(mechanism, "ann", "secret");
    let mut server = ServerExchange::new(mechanism);
    let mut answer = |message: &[u8]| match choice & TO_CLIENT {
        0 => match server.step(message, decoy).ok()? {
            Step::Challenge(reply) => Some(reply),
            Step::Check(_) => Some(Vec::new()),
            Step::Proven(_) => panic!("a login succeeded without a password"),
        },
        _ => {
            let next = client.step(message).ok()?;
            assert!(next.is_some() || mechanism == Mechanism::Plain, "an impostor was believed");
            Some(next.unwrap_or_default())
        }
    };
    let mut accepted = None;
    for message in split(messages) {
        let mut fields = sent.split(|&byte| byte == b',');
        let nonce = fields.find_map(|field| field.strip_prefix(b"r=")).unwrap_or_default();
        let message = Vec::from_iter(message.splitn(2, |&byte| byte == NONCE)).join(nonce);
        let Some(reply) = answer(&message) else { break };
        (sent, accepted) = (reply, Some(()));
    }
    accepted
}

fn decoy(user: &str, scram: Scram) -> Credential {
    Credential::decoy(scram, b"secret", user)
}
