//! `temper plan`: from Kubernetes manifests to the placement that their pods would get.

mod admission;
mod plan;
mod template;

use std::path::Path;

pub use plan::plan;

use crate::{
    config::input::{
        self, BadInput, Fault,
        yaml::{self, Node},
    },
    model::{container::Container, text::quoted},
};

/// Kubernetes' own kinds that must have containers. Any other kind may have none.
const WORKLOAD_KINDS: &[&str] =
    &["Pod", "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob"];

/// What the files read so far hold.
#[derive(Debug, Default)]
pub struct Manifests {
    /// Each pod's sidecars and app containers, in the order that they start.
    pub pods: Vec<Vec<Container>>,
    /// A message for each file or object that has no pod to place.
    pub skipped: Vec<String>,
}

impl Manifests {
    /// Adds the objects in a file. The path `-` is standard input.
    pub fn read(&mut self, file: &Path) -> Result<(), BadInput> {
        let (name, text) = match file.to_str() {
            Some("-") => ("standard input".to_owned(), input::read(std::io::stdin())),
            _ => (file.display().to_string(), input::read_file(file)),
        };
        text.and_then(|text| self.parse(&text, &name)).map_err(|fault| fault.within(name))
    }

    /// Adds the objects in `text`. `file` names it in the messages about skipped objects.
    pub fn parse(&mut self, text: &str, file: &str) -> Result<(), Fault> {
        let documents = yaml::documents(text)?;
        let mut objects = Vec::new();
        documents.iter().try_for_each(|document| flatten_lists(document, &mut objects))?;
        if objects.is_empty() {
            self.skipped.push(format!("{file}: skipped, as it is empty"));
        }
        objects.into_iter().try_for_each(|object| self.add(object, file))
    }

    fn add(&mut self, object: &Node, file: &str) -> Result<(), Fault> {
        let Some(kind) = text_at(object, &["kind"]) else {
            return Err(object.fault(
                "this is not a Kubernetes object; give it a \"kind\", or leave the file out",
            ));
        };
        let metadata = |key| text_at(object, &["metadata", key]);
        let name = metadata("name").or(metadata("generateName")).unwrap_or("unnamed");
        let namespace = metadata("namespace").unwrap_or("default");

        let mut templates = Vec::new();
        template::find(object, "", &mut templates);
        let phase = text_at(object, &["status", "phase"]);
        if templates.is_empty() && WORKLOAD_KINDS.contains(&kind) {
            let fix = "check the spelling and indentation of its \"spec\" and \"containers\"";
            return Err(object.fault(format!("{kind} {} has no containers; {fix}", quoted(name))));
        } else if templates.is_empty() {
            self.skipped.push(format!("{file}: skipped {kind} {name}: no pod template"));
        } else if kind == "Pod" && matches!(phase, Some("Succeeded" | "Failed")) {
            self.skipped.push(format!("{file}: skipped {kind} {name}: it has finished"));
            return Ok(());
        }
        for &(role, node) in &templates {
            let name = match templates.len() {
                1 => name.to_owned(),
                _ => format!("{name}-{}", role.to_lowercase()),
            };
            self.pods.push(admission::admit(template::read(node)?, namespace, name));
        }
        Ok(())
    }
}

/// Collects the objects in a document, which may be a `List`, as `kubectl get` prints, or an array.
fn flatten_lists<'a>(node: &'a Node, objects: &mut Vec<&'a Node>) -> Result<(), Fault> {
    let is_list = text_at(node, &["kind"]).is_some_and(|kind| kind.ends_with("List"));
    let items = match node.items() {
        Some(items) => items,
        None if is_list && node.get("items").is_some() => node.list("items")?,
        None => {
            objects.push(node);
            return Ok(());
        }
    };
    items.iter().try_for_each(|item| flatten_lists(item, objects))
}

