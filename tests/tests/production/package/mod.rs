//! The Debian package, the image's recipe, the compose file and the alert rules.

mod alerts;
mod compose;
mod deb;
mod image;
mod sandbox;

use serde_json::Value;

const PROGRAMS: [&str; 4] = ["larch-broker", "larch-producer", "larch-consumer", "larch-admin"];

/// A YAML file of the checkout, with its merges applied.
fn yaml(path: &str) -> Value {
    let text = std::fs::read_to_string(larch_tests::locate::checkout().join(path)).unwrap();
    let mut yaml: serde_norway::Value = serde_norway::from_str(&text).unwrap();
    yaml.apply_merge().unwrap();
    serde_json::to_value(yaml).unwrap()
}
