//! Passing the node from one process to the next, so that an upgrade leaves no gap in enforcement.
//!
//! The kernel takes one scheduler at a time, and a container fails if two plugins set its cpuset. So
//! the two processes take turns:
//!
//! 1. The successor loads its scheduler, which the kernel verifies, and does not attach it.
//! 2. It connects to the handover socket. The predecessor leaves the runtime and unlocks the run
//!    folder, and its scheduler goes on.
//! 3. The successor gets the runtime's containers, fills its maps, and closes the connection.
//! 4. The predecessor detaches its scheduler, and the successor attaches its own.
//!
//! A successor that dies also closes the connection, so neither side can be left waiting.

use std::{
    fs,
    future::pending,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::api;

const SOCKET: &str = "handover.sock";
/// All that a successor sends. The number is the version of the steps above.
const REQUEST: &[u8; 12] = b"take over 1\n";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a scheduler goes on for a successor that never gets the runtime's containers. Its maps
/// are no longer kept current.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(60);

/// The socket on which a successor asks for the node. Dropping this removes its file.
pub struct HandoverSocket(Option<(UnixListener, PathBuf)>);

/// A process that has asked for the node.
pub struct Successor(UnixStream);

/// The process that has been asked for the node. Dropping this lets it detach its scheduler.
pub struct Predecessor {
    _connection: Option<UnixStream>,
}

impl HandoverSocket {
    /// Listens in the run folder, which must be locked. A successor can do without the socket, so a
    /// failure is only logged.
    pub fn open(folder: Option<&Path>) -> Self {
        Self(folder.map(|folder| folder.join(SOCKET)).and_then(|path| {
            let _ = fs::remove_file(&path);
            let complain = |error: &_| warn!("an upgrade will pause enforcement: {error}");
            Some((UnixListener::bind(&path).inspect_err(complain).ok()?, path))
        }))
    }

    /// Waits for a process of root's, or of this one's user, to ask for the node.
    pub async fn successor(&self) -> Successor {
        let Some((listener, _)) = &self.0 else { return pending().await };
        loop {
            let Ok((mut peer, _)) = listener.accept().await else {
                // The process is out of file descriptors, and another try would fail at once.
                sleep(REQUEST_TIMEOUT).await;
                continue;
            };
            let mut request = [0; REQUEST.len()];
            if peer.peer_cred().is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid()))
                && let Ok(Ok(_)) = timeout(REQUEST_TIMEOUT, peer.read_exact(&mut request)).await
                && request == *REQUEST
            {
                return Successor(peer);
            }
        }
    }
}

impl Drop for HandoverSocket {
    fn drop(&mut self) {
        let _ = self.0.as_ref().map(|(_, path)| fs::remove_file(path));
    }
}

impl Successor {
    /// Waits until it is ready to attach its scheduler, has none to attach, or has died.
    pub async fn needs_the_kernel(mut self) {
        let _ = timeout(SUCCESSOR_TIMEOUT, self.0.read(&mut [0])).await;
    }
}

impl Predecessor {
    /// Whether a plugin runs in this run folder.
    pub async fn exists(folder: &Path) -> bool {
        UnixStream::connect(folder.join(api::SOCKET)).await.is_ok()
    }

    /// Asks the running plugin to give up the run folder. One that has no handover socket, as
    /// the first release has not, is sent SIGTERM.
    pub async fn ask(folder: &Path) -> Result<Self> {
        if let Ok(mut connection) = UnixStream::connect(folder.join(SOCKET)).await {
            connection.write_all(REQUEST).await.context("cannot ask for the node")?;
            return Ok(Self { _connection: Some(connection) });
        }
        if let Some(pid) = process_in_charge(folder).await? {
            info!("the running plugin cannot hand over, so its process {pid} is being stopped");
            kill_process(pid, Signal::TERM)
                .with_context(|| format!("cannot stop the running plugin; stop process {pid}"))?;
        }
        Ok(Self { _connection: None })
    }
}

/// Returns the process that listens on the admin socket, if one does.
async fn process_in_charge(folder: &Path) -> Result<Option<Pid>> {
    let Ok(socket) = UnixStream::connect(folder.join(api::SOCKET)).await else { return Ok(None) };
    let pid = socket.peer_cred()?.pid().and_then(Pid::from_raw);
    pid.context("the running plugin is in another PID namespace; stop it first").map(Some)
}

/// Fails unless the plugin that is in charge runs in the caller's container. Two pods on the node's
/// network share their ports, so an HTTP probe cannot tell which of them answers.
pub async fn check_in_charge(folder: &Path) -> Result<()> {
    let pid = process_in_charge(folder).await?.context("no plugin is running")?;
    let is_ours = fs::read(format!("/proc/{pid}/cgroup"))? == fs::read("/proc/self/cgroup")?;
    ensure!(is_ours, "the plugin in another container is still in charge");
    Ok(())
}
