//! Ctrl-C and SIGTERM: the first asks a program to finish what it has begun.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::{Failure, output};

/// Tells whether the user has asked the program to stop.
#[derive(Clone, Debug)]
pub struct Interrupt(watch::Receiver<bool>);

impl Interrupt {
    /// Takes over both signals. A second one ends the process, and so does `grace` running out,
    /// since the program may be stuck in a write.
    pub fn watch(grace: Duration) -> Result<Interrupt, Failure> {
        let listen = |kind| {
            signal(kind).map_err(|cause| Failure::Failed(format!("cannot take signals: {cause}")))
        };
        let (mut int, mut term) =
            (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        let (raise, raised) = watch::channel(false);
        tokio::spawn(async move {
            tokio::select! { _ = int.recv() => {}, _ = term.recv() => {} }
            raise.send_replace(true);
            tokio::select! {
                _ = int.recv() => {}
                _ = term.recv() => {}
                () = tokio::time::sleep(grace) => {}
            }
            output::say("interrupted before the work in hand was done");
            std::process::exit(1);
        });
        Ok(Interrupt(raised))
    }

    /// Ends once a signal has come.
    pub async fn raised(&mut self) {
        // The task that holds the sender lives as long as the process.
        let _ = self.0.wait_for(|&raised| raised).await;
    }
}
