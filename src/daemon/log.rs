//! The log. A thread of its own writes it, so a full disk or a stalled reader holds nothing up.
//!
//! tracing-appender would lose lines without saying so, and can block on stdout as it ends.

use std::{
    io::{self, Write},
    iter,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::Duration,
};

use tracing::warn;

use crate::model::text::count;

/// A Synchronize logs a line for each container, and this is the most containers that the scheduler
/// takes.
const QUEUED_LINES: usize = 8192;
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

enum Entry {
    Line(Vec<u8>),
    /// This is dropped once everything before it has been written.
    Marker(mpsc::Sender<()>),
}

#[derive(Clone)]
struct Queue {
    entries: SyncSender<Entry>,
    lost: Arc<AtomicUsize>,
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.entries.try_send(Entry::Line(line.to_vec())).is_err() {
            self.lost.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The running log. Dropping it waits, briefly, for the last lines to be written.
pub struct Log(Queue);

impl Log {
    /// Sends everything that `tracing` is given to stderr, through the log's thread.
    pub fn start() -> io::Result<Self> {
        let (entries, received) = mpsc::sync_channel(QUEUED_LINES);
        let queue = Queue { entries, lost: Arc::default() };
        let (lost, log) = (queue.lost.clone(), Self(queue.clone()));
        thread::Builder::new().name("log".into()).spawn(move || keep_writing(&received, &lost))?;
        tracing_subscriber::fmt().with_writer(move || queue.clone()).with_target(false).init();
        Ok(log)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let (marker, written) = mpsc::channel();
        drop(self.0.entries.try_send(Entry::Marker(marker)));
        let _ = written.recv_timeout(EXIT_PATIENCE);
    }
}

fn keep_writing(entries: &Receiver<Entry>, lost: &AtomicUsize) {
    for first in entries {
        for entry in iter::once(first).chain(entries.try_iter()) {
            match entry {
                Entry::Line(line) => drop(io::stderr().write_all(&line)),
                Entry::Marker(marker) => drop(marker),
            }
        }
        match lost.swap(0, Ordering::Relaxed) {
            0 => {}
            lines => warn!("the log was not being read, and lacks {}", count(lines, "line")),
        }
    }
}
