//! The commands' end of the admin socket.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::{net::UnixStream, time::timeout};

use super::{Status, server::SOCKET};
use crate::monitor::{Observation, ObserveQuery, Trial};

const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Client {
    socket: PathBuf,
}

impl Client {
    pub fn new(folder: &Path) -> Self {
        Self { socket: folder.join(SOCKET) }
    }

    pub async fn status(&self) -> Result<Status> {
        self.call(Method::GET, "/status", String::new(), PATIENCE).await
    }

    pub async fn observe(&self, question: &ObserveQuery) -> Result<Observation> {
        let route = format!("/observe?{}", serde_urlencoded::to_string(question)?);
        self.call(
            Method::GET,
            &route,
            String::new(),
            PATIENCE + question.window().unwrap_or_default(),
        )
        .await
    }

    pub async fn farewell(&self) -> Result<bool> {
        self.call(Method::PUT, "/farewell", String::new(), PATIENCE).await
    }

    /// Whether it has taken effect.
    pub async fn trial(&self, trial: &Trial) -> Result<bool> {
        self.call(Method::PUT, "/trial", serde_json::to_string(trial)?, PATIENCE).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
        body: String,
        patience: Duration,
    ) -> Result<T> {
        let socket = UnixStream::connect(&self.socket).await.with_context(|| {
            let hint = "is `temper run` running with this --run-dir, and are you root?";
            format!("cannot reach the plugin at {} ({hint})", self.socket.display())
        })?;
        let fetch = async {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
            tokio::spawn(connection);
            let request = Request::builder().method(method).uri(route).header("host", "temper");
            let response = sender
                .send_request(request.header("content-type", "application/json").body(body)?)
                .await?;
            let (status, body) =
                (response.status(), response.into_body().collect().await?.to_bytes());
            ensure!(
                status.is_success(),
                "the plugin answered {status}: {}",
                String::from_utf8_lossy(&body).trim()
            );
            Ok(serde_json::from_slice(&body)?)
        };
        timeout(patience, fetch).await.context("the plugin does not answer")?
    }
}
