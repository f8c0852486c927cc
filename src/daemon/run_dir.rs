//! The run folder. Its lock admits one plugin at a time, and a thread keeps its checkpoint current.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::mpsc,
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::bail;
use backon::{BlockingRetryable, ConstantBuilder};
use tokio::time::sleep;
use tracing::warn;

use crate::{state::Checkpoint, sys::stored};

const LOCK: &str = "lock";
/// This is short, because no plugin answers the runtime between two holders of the lock.
const LOCK_INTERVAL: Duration = Duration::from_millis(10);
const VACANCY_INTERVAL: Duration = Duration::from_secs(1);

/// The locked run folder. Dropping this releases the lock.
pub struct RunDir {
    pub path: PathBuf,
    checkpoints: mpsc::Sender<Checkpoint>,
    writer: JoinHandle<()>,
    _lock: File,
}

impl RunDir {
    /// Creates and locks the folder, and waits up to `patience` for another process to unlock it.
    /// Returns `None` if it cannot be used, which is no reason to leave containers unplaced.
    pub fn open(path: &Path, patience: Duration) -> anyhow::Result<Option<Self>> {
        let create = || -> io::Result<File> {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            File::create(path.join(LOCK))
        };
        let lock = match create() {
            Ok(lock) => lock,
            Err(error) => {
                warn!(
                    "going on without a state file or an admin socket: cannot use {}: {error}; name another with --run-dir",
                    path.display()
                );
                return Ok(None);
            }
        };
        let is_held = |error: &TryLockError| matches!(error, TryLockError::WouldBlock);
        let tries = patience.div_duration_f32(LOCK_INTERVAL) as usize;
        let pauses = ConstantBuilder::new().with_delay(LOCK_INTERVAL).with_max_times(tries);
        let locked = (|| lock.try_lock()).retry(pauses).when(is_held).call();
        if locked.as_ref().is_err_and(is_held) {
            bail!("another temper is running in {}; stop it first", path.display());
        }
        let (checkpoints, received) = mpsc::channel();
        let folder = path.to_owned();
        let writer = thread::Builder::new()
            .name("checkpoint".into())
            .spawn(move || keep_writing(&folder, &received))?;
        Ok(Some(Self { path: path.to_owned(), checkpoints, writer, _lock: lock }))
    }

    /// Queues a checkpoint and returns at once. Of several that are waiting, only the last is
    /// written.
    pub fn save(&self, checkpoint: Checkpoint) {
        let _ = self.checkpoints.send(checkpoint);
    }

    /// Waits for the last checkpoint to be written.
    pub fn close(self) {
        drop(self.checkpoints);
        let _ = self.writer.join();
    }
}

/// Waits until no plugin has the folder. It must be free twice in a row, because it is also free for
/// a moment during a handover.
pub async fn await_vacancy(path: &Path) {
    let is_free = || File::open(path.join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok());
    let mut times_free = 0;
    while times_free < 2 {
        sleep(VACANCY_INTERVAL).await;
        times_free = if is_free() { times_free + 1 } else { 0 };
    }
}

fn keep_writing(folder: &Path, checkpoints: &mpsc::Receiver<Checkpoint>) {
    let mut written = None;
    let mut failing = false;
    while let Ok(first) = checkpoints.recv() {
        let latest = checkpoints.try_iter().last().unwrap_or(first);
        if written.as_ref() == Some(&latest) {
            continue;
        }
        let result = stored::store(&latest, folder);
        if let (Err(error), false) = (&result, failing) {
            warn!(
                "cannot write the state file in {}: {error}; a restart will go by the cpusets",
                folder.display()
            );
        }
        failing = result.is_err();
        written = result.ok().map(|()| latest);
    }
}
