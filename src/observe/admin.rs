//! HTTP on a unix socket in the run folder, for root alone: the server and its client.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, ensure};
use axum::{Json, Router, http::StatusCode, routing::get};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::{mpsc, oneshot},
    time::timeout,
};
use tracing::warn;

use super::Status;

const SOCKET: &str = "admin.sock";
const STATUS_ROUTE: &str = "/status";
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Each request for the status arrives on the returned channel.
pub fn serve(folder: Option<&Path>) -> mpsc::Receiver<oneshot::Sender<Status>> {
    let (queries, received) = mpsc::channel(8);
    let status = move || async move {
        let (sender, status) = oneshot::channel();
        let _ = queries.send(sender).await;
        status.await.map(Json).map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
    };
    match folder.map(listen) {
        Some(Ok(listener)) => drop(tokio::spawn(
            axum::serve(listener, Router::new().route(STATUS_ROUTE, get(status))).into_future(),
        )),
        Some(Err(error)) => {
            warn!("going on without the admin socket, so `temper status` will not work: {error}")
        }
        None => {}
    }
    received
}

fn listen(folder: &Path) -> io::Result<UnixListener> {
    remove_socket(folder);
    let listener = UnixListener::bind(folder.join(SOCKET))?;
    fs::set_permissions(folder.join(SOCKET), Permissions::from_mode(0o600))?;
    Ok(listener)
}

pub fn remove_socket(folder: &Path) {
    let _ = fs::remove_file(folder.join(SOCKET));
}

pub async fn fetch_status(folder: &Path) -> anyhow::Result<Status> {
    let path = folder.join(SOCKET);
    let socket = UnixStream::connect(&path).await.with_context(|| {
        format!("cannot reach the plugin at {} (is `temper run` running with this --run-dir, and are you root?)", path.display())
    })?;
    let fetch = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        let request =
            hyper::Request::get(STATUS_ROUTE).header("host", "temper").body(String::new())?;
        let response = sender.send_request(request).await?;
        ensure!(response.status().is_success(), "the plugin answered {}", response.status());
        Ok(serde_json::from_slice(&response.into_body().collect().await?.to_bytes())?)
    };
    timeout(CLIENT_TIMEOUT, fetch).await.context("the plugin does not answer")?
}
