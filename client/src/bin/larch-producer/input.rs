//! Reads files and stdin on a thread of its own, and splits them into records.
//!
//! Invariant: every whole line is handed on before the next read, so slow input holds none back.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use larch_client::cli::Failure;
use larch_client::cli::parse::Delimiter;
use memchr::memmem::Finder;
use tokio::sync::mpsc;

use crate::encoding::{self, SAMPLE_BYTES, UTF8_BOM};

const READ_BYTES: usize = 64 << 10;
const GROUP_LINES_MAX: usize = 1024;
/// Input that never ends a line must not take all memory.
const LINE_BYTES_MAX: usize = 128 << 20;

/// Consecutive lines of one file.
pub struct Lines {
    pub source: Arc<str>,
    /// Counted from 1.
    pub first_number: u64,
    pub lines: Vec<Bytes>,
    pub warning: Option<&'static str>,
}

pub struct Input {
    paths: Vec<PathBuf>,
    delimiter: Option<Delimiter>,
}

impl Input {
    /// Looks at every file, so that a mistake in the last stops the run before the first is sent.
    pub fn check(paths: &[PathBuf], delimiter: Option<Delimiter>) -> Result<Input, Failure> {
        for path in paths.iter().filter(|path| !is_stdin(path)) {
            let checked = sample(path).map_err(unreadable).and_then(|start| match delimiter {
                Some(_) => Ok(()),
                None => encoding::check(&start),
            });
            checked.map_err(|cause| Failure::Failed(format!("{}: {cause}", path.display())))?;
        }
        let paths = if paths.is_empty() { vec!["-".into()] } else { paths.to_vec() };
        Ok(Input { paths, delimiter })
    }

    /// Starts reading. An error is the last item.
    pub fn read(self) -> mpsc::Receiver<Result<Lines, String>> {
        let (sender, receiver) = mpsc::channel(4);
        std::thread::spawn(move || {
            for path in &self.paths {
                let source =
                    if is_stdin(path) { "stdin".into() } else { path.display().to_string() };
                let splitter = Splitter::new(source.as_str().into(), self.delimiter.as_ref());
                let emit =
                    |lines| sender.blocking_send(Ok(lines)).map_err(|_| "left unread".to_owned());
                if let Err(cause) =
                    open(path).map_err(unreadable).and_then(|from| splitter.run(from, emit))
                {
                    // Nobody may be listening any more.
                    let _ = sender.blocking_send(Err(format!("{source}: {cause}")));
                    return;
                }
            }
        });
        receiver
    }
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if is_stdin(path) { Box::new(io::stdin().lock()) } else { Box::new(File::open(path)?) })
}

/// The start of a file. A pipe can be read only once, so it is left alone.
fn sample(path: &Path) -> io::Result<Vec<u8>> {
    let (mut start, kind) = (Vec::new(), path.metadata()?);
    if kind.is_file() || kind.is_dir() {
        File::open(path)?.take(SAMPLE_BYTES as u64).read_to_end(&mut start)?;
    }
    Ok(start)
}

fn unreadable(cause: io::Error) -> String {
    format!("cannot read it: {cause}; check the path")
}

struct Splitter<'a> {
    source: Arc<str>,
    /// Whether the input is text, as opposed to exact bytes between delimiters.
    is_text: bool,
    end: Finder<'a>,
    buffer: BytesMut,
    /// How much of the buffer is known to hold no delimiter.
    searched: usize,
    taken: u64,
}

impl<'a> Splitter<'a> {
    fn new(source: Arc<str>, delimiter: Option<&'a Delimiter>) -> Self {
        let end = Finder::new(delimiter.map_or(&b"\n"[..], |delimiter| &delimiter.0));
        let is_text = delimiter.is_none();
        Splitter { source, is_text, end, buffer: BytesMut::new(), searched: 0, taken: 0 }
    }

