use proptest::prelude::*;

use super::*;

const SHA256: Mechanism = Mechanism::Scram(Scram::Sha256);

// The example in section 3 of RFC 7677.
const CLIENT_NONCE: &str = "rOprNGfwEbeRWgbNEkqO";
const SERVER_NONCE: &str = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
const SALT: &str = "W22ZaJ0SNY7soEsUEjb6gQ==";
const CLIENT_PROOF: &str = "dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";
const SERVER_LAST: &str = "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=";

fn client_first() -> String {
    format!("n,,n=user,r={CLIENT_NONCE}")
}

fn server_first(iterations: &str) -> String {
    format!("r={CLIENT_NONCE}{SERVER_NONCE},s={SALT},i={iterations}")
}

fn client_last() -> String {
    format!("c=biws,r={CLIENT_NONCE}{SERVER_NONCE},p={CLIENT_PROOF}")
}

fn salted() -> Vec<u8> {
    Scram::Sha256.salt_password("pencil", &text::decode(SALT).unwrap(), 4096)
}

fn pencil(_: &str, scram: Scram) -> Credential {
    Credential::from_salted(scram, text::decode(SALT).unwrap(), 4096, &salted())
}

fn decoy(user: &str, scram: Scram) -> Credential {
    Credential::decoy(scram, b"secret", user)
}

fn example_client() -> ClientExchange {
    let (client, first) =
        ClientExchange::with_nonce(Scram::Sha256, "user", "pencil", CLIENT_NONCE.into());
    assert_eq!(first, client_first().as_bytes());
    client
}

fn example_server() -> ServerExchange {
    let mut server = ServerExchange::with_nonce(SHA256, SERVER_NONCE.into());
    let challenge = server.step(client_first().as_bytes(), pencil);
    assert_eq!(challenge, Ok(Step::Challenge(server_first("4096").into())));
    server
}

/// What the example's broker says to `last` with a proof that is right for it.
fn answer_to(last: &str) -> Result<Step, Error> {
    let (scram, first) = (Scram::Sha256, client_first());
    let transcript = format!("{},{},{last}", &first[3..], server_first("4096"));
    let proof = pencil("user", scram).mask(scram, &transcript, &scram.client_key(&salted()));
    example_server().step(format!("{last},p={}", text::encode(proof)).as_bytes(), pencil)
}

/// Runs a whole login, and gives the name that the broker takes the client for.
fn log_in(
    mechanism: Mechanism,
    user: &str,
    password: &str,
    find: impl Fn(&str, Scram) -> Credential,
) -> Result<String, Error> {
    let (mut client, mut token) = ClientExchange::start(mechanism, user, password);
    let mut server = ServerExchange::new(mechanism);
    loop {
        let reply = match server.step(&token, &find)? {
            Step::Challenge(reply) | Step::Proven(reply) => reply,
            Step::Check(given) => {
                let right = find(user, Scram::Sha512).matches(Scram::Sha512, given.expose());
                right.then(Vec::new).ok_or(Error::WrongPassword)?
            }
        };
        match client.step(&reply)? {
            Some(next) => token = next,
            None => return Ok(server.user().into()),
        }
    }
}

#[test]
fn both_ends_follow_the_example_of_rfc_7677() {
    let mut client = example_client();
    assert_eq!(client.step(server_first("4096").as_bytes()), Ok(Some(client_last().into())));
    assert_eq!(client.step(SERVER_LAST.as_bytes()), Ok(None));
    let last = example_server().step(client_last().as_bytes(), pencil);
    assert_eq!(last, Ok(Step::Proven(SERVER_LAST.into())));
}

#[test]
fn each_mechanism_admits_the_right_password_alone() {
    let (user, password) = ("a=2C,b=ü", "pass, wörd=");
    let find = |_: &str, scram| Credential::new(scram, password);
    for mechanism in Mechanism::ALL {
        assert_eq!(log_in(mechanism, user, password, find), Ok(user.into()));
        assert_eq!(log_in(mechanism, user, "other", find), Err(Error::WrongPassword));
        assert_eq!(log_in(mechanism, user, "", find), Err(Error::WrongPassword));
        assert_eq!(log_in(mechanism, user, password, decoy), Err(Error::WrongPassword));
    }
}

