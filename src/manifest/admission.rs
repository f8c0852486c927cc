//! From a pod template to the containers that a node would see, as the API server and the kubelet
//! would fill it in.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{self as core, PodTemplateSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::model::{
    container::{Container, Pod, Priority, Qos},
    devices::RuntimeSpec,
    millicores::{Millicores, parse_quantity},
};

/// Returns a pod's sidecars and app containers, in the order that they start.
pub fn admit(template: PodTemplateSpec, namespace: &str, name: String) -> Vec<Container> {
    let (metadata, spec) =
        (template.metadata.unwrap_or_default(), template.spec.unwrap_or_default());
    let init = spec.init_containers.unwrap_or_default();
    let of_containers = init.iter().chain(&spec.containers).map(|container| &container.resources);
    let pod = Pod {
        namespace: namespace.to_owned(),
        name,
        labels: metadata.labels.unwrap_or_default(),
        annotations: metadata.annotations.unwrap_or_default(),
        qos: match qos_of([&spec.resources]) {
            Qos::BestEffort => qos_of(of_containers),
            of_pod => of_pod,
        },
        priority: Priority { class: spec.priority_class_name, value: spec.priority.map(i64::from) },
        runtime: spec.runtime_class_name.unwrap_or_default(),
        ..Pod::default()
    };
    let sidecars = init.iter().filter(|init| init.restart_policy.as_deref() == Some("Always"));
    sidecars.chain(&spec.containers).map(|container| convert(container, &pod)).collect()
}

fn convert(container: &core::Container, pod: &Pod) -> Container {
    let variables = container.env.iter().flatten();
    let env = variables.map(|env| (env.name.as_str(), env.value.as_deref().unwrap_or_default()));
    Container {
        pod: pod.clone(),
        name: container.name.clone(),
        image: container.image.clone().unwrap_or_default(),
        request: cpu_request(&container.resources),
        ..Container::default()
    }
    .with(&RuntimeSpec { env: env.collect(), ..RuntimeSpec::default() })
}

/// Returns the request and the limit of one resource, 0 where unset. A missing request defaults to
/// the limit.
fn amounts(resources: &Option<ResourceRequirements>, name: &str) -> (f64, f64) {
    let Some(resources) = resources else { return (0.0, 0.0) };
    let amount =
        |list: &Option<BTreeMap<String, Quantity>>| parse_quantity(&list.as_ref()?.get(name)?.0);
    let limit = amount(&resources.limits).unwrap_or_default();
    (amount(&resources.requests).unwrap_or(limit), limit)
}

fn cpu_request(resources: &Option<ResourceRequirements>) -> Millicores {
    Millicores::rounded_up(amounts(resources, "cpu").0).unwrap_or_default()
}

fn qos_of<'a>(all: impl IntoIterator<Item = &'a Option<ResourceRequirements>>) -> Qos {
    let pairs = |resources| ["cpu", "memory"].map(|name| amounts(resources, name));
    let all: Vec<_> = all.into_iter().flat_map(pairs).collect();
    if all.iter().all(|&pair| pair == (0.0, 0.0)) {
        Qos::BestEffort
    } else if all.iter().all(|&(request, limit)| limit > 0.0 && request == limit) {
        Qos::Guaranteed
    } else {
        Qos::Burstable
    }
}