/// Returns the text at the end of a path of keys, unless it is missing or empty.
fn text_at<'a>(node: &'a Node, path: &[&str]) -> Option<&'a str> {
    path.iter().try_fold(node, |node, key| node.get(key))?.text().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::container::Qos;

    fn parse(text: &str) -> Result<Manifests, Fault> {
        let mut manifests = Manifests::default();
        manifests.parse(text, "a.yaml").map(|()| manifests)
    }

    fn only_pod(spec: &str) -> Vec<Container> {
        parse(&format!("{{kind: Pod, spec: {spec}}}")).unwrap().pods.remove(0)
    }

    #[test]
    fn the_class_counts_memory_and_init_containers() {
        let guaranteed =
            "{name: a, resources: {limits: {cpu: 2, memory: 1Gi}, requests: {memory: 1024Mi}}}";
        let cases = [
            (format!("{{containers: [{guaranteed}]}}"), Qos::Guaranteed),
            (
                format!("{{containers: [{guaranteed}], initContainers: [{{name: i}}]}}"),
                Qos::Burstable,
            ),
            ("{containers: [{name: a, resources: {limits: {cpu: 2}}}]}".into(), Qos::Burstable),
            ("{containers: [{name: a, resources: {requests: {cpu: 0}}}]}".into(), Qos::BestEffort),
            (
                "{containers: [{name: a}], resources: {limits: {cpu: 1, memory: 1G}}}".into(),
                Qos::Guaranteed,
            ),
        ];
        for (spec, qos) in cases {
            assert_eq!(only_pod(&spec)[0].pod.qos, qos, "{spec}");
        }
    }

    #[test]
    fn sidecars_are_listed_and_a_limit_stands_in_for_a_request() {
        let pod = only_pod(
            "{initContainers: [{name: init}, {name: side, restartPolicy: Always}], containers: [{name: app, resources: {limits: {cpu: 1.5}}}]}",
        );
        let found: Vec<_> = pod.iter().map(|c| (c.name.as_str(), c.request.0)).collect();
        assert_eq!(found, [("side", 0), ("app", 1500)]);
    }

    #[test]
    fn a_placeholder_in_a_field_that_decides_nothing_is_ignored() {
        let pod = only_pod(
            "{volumes: TODO, containers: [{name: a, ports: [{containerPort: $PORT}], env: [A=b, {name: GOMAXPROCS, value: 2}], resources: {requests: {cpu: }, limits: {cpu: 1}}}]}",
        );
        assert_eq!((pod[0].request.0, pod[0].thread_variables["GOMAXPROCS"].as_str()), (1000, "2"));
    }

    #[test]
    fn templates_are_found_in_any_kind() {
        let manifest = parse(
            "
kind: PyTorchJob
metadata: {name: train}
spec:
  pytorchReplicaSpecs:
    Master: &replica {template: {spec: {containers: [{name: a}]}}}
    Worker: {<<: *replica, replicas: 4}
---
---
kind: List
items:
- {kind: Service, metadata: {name: web}}
- kind: RayCluster
  metadata: {name: ray}
  spec:
    headGroupSpec: &group {template: {spec: {containers: [{name: a}]}}}
    workerGroupSpecs: [{<<: *group, groupName: gpu}]
- {kind: CronJob, metadata: {name: nightly}, spec: {jobTemplate: {spec: *group}}}
",
        )
        .unwrap();
        let names: Vec<_> = manifest.pods.iter().map(|pod| pod[0].pod.name.as_str()).collect();
        assert_eq!(names, ["train-master", "train-worker", "ray-head", "ray-gpu", "nightly"]);
        assert_eq!(manifest.skipped, ["a.yaml: skipped Service web: no pod template"]);
    }

    #[test]
    fn faults_name_the_line() {
        let pod = "kind: Pod\nspec:\n  containers:\n  - name: a\n    resources:\n      ";
        for (resources, fix) in [
            ("requests: {cpu: lots}", "500m"),
            ("request: {cpu: 1}", "\"requests\""),
            ("{requests: {cpu: 2}, limits: {cpu: 1}}", "above its limit"),
            ("limits: 2", "key: value"),
        ] {
            let fault = parse(&format!("{pod}{resources}")).unwrap_err();
            assert!(fault.line == Some(6) && fault.problem.contains(fix), "{fault:?}");
        }
        assert!(parse("just some words").unwrap_err().problem.contains("not a Kubernetes object"));
        assert!(
            parse("{kind: Pod, spec: {container: []}}")
                .unwrap_err()
                .problem
                .contains("no containers")
        );
    }
}
