//! Carries out the Dockerfile's last stage without Docker. The sandbox stands in for its base
//! image, and the programs under test for what its first stage builds.

use std::fs;

use larch_tests::locate::checkout;
use larch_tests::program;

use super::PROGRAMS;
use super::sandbox::Sandbox;

#[derive(Default)]
pub struct Image {
    pub user: String,
    pub command: Vec<String>,
    pub health_check: Vec<String>,
}

impl Image {
    pub fn build(dockerfile: &str, sandbox: &Sandbox) -> Image {
        let text = fs::read_to_string(checkout().join(dockerfile)).unwrap().replace("\\\n", "");
        let last_stage = text.rsplit_once("\nFROM ").unwrap().1.lines().skip(1);
        let words = |json: &str| serde_json::from_str(json).expect(json);
        let mut image = Image::default();
        for line in last_stage.filter(|line| !line.is_empty() && !line.starts_with('#')) {
            match line.split_once(' ').unwrap() {
                ("RUN", script) => drop(sandbox.sh(script).success()),
                ("COPY", paths) => copy(paths, sandbox),
                ("USER", user) => image.user = user.into(),
                ("CMD", json) => image.command = words(json),
                ("HEALTHCHECK", rest) => {
                    image.health_check = words(rest.split_once("CMD").unwrap().1)
                }
                ("VOLUME" | "EXPOSE", _) => {}
                _ => panic!("this test cannot carry out `{line}`"),
            }
        }
        image
    }
}

fn copy(paths: &str, sandbox: &Sandbox) {
    match Vec::from_iter(paths.split(' '))[..] {
        ["--from=build", _, folder] => {
            for name in PROGRAMS {
                fs::copy(program(name), sandbox.path(folder).join(name)).unwrap();
            }
        }
        [from, to] => {
            fs::create_dir_all(sandbox.path(to).parent().unwrap()).unwrap();
            fs::copy(checkout().join(from), sandbox.path(to)).unwrap();
        }
        _ => panic!("this test cannot copy `{paths}`"),
    }
}
