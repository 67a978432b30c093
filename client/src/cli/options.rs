//! The flags that every program takes.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args};
use clap_complete::Shell;
use tracing::level_filters::LevelFilter;

use super::{Failure, output, parse, password};
use crate::{Client, ClientConfig, Login, Mechanism, Tls};

const TIMEOUT: Duration = Duration::from_secs(30);
/// A wrong address should not take the whole default timeout to show.
const FIRST_CONTACT: Duration = Duration::from_secs(5);

/// Where the brokers are, and how much to say.
#[derive(Args, Debug)]
#[command(next_help_heading = "Common options", about = None, long_about = None)]
pub struct Common {
    /// Brokers to start from, with commas between them
    #[arg(short, long, global = true, visible_alias = "bootstrap-server", env = "LARCH_BROKERS")]
    #[arg(value_name = "HOST:PORT", default_value = "127.0.0.1:9092")]
    brokers: String,
    /// Speak TLS, trusting the system's authorities
    #[arg(long, global = true)]
    tls: bool,
    /// Speak TLS, trusting the authorities in this PEM file
    #[arg(long, global = true, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Speak TLS, and show this PEM certificate to brokers that ask for one
    #[arg(long, global = true, value_name = "FILE", requires = "key_file")]
    cert: Option<PathBuf>,
    /// The private key of --cert
    #[arg(long, global = true, value_name = "FILE", requires = "cert")]
    key_file: Option<PathBuf>,
    /// Log in as this user, with the password in --password-file or else LARCH_PASSWORD
    #[arg(long, global = true, value_name = "NAME", value_parser = parse::user)]
    user: Option<String>,
    /// A file that holds the password of --user
    #[arg(long, global = true, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// How to log in [default: SCRAM-SHA-256]
    #[arg(long, global = true, value_name = "MECHANISM", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(Mechanism::ALL.map(Mechanism::name)).try_map(|name| name.parse::<Mechanism>()))]
    sasl_mechanism: Option<Mechanism>,
    /// How long to wait for brokers, retries included [default: 30s, and 5s for the first contact]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse::timeout)]
    pub timeout: Option<Duration>,
    /// Use JSON
    #[arg(short = 'J', long, global = true)]
    pub json: bool,
    /// Say nothing but errors
    #[arg(short, long, global = true, conflicts_with = "verbose")]
    pub quiet: bool,
    /// Also tell of connections and retries
    #[arg(short, long, global = true, action = ArgAction::Count)]
    verbose: u8,
    /// Print a completion script for a shell, and exit
    #[arg(long, value_name = "SHELL")]
    completions: Option<Shell>,
    /// Write the man pages into a folder, and exit
    #[arg(long, value_name = "DIR", hide = true)]
    man: Option<PathBuf>,
}

impl Common {
    /// Starts the log, and makes the first contact with the cluster.
    pub async fn connect(&self) -> Result<Client, Failure> {
        self.connect_within(self.timeout.unwrap_or(FIRST_CONTACT)).await
    }

    /// As [`Common::connect`], with this long for the first contact.
    pub async fn connect_within(&self, limit: Duration) -> Result<Client, Failure> {
        self.start_log();
        let mut config = ClientConfig::new(&self.brokers)
            .timeout(self.timeout())
            .request_timeout(self.timeout())
            .connect_timeout(limit);
        if let Some(login) = self.login()? {
            config = config.login(login);
        }
        let ca = self.ca.as_deref();
        let tls = match self.cert.as_deref().zip(self.key_file.as_deref()) {
            Some((cert, key)) => Some(Tls::mutual(ca, cert, key)),
            None => (self.tls || ca.is_some()).then(|| Tls::new(ca)),
        };
        if let Some(tls) = tls {
            config = config.tls(tls.map_err(|error| Failure::Failed(error.to_string()))?);
        }
        Ok(Client::connect(config).await?)
    }

    fn login(&self) -> Result<Option<Login>, Failure> {
        let Some(user) = &self.user else {
            // Not left to clap, which cannot see across a subcommand.
            return match self.password_file.is_some() || self.sasl_mechanism.is_some() {
                true => Err(Failure::Usage("a login needs a name; add --user".into())),
                false => Ok(None),
            };
        };
        let password = match &self.password_file {
            Some(path) => password::from_file(path)?,
            None => password::from_environment()?,
        };
        let login = Login::new(user, password);
        Ok(Some(self.sasl_mechanism.into_iter().fold(login, Login::mechanism)))
    }

    /// `--timeout`, or its default.
    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(TIMEOUT)
    }

    /// Tells the user something, unless `-q` forbids it.
    pub fn note(&self, message: impl fmt::Display) {
        if !self.quiet {
            output::say(message);
        }
    }

    fn start_log(&self) {
        let level = match (self.quiet, self.verbose) {
            (true, _) => LevelFilter::OFF,
            (false, 0) => LevelFilter::WARN,
            (false, _) => LevelFilter::DEBUG,
        };
        let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level);
        log.with_ansi(false).with_target(false).log_internal_errors(false).init();
    }
}
