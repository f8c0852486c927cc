//! Offering whole cores to the Kubernetes scheduler, as a device plugin of the kubelet's.
//!
//! A figure in the Node's status would outlive a plugin that died, whereas the kubelet withdraws a
//! device plugin's resource as soon as its connection ends. The devices are only counted: placement
//! chooses the cores. It learns of a container's request from an annotation that the kubelet passes
//! to the runtime.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use bytes::{BufMut, Bytes};
use h2::{RecvStream, server::SendResponse};
use hyper::{HeaderMap, Request, Response, header::CONTENT_TYPE};
use protobuf::Message;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use self::wire::device_plugin as api;
use crate::{
    model::{container::CORES_RESOURCE, cpuset::CpuSet},
    state::{Event, NodeHandle},
};

mod wire {
    include!(concat!(env!("OUT_DIR"), "/kubelet/mod.rs"));
}

const OUR_SOCKET: &str = "temper.sock";
const KUBELET_SOCKET: &str = "kubelet.sock";
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(30);
const GRPC: &str = "application/grpc";
const GRPC_STATUS: &str = "grpc-status";
/// A gRPC message starts with a flag for compression and its length.
const PREFIX: usize = 5;

/// The IDs of the cores on offer, or `None` until the node knows them.
type Offer = watch::Receiver<Option<CpuSet>>;

/// The daemon's end of the device plugin. Dropping it withdraws the resource.
pub struct DevicePlugin {
    offer: watch::Sender<Option<CpuSet>>,
    task: AbortHandle,
}

impl DevicePlugin {
    /// Stays registered with the kubelet whose socket is in `folder`, from the first offer on.
    pub fn start(folder: PathBuf, node: NodeHandle) -> Self {
        let (offer, mut offered) = watch::channel(None);
        let task = tokio::spawn(async move {
            while offered.wait_for(Option::is_some).await.is_ok() {
                let problem = session(&folder, &offered, &node).await.err();
                let problem = problem.map(|it| format!("cannot offer {CORES_RESOURCE}: {it:#}"));
                node.send(Event::DevicePlugin(problem));
                sleep(RETRY_INTERVAL).await;
            }
        });
        Self { offer, task: task.abort_handle() }
    }

    /// Replaces the IDs of the cores on offer.
    pub fn offer(&self, ids: &CpuSet) {
        self.offer.send_if_modified(|offer| offer.replace(ids.clone()).as_ref() != Some(ids));
    }
}

impl Drop for DevicePlugin {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Registers, and serves the kubelet until it hangs up, as it does when it restarts.
async fn session(folder: &Path, offer: &Offer, node: &NodeHandle) -> Result<()> {
    let (ours, kubelets) = (folder.join(OUR_SOCKET), folder.join(KUBELET_SOCKET));
    let kubelet = UnixStream::connect(&kubelets).await;
    let kubelet = kubelet.with_context(|| format!("cannot reach {}", kubelets.display()))?;
    let _ = fs::remove_file(&ours);
    let listener = UnixListener::bind(&ours);
    let listener = listener.with_context(|| format!("cannot listen on {}", ours.display()))?;
    let registered = async {
        timeout(REGISTRATION_TIMEOUT, register(kubelet)).await??;
        node.send(Event::DevicePlugin(None));
        Ok(())
    };
    // The kubelet calls back before it answers the registration.
    tokio::try_join!(registered, serve(listener, offer)).map(drop)
}

async fn register(kubelet: UnixStream) -> Result<()> {
    let (mut client, connection) = h2::client::handshake(kubelet).await?;
    tokio::spawn(connection);
    let request = Request::post("http://localhost/v1beta1.Registration/Register");
    let request = request.header(CONTENT_TYPE, GRPC).header("te", "trailers").body(())?;
    let (response, mut body) = client.send_request(request, false)?;
    let registration = api::RegisterRequest {
        version: "v1beta1".into(),
        endpoint: OUR_SOCKET.into(),
        resource_name: CORES_RESOURCE.into(),
        ..Default::default()
    };
    body.send_data(frame(&registration.write_to_bytes()?), true)?;
    let (head, mut body) = response.await?.into_parts();
    read_to_end(&mut body).await?;
    // A failure can come in the headers alone.
    let result = body.trailers().await?.unwrap_or(head.headers);
    let why = result.get("grpc-message").and_then(|it| it.to_str().ok()).unwrap_or_default();
    ensure!(result.get(GRPC_STATUS).is_some_and(|it| it == "0"), "the kubelet refuses: {why}");
    Ok(())
}

async fn serve(listener: UnixListener, offer: &Offer) -> Result<()> {
    let (kubelet, _) = timeout(REGISTRATION_TIMEOUT, listener.accept()).await??;
    let (mut connection, mut calls) = (h2::server::handshake(kubelet).await?, JoinSet::new());
    while let Some(Ok((request, response))) = connection.accept().await {
        calls.spawn(answer(request, response, offer.clone()));
        while calls.try_join_next().is_some() {}
    }
    Ok(())
}

/// An error resets the call's stream, which the kubelet takes as the call's failure.
async fn answer(
    mut request: Request<RecvStream>,
    mut response: SendResponse<Bytes>,
    mut offer: Offer,
) -> Result<()> {
    let message = read_to_end(request.body_mut()).await?;
    let head = Response::builder().header(CONTENT_TYPE, GRPC).body(())?;
    let mut body = response.send_response(head, false)?;
    let reply = match request.uri().path().trim_start_matches("/v1beta1.DevicePlugin/") {
        "ListAndWatch" => loop {
            let ids = offer.borrow_and_update().clone().unwrap_or_default();
            body.send_data(frame(&list(&ids).write_to_bytes()?), false)?;
            offer.changed().await?;
        },
        "Allocate" => allocate(message.get(PREFIX..).unwrap_or_default())?.write_to_bytes()?,
        // With no option set, the kubelet makes no other kind of call.
        "GetDevicePluginOptions" => Vec::new(),
        other => bail!("there is no method {other}"),
    };
    body.send_data(frame(&reply), false)?;
    Ok(body.send_trailers(HeaderMap::from_iter([(GRPC_STATUS.try_into()?, 0.into())]))?)
}

fn list(ids: &CpuSet) -> api::ListAndWatchResponse {
    let device = |id: usize| api::Device {
        id: id.to_string(),
        health: "Healthy".into(),
        ..Default::default()
    };
    api::ListAndWatchResponse { devices: ids.iter().map(device).collect(), ..Default::default() }
}

fn allocate(request: &[u8]) -> Result<api::AllocateResponse> {
    let annotate = |request: &api::ContainerAllocateRequest| api::ContainerAllocateResponse {
        annotations: [(CORES_RESOURCE.into(), request.device_ids.join(","))].into(),
        ..Default::default()
    };
    let requests = api::AllocateRequest::parse_from_bytes(request)?.container_requests;
    let container_responses = requests.iter().map(annotate).collect();
    Ok(api::AllocateResponse { container_responses, ..Default::default() })
}

fn frame(message: &[u8]) -> Bytes {
    let mut framed = vec![0];
    framed.put_u32(message.len() as u32);
    framed.put_slice(message);
    framed.into()
}

async fn read_to_end(body: &mut RecvStream) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    while let Some(part) = body.data().await.transpose()? {
        body.flow_control().release_capacity(part.len())?;
        all.extend_from_slice(&part);
    }
    Ok(all)
}