    fn run(
        mut self,
        mut from: impl Read,
        mut emit: impl FnMut(Lines) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut block = vec![0; READ_BYTES];
        loop {
            let count = match from.read(&mut block) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map_err(unreadable)?,
            };
            self.buffer.extend_from_slice(&block[..count]);
            while let Some(lines) = self.take_group(count == 0)? {
                emit(lines)?;
            }
            if count == 0 {
                return Ok(());
            }
            if self.buffer.len() > LINE_BYTES_MAX {
                let (number, mib) = (self.taken + 1, LINE_BYTES_MAX >> 20);
                return Err(format!(
                    "record {number} has not ended after {mib} MiB; check the delimiter"
                ));
            }
        }
    }

    fn take_group(&mut self, at_end: bool) -> Result<Option<Lines>, String> {
        let (first_number, mut lines) = (self.taken + 1, Vec::new());
        while lines.len() < GROUP_LINES_MAX {
            let Some(line) = self.take_line(at_end)? else { break };
            lines.push(line);
        }
        let only_line = lines.first().filter(|_| self.is_text && at_end && self.taken == 1);
        let warning = only_line.filter(|line| line.trim_ascii_end().contains(&b'\r')).map(|_| {
            r"only LF and CRLF end a line, so all of this is one record; to split at CR, use -D '\r'"
        });
        let source = self.source.clone();
        Ok((!lines.is_empty()).then_some(Lines { source, first_number, lines, warning }))
    }

    fn take_line(&mut self, at_end: bool) -> Result<Option<Bytes>, String> {
        let delimiter_bytes = self.end.needle().len();
        let found = self.end.find(&self.buffer[self.searched..]).map(|at| self.searched + at);
        if found.is_none() && (!at_end || self.buffer.is_empty()) {
            self.searched = (self.buffer.len() + 1).saturating_sub(delimiter_bytes);
            return Ok(None);
        }
        let is_first_text = self.is_text && self.taken == 0;
        if is_first_text {
            encoding::check(&self.buffer)?;
        }
        let mut line = self.buffer.split_to(found.unwrap_or(self.buffer.len())).freeze();
        self.searched = 0;
        if is_first_text && line.starts_with(UTF8_BOM) {
            line.advance(UTF8_BOM.len());
        }
        if found.is_some() {
            self.buffer.advance(delimiter_bytes);
            if self.is_text && line.ends_with(b"\r") {
                line.truncate(line.len() - 1);
            }
        } else if line.is_empty() {
            // An empty file that was saved with a BOM.
            return Ok(None);
        }
        self.taken += 1;
        Ok(Some(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives one byte per read, as the slowest pipe would.
    struct Drip<'a>(&'a [u8]);

    impl Read for Drip<'_> {
        fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
            self.0.read(&mut into[..1])
        }
    }

    fn check(input: &[u8], delimiter: Option<&str>, expected: &[&[u8]]) {
        let delimiter = delimiter.map(|text| Delimiter(text.into()));
        for from in [Box::new(input) as Box<dyn Read>, Box::new(Drip(input))] {
            let mut all = Vec::new();
            let emit = |group: Lines| {
                assert_eq!(group.first_number, all.len() as u64 + 1);
                all.extend(group.lines);
                Ok(())
            };
            Splitter::new("test".into(), delimiter.as_ref()).run(from, emit).unwrap();
            assert_eq!(all, expected, "{}", input.escape_ascii());
        }
    }

    #[test]
    fn lines_are_the_same_however_the_reads_fall() {
        check(b"\xEF\xBB\xBFa\r\n\r\n\nb\rc\nlast", None, &[b"a", b"", b"", b"b\rc", b"last"]);
        check(b"a\n\xEF\xBB\xBFb\n", None, &[b"a", b"\xEF\xBB\xBFb"]);
        check(b"\xEF\xBB\xBF", None, &[]);
        check(b"", None, &[]);
        check(&[b'\n'; 3000], None, &[&b""[..]; 3000]);
    }

    #[test]
    fn with_a_delimiter_every_other_byte_stays() {
        check(
            b"\xEF\xBB\xBFa\r\n|b||||\xFF||",
            Some("||"),
            &[b"\xEF\xBB\xBFa\r\n|b", b"", b"\xFF"],
        );
        check(b"\xFF\xFEa\0\r\nb", Some("\n"), &[b"\xFF\xFEa\0\r", b"b"]);
    }
}
