//! How every command meets its user: tables or JSON, notes, bars, and the question before a loss.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use larch_client::Client;
use larch_client::cli::{Common, Failure, output};
use serde_json::Value;

/// The pause between two looks at something that is under way.
pub const LOOK_EVERY: Duration = Duration::from_millis(100);

pub struct Console {
    common: Common,
}

/// The flag of commands that destroy data.
#[derive(Debug, clap::Args)]
pub struct Consent {
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

impl Console {
    pub fn new(common: Common) -> Console {
        Console { common }
    }

    pub async fn connect(&self) -> Result<Client, Failure> {
        self.common.connect().await
    }

    /// As [`Console::connect`], for a cluster that may still be starting.
    pub async fn connect_patiently(&self) -> Result<Client, Failure> {
        self.common.connect_within(self.timeout()).await
    }

    pub fn timeout(&self) -> Duration {
        self.common.timeout()
    }

    /// Prints an answer: `json` with `--json`, and otherwise the table.
    pub fn show<const N: usize>(
        &self,
        json: Value,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Result<(), Failure> {
        if self.common.json {
            return print_json(&json);
        }
        output::print(table(header, rows).as_bytes())
    }

    /// Prints a second table under an answer, unless it is empty or the answer was JSON.
    pub fn show_more<const N: usize>(
        &self,
        header: [&str; N],
        rows: Vec<[String; N]>,
    ) -> Result<(), Failure> {
        if self.common.json || rows.is_empty() {
            return Ok(());
        }
        output::print(format!("\n{}", table(header, rows)).as_bytes())
    }

    /// Tells the user something on stderr, unless `-q` forbids it.
    pub fn note(&self, note: impl Display) {
        self.common.note(note);
    }

    /// A bar of bytes. It shows only on a terminal, and goes when it is dropped.
    pub fn bar(&self, label: String) -> ProgressBar {
        self.progress("{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left", &label)
    }

    /// As [`Console::bar`], for work of unknown size.
    pub fn spinner(&self, label: &str) -> ProgressBar {
        self.progress("{spinner} {msg} {elapsed}", label)
    }

    fn progress(&self, template: &str, label: &str) -> ProgressBar {
        let bar = if self.common.quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
        bar.with_style(ProgressStyle::with_template(template).expect("the template is ours"))
            .with_message(output::escaped(label))
            .with_finish(ProgressFinish::AndClear)
    }

    /// Tells of a change: `json` on stdout with `--json`, and otherwise a note on stderr.
    pub fn done(&self, json: Value, note: impl Display) -> Result<(), Failure> {
        if self.common.json {
            return print_json(&json);
        }
        self.common.note(note);
        Ok(())
    }

    /// As [`Console::confirm`], for a grave step that destroys nothing: a script need not consent.
    pub fn confirm_on_terminal(
        &self,
        consent: &Consent,
        effect: impl Display,
    ) -> Result<(), Failure> {
        if io::stdin().is_terminal() { self.confirm(consent, effect) } else { Ok(()) }
    }

    /// Shows `loss`, and goes on only with `--yes` or a yes from a terminal.
    pub fn confirm(&self, consent: &Consent, loss: impl Display) -> Result<(), Failure> {
        if consent.yes {
            self.common.note(format_args!("{loss}"));
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(Failure::Usage(format!("{loss}; add --yes to go ahead")));
        }
        output::say(loss);
        let mut answer = String::new();
        let asked = io::stderr().write_all(b"Go ahead? [y/N] ");
        let answered = asked.and_then(|()| io::stdin().read_line(&mut answer));
        match (answered, answer.trim().to_lowercase().as_str()) {
            (Ok(_), "y" | "yes") => Ok(()),
            _ => Err(Failure::Failed("not confirmed, so nothing has changed".into())),
        }
    }
}

fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| output::escaped(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

fn print_json(json: &Value) -> Result<(), Failure> {
    let mut line = Vec::new();
    output::put_json(&mut line, json, output::is_terminal());
    output::print(&line)
}

/// A table's cell for what may be missing.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// A table's cell for a list.
pub fn joined(values: &[impl ToString]) -> String {
    let all: Vec<_> = values.iter().map(ToString::to_string).collect();
    or_dash((!all.is_empty()).then(|| all.join(",")))
}
