//! The rules that span keys, and making paths absolute.

use std::path::{Component, Path, PathBuf};

use larch_controller::topic_config::{self, Key, TopicDefaults};

use super::{Address, Config, Durability};

const UNKNOWN_KEY: &str = "unknown key";

/// What is wrong with one key.
#[derive(Debug)]
pub(super) struct Mistake {
    pub key: String,
    pub problem: String,
}

impl Mistake {
    pub fn new(key: impl Into<String>, problem: impl Into<String>) -> Mistake {
        Mistake { key: key.into(), problem: problem.into() }
    }

    pub fn unknown_key(key: String, nearest: &str, known: &[&str]) -> Mistake {
        let all = known.join(", ");
        Mistake::new(key, format!("{UNKNOWN_KEY}; did you mean {nearest}? The keys here are {all}"))
    }

    pub fn is_unknown_key(&self) -> bool {
        self.problem.starts_with(UNKNOWN_KEY)
    }
}

pub(super) fn require(holds: bool, key: impl Into<String>, problem: &str) -> Result<(), Mistake> {
    if holds { Ok(()) } else { Err(Mistake::new(key, problem)) }
}

/// Relative paths start from `base`.
pub(super) fn check(mut config: Config, base: &Path) -> Result<Config, Mistake> {
    require(i32::try_from(config.node_id.0).is_ok(), "node_id", "it must be below 2147483648")?;
    require(config.rack.as_ref().is_none_or(|it| it.len() < 256), "rack", "it is too long")?;
    check_directories(&mut config, base)?;
    check_listeners(&mut config, base)?;
    config.cluster.as_mut().map_or(Ok(()), |cluster| cluster.check(base))?;
    check_topics(&config)?;
    config.groups.check()?;
    config.transactions.check()?;
    let problem = "it must be above zero; to stop scrubbing, set scrub_interval = \"never\"";
    require(config.health.scrub_rate.0 > 0, "health.scrub_rate", problem)?;
    config.security.check(base)?;
    config.limits.check()?;
    config.http.as_mut().map_or(Ok(()), |http| http.check(base))?;
    Ok(config)
}

fn check_directories(config: &mut Config, base: &Path) -> Result<(), Mistake> {
    resolve(&mut config.metadata_dir, base, "metadata_dir")?;
    require(!config.log_dirs.is_empty(), "log_dirs", "it needs at least one directory")?;
    for at in 0..config.log_dirs.len() {
        let key = format!("log_dirs[{at}]");
        resolve(&mut config.log_dirs[at], base, &key)?;
        let (earlier, this) = (&config.log_dirs[..at], &config.log_dirs[at]);
        require(*this != config.metadata_dir, &key, "it is metadata_dir too; give each its own")?;
        let inside = config.metadata_dir.strip_prefix(this).ok().and_then(|it| it.iter().next());
        let mistakable = inside.is_some_and(|name| name.to_string_lossy().contains(['-', '.']));
        let problem = "it holds metadata_dir under a name that could be a replica's; \
                       move it out, or leave '-' and '.' out of its name";
        require(!mistakable, &key, problem)?;
        let apart =
            earlier.iter().all(|other| !this.starts_with(other) && !other.starts_with(this));
        require(apart, &key, "it repeats, holds or lies inside another of log_dirs")?;
    }
    Ok(())
}

fn check_listeners(config: &mut Config, base: &Path) -> Result<(), Mistake> {
    require(!config.listeners.is_empty(), "listeners", "it needs at least one listener")?;
    for at in 0..config.listeners.len() {
        let key = |field: &str| format!("listeners[{at}].{field}");
        if let Some(tls) = &mut config.listeners[at].tls {
            tls.resolve(base, &key("tls"))?;
        }
        let (earlier, this) = (&config.listeners[..at], &config.listeners[at]);
        require(!this.name.is_empty(), key("name"), "it cannot be empty")?;
        let unique = earlier.iter().all(|other| other.name != this.name);
        require(unique, key("name"), "another listener has the same name")?;
        let free = this.bind.port == 0 || earlier.iter().all(|other| other.bind != this.bind);
        require(free, key("bind"), "another listener has the same address")?;
        let offers = this.sasl.as_ref().is_none_or(|offered| !offered.is_empty());
        require(offers, key("sasl"), "it needs a mechanism; for no login, leave the key out")?;
        check_advertised(&this.bind, this.advertise.as_ref(), &format!("listeners[{at}]"))?;
    }
    Ok(())
}

pub(super) fn check_advertised(
    bind: &Address,
    told: Option<&Address>,
    table: &str,
) -> Result<(), Mistake> {
    match told {
        None => {
            let problem =
                "nobody can connect to a wildcard; set `advertise` to an address they can reach";
            require(!bind.is_wildcard(), format!("{table}.bind"), problem)
        }
        Some(told) => {
            let problem = "it must be a host and port that others can reach";
            require(told.is_reachable(), format!("{table}.advertise"), problem)
        }
    }
}

fn check_topics(config: &Config) -> Result<(), Mistake> {
    let topics = &config.topics;
    let most = larch_controller::PARTITIONS_PER_TOPIC_MAX;
    let in_range = (1..=most).contains(&(topics.partitions as usize));
    require(in_range, "topics.partitions", &format!("it must be from 1 to {most}"))?;
    let sound = topics.replication_factor.is_none_or(|it| (1..=i16::MAX as u16).contains(&it));
    require(sound, "topics.replication_factor", &format!("it must be from 1 to {}", i16::MAX))?;
    for (name, value) in &topics.defaults.0 {
        let key = format!("topics.defaults.{name}");
        require(name != topic_config::DURABILITY, &key, "set storage.durability instead")?;
        let checked = Key::named(name).and_then(|known| known.check(value));
        checked.map_err(|rejection| Mistake::new(key, rejection.message))?;
    }
    Ok(())
}

/// Symbolic links stay as they are, since the path may lie on a disk that hangs.
pub(super) fn resolve(path: &mut PathBuf, base: &Path, key: &str) -> Result<(), Mistake> {
    require(!path.as_os_str().is_empty(), key, "it cannot be empty")?;
    let home = path.components().next() == Some(Component::Normal("~".as_ref()));
    require(!home, key, "`~` is not expanded here; write the full path")?;
    *path = base.join(&*path).components().collect();
    require(path.to_str().is_some(), key, "the path is not UTF-8")
}

impl Config {
    /// What a topic has where it sets nothing itself.
    pub fn topic_defaults(&self) -> TopicDefaults {
        let defaults = TopicDefaults::new(&self.topics.defaults.0).expect("they have been checked");
        match self.storage.durability {
            None => defaults,
            Some(Durability::Fsync) => defaults.with_durability(topic_config::Durability::Fsync),
            Some(Durability::PageCache) => {
                defaults.with_durability(topic_config::Durability::PageCache)
            }
        }
    }
}
