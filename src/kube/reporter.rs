//! Writing Events on pods and labels on the node, at a bounded rate.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, Node, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, Patch},
};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::{
    View,
    notices::{self, Notice},
};
use crate::{
    api::NodeStatus,
    model::{container::Container, text::printable},
    monitor::{Findings, Snapshot},
};

pub const LABELS: [&str; 2] = ["temper.nri.io/mode", "temper.nri.io/scheduler"];
/// Between any two writes, and between two Events of one reason on one container.
const GAP: Duration = Duration::from_millis(500);
const REPEAT_GAP: Duration = Duration::from_secs(30);
/// Labels change this soon after the state does, and a flicker shorter than this shows nowhere.
const SETTLING: Duration = Duration::from_secs(2);
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

struct Reporter<'a> {
    client: &'a Client,
    node: &'a str,
    /// By the Event's name.
    told: HashSet<String>,
    last_told: HashMap<(String, String, &'static str), Instant>,
    /// The latest two surveys. A finding in both is a lasting one.
    surveys: [Findings; 2],
    failing: bool,
}

pub async fn run(
    client: &Client,
    node: &str,
    plugin: crate::api::Api,
    mut news: watch::Receiver<()>,
    view: watch::Receiver<View>,
) {
    let mut findings = plugin.findings.clone();
    let mut reporter = Reporter {
        client,
        node,
        told: HashSet::new(),
        last_told: HashMap::new(),
        surveys: Default::default(),
        failing: false,
    };
    loop {
        tokio::select! {
            Ok(()) = news.changed() => sleep(SETTLING).await,
            Ok(()) = findings.changed() => reporter.surveys = [reporter.surveys[1].clone(), findings.borrow().clone()],
            () = sleep(REPEAT_GAP) => {}
        }
        news.mark_unchanged();
        let Ok(snapshot) = plugin.snapshot().await else { continue };
        let view = view.borrow().clone();
        if view.outage.is_none() {
            let result = reporter.report(&snapshot, &view).await;
            if let (Err(error), false) = (&result, reporter.failing) {
                warn!("cannot write to the Kubernetes API: {}", printable(&format!("{error:#}")));
            }
            reporter.failing = result.is_err();
        }
    }
}

fn label_values(node: &NodeStatus) -> [String; 2] {
    [
        if node.safe_mode { "safe".into() } else { node.mode.to_string() },
        node.scheduler.state.to_string(),
    ]
}

/// None removes them.
pub async fn label(client: &Client, node: &str, values: Option<[String; 2]>) -> anyhow::Result<()> {
    let value = |index: usize| json!(values.as_ref().map(|values| &values[index]));
    let labels: Value =
        LABELS.iter().enumerate().map(|(index, &key)| (key, value(index))).collect();
    let (nodes, patch) =
        (Api::<Node>::all(client.clone()), Patch::Merge(json!({"metadata": {"labels": labels}})));
    timeout(WRITE_TIMEOUT, nodes.patch_metadata(node, &Default::default(), &patch)).await??;
    Ok(())
}

impl Reporter<'_> {
    async fn report(&mut self, snapshot: &Snapshot, view: &View) -> anyhow::Result<()> {
        let values = label_values(&snapshot.node);
        let stale =
            LABELS.iter().zip(&values).any(|(&key, value)| view.labels.get(key) != Some(value));
        let mut result =
            if stale { label(self.client, self.node, Some(values)).await } else { Ok(()) };

        self.last_told.retain(|_, at| at.elapsed() < REPEAT_GAP);
        let mut current = HashSet::new();
        for placed in snapshot.containers.iter().filter(|_| snapshot.node.ready) {
            let container = &placed.resolved.container;
            let [earlier, latest] = self
                .surveys
                .each_ref()
                .map(|survey| survey.get(&container.id).cloned().unwrap_or_default());
            let lasting = latest
                .iter()
                .filter(|finding| earlier.iter().any(|other| other.kind == finding.kind));
            for notice in notices::about(placed, snapshot.node.mode, lasting) {
                let name = event_name(container, &notice);
                let topic = (container.pod.uid.clone(), container.name.clone(), notice.reason);
                if !self.told.contains(&name) && !self.last_told.contains_key(&topic) {
                    self.last_told.insert(topic, Instant::now());
                    match self.tell(container, &name, notice).await {
                        Ok(()) => drop(self.told.insert(name.clone())),
                        Err(error) => result = Err(error),
                    }
                    sleep(GAP).await;
                }
                current.insert(name);
            }
        }
        self.told.retain(|name| current.contains(name));
        result
    }

    async fn tell(&self, container: &Container, name: &str, notice: Notice) -> anyhow::Result<()> {
        let (pod, now) = (&container.pod, Some(Time(Timestamp::now())));
        let event = Event {
            metadata: ObjectMeta { name: Some(name.into()), ..Default::default() },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Pod".into()),
                namespace: Some(pod.namespace.clone()),
                name: Some(pod.name.clone()),
                uid: Some(pod.uid.clone()),
                ..Default::default()
            },
            type_: Some(if notice.is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(notice.reason.into()),
            message: Some(notice.message),
            source: Some(EventSource {
                component: Some("temper".into()),
                host: Some(self.node.into()),
            }),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Default::default()
        };
        let events = Api::namespaced(self.client.clone(), &pod.namespace);
        match timeout(WRITE_TIMEOUT, events.create(&Default::default(), &event)).await? {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            result => Ok(result.map(drop)?),
        }
    }
}

/// The same news has the same name, so neither a crash loop nor a restart of the plugin repeats it.
fn event_name(container: &Container, notice: &Notice) -> String {
    let news = (&container.pod.uid, &container.name, notice.reason, &notice.gist);
    format!("temper.{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(news))
}
