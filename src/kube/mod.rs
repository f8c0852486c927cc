//! The Kubernetes API, where there is one: priorities and the node's annotations in, Events and
//! labels out. It has a thread of its own, and nothing depends on it answering.

mod farewell;
mod notices;
mod reporter;
mod watches;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use kube::{Client, config::Kubeconfig};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

use crate::{
    api::Api,
    config::{
        Mode,
        input::{self, Fault},
    },
    model::container::{Pod, Priority},
};

/// A quarter of NRI's deadline.
const LOOK_UP_TIMEOUT: Duration = Duration::from_millis(500);
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(3);
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Options {
    pub node: String,
    /// The default is the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    /// The one that runs the plugin, in the client's namespace.
    pub daemon_set: Option<String>,
}

/// By the pod's UID.
pub type Priorities = BTreeMap<String, Priority>;

/// What the node's annotations ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeAnnotations {
    pub mode: Option<Mode>,
    pub safe_mode: bool,
}

/// The last that was heard. Each part is None until then.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub priorities: Option<Priorities>,
    pub wishes: Option<NodeAnnotations>,
    pub outage: Option<String>,
    pub node_problem: Option<String>,
    labels: BTreeMap<String, String>,
}

enum Request {
    LookUp(Box<Pod>, oneshot::Sender<()>),
    Farewell(oneshot::Sender<bool>),
}

pub struct Cluster {
    pub view: watch::Receiver<View>,
    requests: mpsc::Sender<Request>,
    news: watch::Sender<()>,
}

async fn connect(kubeconfig: Option<&Path>) -> Result<kube::Config> {
    let Some(path) = kubeconfig else {
        return kube::Config::incluster()
            .context("--node-name needs a service account, or --kubeconfig");
    };
    let unusable =
        |error: kube::config::KubeconfigError| Fault::new(None, error).within(path.display());
    input::read_file(path).map_err(|fault| fault.within(path.display()))?;
    let file = Kubeconfig::read_from(path).map_err(unusable)?;
    Ok(kube::Config::from_custom_kubeconfig(file, &Default::default()).await.map_err(unusable)?)
}

impl Cluster {
    /// Waits a little for the first list, so that a restart does not place pods without their classes.
    pub async fn join(options: Options, plugin: Api) -> Result<Self> {
        let config = connect(options.kubeconfig.as_deref()).await?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = {
            let _entered = runtime.enter();
            Client::try_from(config)
        };
        let (seen, mut view) = watch::channel(View::default());
        let ((requests, received), (news, heard)) = (mpsc::channel(8), watch::channel(()));
        let work = async move {
            match client {
                Ok(client) => tokio::select! {
                    () = watches::pods(&client, &options.node, &seen) => {}
                    () = watches::node(&client, &options.node, &seen) => {}
                    () = reporter::run(&client, &options.node, plugin, heard, seen.subscribe()) => {}
                    () = answer(&client, &options, &seen, received) => {}
                },
                Err(error) => seen.send_modify(|view| view.outage = Some(error.to_string())),
            }
        };
        thread::Builder::new().name("cluster".into()).spawn(move || runtime.block_on(work))?;
        let heard = |view: &View| {
            (view.priorities.is_some() && view.wishes.is_some()) || view.outage.is_some()
        };
        let _ = timeout(FIRST_LIST_TIMEOUT, view.wait_for(heard)).await;
        Ok(Self { view, requests, news })
    }

    /// The plan or the plugin's health has changed.
    pub fn tell(&self) {
        self.news.send_replace(());
    }

    /// For a pod that the watch has not brought yet. If this is too slow, the watch corrects it.
    pub async fn look_up(&self, pod: &Pod) {
        let worth_asking = |view: &View| {
            view.outage.is_none()
                && view.priorities.as_ref().is_some_and(|known| !known.contains_key(&pod.uid))
        };
        let (done, finished) = oneshot::channel();
        if worth_asking(&self.view.borrow())
            && self.requests.try_send(Request::LookUp(pod.clone().into(), done)).is_ok()
        {
            let _ = timeout(LOOK_UP_TIMEOUT, finished).await;
        }
    }

    /// Whether the plugin is leaving this node for good, not being restarted or upgraded.
    pub async fn farewell(&self) -> bool {
        let (sender, answer) = oneshot::channel();
        let _ = self.requests.try_send(Request::Farewell(sender));
        matches!(timeout(FAREWELL_TIMEOUT, answer).await, Ok(Ok(true)))
    }
}

async fn answer(
    client: &Client,
    options: &Options,
    seen: &watch::Sender<View>,
    mut requests: mpsc::Receiver<Request>,
) {
    while let Some(request) = requests.recv().await {
        match request {
            Request::LookUp(pod, _done) => {
                drop(timeout(LOOK_UP_TIMEOUT, watches::look_up(client, &pod, seen)).await)
            }
            Request::Farewell(answer) => {
                let labels = seen.borrow().labels.clone();
                let _ = answer.send(farewell::is_for_good(client, options, &labels).await);
                return;
            }
        }
    }
}
