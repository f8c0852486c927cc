//! Finding the pods in Kubernetes manifests, whatever kind holds them.

use crate::{
    config::input::{
        Fault,
        yaml::{self, Node},
    },
    model::{
        container::{Container, Pod, Priority, Qos},
        devices::Given,
        millicores::{Millicores, parse_quantity},
        text::quoted,
    },
};

#[derive(Debug, Default)]
pub struct Manifest {
    /// Each pod's sidecars and app containers, in the order that they start.
    pub pods: Vec<Vec<Container>>,
    /// Objects that have no pod to place.
    pub skipped: Vec<String>,
}

pub fn parse(text: &str) -> Result<Manifest, Fault> {
    let mut manifest = Manifest::default();
    for document in yaml::documents(text)? {
        manifest.add(&document)?;
    }
    Ok(manifest)
}

impl Manifest {
    fn add(&mut self, object: &Node) -> Result<(), Fault> {
        let kind = object.string_at("kind")?.unwrap_or_default();
        if let Some(items) = object
            .get("items")
            .filter(|_| kind.ends_with("List"))
            .or(object.is_list().then_some(object))
        {
            return items.list()?.iter().try_for_each(|item| self.add(item));
        }
        if kind.is_empty() {
            return Err(object.fault(
                "this is not a Kubernetes object; give it a \"kind\", or leave the file out",
            ));
        }
        let name = metadata(object, "name")?
            .or(metadata(object, "generateName")?)
            .unwrap_or_else(|| "unnamed".into());
        let namespace = metadata(object, "namespace")?.unwrap_or_else(|| "default".into());

        let mut templates = Vec::new();
        find_templates(object, "", &mut templates);
        let phase = object.get("status").and_then(|status| status.get("phase")?.text().ok());
        if templates.is_empty() && WORKLOAD_KINDS.contains(&kind.as_str()) {
            let problem = format!(
                "{kind} {} has no containers; check the spelling and indentation of its \"spec\" and \"containers\"",
                quoted(&name)
            );
            return Err(object.fault(problem));
        } else if templates.is_empty() {
            self.skipped.push(format!("{kind} {name}: no pod template"));
        } else if kind == "Pod" && matches!(phase, Some("Succeeded" | "Failed")) {
            self.skipped.push(format!("{kind} {name}: it has finished"));
            return Ok(());
        }
        for &(role, template) in &templates {
            let name = match templates.len() {
                1 => name.clone(),
                _ => format!("{name}-{}", role.to_lowercase()),
            };
            self.pods.push(read_pod(template, &namespace, name)?);
        }
        Ok(())
    }
}

const WORKLOAD_KINDS: &[&str] =
    &["Pod", "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob"];

fn metadata(object: &Node, key: &str) -> Result<Option<String>, Fault> {
    let value = object.get("metadata").map(|metadata| metadata.string_at(key)).transpose()?;
    Ok(value.flatten().filter(|value| !value.is_empty()))
}

/// A template is whatever has `spec.containers`. Its role is the nearest name on the way down,
/// such as a PyTorchJob's `Worker` or a Ray group's name.
fn find_templates<'a>(node: &'a Node, role: &'a str, found: &mut Vec<(&'a str, &'a Node)>) {
    if node.get("spec").and_then(|spec| spec.get("containers")).is_some() {
        found.push((role, node));
    } else if node.is_map() {
        let name = ["groupName", "name"].iter().find_map(|key| node.get(key)?.text().ok());
        for entry in node.entries().unwrap_or_default() {
            match entry.key.as_str() {
                "metadata" | "status" => {}
                "spec" | "template" | "jobTemplate" => {
                    find_templates(&entry.value, name.unwrap_or(role), found)
                }
                key => find_templates(&entry.value, key.trim_end_matches("GroupSpec"), found),
            }
        }
    } else {
        node.list().unwrap_or_default().iter().for_each(|item| find_templates(item, role, found));
    }
}

