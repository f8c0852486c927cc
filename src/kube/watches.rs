//! Following this node and its pods.

use std::{collections::BTreeMap, pin::pin};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{self as api, Node};
use kube::{
    Api, Client, ResourceExt,
    core::PartialObjectMeta,
    runtime::{
        WatchStreamExt,
        watcher::{Config, Event, watcher},
    },
};
use tokio::sync::watch;

use super::{NodeAnnotations, Priorities, View};
use crate::{
    model::container::{Pod, Priority},
    model::word::Word,
};

const MODE_ANNOTATION: &str = "mode.temper.nri.io";
const SAFE_MODE_ANNOTATION: &str = "safe-mode.temper.nri.io";
/// On a static pod's mirror: the UID that the runtime knows it by.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

fn update(seen: &watch::Sender<View>, change: impl FnOnce(&mut View)) {
    seen.send_if_modified(|view| {
        let before = view.clone();
        change(view);
        *view != before
    });
}

fn entry(pod: api::Pod) -> (String, Priority) {
    let uid = pod.annotations().get(MIRROR_ANNOTATION).cloned().or(pod.metadata.uid);
    let spec = pod.spec.unwrap_or_default();
    (
        uid.unwrap_or_default(),
        Priority { class: spec.priority_class_name, value: spec.priority.map(i64::from) },
    )
}

/// Served from the API server's cache, as a fleet of these starts at once.
fn only(fields: &str) -> Config {
    Config::default().fields(fields).any_semantic()
}

pub async fn pods(client: &Client, node: &str, seen: &watch::Sender<View>) {
    let selector = only(&format!("spec.nodeName={node}"));
    let mut listed = Priorities::new();
    // A new watch after a failure starts with a list, which is what shows that the outage is over.
    let mut pause = 0;
    loop {
        let mut events = pin!(watcher(Api::<api::Pod>::all(client.clone()), selector.clone()));
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(pod)) => listed.extend([entry(pod)]),
                Ok(Event::InitDone) => update(seen, |view| {
                    (view.priorities, view.outage) = (Some(listed.clone()), None)
                }),
                Ok(Event::Apply(pod)) => {
                    pause = 0;
                    update(seen, |view| {
                        view.priorities.get_or_insert_default().extend([entry(pod)])
                    });
                }
                Ok(Event::Delete(pod)) => update(seen, |view| {
                    drop(view.priorities.get_or_insert_default().remove(&entry(pod).0))
                }),
                Err(error) => {
                    update(seen, |view| view.outage = Some(error.to_string()));
                    break;
                }
            }
        }
        pause = (pause * 2).clamp(500, 15_000);
        tokio::time::sleep(std::time::Duration::from_millis(pause + fastrand::u64(..pause))).await;
    }
}

pub async fn look_up(client: &Client, pod: &Pod, seen: &watch::Sender<View>) {
    if let Ok(found) =
        Api::<api::Pod>::namespaced(client.clone(), &pod.namespace).get(&pod.name).await
    {
        update(seen, |view| view.priorities.get_or_insert_default().extend([entry(found)]));
    }
}

pub async fn node(client: &Client, node: &str, seen: &watch::Sender<View>) {
    let nodes = Api::<PartialObjectMeta<Node>>::all(client.clone());
    let mut events = pin!(watcher(nodes, only(&format!("metadata.name={node}"))).default_backoff());
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Apply(node) | Event::InitApply(node)) => update(seen, |view| {
                let (wishes, problem) = read_wishes(node.annotations());
                (view.wishes, view.node_problem, view.labels) =
                    (Some(wishes), problem, node.labels().clone());
            }),
            Ok(Event::InitDone) if seen.borrow().wishes.is_none() => {
                update(seen, |view| {
                    view.node_problem =
                        Some(format!("the cluster has no node {node}; check --node-name"))
                });
            }
            // The watch on pods reports an outage.
            _ => {}
        }
    }
}

fn read_wishes(annotations: &BTreeMap<String, String>) -> (NodeAnnotations, Option<String>) {
    fn read<T: Word>(
        annotations: &BTreeMap<String, String>,
        key: &str,
    ) -> Result<Option<T>, String> {
        let value = annotations.get(key).map(|value| T::from_word(value));
        value.transpose().map_err(|problem| format!("the node's annotation {key}: {problem}"))
    }
    let (mode, safe) =
        (read(annotations, MODE_ANNOTATION), read(annotations, SAFE_MODE_ANNOTATION));
    // Whoever mistypes this one is in a hurry to stop enforcement.
    let wishes = NodeAnnotations {
        mode: mode.clone().unwrap_or(None),
        safe_mode: safe.clone().unwrap_or(Some(true)) == Some(true),
    };
    (wishes, safe.err().map(|problem| problem + "; taken as true").or(mode.err()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Mode;

    #[test]
    fn a_mistyped_safe_mode_errs_on_the_safe_side() {
        let read = |key: &str, value: &str| {
            let (wishes, problem) = read_wishes(&[(key.into(), value.into())].into());
            (wishes.mode, wishes.safe_mode, problem.is_some())
        };
        assert_eq!(read(MODE_ANNOTATION, "Tiers"), (Some(Mode::Tiers), false, false));
        assert_eq!(read(MODE_ANNOTATION, "fast"), (None, false, true));
        assert_eq!(read(SAFE_MODE_ANNOTATION, "false"), (None, false, false));
        assert_eq!(read(SAFE_MODE_ANNOTATION, "on"), (None, true, true));
    }
}
