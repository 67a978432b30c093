//! Reads the file and the environment, and says where a mistake stands: file, line and key.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::Config;
use super::check::{self, Mistake};

const PREFIX: &str = "LARCH_";
/// These are for the client programs.
const NOT_OURS: [&str; 2] = ["LARCH_BROKERS", "LARCH_PASSWORD"];

/// A configuration, and what to say about it once there is a log.
#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    pub warnings: Vec<String>,
}

/// Loads `file`, if there is one, then the `LARCH_*` variables among `environment`.
pub fn load(
    file: Option<&Path>,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> anyhow::Result<Loaded> {
    let name = file.map_or("the configuration".into(), |file| file.display().to_string());
    let text = file.map(read_text).transpose()?.unwrap_or_default();
    let mut table: Table = text.parse().map_err(|error| syntax_error(&name, &text, &error))?;

    let mut variables: Vec<_> = environment.into_iter().collect();
    variables.sort();
    let (mut set_by, mut warnings) = (Vec::new(), Vec::new());
    for (variable, value) in variables {
        let Some(variable) = variable.to_str().filter(|it| !NOT_OURS.contains(it)) else {
            continue;
        };
        let Some(key) = variable.strip_prefix(PREFIX).map(key_of) else { continue };
        match read_variable(&key, &value.to_string_lossy()) {
            Ok(value) => {
                set(&mut table, &key, value);
                set_by.push((key.join("."), variable.to_owned()));
            }
            Err(unknown) => warnings.push(format!("ignoring {variable}: {}", unknown.problem)),
        }
    }

    let file = file.map(std::path::absolute).transpose()?;
    let base = match file.as_deref().and_then(Path::parent) {
        Some(folder) => folder.to_owned(),
        None => std::env::current_dir().context("cannot find the current directory")?,
    };
    let config = deserialize(table).and_then(|config| check::check(config, &base));
    let config = config.map_err(|Mistake { key, problem }| {
        let variable = set_by.iter().rev().find(|(set, _)| is_within(&key, set));
        let place = match (variable, line_of(&text, &key)) {
            (Some((_, variable)), _) => variable.clone(),
            (None, Some(line)) => format!("{name}:{line}"),
            (None, None) => name,
        };
        anyhow!("{place}: {key}: {problem}")
    })?;
    warnings.extend(super::security::warnings(&config));
    Ok(Loaded { config, warnings })
}

fn read_text(file: &Path) -> anyhow::Result<String> {
    let name = file.display();
    let bytes = std::fs::read(file).map_err(|cause| anyhow!("cannot read {name}: {cause}"))?;
    if matches!(bytes[..], [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [0, _, ..] | [_, 0, ..]) {
        bail!("{name} is in UTF-16; save it as UTF-8");
    }
    let bytes = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&bytes);
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = line_at(bytes, error.valid_up_to());
        anyhow!("{name}:{line}: the text is not UTF-8; save the file as UTF-8")
    })?;
    // TOML has no raw carriage return inside a value, so each one ends a line.
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn syntax_error(name: &str, text: &str, error: &toml::de::Error) -> anyhow::Error {
    let line = line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
    let quoted = text.lines().nth(line - 1).unwrap_or_default();
    let hint = if quoted.contains(['“', '”', '‘', '’']) {
        "; it has curly quotes, and TOML needs straight ones"
    } else if quoted.contains('\u{a0}') {
        "; it has a non-breaking space, and TOML needs a plain one"
    } else {
        ""
    };
    anyhow!("{name}:{line}: {} in `{}`{hint}", error.message().trim(), quoted.trim())
}

fn line_at(text: &[u8], position: usize) -> usize {
    1 + text.iter().take(position).filter(|&&byte| byte == b'\n').count()
}

