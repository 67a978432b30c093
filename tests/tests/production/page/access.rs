//! Who gets the page, and how much of the listener a client can take.

use std::io::Write;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use larch_protocol::message;
use larch_protocol::wire::CreateAclsRequest;
use larch_protocol::wire::create_acls_request::AclCreation;
use larch_tests::raw::{ADMIN, ADMIN_PASSWORD, Connection};
use larch_tests::tools::{larch_broker, wait_logged};
use larch_tests::{Larch, Run};

/// The whole reply, in lower case.
fn send(larch: &Larch, ca: Option<&Path>, request: &str) -> String {
    let mut connection = Connection::open(&larch.http_address(), ca).unwrap();
    connection.write_all(request.as_bytes()).and_then(|()| connection.flush()).unwrap();
    String::from_utf8(connection.wait_closed()).unwrap().to_lowercase()
}

#[track_caller]
fn status(reply: &str) -> u16 {
    reply.split(' ').nth(1).and_then(|it| it.parse().ok()).expect(reply)
}

#[test]
fn off_loopback_the_config_must_say_who_may_look() {
    let larch = Larch::builder().prepare();
    let check = |auth: Option<&str>| {
        let mut command = larch_broker();
        command
            .arg("check-config")
            .arg(larch.config_file())
            .env("LARCH_HTTP__BIND", "0.0.0.0:9644");
        command.envs(auth.map(|auth| ("LARCH_HTTP__AUTH", auth))).run()
    };
    check(None).exited(1).complains(&["http.auth", "\"users\"", "\"none\""]);
    check(Some("user")).exited(1).complains(&["http.auth", "users"]);
    check(Some("none")).success();
    check(Some("users")).success();
}

#[test]
fn the_page_and_the_metrics_need_a_user_who_may_describe_the_cluster() {
    let keys = "http.auth = 'users'\nhttp.tls = { cert = 'node.pem', key = 'node.key' }\n\
                security.acls = true\nsecurity.super_users = ['User:admin']";
    let larch = Larch::builder().logins().toml(keys).start();
    larch.create_user("ann", "first: é");
    let get = |path: &str, header: &str| {
        let request = format!("GET {path} HTTP/1.1\r\nHost: larch.example\r\n{header}\r\n");
        send(&larch, Some(&larch.pki().ca), &request)
    };
    let statuses = |user: &str, password: &str| {
        let login = STANDARD.encode(format!("{user}:{password}"));
        ["/", "/metrics"]
            .map(|path| status(&get(path, &format!("Authorization: Basic {login}\r\n"))))
    };

    assert_eq!(["/healthz", "/readyz"].map(|path| status(&get(path, ""))), [200; 2]);
    for header in ["", "Authorization: Basic !\r\n", "Authorization: Bearer YTpi\r\n"] {
        for reply in ["/", "/metrics"].map(|path| get(path, header)) {
            assert!(status(&reply) == 401 && reply.contains("www-authenticate: basic"), "{reply}");
        }
    }
    assert_eq!(statuses(ADMIN, ADMIN_PASSWORD), [200; 2]);
    assert_eq!(statuses(ADMIN, "a wrong one"), [401; 2]);
    assert_eq!(statuses("nobody", ADMIN_PASSWORD), [401; 2]);
    assert_eq!(statuses("ann", "first: é"), [403; 2]);

    // Kafka's numbers for the cluster, a literal name, Describe and Allow.
    let creations = vec![message!(AclCreation {
        resource_type: 4,
        resource_name: "kafka-cluster".into(),
        resource_pattern_type: 3,
        principal: "User:ann".into(),
        host: "*".into(),
        operation: 8,
        permission_type: 3,
    })];
    let mut admin = larch.connect_as(ADMIN, ADMIN_PASSWORD);
    assert_eq!(admin.call(&message!(CreateAclsRequest { creations }), 3).results[0].error_code, 0);
    assert_eq!(statuses("ann", "first: é"), [200; 2]);

    larch.create_user("ann", "second");
    assert_eq!(statuses("ann", "first: é"), [401; 2], "the old password was remembered");
    assert_eq!(statuses("ann", "second"), [200; 2]);
    assert!(larch.has_logged(&["refused an HTTP login by an unknown user"]));
    let secrets = ["nobody", "a wrong one", "first: é", ADMIN_PASSWORD];
    assert!(secrets.iter().all(|it| !larch.log().contains(it)));
}

#[test]
fn without_a_login_only_this_machine_s_own_names_are_answered() {
    let larch = Larch::start();
    let ask = |line: &str, host: &str| {
        status(&send(&larch, None, &format!("{line} HTTP/1.1\r\nHost: {host}\r\n\r\n")))
    };
    for host in ["localhost", "LOCALHOST:9644", "127.0.0.1:9644", "[::1]:9644"] {
        assert_eq!(ask("GET /", host), 200, "{host}");
    }
    for host in ["site.example", "localhost.site.example:9644", "127.0.0.1.site.example", "a b"] {
        let statuses = ["GET /", "GET /metrics", "GET /healthz"].map(|line| ask(line, host));
        assert_eq!(statuses, [421, 421, 200], "{host}");
    }
    assert_eq!(ask("POST /", "localhost"), 405);
}

#[test]
fn connections_are_bounded_in_size_number_and_time() {
    let larch = Larch::start();
    let endless = format!("{:x<16384}", "GET / HTTP/1.1\r\nX-Long: ");
    assert_eq!(status(&send(&larch, None, &endless)), 431);

    let open = |_| Connection::open(&larch.http_address(), None).unwrap();
    let mut silent = Vec::from_iter((0..100).map(open));
    wait_logged(&larch, &["the HTTP listener has too many open"]);
    silent.iter_mut().for_each(|connection| drop(connection.wait_closed()));
    assert_eq!(larch.http_get("/healthz").0, 200);
}
