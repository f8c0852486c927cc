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
use tracing::warn;

use crate::{state::Checkpoint, sys::stored};

/// A process that was just killed holds the lock until its scheduler is detached.
const LOCK_RETRY: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(100)).with_max_times(30);

/// The locked run folder. Dropping this releases the lock.
pub struct RunDir {
    pub path: PathBuf,
    checkpoints: mpsc::Sender<Checkpoint>,
    writer: JoinHandle<()>,
    _lock: File,
}

impl RunDir {
    /// Creates and locks the folder. Returns `None` if it cannot be used, which is no reason to
    /// leave containers unplaced.
    pub fn open(path: &Path) -> anyhow::Result<Option<Self>> {
        let create = || -> io::Result<File> {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            File::create(path.join("lock"))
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
        let locked = (|| lock.try_lock()).retry(LOCK_RETRY).when(is_held).call();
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
