//! The compose file's services as real processes, each in a network of its own on a bridge, with
//! its environment, volume and published ports. Only the containers know each other's names.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::{fs, thread};

use larch_tests::tools::client;
use larch_tests::{Process, Run, wait_for_ok, wait_until};
use serde_json::Value;

use super::image::Image;
use super::sandbox::{Sandbox, clean, user_of};

/// Addresses that are set aside for examples. The bridge has the first.
const SUBNET: &str = "192.0.2";

#[test]
fn the_compose_file_s_brokers_serve_the_host_and_other_containers() {
    let compose = super::yaml("packaging/docker/compose.yaml");
    let services = compose["services"].as_object().unwrap();
    Sandbox::enter(|host| {
        let image =
            Image::build(services["larch-1"]["build"]["dockerfile"].as_str().unwrap(), host);
        let addresses = connect(host, services.keys().map(String::as_str).chain(["app"]));
        let mut brokers = Vec::new();
        for ((name, service), address) in services.iter().zip(&addresses) {
            strings(&service["ports"]).for_each(|ports| publish(ports, address));
            brokers.push(start(host, &image, name, service));
        }
        for (name, broker) in services.keys().zip(&brokers) {
            wait_for_ok(&format!("{name} to be healthy"), || {
                let check = inside(host, &image, name).args(&image.health_check).run();
                thread::sleep(std::time::Duration::from_millis(100));
                check.status.success().then_some(()).ok_or_else(|| broker.stderr())
            });
            assert_ne!(user_of(broker.pid()), 0);
        }

        let from_host = |name, args| client(name, "127.0.0.1:19092", args);
        let from_app = |name, args: &str| {
            let mut command = inside(host, &image, "app");
            command.arg(name).args(args.split(' ')).args([
                "-b",
                "larch-2:9092",
                "--timeout",
                "60s",
            ]);
            command
        };
        // A partition on each broker alone, so that a client must reach all three.
        wait_for_ok("the topic", || {
            let create = "topic create t --assign 1 --assign 2 --assign 3";
            let output = from_host("larch-admin", create).run();
            let is_there = output.status.success() || output.stderr.contains("ALREADY_EXISTS");
            is_there.then_some(()).ok_or(output.stderr)
        });
        for args in ["-t t -p 0", "-t t -p 1", "-t t -p 2"] {
            from_host("larch-producer", args).run_with("host\n").success();
            from_app("larch-producer", args).run_with("app\n").success();
        }
        for mut consumer in
            [from_host("larch-consumer", "-t t -e"), from_app("larch-consumer", "-t t -e")]
        {
            let mut lines =
                Vec::from_iter(consumer.run().success().text().lines().map(String::from));
            lines.sort();
            assert_eq!(lines, ["app", "app", "app", "host", "host", "host"]);
        }
        wait_until("the page to be served to the host", || {
            let (mut stream, mut page) =
                (TcpStream::connect("127.0.0.1:19644").unwrap(), Vec::new());
            stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
            stream.read_to_end(&mut page).is_ok()
                && String::from_utf8_lossy(&page).contains("Broker 3")
        });
    });
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().unwrap().iter().map(|it| it.as_str().unwrap())
}

/// Gives each container a network and a name, and returns their addresses.
fn connect<'a>(host: &Sandbox, names: impl Iterator<Item = &'a str>) -> Vec<String> {
    // The sandbox's own /run, so that the networks' names stay in it.
    let mut script = format!(
        "mount -t tmpfs tmpfs /run
        ip link add name bridge0 up type bridge
        ip address add {SUBNET}.1/24 dev bridge0\n"
    );
    let (mut hosts, mut addresses) = (String::new(), Vec::new());
    for (name, n) in names.zip(2..) {
        script += &format!(
            "ip netns add {name}
            ip link add name to-{name} up master bridge0 type veth peer name eth0 netns {name}
            ip -n {name} address add {SUBNET}.{n}/24 dev eth0
            ip -n {name} link set eth0 up
            ip -n {name} link set lo up\n"
        );
        hosts += &format!("{SUBNET}.{n} {name}\n");
        addresses.push(format!("{SUBNET}.{n}"));
    }
    clean(["sh".into(), "-ec".into(), script]).run().success();
    fs::write(host.path("/etc/hosts"), hosts).unwrap();
    addresses
}

/// As `docker exec`.
fn inside(host: &Sandbox, image: &Image, name: &str) -> Command {
    let network = ["nsenter".into(), format!("--net=/run/netns/{name}")];
    clean(network.into_iter().chain(host.chroot(&image.user)))
}

/// A new volume starts as a copy of the image's folder.
fn start(host: &Sandbox, image: &Image, name: &str, service: &Value) -> Process {
    let (volume, folder) = strings(&service["volumes"]).next().unwrap().split_once(':').unwrap();
    let mount = r#"cp -a "$1" "$0" && mount --bind "$0" "$1" && shift && exec "$@""#;
    let mut command = clean(["unshare", "--mount", "sh", "-c", mount].map(String::from));
    command.arg(host.path("/tmp").join(volume)).arg(host.path(folder));
    let exec = inside(host, image, name);
    command.arg(exec.get_program()).args(exec.get_args()).args(&image.command);
    let environment = service["environment"].as_object().unwrap().iter();
    Process::spawn(command.envs(environment.map(|(name, it)| (name, it.as_str().unwrap()))))
}

/// Relays `host:port:port` to a container, for as long as this process runs.
fn publish(ports: &str, container: &str) {
    let (outside, port) = ports.rsplit_once(':').unwrap();
    let (listener, inside) = (TcpListener::bind(outside).unwrap(), format!("{container}:{port}"));
    let pass = |mut from: TcpStream, mut to: TcpStream| {
        thread::spawn(move || drop((io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write))))
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(&inside) else { continue };
            pass(client.try_clone().unwrap(), server.try_clone().unwrap());
            pass(server, client);
        }
    });
}
