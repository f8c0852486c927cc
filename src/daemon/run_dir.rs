//! The run folder: one plugin at a time, and its state file kept current off the reply path.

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
use tracing::warn;

use crate::{state::state_file::Saved, sys::stored::Stored};

/// A predecessor that was just killed holds the lock until its scheduler is detached.
const LOCK_TRIES: u32 = 30;
const LOCK_PAUSE: Duration = Duration::from_millis(100);

pub struct RunDir {
    pub path: PathBuf,
    states: mpsc::Sender<Saved>,
    writer: JoinHandle<()>,
    _lock: File,
}

impl RunDir {
    /// `None` when the folder cannot be had, which is no reason to leave containers unplaced.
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
        let held = |_| {
            matches!(lock.try_lock(), Err(TryLockError::WouldBlock))
                .then(|| thread::sleep(LOCK_PAUSE))
                .is_some()
        };
        if (0..LOCK_TRIES).all(held) {
            bail!("another temper is running in {}; stop it first", path.display());
        }
        let (states, received) = mpsc::channel();
        let folder = path.to_owned();
        let writer = thread::Builder::new()
            .name("state".into())
            .spawn(move || keep_writing(&folder, &received))?;
        Ok(Some(Self { path: path.to_owned(), states, writer, _lock: lock }))
    }

    pub fn save(&self, state: Saved) {
        let _ = self.states.send(state);
    }

    /// Waits for the last state to be written.
    pub fn close(self) {
        drop(self.states);
        let _ = self.writer.join();
    }
}

fn keep_writing(folder: &Path, states: &mpsc::Receiver<Saved>) {
    let mut written = None;
    let mut failing = false;
    while let Ok(first) = states.recv() {
        let latest = states.try_iter().last().unwrap_or(first);
        if written.as_ref() == Some(&latest) {
            continue;
        }
        let result = latest.store(folder);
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
