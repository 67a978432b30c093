//! The `.deb`, from the programs under test: installed by dpkg, and run as its unit says.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use larch_tests::locate::checkout;
use larch_tests::{PATIENCE, Process, Run, program, wait_until};
use nix::sys::signal::Signal;

use super::PROGRAMS;
use super::sandbox::{Sandbox, clean, user_of};

#[test]
fn the_package_installs_serves_as_its_own_user_and_leaves_its_data_when_purged() {
    Sandbox::enter(|machine| {
        let mut build = Command::new(checkout().join("packaging/build-deb"));
        build.arg("--programs").arg(program("larch-broker").parent().unwrap());
        build.arg("--out").arg(machine.path("/tmp")).env("TMPDIR", machine.path("/tmp"));
        build.env("DPKG_DEB_COMPRESSOR_TYPE", "none").run().success();
        // Small systems tell dpkg to leave manual pages out, and indexing them is slow.
        machine.sh("dpkg --path-include='/*' --no-triggers --install /tmp/larch_*.deb").success();

        assert_eq!(machine.sh("dpkg --verify larch").success().text(), "");
        let hidden = "find $(dpkg --listfiles larch) -maxdepth 0 -type f ! -perm -o=r";
        assert_eq!(machine.sh(hidden).success().text(), "");
        let depends = machine.sh("dpkg-query --show --showformat '${Depends}' larch").text();
        assert!(depends.contains("libc6 (>= "), "{depends}");
        for name in PROGRAMS.iter().chain(&["larch-broker-verify", "larch-admin-topic-create"]) {
            machine.sh(&format!("zgrep -q SYNOPSIS /usr/share/man/man1/{name}.1.gz")).success();
        }
        for name in PROGRAMS {
            let bash = format!("bash-completion/completions/{name}");
            let others =
                format!("zsh/vendor-completions/_{name} fish/vendor_completions.d/{name}.fish");
            let check = format!(
                "cd /usr/share; bash -ec '. {bash}; complete -p {name}'
                for file in {others}; do grep -q {name} $file; done"
            );
            machine.sh(&check).success();
        }

        let consume = "larch-consumer -t greetings -e --timeout 60s";
        serve(machine, || {
            machine.sh("larch-admin topic create greetings --timeout 60s").success();
            machine.sh("echo hello | larch-producer -t greetings --timeout 60s").success();
            assert_eq!(machine.sh(consume).success().text(), "hello\n");
        });
        let exposed = "find /var/lib/larch ! -user larch -o -perm /o=rwx";
        assert_eq!(machine.sh(exposed).success().text(), "");

        machine.sh("echo '# mine' >>/etc/larch/larch.toml").success();
        machine.sh("dpkg --no-triggers --remove larch; test ! -e /usr/bin/larch-broker").success();
        machine.sh("grep -q mine /etc/larch/larch.toml").success();
        machine.sh("dpkg --no-triggers --purge larch; test ! -e /etc/larch").success();
        machine.sh("dpkg --no-triggers --install /tmp/larch_*.deb").success();
        serve(machine, || assert_eq!(machine.sh(consume).success().text(), "hello\n"));
    });
}

/// Does what systemd would: starts the unit, waits to hear that it is ready, lets `clients` run,
/// reloads it with one more directory, and stops it.
fn serve(machine: &Sandbox, clients: impl FnOnce()) {
    let unit = fs::read_to_string(machine.path("/lib/systemd/system/larch.service")).unwrap();
    let values = |key: &str| {
        let prefix = format!("{key}=");
        Vec::from_iter(unit.lines().filter_map(|line| line.strip_prefix(&prefix)))
    };
    assert_eq!(values("Type"), ["notify"]);
    let (user, group) = (values("User")[0], values("Group")[0]);
    let as_the_unit = |line: &str| {
        let mut command = clean(machine.chroot(&format!("{user}:{group}")));
        command.args(line.split(' ')).env("NOTIFY_SOCKET", "/run/notify");
        command
    };
    let socket = machine.path("/run/notify");
    let manager = UnixDatagram::bind(&socket).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    fs::set_permissions(&socket, Permissions::from_mode(0o666)).unwrap();
    let heard = |broker: &Process| {
        let mut message = [0; 64];
        let length = manager.recv(&mut message).unwrap_or_else(|_| panic!("{}", broker.stderr()));
        String::from_utf8_lossy(&message[..length]).trim().to_owned()
    };

    let mut broker = Process::spawn(&mut as_the_unit(values("ExecStart")[0]));
    assert_eq!(heard(&broker), "READY=1");
    let id = user_of(broker.pid());
    assert_ne!(id, 0);
    assert_eq!(machine.sh("id -u larch").text().trim(), id.to_string());
    clients();

    let disk = format!("/var/lib/larch/added-{}", broker.pid());
    let config = "/etc/larch/larch.toml";
    machine.sh(&format!(r#"sed -i 's|^log_dirs = \[|&"{disk}", |' {config}"#)).success();
    for line in values("ExecReload") {
        as_the_unit(&line.replace("$MAINPID", &broker.pid().to_string())).run().success();
    }
    wait_until("the reload", || broker.stderr().contains(&format!("is online dir={disk}")));

    broker.signal(Signal::SIGTERM);
    assert_eq!(heard(&broker), "STOPPING=1");
    broker.wait().success();
    fs::remove_file(socket).unwrap();
}
