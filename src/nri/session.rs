//! One connection to the runtime: register, synchronize, then answer events.

use std::{env, io, mem, time::Duration};

use protobuf::Message as _;
use tokio::{
    net::UnixStream,
    sync::{mpsc, watch},
    time::{Instant, sleep_until, timeout},
};
use tracing::warn;
use ttrpc::proto::{
    Code, MESSAGE_TYPE_REQUEST, MESSAGE_TYPE_RESPONSE, MessageHeader, Request, Response,
};

use super::{
    Event, NodeLink, convert,
    transport::{Channel, Message, Transport},
    wire::api,
};

/// In the order of their event numbers, from 1.
const EVENTS: [&str; 11] = [
    "RunPodSandbox",
    "StopPodSandbox",
    "RemovePodSandbox",
    "CreateContainer",
    "PostCreateContainer",
    "StartContainer",
    "PostStartContainer",
    "UpdateContainer",
    "PostUpdateContainer",
    "StopContainer",
    "RemoveContainer",
];
/// The runtime holds Synchronize back while containers are being created.
const SYNC_TIMEOUT: Duration = Duration::from_secs(60);
/// containerd 1.7 never lists them to a plugin that it launched.
const LAUNCHED_SYNC_TIMEOUT: Duration = Duration::from_secs(5);
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Identity {
    name: String,
    index: String,
    can_reconnect: bool,
}

impl Identity {
    /// A late index lets us see a cpuset that another plugin has set. Setting it twice would fail
    /// the container.
    pub fn external() -> Self {
        Self { name: "temper".into(), index: "90".into(), can_reconnect: true }
    }

