//! Talking to the runtime. Wire types stay in here; the rest sees [`Event`] and [`Reply`].

mod convert;
mod session;
mod transport;

mod wire {
    include!(concat!(env!("OUT_DIR"), "/nri/mod.rs"));
}

use std::{
    env,
    os::fd::FromRawFd,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use tokio::{
    net::UnixStream,
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep},
};
use tracing::{info, warn};

use self::session::{Ending, Identity, Session};
#[cfg(any(test, fuzzing))]
pub use self::transport::check_any_stream;
use crate::model::{
    container::{Container, ContainerId},
    cpuset::CpuSet,
    millicores::{Limit, Millicores},
    text::printable,
};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(2);
const SOCKET_VARIABLE: &str = "NRI_PLUGIN_SOCKET";

/// A container as the runtime has it.
#[derive(Clone, Debug, Default)]
pub struct RuntimeContainer {
    pub container: Container,
    /// Empty when it has no cpuset.
    pub cpus: CpuSet,
    /// Below the cgroup root.
    pub cgroup: Option<PathBuf>,
    pub has_started: bool,
    /// Its cgroup's own cpuset, where that has been read.
    pub actual: Option<CpuSet>,
}

/// The fields of an update; those that it leaves alone are `None`.
#[derive(Clone, Debug, Default)]
pub struct Resize {
    pub request: Option<Millicores>,
    pub limit: Option<Option<Limit>>,
    pub cpus: Option<CpuSet>,
}

#[derive(Debug)]
pub enum Event {
    Connected {
        runtime: String,
        config: String,
    },
    Disconnected {
        reason: String,
    },
    /// Every live container, oldest first.
    Synchronize(Vec<RuntimeContainer>),
    Create(RuntimeContainer),
    Created(RuntimeContainer),
    /// Its entry point is about to run.
    Starting(RuntimeContainer),
    Started(RuntimeContainer),
    Update(RuntimeContainer, Resize),
    Updated(RuntimeContainer),
    Stop(ContainerId),
    Remove(ContainerId),
    RemovePod(String),
    /// A message could not be read, so the node's picture may be wrong.
    Missed,
}

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    /// For the container being created.
    pub cpus: Option<CpuSet>,
    pub mems: Option<CpuSet>,
    pub env: Vec<(String, String)>,
    pub updates: Vec<(ContainerId, CpuSet)>,
}

/// The session's end of its channels to the node.
pub struct NodeLink {
    pub events: mpsc::Sender<(Event, oneshot::Sender<Reply>)>,
    /// Marked when only a new Synchronize will do.
    pub resync: watch::Receiver<()>,
}

pub enum Endpoint {
    Socket(PathBuf),
    /// The runtime started this process, and passed it a connection.
    Launched(std::os::unix::net::UnixStream),
}

pub fn was_launched() -> bool {
    env::var_os(SOCKET_VARIABLE).is_some()
}

impl Endpoint {
    /// Call once, before any file is opened.
    pub fn inherit() -> anyhow::Result<Self> {
        let fd = env::var(SOCKET_VARIABLE).ok().and_then(|fd| fd.parse::<i32>().ok());
        let fd = fd.with_context(|| format!("{SOCKET_VARIABLE} is not a file descriptor"))?;
        let target = std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default();
        ensure!(
            fd > 2 && target.to_string_lossy().starts_with("socket:"),
            "{SOCKET_VARIABLE} is {fd}, which is no open socket"
        );
        // SAFETY: the descriptor is an open socket, and as this process has opened none, it was
        // inherited and has no other owner.
        Ok(Self::Launched(unsafe { std::os::unix::net::UnixStream::from_raw_fd(fd) }))
    }
}

/// Returns only when a runtime that launched the plugin hangs up.
pub async fn serve(endpoint: Endpoint, mut node: NodeLink) -> anyhow::Result<()> {
    match endpoint {
        Endpoint::Socket(path) => keep_connected(&path, &mut node).await,
        Endpoint::Launched(socket) => {
            socket.set_nonblocking(true)?;
            let mut session = Session::new(UnixStream::from_std(socket)?, &mut node);
            let mut ending = session.run(&Identity::launched()).await;
            if matches!(ending, Ending::NeverSynchronized) {
                warn!("{ending}; connecting to its socket instead");
                let aside = session.stand_aside();
                ending = tokio::select! {
                    ending = aside => ending,
                    never = keep_connected(Path::new(crate::sys::host::NRI_SOCKET), &mut node) => never,
                };
            }
            info!("the runtime that launched the plugin has gone: {ending}");
            Ok(())
        }
    }
}

async fn keep_connected(path: &Path, node: &mut NodeLink) -> ! {
    let mut delay = FIRST_RETRY;
    let mut last_reason = String::new();
    loop {
        let began = Instant::now();
        let reason = match UnixStream::connect(path).await {
            Ok(socket) => match Session::new(socket, node).run(&Identity::external()).await {
                Ending::Resync => continue,
                ending => ending.to_string(),
            },
            Err(error) => format!(
                "waiting for {}: {error}; is NRI enabled in the runtime's config?",
                path.display()
            ),
        };
        if began.elapsed() > LAST_RETRY {
            delay = FIRST_RETRY;
            last_reason.clear();
        }
        if reason != last_reason {
            warn!("{}", printable(&reason));
        }
        last_reason.clone_from(&reason);
        node.ask(Event::Disconnected { reason }).await;
        sleep(delay).await;
        delay = (delay * 2).min(LAST_RETRY);
    }
}

impl NodeLink {
    /// An empty reply when the node cannot give one, because an error would fail a container.
    async fn ask(&self, event: Event) -> Reply {
        let (sender, reply) = oneshot::channel();
        let _ = self.events.send((event, sender)).await;
        reply.await.unwrap_or_default()
    }
}
