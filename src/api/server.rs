//! HTTP: everything on a unix socket for root alone, and metrics and health on TCP too.

use std::{
    fs::{self, Permissions},
    io,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{self, State},
    http::{StatusCode, header},
    response::IntoResponse,
    routing::{get, put},
    serve::Listener,
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, UnixListener, UnixStream},
    sync::{Semaphore, mpsc, oneshot, watch},
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};
use tracing::warn;

use super::{Status, metrics};
use crate::monitor::{
    Observation, ObserveQuery, Query, Snapshot, Trial, observation,
    survey::{self, Findings},
};

pub const SOCKET: &str = "admin.sock";
/// On each socket. One more waits its turn.
const MAX_CONNECTIONS: usize = 64;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(90);

type Refusal = (StatusCode, String);

/// The way to the task that owns the node.
#[derive(Clone)]
pub struct Api {
    queries: mpsc::Sender<Query>,
    pub findings: watch::Receiver<Findings>,
}

pub struct Server {
    pub api: Api,
    socket: Option<PathBuf>,
    tcp: Option<(SocketAddr, JoinHandle<()>)>,
}

impl Server {
    /// What the routes need of the node arrives on the returned channel.
    pub fn start(folder: Option<&Path>) -> io::Result<(Self, mpsc::Receiver<Query>)> {
        let (queries, received) = mpsc::channel(8);
        let api = Api { findings: survey::start(queries.downgrade())?, queries };
        let socket = folder.map(|folder| folder.join(SOCKET));
        let routes = open_routes()
            .route("/status", get(status))
            .route("/observe", get(observe))
            .route(
                "/farewell",
                put(async |State(api): State<Api>| api.ask(Query::Farewell).await.map(Json)),
            )
            .route("/trial", put(trial));
        match socket.as_deref().map(listen) {
            Some(Ok(listener)) => {
                tokio::spawn(serve(listener, routes.with_state(api.clone()), is_trusted));
            }
            Some(Err(error)) => {
                warn!("going on without the admin socket, so no other command will work: {error}")
            }
            None => {}
        }
        Ok((Self { api, socket, tcp: None }, received))
    }

    pub fn listen_on(&mut self, address: Option<SocketAddr>) -> io::Result<()> {
        if self.tcp.as_ref().map(|(bound, _)| *bound) == address {
            return Ok(());
        }
        self.tcp.take().inspect(|(_, task)| task.abort());
        if let Some(address) = address {
            let listener = std::net::TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            let routes = open_routes().with_state(self.api.clone());
            self.tcp = Some((
                address,
                tokio::spawn(serve(TcpListener::from_std(listener)?, routes, |_| true)),
            ));
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.socket.as_ref().map(fs::remove_file);
    }
}

fn open_routes() -> Router<Api> {
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async |State(api): State<Api>| api.snapshot().await.map(|_| "ok\n")))
        .route("/readyz", get(ready))
}

fn listen(socket: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// The socket's mode says the same, but only from a moment after it is made.
fn is_trusted(peer: &UnixStream) -> bool {
    peer.peer_cred()
        .is_ok_and(|peer| [0, rustix::process::geteuid().as_raw()].contains(&peer.uid()))
}

async fn serve<L: Listener>(mut listener: L, routes: Router, admits: fn(&L::Io) -> bool) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let (peer, _) = listener.accept().await;
        if !admits(&peer) {
            continue;
        }
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .keep_alive(false)
            .max_buf_size(64 << 10)
            .serve_connection(TokioIo::new(peer), TowerToHyperService::new(routes.clone()));
        tokio::spawn(async move {
            let _ = timeout(CONNECTION_TIMEOUT, connection).await;
            drop(place);
        });
    }
}

fn unavailable(why: impl ToString) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, why.to_string() + "\n")
}

impl Api {
    async fn ask<T>(&self, query: impl FnOnce(oneshot::Sender<T>) -> Query) -> Result<T, Refusal> {
        let (sender, answer) = oneshot::channel();
        let _ = self.queries.send(query(sender)).await;
        answer.await.map_err(|_| unavailable("the plugin is stopping"))
    }

    pub async fn snapshot(&self) -> Result<Snapshot, Refusal> {
        self.ask(Query::Snapshot).await
    }

    /// Off the thread that answers the runtime.
    async fn compute<T: Send + 'static>(
        &self,
        job: impl FnOnce(Snapshot) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let snapshot = self.snapshot().await?;
        spawn_blocking(move || job(snapshot)).await.map_err(unavailable)
    }
}

async fn ready(State(api): State<Api>) -> Result<&'static str, Refusal> {
    let node = api.snapshot().await?.node;
    if node.ready { Ok("ok\n") } else { Err(unavailable("not synchronized with the runtime")) }
}

async fn metrics(State(api): State<Api>) -> Result<impl IntoResponse, Refusal> {
    let findings = api.findings.borrow().clone();
    let page = api.compute(move |snapshot| metrics::render(&snapshot, &findings)).await?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], page.map_err(unavailable)?))
}

async fn status(State(api): State<Api>) -> Result<Json<Status>, Refusal> {
    api.compute(Status::from).await.map(Json)
}

async fn observe(
    State(api): State<Api>,
    extract::Query(question): extract::Query<ObserveQuery>,
) -> Result<Json<Observation>, Refusal> {
    let bad = || {
        (
            StatusCode::BAD_REQUEST,
            format!("give seconds from 0.1 to {}\n", ObserveQuery::MAX_SECONDS),
        )
    };
    let window = question.window().ok_or_else(bad)?;
    api.compute(move |snapshot| observation::observe(&snapshot, &question, window)).await.map(Json)
}

async fn trial(State(api): State<Api>, Json(trial): Json<Trial>) -> Result<Json<bool>, Refusal> {
    let answer = api.ask(|sender| Query::Trial(trial, sender)).await?;
    answer.map(Json).map_err(|why| (StatusCode::CONFLICT, why))
}