/// The line of `key`, or of the nearest table around it.
fn line_of(text: &str, key: &str) -> Option<usize> {
    fn find(value: &DeValue<'_>, path: &str, key: &str) -> Option<usize> {
        let children: Vec<_> = match value {
            DeValue::Table(table) => {
                let dot = if path.is_empty() { "" } else { "." };
                let named = table.iter().map(|(name, child)| (name.get_ref(), name.span(), child));
                named.map(|(name, at, child)| (format!("{path}{dot}{name}"), at, child)).collect()
            }
            DeValue::Array(items) => {
                let numbered = items.iter().enumerate();
                numbered.map(|(n, child)| (format!("{path}[{n}]"), child.span(), child)).collect()
            }
            _ => return None,
        };
        let (path, at, child) = children.into_iter().find(|(path, ..)| is_within(key, path))?;
        find(child.get_ref(), &path, key).or(Some(at.start))
    }
    let root = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    find(&root, "", key).map(|position| line_at(text.as_bytes(), position))
}

fn is_within(key: &str, outer: &str) -> bool {
    key.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

/// `HEALTH__IO_TIMEOUT` is `health.io_timeout`. In a topic config's name, `_` stands for a dot.
fn key_of(variable: &str) -> Vec<String> {
    let mut key: Vec<_> = variable.split("__").map(str::to_ascii_lowercase).collect();
    if let [topics, defaults, name] = &mut key[..]
        && (topics.as_str(), defaults.as_str()) == ("topics", "defaults")
    {
        *name = name.replace('_', ".");
    }
    key
}

/// The value as TOML, or else as a string. An error means that there is no such key.
fn read_variable(key: &[String], text: &str) -> Result<Value, Mistake> {
    let alone = |value: &Value| {
        let mut table = Table::new();
        set(&mut table, key, value.clone());
        deserialize(table)
    };
    let as_string = Value::String(text.to_owned());
    let as_toml = text.parse::<Value>().unwrap_or_else(|_| as_string.clone());
    match alone(&as_toml) {
        Err(mistake) if mistake.is_unknown_key() && is_within(&key.join("."), &mistake.key) => {
            Err(mistake)
        }
        Err(_) if alone(&as_string).is_ok() => Ok(as_string),
        _ => Ok(as_toml),
    }
}

fn set(table: &mut Table, key: &[String], value: Value) {
    match key {
        [] => {}
        [last] => drop(table.insert(last.clone(), value)),
        [first, rest @ ..] => {
            let mut inner = match table.remove(first) {
                Some(Value::Table(inner)) => inner,
                _ => Table::new(),
            };
            set(&mut inner, rest, value);
            table.insert(first.clone(), Value::Table(inner));
        }
    }
}

fn deserialize(table: Table) -> Result<Config, Mistake> {
    serde_path_to_error::deserialize(table).map_err(|error| {
        let message = error.inner().message().trim();
        // Serde quotes what it found, and then what it knows, in backticks.
        let mut quoted = message.split('`').skip(1).step_by(2);
        let (found, known): (_, Vec<_>) = (quoted.next().unwrap_or_default(), quoted.collect());
        let nearest = known.iter().min_by_key(|it| strsim::damerau_levenshtein(it, found));
        let key = error.path().to_string();
        match nearest {
            Some(nearest) if message.starts_with("unknown field") => {
                Mistake::unknown_key(key, nearest, &known)
            }
            Some(nearest) if message.starts_with("unknown variant") => {
                let all = known.join(", ");
                Mistake::new(
                    key,
                    format!("{found:?} is not one of {all}; did you mean {nearest:?}?"),
                )
            }
            _ => Mistake::new(key, message.replace("missing field", "it needs the key")),
        }
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn load_text(text: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Loaded, String> {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("larch.toml");
        std::fs::write(&file, text).unwrap();
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        load(Some(&file), variables).map_err(|error| error.to_string())
    }

    #[test]
    fn a_mistake_is_named_by_file_line_and_key_with_the_nearest_spelling() {
        let listeners = "[[listeners]]\nname='a'\nbind='h:1'\n[[listeners]]\nname='b'\nbind='h'";
        for (text, expected) in [
            (
                "\n[health]\nio_timout = '5s'",
                "toml:3: health.io_timout: unknown key; did you mean io_timeout?",
            ),
            (
                "[storage]\ndurability = 'fsnyc'",
                "toml:2: storage.durability: \"fsnyc\" is not one of",
            ),
            (listeners, "toml:6: listeners[1].bind: \"h\" is not a host and port"),
            ("[topics.defaults]\n\nretention.mz = 1", "toml:3: topics.defaults.retention.mz: "),
            (
                "[[listeners]]\nname='a'\nbind='h:1'\nsasl=['SCRAM-SHA256']",
                "PLAIN; did you mean \"SCRAM-SHA-256\"?",
            ),
            ("[[listeners]]\nname='a'\nbind='h:1'\nsasl=[]", "toml:4: listeners[0].sasl: "),
            ("security.super_users = ['admin']", "super_users[0]: it must be `User:` and a name"),
            ("security.super_users = ['User:*']", "super_users[0]: it takes no wildcard"),
            (
                "security.bootstrap_user = { name = '', password_file = 'pw' }",
                "toml:1: security.bootstrap_user.name: ",
            ),
            ("rack = “a”", "curly quotes"),
        ] {
            let error = load_text(text, &[]).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn settings_that_weaken_security_are_warned_of() {
        let listener = |keys: &str| format!("listeners = [{{ name = 'a', {keys} }}]\n");
        let tls = "tls = { cert = 'c', key = 'k', client_ca = 'ca' }";
        let cluster = "cluster = { bind = 'h:2', voters = ['1@h:2'], \
                       tls = { cert = 'c', key = 'k', ca = 'ca' } }";
        for (text, expected) in [
            (listener("bind = 'h:1', sasl = ['PLAIN']"), Some("PLAIN without TLS")),
            (listener("bind = 'h:1', sasl = ['SCRAM-SHA-512']"), None),
            (listener("bind = '127.0.0.1:1', sasl = ['PLAIN']"), None),
            (listener(&format!("bind = 'h:1', sasl = ['PLAIN'], {tls}")), None),
            (listener(&format!("bind = 'h:1', {tls}")) + cluster, Some("can pass for a node")),
            ("security.acls = true".into(), Some("super_users is empty")),
        ] {
            let warnings = load_text(&text, &[]).unwrap().warnings;
            assert_eq!(warnings.len(), expected.iter().len(), "{text}: {warnings:?}");
            assert!(expected.is_none_or(|it| warnings[0].contains(it)), "{warnings:?}");
        }
    }

    #[test]
    fn a_variable_is_toml_or_else_a_string_and_an_unknown_one_only_warns() {
        let variables = [
            ("LARCH_HEALTH__IO_TIMEOUT", "5s"),
            ("LARCH_RACK", "7"),
            ("LARCH_NODE_ID", "7"),
            ("LARCH_TOPICS__DEFAULTS__RETENTION_MS", "60000"),
            ("LARCH_LISTENERS", r#"[{name="a",bind="0.0.0.0:1",advertise="larch:1"}]"#),
            ("LARCH_SERVICE_PORT", "9092"),
        ];
        let Loaded { config, warnings } = load_text("node_id = 2", &variables).unwrap();
        assert_eq!(config.health.io_timeout.0, Duration::from_secs(5));
        assert_eq!((config.node_id.0, config.rack.as_deref()), (7, Some("7")));
        assert_eq!(config.topics.defaults.0["retention.ms"], "60000");
        assert_eq!(config.listeners[0].advertise.as_ref().unwrap().host, "larch");
        assert!(matches!(&warnings[..], [only] if only.contains("LARCH_SERVICE_PORT")));

        let error = load_text("", &[("LARCH_NODE_ID", "one")]).unwrap_err();
        assert!(error.starts_with("LARCH_NODE_ID: node_id: "), "{error}");
    }
}
