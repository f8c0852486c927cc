//! The channel through which every adapter reaches the task that owns the node.

use tokio::sync::{mpsc, oneshot};

use super::{Answer, Event, Snapshot};

/// What the daemon's loop receives.
pub enum Message {
    /// An event for the state machine, and where to send its answer if it has one.
    Event(Box<Event>, Option<oneshot::Sender<Answer>>),
    /// A request for a copy of the node's state.
    Snapshot(oneshot::Sender<Snapshot>),
    /// The pod's preStop hook asks whether the plugin is being uninstalled.
    PreStop(oneshot::Sender<bool>),
}

/// The sending end. It works from any thread, and messages arrive in the order that they were sent.
/// Once the plugin is stopping, messages are dropped and requests return `None`.
#[derive(Clone)]
pub struct NodeHandle(mpsc::UnboundedSender<Message>);

impl NodeHandle {
    /// Makes the channel. It needs no bound, because its receiver never waits for anything else.
    pub fn channel() -> (Self, mpsc::UnboundedReceiver<Message>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    /// Sends an event that has no answer.
    pub fn send(&self, event: Event) {
        let _ = self.0.send(Message::Event(event.into(), None));
    }

    /// Sends an event, and waits for its answer.
    pub async fn ask(&self, event: Event) -> Option<Answer> {
        self.request(|answer| Message::Event(event.into(), Some(answer))).await.ok()
    }

    /// Sends a message that holds a way to answer it. A task can await the result, and a thread
    /// can block on it.
    pub fn request<T>(
        &self,
        message: impl FnOnce(oneshot::Sender<T>) -> Message,
    ) -> oneshot::Receiver<T> {
        let (sender, answer) = oneshot::channel();
        let _ = self.0.send(message(sender));
        answer
    }
}
