//! `temper plan`: from Kubernetes manifests to the placement that their pods would get.

mod admission;
mod custom;
mod plan;
mod template;
#[cfg(test)]
mod tests;

use std::path::Path;

use k8s_openapi::api::core::v1::PodTemplateSpec;
pub use plan::plan;

use serde_saphyr::DuplicateKeyPolicy;

use crate::{
    config::input::{
        self, BadInput, Fault,
        yaml::{self, Node},
    },
    model::text::quoted,
};

/// Kubernetes' own kinds that must have containers. Any other kind may have none.
const WORKLOAD_KINDS: &[&str] =
    &["Pod", "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob"];

/// API groups whose objects hold patterns for pods, which look like pod templates.
const POLICY_GROUPS: &[&str] = &["kyverno.io", "gatekeeper.sh"];

/// What the files read so far hold.
#[derive(Debug, Default)]
pub struct Manifests {
    workloads: Vec<Workload>,
    cluster: admission::Cluster,
    /// A message for each file or object that was skipped, or whose pods had to be inferred.
    pub notes: Vec<String>,
}

/// A pod to place, before the API server has filled it in.
#[derive(Debug)]
struct Workload {
    namespace: String,
    name: String,
    template: PodTemplateSpec,
    is_daemon_set: bool,
    /// Whether it is a Pod that came out of a cluster, rather than one that is going in.
    is_admitted: bool,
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
        // kubectl takes the last of two equal keys, and Helm charts often print a label twice.
        let documents = yaml::documents_with(text, DuplicateKeyPolicy::LastWins)?;
        let mut objects = Vec::new();
        documents.iter().try_for_each(|document| flatten_lists(document, &mut objects))?;
        if objects.is_empty() {
            self.notes.push(format!("{file}: skipped, as it is empty"));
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

        let group =
            text_at(object, &["apiVersion"]).and_then(|it| it.split_once('/')).map(|it| it.0);
        // Kubernetes' own workloads are in groups with no dot, such as `apps` and `batch`.
        let custom_group = group.filter(|it| it.contains('.'));
        let is_built_in_workload = custom_group.is_none() && WORKLOAD_KINDS.contains(&kind);
        let phase = text_at(object, &["status", "phase"]).filter(|_| kind == "Pod");

        let (pods, is_inferred) = match self.cluster.add(object, kind, namespace, name) {
            Ok(true) => return Ok(()),
            Err(fault) => (Err(located(&fault)), false),
            _ if matches!(phase, Some("Succeeded" | "Failed")) => {
                (Err("it has finished".into()), false)
            }
            _ if group.is_some_and(|group| POLICY_GROUPS.iter().any(|it| group.ends_with(it))) => {
                (Err("it is a policy about pods".into()), false)
            }
            _ => match read_templates(object, is_built_in_workload)? {
                pods if !pods.is_empty() => (Ok(pods), false),
                _ if is_built_in_workload => {
                    let fix =
                        "check the spelling and indentation of its \"spec\" and \"containers\"";
                    return Err(
                        object.fault(format!("{kind} {} has no containers; {fix}", quoted(name)))
                    );
                }
                _ if custom_group.is_some() => {
                    (custom::infer(object, kind).map_err(|it| located(&it)), true)
                }
                none => (Ok(none), false),
            },
        };
        let pods = match pods {
            Ok(pods) if !pods.is_empty() => pods,
            other => {
                let why = other.err().unwrap_or("no pod template".into());
                self.notes.push(format!("{file}: skipped {kind} {name}: {why}"));
                return Ok(());
            }
        };
        if is_inferred {
            self.notes.push(format!(
                "{file}: {kind} {name} has no pod template, so its pods were inferred; its operator may add containers and defaults"
            ));
        }
        let owners = object.get("metadata").and_then(|it| it.get("ownerReferences")?.items());
        let owners = owners.unwrap_or_default();
        let has_roles = pods.len() > 1;
        for (role, mut template) in pods {
            name_containers(&mut template, custom_group);
            self.workloads.push(Workload {
                namespace: namespace.into(),
                name: if has_roles {
                    format!("{name}-{}", role.to_lowercase())
                } else {
                    name.into()
                },
                template,
                is_daemon_set: owners
                    .iter()
                    .chain([object])
                    .any(|it| text_at(it, &["kind"]) == Some("DaemonSet")),
                is_admitted: phase.is_some(),
            });
        }
        Ok(())
    }
}

fn located(fault: &Fault) -> String {
    format!("line {}: {fault}", fault.line.unwrap_or_default())
}

/// Reads every pod template in `object`. Only a custom kind may leave a container's name out.
fn read_templates(object: &Node, needs_names: bool) -> Result<Vec<(&str, PodTemplateSpec)>, Fault> {
    let mut found = Vec::new();
    template::find(object, "", &mut found);
    let specs = found.iter().filter_map(|(_, node)| node.get("spec")?.get("containers")?.items());
    let unnamed = specs.flatten().find(|container| container.get("name").is_none());
    let pods = found.iter().map(|&(role, node)| Ok((role, template::read(node)?)));
    let pods = pods.collect::<Result<_, Fault>>()?;
    match unnamed.filter(|_| needs_names) {
        Some(container) => Err(container.fault("this container has no name; add \"name\"")),
        None => Ok(pods),
    }
}

/// Names unnamed containers as their operator would, since an annotation or a rule may name them.
fn name_containers(template: &mut PodTemplateSpec, group: Option<&str>) {
    let default = match group {
        Some("serving.knative.dev") => "user-container",
        Some("serving.kserve.io") => "kserve-container",
        _ => "main",
    };
    let containers = &mut template.spec.get_or_insert_default().containers;
    let is_alone = containers.len() == 1;
    for (index, container) in containers.iter_mut().enumerate().filter(|it| it.1.name.is_empty()) {
        container.name = if is_alone { default.into() } else { format!("{default}-{index}") };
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
