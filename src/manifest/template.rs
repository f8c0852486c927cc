//! Finding the pod templates in an object of any kind, and reading them into Kubernetes' types.
//!
//! Only the fields that decide a pod's tier, request or placement are read, so a placeholder such
//! as `containerPort: ${PORT}` does not stop a plan.

use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec, ResourceRequirements};
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    config::input::{Fault, Number, yaml::Node},
    model::{
        container::CORES_RESOURCE,
        millicores::{BadQuantity, Millicores, parse_quantity},
        text::quoted,
    },
};

const SPEC_FIELDS: &[&str] = &["priorityClassName", "priority", "runtimeClassName", "overhead"];
const CONTAINER_FIELDS: &[&str] = &["name", "image", "restartPolicy"];
const PROBES: [&str; 3] = ["livenessProbe", "readinessProbe", "startupProbe"];

/// Collects whatever has `spec.containers` under `node`, each with its role. The role is the
/// nearest name on the way down, such as a PyTorchJob's `Worker` or a Ray group's name.
pub fn find<'a>(node: &'a Node, role: &'a str, found: &mut Vec<(&'a str, &'a Node)>) {
    if node.get("spec").and_then(|spec| spec.get("containers")).is_some() {
        return found.push((role, node));
    }
    let name = ["groupName", "name"].iter().find_map(|key| node.get(key)?.text());
    for (key, value) in node.entries() {
        match key {
            "metadata" | "status" => {}
            "spec" | "template" | "jobTemplate" => find(value, name.unwrap_or(role), found),
            key => find(value, key.trim_end_matches("GroupSpec"), found),
        }
    }
    node.items().unwrap_or_default().iter().for_each(|item| find(item, role, found));
}

/// Reads a template that [`find`] has found.
pub fn read(template: &Node) -> Result<PodTemplateSpec, Fault> {
    let spec = template.get("spec").unwrap_or(template);
    let containers =
        |key| spec.list(key)?.iter().map(read_container).collect::<Result<Vec<_>, Fault>>();
    let pod = PodSpec {
        init_containers: Some(containers("initContainers")?),
        containers: containers("containers")?,
        resources: spec.get("resources").map(read_resources).transpose()?,
        ..spec.only(SPEC_FIELDS).read()?
    };
    if pod.containers.is_empty() {
        return Err(spec.fault("this pod has no containers; add one"));
    }
    let metadata = template.get("metadata").filter(|node| node.entries().next().is_some());
    let metadata = metadata.map(|node| node.only(&["labels", "annotations"]).read());
    Ok(PodTemplateSpec { metadata: metadata.transpose()?, spec: Some(pod) })
}

fn read_container(node: &Node) -> Result<Container, Fault> {
    let variables = node.list("env")?.iter();
    let env = variables.filter_map(|variable| variable.only(&["name", "value"]).read().ok());
    let resources = node.get("resources").map(read_resources).transpose()?;
    // All that matters is whether it has a probe of any kind.
    let liveness_probe =
        PROBES.iter().find_map(|key| node.get(key)?.entries().next()).map(|_| Default::default());
    Ok(Container {
        env: Some(env.collect()),
        resources,
        liveness_probe,
        ..node.only(CONTAINER_FIELDS).read()?
    })
}

/// What the API server validates in `resources`. Kubernetes' own type takes any key and any text.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ValidResources {
    requests: ValidAmounts,
    limits: ValidAmounts,
    #[serde(rename = "claims")]
    _claims: IgnoredAny,
}

#[derive(Default, Deserialize)]
struct ValidAmounts {
    cpu: Option<Cpu>,
    memory: Option<Memory>,
    #[serde(rename = "temper.nri.io/cores")]
    cores: Option<Cores>,
}

#[derive(Deserialize, PartialEq, PartialOrd)]
#[serde(try_from = "Number")]
struct Cpu(Millicores);

impl TryFrom<Number> for Cpu {
    type Error = BadQuantity;

    fn try_from(Number::Text(text): Number) -> Result<Self, BadQuantity> {
        text.parse().map(Self)
    }
}

#[derive(Deserialize, PartialEq, PartialOrd)]
#[serde(try_from = "Number")]
struct Memory(f64);

impl TryFrom<Number> for Memory {
    type Error = String;

    fn try_from(Number::Text(text): Number) -> Result<Self, String> {
        parse_quantity(&text).map(Self).ok_or_else(|| {
            format!("{} is not an amount of memory; write it as 512Mi or 2Gi", quoted(&text))
        })
    }
}

#[derive(Deserialize, PartialEq)]
#[serde(try_from = "Number")]
struct Cores(u16);

impl TryFrom<Number> for Cores {
    type Error = String;

    fn try_from(Number::Text(text): Number) -> Result<Self, String> {
        let refusal = |_| format!("{} is not a number of cores; write it as 3", quoted(&text));
        text.parse().map(Self).map_err(refusal)
    }
}

/// Reads the `resources` of a pod or container, and checks them while their lines are still known.
pub fn read_resources(node: &Node) -> Result<ResourceRequirements, Fault> {
    let ValidResources { requests, limits, .. } = node.read()?;
    if requests.cores.is_some() && requests.cores != limits.cores {
        return Err(node.fault(format!("{CORES_RESOURCE} needs a limit that equals its request")));
    }
    let above = if limits.cpu.is_some() && requests.cpu > limits.cpu {
        "cpu"
    } else if limits.memory.is_some() && requests.memory > limits.memory {
        "memory"
    } else {
        return node.only(&["requests", "limits"]).read();
    };
    Err(node.fault(format!("the {above} request is above its limit; lower it, or raise the limit")))
}