#[test]
fn the_nonce_may_be_repeated_as_librdkafka_does_and_in_no_other_way() {
    let repeated = answer_to(&format!("c=biws,r={CLIENT_NONCE}{CLIENT_NONCE}{SERVER_NONCE}"));
    assert!(matches!(repeated, Ok(Step::Proven(_))));
    for nonce in [format!("x{CLIENT_NONCE}{SERVER_NONCE}"), CLIENT_NONCE.into()] {
        assert!(matches!(answer_to(&format!("c=biws,r={nonce}")), Err(Error::Malformed(_))));
    }
}

#[test]
fn a_changed_header_or_a_padded_proof_is_refused() {
    let changed = answer_to(&format!("c={},r={CLIENT_NONCE}{SERVER_NONCE}", text::encode("y,,")));
    assert!(matches!(changed, Err(Error::Malformed(_))));
    let padded = text::encode([text::decode(CLIENT_PROOF).unwrap(), vec![0]].concat());
    let last = client_last().replace(CLIENT_PROOF, &padded);
    assert_eq!(example_server().step(last.as_bytes(), pencil), Err(Error::WrongPassword));
}

#[test]
fn an_exchange_allows_one_guess() {
    let mut server = example_server();
    assert!(server.step(b"\xff", pencil).is_err());
    assert!(server.step(client_last().as_bytes(), pencil).is_err());
}

#[test]
fn a_client_may_act_only_as_itself() {
    let first = |mechanism, token: &str| {
        ServerExchange::new(mechanism).step(token.as_bytes(), decoy).map(drop)
    };
    assert_eq!(first(SHA256, "n,a=ann,n=ann,r=x,tokenauth=false"), Ok(()));
    assert_eq!(first(SHA256, "n,a=admin,n=ann,r=x"), Err(Error::OtherIdentity));
    assert_eq!(first(Mechanism::Plain, "ann\0ann\0pw"), Ok(()));
    assert_eq!(first(Mechanism::Plain, "admin\0ann\0pw"), Err(Error::OtherIdentity));
    for bad in ["", "p=tls-unique,,n=ann,r=x", "n,,m=x,n=ann,r=x", "n,,n=a=b,r=x", "n,,n=ann"] {
        assert!(matches!(first(SHA256, bad), Err(Error::Malformed(_))), "{bad}");
    }
}

#[test]
fn the_client_refuses_a_broker_that_cheats() {
    let challenged = |first: &str| example_client().step(first.as_bytes());
    assert_eq!(challenged(&server_first("4095")), Err(Error::Iterations(4095)));
    assert_eq!(challenged(&server_first("4000000000")), Err(Error::Iterations(4_000_000_000)));
    for nonce in [CLIENT_NONCE, SERVER_NONCE] {
        let first = format!("r={nonce},s={SALT},i=4096");
        assert!(matches!(challenged(&first), Err(Error::Malformed(_))));
    }
    let mut client = example_client();
    client.step(server_first("4096").as_bytes()).unwrap();
    assert_eq!(client.step(SERVER_LAST.replace("6rri", "7rri").as_bytes()), Err(Error::Impostor));
}

#[test]
fn secrets_stay_out_of_debug_output() {
    let shown = format!("{:?} {:?}", pencil("user", Scram::Sha256), Step::Check("pencil".into()));
    assert_eq!(shown, "Credential { iterations: 4096, .. } Check(Password(..))");
}

#[test]
fn a_password_file_loses_only_its_mark_and_last_line_ending() {
    for text in [" pw ", " pw \n", "\u{feff} pw \r\n"] {
        assert_eq!(Password::from_file_text(text).expose(), " pw ");
    }
}

proptest! {
    #[test]
    fn no_tokens_log_in_a_user_who_does_not_exist(
        first in "(n,,n=)?[anrü=,23CD\\x00]{0,12}(,r=x)?",
        last in "(c=biws,r=xy)?[cprü=,A]{0,6}(,p=AAAA)?",
    ) {
        let mut server = ServerExchange::with_nonce(SHA256, "y".into());
        for token in [first, last] {
            prop_assert!(!matches!(server.step(token.as_bytes(), decoy), Ok(Step::Proven(_))));
        }
    }
}