fn read_pod(template: &Node, namespace: &str, name: String) -> Result<Vec<Container>, Fault> {
    let spec = template.get("spec").unwrap_or(template);
    let list = |key| spec.get(key).map_or(Ok(&[][..]), Node::list);
    let (init, app) = (list("initContainers")?, list("containers")?);
    if app.is_empty() {
        return Err(spec.fault("this pod has no containers; add one"));
    }
    let pairs = |key| match template.get("metadata") {
        Some(metadata) => metadata.read(key, Node::pairs).map(Option::unwrap_or_default),
        None => Ok(Default::default()),
    };
    let own = Resources::of(spec)?;
    let all = init.iter().chain(app).map(Resources::of).collect::<Result<Vec<_>, _>>()?;
    let pod = Pod {
        namespace: namespace.to_owned(),
        name,
        labels: pairs("labels")?,
        annotations: pairs("annotations")?,
        qos: if own.is_empty() { qos_of(&all) } else { qos_of(&[own]) },
        priority: Priority {
            class: spec.string_at("priorityClassName")?,
            value: spec.read("priority", Node::integer)?,
        },
        runtime: spec.string_at("runtimeClassName")?.unwrap_or_default(),
        ..Pod::default()
    };
    let is_sidecar = |node: &&Node| {
        node.get("restartPolicy")
            .is_some_and(|policy| policy.text().is_ok_and(|text| text == "Always"))
    };
    init.iter().filter(is_sidecar).chain(app).map(|node| read_container(node, &pod)).collect()
}

fn read_container(node: &Node, pod: &Pod) -> Result<Container, Fault> {
    node.entries()?;
    let variables = node.get("env").map_or(Ok(&[][..]), Node::list)?.iter();
    let env = variables.filter_map(|variable| {
        let text = |key| variable.get(key).and_then(|value| value.text().ok());
        Some((text("name")?, text("value").unwrap_or_default()))
    });
    let given = Given { env: env.collect(), ..Given::default() };
    Ok(Container {
        pod: pod.clone(),
        name: node
            .string_at("name")?
            .ok_or_else(|| node.fault("this container has no name; add \"name\""))?,
        image: node.string_at("image")?.unwrap_or_default(),
        request: Resources::of(node)?.cpu.request.unwrap_or_default(),
        ..Container::default()
    }
    .with(&given))
}

#[derive(Clone, Copy, Default)]
struct Resources {
    cpu: Amounts<Millicores>,
    memory: Amounts<f64>,
}

/// Zero counts as unset, as it does for the QoS class.
#[derive(Clone, Copy, Default)]
struct Amounts<T> {
    request: Option<T>,
    limit: Option<T>,
}

impl<T: Copy + Default + PartialOrd> Amounts<T> {
    fn of(
        resources: &Node,
        name: &str,
        read: fn(&Node) -> Result<T, Fault>,
    ) -> Result<Self, Fault> {
        let amount = |side| {
            resources
                .read(side, |node| node.entries().and_then(|_| node.read(name, read)))
                .map(Option::flatten)
        };
        let limit = amount("limits")?;
        let request = amount("requests")?.or(limit);
        if limit.is_some() && request > limit {
            return Err(resources.fault(format!(
                "the {name} request is above its limit; lower it, or raise the limit"
            )));
        }
        let set = |amount: Option<T>| amount.filter(|&amount| amount > T::default());
        Ok(Self { request: set(request), limit: set(limit) })
    }

    fn is_unset(self) -> bool {
        self.request.or(self.limit).is_none()
    }

    fn is_guaranteed(self) -> bool {
        self.limit.is_some() && self.request == self.limit
    }
}

impl Resources {
    fn of(owner: &Node) -> Result<Self, Fault> {
        let Some(resources) = owner.get("resources") else {
            return Ok(Self::default());
        };
        resources.allow_only(&["requests", "limits", "claims"])?;
        let bytes = |node: &Node| {
            let text = node.text()?;
            parse_quantity(text).ok_or_else(|| {
                node.fault(format!(
                    "{} is not an amount of memory; write it as 512Mi or 2Gi",
                    quoted(text)
                ))
            })
        };
        Ok(Self {
            cpu: Amounts::of(resources, "cpu", Node::parse)?,
            memory: Amounts::of(resources, "memory", bytes)?,
        })
    }

    fn is_empty(&self) -> bool {
        self.cpu.is_unset() && self.memory.is_unset()
    }
}

fn qos_of(all: &[Resources]) -> Qos {
    if all.iter().all(Resources::is_empty) {
        Qos::BestEffort
    } else if all.iter().all(|each| each.cpu.is_guaranteed() && each.memory.is_guaranteed()) {
        Qos::Guaranteed
    } else {
        Qos::Burstable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!(manifest.skipped, ["Service web: no pod template"]);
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
