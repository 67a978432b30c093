//! Headless Chromium with one tab, driven by its DevTools protocol over a socket pair.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use larch_tests::{PATIENCE, Process, wait_for_ok};
use serde_json::{Value, json};
use tempfile::TempDir;

const FLAGS: [&str; 10] = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

pub struct Browser {
    process: Process,
    pipe: BufReader<UnixStream>,
    session: Option<String>,
    calls: u64,
    events: Vec<Value>,
    _home: TempDir,
}

impl Browser {
    /// Returns once the page has loaded.
    pub fn open(url: &str) -> Browser {
        let (home, (ours, theirs)) = (TempDir::new().unwrap(), UnixStream::pair().unwrap());
        ours.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        let mut command = Command::new("sh");
        // It reads descriptor 3 and writes descriptor 4.
        command.args(["-c", r#"exec chromium "$@" 3<&0 4>&0 </dev/null"#, "sh"]).args(FLAGS);
        command.arg(format!("--user-data-dir={}", home.path().display()));
        command.env("HOME", home.path()).env("TMPDIR", home.path());
        command.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        let process = Process::spawn_with(command.arg("about:blank"), OwnedFd::from(theirs).into());
        drop(command);

        let (pipe, events) = (BufReader::new(ours), Vec::new());
        let mut browser = Browser { process, pipe, session: None, calls: 0, events, _home: home };
        let tab = wait_for_ok("a tab", || {
            let found = browser.call("Target.getTargets", json!({}));
            let mut all = found["targetInfos"].as_array().into_iter().flatten();
            all.find(|it| it["type"] == "page").cloned().ok_or(found.to_string())
        });
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        let session = browser.call("Target.attachToTarget", attach);
        browser.session = session["sessionId"].as_str().map(Into::into);
        for method in ["Network.enable", "Page.enable", "Log.enable"] {
            browser.call(method, json!({}));
        }
        browser.call("Page.navigate", json!({ "url": url }));
        while !browser.events("Page.frameNavigated").iter().any(|it| it["frame"]["url"] == url) {
            browser.receive();
        }
        browser.wait_until("document.readyState == 'complete'");
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut call = json!({ "id": self.calls, "method": method, "params": params });
        if let Some(session) = &self.session {
            call["sessionId"] = json!(session);
        }
        self.pipe.get_mut().write_all(format!("{call}\0").as_bytes()).unwrap();
        let mut reply = std::iter::repeat_with(|| self.receive()).flatten().next().unwrap();
        assert!(reply["id"] == call["id"] && reply["error"].is_null(), "{call} gave {reply}");
        reply["result"].take()
    }

    /// The value of a JavaScript expression in the page.
    pub fn eval(&mut self, expression: &str) -> Value {
        let params = json!({ "expression": expression, "returnByValue": true });
        let mut outcome = self.call("Runtime.evaluate", params);
        assert!(outcome["exceptionDetails"].is_null(), "{expression} gave {outcome}");
        outcome["result"]["value"].take()
    }

    #[track_caller]
    pub fn wait_until(&mut self, expression: &str) {
        self.wait_value(expression, expression, |value| value == true);
    }

    /// Waits until the table in a section satisfies `condition`. A row maps columns to texts.
    #[track_caller]
    pub fn wait_table(&mut self, id: &str, what: &str, condition: impl Fn(&[Value]) -> bool) {
        let rows = format!(
            "[...document.querySelectorAll('#{id} tbody tr')].map(row => Object.fromEntries(
                [...row.cells].map(cell => [cell.dataset.label, cell.textContent])))"
        );
        self.wait_value(what, &rows, |rows| condition(rows.as_array().unwrap()));
    }

    /// The parameters of each such event so far.
    pub fn events(&self, method: &str) -> Vec<&Value> {
        self.events.iter().filter(|it| it["method"] == method).map(|it| &it["params"]).collect()
    }

    #[track_caller]
    fn wait_value(&mut self, what: &str, expression: &str, condition: impl Fn(&Value) -> bool) {
        wait_for_ok(what, || match self.eval(expression) {
            value if condition(&value) => Ok(()),
            value => {
                // The page changes only every other second, and each look costs the browser.
                std::thread::sleep(std::time::Duration::from_millis(200));
                Err(value.to_string())
            }
        });
    }

    /// Gives a reply, and keeps an event.
    fn receive(&mut self) -> Option<Value> {
        let mut bytes = Vec::new();
        let read = self.pipe.read_until(0, &mut bytes);
        assert!(bytes.pop() == Some(0), "Chromium gave {read:?}:\n{}", self.process.stderr());
        let message: Value = serde_json::from_slice(&bytes).unwrap();
        if message["id"].is_null() {
            self.events.push(message);
            return None;
        }
        Some(message)
    }
}
