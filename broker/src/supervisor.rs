//! Tells systemd that the node is ready, or stopping. Without `NOTIFY_SOCKET` nothing is sent.

use sd_notify::NotifyState;

pub fn ready() {
    tell(NotifyState::Ready);
}

pub fn stopping() {
    tell(NotifyState::Stopping);
}

fn tell(state: NotifyState<'_>) {
    if let Err(cause) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot reach the service manager at NOTIFY_SOCKET: {cause}");
    }
}
