//! The scheduler's part in taking the node over from an earlier process, whose scheduler may still
//! be attached.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::kernel;

const DETACH_TIMEOUT: Duration = Duration::from_secs(10);
/// This is short, because nothing is enforced from the detaching until this notices it.
const DETACH_INTERVAL: Duration = Duration::from_millis(2);

/// What the scheduler's thread tells the daemon during a takeover.
pub struct Takeover {
    /// This gives a reason if taking over would lose the node its scheduler, and otherwise closes.
    pub failure: oneshot::Receiver<String>,
    /// This closes once the earlier scheduler should be detached.
    pub ready_to_attach: oneshot::Receiver<()>,
}

/// The thread's end of a [`Takeover`]. Dropping it lets the takeover go ahead to its end.
pub struct Signals {
    failure: Option<oneshot::Sender<String>>,
    _ready_to_attach: oneshot::Sender<()>,
}

impl Takeover {
    /// Makes both ends.
    pub fn channel() -> (Self, Signals) {
        let (failure, ready) = (oneshot::channel(), oneshot::channel());
        let signals = Signals { failure: Some(failure.0), _ready_to_attach: ready.0 };
        (Self { failure: failure.1, ready_to_attach: ready.1 }, signals)
    }
}

impl Signals {
    /// Reports that the kernel has accepted the programs.
    pub(super) fn loaded(&mut self) {
        self.failure = None;
    }

    /// Reports that the scheduler cannot run. That is no loss if the earlier one does not either.
    pub(super) fn failed(self, reason: &str) {
        if let Some(failure) = self.failure.filter(|_| is_ours_attached()) {
            let _ = failure.send(reason.to_owned());
        }
    }

    /// Has the earlier scheduler detached, and waits until the kernel is free.
    pub(super) fn make_room(self) {
        drop(self);
        let began = Instant::now();
        while kernel::holder().is_some() && began.elapsed() < DETACH_TIMEOUT {
            sleep(DETACH_INTERVAL);
        }
    }
}

fn is_ours_attached() -> bool {
    kernel::holder().is_some_and(|name| name == "temper")
}