    pub fn launched() -> Self {
        let default = Self::external();
        Self {
            name: env::var("NRI_PLUGIN_NAME").unwrap_or(default.name),
            index: env::var("NRI_PLUGIN_IDX").unwrap_or(default.index),
            can_reconnect: false,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Ending {
    #[error("reconnecting to synchronize")]
    Resync,
    #[error("lost the runtime: {0}")]
    Lost(#[from] io::Error),
    #[error("the runtime refused to register the plugin: {0}")]
    Refused(String),
    #[error("the runtime did not list its containers in time")]
    NeverSynchronized,
    #[error("cannot read the runtime's list of containers: {0}")]
    BadSynchronize(protobuf::Error),
}

pub struct Session<'a> {
    transport: Transport<UnixStream>,
    node: &'a mut NodeLink,
    /// The parts of a Synchronize so far.
    listed: api::SynchronizeRequest,
    synchronized: bool,
}

impl<'a> Session<'a> {
    pub fn new(socket: UnixStream, node: &'a mut NodeLink) -> Self {
        Self {
            transport: Transport::new(socket),
            node,
            listed: Default::default(),
            synchronized: false,
        }
    }

    pub async fn run(&mut self, identity: &Identity) -> Ending {
        let patience = if identity.can_reconnect { SYNC_TIMEOUT } else { LAUNCHED_SYNC_TIMEOUT };
        if let Err(error) = self.register(identity).await {
            return error.into();
        }
        let Err(ending) =
            self.converse(Some(Instant::now() + patience), identity.can_reconnect).await;
        ending
    }

    /// Goes on answering, with nothing, so that the runtime does not kill the process.
    pub fn stand_aside(self) -> impl Future<Output = Ending> + use<> {
        let transport = self.transport;
        async move {
            let mut nobody = NodeLink { events: mpsc::channel(1).0, resync: watch::channel(()).1 };
            let mut session = Session {
                transport,
                node: &mut nobody,
                listed: Default::default(),
                synchronized: false,
            };
            let Err(ending) = session.converse(None, false).await;
            ending
        }
    }

    async fn converse(
        &mut self,
        deadline: Option<Instant>,
        can_reconnect: bool,
    ) -> Result<std::convert::Infallible, Ending> {
        loop {
            tokio::select! {
                biased;
                message = self.transport.receive() => self.handle(message?).await?,
                Ok(()) = self.node.resync.changed(), if self.synchronized && can_reconnect => return Err(Ending::Resync),
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if !self.synchronized && deadline.is_some() => return Err(Ending::NeverSynchronized),
            }
        }
    }

    async fn register(&mut self, identity: &Identity) -> io::Result<()> {
        let plugin = api::RegisterPluginRequest {
            plugin_name: identity.name.clone(),
            plugin_idx: identity.index.clone(),
            ..Default::default()
        };
        let request = Request {
            service: "nri.pkg.api.v1alpha1.Runtime".into(),
            method: "RegisterPlugin".into(),
            payload: plugin.write_to_bytes()?,
            ..Default::default()
        }
        .write_to_bytes()?;
        self.send(Channel::Runtime, MessageHeader::new_request(1, request.len() as u32), &request)
            .await
    }

    async fn send(
        &mut self,
        channel: Channel,
        header: MessageHeader,
        payload: &[u8],
    ) -> io::Result<()> {
        timeout(SEND_TIMEOUT, self.transport.send(channel, header, payload)).await?
    }

    async fn handle(&mut self, message: Message) -> Result<(), Ending> {
        match (message.channel, message.header.type_) {
            (Channel::Runtime, MESSAGE_TYPE_RESPONSE) => {
                let status =
                    Response::parse_from_bytes(&message.payload).unwrap_or_default().status;
                match status.code.value() {
                    0 => Ok(()),
                    _ => Err(Ending::Refused(status.message.clone())),
                }
            }
            (Channel::Plugin, MESSAGE_TYPE_REQUEST) => {
                let response = self
                    .respond(&message.payload)
                    .await?
                    .write_to_bytes()
                    .map_err(io::Error::from)?;
                let header =
                    MessageHeader::new_response(message.header.stream_id, response.len() as u32);
                Ok(self.send(Channel::Plugin, header, &response).await?)
            }
            _ => Ok(()),
        }
    }

    /// Never an error status for an event, because that would fail the user's container.
    async fn respond(&mut self, request: &[u8]) -> Result<Response, Ending> {
        let mut response = Response::new();
        let status = response.status.mut_or_insert_default();
        let payload = match Request::parse_from_bytes(request) {
            Err(error) => Err(error),
            Ok(Request { method, payload, .. }) => match method.as_str() {
                "Configure" => self.configure(&payload).await,
                // An empty reply here would stand for an empty node.
                "Synchronize" => {
                    Ok(self.synchronize(&payload).await.map_err(Ending::BadSynchronize)?)
                }
                "StateChange" => self.state_change(&payload).await,
                "Shutdown" => Ok(Vec::new()),
                event if EVENTS.contains(&event) => {
                    match api::EventRequest::parse_from_bytes(&payload) {
                        Ok(request) => self.event(event, &request).await,
                        Err(error) => Err(error),
                    }
                }
                _ => {
                    status.code = Code::UNIMPLEMENTED.into();
                    Ok(Vec::new())
                }
            },
        };
        match payload {
            Ok(payload) => response.payload = payload,
            Err(error) => {
                warn!("cannot read a message from the runtime, and let it pass: {error}");
                self.node.ask(Event::Missed).await;
            }
        }
        Ok(response)
    }

    async fn configure(&mut self, payload: &[u8]) -> protobuf::Result<Vec<u8>> {
        let request = api::ConfigureRequest::parse_from_bytes(payload).unwrap_or_default();
        let runtime = format!("{} {}", request.runtime_name, request.runtime_version);
        self.node.ask(Event::Connected { runtime, config: request.config }).await;
        api::ConfigureResponse { events: (1 << EVENTS.len()) - 1, ..Default::default() }
            .write_to_bytes()
    }

    async fn synchronize(&mut self, payload: &[u8]) -> protobuf::Result<Vec<u8>> {
        let part = api::SynchronizeRequest::parse_from_bytes(payload)?;
        self.listed.pods.extend(part.pods);
        self.listed.containers.extend(part.containers);
        if part.more {
            return api::UpdatesResponse { more: true, ..Default::default() }.write_to_bytes();
        }
        let listed = convert::live_containers(mem::take(&mut self.listed));
        let reply = self.node.ask(Event::Synchronize(listed)).await;
        self.synchronized = true;
        self.node.resync.mark_unchanged();
        convert::updates_response(reply)
    }

    /// How older runtimes deliver the events whose replies are empty.
    async fn state_change(&mut self, payload: &[u8]) -> protobuf::Result<Vec<u8>> {
        let api::StateChangeEvent { event, pod, container, .. } =
            api::StateChangeEvent::parse_from_bytes(payload)?;
        let name =
            (1..).zip(EVENTS).find(|&(number, _)| number == event).map_or("", |(_, name)| name);
        let request = api::EventRequest { pod, container, ..Default::default() };
        if !self.event(name, &request).await?.is_empty() {
            self.node.ask(Event::Missed).await;
        }
        Ok(Vec::new())
    }

    async fn event(
        &mut self,
        name: &str,
        request: &api::EventRequest,
    ) -> protobuf::Result<Vec<u8>> {
        let id = || request.container.id.clone();
        let sighting = || convert::sighting(&request.pod, &request.container);
        let event = match name {
            "StopPodSandbox" | "RemovePodSandbox" if !request.pod.id.is_empty() => {
                Event::RemovePod(request.pod.id.clone())
            }
            _ if id().is_empty() => return Ok(Vec::new()),
            "CreateContainer" => Event::Create(sighting()),
            "PostCreateContainer" => Event::Created(sighting()),
            "StartContainer" => Event::Starting(sighting()),
            "PostStartContainer" => Event::Started(sighting()),
            "UpdateContainer" => {
                Event::Update(sighting(), convert::resize(&request.linux_resources.cpu))
            }
            "PostUpdateContainer" => Event::Updated(sighting()),
            "StopContainer" => Event::Stop(id()),
            "RemoveContainer" => Event::Remove(id()),
            _ => return Ok(Vec::new()),
        };
        let reply = self.node.ask(event).await;
        match name {
            "CreateContainer" => convert::create_response(reply),
            _ => convert::updates_response(reply),
        }
    }
}
